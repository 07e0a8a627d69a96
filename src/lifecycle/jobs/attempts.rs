//! When to ask a sidecar again, and when to say that it will not stop.

use std::time::Duration;

use crate::session::time::{Time, show_duration};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long requests may fail before that is reported. A sidecar may still be starting, or may exit before it answers.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a sidecar may keep running after it has agreed to quit, since it may have data to flush.
const SHUTDOWN: Duration = Duration::from_secs(60);

pub enum Outcome {
    Accepted,
    Failed(String),
    /// The sidecar cannot be asked to quit, for this reason.
    Impossible(&'static str),
}

#[derive(Debug, PartialEq)]
pub enum Report {
    Quit,
    /// The sidecar did not stop, for this reason.
    NotStopped(String),
}

/// The attempts to stop one sidecar. They are kept only in memory, since losing them just repeats a request and an
/// Event.
#[derive(Clone, Copy)]
pub struct Attempts {
    first: Time,
    pub next: Time,
    accepted: bool,
    reported: bool,
}

impl Attempts {
    pub fn new(now: Time) -> Self {
        Self { first: now, next: now, accepted: false, reported: false }
    }

    /// Returns each kind of report at most once.
    pub fn record(&mut self, outcome: Outcome, now: Time) -> Option<Report> {
        let waited = now.since(self.first);
        self.next = now + waited.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        let cause = match outcome {
            Outcome::Accepted if !self.accepted => {
                self.accepted = true;
                return Some(Report::Quit);
            }
            _ if self.accepted => (waited >= SHUTDOWN)
                .then(|| format!("it agreed to quit, and has not ended for good after {}", show_duration(waited))),
            Outcome::Failed(cause) if waited >= PATIENCE => Some(cause),
            Outcome::Impossible(cause) => Some(cause.into()),
            Outcome::Accepted | Outcome::Failed(_) => None,
        }?;
        (!std::mem::replace(&mut self.reported, true)).then_some(Report::NotStopped(cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which it is asked in twenty minutes, and the reports.
    fn ask(outcome: impl Fn(u64) -> Outcome) -> (Vec<u64>, Vec<(u64, Report)>) {
        let (mut attempts, mut asked, mut reports) = (Attempts::new(Time(0)), Vec::new(), Vec::new());
        while attempts.next < Time(1_200_000) {
            let second = attempts.next.0 / 1000;
            asked.push(second);
            reports.extend(attempts.record(outcome(second), attempts.next).map(|report| (second, report)));
        }
        (asked, reports)
    }

    #[test]
    fn one_that_refuses_is_asked_ever_more_rarely_and_named_once() {
        let (asked, reports) = ask(|_| Outcome::Failed("404".into()));
        assert_eq!(asked, [0, 2, 4, 8, 16, 32, 64, 128, 256, 512, 812, 1112]);
        assert_eq!(reports, [(16, Report::NotStopped("404".into()))]);
    }

    #[test]
    fn one_that_agreed_gets_time_to_shut_down() {
        let (_, reports) =
            ask(|second| if second == 0 { Outcome::Accepted } else { Outcome::Failed("refused".into()) });
        let late = Report::NotStopped("it agreed to quit, and has not ended for good after 1m4s".into());
        assert_eq!(reports, [(0, Report::Quit), (64, late)]);
    }

    #[test]
    fn one_that_cannot_be_asked_is_named_at_once() {
        assert_eq!(ask(|_| Outcome::Impossible("no endpoint")).1, [(0, Report::NotStopped("no endpoint".into()))]);
    }
}
