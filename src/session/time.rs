//! Points in time, and durations as people type them.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};
use serde::{Deserialize, Serialize};

/// The longest duration that a setting may name.
pub const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);

/// Milliseconds since the Unix epoch: wall time, because deadlines come from Kubernetes and outlive the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// How long after `earlier` this is; zero if it is not after it.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn rounded_up_to_second(self) -> Time {
        Time(self.0.next_multiple_of(1000))
    }

    /// The earliest time that is later than this one.
    pub(crate) fn next(self) -> Time {
        Time(self.0.saturating_add(1))
    }
}

impl From<Timestamp> for Time {
    fn from(stamp: Timestamp) -> Self {
        Time(stamp.as_millisecond().try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Time {
    type Output = Time;
    fn add(self, span: Duration) -> Time {
        Time(self.0.saturating_add(millis(span)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;
    fn sub(self, span: Duration) -> Time {
        Time(self.0.saturating_sub(millis(span)))
    }
}

/// RFC 3339, to the second.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Timestamp::from_second((self.0 / 1000) as i64).unwrap_or(Timestamp::MAX).fmt(f)
    }
}

/// Reads `90`, `90s`, `1h30m`, `2 Hours`, `1d` or `PT15M`. The error gives the cause and the fix.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let mut text = text.trim().to_ascii_lowercase();
    if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        text.push('s');
    }
    let duration = text
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .map_err(|_| "is not a duration; write seconds or a number with a unit, such as 90, 90s or 1h30m")?;
    match Duration::try_from(duration) {
        Err(_) => Err("is negative; write a duration such as 90s or 1h30m".into()),
        Ok(duration) if duration > LONGEST => Err("is longer than the limit; write 30d or less".into()),
        Ok(duration) => Ok(duration),
    }
}

/// Writes a duration as a setting would, to the second: `1h30m`, `45s`.
pub fn show_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let text: String = parts.iter().filter(|(n, _)| *n > 0).map(|(n, unit)| format!("{n}{unit}")).collect();
    if text.is_empty() { "0s".into() } else { text }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in [
            ("90", 90),
            (" 90s\r\n", 90),
            ("1h30m", 5400),
            ("1H 30M", 5400),
            ("1.5h", 5400),
            ("2 Hours", 7200),
            ("30 min", 1800),
            ("1d", 86400),
            ("PT15M", 900),
            ("90.0", 90),
            ("0", 0),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text:?}");
        }
    }

    #[test]
    fn bad_durations_say_why() {
        for (text, cause) in [("", "not a duration"), ("soon", "not a duration"), ("-5s", "negative"), ("31d", "limit")]
        {
            assert!(parse_duration(text).unwrap_err().contains(cause), "{text:?}");
        }
        assert!(parse_duration("99999999999999999999999").is_err());
    }

    #[test]
    fn durations_are_shown_as_settings() {
        assert_eq!(show_duration(Duration::from_secs(5400)), "1h30m");
        assert_eq!(show_duration(Duration::from_millis(900)), "0s");
    }
}
