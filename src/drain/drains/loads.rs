//! What plain Envoys count in flight on each pod. Unlike the coordinator's own count, theirs has the requests that their
//! cache routed, and those that began before this process did.

use std::collections::HashMap;
use std::time::Duration;

use crate::drain::model::Name;
use crate::session::id::PodUid;
use crate::session::time::Time;

/// A report is overdue after this long.
const REPORT_TTL: Duration = Duration::from_secs(2);
/// By then, a proxy that lost this replica has found it or another again. Its keepalive alone may take 7 s.
const RECONNECT_TIME: Duration = Duration::from_secs(8);

pub(in crate::drain) type LoadByPod = HashMap<PodUid, HashMap<Name, u32>>;

#[derive(Default)]
pub(in crate::drain) struct Loads(HashMap<u64, ProxyLoad>);

struct ProxyLoad {
    heard: Time,
    is_connected: bool,
    counts: LoadByPod,
}

impl Loads {
    pub fn note_report(&mut self, proxy: u64, counts: LoadByPod, now: Time) {
        self.0.insert(proxy, ProxyLoad { heard: now, is_connected: true, counts });
    }

    pub fn note_disconnect(&mut self, proxy: u64) {
        self.0.entry(proxy).and_modify(|load| load.is_connected = false);
    }

    pub fn forget(&mut self, proxy: u64) {
        self.0.remove(&proxy);
    }

    /// Forgets the proxies that have been silent for too long. Returns the pods on which those had requests.
    pub fn forget_silent(&mut self, now: Time) -> Vec<PodUid> {
        let silent = self.0.extract_if(|_, load| now >= load.heard + RECONNECT_TIME);
        silent.flat_map(|(_, load)| load.counts.into_keys()).collect()
    }

    pub fn on(&self, pod: &PodUid, counts_service: impl Fn(&Name) -> bool) -> u32 {
        let counts = self.0.values().filter_map(|load| load.counts.get(pod)).flatten();
        counts.filter(|(service, _)| counts_service(service)).map(|(_, count)| count).sum()
    }

    /// Whether some proxy reports, and all that were looking for a replica at `disturbed` have had time to find one.
    pub fn has_all_reports(&self, disturbed: Time, now: Time) -> bool {
        now >= disturbed + RECONNECT_TIME && self.0.values().any(|load| load.is_current(now))
    }

    /// Until when some proxy's load is unknown.
    pub fn unknown_until(&self, now: Time) -> Option<Time> {
        self.0.values().filter(|load| !load.is_current(now)).map(|load| load.heard + RECONNECT_TIME).max()
    }
}

impl ProxyLoad {
    fn is_current(&self, now: Time) -> bool {
        self.is_connected && now < self.heard + REPORT_TTL
    }
}
