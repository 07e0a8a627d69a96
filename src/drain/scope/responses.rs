//! Learns from a response's headers, body and trailers, in this order: which pod has the request's session, whether that
//! has ended, which ids are minted, and which cookies are cleared.

use std::net::SocketAddr;
use std::time::Duration;

use super::SessionScope;
use super::minting::Minted;
use super::writing::NewSession;
use crate::drain::exchange::{CarriedId, Exchange, Stage, Upstream};
use crate::drain::faults::FaultKind;
use crate::drain::placement::Target;
use crate::drain::topology::Pod;
use crate::session::body::{BodyReader, Found};
use crate::session::ending::Ending;
use crate::session::id::{PodUid, SessionKey};
use crate::session::message::Headers;
use crate::session::reading::{Mint, Reading};
use crate::session::slot::Slot;
use crate::session::table::{Id, IdRecord, Mark, MarkKind, Origin, Pin, Standing, State};
use crate::session::time::Time;
use crate::timing::WRITE_PATIENCE;

/// A gRPC call that fails this soon after its headers rejected its id. A later failure is a stream that broke.
const REJECTION_WINDOW: Duration = Duration::from_secs(5);
const MAX_UNKNOWN_ADDRESSES: usize = 1024;

impl<'a> SessionScope<'a> {
    /// Learns from the response headers. Returns a `Set-Cookie` to send in place of any of that name.
    pub fn response(
        &mut self,
        exchange: &mut Exchange,
        upstream: Upstream,
        response: &Headers,
        now: Time,
    ) -> Option<String> {
        self.reach_stage(exchange, Stage::Answered);
        self.end_turn(exchange);
        let pod = upstream.pod.and_then(|address| self.pod_that_answered(address, now));
        self.move_in_flight(exchange, pod.clone());
        let landed_elsewhere = exchange.owner.is_some() && upstream.pod.is_some() && exchange.owner != pod;
        self.totals.landed_elsewhere += u64::from(landed_elsewhere);
        let pod = pod?;

        let mut reading = Reading::of_headers(self.settings(), &exchange.request, response, now);
        if reading.accepted && landed_elsewhere {
            // The session stays with its owner, and this pod may have begun one of its own under the same id.
            self.note_untracked(&pod);
        } else if reading.accepted && exchange.owner.is_none() && !exchange.awaits_first_answer() {
            self.take_over(exchange, &reading, &pod, now);
        }
        if reading.accepted {
            self.wake_sessions(exchange, &pod, now);
        }
        exchange.has_ended = self.apply_endings(exchange, &reading, &pod, now);
        let cookie = self.offer_cookie(exchange, &mut reading, now);
        let minted = self.apply_mints(exchange, &reading, exchange.has_ended, &pod, now);
        exchange.has_pinned_mints = minted.are_all_pinned && !minted.ids.is_empty();
        self.keep_minted_open(exchange, &minted);
        exchange.has_ended |= self.apply_clears(exchange, &reading, &pod, now);

        let subject = self.subject(exchange, &pod);
        let used = subject.map(|id| &id.used);
        let body = (!exchange.has_ended || used.is_some())
            .then(|| BodyReader::expecting(self.settings(), &exchange.request, used, response));
        let tied = subject.filter(|id| reading.opens_stream && id.used.scheme.ended_by.contains(&Ending::StreamClose));
        exchange.tied = tied.and_then(|id| self.session_on(id.key, &pod));
        exchange.body = body.flatten();
        if reading.opens_stream {
            self.note_stream_opened(exchange, now);
        }
        cookie
    }

    /// Pins an id that the exchange's [`BodyReader`] found.
    pub fn minted_in_body(&mut self, exchange: &mut Exchange, found: &Found, now: Time) {
        let mint = exchange.body.as_ref().and_then(|reader| reader.mint_of(found));
        let Some((mint, pod)) = mint.filter(|mint| !self.settings().is_placeholder(&mint.id)).zip(exchange.pod.clone())
        else {
            return;
        };
        let reading = Reading::of_mint(mint);
        self.undo_adoption_if_replaced(exchange, &reading, now);
        let minted = self.apply_mints(exchange, &reading, exchange.has_ended, &pod, now);
        self.keep_minted_open(exchange, &minted);
        if found.ends_with_stream
            && let Some((session, _)) = minted.ids.first()
        {
            exchange.tied = Some(*session);
            self.note_stream_opened(exchange, now);
        }
    }

    /// A gRPC call's outcome is in its trailers, and they may hand out an id too.
    pub fn trailers(&mut self, exchange: &Exchange, trailers: &Headers, now: Time) {
        let Some(pod) = &exchange.pod else { return };
        let reading = Reading::of_trailers(self.settings(), &exchange.request, trailers, now);
        if let Some((at, id)) = exchange.adopted_at.zip(exchange.routing_id())
            && (reading.says_end || (!reading.accepted && now < at + REJECTION_WINDOW && self.is_used_once(id.key, at)))
        {
            self.end_session(id.key, now);
        }
        self.undo_adoption_if_replaced(exchange, &reading, now);
        let has_ended = self.apply_endings(exchange, &reading, pod, now) || exchange.has_ended;
        self.apply_mints(exchange, &reading, has_ended, pod, now);
    }

    /// Learns from an exchange that a proxy routed to `address` with no answer from us. It is old news, so it ends nothing
    /// and moves nothing.
    pub fn missed(&mut self, target: &Target, request: Headers, address: SocketAddr, response: &Headers, now: Time) {
        self.common.counters.missed_requests += 1;
        self.note_fault(FaultKind::RoutedWithoutUs, now);
        self.table.touch_all(now);
        let mut exchange = self.request(target, request, now);
        exchange.stage = Stage::Answered;
        if let Some(pod) = self.pod_that_answered(address, now) {
            let reading = Reading::of_headers(self.settings(), &exchange.request, response, now);
            let is_unknown =
                exchange.routing_id().is_some_and(|id| id.session.is_none() && !self.table.has_ended(id.key));
            if reading.accepted && is_unknown {
                self.take_over(&mut exchange, &reading, &pod, now);
            }
            let is_news = |mint: &Mint| {
                let key = self.common.key.hash(&mint.id);
                self.table.session_of(key).is_none() && !self.table.has_ended(key)
            };
            let reading =
                Reading { mints: reading.mints.iter().filter(|mint| is_news(mint)).cloned().collect(), ..reading };
            self.apply_mints(&exchange, &reading, false, &pod, now);
            // The proxy's list is bounded, and its other workers may have more.
            if exchange.owner.as_ref() != Some(&pod) {
                self.note_untracked(&pod);
            }
        }
        self.finish(&mut exchange, now);
    }

    /// The pod that had the session before it last moved.
    pub(super) fn former_owner(&self, session: SessionKey, now: Time) -> Option<&'a Pod> {
        self.endpoints.pod(&self.served_session(former_owner_key(session), now)?.1.owner)
    }

    pub(super) fn session_on(&self, key: SessionKey, pod: &PodUid) -> Option<SessionKey> {
        self.table.session_of(key).filter(|session| self.table.pin(*session).is_some_and(|pin| pin.owner == *pod))
    }

    /// The application's id that the request is about. It is the one that routed the request, unless that is our cookie.
    fn subject<'e>(&self, exchange: &'e Exchange, pod: &PodUid) -> Option<&'e CarriedId> {
        let is_here = |id: &&CarriedId| id.session.as_ref().is_some_and(|session| session.owner == *pod);
        let mut others = exchange.ids.iter().filter(|id| !self.is_sticky(&id.used));
        let routing = exchange.routing_id()?;
        Some(if self.is_sticky(&routing.used) {
            others.clone().find(is_here).or(others.next()).unwrap_or(routing)
        } else {
            routing
        })
    }

    fn pod_that_answered(&mut self, address: SocketAddr, now: Time) -> Option<PodUid> {
        let pod = self.endpoints.pod_at(address).map(|pod| pod.spec().uid.clone());
        let unknown = &mut self.state.unknown_addresses;
        if pod.is_none() && (unknown.len() < MAX_UNKNOWN_ADDRESSES || unknown.contains_key(&address)) {
            unknown.insert(address, now);
        }
        pod
    }

    /// The pod has accepted a request whose id had no owner within reach, so the session is on this pod now.
    fn take_over(&mut self, exchange: &mut Exchange, reading: &Reading, pod: &PodUid, now: Time) {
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
            Some((session, _)) if self.served_session(key, now).is_some() => session,
            _ if self.adopt(exchange, id, reading, pod, now) => {
                exchange.adopted_at = Some(now);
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
        if id.used.ends || reading.is_logout(&id.used) || is_gone || self.is_replaced(exchange, id, reading) {
            return false;
        }
        let slot = repeat.map(|mint| mint.slot).filter(|slot| slot.is_cookie());
        let slot = slot.or(id.used.carrier.as_ref().map(Slot::of_carrier)).unwrap_or(Slot::NONE);
        // A replica that is behind may lack the id's real session, whose claim must then be the later one.
        let is_behind = self.policy.shared && now > self.peers.synced_at() + WRITE_PATIENCE;
        let started = if is_behind { self.peers.synced_at() - WRITE_PATIENCE } else { now };
        let (origin, standing, mark) = (Origin::Adopted, Standing::Live, MarkKind::Ordinary);
        self.start_session(NewSession { key: id.key, owner: pod, origin, slot, standing, started, mark }, now)
    }

    fn is_replaced(&self, exchange: &Exchange, id: &CarriedId, reading: &Reading) -> bool {
        let is_new = |mint: &Mint| !self.repeats_carried_id(exchange, mint);
        !self.is_sticky(&id.used) && reading.mints.iter().any(|mint| mint.replaces(&id.used) && is_new(mint))
    }

    /// An unknown id that the response replaces leaves no pin, also if the new id comes after the headers.
    fn undo_adoption_if_replaced(&mut self, exchange: &Exchange, reading: &Reading, now: Time) {
        if let Some((at, id)) = exchange.adopted_at.zip(exchange.routing_id())
            && self.is_replaced(exchange, id, reading)
            && self.is_used_once(id.key, at)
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
        let pin = Pin { owner: pod.clone(), standing: Standing::Live, started, last_used: now };
        for id in ids {
            let id = Id { session_started: started, ..id };
            self.write(IdRecord { id, session, pin: pin.clone(), is_returned: true, mark: Mark::default() });
        }
        self.common.counters.sessions_moved += 1;
        // Routes may send one client to two subsets by turns. Once it has come back, it holds a pod in each.
        if self.endpoints.serving(&old.owner, old.started, now).is_some() {
            let mark = if is_coming_back { MarkKind::Ordinary } else { MarkKind::Dormant };
            let (key, origin, standing) = (former_owner_key(session), Origin::Adopted, Standing::Live);
            self.start_session(
                NewSession { key, owner: &old.owner, origin, slot: Slot::NONE, standing, started: now, mark },
                now,
            );
            self.totals.sessions_started -= u64::from(self.session_on(key, &old.owner).is_some());
        }
        true
    }

    /// A pod that accepts a request of a dormant session has that session after all.
    fn wake_sessions(&mut self, exchange: &Exchange, pod: &PodUid, now: Time) {
        for (_, session) in exchange.ids_on(pod) {
            if self.table.state(session.key) == Some(State::Dormant) {
                self.set_mark(session.key, MarkKind::Ordinary, now);
            }
        }
    }

    fn keep_minted_open(&mut self, exchange: &mut Exchange, minted: &Minted) {
        minted.ids.iter().for_each(|(session, key)| self.keep_open(exchange, *session, *key));
    }
}

/// The key under which the table remembers where a session was before it last moved. No id hashes to it.
fn former_owner_key(session: SessionKey) -> SessionKey {
    SessionKey(session.0.map(|byte| !byte))
}
