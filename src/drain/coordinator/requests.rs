//! The steps of a request that involve more than its session scope.

use std::net::SocketAddr;

use super::Coordinator;
use crate::drain::caching::Grant;
use crate::drain::drains::loads::LoadByPod;
use crate::drain::exchange::{Exchange, Upstream};
use crate::drain::model::Name;
use crate::drain::placement::{Route, Target};
use crate::drain::scope::{self, SessionScope};
use crate::drain::tunnels::Tunnel;
use crate::session::message::Headers;
use crate::session::time::Time;

impl Coordinator {
    pub fn response(
        &mut self,
        exchange: &mut Exchange,
        upstream: Upstream,
        response: &Headers,
        now: Time,
    ) -> Option<String> {
        let cookie = self.scope(&exchange.service)?.response(exchange, upstream, response, now);
        if let Some(pod) = exchange.pod.as_ref().and_then(|uid| self.topology.pod(uid)) {
            let balanced = matches!(exchange.route, Route::Balanced | Route::BalancedAfter(_));
            self.drains.note_answer(
                &pod.record,
                &exchange.service,
                upstream.proxy,
                balanced.then_some(exchange.serial.0),
                now,
            );
        }
        self.note_collisions_in_group(exchange, now);
        self.record_untracked(now);
        cookie
    }

    pub fn grant(&self, exchange: &mut Exchange, proxy_reports_load: bool, now: Time) -> Option<Grant> {
        let service = self.topology.service(&exchange.service).filter(|_| self.policy.cache)?;
        Some(scope::grant(self.topology.endpoints(service), &service.table, exchange, proxy_reports_load, now))
    }

    /// Takes one step of a request in its service's scope. `None` if the service is not ours.
    pub fn step<T>(&mut self, service: &Name, now: Time, step: impl FnOnce(&mut SessionScope<'_>) -> T) -> Option<T> {
        let result = step(&mut self.scope(service)?);
        self.record_untracked(now);
        Some(result)
    }

    pub fn tunnel_to_pod_of(&self, exchange: &Exchange) -> Tunnel {
        let place = exchange.pod.as_ref().zip(self.topology.service(&exchange.service));
        place.map(|(pod, service)| self.tunnels.to(pod, service)).unwrap_or_default()
    }

    pub fn stand_in_due(&self, target: &Target) -> Option<Time> {
        let service = self.topology.service(&target.service)?;
        if service.members.len() == 1 && service.allows_stand_in_in_advance() {
            return None;
        }
        self.topology.endpoints(service).stand_in_due(target)
    }

    pub fn holds_a_drain(&self, exchange: &Exchange) -> bool {
        let pod = exchange.pod.as_ref().and_then(|uid| self.topology.pod(uid));
        pod.is_some_and(|pod| pod.is_leaving(&exchange.service))
    }

    pub fn note_load(&mut self, proxy: u64, counts: impl IntoIterator<Item = (Name, SocketAddr, u32)>, now: Time) {
        let mut load = LoadByPod::new();
        for (name, address, count) in counts.into_iter().filter(|(.., count)| *count > 0) {
            let service = self.topology.service(&name);
            if let Some(pod) = service.and_then(|service| self.topology.endpoints(service).pod_at(address)) {
                *load.entry(pod.spec().uid.clone()).or_default().entry(name).or_default() += count;
            }
        }
        self.loads.note_report(proxy, load, now);
    }

    pub fn note_proxy_disconnected(&mut self, proxy: u64) {
        self.loads.note_disconnect(proxy);
    }

    pub fn forget_proxy(&mut self, proxy: u64) {
        self.loads.forget(proxy);
    }
}
