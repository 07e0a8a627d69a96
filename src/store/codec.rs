//! Store format 1: the stored form of services, pods and pins. `docs/store.md` describes it.

use anyhow::{Context, bail};

use crate::drain::model::Name;
use crate::drain::output::Change;
use crate::session::id::SessionKey;
use crate::session::table::{Pin, PinState};
use crate::session::time::Time;

/// Raise it for any change that an older drainkeeper would misread, and migrate from the one before.
pub const FORMAT: u32 = 1;

// Keys sort in the order in which they must be loaded.
const SERVICE: u8 = b'1';
const POD: u8 = b'2';
const PIN: u8 = b'3';
const REPLICA: u8 = b'4';
const USES: u8 = b'5';

/// A key and its value. No value means that the key is removed.
pub fn encode(change: &Change) -> (Vec<u8>, Option<Vec<u8>>) {
    fn json(record: &impl serde::Serialize) -> Vec<u8> {
        serde_json::to_vec(record).expect("records have only string and number keys")
    }
    let named = |kind: u8, name: &str| [&[kind], name.as_bytes()].concat();
    let of_pin = |name: &Name, key: &SessionKey| [&[PIN], &key.0[..], name.to_string().as_bytes()].concat();
    match change {
        Change::Service(name, record) => (named(SERVICE, &name.to_string()), record.as_ref().map(json)),
        Change::Pod(uid, record) => (named(POD, uid.as_str()), record.as_ref().map(json)),
        Change::Pin { service, key, pin, .. } => (of_pin(service, key), Some(encode_pin(pin))),
        Change::Unpin(service, key, _) => (of_pin(service, key), None),
        Change::Replica(id, presence) => (named(REPLICA, id), presence.as_ref().map(json)),
        Change::Uses(name, uses) => {
            let uses = uses.iter().flat_map(|(key, at)| key.0.into_iter().chain(at.0.to_be_bytes()));
            (named(USES, &name.to_string()), Some(uses.collect()))
        }
    }
}

/// Whether this release knows what the key, with its value or removed, stands for. A newer one may have more kinds.
pub(super) fn is_of_known_kind(key: &[u8], value: Option<&[u8]>) -> bool {
    match (key.first(), value) {
        (Some(&PIN), Some([standing, ..])) => b"LOR".contains(standing) || !standing.is_ascii_uppercase(),
        (Some(&USES), None) => false,
        (kind, _) => kind.is_some_and(|kind| (SERVICE..=USES).contains(kind)),
    }
}

pub fn decode(key: &[u8], value: &[u8]) -> anyhow::Result<Change> {
    Ok(match key.split_first() {
        Some((&SERVICE, name)) => Change::Service(str::from_utf8(name)?.into(), Some(serde_json::from_slice(value)?)),
        Some((&POD, uid)) => Change::Pod(str::from_utf8(uid)?.into(), Some(serde_json::from_slice(value)?)),
        Some((&PIN, rest)) => {
            let (service, key) = decode_pin_key(rest)?;
            Change::Pin { service, key, pin: decode_pin(value)?, over: None }
        }
        Some((&REPLICA, id)) => Change::Replica(str::from_utf8(id)?.into(), Some(serde_json::from_slice(value)?)),
        Some((&USES, name)) => {
            let one = |bytes: &[u8]| {
                let (key, at) = bytes.split_first_chunk()?;
                Some((SessionKey(*key), Time(u64::from_be_bytes(at.try_into().ok()?))))
            };
            let uses = value.chunks(24).map(one).collect::<Option<_>>().context("a use is cut short")?;
            Change::Uses(str::from_utf8(name)?.into(), uses)
        }
        _ => bail!("a record is of no known kind"),
    })
}

/// The removal of a key. `owner` is that of a pin.
pub fn decode_removal(key: &[u8], owner: &[u8]) -> anyhow::Result<Change> {
    Ok(match key.split_first() {
        Some((&SERVICE, name)) => Change::Service(str::from_utf8(name)?.into(), None),
        Some((&POD, uid)) => Change::Pod(str::from_utf8(uid)?.into(), None),
        Some((&PIN, rest)) => {
            let (service, key) = decode_pin_key(rest)?;
            Change::Unpin(service, key, str::from_utf8(owner)?.into())
        }
        Some((&REPLICA, id)) => Change::Replica(str::from_utf8(id)?.into(), None),
        _ => bail!("a record is of no known kind"),
    })
}

fn decode_pin_key(bytes: &[u8]) -> anyhow::Result<(Name, SessionKey)> {
    let (key, name) = bytes.split_first_chunk().context("a pin's key is cut short")?;
    Ok((str::from_utf8(name)?.into(), SessionKey(*key)))
}

pub(super) fn encode_pin(pin: &Pin) -> Vec<u8> {
    let standing = match pin.standing {
        PinState::Live => b"L",
        PinState::Offered => b"O",
        PinState::Replaced => b"R",
    };
    [&standing[..], &pin.started.0.to_be_bytes(), &pin.last_used.0.to_be_bytes(), pin.owner.as_str().as_bytes()]
        .concat()
}

pub(super) fn pin_started(value: &[u8]) -> Option<Time> {
    decode_pin(value).ok().map(|pin| pin.started)
}

fn decode_pin(bytes: &[u8]) -> anyhow::Result<Pin> {
    let (standing, rest) = match bytes.split_first() {
        Some((b'L', rest)) => (PinState::Live, rest),
        Some((b'O', rest)) => (PinState::Offered, rest),
        Some((b'R', rest)) => (PinState::Replaced, rest),
        _ => bail!("a pin is of no known kind"),
    };
    let (started, rest) = rest.split_first_chunk().context("a pin is cut short")?;
    let (last_used, owner) = rest.split_first_chunk().context("a pin is cut short")?;
    let (started, last_used) = (Time(u64::from_be_bytes(*started)), Time(u64::from_be_bytes(*last_used)));
    Ok(Pin { owner: str::from_utf8(owner)?.into(), standing, started, last_used })
}

pub(crate) fn is_pin_key(key: &[u8]) -> bool {
    key.first() == Some(&PIN)
}
