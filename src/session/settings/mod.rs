//! A service's settings, read from annotations or from the services file.

mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::carrier::Carrier;
use super::ending::Ending;
use super::entry::{DEFAULT_IDLE_TIMEOUT, SessionEntry};
use super::id::SessionId;
use super::request_body::BodyCarrier;
use super::scheme::{Entry, Scheme};
use super::source::Source;
use super::time::parse_duration;

pub const KEYS: [&str; 9] = [
    "session",
    "minted-in",
    "ended-by",
    "idle-timeout",
    "max-drain",
    "drain-until",
    "when-alone",
    "across-subsets",
    "mirror",
];

/// Every setting. [`KEYS`] has those that store format 1 can hold.
pub(crate) const ALL_KEYS: [&str; 14] = [
    "session",
    "minted-in",
    "ended-by",
    "idle-timeout",
    "max-drain",
    "drain-until",
    "when-alone",
    "across-subsets",
    "mirror",
    "unreturned-timeout",
    "ignore-ids",
    "outlast-evictions",
    "max-eviction-drain",
    "group",
];

/// The default of `unreturned-timeout` for a cookie that we or Envoy made, which goes to every caller without one.
pub(crate) const OFFERED_TIMEOUT: Duration = Duration::from_secs(60);
/// What clients send for an id that they do not have.
const PLACEHOLDERS: [&str; 3] = ["none", "null", "undefined"];
const DEFAULT_MAX_DRAIN: Duration = Duration::from_secs(3600);
const MAX_VALUE_BYTES: usize = 4096;

/// Serialised as the text that the user wrote, so the stored form is the public one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "stored::Stored", into = "BTreeMap<String, String>")]
pub struct Settings {
    written: BTreeMap<String, String>,
    session: Vec<SessionEntry>,
    minted_in: Vec<Source>,
    /// The user's own. [`Self::schemes`] has those in force.
    pub ended_by: Vec<Ending>,
    /// Every carrier, with the presets spelled out.
    pub carriers: Vec<Carrier>,
    schemes: Vec<Arc<Scheme>>,
    body_carriers: Vec<BodyCarrier>,
    idle_timeout: Option<Duration>,
    unreturned_timeout: Option<Duration>,
    ignore_ids: Vec<SessionId>,
    pub max_drain: Option<Duration>,
    pub drain_until: DrainUntil,
    /// `None` leaves it to the kind of pod.
    pub when_alone: Option<WhenAlone>,
    pub across_subsets: bool,
    pub mirror: bool,
    outlast_evictions: bool,
    max_eviction_drain: Option<Duration>,
    group: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DrainUntil {
    #[default]
    SessionsEnd,
    AppHookReturns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenAlone {
    Accept,
    Refuse,
}

/// Names the field, the cause and the fix. The caller adds the object.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct BadSetting {
    pub key: String,
    pub problem: String,
}

impl Settings {
    /// Sets one setting, or leaves everything as it was.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), BadSetting> {
        let name = key.trim().to_ascii_lowercase().replace('_', "-");
        let bad = |problem: String| BadSetting { key: excerpt(key).trim_matches('"').into(), problem };
        if !ALL_KEYS.contains(&name.as_str()) {
            return Err(bad(format!("is not a setting; {}", suggest(&name, &ALL_KEYS))));
        }
        if self.written.contains_key(&name) {
            return Err(bad("is given twice; keep one".into()));
        }
        if value.len() > MAX_VALUE_BYTES {
            return Err(bad(format!("is longer than {MAX_VALUE_BYTES} bytes; shorten it")));
        }
        let value = value.trim();
        self.assign(&name, value).map_err(|cause| bad(format!("{} {cause}", excerpt(value))))?;
        self.written.insert(name, value.into());
        self.expand_presets();
        Ok(())
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.written.contains_key(key)
    }

    pub fn schemes(&self) -> &[Arc<Scheme>] {
        &self.schemes
    }

    /// The user's own, or else the longest that an entry of `session` asks for.
    pub fn idle_timeout(&self) -> Duration {
        let of_entry = |entry: &SessionEntry| match entry.entry {
            Entry::Preset(_, idle) => idle,
            Entry::Carrier(_) => DEFAULT_IDLE_TIMEOUT,
        };
        self.idle_timeout.or_else(|| self.session.iter().map(of_entry).max()).unwrap_or(DEFAULT_IDLE_TIMEOUT)
    }

    /// The user's own `unreturned-timeout`.
    pub(crate) fn unreturned_timeout(&self) -> Option<Duration> {
        self.unreturned_timeout
    }

    /// Whether the value means "no id".
    pub(crate) fn is_placeholder(&self, id: &SessionId) -> bool {
        id.is_any_of(&PLACEHOLDERS) || self.ignore_ids.iter().any(|ignored| ignored.eq_ignore_case(id))
    }

    pub(crate) fn body_carriers(&self) -> &[BodyCarrier] {
        &self.body_carriers
    }

    /// The name of the cookie that drainkeeper sets itself, if it sets one.
    pub(crate) fn sticky_cookie(&self) -> Option<&str> {
        self.session.iter().find_map(|entry| entry.sticky_cookie.as_deref())
    }

    /// The longest hold for a pod whose own grace period is `own_grace`.
    pub fn longest_drain(&self, own_grace: Duration, ceiling: Duration) -> Duration {
        self.max_drain.unwrap_or(DEFAULT_MAX_DRAIN.max(own_grace)).min(ceiling)
    }

    /// Whether an autoscaler's eviction is given the pod's whole grace period.
    pub(crate) fn outlast_evictions(&self) -> bool {
        self.outlast_evictions
    }

    /// The longest hold for a pod that was evicted, if the user has set one.
    pub(crate) fn max_eviction_drain(&self) -> Option<Duration> {
        self.max_eviction_drain
    }

    /// The name under which the service shares its sessions with others of its namespace, in lower case.
    pub(crate) fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    /// Whether a session stays on its pod when a route sends it to another subset or Service.
    pub(crate) fn lets_sessions_cross(&self) -> bool {
        self.across_subsets || self.group.is_some()
    }

    /// Whether a plain Envoy can hash every carrier. It has no hash policy for a part of a path, or for a body.
    pub fn is_hashable(&self) -> bool {
        !self.carriers.is_empty() && self.body_carriers.is_empty() && self.carriers.iter().all(Carrier::is_hashable)
    }

    /// Starts afresh each time, so the order in which settings arrive makes no difference.
    fn expand_presets(&mut self) {
        let mut schemes = Scheme::all_of(&self.session.iter().map(|it| it.entry.clone()).collect::<Vec<_>>());
        self.body_carriers = self.session.iter().flat_map(|entry| entry.bodies.clone()).collect();
        for scheme in schemes.iter_mut().filter(|scheme| !scheme.is_by_address()) {
            if self.is_set("minted-in") {
                scheme.minted_in.clone_from(&self.minted_in);
            }
            if self.is_set("ended-by") {
                scheme.ended_by.clone_from(&self.ended_by);
            }
        }
        self.carriers = schemes.iter().flat_map(|scheme| scheme.carriers.clone()).collect();
        self.schemes = schemes.into_iter().map(Arc::new).collect();
    }

    fn assign(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "session" => self.session = list(value)?,
            "minted-in" => self.minted_in = list(value)?,
            "ended-by" => self.ended_by = list(value)?,
            "idle-timeout" => match parse_duration(value)? {
                idle if idle.is_zero() => return Err("would end every session at once; write 1s or more".into()),
                idle => self.idle_timeout = Some(idle),
            },
            "unreturned-timeout" => match parse_duration(value)? {
                wait if wait.is_zero() => {
                    return Err("would release a pod before a new user's second request; write 1s or more".into());
                }
                wait => self.unreturned_timeout = Some(wait),
            },
            "ignore-ids" => self.ignore_ids = value.split([',', '\n']).filter_map(SessionId::new).collect(),
            "max-drain" => self.max_drain = Some(parse_duration(value)?),
            "drain-until" => {
                let choices =
                    [("sessions-end", DrainUntil::SessionsEnd), ("app-hook-returns", DrainUntil::AppHookReturns)];
                self.drain_until = choice(value, &choices)?;
            }
            "when-alone" => {
                self.when_alone = Some(choice(value, &[("accept", WhenAlone::Accept), ("refuse", WhenAlone::Refuse)])?);
            }
            "across-subsets" => self.across_subsets = parse_bool(value)?,
            "mirror" => self.mirror = parse_bool(value)?,
            "outlast-evictions" => self.outlast_evictions = parse_bool(value)?,
            "max-eviction-drain" => self.max_eviction_drain = Some(parse_duration(value)?),
            "group" => self.group = parse_group(value)?,
            _ => unreachable!("`set` checks the name against ALL_KEYS"),
        }
        Ok(())
    }
}

impl TryFrom<BTreeMap<String, String>> for Settings {
    type Error = BadSetting;

    fn try_from(written: BTreeMap<String, String>) -> Result<Self, BadSetting> {
        let mut settings = Self::default();
        written.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        Ok(settings)
    }
}

impl From<Settings> for BTreeMap<String, String> {
    fn from(settings: Settings) -> Self {
        settings.written
    }
}

fn parse_group(value: &str) -> Result<Option<String>, String> {
    if value.is_empty() || !value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte)) {
        return Err("is not the name of one group; write letters, digits and -_./, such as chat, or none".into());
    }
    Ok(Some(value.to_ascii_lowercase()).filter(|name| name != "none"))
}

pub fn parse_bool(value: &str) -> Result<bool, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" | "enabled" => Ok(true),
        "false" | "no" | "off" | "0" | "disabled" => Ok(false),
        _ => Err("is neither true nor false; write \"true\" or \"false\"".into()),
    }
}

/// The fix for a word that is not among `known`.
pub fn suggest(word: &str, known: &[&str]) -> String {
    match nearest(word, known) {
        Some(name) => format!("did you mean {name}?"),
        None => format!("write one of {}", known.join(", ")),
    }
}

/// The word among `known` that `word` is probably a slip for.
pub(super) fn nearest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect();
    let nearest = known.iter().map(|name| (strsim::jaro_winkler(&word, name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.filter(|(likeness, _)| *likeness > 0.8).map(|(_, name)| *name)
}

/// A user's text, quoted, with control characters escaped, and short enough for an Event.
pub fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(80).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// Items are parted by commas or line ends. `none` is the empty list.
pub(super) fn list<T: std::str::FromStr<Err = String>>(value: &str) -> Result<Vec<T>, String> {
    if value.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    match items(value).map(str::parse).collect::<Result<Vec<T>, _>>()? {
        items if items.is_empty() => Err("is empty; give a value, write none, or remove the setting".into()),
        items => Ok(items),
    }
}

fn items(value: &str) -> impl Iterator<Item = &str> {
    value.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

fn choice<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let word = value.to_ascii_lowercase().replace(['_', ' '], "-");
    let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
    let found = choices.iter().find(|(name, _)| *name == word);
    found.map(|(_, choice)| *choice).ok_or_else(|| format!("is not a choice; write {}", names.join(" or ")))
}

#[cfg(test)]
pub fn settings(pairs: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    pairs.iter().for_each(|(key, value)| settings.set(key, value).unwrap());
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_people_type_them() {
        let typed = settings(&[
            ("Session", " Header: X-Session-Id ,\r\n cookie:SID,\r\n"),
            ("idle_timeout", "90"),
            ("drain-until", "App-Hook-Returns\n"),
            ("when-alone", "REFUSE"),
            ("mirror", "True"),
        ]);
        assert_eq!(typed.carriers, [Carrier::Header("x-session-id".into()), Carrier::Cookie("SID".into())]);
        assert_eq!(typed.idle_timeout(), Duration::from_secs(90));
        assert_eq!(typed.drain_until, DrainUntil::AppHookReturns);
        assert_eq!((typed.when_alone, typed.mirror), (Some(WhenAlone::Refuse), true));
        assert_eq!(serde_json::from_str::<Settings>(&serde_json::to_string(&typed).unwrap()).unwrap(), typed);
    }

    #[test]
    fn carriers_and_placeholders_mean_the_same_in_any_case_spacing_and_line_ending() {
        let plain = [
            ("session", "sticky-cookie:lb, source-ip, body:/id on POST /chat, flask"),
            ("unreturned-timeout", "90s"),
            ("ignore-ids", "guest, 0"),
        ];
        let respellings: [fn(&str) -> String; 4] = [
            |text| format!(" {}\r\n", text.replace(", ", "\r\n")),
            |text| text.replace(',', " ,\t").replace(':', " : ").replace(" on ", "  on  "),
            |text| text.replace('-', "_").replace(", ", ","),
            |text| text.to_uppercase().replace("LB", "lb").replace("/ID", "/id").replace("/CHAT", "/chat"),
        ];
        for respell in respellings {
            let mut typed = Settings::default();
            plain.iter().for_each(|(key, value)| typed.set(&respell(key), &respell(value)).unwrap());
            assert!(["Guest", "0"].iter().all(|id| typed.is_placeholder(&SessionId::new(id).unwrap())));
            let meaning = |it: Settings| (it.session, it.schemes, it.unreturned_timeout);
            assert_eq!(meaning(typed), meaning(settings(&plain)), "{}", respell(plain[0].1));
        }
    }

    #[test]
    fn an_error_names_field_cause_and_fix() {
        let error = |key, value| Settings::default().set(key, value).unwrap_err().to_string();
        assert_eq!(
            error("max-drain", "soon"),
            "max-drain: \"soon\" is not a duration; write seconds or a number with a unit, such as 90, 90s or 1h30m"
        );
        assert_eq!(error("idle-timout", "1m"), "idle-timout: is not a setting; did you mean idle-timeout?");
        assert_eq!(
            error("when-alone", "\x1b[2J"),
            "when-alone: \"\\u{1b}[2J\" is not a choice; write accept or refuse"
        );
        assert_eq!(error("session", &"x".repeat(5000)), "session: is longer than 4096 bytes; shorten it");
    }

    #[test]
    fn max_drain_is_an_hour_or_the_pods_own_grace_under_the_ceiling() {
        let hours = |n: u64| Duration::from_secs(n * 3600);
        assert_eq!(Settings::default().longest_drain(Duration::from_secs(30), hours(24)), hours(1));
        assert_eq!(Settings::default().longest_drain(hours(3), hours(24)), hours(3));
        assert_eq!(settings(&[("max-drain", "2h")]).longest_drain(hours(3), hours(24)), hours(2));
        assert_eq!(settings(&[("max-drain", "48h")]).longest_drain(hours(3), hours(24)), hours(24));
    }
}
