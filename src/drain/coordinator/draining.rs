//! The steps that start, advance and end a drain.

use super::{BUDGET, Coordinator};
use crate::drain::drains;
use crate::drain::drains::lifecycle::{self, Transition};
use crate::drain::holding::Refusal;
use crate::drain::model::{Name, Report};
use crate::drain::output::{Notice, NoticeKind};
use crate::drain::state::{Cause, Drain, Phase, Reason, Release};
use crate::drain::topology::Pod;
use crate::session::id::PodUid;
use crate::session::table::Fate;
use crate::session::time::Time;

impl Coordinator {
    pub fn start_drain(&mut self, uid: &PodUid, now: Time) {
        let order = self.topology.lend_record(uid).and_then(|pod| lifecycle::order_drain(pod, now));
        self.carry_out(uid, order, now);
    }

    pub fn cancel_drain(&mut self, uid: &PodUid, now: Time) -> Result<(), Refusal> {
        let order = self.topology.lend_record(uid).map_or(Ok(None), |pod| lifecycle::order_cancel(pod, now))?;
        self.carry_out(uid, order, now);
        Ok(())
    }

    pub fn release_now(&mut self, uid: &PodUid, now: Time) -> Result<(), Refusal> {
        if self.finish_departure(uid, Reason::Operator, now) {
            return Ok(());
        }
        self.topology.pod(uid).and_then(Pod::drain).ok_or(Refusal::NotDraining)?;
        self.release(uid, Reason::Operator, now);
        Ok(())
    }

    pub fn report(&mut self, uid: &PodUid, report: Report, now: Time) {
        if let Some(pod) = self.topology.pod(uid) {
            self.drains.note_report(&pod.record, report, self.policy.settle, now);
            self.advance_pod(uid, now);
        }
    }

    pub(super) fn carry_out(&mut self, uid: &PodUid, transition: Option<Transition>, now: Time) {
        match transition {
            None => {}
            Some(Transition::Begin(cause)) => self.begin(uid, cause, now),
            Some(Transition::Cancel) => self.cancel(uid, now),
            Some(Transition::ChangeCause(cause)) => self.edit_drain(uid, |drain| drain.cause = cause),
            Some(Transition::Release(release)) => self.release_with(uid, release, now),
            Some(Transition::Overdue) => {
                self.edit_drain(uid, |drain| drain.overdue = true);
                self.announce(uid, NoticeKind::Overdue, now);
            }
            Some(Transition::Exit) => self.remove_pod(uid, now),
            Some(Transition::Forget) => {
                self.topology.forget_pod(uid);
                self.save_pod(uid);
            }
        }
    }

    pub(super) fn advance_pod(&mut self, uid: &PodUid, now: Time) {
        let Some(pod) = self.topology.pod(uid) else { return };
        let Some(mut drain) = pod.drain().cloned() else { return self.advance_departure(uid, now) };
        if drain.release.is_some() {
            return self.carry_out(uid, lifecycle::after_release(&pod.record, pod.changed(), now), now);
        }
        let (evidence, stored) = (self.evidence(pod, &drain, now), (drain.deadline, drain.has_streams));
        drain.deadline = evidence.deadline(&drain, self.policy.max_drain_ceiling);
        drain.has_streams = evidence.followed + evidence.load > 0 && !drains::hook_sees_streams(&pod.record);
        let (facts, shows_no_stream) = (evidence.facts(&drain, now), evidence.shows_no_stream(now));
        let (reason, explain) = (drain.advance(&facts, now), drain.take_explanation(&facts, now));
        let is_known_to_all = evidence.peers.all_confirmed;
        let changed = stored != (drain.deadline, drain.has_streams);
        self.edit_drain(uid, |old| *old = drain);
        if is_known_to_all {
            self.cut_leases_short(uid, now);
        }
        if shows_no_stream {
            self.close_unfollowed_streams(uid, &self.topology.service_names_of(uid), now);
        }
        match reason {
            Some(reason) => self.release(uid, reason, now),
            None if explain => self.announce(uid, NoticeKind::Held, now),
            None if changed => self.save_pod(uid),
            None => {}
        }
    }

    pub(super) fn close_unfollowed_streams(&mut self, uid: &PodUid, services: &[Name], now: Time) {
        let mut budget = BUDGET;
        self.in_scopes(services, |scope| scope.close_unfollowed_streams(uid, now, &mut budget));
    }

    /// Of a pod that is leaving, or about to.
    pub(super) fn expire_sessions(&mut self, uid: &PodUid, now: Time, budget: &mut usize) {
        self.in_scopes(&self.topology.service_names_of(uid), |scope| {
            scope.expire(uid, now, budget);
            scope.track_exact_expiry(uid, budget);
        });
    }

    fn begin(&mut self, uid: &PodUid, cause: Cause, now: Time) {
        self.expire_sessions(uid, now, &mut { BUDGET });
        let sessions = self.topology.pod(uid).map_or(0, |pod| self.sessions_on(pod));
        let Some(record) = self.topology.lend_record(uid) else { return };
        self.drains.begin(record, cause, sessions, now);
        self.topology.mark_changed(uid, now);
        let deadline = self.topology.pod(uid).and_then(|pod| {
            let drain = pod.drain()?;
            Some(self.evidence(pod, drain, now).deadline(drain, self.policy.max_drain_ceiling))
        });
        self.edit_drain(uid, |drain| drain.deadline = deadline.unwrap_or(now));
        self.announce(uid, NoticeKind::Started, now);
    }

    fn cancel(&mut self, uid: &PodUid, now: Time) {
        // The record is saved only afterwards: one with the new order and the old drain would keep other replicas draining.
        self.notify(uid, NoticeKind::Cancelled, now);
        self.topology.lend_record(uid).into_iter().for_each(drains::cancel);
        self.topology.mark_changed(uid, now);
        self.save_pod(uid);
    }

    pub(super) fn release(&mut self, uid: &PodUid, reason: Reason, now: Time) {
        let Some(pod) = self.topology.pod(uid) else { return };
        // The application said that its work was done, so what the table still lists is not a loss.
        let listed = if reason == Reason::AppHookReturned { 0 } else { self.sessions_on(pod) };
        let sessions_lost = listed + self.drains.take_sessions_lost(uid);
        self.release_with(uid, Release { at: now, reason, sessions_lost }, now);
    }

    fn release_with(&mut self, uid: &PodUid, release: Release, now: Time) {
        if self.topology.pod(uid).and_then(Pod::phase) != Some(Phase::Draining) {
            return;
        }
        let services = self.topology.service_names_of(uid);
        self.count_release(uid, &services, release);
        self.in_scopes(&services, |scope| scope.set_aside(uid, Fate::Removed));
        self.topology.lend_record(uid).into_iter().for_each(|pod| drains::release(pod, release));
        // The other replicas hear of the release first, or they would take the removals for a mistake.
        self.announce(uid, NoticeKind::Released, now);
        self.work_off_backlog(&services, now);
    }

    pub(super) fn count_release(&mut self, uid: &PodUid, services: &[Name], release: Release) {
        if release.sessions_lost > 0 {
            self.in_scopes(services, |scope| scope.count_lost(uid));
        }
        self.totals.sessions_lost += release.sessions_lost;
        *self.totals.released.entry(release.reason).or_default() += 1;
    }

    pub(super) fn edit_drain(&mut self, uid: &PodUid, change: impl FnOnce(&mut Drain)) {
        if let Some(pod) = self.topology.lend_record(uid) {
            drains::edit(pod, change);
        }
    }

    fn announce(&mut self, uid: &PodUid, kind: NoticeKind, now: Time) {
        self.notify(uid, kind, now);
        self.save_pod(uid);
    }

    pub(super) fn notify(&mut self, uid: &PodUid, kind: NoticeKind, now: Time) {
        let notice = self.drain_status(uid, now).map(|drain| Notice { kind, drain });
        self.output.notices.extend(notice);
        self.output.pods.insert(uid.clone());
    }
}
