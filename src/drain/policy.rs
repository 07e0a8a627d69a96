//! The limits and modes that the coordinator is started with.

use std::time::Duration;

use crate::session::time::LONGEST;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// How long a routing change may take to reach the last proxy.
    pub settle: Duration,
    pub max_drain_ceiling: Duration,
    pub max_sessions: usize,
    /// How many of one service's requests are followed at a time.
    pub max_streams: usize,
    /// Other replicas use the same store.
    pub shared: bool,
    /// Proxies remember owners.
    pub cache: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            settle: Duration::from_secs(1),
            max_drain_ceiling: LONGEST,
            max_sessions: 1_000_000,
            max_streams: 100_000,
            shared: false,
            cache: false,
        }
    }
}
