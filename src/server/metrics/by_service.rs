//! The metrics that name a Service. They have names of their own, so that a query of the totals needs no label.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::drain::fleet::{Fleet, Service};
use crate::drain::state::Phase;
use crate::session::time::Time;

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub(super) struct ByService {
    sessions: Family<Labels, Gauge>,
    drains: Family<Labels, Gauge>,
    oldest_drain: Family<Labels, Gauge>,
    unprotected: Family<Labels, Gauge>,
    lost: Family<Labels, Counter>,
    pinned: Family<Labels, Counter>,
    landed_elsewhere: Family<Labels, Counter>,
    over_limit: Family<Labels, Counter>,
}

impl ByService {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        for (name, help, gauges) in [
            ("sessions", "Live sessions, by the Service through which they began", &metrics.sessions),
            ("drains_active", "Pods that are draining", &metrics.drains),
            ("drains_oldest_seconds", "The age of the oldest running drain", &metrics.oldest_drain),
            ("pods_unprotected", "Pods that have no hook", &metrics.unprotected),
        ] {
            registry.register(format!("{name}_by_service"), help, gauges.clone());
        }
        for (name, help, counters) in [
            ("sessions_lost", "Sessions that were still live when their pod was released", &metrics.lost),
            ("requests_pinned", "Requests that were sent to their session's owner", &metrics.pinned),
            ("requests_landed_elsewhere", "Those that another pod answered", &metrics.landed_elsewhere),
            ("over_limit", "Sessions not pinned and requests not followed, because of a limit", &metrics.over_limit),
        ] {
            registry.register(format!("{name}_by_service"), help, counters.clone());
        }
        metrics
    }

    pub fn read(&self, fleet: &Fleet, service: &Service, now: Time) {
        let name = &service.spec.name;
        let labels: Labels = vec![("namespace", label_value(&name.namespace)), ("service", label_value(&name.name))];
        for draining in [false, true] {
            let pods = fleet.members(service).filter(|pod| pod.is_leaving(name) == draining);
            let sessions: usize = pods.map(|pod| service.table.count(&pod.spec().uid)).sum();
            let labels: Labels = [labels.clone(), vec![("draining", draining.to_string())]].concat();
            self.sessions.get_or_create(&labels).set(sessions as i64);
        }
        let own_pods = || fleet.members(service).filter(|pod| !pod.is_guest(name));
        let drains = own_pods().filter_map(|pod| pod.drain()).filter(|drain| drain.phase() == Phase::Draining);
        let ages: Vec<u64> = drains.map(|drain| now.since(drain.started).as_secs()).collect();
        self.drains.get_or_create(&labels).set(ages.len() as i64);
        self.oldest_drain.get_or_create(&labels).set(ages.into_iter().max().unwrap_or(0) as i64);
        self.unprotected.get_or_create(&labels).set(own_pods().filter(|pod| pod.is_unprotected()).count() as i64);

        let totals = fleet.totals_of(name);
        self.lost.get_or_create(&labels).inc_by(totals.sessions_lost);
        self.pinned.get_or_create(&labels).inc_by(totals.pinned);
        self.landed_elsewhere.get_or_create(&labels).inc_by(totals.landed_elsewhere);
        self.over_limit.get_or_create(&labels).inc_by(totals.over_limit);
    }
}

/// The encoder writes a label's value as it is, and a services file may name a service with any text.
fn label_value(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
