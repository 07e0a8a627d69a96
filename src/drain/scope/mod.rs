//! One table of sessions and the requests that are open against it. It reads the topology and the peers, and writes
//! neither.

mod adoption;
mod cookies;
mod ending;
mod first_requests;
mod leases;
mod limits;
mod minting;
mod responses;
mod routing;
mod sharing;
mod streams;
mod upkeep;
mod writing;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use self::first_requests::FirstRequests;
pub(super) use self::leases::grant;
pub(crate) use self::limits::Memory;
use self::limits::UsageByNamespace;
pub(super) use self::routing::Knowledge;
use self::sharing::UnsharedUses;
use self::streams::Streams;
use super::faults::{Fault, FaultKind, Faults};
use super::model::Name;
use super::output::{Counters, ServiceTotals, Totals};
use super::peers::Peers;
use super::policy::Policy;
use super::record::{Record, VoidedSession};
use super::topology::{Endpoints, Topology, Traffic};
use crate::session::id::{HashKey, PodUid, SessionKey};
use crate::session::settings::Settings;
use crate::session::table::{Lifetimes, Pin, SessionTable, State};
use crate::session::time::Time;
use crate::timing::LEASES_PER_IDLE_TIMEOUT;

/// What is kept beside each service's table.
pub(super) struct Scopes {
    by_service: HashMap<Name, ScopeState>,
    common: Common,
    /// Tables that are no longer in use, whose records have yet to be taken out of the store.
    discarded: Vec<(Name, SessionTable)>,
}

/// What all scopes have in common.
struct Common {
    key: HashKey,
    /// Tells this replica's cookies from another's.
    nonce: u64,
    /// Numbers the requests.
    serial: u64,
    /// As of the last sweep.
    usage: UsageByNamespace,
    memory: Memory,
    /// When this replica's last gap ended.
    last_gap: Time,
    /// Pods that have served a session which the table lacks, until the coordinator has recorded that.
    untracked: BTreeSet<PodUid>,
    counters: Counters,
    faults: Faults,
    /// How many leases fit into an `idle-timeout`.
    leases_per_idle_timeout: u32,
}

#[derive(Default)]
struct ScopeState {
    /// Requests that Envoy balanced and that have no answer yet, by their start.
    unanswered: BTreeSet<(Time, u64)>,
    /// How many requests are being followed.
    followed: usize,
    /// Those of them whose pod is known.
    in_flight: HashMap<PodUid, u32>,
    first_requests: FirstRequests,
    streams: Streams,
    uses: UnsharedUses,
    /// Addresses that answered before any source had shown their pod, and when each last did.
    unknown_addresses: HashMap<SocketAddr, Time>,
    /// Until when all pods that take new sessions are known to have untracked ones.
    all_untracked_until: Time,
    next_sweep: Time,
    id_collisions: u64,
    totals: ServiceTotals,
}

/// What a scope reads and writes outside its own service.
pub(super) struct Surroundings<'a> {
    pub policy: &'a Policy,
    pub peers: &'a Peers,
    pub records: &'a mut Vec<Record>,
    pub voided_sessions: &'a mut Vec<VoidedSession>,
    pub totals: &'a mut Totals,
}

/// One service's sessions, for the length of one step.
pub(super) struct SessionScope<'a> {
    endpoints: Endpoints<'a>,
    table: &'a mut SessionTable,
    traffic: &'a mut Traffic,
    state: &'a mut ScopeState,
    common: &'a mut Common,
    policy: &'a Policy,
    peers: &'a Peers,
    records: &'a mut Vec<Record>,
    voided_sessions: &'a mut Vec<VoidedSession>,
    totals: &'a mut Totals,
}

impl Scopes {
    pub fn new(key: HashKey) -> Self {
        let (nonce, serial, usage, memory, last_gap, untracked, counters, faults) = Default::default();
        let common = Common {
            key,
            nonce,
            serial,
            usage,
            memory,
            last_gap,
            untracked,
            counters,
            faults,
            leases_per_idle_timeout: LEASES_PER_IDLE_TIMEOUT,
        };
        Self { by_service: HashMap::new(), common, discarded: Vec::new() }
    }

    pub fn key(&self) -> &HashKey {
        &self.common.key
    }

    pub fn set_key(&mut self, key: HashKey) {
        self.common.key = key;
    }

    pub fn set_nonce(&mut self, nonce: u64) {
        self.common.nonce = nonce;
    }

    #[cfg(test)]
    pub fn set_leases_per_idle_timeout(&mut self, count: u32) {
        self.common.leases_per_idle_timeout = count;
    }

    pub fn set_memory(&mut self, memory: Memory) {
        self.common.memory = memory;
    }

    pub fn note_gap(&mut self, now: Time) {
        self.common.last_gap = now;
        self.common.counters.gaps += 1;
    }

    pub fn last_gap(&self) -> Time {
        self.common.last_gap
    }

    pub fn note_unreadable_body(&mut self) {
        self.common.counters.unreadable_bodies += 1;
    }

    pub fn counters(&self) -> Counters {
        self.common.counters
    }

    pub fn faults(&self, now: Time) -> impl Iterator<Item = Fault> {
        self.common.faults.at(now)
    }

    pub fn take_untracked(&mut self) -> BTreeSet<PodUid> {
        std::mem::take(&mut self.common.untracked)
    }

    /// When `address` last answered a request to `service` while no pod was known to be there.
    pub fn take_unknown_address(&mut self, service: &Name, address: SocketAddr) -> Option<Time> {
        self.by_service.get_mut(service)?.unknown_addresses.remove(&address)
    }

    pub fn add(&mut self, name: &Name) {
        self.by_service.entry(name.clone()).or_default();
    }

    pub fn remove(&mut self, name: &Name, table: SessionTable) {
        self.by_service.remove(name);
        self.discard(name, table);
    }

    /// Keeps `table` to be emptied in batches, since dropping a large one would keep requests waiting.
    pub fn discard(&mut self, name: &Name, table: SessionTable) {
        self.discarded.push((name.clone(), table));
    }

    pub fn open<'a>(
        &'a mut self,
        name: &Name,
        topology: &'a mut Topology,
        around: Surroundings<'a>,
    ) -> Option<SessionScope<'a>> {
        let ((endpoints, table, traffic), state) = (topology.lend_table(name)?, self.by_service.get_mut(name)?);
        let Surroundings { policy, peers, records, voided_sessions, totals } = around;
        table.keep_displaced(policy.cache);
        Some(SessionScope {
            endpoints,
            table,
            traffic,
            state,
            common: &mut self.common,
            policy,
            peers,
            records,
            voided_sessions,
            totals,
        })
    }

    pub fn open_requests(&self) -> usize {
        self.by_service.values().map(|state| state.followed).sum()
    }

    /// The requests to `service` that are being followed on `pod`.
    pub fn in_flight(&self, service: &Name, pod: &PodUid) -> u32 {
        self.by_service.get(service).and_then(|state| state.in_flight.get(pod)).copied().unwrap_or(0)
    }

    /// The requests to `service` that began before `time`, and whose pod is not known yet.
    pub fn unanswered_before(&self, service: &Name, time: Time) -> u32 {
        self.by_service.get(service).map_or(0, |state| state.unanswered.range(..(time, 0)).count() as u32)
    }

    /// For each service that has had any, how often two of its pods minted the same id.
    pub fn id_collisions(&self) -> BTreeMap<Name, u64> {
        let collided = self.by_service.iter().filter(|(_, state)| state.id_collisions > 0);
        collided.map(|(name, state)| (name.clone(), state.id_collisions)).collect()
    }

    pub fn totals_of(&self, service: &Name) -> ServiceTotals {
        self.by_service.get(service).map(|state| state.totals).unwrap_or_default()
    }

    pub fn id_collisions_in(&self, service: &Name) -> u64 {
        self.by_service.get(service).map_or(0, |state| state.id_collisions)
    }
}

impl<'a> SessionScope<'a> {
    pub fn reset_traffic(&mut self) {
        *self.traffic = Traffic::default();
    }

    fn name(&self) -> &'a Name {
        &self.endpoints.spec.name
    }

    fn settings(&self) -> &'a Settings {
        &self.endpoints.spec.settings
    }

    fn count_over_limit(&mut self) {
        self.totals.over_limit += 1;
        self.state.totals.over_limit += 1;
    }

    /// The pod is about to be released with the sessions that it has.
    pub fn count_lost(&mut self, pod: &PodUid) {
        self.state.totals.sessions_lost += self.table.count(pod) as u64;
    }

    /// The time by which sessions are judged idle. It stands still while another replica may be using them unheard.
    fn expiry_time(&self, now: Time) -> Time {
        self.peers.uses_known_until().filter(|_| self.policy.shared).map_or(now, |until| until.min(now))
    }

    /// The id's session, unless that is idle.
    fn session(&self, key: SessionKey, now: Time) -> Option<(SessionKey, &Pin, State)> {
        self.table.routing(key, Lifetimes::of(self.settings()), self.expiry_time(now))
    }

    /// The id's session, unless that is idle or its owner cannot serve it.
    fn served_session(&self, key: SessionKey, now: Time) -> Option<(SessionKey, &Pin, State)> {
        self.session(key, now).filter(|(_, pin, _)| self.endpoints.serving(&pin.owner, pin.started, now).is_some())
    }

    fn note_fault(&mut self, kind: FaultKind, now: Time) {
        self.common.faults.note(Fault { kind, service: Some(self.name().clone()) }, now);
    }

    /// The pod has served a session that the table lacks.
    fn note_untracked(&mut self, pod: &PodUid) {
        self.common.untracked.insert(pod.clone());
    }
}
