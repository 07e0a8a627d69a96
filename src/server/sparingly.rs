//! Bounds how often a caller can make us do something, such as write a line to the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const AT_MOST_EVERY: Duration = Duration::from_secs(10);

/// Holds when it last ran something.
#[derive(Default)]
pub struct Sparingly(Mutex<Option<Instant>>);

impl Sparingly {
    /// Runs `action` the first time, and then at most once in ten seconds.
    pub fn run(&self, action: impl FnOnce()) {
        if self.is_due(Instant::now()) {
            action();
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| now >= last + AT_MOST_EVERY);
        if is_due {
            *last = Some(now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_flood_runs_once_in_ten_seconds() {
        let (sparingly, start) = (Sparingly::default(), Instant::now());
        let due: Vec<u64> = (0..25).filter(|second| sparingly.is_due(start + Duration::from_secs(*second))).collect();
        assert_eq!(due, [0, 10, 20]);
    }
}
