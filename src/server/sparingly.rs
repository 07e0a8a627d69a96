//! Bounds how often a caller can make us do something, such as write a line to the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LOG_PERIOD: Duration = Duration::from_secs(10);

pub struct Sparingly {
    period: Duration,
    last_run: Mutex<Option<Instant>>,
}

impl Default for Sparingly {
    fn default() -> Self {
        Self::every(LOG_PERIOD)
    }
}

impl Sparingly {
    pub fn every(period: Duration) -> Self {
        Self { period, last_run: Mutex::default() }
    }

    /// Runs `action` the first time, and then at most once in each period.
    pub fn run(&self, action: impl FnOnce()) {
        if self.is_due(Instant::now()) {
            action();
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        let mut last = self.last_run.lock();
        let is_due = last.is_none_or(|last| now >= last + self.period);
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
