//! Settings as a store holds them, where a newer or an older release may read them too.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{KEYS, Settings, items};
use crate::session::entry::SessionEntry;

#[derive(Deserialize)]
pub(super) struct Stored(BTreeMap<String, String>);

/// What this release does not know has no effect, and is written back as it was.
impl From<Stored> for Settings {
    fn from(Stored(written): Stored) -> Self {
        let mut settings = Self::default();
        for (key, value) in &written {
            if settings.set(key, value).is_err() {
                let known: Vec<&str> = items(value).filter(|item| Self::default().set(key, item).is_ok()).collect();
                let _ = settings.set(key, &known.join(","));
            }
        }
        Self { written, ..settings }
    }
}

impl Settings {
    /// The nearest settings that store format 1 has words for.
    pub(crate) fn in_format_1(&self) -> BTreeMap<String, String> {
        let mut written = self.written.clone();
        if let Some(session) = written.get_mut("session").filter(|session| !session.eq_ignore_ascii_case("none")) {
            let entries: Vec<String> = items(session).flat_map(SessionEntry::in_format_1).collect();
            if !items(session).eq(&entries) {
                *session = entries.join(", ");
            }
        }
        written.retain(|key, value| KEYS.contains(&key.as_str()) && Self::default().set(key, value).is_ok());
        written
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::session::settings::settings;

    #[test]
    fn what_a_newer_release_wrote_is_skipped_and_kept() {
        let stored = json!({ "session": "quic:id, header:sid", "idle-timeout": "5m", "colour": "red" });
        let read: Settings = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!((read.carriers.len(), read.idle_timeout()), (1, Duration::from_secs(300)));
        assert_eq!(serde_json::to_value(&read).unwrap(), stored);
    }

    #[test]
    fn format_1_gets_only_the_words_that_it_has() {
        let old = |session| json!(settings(&[("session", session), ("ignore-ids", "guest")]).in_format_1());
        assert_eq!(old("PHP,header:a"), json!({ "session": "PHP,header:a" }));
        assert_eq!(old("flask, sticky-cookie:lb, source-ip"), json!({ "session": "cookie:session, cookie:lb" }));
        assert_eq!(old("body:/id on POST /chat"), json!({}));
    }
}
