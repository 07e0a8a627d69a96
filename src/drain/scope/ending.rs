//! Ends sessions: by a logout, by a status that says the pod lacks them, by a cleared cookie, or by an operator.

use super::SessionScope;
use crate::drain::exchange::{CarriedId, Exchange};
use crate::drain::record::RemovalCause;
use crate::session::id::{PodUid, SessionKey};
use crate::session::reading::{Clear, Reading};
use crate::session::slot::Slot;
use crate::session::table::IdRecord;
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
        let over = exchange.ids.iter().filter(|id| is_over(id));
        let over = over.filter_map(|id| Some((id, self.record_on(exchange, id, pod)?)));
        let over = over.filter(|(id, record)| self.can_end(exchange, id, record));
        let (ours, theirs): (Vec<_>, Vec<_>) = over.partition(|(id, _)| self.is_sticky(&id.used));
        let subject = theirs.into_iter().min_by_key(|(id, record)| !self.is_personal(id, &record.id));
        let ours: Vec<_> =
            ours.into_iter().filter(|(_, record)| !self.is_another_tabs(exchange, record.session)).collect();
        subject.into_iter().chain(ours).for_each(|(_, record)| _ = self.end_session(record.session, now));
        true
    }

    /// Removes cookies as a browser would. Returns whether that has ended a session, by leaving it with no cookie.
    pub(super) fn apply_clears(&mut self, exchange: &Exchange, reading: &Reading, pod: &PodUid, now: Time) -> bool {
        let mut affected = Vec::new();
        for clear in &reading.clears {
            for (id, session) in exchange.ids_on(pod) {
                let is_own = self.record_on(exchange, id, pod).is_some() && !self.may_be_anothers(exchange, id);
                if is_own && self.clear_cookie(exchange, clear, id, session.key, now) {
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

    /// Our cookie shares a session with the id of the browser's first tab. Returns whether the request is another tab's.
    fn is_another_tabs(&self, exchange: &Exchange, session: SessionKey) -> bool {
        let ids = self.table.ids_of(session);
        let mut of_tab = exchange.ids.iter().filter(|id| id.used.cookie_name().is_none()).peekable();
        ids.0.iter().any(|id| id.slots.iter().any(|change| !change.slot.is_cookie()))
            && of_tab.peek().is_some()
            && of_tab.all(|id| ids.get(id.key).is_none())
    }

    /// Whether a logout that carries this id is about its session, which other clients may be using.
    fn can_end(&self, exchange: &Exchange, carried: &CarriedId, record: &IdRecord) -> bool {
        let is_of_scheme = |id: &&CarriedId| id.used.scheme == carried.used.scheme && !self.is_sticky(&id.used);
        let of_scheme = exchange.ids.iter().filter(is_of_scheme);
        if self.may_be_anothers(exchange, carried) {
            // The pod has ended the id for all who have it, but any other id of the session may be another client's.
            return of_scheme.count() == 1 && self.table.ids_of(record.session).0.len() == 1;
        }
        // The client's own id may be one that we lack, and this one only a credential beside it.
        let mut preferred = of_scheme.take_while(|id| id.used.carrier != carried.used.carrier);
        self.is_personal(carried, &record.id) || preferred.all(|id| id.used.known)
    }

    /// The record of a carried id whose session was on `pod` when the request began, and still is.
    fn record_on(&self, exchange: &Exchange, carried: &CarriedId, pod: &PodUid) -> Option<IdRecord> {
        let was_here = carried.session.as_ref().is_some_and(|then| then.owner == *pod);
        self.record_of(exchange, carried).filter(|record| was_here && record.pin.owner == *pod)
    }
}
