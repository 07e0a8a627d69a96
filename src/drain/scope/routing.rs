//! Finds a request's sessions and its pod, and keeps count of the request until it is over.

use std::collections::hash_map::Entry;
use std::time::Duration;

use super::SessionScope;
use crate::drain::exchange::{CarriedId, CarriedSession, Exchange, Stage, Turn};
use crate::drain::placement::{Route, Target};
use crate::drain::topology::{Newcomer, address_in};
use crate::session::carrier::{BODY_HEADER, Carrier};
use crate::session::claim::{Candidate, Candidates, Used};
use crate::session::id::{PodUid, SessionKey};
use crate::session::message::Headers;
use crate::session::slot::Slot;
use crate::session::table::State;
use crate::session::time::Time;

/// What a table knows of an id, from the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::drain) enum Knowledge {
    Served,
    /// The owner of its session is out of reach, so the session moves to the pod that answers.
    Unserved,
    /// Its first request has no answer yet.
    Awaited,
}

impl SessionScope<'_> {
    /// Routes a request.
    pub fn request(&mut self, target: &Target, request: Headers, now: Time) -> Exchange {
        self.common.serial += 1;
        let mut exchange =
            Exchange::new(self.name().clone(), request, (now, self.common.serial), self.can_follow_request());
        let has_oversized_id = self.route(target, &mut exchange, now);
        let is_unknown = exchange.routed_by.is_some() && exchange.owner.is_none();
        let is_unpinned = has_oversized_id || (!exchange.followed && is_unknown);
        self.totals.over_limit += u64::from(is_unpinned);
        self.state.totals.over_limit += u64::from(is_unpinned || !exchange.followed);
        self.state.followed += usize::from(exchange.followed);
        self.traffic.requests += 1;
        self.traffic.with_id += u64::from(exchange.routed_by.is_some());
        if !exchange.followed {
            self.totals.unfollowed += 1;
            self.lose_sight_of_answer(&exchange, now);
        }
        exchange
    }

    /// Routes the request again if one of its ids has been pinned since, or what it waited for is over.
    pub fn reconsider(&mut self, target: &Target, exchange: &mut Exchange, now: Time) {
        if exchange.awaits_first_answer() || exchange.unknown.iter().any(|key| self.served_session(*key, now).is_some())
        {
            self.let_go(exchange, now);
            exchange.serial.0 = now;
            self.route(target, exchange, now);
        }
    }

    /// The request is over, however it ended.
    pub fn finish(&mut self, exchange: &mut Exchange, now: Time) {
        // A proxy that gives up on us hangs up just as it does at the end of a stream.
        let gap = self.common.last_gap;
        let is_in_doubt = gap > exchange.serial.0 && now < gap + Duration::from_secs(5);
        self.stop_following(exchange, !is_in_doubt, now);
    }

    /// The connection to the proxy was lost. The request may well go on.
    pub fn abandon(&mut self, exchange: &mut Exchange, now: Time) {
        match exchange.stage {
            Stage::Routed => self.lose_sight_of_answer(exchange, now),
            Stage::Answered => exchange.opened.iter().for_each(|(session, _)| self.mark_streaming(*session, now)),
            Stage::Finished => {}
        }
        self.stop_following(exchange, false, now);
    }

    /// Another replica will route the request instead.
    pub fn withdraw(&mut self, exchange: &mut Exchange, now: Time) {
        exchange.stage = Stage::Finished;
        self.stop_following(exchange, true, now);
    }

    /// The keys that the request's ids may have, in the order in which they pick its pod.
    pub fn keys_in(&self, request: &Headers) -> Vec<SessionKey> {
        let mut ids = Candidates::read(self.settings(), request).ids;
        ids.retain(|candidate| !candidate.id.is_too_long() && !candidate.used.is_login_password(request));
        ids.sort_by_key(|candidate| !self.is_sticky(&candidate.used));
        ids.iter().flat_map(|it| it.token.iter().chain([&it.id])).map(|id| self.common.key.hash(id)).collect()
    }

    pub fn knowledge_of(&self, key: SessionKey, now: Time) -> Option<Knowledge> {
        match self.session(key, now) {
            Some(_) if self.owner_of(key, now).is_some() => Some(Knowledge::Served),
            Some(_) => Some(Knowledge::Unserved),
            None => self.awaits_answer(key, now).then_some(Knowledge::Awaited),
        }
    }

    /// The pod that serves the session which has this id.
    pub fn owner_of(&self, key: SessionKey, now: Time) -> Option<&PodUid> {
        self.served_session(key, now).map(|(_, pin, _)| &pin.owner)
    }

    pub(super) fn set_route(&mut self, exchange: &mut Exchange, route: Route) {
        self.state.unanswered.remove(&exchange.serial);
        match &route {
            Route::Pinned(uid, _) | Route::Placed(uid, _) => self.move_in_flight(exchange, Some(uid.clone())),
            Route::Balanced | Route::BalancedAfter(_) => _ = self.state.unanswered.insert(exchange.serial),
            Route::Refused => {}
        }
        exchange.route = route;
    }

    /// The route is final once the request has been answered or is over, and is counted then.
    pub(super) fn reach_stage(&mut self, exchange: &mut Exchange, stage: Stage) {
        if std::mem::replace(&mut exchange.stage, stage) == Stage::Routed {
            *self.totals.of_route(&exchange.route) += 1;
            self.state.totals.pinned += u64::from(matches!(exchange.route, Route::Pinned(..)));
            self.common.counters.first_request_timeouts += u64::from(exchange.awaits_first_answer());
            self.state.unanswered.remove(&exchange.serial);
        }
    }

    /// Keeps `session` from being idle until the request is over. `key` is the id that the request knows it by.
    pub(super) fn keep_open(&mut self, exchange: &mut Exchange, session: SessionKey, key: SessionKey) {
        self.table.open(session);
        exchange.opened.push((session, key));
    }

    pub(super) fn move_in_flight(&mut self, exchange: &mut Exchange, to: Option<PodUid>) {
        if exchange.pod == to {
            return;
        }
        if let Some(Entry::Occupied(mut count)) = exchange.pod.take().map(|uid| self.state.in_flight.entry(uid)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if let Some(uid) = &to {
            *self.state.in_flight.entry(uid.clone()).or_default() += 1;
        }
        exchange.pod = to;
    }

    pub(super) fn is_sticky(&self, used: &Used) -> bool {
        used.cookie_name().is_some_and(|name| self.settings().sticky_cookie() == Some(name))
    }

    /// Returns whether the request has an id that is too long.
    fn route(&mut self, target: &Target, exchange: &mut Exchange, now: Time) -> bool {
        let Candidates { ids, has_placeholder } = Candidates::read(self.settings(), &exchange.request);
        let has_oversized_id = ids.iter().any(|candidate| candidate.id.is_too_long());
        exchange.ids.clear();
        exchange.unknown.clear();
        ids.into_iter().filter(|candidate| !candidate.id.is_too_long()).for_each(|it| self.identify(exchange, it, now));
        exchange.drop_leftover_cookies();

        // Our own cookie outranks the application's ids, since two pods may mint the same one of those.
        let rank = |id: &CarriedId| (!id.used.known, id.session.is_none(), !self.is_sticky(&id.used));
        exchange.routed_by = (0..exchange.ids.len()).min_by_key(|index| rank(&exchange.ids[*index]));
        let owner = exchange.routing_id().filter(|id| id.used.known).and_then(|id| {
            let pod = self.endpoints.pod(&id.session.as_ref()?.owner)?;
            Some((pod.spec().uid.clone(), self.endpoints.owner_address(pod, target)?))
        });
        exchange.owner = owner.as_ref().map(|(uid, _)| uid.clone());
        let route = match owner {
            Some((uid, address)) => {
                self.use_sessions(exchange, &uid, now);
                Route::Pinned(uid, address)
            }
            None => self.place(target, exchange, has_placeholder, now),
        };
        self.set_route(exchange, route);
        has_oversized_id
    }

    fn identify(&self, exchange: &mut Exchange, Candidate { id, token, used }: Candidate, now: Time) {
        // A password that many share would draw every login to one pod, and hold that until its deadline.
        if used.is_login_password(&exchange.request) {
            return;
        }
        let token = token.map(|token| self.common.key.hash(&token));
        let key = token.filter(|key| self.session(*key, now).is_some()).unwrap_or_else(|| self.common.key.hash(&id));
        let found = self.session(key, now);
        let known = found.is_some_and(|(_, pin, _)| self.endpoints.serving(&pin.owner, pin.started, now).is_some());
        if !known {
            exchange.unknown.extend(token.into_iter().chain([key]));
        }
        if known || used.carrier != Some(Carrier::MintedUrl) {
            let session = found.map(|(session, pin, state)| CarriedSession {
                key: session,
                owner: pin.owner.clone(),
                was_current: self.table.is_current(session, key),
                was_dormant: state == State::Dormant,
            });
            exchange.ids.push(CarriedId { key, used: Used { known, ..used }, session });
        }
    }

    /// Every id that the request carries to its owner is in use.
    fn use_sessions(&mut self, exchange: &mut Exchange, owner: &PodUid, now: Time) {
        for index in 0..exchange.ids.len() {
            let id = &exchange.ids[index];
            let Some(session) = id.session.as_ref().filter(|session| session.owner == *owner) else { continue };
            let (key, was_current, session) = (id.key, session.was_current, session.key);
            self.touch(session, key, now);
            self.note_carried(session, key, now);
            if !self.table.is_returned(session) {
                self.edit(session, |record| record.is_returned = true);
            }
            // We took a cookie for replaced by another of its name, and the client turns out to have both.
            if !was_current
                && id.used.cookie_name().is_some()
                && !exchange.is_sole_cookie(id)
                && self.table.record(key).is_some_and(|record| record.id.has_been_in(Slot::UNSEEN_COOKIE))
            {
                self.set_slot(session, key, Slot::UNSEEN_COOKIE, false, now);
            }
            self.keep_open(exchange, session, key);
        }
    }

    fn place(&mut self, target: &Target, exchange: &mut Exchange, has_placeholder: bool, now: Time) -> Route {
        let id = exchange.routing_id();
        let newcomer = Newcomer {
            key: id.map(|id| id.key),
            seed: exchange.serial.1,
            misleads_hash: id.map_or(has_placeholder, |id| id.used.is_in_header(BODY_HEADER)),
        };
        let former = id.and_then(|id| self.former_owner(id.session.as_ref()?.key, now));
        let former = former.and_then(|pod| Some(Route::Placed(pod.spec().uid.clone(), address_in(pod, target)?)));
        let route = former.unwrap_or_else(|| self.endpoints.place(target, newcomer, now));
        match newcomer.key {
            Some(key) => self.take_turn(target, exchange, key, route, now),
            None => route,
        }
    }

    /// The answer may hand out an id that we will never see.
    fn lose_sight_of_answer(&mut self, exchange: &Exchange, now: Time) {
        if let Some(pod) = &exchange.pod {
            self.note_untracked(pod);
        } else if exchange.route != Route::Refused && now >= self.state.all_untracked_until {
            self.state.all_untracked_until = now.rounded_up_to_second();
            let (name, settle) = (self.name(), self.policy.settle);
            let pods = self
                .endpoints
                .members()
                .filter(|pod| pod.takes_new_sessions(name) || exchange.serial.0 < pod.changed() + settle);
            pods.for_each(|pod| self.note_untracked(&pod.spec().uid));
        }
    }

    fn stop_following(&mut self, exchange: &mut Exchange, is_over: bool, now: Time) {
        self.reach_stage(exchange, Stage::Finished);
        self.state.followed = self.state.followed.saturating_sub(std::mem::take(&mut exchange.followed).into());
        let tied = exchange.tied.take();
        for (session, key) in std::mem::take(&mut exchange.opened) {
            self.table.close(session);
            self.touch(session, key, now + exchange.trusted);
            self.note_request_closed(session, is_over, tied == Some(session), now);
        }
        self.let_go(exchange, now);
    }

    /// Undoes all that routing the request has booked.
    fn let_go(&mut self, exchange: &mut Exchange, now: Time) {
        self.move_in_flight(exchange, None);
        self.state.unanswered.remove(&exchange.serial);
        self.end_turn(exchange);
        exchange.turn = Turn::None;
        for (session, key) in std::mem::take(&mut exchange.opened) {
            self.table.close(session);
            self.touch(session, key, now);
        }
    }
}
