//! What a drain would hold if it began now. Nothing here changes anything.

use super::Coordinator;
use crate::drain::topology::Service;
use crate::session::id::PodUid;
use crate::session::table::Lifetimes;
use crate::session::time::Time;
use crate::timing::TRUST;

#[derive(Debug, PartialEq)]
pub(crate) struct Preview {
    pub sessions: u64,
    /// When the pod would be released if no session were used again. Open streams and its own preStop may add to that.
    pub earliest_end: Time,
    pub deadline: Time,
}

impl Coordinator {
    /// For a deletion with the pod's whole grace period, or for the drain that is running. `None` for a pod that is
    /// not ours, or has been released.
    pub fn preview(&self, uid: &PodUid, now: Time) -> Option<Preview> {
        let pod = self.topology.pod(uid).filter(|pod| !pod.is_released())?;
        let sessions = self.sessions_on(pod);
        if let Some(status) = self.drain_status(uid, now).filter(|_| pod.drain().is_some()) {
            return Some(Preview { sessions, earliest_end: status.expected_end, deadline: status.deadline });
        }
        if pod.is_unprotected() {
            return Some(Preview { sessions, earliest_end: now, deadline: now });
        }
        let own_grace = pod.spec().hook.map(|hook| hook.own_grace()).unwrap_or_default();
        let services = || self.topology.services_holding(pod);
        let longest = services().map(|it| it.spec.settings.longest_drain(own_grace, self.policy.max_drain_ceiling));
        let deadline = now + longest.max().unwrap_or_default();
        let ends_of = |service: &Service| {
            let settings = &service.spec.settings;
            let unknown_sessions = pod.record.unseen_until.map(|gap| gap + settings.idle_timeout());
            service.table.last_hold(uid, Lifetimes::of(settings), now + TRUST).max(unknown_sessions)
        };
        let earliest_end = services().filter_map(ends_of).fold(now + self.policy.settle, Time::max).min(deadline);
        Some(Preview { sessions, earliest_end, deadline })
    }
}
