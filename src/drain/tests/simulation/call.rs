//! A replica's side of a request, as in `ext_proc/call.rs` and `cache.rs`.

use super::clients::Message;
use super::excuses::pin_key;
use super::plan::{Ids, Plan, Setup};
use super::pods::address;
use super::replica::Replica;
use crate::drain::caching::Grant;
use crate::drain::exchange::{Exchange, Upstream};
use crate::drain::lease_board::Lease;
use crate::drain::placement::{Route, Target};
use crate::drain::tests::chat;

pub type Granted = (Grant, Option<Lease>);

fn target() -> Target {
    Target { service: chat(), port: 80, subset: String::new() }
}

impl Replica {
    /// `None` if it passes the question on. `cached` is the pod that the proxy remembers. `is_back` if it has
    /// been asked about this request before.
    pub fn route(&mut self, plan: &Plan, message: &Message, cached: Option<u32>, is_back: bool) -> Option<Exchange> {
        let mut exchange = self.begin(plan, message);
        if exchange.has_unknown_id() {
            let has_caught_up = self.catch_up();
            self.reconsider(&mut exchange);
            let can_pass_on =
                !has_caught_up && cached.is_none() && self.keeper.read(|fleet, _| (2..5).contains(&fleet.replicas()));
            if can_pass_on && !is_back && exchange.unowned_key().is_some() {
                self.keeper.update(|fleet, now| fleet.withdraw(&mut exchange, now));
                return None;
            }
        }
        if let Some(pod) = cached.filter(|_| !matches!(exchange.route, Route::Pinned(..))) {
            self.keeper.update(|fleet, now| fleet.heed_cache(&target(), &mut exchange, address(pod), now));
        }
        Some(exchange)
    }

    pub fn reconsider(&self, exchange: &mut Exchange) {
        self.keeper.update(|fleet, now| fleet.reconsider(&target(), exchange, now));
    }

    pub fn learn(&mut self, plan: &Plan, exchange: &mut Exchange, message: &Message) -> Option<Granted> {
        let upstream = Upstream { pod: message.pod.map(address), proxy: None };
        let before = self.limit_counts();
        let grant = self.keeper.update(|fleet, now| {
            fleet.response(exchange, upstream, &message.response(plan.ids), now);
            fleet.grant_with_lease(exchange, plan.setup == Setup::File, now)
        });
        self.note_told(message, plan.ids == Ids::Chosen);
        self.note_limits(plan, before);
        self.catch_up();
        grant
    }

    pub fn finish(&self, mut exchange: Exchange) {
        self.keeper.update(|fleet, now| fleet.finish(&mut exchange, now));
    }

    /// The cache routed the request, and its response matters.
    pub fn tell(&mut self, plan: &Plan, message: &Message) -> Granted {
        self.catch_up();
        let mut exchange = self.begin(plan, message);
        let grant = self.learn(plan, &mut exchange, message);
        self.finish(exchange);
        grant.unwrap_or_default()
    }

    pub fn note_missed(&mut self, plan: &Plan, messages: &[Message]) {
        self.catch_up();
        let before = self.limit_counts();
        for message in messages {
            let (request, response) = (message.request(plan.ids), message.response(plan.ids));
            let pod = address(message.pod.unwrap());
            self.keeper.update(|fleet, now| fleet.note_missed(&target(), request, pod, &response, now));
            self.note_told(message, plan.ids == Ids::Chosen);
        }
        self.note_limits(plan, before);
        self.catch_up();
    }

    fn limit_counts(&self) -> (u64, u64) {
        self.keeper.read(|fleet, _| (fleet.totals().over_limit, fleet.counters().sessions_evicted))
    }

    fn note_limits(&mut self, plan: &Plan, before: (u64, u64)) {
        let (after, is_full) = (self.limit_counts(), self.sessions() >= plan.max_sessions);
        self.was_full = (is_full && after.0 > before.0, is_full && after.1 > before.1);
    }

    fn begin(&self, plan: &Plan, message: &Message) -> Exchange {
        self.keeper.update(|fleet, now| fleet.request(&target(), message.request(plan.ids), now)).unwrap()
    }

    /// For the oracle: the replica has seen the id that the client will use next.
    fn note_told(&self, message: &Message, with_carried_id: bool) {
        let id = message.minted.as_ref().or(message.id.as_ref().filter(|_| with_carried_id));
        let key = id.map(|id| self.keeper.read(|fleet, _| pin_key(fleet.key(), id)));
        self.wire.lock().delivered.extend(key);
    }
}
