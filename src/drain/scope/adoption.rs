//! Gives a session to the pod that has accepted its request: an id that no pod had, one whose owner cannot serve it, or
//! a dormant one.

use std::time::Duration;

use super::SessionScope;
use super::writing::NewSession;
use crate::drain::exchange::{CarriedId, CarriedSession, Exchange};
use crate::drain::topology::Pod;
use crate::session::id::{PodUid, SessionKey};
use crate::session::reading::{Mint, Reading};
use crate::session::slot::Slot;
use crate::session::table::{Id, IdRecord, Mark, MarkKind, Origin, Pin, PinState, State};
use crate::session::time::Time;
use crate::timing::WRITE_PATIENCE;

/// A gRPC call that fails this soon after its headers rejected its id. A later failure is a stream that broke.
const REJECTION_WINDOW: Duration = Duration::from_secs(5);

impl<'a> SessionScope<'a> {
    /// The pod that had the session before it last moved.
    pub(super) fn former_owner(&self, session: SessionKey, now: Time) -> Option<&'a Pod> {
        self.endpoints.pod(&self.served_session(former_owner_key(session), now)?.1.owner)
    }

    /// The pod has accepted a request whose id had no owner within reach, so the session is on this pod now.
    pub(super) fn take_over(&mut self, exchange: &mut Exchange, reading: &Reading, pod: &PodUid, now: Time) {
        let Some(id) = exchange.routing_id() else { return };
        let (key, seen_owner) = (id.key, id.session.as_ref().map(|session| session.owner.clone()));
        let session = match self.session(key, now).map(|(session, pin, _)| (session, pin.owner.clone())) {
            Some((session, owner)) if Some(&owner) == seen_owner.as_ref() => {
                if owner != *pod && !self.move_session(session, pod, now) {
                    return;
                }
                let carried = exchange.ids.iter_mut().filter_map(|id| id.session.as_mut());
                carried.filter(|carried| carried.key == session).for_each(|carried| carried.owner = pod.clone());
                session
            }
            // Another request's answer came first.
            Some((session, owner)) if self.served_session(key, now).is_some() => {
                if owner != *pod {
                    self.note_untracked(pod);
                }
                session
            }
            _ if self.adopt(exchange, id, reading, pod, now) => {
                exchange.adopted_at = Some(now);
                // Only this client has our cookie, so what the response mints joins it.
                for id in exchange.ids.iter_mut().filter(|id| id.key == key && self.is_sticky(&id.used)) {
                    id.session =
                        Some(CarriedSession { key, owner: pod.clone(), was_current: true, was_dormant: false });
                }
                return self.keep_open(exchange, key, key);
            }
            _ => return,
        };
        self.touch(session, key, now);
        self.keep_open(exchange, session, key);
    }

    /// Makes a session of an id that a client brought, unless the response ends or replaces it.
    fn adopt(&mut self, exchange: &Exchange, id: &CarriedId, reading: &Reading, pod: &PodUid, now: Time) -> bool {
        let repeat = reading.mints.iter().find(|mint| self.common.key.hash(&mint.id) == id.key);
        let is_gone =
            reading.says_gone(&exchange.request, &id.used) || (repeat.is_none() && reading.may_clear(&id.used));
        // Many may log in with one credential at once, and would keep it pinned before any body had replaced it.
        let is_replaced = self.is_replaced(exchange, id, reading) || id.used.is_login_credential(&exchange.request);
        if id.used.ends || reading.is_logout(&id.used) || is_gone || is_replaced {
            return false;
        }
        let slot = repeat.map(|mint| mint.slot).filter(|slot| slot.is_cookie());
        let slot = slot.or(id.used.carrier.as_ref().map(Slot::of_carrier)).unwrap_or(Slot::NONE);
        // A replica that is behind may lack the id's real session, whose claim must then be the later one.
        let is_behind = self.policy.shared && now > self.peers.synced_at() + WRITE_PATIENCE;
        let started = if is_behind { self.peers.synced_at() - WRITE_PATIENCE } else { now };
        let (origin, standing, mark) = (Origin::Adopted, PinState::Live, MarkKind::Ordinary);
        self.start_session(NewSession { key: id.key, owner: pod, origin, slot, standing, started, mark }, now)
    }

    fn is_replaced(&self, exchange: &Exchange, id: &CarriedId, reading: &Reading) -> bool {
        let is_new = |mint: &Mint| {
            let key = self.common.key.hash(&mint.id);
            exchange.ids.iter().all(|carried| carried.key != key)
        };
        !self.is_sticky(&id.used) && reading.mints.iter().any(|mint| mint.replaces(&id.used) && is_new(mint))
    }

    /// An unknown id that the response replaces leaves no pin, also if the new id comes after the headers.
    pub(super) fn undo_adoption_if_replaced(&mut self, exchange: &Exchange, reading: &Reading, now: Time) {
        if let Some((at, id)) = exchange.adopted_at.zip(exchange.routing_id())
            && self.is_replaced(exchange, id, reading)
            && self.is_used_once(id.key, at)
        {
            self.end_session(id.key, now);
        }
    }

    /// An unknown id that the trailers reject or end leaves no pin.
    pub(super) fn undo_adoption_if_rejected(&mut self, exchange: &Exchange, reading: &Reading, now: Time) {
        if let Some((at, id)) = exchange.adopted_at.zip(exchange.routing_id())
            && (reading.says_end || (!reading.accepted && now < at + REJECTION_WINDOW && self.is_used_once(id.key, at)))
        {
            self.end_session(id.key, now);
        }
    }

    fn is_used_once(&self, session: SessionKey, adopted_at: Time) -> bool {
        self.table.open_streams(session) == 1 && self.table.pin(session).is_some_and(|pin| pin.last_used == adopted_at)
    }

    /// Gives a session, with all its ids, to `pod`. Returns whether it did.
    fn move_session(&mut self, session: SessionKey, pod: &PodUid, now: Time) -> bool {
        let is_released = self.endpoints.pod(pod).is_none_or(Pod::is_released);
        let Some(old) = self.table.pin(session).filter(|_| !is_released).cloned() else { return false };
        let is_coming_back = self.former_owner(session, now).is_some_and(|former| former.spec().uid == *pod);
        let ids = self.table.ids_of(session).0;
        let started = ids.iter().fold(now, |started, id| self.table.next_start(id.key, started));
        let pin = Pin { owner: pod.clone(), standing: PinState::Live, started, last_used: now };
        for id in ids {
            let id = Id { session_started: started, ..id };
            self.write(IdRecord { id, session, pin: pin.clone(), is_returned: true, mark: Mark::default() });
        }
        self.common.counters.sessions_moved += 1;
        // Routes may send one client to two subsets by turns. Once it has come back, it holds a pod in each.
        if self.endpoints.serving(&old.owner, old.started, now).is_some() {
            let mark = if is_coming_back { MarkKind::Ordinary } else { MarkKind::Dormant };
            let (key, origin, standing) = (former_owner_key(session), Origin::Adopted, PinState::Live);
            self.start_session(
                NewSession { key, owner: &old.owner, origin, slot: Slot::NONE, standing, started: now, mark },
                now,
            );
            self.totals.sessions_started -= u64::from(self.session_on(key, &old.owner).is_some());
        }
        true
    }

    /// A pod that accepts a request of a dormant session has that session after all.
    pub(super) fn wake_sessions(&mut self, exchange: &Exchange, pod: &PodUid, now: Time) {
        for (_, session) in exchange.ids_on(pod) {
            if self.table.state(session.key) == Some(State::Dormant) {
                self.set_mark(session.key, MarkKind::Ordinary, now);
            }
        }
    }
}

/// The key under which the table remembers where a session was before it last moved. No id hashes to it.
fn former_owner_key(session: SessionKey) -> SessionKey {
    SessionKey(session.0.map(|byte| !byte))
}
