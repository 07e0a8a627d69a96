//! The steps that grant and renew leases, and that keep the lease board up to date.

use std::sync::Arc;

use super::{BUDGET, Coordinator};
use crate::drain::caching::Grant;
use crate::drain::exchange::Exchange;
use crate::drain::lease_board::{Lease, LeaseBoard, PodTag, SessionTag};
use crate::drain::model::Health;
use crate::drain::topology::Pod;
use crate::session::id::PodUid;
use crate::session::time::Time;
use crate::timing::{STALL, TRUST};

impl Coordinator {
    pub fn lease_board(&self) -> &Arc<LeaseBoard> {
        &self.lease_board
    }

    /// A response that hands out an id gets no lease, since a grant has room for only one of the two.
    pub fn grant_with_lease(
        &mut self,
        exchange: &mut Exchange,
        proxy_reports_load: bool,
        now: Time,
    ) -> Option<(Grant, Option<Lease>)> {
        let grant = self.grant(exchange, proxy_reports_load, now)?;
        Some((grant, if grant.minted { None } else { self.lease(exchange, now) }))
    }

    fn lease(&mut self, exchange: &mut Exchange, now: Time) -> Option<Lease> {
        let can_be_confirmed = self.topology.pod(exchange.pod.as_ref()?).is_some_and(can_have_leases);
        if exchange.trusted.is_zero() || !can_be_confirmed || self.is_behind(now) {
            return None;
        }
        self.scope(&exchange.service)?.lease(exchange, now)
    }

    /// Puts on the board what the steps since the last output have changed.
    pub fn update_lease_board(&mut self, now: Time) {
        if !self.policy.cache {
            return;
        }
        for voided in self.output.voided_sessions.drain(..).filter(|voided| voided.idle_at > now) {
            self.lease_board.void_session(PodTag::of(&voided.owner), SessionTag::of(voided.session), now);
        }
        self.output.voided_pods.iter().for_each(|uid| self.lease_board.void_pod(uid));
        self.output.pods.union(&self.output.voided_pods).for_each(|uid| self.post_pod(uid, now));
        self.lease_board.vouch(now, self.falls_behind_at().unwrap_or(now + STALL));
    }

    pub(super) fn post_pod(&self, uid: &PodUid, now: Time) {
        match self.topology.pod(uid).filter(|pod| can_have_leases(pod)) {
            Some(pod) => self.lease_board.admit_pod(uid, pod.record.unseen_until, now),
            None => self.lease_board.void_pod(uid),
        }
    }

    /// Records a batch of the renewals that check-ins were granted. Returns whether more may be queued.
    pub(super) fn record_renewals(&mut self, now: Time) -> bool {
        let renewals = self.lease_board.take_renewals(BUDGET);
        for (uid, lease) in &renewals {
            let services = self.topology.service_names_of(uid);
            let renews = |name| self.scope(name).is_some_and(|mut scope| scope.renew(lease, uid, now));
            if !services.iter().any(renews) {
                self.lease_board.void_session(lease.pod, lease.session, now);
            }
        }
        renewals.len() == BUDGET
    }

    /// Every replica knows of the pod's drain, so its leases end at each worker's next check-in.
    pub(super) fn cut_leases_short(&mut self, uid: &PodUid, now: Time) {
        let mut budget = BUDGET;
        self.in_scopes(&self.topology.service_names_of(uid), |scope| scope.end_leases(uid, now + TRUST, &mut budget));
    }
}

fn can_have_leases(pod: &Pod) -> bool {
    pod.spec().health == Health::Ready && pod.drain().is_none() && pod.record.left.is_empty()
}
