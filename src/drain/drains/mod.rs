//! Each pod's drain, and what hooks and proxies have reported about the pod. It calls no other part of the core.

pub(super) mod lifecycle;
pub(super) mod rule;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::model::Report;
use super::output::PodRecord;
use super::state::{Cause, Drain, Release};
use crate::session::id::PodUid;
use crate::session::time::Time;

const MAX_PROXIES_PER_POD: usize = 1024;

#[derive(Default)]
pub(super) struct Drains {
    /// Pods with a drain or with a service that they left: the only ones that time acts on.
    leaving: BTreeSet<PodUid>,
    observed: HashMap<PodUid, Observed>,
    /// What each plain Envoy last counted in flight, by pod. Unlike ours, its count has the requests that its cache
    /// routed.
    loads: HashMap<u64, HashMap<PodUid, u32>>,
}

/// What this replica has seen of a pod.
#[derive(Default)]
struct Observed {
    last_answer: Option<Time>,
    /// When a proxy last balanced a request onto the pod although it was draining.
    last_balanced_in_drain: Option<Time>,
    report: Option<(Time, Report)>,
    /// The addresses of the proxies that report their requests to the pod, kept if it has no sidecar.
    proxies: BTreeSet<IpAddr>,
}

impl Drains {
    pub fn leaving(&self) -> impl Iterator<Item = &PodUid> {
        self.leaving.iter()
    }

    /// Follows a change to a pod's record. `None` if the pod has been forgotten.
    pub fn track(&mut self, uid: &PodUid, pod: Option<&PodRecord>) {
        if pod.is_some_and(|pod| pod.drain.is_some() || !pod.left.is_empty()) {
            self.leaving.insert(uid.clone());
        } else {
            self.leaving.remove(uid);
        }
        if pod.is_none() {
            self.observed.remove(uid);
        }
    }

    pub fn begin(&mut self, pod: &mut PodRecord, cause: Cause, sessions: u64, now: Time) {
        pod.drain = Some(Drain::new(cause, pod.spec.services.keys().cloned().collect(), sessions, now));
        self.observe(&pod.spec.uid).last_balanced_in_drain = None;
    }

    pub fn note_report(&mut self, uid: &PodUid, report: Report, now: Time) {
        self.observe(uid).report = Some((now, report));
    }

    /// The pod answered a request through `proxy`. `balanced_at` is when that began, if the proxy chose the pod.
    pub fn note_answer(&mut self, pod: &PodRecord, proxy: Option<IpAddr>, balanced_at: Option<Time>, now: Time) {
        let observed = self.observe(&pod.spec.uid);
        observed.last_answer = Some(now);
        if pod.spec.hook.is_some_and(|hook| !hook.sidecar) && observed.proxies.len() < MAX_PROXIES_PER_POD {
            observed.proxies.extend(proxy);
        }
        if pod.drain.as_ref().is_some_and(|drain| balanced_at > Some(drain.started)) {
            observed.last_balanced_in_drain = observed.last_balanced_in_drain.max(balanced_at);
        }
    }

    /// Replaces what a proxy has counted. With nothing, the proxy is forgotten.
    pub fn note_load(&mut self, proxy: u64, load: HashMap<PodUid, u32>) {
        if load.is_empty() {
            self.loads.remove(&proxy);
        } else {
            self.loads.insert(proxy, load);
        }
    }

    pub fn load_on(&self, uid: &PodUid) -> u32 {
        self.loads.values().filter_map(|load| load.get(uid)).sum()
    }

    pub fn report(&self, uid: &PodUid) -> Option<(Time, Report)> {
        self.observed.get(uid)?.report
    }

    pub fn last_answer(&self, uid: &PodUid) -> Option<Time> {
        self.observed.get(uid)?.last_answer
    }

    pub fn proxies(&self, uid: &PodUid) -> impl Iterator<Item = IpAddr> {
        self.observed.get(uid).into_iter().flat_map(|observed| observed.proxies.iter().copied())
    }

    /// A proxy that still balances onto the pod has not heard of the drain yet, however long it has been.
    pub fn settled_at(&self, uid: &PodUid, drain: &Drain, settle: Duration) -> Time {
        let last_balanced = self.observed.get(uid).and_then(|observed| observed.last_balanced_in_drain);
        drain.started.max(last_balanced.unwrap_or_default()) + settle
    }

    fn observe(&mut self, uid: &PodUid) -> &mut Observed {
        self.observed.entry(uid.clone()).or_default()
    }
}

/// Records that the pod may have gained sessions up to `until` that the table lacks. Returns whether that is news.
pub(super) fn mark_untracked_sessions(pod: &mut PodRecord, until: Time) -> bool {
    let is_news = pod.drain.as_ref().is_none_or(|drain| drain.release.is_none()) && pod.unseen_until < Some(until);
    if is_news {
        pod.unseen_until = Some(until);
    }
    is_news
}

/// Whether the pod can have gained a session in a gap that began at `since`. No proxy sends a new session to a pod that
/// it already knew to be draining.
pub(super) fn is_exposed_to_gap(pod: &PodRecord, since: Time, settle: Duration) -> bool {
    pod.drain.as_ref().is_none_or(|drain| drain.started + settle > since || drain.has_streams)
}

/// Whether the pod's hook sees, or will see, the streams that no replica follows.
pub(super) fn hook_sees_streams(pod: &PodRecord) -> bool {
    pod.spec.has_sidecar_hook() && pod.drain.as_ref().is_none_or(|drain| drain.cause == Cause::Deleted)
}

pub(super) fn release(pod: &mut PodRecord, release: Release) {
    pod.unseen_until = None;
    edit(pod, |drain| drain.release = Some(release));
}

pub(super) fn cancel(pod: &mut PodRecord) {
    pod.drain = None;
}

pub(super) fn edit(pod: &mut PodRecord, change: impl FnOnce(&mut Drain)) {
    if let Some(drain) = &mut pod.drain {
        change(drain);
    }
}
