//! The stored form of a record: a value in format 1, which every release reads, and beside it a detail with the rest.
//!
//! A release that knows only format 1 rewrites values and leaves their details behind. So each detail names the value
//! that it belongs to, and is ignored beside any other. `docs/store.md` describes both.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::codec;
use crate::drain::model::Name;
use crate::drain::output::{Change, ServiceRecord};
use crate::drain::record::{Record, Removal, RemovalCause};
use crate::session::id::SessionKey;
use crate::session::settings::Settings;
use crate::session::table::{Id, IdRecord, Mark, Origin, Pin, PinState, SlotChange};
use crate::session::time::Time;

/// A record as a store holds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Stored {
    pub key: Vec<u8>,
    /// `None` if the key is removed.
    pub value: Option<Vec<u8>>,
    /// Empty for none.
    pub detail: Vec<u8>,
}

/// Remembers the fields that a newer release wrote, to write them back.
#[derive(Default)]
pub(crate) struct Codec {
    unknown_fields: HashMap<Vec<u8>, Map<String, Value>>,
    /// The same for details, at their top level.
    unknown_detail_fields: HashMap<Vec<u8>, Map<String, Value>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct IdDetail {
    /// The `started` of the pin that this belongs to.
    claimed: Time,
    #[serde(skip_serializing_if = "is_default")]
    session: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    started: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    since: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    used: Time,
    origin: Origin,
    #[serde(skip_serializing_if = "is_default")]
    slots: Vec<SlotChange>,
    #[serde(skip_serializing_if = "is_default")]
    returned: bool,
    #[serde(skip_serializing_if = "is_default")]
    offered: bool,
    #[serde(skip_serializing_if = "is_default")]
    mark: Mark,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct RemovalDetail {
    session: String,
    claimed: Time,
    cause: RemovalCause,
}

#[derive(Serialize, Deserialize)]
struct ServiceDetail {
    /// The settings of the value that this belongs to.
    format_1: BTreeMap<String, String>,
    settings: Settings,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Codec {
    pub fn encode(&mut self, record: &Record) -> Stored {
        let change = Change::from(record.clone());
        let (key, mut value) = codec::encode(&change);
        let mut detail = match record {
            Record::Id(_, record) => json(&IdDetail::of(record)),
            Record::Removal(_, Removal { session, claimed, cause, .. }) => {
                json(&RemovalDetail { session: session.to_string(), claimed: *claimed, cause: *cause })
            }
            Record::Heartbeat(.., detail) => json(detail),
            Record::Change(Change::Service(_, Some(service))) => {
                let settings = service.spec.settings.clone();
                json(&ServiceDetail { format_1: settings.in_format_1(), settings, unknown: Map::new() })
            }
            Record::Change(_) => Vec::new(),
        };
        if let Some(mut document) = document_of(&change) {
            self.unknown_fields.get(&key).into_iter().for_each(|unknown| add_fields(&mut document, unknown));
            value = Some(json(&document));
        } else if value.is_none() {
            self.unknown_fields.remove(&key);
        }
        if value.is_none() {
            self.unknown_detail_fields.remove(&key);
        } else if let Some(unknown) = self.unknown_detail_fields.get(&key)
            && let Ok(known) = serde_json::from_slice::<Map<String, Value>>(&detail)
        {
            detail = json(&unknown.clone().into_iter().chain(known).collect::<Map<_, _>>());
        }
        Stored { key, value, detail }
    }

    /// `None` for a kind of record that this release does not know. `value` is a removed pin's owner if `is_removal`.
    pub fn decode(
        &mut self,
        key: &[u8],
        value: &[u8],
        detail: &[u8],
        is_removal: bool,
    ) -> anyhow::Result<Option<Record>> {
        if !codec::is_of_known_kind(key, if is_removal { None } else { Some(value) }) {
            return Ok(None);
        }
        let change = if is_removal { codec::decode_removal(key, value)? } else { codec::decode(key, value)? };
        if let Some(known) = document_of(&change) {
            let unknown = fields_lacking(&serde_json::from_slice(value)?, &known);
            if !unknown.is_empty() {
                self.unknown_fields.insert(key.into(), unknown);
            }
        }
        match unknown_detail_fields(&change, detail).filter(|unknown| !unknown.is_empty()) {
            Some(unknown) => self.unknown_detail_fields.insert(key.into(), unknown),
            None => self.unknown_detail_fields.remove(key),
        };
        Ok(Some(with_detail(&change, detail).unwrap_or(Record::Change(change))))
    }
}

impl IdDetail {
    fn of(IdRecord { id, session, pin, is_returned, mark }: &IdRecord) -> Self {
        let unless_claimed = |time: Time| Some(time).filter(|time| *time != id.claimed());
        Self {
            claimed: id.claimed(),
            session: (*session != id.key).then(|| session.to_string()),
            started: unless_claimed(pin.started),
            since: unless_claimed(id.since),
            used: id.used,
            origin: id.origin,
            slots: id.slots.clone(),
            returned: *is_returned,
            offered: pin.standing == PinState::Offered,
            mark: *mark,
            unknown: Map::new(),
        }
    }

    fn with_pin(self, key: SessionKey, pin: &Pin) -> Option<IdRecord> {
        if self.claimed != pin.started || pin.standing == PinState::Replaced {
            return None;
        }
        let session = self.session.map_or(Some(key), |text| text.parse().ok())?;
        let (started, since) = (self.started.unwrap_or(self.claimed), self.since.unwrap_or(self.claimed));
        // An older release turns `O` into `L` when the cookie comes back.
        let is_returned = self.returned || (self.offered && session == key && pin.standing == PinState::Live);
        let standing = if self.offered && !is_returned { PinState::Offered } else { PinState::Live };
        let id = Id { key, since, session_started: started, origin: self.origin, used: self.used, slots: self.slots };
        Some(IdRecord { id, session, pin: Pin { started, standing, ..pin.clone() }, is_returned, mark: self.mark })
    }
}

/// Of the details that are stored, and not only logged.
fn unknown_detail_fields(change: &Change, detail: &[u8]) -> Option<Map<String, Value>> {
    match change {
        Change::Pin { .. } => serde_json::from_slice::<IdDetail>(detail).ok().map(|detail| detail.unknown),
        Change::Service(..) => serde_json::from_slice::<ServiceDetail>(detail).ok().map(|detail| detail.unknown),
        _ => None,
    }
}

/// `None` if there is no detail that this release can read, or it belongs to another value.
fn with_detail(change: &Change, detail: &[u8]) -> Option<Record> {
    Some(match change {
        Change::Pin { service, key, pin, .. } => {
            Record::Id(service.clone(), serde_json::from_slice::<IdDetail>(detail).ok()?.with_pin(*key, pin)?)
        }
        Change::Unpin(service, key, owner) => {
            let RemovalDetail { session, claimed, cause } = serde_json::from_slice(detail).ok()?;
            let removal = Removal { key: *key, session: session.parse().ok()?, owner: owner.clone(), claimed, cause };
            Record::Removal(service.clone(), removal)
        }
        Change::Replica(id, Some(presence)) => {
            Record::Heartbeat(id.clone(), presence.clone(), serde_json::from_slice(detail).ok()?)
        }
        Change::Service(name, Some(service)) => with_settings(name, service, serde_json::from_slice(detail).ok()?)?,
        _ => return None,
    })
}

fn with_settings(name: &Name, service: &ServiceRecord, detail: ServiceDetail) -> Option<Record> {
    let mut service = Box::new(service.clone());
    let belongs = std::mem::replace(&mut service.spec.settings, detail.settings).in_format_1() == detail.format_1;
    belongs.then(|| Change::Service(name.clone(), Some(service)).into())
}

/// The JSON of a service or a pod, in format 1.
fn document_of(change: &Change) -> Option<Value> {
    match change {
        Change::Pod(_, Some(pod)) => serde_json::to_value(pod).ok(),
        Change::Service(_, Some(service)) => {
            let mut document = serde_json::to_value(service).ok()?;
            document["spec"]["settings"] = serde_json::to_value(service.spec.settings.in_format_1()).ok()?;
            Some(document)
        }
        _ => None,
    }
}

/// The fields of `whole`, at any depth, that `known` lacks. Each is under the JSON pointer of its place.
fn fields_lacking(whole: &Value, known: &Value) -> Map<String, Value> {
    let mut lacking = Map::new();
    for (name, value) in whole.as_object().into_iter().flatten().filter(|_| known.is_object()) {
        let pointer = format!("/{}", name.replace('~', "~0").replace('/', "~1"));
        match known.get(name) {
            Some(known) => lacking
                .extend(fields_lacking(value, known).into_iter().map(|(rest, it)| (format!("{pointer}{rest}"), it))),
            None => _ = lacking.insert(pointer, value.clone()),
        }
    }
    lacking
}

/// A field whose object has gone, such as that of a cancelled drain, goes with it.
fn add_fields(document: &mut Value, fields: &Map<String, Value>) {
    for (pointer, value) in fields {
        let Some((parent, name)) = pointer.rsplit_once('/') else { continue };
        if let Some(parent) = document.pointer_mut(parent).and_then(Value::as_object_mut) {
            parent.entry(name.replace("~1", "/").replace("~0", "~")).or_insert_with(|| value.clone());
        }
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("records have only string and number keys")
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::drain::model::ServiceSpec;
    use crate::session::settings::settings;

    fn service() -> Stored {
        let spec = ServiceSpec { name: "chat".into(), settings: settings(&[("session", "mcp")]), ..Default::default() };
        let record = Box::new(ServiceRecord { spec, retired: None });
        Codec::default().encode(&Change::Service("chat".into(), Some(record)).into())
    }

    fn parse(bytes: &[u8]) -> Value {
        serde_json::from_slice(bytes).unwrap()
    }

    fn rewrite(key: &[u8], value: &Value, detail: &Value) -> (Value, Value) {
        let mut codec = Codec::default();
        let record = codec.decode(key, &json(value), &json(detail), false).unwrap().unwrap();
        let stored = codec.encode(&record);
        (parse(&stored.value.unwrap()), parse(&stored.detail))
    }

    #[test]
    fn fields_and_settings_of_a_newer_release_are_written_back() {
        let stored = service();
        let (mut value, mut detail) = (parse(&stored.value.unwrap()), parse(&stored.detail));
        value["colour"] = json!("red");
        value["spec"]["a/b"] = json!({ "shade": 3 });
        detail["settings"]["colour"] = json!("blue");
        detail["group"] = json!("canary");
        assert_eq!(rewrite(&stored.key, &value, &detail), (value, detail));
    }

    #[test]
    fn an_unknown_field_of_an_id_is_written_back() {
        let pin = Pin { owner: "uid".into(), standing: PinState::Live, started: Time(1), last_used: Time(2) };
        let (mut codec, record) =
            (Codec::default(), Record::Id("chat".into(), IdRecord::of_pin(SessionKey([1; 16]), pin)));
        let stored = codec.encode(&record);
        let mut detail = parse(&stored.detail);
        detail["lease"] = json!(7);
        assert_eq!(
            codec.decode(&stored.key, &stored.value.unwrap(), &json(&detail), false).unwrap().as_ref(),
            Some(&record)
        );
        assert_eq!(parse(&codec.encode(&record).detail), detail);
    }

    #[test]
    fn an_unknown_setting_in_the_value_is_kept_too() {
        let stored = service();
        let mut value = parse(&stored.value.unwrap());
        value["spec"]["settings"]["colour"] = json!("blue");
        assert_eq!(rewrite(&stored.key, &value, &Value::Null).0, value);
    }

    #[test]
    fn a_record_of_an_unknown_kind_is_skipped_and_a_damaged_one_is_not() {
        let decode = |key: &[u8], value: &[u8], is_removal| Codec::default().decode(key, value, b"", is_removal);
        let pin = [&b"3"[..], &[0; 16], b"chat"].concat();
        assert_eq!(decode(b"9lease", b"{}", false).unwrap(), None);
        assert_eq!(decode(b"9lease", b"", true).unwrap(), None);
        assert_eq!(decode(&pin, b"Z", false).unwrap(), None);
        assert!(decode(&pin, b"L", false).is_err());
    }
}
