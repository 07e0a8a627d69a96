//! A client's own id is a session from its first request, although only the answer shows which pod has it.
//!
//! Until then, a second request goes the same way by itself. It waits if the pods have changed, or if the proxy chose
//! the first one's pod and cannot hash the two alike.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::{Scopes, SessionScope};
use crate::drain::exchange::{Exchange, Turn};
use crate::drain::model::Name;
use crate::drain::placement::{Route, Target};
use crate::drain::topology::{Balance, Topology, address_in};
use crate::session::carrier::Carrier;
use crate::session::id::{PodUid, SessionKey};
use crate::session::time::Time;

/// How many of a service's contested first requests a heartbeat names.
const MAX_IN_HEARTBEAT: usize = 1000;

#[derive(Default)]
pub(super) struct FirstRequests(HashMap<SessionKey, FirstRequest>);

struct FirstRequest {
    began: Time,
    ready_pods: usize,
    /// `None` if the proxy chose the pod.
    pod: Option<PodUid>,
    /// The service that it was sent to, and where it had the id, if a proxy can hash that.
    hashed_in: Option<(Name, Carrier)>,
    /// How many requests with the id have gone that way and have no answer.
    unanswered: u32,
}

impl FirstRequest {
    /// Whether a proxy might now choose another pod for the id.
    fn is_contested(&self, balance: Balance, settle: Duration) -> bool {
        balance.ready_pods != self.ready_pods || balance.changed + settle > self.began
    }
}

impl Scopes {
    pub fn contested_first_requests(&self, topology: &Topology, settle: Duration) -> BTreeMap<Name, BTreeSet<String>> {
        let of_service = |name: &Name, requests: &FirstRequests| {
            let balance = topology.endpoints(topology.service(name)?).balance();
            let contested =
                requests.0.iter().filter(|(_, first)| balance.is_grouped || first.is_contested(balance, settle));
            let keys: BTreeSet<String> = contested.take(MAX_IN_HEARTBEAT).map(|(key, _)| key.to_string()).collect();
            (!keys.is_empty()).then(|| (name.clone(), keys))
        };
        let waiting = self.by_service.iter().filter(|(_, state)| !state.first_requests.0.is_empty());
        waiting.filter_map(|(name, state)| of_service(name, &state.first_requests)).collect()
    }
}

impl SessionScope<'_> {
    /// Returns the route of a request whose id has no owner. `route` is the one that it would take by itself.
    pub(super) fn take_turn(
        &mut self,
        target: &Target,
        exchange: &mut Exchange,
        key: SessionKey,
        route: Route,
        now: Time,
    ) -> Route {
        let (endpoints, balance) = (self.endpoints, self.endpoints.balance());
        let carrier = exchange.routing_id().and_then(|id| id.used.carrier.as_ref());
        let carrier = carrier.filter(|carrier| carrier.is_hashable() && !matches!(route, Route::Placed(..)));
        let hashed_in = carrier.map(|carrier| (target.service.clone(), carrier.clone()));
        let Some(first) = self.state.first_requests.0.get_mut(&key) else {
            if self.peers.awaits_first_answer(self.name(), key, now) {
                exchange.turn = Turn::Waiting;
            } else if exchange.followed && route != Route::Refused {
                let pod = if let Route::Placed(uid, _) = &route { Some(uid.clone()) } else { None };
                let first = FirstRequest { began: now, ready_pods: balance.ready_pods, pod, hashed_in, unanswered: 1 };
                self.state.first_requests.0.insert(key, first);
                exchange.turn = Turn::First(key);
            }
            return route;
        };
        let is_hashed_alike = hashed_in.is_some() && hashed_in == first.hashed_in;
        if first.pod.is_none() && (!is_hashed_alike || first.is_contested(balance, self.policy.settle)) {
            exchange.turn = Turn::Waiting;
            return route;
        }
        first.unanswered += 1;
        exchange.turn = Turn::First(key);
        let pod = first.pod.as_ref().and_then(|uid| endpoints.serving(uid, first.began, now));
        pod.and_then(|pod| Some(Route::Placed(pod.spec().uid.clone(), address_in(pod, target)?))).unwrap_or(route)
    }

    /// Whether the first request with this id has no answer yet.
    pub(super) fn awaits_answer(&self, key: SessionKey, now: Time) -> bool {
        self.state.first_requests.0.contains_key(&key) || self.peers.awaits_first_answer(self.name(), key, now)
    }

    /// Whether this is the first request with its id, and a second one would go the same way with no record of it.
    pub(super) fn is_route_repeatable(&self, exchange: &Exchange) -> bool {
        let Turn::First(key) = exchange.turn else { return false };
        let balance = self.endpoints.balance();
        self.state.first_requests.0.get(&key).is_some_and(|first| {
            (first.pod.is_some() || first.hashed_in.is_some())
                && !balance.is_grouped
                && !first.is_contested(balance, self.policy.settle)
        })
    }

    pub(super) fn end_turn(&mut self, exchange: &mut Exchange) {
        if let Turn::First(key) = exchange.turn {
            exchange.turn = Turn::None;
            if let Entry::Occupied(mut first) = self.state.first_requests.0.entry(key) {
                first.get_mut().unanswered -= 1;
                if first.get().unanswered == 0 {
                    first.remove();
                }
            }
        }
    }
}
