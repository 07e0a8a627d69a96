//! A pod that has left some of its services, and still serves another, is not draining. It stays in those services until
//! the release rule lets it go from them.

use super::Coordinator;
use crate::drain::drains::lifecycle::HISTORY;
use crate::drain::model::Name;
use crate::drain::output::NoticeKind;
use crate::drain::state::{Reason, Release};
use crate::session::id::PodUid;
use crate::session::time::Time;

impl Coordinator {
    pub(super) fn advance_departure(&mut self, uid: &PodUid, now: Time) {
        let Some(pod) = self.topology.pod(uid) else { return };
        let left: Vec<Name> = pod.record.left.keys().cloned().collect();
        let Some(since) = pod.record.left.values().max().copied() else {
            let released = self.drains.departure(uid).and_then(|departure| departure.release);
            if released.is_none_or(|release| now >= release.at + HISTORY) {
                self.drains.set_departure(&pod.record, None);
            }
            return;
        };
        let is_new = self.drains.departure(uid).is_none_or(|known| known.release.is_some() || known.services != left);
        if is_new {
            let sessions = self.sessions_in(uid, &left);
            self.drains.begin_departure(uid, left, sessions, since);
        }
        let Some(mut departure) = self.drains.departure(uid).cloned() else { return };
        let evidence = self.evidence(pod, &departure, now);
        departure.deadline = evidence.deadline(&departure, self.policy.max_drain_ceiling);
        let (facts, shows_no_stream) = (evidence.facts(&departure, now), evidence.shows_no_stream(now));
        let (reason, explain) = (departure.advance(&facts, now), departure.take_explanation(&facts, now));
        let services = departure.services.clone();
        self.drains.set_departure(&pod.record, Some(departure));
        if shows_no_stream {
            self.close_unfollowed_streams(uid, &services, now);
        }
        if is_new || explain {
            self.notify(uid, if is_new { NoticeKind::Started } else { NoticeKind::Held }, now);
        }
        if let Some(reason) = reason {
            self.finish_departure(uid, reason, now);
        }
    }

    /// Returns whether the pod had a departure that was not over.
    pub(super) fn finish_departure(&mut self, uid: &PodUid, reason: Reason, now: Time) -> bool {
        let departure = self.drains.departure(uid).filter(|departure| departure.release.is_none()).cloned();
        let Some((mut departure, pod)) = departure.zip(self.topology.pod(uid)) else { return false };
        let services = departure.services.clone();
        let release = Release { at: now, reason, sessions_lost: self.sessions_in(uid, &services) };
        (departure.release, departure.exited) = (Some(release), Some(now));
        self.drains.set_departure(&pod.record, Some(departure));
        self.count_release(uid, &services, release);
        self.notify(uid, NoticeKind::Released, now);
        services.iter().for_each(|name| self.drop_membership(uid, name));
        self.work_off_backlog(&services, now);
        true
    }
}
