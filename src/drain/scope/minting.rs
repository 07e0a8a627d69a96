//! Decides which session an id that a response hands out belongs to. Two users must never become one session.

use super::SessionScope;
use super::writing::NewSession;
use crate::drain::exchange::{CarriedId, CarriedSession, Exchange};
use crate::drain::faults::FaultKind;
use crate::drain::record::RemovalCause;
use crate::session::claim::AUTHORIZATION;
use crate::session::ending::Ending;
use crate::session::id::{PodUid, SessionKey};
use crate::session::reading::{Mint, Reading, Via};
use crate::session::slot::Slot;
use crate::session::table::{Id, IdRecord, MarkKind, Origin, PinState, SlotChange, State};
use crate::session::time::Time;

pub(super) struct Minted {
    /// Each new id that routes to the pod, after its session.
    pub ids: Vec<(SessionKey, SessionKey)>,
    pub are_all_pinned: bool,
}

/// A carried id whose session a minted id joins.
struct Parent {
    session: SessionKey,
    id: Id,
    /// The client will send the minted id in its place.
    is_replaced: bool,
}

impl SessionScope<'_> {
    /// `has_ended` if the same response has ended the request's session.
    pub(super) fn apply_mints(
        &mut self,
        exchange: &Exchange,
        reading: &Reading,
        has_ended: bool,
        pod: &PodUid,
        now: Time,
    ) -> Minted {
        let mut minted = Minted { ids: Vec::new(), are_all_pinned: true };
        if reading.mints.is_empty() {
            return minted;
        }
        // What a logout hands out must not bring the client back to a draining pod.
        let is_leaving = self.endpoints.pod(pod).is_none_or(|pod| pod.is_leaving(self.name()));
        if has_ended && (is_leaving || (reading.says_end && exchange.ids.is_empty())) {
            return minted;
        }
        let mut siblings: Vec<(&Mint, SessionKey)> = Vec::new();
        let (offered, others): (Vec<&Mint>, Vec<&Mint>) = reading.mints.iter().partition(|mint| self.is_offered(mint));
        for mint in others.into_iter().chain(offered) {
            let key = self.common.key.hash(&mint.id);
            if mint.id.is_too_long() {
                self.count_over_limit();
                minted.are_all_pinned = false;
            } else if self.note_echo(exchange, key, pod, now) || minted.ids.iter().any(|(_, known)| *known == key) {
                self.note_cookie_set_again(exchange, mint, key, pod, now);
            } else {
                // Cookies and headers that one response hands out go to one client.
                let is_sibling = |other: &Mint| {
                    other.scheme == mint.scheme
                        && (self.is_offered(mint) || other.carrier().and(mint.carrier()).is_some())
                };
                let sibling = siblings.iter().find(|(other, _)| is_sibling(other)).map(|(_, session)| *session);
                let was_known = self.table.session_of(key).is_some();
                let session = self.mint(exchange, mint, sibling, has_ended, pod, now);
                siblings.extend(session.filter(|_| !was_known).map(|session| (mint, session)));
                minted.ids.extend(session.map(|session| (session, key)));
                minted.are_all_pinned &= session.is_some();
            }
        }
        minted
    }

    /// Returns whether the response only repeats a carried id. The client may go back to it, however slow the request was,
    /// so it counts as just used. If its session has dropped it meanwhile, it must be minted anew.
    fn note_echo(&mut self, exchange: &Exchange, key: SessionKey, pod: &PodUid, now: Time) -> bool {
        let Some(carried) = exchange.ids.iter().find(|id| id.key == key) else { return false };
        if let Some(session) = self.session_on(key, pod) {
            self.note_carried(session, key, now);
            return true;
        }
        self.table.session_of(key).is_some() || self.record_of(exchange, carried).is_none_or(|it| it.pin.owner != *pod)
    }

    /// Whether only one client can have the id: the pod minted it, and for nobody else.
    pub(super) fn is_personal(&self, carried: &CarriedId, id: &Id) -> bool {
        match id.origin {
            Origin::Minted => true,
            Origin::Unrecorded => carried.used.cookie_name().is_some(),
            Origin::Adopted => self.is_sticky(&carried.used),
            Origin::Shared => false,
        }
    }

    /// Whether the id is stale or shared, so that the client which carries it need not be its session's own.
    pub(super) fn may_be_anothers(&self, exchange: &Exchange, carried: &CarriedId) -> bool {
        carried.session.as_ref().zip(self.record_of(exchange, carried)).is_some_and(|(then, record)| {
            record.id.origin == Origin::Shared || !(then.was_current || self.is_personal(carried, &record.id))
        })
    }

    /// What the table has of a carried id now. During a slow request, its session may have dropped it for newer ones.
    pub(super) fn record_of(&self, exchange: &Exchange, carried: &CarriedId) -> Option<IdRecord> {
        self.table.record(carried.key).or_else(|| {
            let session = carried.session.as_ref()?.key;
            let is_the_same = |first: &IdRecord| first.session == session && first.pin.started <= exchange.serial.0;
            let first = self.table.record(session).filter(is_the_same)?;
            // A session keeps its first id, and all the others were minted.
            let id = Id { key: carried.key, origin: Origin::Minted, slots: Vec::new(), ..first.id };
            Some(IdRecord { id, ..first })
        })
    }

    /// Returns the id's session, if the id routes to `pod` afterwards.
    fn mint(
        &mut self,
        exchange: &Exchange,
        mint: &Mint,
        sibling: Option<SessionKey>,
        has_ended: bool,
        pod: &PodUid,
        now: Time,
    ) -> Option<SessionKey> {
        let key = self.common.key.hash(&mint.id);
        if let Some((session, pin, _)) = self.served_session(key, now).filter(|(.., state)| *state != State::Dormant) {
            let is_here = pin.owner == *pod;
            self.note_minted_again(exchange, mint, session, is_here, pod, now);
            return is_here.then_some(session);
        }
        let parent = self.parent(exchange, mint, pod);
        if let Some(Parent { session, id, is_replaced: true }) = &parent
            && !id.has_been_in(mint.slot)
        {
            let slot = id.slots.first().map_or(Slot::UNSEEN_COOKIE, |change| change.slot);
            self.set_slot(*session, id.key, slot, true, now);
        }
        if let Some(session) = parent.map(|parent| parent.session).or(sibling) {
            return self.add_id(session, key, mint.slot, now).then_some(session);
        }
        // A slow answer may hand out an id of a session that has ended meanwhile.
        let mut of_scheme =
            exchange.ids_on(pod).filter(|(id, _)| id.used.scheme == mint.scheme && !mint.forks(&id.used));
        let is_late = !has_ended && of_scheme.any(|(id, _)| self.record_of(exchange, id).is_none());
        let mark = if is_late { MarkKind::Dormant } else { MarkKind::Ordinary };
        let standing = if self.is_offered(mint) { PinState::Offered } else { PinState::Live };
        let new = NewSession { key, owner: pod, origin: Origin::Minted, slot: mint.slot, standing, started: now, mark };
        self.start_session(new, now).then_some(key)
    }

    fn parent(&self, exchange: &Exchange, mint: &Mint, pod: &PodUid) -> Option<Parent> {
        let as_parent = |(carried, then): (&CarriedId, &CarriedSession)| {
            let IdRecord { id, session, pin, .. } = self.record_of(exchange, carried)?;
            let is_related = pin.owner == *pod && carried.used.scheme == mint.scheme && !mint.forks(&carried.used);
            let is_replaced = takes_place_of(exchange, mint, carried, &id) && !self.is_sticky(&carried.used);
            // Two clients may bring one stale id at once, so only the first answer rotates it.
            let is_rotation = is_replaced
                && then.was_current
                && self.table.is_current(session, carried.key)
                && id.origin != Origin::Shared
                && !carried.used.is_in_header(AUTHORIZATION);
            // A cookie stays in one jar, while a token may be passed around.
            let is_passed_around =
                || carried.used.cookie_name().is_none() && self.is_anothers_slot(exchange, mint, session);
            // Each of a browser's tabs may have such an id, and `ended-by` must end only the tab's own.
            let may_be_a_tabs =
                self.is_sticky(&carried.used) && !mint.slot.is_cookie() && !mint.scheme.ended_by.is_empty();
            // The same goes for each of a user's jobs, if `ended-by` ends one by naming it.
            let may_be_a_jobs =
                !is_replaced && !mint.slot.is_cookie() && mint.scheme.ended_by.iter().any(Ending::names_an_id);
            let joins = is_rotation || (self.is_personal(carried, &id) && (is_replaced || !is_passed_around()));
            (is_related && joins && !may_be_a_tabs && !may_be_a_jobs).then_some(Parent { session, id, is_replaced })
        };
        exchange.ids_on(pod).filter_map(as_parent).min_by_key(|parent| !parent.is_replaced)
    }

    /// Whether a client that is not this one uses the session's id in the mint's slot: this one would have sent it.
    fn is_anothers_slot(&self, exchange: &Exchange, mint: &Mint, session: SessionKey) -> bool {
        let ids = self.table.ids_of(session);
        let mut sent = exchange.ids.iter().filter(|id| id.session.as_ref().is_some_and(|then| then.key == session));
        let has_sent_one = sent.any(|carried| ids.get(carried.key).is_none_or(|id| id.has_been_in(mint.slot)));
        let is_in_use = ids.holder(mint.slot).is_some_and(|holder| holder.used > Time(0));
        matches!(mint.via, Via::Carrier { is_in_scope: true, .. }) && is_in_use && !has_sent_one
    }

    fn add_id(&mut self, session: SessionKey, key: SessionKey, slot: Slot, now: Time) -> bool {
        let Some(first) = self.table.record(session) else { return false };
        // An id that began a session on this pod would stay with it, however idle that is.
        let since = self.table.next_start(key, now);
        if key != session
            && let Some(earlier) = self.table.take(key)
        {
            self.publish_removal(&earlier, RemovalCause::Ended(since));
        }
        let at = self.table.ids_of(session).next_change(slot, now);
        let slots = vec![SlotChange { at, cleared: false, slot }];
        // Ids are kept by when they were minted, so no two of one slot may tie.
        let id = Id {
            key,
            since: since.max(at),
            session_started: first.pin.started,
            origin: Origin::Minted,
            used: Time(0),
            slots,
        };
        self.write(IdRecord { id, ..first })
    }

    /// The response hands out an id that the request did not carry, and that a session has already.
    fn note_minted_again(
        &mut self,
        exchange: &Exchange,
        mint: &Mint,
        session: SessionKey,
        is_here: bool,
        pod: &PodUid,
        now: Time,
    ) {
        let key = self.common.key.hash(&mint.id);
        if is_here && exchange.is_of(session, pod) {
            return self.fill_slot(session, key, mint.slot, now);
        }
        if !is_here {
            self.note_collision(pod, now);
        }
        if self.table.record(key).is_some_and(|record| record.id.origin != Origin::Shared) {
            self.edit(key, |record| record.id.origin = Origin::Shared);
        }
    }

    /// The pod has minted an id that a session on another pod has.
    pub fn note_collision(&mut self, pod: &PodUid, now: Time) {
        self.state.id_collisions += 1;
        // With our own cookie in use, the collision misroutes nobody.
        if self.settings().sticky_cookie().is_none() {
            self.note_fault(FaultKind::IdCollision, now);
            self.note_untracked(pod);
        }
    }

    /// A cookie that is set to a value which we know shows its domain and path.
    fn note_cookie_set_again(&mut self, exchange: &Exchange, mint: &Mint, key: SessionKey, pod: &PodUid, now: Time) {
        let Some(session) = self.session_on(key, pod).filter(|_| mint.slot.is_cookie()) else { return };
        if exchange.ids.iter().any(|id| id.key == key && self.may_be_anothers(exchange, id)) {
            return;
        }
        self.fill_slot(session, key, mint.slot, now);
        let is_that_cookie = |id: &CarriedId| id.key == key && exchange.is_sole_cookie(id) && mint.replaces(&id.used);
        if self.table.record(key).is_some_and(|record| record.id.is_unseen_cookie())
            && exchange.ids.iter().any(is_that_cookie)
        {
            self.set_slot(session, key, Slot::UNSEEN_COOKIE, true, now);
        }
    }

    fn fill_slot(&mut self, session: SessionKey, key: SessionKey, slot: Slot, now: Time) {
        if self.table.ids_of(session).holder(slot).is_none_or(|holder| holder.key != key) {
            self.set_slot(session, key, slot, false, now);
        }
    }
}

/// Whether the client will send the minted id where it sent `carried`.
fn takes_place_of(exchange: &Exchange, mint: &Mint, carried: &CarriedId, id: &Id) -> bool {
    let is_slot_unknown = !id.has_cookie_scope();
    let is_only_candidate = match mint.via {
        Via::Carrier { .. } if carried.used.cookie_name().is_some() => {
            is_slot_unknown && exchange.is_sole_cookie(carried)
        }
        Via::Carrier { .. } => id.origin != Origin::Minted,
        Via::Source(_) => mint.scheme.carriers.len() == 1,
    };
    id.has_been_in(mint.slot) || (is_only_candidate && mint.replaces(&carried.used))
}
