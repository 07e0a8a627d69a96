//! The steps that record what this replica may have missed, and what is wrong at the moment.

use std::time::Duration;

use super::Coordinator;
use crate::drain::drains;
use crate::drain::faults::{Fault, FaultKind};
use crate::drain::model::Name;
use crate::drain::topology::Pod;
use crate::session::id::PodUid;
use crate::session::table::State;
use crate::session::time::Time;
use crate::timing::SILENT_AFTER;

/// Two watches of one cluster differ for less than this in the ordinary course of things.
const WATCH_SLACK: Duration = Duration::from_secs(10);
/// The most that two translations between replicas' clocks add to a time.
const LONGEST_ECHO: Duration = Duration::from_secs(2);
/// How long a watch takes to show what happened while this replica stood still.
const WATCH_CATCH_UP: Duration = Duration::from_secs(1);

impl Coordinator {
    pub fn touch_all(&mut self, now: Time) {
        self.each_scope(|scope| scope.touch_all(now));
    }

    pub fn note_gap(&mut self, since: Time, now: Time) {
        self.touch_all(now);
        self.scopes.note_gap(now);
        // A session that holds its pod briefly, or not at all, may have been taken up again.
        let has_idle_sessions = |pod: &Pod| {
            self.topology.services_of(pod).any(|service| {
                let has = |states: &[State]| service.table.count_in(&pod.spec().uid, states) > 0;
                has(&[State::Offered, State::Lapsed, State::Dormant, State::Ending])
                    || (service.spec.settings.unreturned_timeout().is_some() && has(&[State::Unreturned]))
            })
        };
        let exposed = self.pods_where(|pod| {
            drains::is_exposed_to_gap(&pod.record, since, self.policy.settle) || has_idle_sessions(pod)
        });
        exposed.iter().for_each(|uid| self.mark_untracked_sessions(uid, now));
    }

    pub fn note_gap_in(&mut self, service: &Name, now: Time) {
        let tables = [self.group_names(service), vec![service.clone()]].concat();
        self.in_scopes(&tables, |scope| scope.touch_all(now));
        self.members_of(service).iter().for_each(|uid| self.mark_untracked_sessions(uid, now));
    }

    /// A pod that started during a gap is shown by the watch only afterwards. Its start is by another machine's clock, so
    /// one that is shown right after the gap counts too.
    pub(super) fn expose_new_pod_to_last_gap(&mut self, uid: &PodUid, now: Time) {
        let (gap, started) = (self.scopes.last_gap(), self.topology.pod(uid).and_then(|pod| pod.spec().started));
        if gap > Time(0) && started.is_some_and(|started| started <= gap || now <= gap + WATCH_CATCH_UP) {
            self.mark_untracked_sessions(uid, gap);
        }
    }

    pub fn mark_untracked_sessions(&mut self, uid: &PodUid, until: Time) {
        if self.topology.lend_record(uid).is_some_and(|pod| drains::mark_untracked_sessions(pod, until)) {
            self.save_pod(uid);
        }
    }

    /// Takes in the end of the pod's last gap as another replica has recorded it. That record replaced ours in the store,
    /// so one that lacks our gap is answered with ours.
    pub(super) fn merge_untracked_sessions(&mut self, uid: &PodUid, theirs: Option<Time>) {
        let Some(pod) = self.topology.lend_record(uid) else { return };
        // Our own time comes back a little changed from a replica whose clock differs. Saving that would start an
        // endless echo.
        let may_be_echo = match (pod.unseen_until, theirs) {
            (Some(ours), Some(theirs)) => ours.since(theirs).max(theirs.since(ours)) < LONGEST_ECHO,
            (ours, theirs) => ours == theirs,
        };
        let is_news = theirs.is_some_and(|until| drains::mark_untracked_sessions(pod, until));
        if !may_be_echo && is_news {
            self.save_pod(uid);
        } else if !may_be_echo && pod.unseen_until.is_some() {
            self.gaps_to_repeat.insert(uid.clone());
        }
    }

    /// Answering each record at once could multiply them without end, among replicas whose clocks differ.
    pub(super) fn repeat_gaps(&mut self) {
        for uid in std::mem::take(&mut self.gaps_to_repeat) {
            if self.topology.pod(&uid).is_some() {
                self.save_pod(&uid);
            }
        }
    }

    /// Records the pods on which a scope has seen a session that it could not track. Rounding keeps a stream of such
    /// sessions to one write a second.
    pub fn record_untracked(&mut self, now: Time) {
        for uid in self.scopes.take_untracked() {
            self.mark_untracked_sessions(&uid, now.rounded_up_to_second());
        }
    }

    pub fn note_fault(&mut self, kind: FaultKind, now: Time) {
        self.faults.note(kind.into(), now);
    }

    pub fn set_fault(&mut self, kind: FaultKind, is_present: bool) {
        self.faults.set(kind.into(), is_present);
    }

    pub fn faults(&self, now: Time) -> Vec<Fault> {
        let is_silent = !self.is_cut_off() && self.peers.heard().is_some_and(|heard| now >= heard + SILENT_AFTER);
        let differs = self
            .topology
            .differs_from_peers_since(self.peers.last_refill)
            .is_some_and(|since| now >= since + WATCH_SLACK);
        let derived = [is_silent.then_some(FaultKind::ReplicaSilent), differs.then_some(FaultKind::PodsDiffer)];
        self.faults
            .at(now)
            .chain(derived.into_iter().flatten().map(Fault::from))
            .chain(self.scopes.faults(now))
            .collect()
    }

    /// Streams on the pod are no longer followed, which matters unless its sidecar shows them to its hook.
    pub(super) fn lose_streams(&mut self, uid: &PodUid, now: Time) {
        if !self.topology.pod(uid).is_some_and(|pod| drains::hook_sees_streams(&pod.record)) {
            self.mark_untracked_sessions(uid, now);
        }
    }

    pub(super) fn pods_where(&self, test: impl Fn(&Pod) -> bool) -> Vec<PodUid> {
        self.topology.pods().filter(|pod| test(pod)).map(|pod| pod.spec().uid.clone()).collect()
    }
}
