//! How each address has fared in its TLS handshakes on one port.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Anyone can fail a handshake, so only this many addresses are remembered for it.
const MAX_FAILED: usize = 16_384;
/// A proxy tries again well within this time.
const FAILURE_TTL: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct HandshakeResults(Arc<Mutex<Results>>);

#[derive(Default)]
struct Results {
    /// How many connections each address has open after a good handshake.
    secured: HashMap<IpAddr, u32>,
    /// When each address last failed one.
    failed: HashMap<IpAddr, Instant>,
}

/// A connection counts as open until this is dropped.
pub(super) struct Secured(HandshakeResults, IpAddr);

impl HandshakeResults {
    pub(super) fn note_success(&self, peer: IpAddr) -> Secured {
        *self.0.lock().secured.entry(peer).or_default() += 1;
        Secured(self.clone(), peer)
    }

    pub(super) fn note_failure(&self, peer: IpAddr) {
        let failed = &mut self.0.lock().failed;
        if failed.len() < MAX_FAILED {
            failed.insert(peer, Instant::now());
        }
    }

    pub fn connected(&self) -> HashSet<IpAddr> {
        self.0.lock().secured.keys().copied().collect()
    }

    pub fn failed_lately(&self) -> HashSet<IpAddr> {
        let failed = &mut self.0.lock().failed;
        failed.retain(|_, at| at.elapsed() < FAILURE_TTL);
        failed.keys().copied().collect()
    }
}

impl Drop for Secured {
    fn drop(&mut self) {
        let secured = &mut self.0.0.lock().secured;
        match secured.get_mut(&self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(secured.remove(&self.1)),
        }
    }
}
