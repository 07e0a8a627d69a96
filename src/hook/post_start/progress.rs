//! How far a detached postStart has come, and when that is worth an Event.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::plan::LONGEST_SILENCE;
use crate::session::time::{Time, show_duration};

const FIRST_NEWS: Duration = Duration::from_secs(3);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub succeeded: bool,
    pub failures: u32,
    /// Why the last try failed, with the end of its output.
    pub failure: Option<String>,
    /// When the try that is running began, and the end of its output.
    pub running: Option<(Time, String)>,
}

/// What the probe has said so far.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Told {
    pub began: Time,
    pub at: Time,
    pub failures: u32,
}

impl Progress {
    /// The pause before the next try.
    pub fn backoff(&self) -> Duration {
        Duration::from_secs(2u64.saturating_pow(self.failures.saturating_sub(1))).min(LONGEST_BACKOFF)
    }

    /// Whether the probe should fail now, to report progress. Each failed probe is an Event, and the kubelet drops a
    /// pod's Events after the first 25. So the probe stays silent until a try fails, or until the wait has doubled.
    pub fn is_news(&self, told: Told, now: Time) -> bool {
        self.failures > told.failures
            || now.since(told.at) >= told.at.since(told.began).clamp(FIRST_NEWS, LONGEST_SILENCE)
    }

    /// Describes the progress. It repeats the last failure, in case the Event for that failure was dropped.
    pub fn describe(&self, container: &str, now: Time) -> String {
        let failure = self.failure.as_ref().map(|cause| format!("try {} failed: {cause}", self.failures));
        let state = match &self.running {
            Some((since, output)) => {
                format!("try {} has run for {}{}", self.failures + 1, show_duration(now.since(*since)), quote(output))
            }
            None if self.failures > 0 => format!("it is tried again after {}", show_duration(self.backoff())),
            None => "it is about to start".into(),
        };
        let parts: Vec<String> = failure.into_iter().chain([state]).collect();
        format!("the postStart hook of {container} has not succeeded: {}", parts.join("; "))
    }
}

/// Quotes a try's output as the last clause of a sentence. Empty if there was no output.
pub fn quote(output: &str) -> String {
    if output.is_empty() { String::new() } else { format!(", and its output ends {output:?}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hook_that_runs_for_its_whole_timeout_leaves_events_for_its_failure() {
        let (progress, mut told) = (Progress::default(), Told { began: Time(0), at: Time(0), failures: 0 });
        let mut said = Vec::new();
        for second in 0..=300 {
            if progress.is_news(told, Time(second * 1000)) {
                told.at = Time(second * 1000);
                said.push(second);
            }
        }
        assert_eq!(said, [3, 6, 12, 24, 48, 96, 192]);
        assert!(Progress { failures: 1, ..progress }.is_news(told, told.at));
    }

    #[test]
    fn the_backoff_doubles_up_to_five_minutes() {
        let after = |failures| Progress { failures, ..Default::default() }.backoff().as_secs();
        assert_eq!([1, 2, 3, 9, 10, u32::MAX].map(after), [1, 2, 4, 256, 300, 300]);
    }

    #[test]
    fn output_cannot_steer_a_terminal() {
        let running = Some((Time(1000), "\u{1b}[2Jwaiting\r\nstill".into()));
        let progress = Progress { succeeded: false, failures: 1, failure: Some("it timed out".into()), running };
        assert_eq!(
            progress.describe("app", Time(13_000)),
            r#"the postStart hook of app has not succeeded: try 1 failed: it timed out; try 2 has run for 12s, and its output ends "\u{1b}[2Jwaiting\r\nstill""#
        );
    }
}
