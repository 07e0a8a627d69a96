//! The steps of a request that involve more than its session scope.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::Coordinator;
use crate::drain::caching::Grant;
use crate::drain::exchange::{Exchange, Upstream};
use crate::drain::model::Name;
use crate::drain::placement::Route;
use crate::drain::scope;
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
            self.drains.note_answer(&pod.record, upstream.proxy, balanced.then_some(exchange.serial.0), now);
        }
        cookie
    }

    pub fn grant(&self, exchange: &mut Exchange, proxy_reports_load: bool, now: Time) -> Option<Grant> {
        let service = self.topology.service(&exchange.service).filter(|_| self.policy.cache)?;
        Some(scope::grant(self.topology.endpoints(service), &service.table, exchange, proxy_reports_load, now))
    }

    pub fn set_memory_short(&mut self, is_short: bool) {
        self.scopes.set_memory_short(is_short);
    }

    pub fn holds_a_drain(&self, exchange: &Exchange) -> bool {
        let pod = exchange.pod.as_ref().and_then(|uid| self.topology.pod(uid));
        pod.is_some_and(|pod| pod.is_leaving(&exchange.service))
    }

    pub fn note_load(&mut self, proxy: u64, counts: impl IntoIterator<Item = (Name, SocketAddr, u32)>) {
        let mut load = HashMap::new();
        for (name, address, count) in counts {
            let service = self.topology.service(&name);
            if let Some(pod) = service.and_then(|service| self.topology.endpoints(service).pod_at(address)) {
                *load.entry(pod.spec().uid.clone()).or_default() += count;
            }
        }
        self.drains.note_load(proxy, load);
    }
}
