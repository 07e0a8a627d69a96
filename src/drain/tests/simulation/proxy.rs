//! What one worker of a proxy knows: its cache, the health of the replicas, and its endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::RngExt;
use rand::seq::IteratorRandom;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Sim;
use super::clients::Message;
use super::leases::Leases;
use super::plan::Setup;
use super::pods::{START_UP, address, number_of};
use crate::drain::fleet::Fleet;
use crate::drain::tests::chat;
use crate::session::time::Time;
use crate::timing::{HEALTH_CHECK_INTERVAL, HEALTH_CHECK_TIMEOUT};

/// How long a deletion takes to reach the proxies of a mesh.
const PUSH_DELAY: Duration = Duration::from_millis(500);
/// After this much silence, a proxy takes its config from another replica.
const KEEPALIVE: Duration = Duration::from_secs(7);
/// A replica that has been behind for this long closes its config streams.
const FALLEN_BEHIND: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Proxy {
    /// Each id's owner, and until when the entry is fresh.
    pub cache: BTreeMap<String, (u32, Time)>,
    pub leases: Leases,
    /// The exchanges that it routed with no answer from a replica.
    pub missed: Vec<Message>,
    pub missed_ids: BTreeSet<String>,
    /// The replicas that it cannot talk to, and whether they still get its questions.
    pub cut_from: BTreeMap<u32, bool>,
    /// When it last could not talk to some replica for that reason.
    pub last_cut: Time,
    /// When each replica last passed its health check, and whether it was degraded.
    health: BTreeMap<u32, (Time, bool)>,
    /// Whether each pod takes new sessions.
    pub endpoints: BTreeMap<u32, bool>,
    /// When its endpoints were last out of date, because its source was silent or had a lagging watch.
    pub last_stale: Time,
    source: Option<Source>,
    /// When it last reported its load to a replica that follows the log.
    load_shared: Time,
    /// The table of the replica that last gave it config.
    table_id: Option<String>,
}

/// The replica that gives a plain Envoy its config, and takes its load reports.
struct Source {
    replica: u32,
    stream: u64,
    opened: Time,
    heard: Time,
    /// For the oracle: the pods that the replica had been told of by then.
    known_pods: Vec<u32>,
}

impl Proxy {
    pub fn is_healthy(&self, replica: u32) -> bool {
        self.health.contains_key(&replica)
    }
}

impl Sim {
    pub(super) fn run_proxies(&mut self) {
        for index in 0..self.proxies.len() {
            self.check_health(index);
            match self.plan.setup {
                Setup::Mesh => {
                    let known = self.pods.iter().filter(|(_, pod)| self.now >= pod.created + START_UP);
                    let status = known.map(|(n, pod)| (*n, pod.deleted.is_none_or(|at| self.now < at + PUSH_DELAY)));
                    self.proxies[index].endpoints = status.collect();
                }
                Setup::File => self.follow_source(index),
            }
        }
    }

    /// Whether the replica would answer the proxy now.
    pub(super) fn answers(&self, proxy: usize, replica: u32) -> bool {
        self.replicas.get(&replica).is_some_and(|it| !it.is_paused)
            && !self.proxies[proxy].cut_from.contains_key(&replica)
    }

    /// A degraded replica is used only if there is no other, and one that was `tried` only if no other is as healthy.
    pub(super) fn pick_replica(&mut self, proxy: usize, tried: &[u32]) -> Option<u32> {
        let ranked = self.proxies[proxy].health.iter().map(|(n, (_, degraded))| ((*degraded, tried.contains(n)), *n));
        let best = ranked.clone().map(|(rank, _)| rank).min()?;
        ranked.filter(|(rank, _)| *rank == best).map(|(_, number)| number).choose(&mut self.random)
    }

    /// By a consistent hash if the request has an id. A pod that has exited refuses, and Envoy tries another.
    pub(super) fn balance(&mut self, proxy: usize, id: Option<&str>) -> Option<u32> {
        let id = id.map_or_else(|| self.random.random::<u64>().to_string(), String::from);
        let ready =
            self.proxies[proxy].endpoints.iter().filter(|(n, is_ready)| **is_ready && self.pods.contains_key(n));
        ready.map(|(number, _)| *number).max_by_key(|number| xxh3_64_with_seed(id.as_bytes(), (*number).into()))
    }

    /// Whether the replica that gives the proxy its config is out of its reach, or has not been told of the pod.
    pub(super) fn may_lack_endpoint(&self, proxy: usize, pod: u32) -> bool {
        let source = self.proxies[proxy].source.as_ref().filter(|source| self.answers(proxy, source.replica));
        self.plan.setup == Setup::File && source.is_none_or(|source| !source.known_pods.contains(&pod))
    }

    /// Whether the replicas can tell the proxy from one that has exited, with all its streams.
    pub(super) fn is_load_known(&self, proxy: usize) -> bool {
        self.plan.setup == Setup::Mesh || self.now < self.proxies[proxy].load_shared + KEEPALIVE
    }

    fn check_health(&mut self, index: usize) {
        let (proxy, now) = (&mut self.proxies[index], self.now);
        proxy.cut_from.retain(|replica, _| self.replicas.contains_key(replica));
        if !proxy.cut_from.is_empty() {
            proxy.last_cut = now;
        }
        for (number, replica) in &self.replicas {
            let is_due = proxy.health.get(number).is_none_or(|(at, _)| now >= *at + HEALTH_CHECK_INTERVAL);
            if is_due && !replica.is_paused && !proxy.cut_from.contains_key(number) {
                proxy.health.insert(*number, (now, replica.is_degraded()));
            }
        }
        let patience = HEALTH_CHECK_INTERVAL + HEALTH_CHECK_TIMEOUT;
        proxy.health.retain(|number, (at, _)| self.replicas.contains_key(number) && now < *at + patience);
    }

    /// What `ads.rs` and `load.rs` do.
    fn follow_source(&mut self, index: usize) {
        let now = self.now;
        let is_over = |source: &mut Source| {
            let behind = |since: Time| now >= since.max(source.opened) + FALLEN_BEHIND;
            let replica = self.replicas.get(&source.replica);
            replica.is_none_or(|it| !it.is_paused && it.behind_since.is_some_and(behind))
                || now >= source.heard + KEEPALIVE
        };
        if let Some(source) = self.proxies[index].source.take_if(is_over)
            && let Some(replica) = self.replicas.get(&source.replica).filter(|replica| !replica.is_paused)
        {
            replica.keeper.update(|fleet, _| fleet.note_proxy_disconnected(source.stream));
        }
        if self.proxies[index].source.is_none() {
            self.connect_to_source(index);
        }
        let source = self.proxies[index].source.as_ref().map(|source| source.replica);
        let source = source.filter(|number| self.answers(index, *number));
        if source.is_none_or(|number| self.replicas[&number].has_lagging_watch) {
            self.proxies[index].last_stale = now;
        }
        let Some(number) = source else { return };
        let known_pods = self.pods.keys().copied().filter(|pod| self.should_know_pod(number, *pod)).collect();
        let proxy = &mut self.proxies[index];
        let source = proxy.source.as_mut().unwrap();
        source.heard = now;
        if self.replicas[&number].is_in_step(now) {
            proxy.load_shared = now;
        }
        source.known_pods = known_pods;
        let own = self.requests.iter().filter(|request| request.proxy == index);
        let load = own.filter_map(|request| Some((chat(), address(request.in_flight_on()?), 1)));
        proxy.endpoints = self.replicas[&number].keeper.update(|fleet, now| {
            if fleet.pods_being_held().next().is_some() {
                fleet.note_load_report(source.stream, load, now);
            } else {
                fleet.note_load(source.stream, []);
            }
            endpoints(fleet)
        });
    }

    fn connect_to_source(&mut self, index: usize) {
        let reachable: Vec<u32> = self.replicas.keys().copied().filter(|number| self.answers(index, *number)).collect();
        let Some(replica) = reachable.into_iter().choose(&mut self.random) else { return };
        let (proxy, keeper) = (&mut self.proxies[index], &self.replicas[&replica].keeper);
        proxy.source = Some(Source {
            replica,
            stream: self.random.random(),
            opened: self.now,
            heard: self.now,
            known_pods: Vec::new(),
        });
        if proxy.table_id.replace(keeper.table_id()).is_some_and(|before| before != keeper.table_id()) {
            keeper.update(|fleet, now| fleet.note_gap(Time(0), now));
        }
        self.record(None, format!("proxy {index} takes its config from replica {replica}"));
    }
}

fn endpoints(fleet: &Fleet) -> BTreeMap<u32, bool> {
    let service = fleet.service(&chat()).unwrap();
    let own = fleet.members(service).map(|pod| (number_of(&pod.spec().uid), pod.takes_new_sessions(&chat())));
    fleet.peers_members(service).map(|pod| (number_of(&pod.spec().uid), false)).chain(own).collect()
}
