//! Calls the core's parts in the right order, and collects what they put out. The rules are in the parts.

mod draining;
mod evidence;
mod replication;
mod requests;
mod sources;

use std::time::Duration;

use super::drains::Drains;
use super::model::Name;
use super::output::{Change, Output, Totals};
use super::peers::Peers;
use super::policy::Policy;
use super::scope::{Scopes, SessionScope};
use super::topology::{Service, Topology};
use crate::session::id::{HashKey, PodUid};
use crate::session::time::Time;

const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Coordinator {
    policy: Policy,
    topology: Topology,
    scopes: Scopes,
    drains: Drains,
    peers: Peers,
    totals: Totals,
    output: Output,
    next_sweep: Time,
}

impl Coordinator {
    pub fn new(policy: Policy, key: HashKey) -> Self {
        let (topology, drains, peers, totals, output, next_sweep) = Default::default();
        Self { policy, topology, scopes: Scopes::new(key), drains, peers, totals, output, next_sweep }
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

    pub fn take_output(&mut self) -> Output {
        std::mem::take(&mut self.output)
    }

    pub fn advance(&mut self, now: Time) {
        for uid in self.drains.leaving().cloned().collect::<Vec<_>>() {
            self.advance_pod(&uid, now);
        }
        self.each_scope(|scope| scope.share_uses(now, false));
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_EVERY;
            self.sweep(now);
        }
    }

    fn sweep(&mut self, now: Time) {
        let erase = !self.is_cut_off();
        self.each_scope(|scope| scope.expire_all(erase, now));
        self.scopes.measure_usage(&self.topology);
        self.peers.forget_old_changes(now);
        self.topology.finished_services().iter().for_each(|name| self.delete_service(name));
    }

    pub fn scope(&mut self, name: &Name) -> Option<SessionScope<'_>> {
        self.scopes.open(name, &mut self.topology, &self.policy, &mut self.output.changes, &mut self.totals)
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
        self.output.changes.push(Change::Pod(uid.clone(), record));
    }

    fn save_service(&mut self, name: &Name) {
        self.output.changes.push(Change::Service(name.clone(), self.topology.service(name).map(Service::record)));
        self.output.services.insert(name.clone());
    }
}
