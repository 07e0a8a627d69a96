//! Which of a service's pods can take a request.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::members::Pod;
use crate::drain::model::{Health, ServiceSpec};
use crate::drain::placement::{Route, Target};
use crate::session::id::{PodUid, SessionKey};
use crate::session::settings::WhenAlone;
use crate::session::time::Time;
use crate::timing::{REACH, STAND_IN_REACH};

/// An owner that has been unready for this long, outside a drain, loses its sessions.
const UNREADY_LIMIT: Duration = Duration::from_secs(60);

/// One service and its pods, to read.
#[derive(Clone, Copy)]
pub(in crate::drain) struct Endpoints<'a> {
    pub spec: &'a ServiceSpec,
    pub(super) members: &'a BTreeSet<PodUid>,
    pub(super) by_address: &'a HashMap<SocketAddr, PodUid>,
    pub(super) pods: &'a HashMap<PodUid, Pod>,
    pub(super) peers_pods: &'a HashMap<PodUid, Pod>,
}

/// What a proxy's balancer goes by.
#[derive(Clone, Copy)]
pub(in crate::drain) struct Balance {
    pub ready_pods: usize,
    pub changed: Time,
    /// A route may send the next request to another service, which has other pods.
    pub is_grouped: bool,
}

/// What a request with no owner is placed by.
#[derive(Clone, Copy)]
pub(in crate::drain) struct Newcomer {
    pub key: Option<SessionKey>,
    /// Spreads the requests that have no id.
    pub seed: u64,
    /// The proxy's hash would miss the request's id, or take a placeholder for one.
    pub misleads_hash: bool,
}

impl<'a> Endpoints<'a> {
    /// A pod of the service, by this replica's sources or else by another replica's.
    pub fn pod(&self, uid: &PodUid) -> Option<&'a Pod> {
        let is_member = |pod: &&Pod| pod.membership(&self.spec.name).is_some();
        self.pods.get(uid).filter(is_member).or_else(|| self.peers_pods.get(uid).filter(is_member))
    }

    pub fn pod_at(&self, address: SocketAddr) -> Option<&'a Pod> {
        let is_there = |pod: &&Pod| {
            pod.membership(&self.spec.name).is_some_and(|it| it.addresses.values().any(|at| *at == address))
        };
        self.by_address
            .get(&address)
            .and_then(|uid| self.pods.get(uid))
            .or_else(|| self.peers_pods.values().find(is_there))
    }

    pub fn balance(&self) -> Balance {
        Balance {
            ready_pods: self.members().filter(|pod| pod.takes_new_sessions(&self.spec.name)).count(),
            changed: self.members().map(|pod| pod.changed).max().unwrap_or_default(),
            is_grouped: self.spec.settings.group().is_some(),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &'a Pod> + Clone + use<'a> {
        let pods = self.pods;
        self.members.iter().filter_map(move |uid| pods.get(uid))
    }

    /// The pod, if it can still serve a session that it has had since `started`. A session that began after the pod
    /// was seen to fail shows that our view of the pod is behind.
    pub fn serving(&self, uid: &PodUid, started: Time, now: Time) -> Option<&'a Pod> {
        self.pod(uid).filter(|pod| !pod.is_released()).filter(|pod| match pod.spec().health {
            Health::Ready => true,
            Health::Unready => pod.is_leaving(&self.spec.name) || now < pod.changed.max(started) + UNREADY_LIMIT,
            Health::Down => started > pod.changed && now < started + UNREADY_LIMIT,
        })
    }

    /// Where a session's owner can be reached. With `across-subsets`, every subset's cluster has it, as `DRAINING`.
    ///
    /// A subset in which no pod is known to be may come from a DestinationRule in the caller's namespace. The owner is
    /// named then too, and the proxy balances the request if its cluster lacks that address.
    pub fn owner_address(&self, pod: &Pod, target: &Target) -> Option<SocketAddr> {
        let is_unknown_subset = || self.members().all(|member| address_in(member, target).is_none());
        let anywhere = pod.membership(&target.service)?.addresses.get(&target.port).copied();
        address_in(pod, target).or_else(|| {
            anywhere
                .filter(|_| self.spec.settings.across_subsets || pod.is_guest(&target.service) || is_unknown_subset())
        })
    }

    /// When a waypoint will have a stand-in to pick, if the target has only draining pods. `None` if it has a ready one.
    pub fn stand_in_due(&self, target: &Target) -> Option<Time> {
        let name = &target.service;
        let own = self.members().filter(|pod| !pod.is_guest(name) && address_in(pod, target).is_some());
        if own.clone().any(|pod| pod.takes_new_sessions(name)) {
            return None;
        }
        let left_at = |pod: &Pod| pod.drain().map(|drain| drain.started).or_else(|| pod.record.left.get(name).copied());
        own.filter_map(left_at).max().map(|at| at + STAND_IN_REACH)
    }

    /// Routes a request that has no owner.
    pub fn place(&self, target: &Target, Newcomer { key, seed, misleads_hash }: Newcomer, now: Time) -> Route {
        let name = &target.service;
        let reachable =
            self.members().filter(|pod| !pod.is_guest(name)).filter_map(|pod| Some((pod, address_in(pod, target)?)));
        let ready = reachable.clone().filter(|(pod, _)| pod.takes_new_sessions(name));
        let leaving = reachable.filter(|(pod, _)| pod.is_leaving(name));
        let seed = key.map_or(seed, |key| xxh3_64_with_seed(&key.0, 0));

        if ready.clone().next().is_some() {
            let known = ready.clone().filter(|(pod, _)| now >= pod.changed + REACH);
            let none_known = known.clone().next().is_none();
            if none_known && leaving.clone().next().is_some() {
                return Route::BalancedAfter(ready.map(|(pod, _)| pod.changed + REACH).min().unwrap_or(now));
            }
            if !misleads_hash && (key.is_none() || self.spec.hashed.contains(&(target.port, target.subset.clone()))) {
                return Route::Balanced;
            }
            return rendezvous(known, seed).or_else(|| rendezvous(ready, seed)).unwrap_or(Route::Balanced);
        }

        let settings = &self.spec.settings;
        let accepts = |pod: &Pod| {
            let default = if pod.spec().stateful { WhenAlone::Refuse } else { WhenAlone::Accept };
            // After a gap, an id that the table lacks may well belong to an established session.
            let maybe_old =
                key.is_some() && pod.record.unseen_until.is_some_and(|at| now < at + settings.idle_timeout());
            settings.when_alone.unwrap_or(default) == WhenAlone::Accept || maybe_old
        };
        let serving = |pod: &Pod| pod.spec().health != Health::Down && !pod.is_released();
        let open = leaving.clone().filter(|(pod, _)| serving(pod) && accepts(pod));
        let healthy = open.clone().filter(|(pod, _)| pod.spec().health == Health::Ready);
        let refused = leaving.clone().any(|(pod, _)| !accepts(pod));
        let otherwise = if refused { Route::Refused } else { Route::Balanced };
        rendezvous(healthy, seed).or_else(|| rendezvous(open, seed)).unwrap_or(otherwise)
    }
}

/// The pod's address, if it belongs to the target's subset.
pub(in crate::drain) fn address_in(pod: &Pod, target: &Target) -> Option<SocketAddr> {
    let membership = pod.membership(&target.service)?;
    let in_subset = target.subset.is_empty() || membership.subsets.contains(&target.subset);
    membership.addresses.get(&target.port).copied().filter(|_| in_subset)
}

fn rendezvous<'a>(pods: impl Iterator<Item = (&'a Pod, SocketAddr)>, seed: u64) -> Option<Route> {
    let (pod, address) = pods.max_by_key(|(pod, _)| xxh3_64_with_seed(pod.spec().uid.as_str().as_bytes(), seed))?;
    Some(Route::Placed(pod.spec().uid.clone(), address))
}
