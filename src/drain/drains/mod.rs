//! Each pod's drain, and what hooks and proxies have reported about the pod. It calls no other part of the core.

pub(super) mod lifecycle;
pub(super) mod loads;
pub(super) mod rule;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::model::{Name, Report};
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
    /// The drain of each pod that has left some of its services and still serves another. The pod's record cannot hold
    /// it, since the pod is not draining. It is made anew from the record after a restart.
    departures: BTreeMap<PodUid, Drain>,
}

/// What this replica has seen of a pod.
#[derive(Default)]
struct Observed {
    last_answer: Option<Time>,
    /// When a proxy last balanced a request onto the pod although it was draining.
    last_balanced_in_drain: Option<Time>,
    report: Option<(Time, Report)>,
    /// The first report of nothing in flight since the drain settled.
    first_idle: Time,
    /// The addresses of the proxies that report their requests to the pod, kept if it has no sidecar.
    proxies: BTreeSet<IpAddr>,
    /// Sessions that it lost during its drain, because their service was deleted.
    sessions_lost: u64,
}

impl Drains {
    pub fn leaving(&self) -> impl Iterator<Item = &PodUid> {
        self.leaving.iter()
    }

    /// Follows a change to a pod's record. `None` if the pod has been forgotten.
    pub fn track(&mut self, uid: &PodUid, pod: Option<&PodRecord>) {
        if pod.is_none_or(|pod| pod.drain.is_some()) {
            self.departures.remove(uid);
        }
        if pod.is_some_and(|pod| pod.drain.is_some() || !pod.left.is_empty() || self.departures.contains_key(uid)) {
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

    pub fn note_report(&mut self, pod: &PodRecord, report: Report, settle: Duration, now: Time) {
        let settled_at = pod.drain.as_ref().map(|drain| self.settled_at(&pod.spec.uid, drain, settle));
        let observed = self.observe(&pod.spec.uid);
        if report.in_flight == 0 && settled_at.is_some_and(|settled_at| observed.first_idle < settled_at) {
            observed.first_idle = now;
        }
        observed.report = Some((now, report));
    }

    /// The pod answered a request to `service` through `proxy`. `balanced_at` is when that began, if the proxy chose the
    /// pod.
    pub fn note_answer(
        &mut self,
        pod: &PodRecord,
        service: &Name,
        proxy: Option<IpAddr>,
        balanced_at: Option<Time>,
        now: Time,
    ) {
        let observed = self.observe(&pod.spec.uid);
        observed.last_answer = Some(now);
        if pod.spec.hook.is_some_and(|hook| !hook.sidecar) && observed.proxies.len() < MAX_PROXIES_PER_POD {
            observed.proxies.extend(proxy);
        }
        let leaving_since = pod.drain.as_ref().map(|drain| drain.started).or_else(|| pod.left.get(service).copied());
        if leaving_since.is_some() && balanced_at > leaving_since {
            observed.last_balanced_in_drain = observed.last_balanced_in_drain.max(balanced_at);
        }
    }

    pub fn departure(&self, uid: &PodUid) -> Option<&Drain> {
        self.departures.get(uid)
    }

    pub fn begin_departure(&mut self, uid: &PodUid, services: Vec<Name>, sessions: u64, since: Time) {
        self.departures.insert(uid.clone(), Drain::new(Cause::Removed, services, sessions, since));
        self.observe(uid).last_balanced_in_drain = None;
    }

    /// `None` forgets it.
    pub fn set_departure(&mut self, pod: &PodRecord, departure: Option<Drain>) {
        match departure {
            Some(departure) => self.departures.insert(pod.spec.uid.clone(), departure),
            None => self.departures.remove(&pod.spec.uid),
        };
        self.track(&pod.spec.uid, Some(pod));
    }

    pub fn note_sessions_lost(&mut self, uid: &PodUid, count: u64) {
        self.observe(uid).sessions_lost += count;
    }

    pub fn take_sessions_lost(&mut self, uid: &PodUid) -> u64 {
        std::mem::take(&mut self.observe(uid).sessions_lost)
    }

    pub fn report(&self, uid: &PodUid) -> Option<(Time, Report)> {
        self.observed.get(uid)?.report
    }

    pub fn first_idle(&self, uid: &PodUid) -> Time {
        self.observed.get(uid).map_or(Time(0), |observed| observed.first_idle)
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
/// it already knew to be draining, but a session that the table lacks already may have been used.
pub(super) fn is_exposed_to_gap(pod: &PodRecord, since: Time, settle: Duration) -> bool {
    pod.unseen_until.is_some()
        || pod.drain.as_ref().is_none_or(|drain| drain.started + settle > since || drain.has_streams)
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
