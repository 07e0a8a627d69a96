//! Ends sessions: by a logout, by a status that says the pod lacks them, by a cleared cookie, or by an operator.

use super::SessionScope;
use crate::drain::exchange::{CarriedId, CarriedSession, Exchange};
use crate::drain::record::RemovalCause;
use crate::session::id::{PodUid, SessionKey};
use crate::session::reading::{Clear, Reading};
use crate::session::slot::Slot;
use crate::session::table::Origin;
use crate::session::time::Time;

impl SessionScope<'_> {
    /// Ends the session that has this id. Returns whether there was one.
    pub fn end_session(&mut self, key: SessionKey, now: Time) -> bool {
        let Some(session) = self.table.session_of(key) else { return false };
        let at = self.table.next_start(session, now);
        self.table.end(session, at).iter().for_each(|removed| self.publish_removal(removed, RemovalCause::Ended(at)));
        true
    }

    /// Returns whether the response says that the request's session is over.
    pub(super) fn apply_endings(&mut self, exchange: &Exchange, reading: &Reading, pod: &PodUid, now: Time) -> bool {
        // A pod no longer has an id that it has replaced, and says so, while the session lives on.
        let is_over = |id: &CarriedId| {
            let was_current = id.session.as_ref().is_none_or(|session| session.was_current);
            reading.is_logout(&id.used) || (was_current && reading.says_gone(&exchange.request, &id.used))
        };
        if !reading.says_end && !exchange.ids.iter().any(is_over) {
            return false;
        }
        // One request ends one of the application's sessions. Another id beside it may be a credential that many share.
        let over = exchange.ids_on(pod).filter(|(id, session)| is_over(id) && self.speaks_for_session(id, session));
        let (ours, theirs): (Vec<_>, Vec<_>) = over.map(|(id, _)| id).partition(|id| self.is_sticky(&id.used));
        let is_personal =
            |id: &CarriedId| self.table.record(id.key).is_some_and(|record| self.is_personal(id, &record.id));
        let subject = theirs.into_iter().min_by_key(|id| !is_personal(id));
        subject.into_iter().chain(ours).for_each(|id| _ = self.end_session(id.key, now));
        true
    }

    /// Removes cookies as a browser would. Returns whether that has ended a session, by leaving it with no cookie.
    pub(super) fn apply_clears(&mut self, exchange: &Exchange, reading: &Reading, pod: &PodUid, now: Time) -> bool {
        let mut affected = Vec::new();
        for clear in &reading.clears {
            for (id, session) in exchange.ids_on(pod) {
                if self.speaks_for_session(id, session) && self.clear_cookie(exchange, clear, id, session.key, now) {
                    affected.push(session.key);
                }
            }
        }
        affected.retain(|session| !self.table.ids_of(*session).has_cookie());
        affected.iter().for_each(|session| _ = self.end_session(*session, now));
        !affected.is_empty()
    }

    /// Returns whether the session had that cookie.
    fn clear_cookie(
        &mut self,
        exchange: &Exchange,
        clear: &Clear,
        carried: &CarriedId,
        session: SessionKey,
        now: Time,
    ) -> bool {
        let ids = self.table.ids_of(session);
        if let Some(holder) = ids.holder(clear.slot) {
            self.set_slot(session, holder.key, clear.slot, true, now);
            return true;
        }
        let is_unseen = ids
            .get(carried.key)
            .is_some_and(|id| id.is_unseen_cookie() || !id.slots.iter().any(|change| change.slot.is_cookie()));
        let is_that_cookie =
            clear.is_in_scope && carried.used.cookie_name() == Some(&clear.name) && exchange.is_sole_cookie(carried);
        if is_unseen && is_that_cookie {
            self.set_slot(session, carried.key, Slot::UNSEEN_COOKIE, true, now);
        }
        is_unseen && is_that_cookie
    }

    /// Whether the client that carries this id must be the session's own, and not one that has a stale or shared id.
    fn speaks_for_session(&self, carried: &CarriedId, session: &CarriedSession) -> bool {
        self.table.record(carried.key).is_some_and(|record| {
            record.pin.owner == session.owner
                && record.id.origin != Origin::Shared
                && (session.was_current || self.is_personal(carried, &record.id))
        })
    }
}
