//! The fleet's time: the wall clock as it was at the start, carried forward by the monotonic clock.

use std::time::Instant;

use crate::session::time::Time;

pub(crate) trait Clock: Send + Sync {
    /// It never jumps, whatever is done to the system's clock.
    fn now(&self) -> Time;

    /// The system's clock, by which Kubernetes states its deadlines.
    fn wall(&self) -> Time;
}

pub(crate) struct SystemClock {
    started: Instant,
    wall_at_start: Time,
}

impl SystemClock {
    pub fn start() -> Self {
        Self { started: Instant::now(), wall_at_start: wall_time() }
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Time {
        self.wall_at_start + self.started.elapsed()
    }

    fn wall(&self) -> Time {
        wall_time()
    }
}

pub(super) fn wall_time() -> Time {
    jiff::Timestamp::now().into()
}
