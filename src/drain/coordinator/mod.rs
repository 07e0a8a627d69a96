//! Calls the core's parts in the right order, and collects what they put out. The rules are in the parts.

mod departures;
mod draining;
mod evidence;
mod gaps;
mod groups;
mod leases;
mod preview;
mod replication;
mod requests;
mod sources;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::preview::Preview;
use super::drains::Drains;
use super::drains::loads::Loads;
use super::faults::Faults;
use super::lease_board::LeaseBoard;
use super::model::Name;
use super::output::{Change, Totals};
use super::peers::Peers;
use super::policy::Policy;
use super::record::Outbox;
use super::scope::{Scopes, SessionScope, Surroundings};
use super::topology::{Service, Topology};
use super::tunnels::Tunnels;
use crate::session::id::{HashKey, PodUid};
use crate::session::time::Time;

const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How many sessions one call may deal with, since requests wait for the lock meanwhile.
const BUDGET: usize = 1000;

pub(super) struct Coordinator {
    policy: Policy,
    topology: Topology,
    tunnels: Tunnels,
    scopes: Scopes,
    drains: Drains,
    loads: Loads,
    peers: Peers,
    lease_board: Arc<LeaseBoard>,
    faults: Faults,
    totals: Totals,
    output: Outbox,
    next_sweep: Time,
    /// The services whose upkeep is still to be done in this round.
    upkeep_queue: Vec<Name>,
    round_has_leftovers: bool,
    /// The pods of groups that a service has joined or left.
    to_regroup: BTreeSet<PodUid>,
    /// The pods whose gap another replica's record has lacked.
    gaps_to_repeat: BTreeSet<PodUid>,
    lead_over_wall_clock: Duration,
}

impl Coordinator {
    pub fn new(policy: Policy, key: HashKey) -> Self {
        let (topology, drains, loads, peers, faults, totals, output, next_sweep, upkeep_queue) = Default::default();
        let scopes = Scopes::new(key);
        Self {
            policy,
            topology,
            tunnels: Tunnels::default(),
            scopes,
            drains,
            loads,
            peers,
            lease_board: Arc::default(),
            faults,
            totals,
            output,
            next_sweep,
            upkeep_queue,
            round_has_leftovers: false,
            to_regroup: BTreeSet::new(),
            gaps_to_repeat: BTreeSet::new(),
            lead_over_wall_clock: Duration::ZERO,
        }
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    #[cfg(test)]
    pub fn policy_mut(&mut self) -> &mut Policy {
        &mut self.policy
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn scopes(&self) -> &Scopes {
        &self.scopes
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn set_lead_over_wall_clock(&mut self, lead: Duration) {
        self.lead_over_wall_clock = lead;
    }

    pub fn scopes_mut(&mut self) -> &mut Scopes {
        &mut self.scopes
    }

    pub fn take_output(&mut self) -> Outbox {
        std::mem::take(&mut self.output)
    }

    /// Lets time act on the drains, and on a batch of sessions. Returns whether more sessions are due.
    pub fn advance(&mut self, now: Time) -> bool {
        self.loads.forget_silent(now).iter().for_each(|uid| self.lose_streams(uid, now));
        let (has_more_pods, has_more_renewals) = (self.regroup(now), self.record_renewals(now));
        let mut budget = BUDGET;
        for uid in self.drains.leaving().cloned().collect::<Vec<_>>() {
            self.expire_sessions(&uid, now, &mut budget);
            self.advance_pod(&uid, now);
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_EVERY;
            self.sweep(now);
        }
        let has_more = budget == 0 || has_more_pods || has_more_renewals;
        self.upkeep(now) || has_more
    }

    fn upkeep(&mut self, now: Time) -> bool {
        let mut budget = BUDGET - self.absorb_early_records(now);
        self.scopes.empty_discarded(&mut self.output.records, &mut budget);
        if self.upkeep_queue.is_empty() {
            self.upkeep_queue = self.topology.service_names();
        }
        // A service that uses up the budget waits for the next round, so that it delays no other.
        while budget > 0
            && let Some(name) = self.upkeep_queue.pop()
        {
            self.scope(&name).into_iter().for_each(|mut scope| scope.upkeep(now, &mut budget));
            self.round_has_leftovers |= budget == 0;
        }
        budget == 0 || (self.upkeep_queue.is_empty() && std::mem::take(&mut self.round_has_leftovers))
    }

    fn sweep(&mut self, now: Time) {
        self.scopes.measure_usage(&self.topology);
        self.output.services.extend(self.topology.forget_old_peers_pods(now));
        self.repeat_gaps();
        self.discard_abandoned_records(now);
        self.topology.finished_services().iter().for_each(|name| self.delete_service(name));
    }

    pub fn scope(&mut self, name: &Name) -> Option<SessionScope<'_>> {
        let (Outbox { records, voided_sessions, .. }, totals) = (&mut self.output, &mut self.totals);
        self.scopes.open(
            name,
            &mut self.topology,
            Surroundings { policy: &self.policy, peers: &self.peers, records, voided_sessions, totals },
        )
    }

    /// Deals with a first batch of the sessions that were just set aside. [`Self::advance`] does the rest.
    fn work_off_backlog(&mut self, names: &[Name], now: Time) {
        let mut budget = BUDGET;
        self.in_scopes(names, |scope| scope.work_off_backlog(now, &mut budget));
    }

    fn each_scope(&mut self, step: impl FnMut(&mut SessionScope<'_>)) {
        self.in_scopes(&self.topology.service_names(), step);
    }

    fn in_scopes(&mut self, names: &[Name], mut step: impl FnMut(&mut SessionScope<'_>)) {
        for name in names {
            if let Some(mut scope) = self.scope(name) {
                step(&mut scope);
            }
        }
    }

    fn save_pod(&mut self, uid: &PodUid) {
        let record = self.topology.pod(uid).map(|pod| Box::new(pod.record.clone()));
        self.drains.track(uid, record.as_deref());
        self.output.services.extend(record.iter().flat_map(|record| record.spec.services.keys().cloned()));
        self.output.pods.insert(uid.clone());
        self.output.records.push(Change::Pod(uid.clone(), record).into());
    }

    fn save_service(&mut self, name: &Name) {
        self.output
            .records
            .push(Change::Service(name.clone(), self.topology.service(name).map(Service::record)).into());
        self.output.services.insert(name.clone());
    }
}
