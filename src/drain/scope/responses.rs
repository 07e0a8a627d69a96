//! Learns from a response's headers, body and trailers, in this order: which pod has the request's session, whether that
//! has ended, which ids are minted, and which cookies are cleared.

use std::net::SocketAddr;

use super::SessionScope;
use super::minting::Minted;
use crate::drain::exchange::{CarriedId, Exchange, Stage, Upstream};
use crate::drain::faults::FaultKind;
use crate::drain::placement::Target;
use crate::session::body::{BodyReader, Found};
use crate::session::ending::Ending;
use crate::session::id::{PodUid, SessionKey};
use crate::session::message::Headers;
use crate::session::reading::{Mint, Reading};
use crate::session::time::Time;

const MAX_UNKNOWN_ADDRESSES: usize = 1024;

impl SessionScope<'_> {
    /// Learns from the response headers. Returns a `Set-Cookie` to send in place of any of that name.
    pub fn response(
        &mut self,
        exchange: &mut Exchange,
        upstream: Upstream,
        response: &Headers,
        now: Time,
    ) -> Option<String> {
        self.reach_stage(exchange, Stage::Answered);
        let (is_route_repeatable, named) = (self.is_route_repeatable(exchange), exchange.pod.clone());
        self.end_turn(exchange);
        let pod = upstream.pod.and_then(|address| self.pod_that_answered(address, now));
        self.move_in_flight(exchange, pod.clone());
        let landed_elsewhere = exchange.owner.is_some() && upstream.pod.is_some() && exchange.owner != pod;
        self.totals.landed_elsewhere += u64::from(landed_elsewhere);
        self.state.totals.landed_elsewhere += u64::from(landed_elsewhere);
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

        let is_only_adopted = exchange.adopted_at.is_some() && !exchange.has_ended && reading.mints.is_empty();
        exchange.is_repeatable = is_route_repeatable && is_only_adopted && named.is_none_or(|named| named == pod);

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
        self.undo_adoption_if_rejected(exchange, &reading, now);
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

    fn keep_minted_open(&mut self, exchange: &mut Exchange, minted: &Minted) {
        minted.ids.iter().for_each(|(session, key)| self.keep_open(exchange, *session, *key));
    }
}
