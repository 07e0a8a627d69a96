//! One table of sessions and the requests that are open against it. It reads the topology, and writes nothing else.

mod leases;
mod limits;
mod requests;
mod sharing;

use std::collections::{BTreeSet, HashMap, HashSet};

pub(super) use self::leases::grant;
use self::limits::{Usage, UsageByNamespace, has_room};
use super::model::Name;
use super::output::{Change, Totals};
use super::policy::Policy;
use super::topology::{Endpoints, Pod, Topology, Traffic};
use crate::session::id::{HashKey, PodUid, SessionKey};
use crate::session::table::SessionTable;
use crate::session::time::Time;

/// What is kept beside each service's table.
pub(super) struct Scopes {
    key: HashKey,
    by_service: HashMap<Name, ScopeState>,
    /// As of the last sweep.
    usage: UsageByNamespace,
    /// Numbers the requests.
    serial: u64,
    is_memory_short: bool,
}

#[derive(Default)]
pub(super) struct ScopeState {
    /// Requests that Envoy balanced and that have no answer yet, by their start.
    unanswered: BTreeSet<(Time, u64)>,
    /// Requests that are being followed.
    streams: usize,
    /// Those of them whose pod is known.
    in_flight: HashMap<PodUid, u32>,
    /// Sessions that have been used since the other replicas were last told, and when that was.
    unshared: HashSet<SessionKey>,
    shared: Time,
}

/// One service's sessions, for the length of one step.
pub(super) struct SessionScope<'a> {
    endpoints: Endpoints<'a>,
    table: &'a mut SessionTable,
    traffic: &'a mut Traffic,
    state: &'a mut ScopeState,
    usage: &'a UsageByNamespace,
    key: &'a HashKey,
    serial: &'a mut u64,
    is_memory_short: bool,
    policy: &'a Policy,
    changes: &'a mut Vec<Change>,
    totals: &'a mut Totals,
}

impl Scopes {
    pub fn new(key: HashKey) -> Self {
        Self { key, by_service: HashMap::new(), usage: HashMap::new(), serial: 0, is_memory_short: false }
    }

    pub fn key(&self) -> &HashKey {
        &self.key
    }

    pub fn set_key(&mut self, key: HashKey) {
        self.key = key;
    }

    pub fn set_memory_short(&mut self, is_short: bool) {
        self.is_memory_short = is_short;
    }

    pub fn add(&mut self, name: &Name) {
        self.by_service.entry(name.clone()).or_default();
    }

    pub fn remove(&mut self, name: &Name) {
        self.by_service.remove(name);
    }

    pub fn open<'a>(
        &'a mut self,
        name: &Name,
        topology: &'a mut Topology,
        policy: &'a Policy,
        changes: &'a mut Vec<Change>,
        totals: &'a mut Totals,
    ) -> Option<SessionScope<'a>> {
        let ((endpoints, table, traffic), state) = (topology.lend_table(name)?, self.by_service.get_mut(name)?);
        let (usage, key, serial) = (&self.usage, &self.key, &mut self.serial);
        let is_memory_short = self.is_memory_short;
        Some(SessionScope {
            endpoints,
            table,
            traffic,
            state,
            usage,
            key,
            serial,
            is_memory_short,
            policy,
            changes,
            totals,
        })
    }

    pub fn open_requests(&self) -> usize {
        self.by_service.values().map(|state| state.streams).sum()
    }

    /// The requests to `service` that are being followed on `pod`.
    pub fn in_flight(&self, service: &Name, pod: &PodUid) -> u32 {
        self.by_service.get(service).and_then(|state| state.in_flight.get(pod)).copied().unwrap_or(0)
    }

    /// The requests to `service` that began before `time`, and whose pod is not known yet.
    pub fn unanswered_before(&self, service: &Name, time: Time) -> u32 {
        self.by_service.get(service).map_or(0, |state| state.unanswered.range(..(time, 0)).count() as u32)
    }

    pub fn measure_usage(&mut self, topology: &Topology) {
        self.usage.clear();
        for service in topology.services().filter(|service| !service.spec.name.namespace.is_empty()) {
            let usage = self.usage.entry(service.spec.name.namespace.clone()).or_default();
            usage.sessions += service.table.total();
            usage.streams += self.by_service.get(&service.spec.name).map_or(0, |state| state.streams);
        }
    }
}

impl<'a> SessionScope<'a> {
    /// Returns whether there was such a session.
    pub fn end_session(&mut self, key: SessionKey) -> bool {
        self.table.remove(key).map(|pin| self.erase_pins(&pin.owner, vec![key])).is_some()
    }

    pub fn forget_sessions(&mut self, pod: &PodUid) {
        let keys = self.table.forget(pod);
        self.erase_pins(pod, keys);
    }

    /// Removes the pod's idle sessions, and also from the store if `erase`.
    pub fn expire(&mut self, pod: &PodUid, erase: bool, now: Time) {
        let expired = self.table.expire(pod, self.endpoints.spec.settings.idle_timeout(), now);
        if erase {
            self.erase_pins(pod, expired);
        }
    }

    /// Goes by the table, since another replica may have pinned a session to a pod that this one never sees.
    pub fn expire_all(&mut self, erase: bool, now: Time) {
        self.table.owners().cloned().collect::<Vec<_>>().iter().for_each(|pod| self.expire(pod, erase, now));
    }

    pub fn track_exact_expiry(&mut self, pod: &PodUid) {
        self.table.follow_closely(pod);
    }

    pub fn touch_all(&mut self, now: Time) {
        self.table.touch_all(now);
    }

    pub fn clear(&mut self) {
        *self.table = SessionTable::default();
    }

    pub fn reset_traffic(&mut self) {
        *self.traffic = Traffic::default();
    }

    fn name(&self) -> &'a Name {
        &self.endpoints.spec.name
    }

    /// The owner of `key`, unless the pin has lapsed or its owner cannot serve.
    fn serving_owner(&self, key: SessionKey, now: Time) -> Option<&'a Pod> {
        self.endpoints.serving(&self.table.current(key, self.endpoints.spec.settings.idle_timeout(), now)?.owner, now)
    }

    fn erase_pins(&mut self, owner: &PodUid, keys: Vec<SessionKey>) {
        let name = self.name();
        self.changes.extend(keys.into_iter().map(|key| Change::Unpin(name.clone(), key, owner.clone())));
    }

    fn has_room_for_session(&self) -> bool {
        !self.is_memory_short && has_room(self.table.total(), self.namespace_usage().sessions, self.policy.max_sessions)
    }

    fn has_room_for_stream(&self) -> bool {
        has_room(self.state.streams, self.namespace_usage().streams, self.policy.max_streams)
    }

    fn namespace_usage(&self) -> Usage {
        self.usage.get(&self.name().namespace).copied().unwrap_or_default()
    }
}
