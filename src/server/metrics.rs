//! Prometheus metrics, read off the fleet at each scrape.

mod by_service;

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use self::by_service::ByService;
use crate::drain::faults::{Fault, FaultKind};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::drain::state::{Phase, Reason};
use crate::session::time::Time;
use crate::store::keeper::Keeper;

type Labels = Vec<(&'static str, &'static str)>;

pub const PREFIX: &str = "drainkeeper";

/// There is no keeper until the store has been reached.
pub fn render(keeper: Option<&Keeper>, modules: &Registry) -> String {
    let mut metrics = Metrics(Registry::with_prefix(PREFIX));
    let faults = keeper.map(|keeper| keeper.read(|fleet, now| fleet.faults(now))).unwrap_or_default();
    if let Some(keeper) = keeper {
        keeper.read(|fleet, now| metrics.read(fleet, now));
        metrics.count_sessions_and_pods(keeper);
        metrics.faults(&faults);
    }
    let failed = keeper.is_none_or(Keeper::store_failed) || faults.contains(&FaultKind::StoreFull.into());
    metrics.gauge(
        "store_failed",
        "1 while the store cannot be written and new sessions are in memory only",
        failed.into(),
    );
    let mut text = String::new();
    encode_registry(&mut text, modules).and_then(|()| encode(&mut text, &metrics.0)).expect("a String takes any text");
    text
}

/// For a process that has no fleet.
pub fn render_only(registry: &Registry) -> String {
    let mut text = String::new();
    encode(&mut text, registry).expect("a String takes any text");
    text
}

struct Metrics(Registry);

impl Metrics {
    fn read(&mut self, fleet: &Fleet, now: Time) {
        let (totals, drains) = (fleet.totals(), fleet.drains(now));
        let routes = [
            ("pinned", totals.pinned),
            ("balanced", totals.balanced),
            ("placed", totals.placed),
            ("refused", totals.refused),
        ];
        self.counters("requests", "Requests that proxies asked about, by how they were routed", "route", routes);
        self.counter(
            "requests_landed_elsewhere",
            "Requests of a session that its owner did not answer",
            totals.landed_elsewhere,
        );
        self.counter(
            "requests_unfollowed",
            "Requests routed but not followed, because too many were open",
            totals.unfollowed,
        );
        self.gauge(
            "requests_open",
            "Requests and streams that this replica is following",
            fleet.open_requests() as u64,
        );
        self.gauge("replicas", "The replicas that this one hears from, and itself", fleet.replicas() as u64);
        self.counter("sessions_started", "Sessions pinned", totals.sessions_started);
        self.counter(
            "sessions_lost",
            "Sessions that were still live when their pod was released",
            totals.sessions_lost,
        );
        self.counter("sessions_over_limit", "Sessions served unpinned because of a limit", totals.over_limit);
        let released = Reason::ALL.map(|reason| (reason.name(), totals.released.get(&reason).copied().unwrap_or(0)));
        self.counters("drains_released", "Drains released, by reason", "reason", released);

        let counters = fleet.counters();
        for (name, help, count) in [
            (
                "id_collisions",
                "Ids that a pod minted while another pod had a session under them",
                fleet.own_id_collisions(),
            ),
            (
                "first_request_timeouts",
                "Requests routed before the first request with their id had shown its pod",
                counters.first_request_timeouts,
            ),
            (
                "request_bodies_unreadable",
                "Request bodies that were too long or malformed to be searched for an id",
                counters.unreadable_bodies,
            ),
            (
                "requests_missed",
                "Requests that a proxy routed with no answer, and reported afterwards",
                counters.missed_requests,
            ),
            (
                "sessions_moved",
                "Sessions that went to another pod, because a route or a failure left theirs out",
                counters.sessions_moved,
            ),
            (
                "sessions_evicted",
                "Unreturned or dormant sessions that made room in a full table",
                counters.sessions_evicted,
            ),
            ("check_ins", "Check-ins by which workers of proxies keep their leases", fleet.lease_board().check_ins()),
            ("gaps", "Times when proxies may have routed without this replica", counters.gaps),
        ] {
            self.counter(name, help, count);
        }
        let draining = drains.iter().filter(|drain| drain.phase == Phase::Draining);
        self.gauge("drains_active", "Pods that are draining", draining.clone().count() as u64);
        self.gauge(
            "drains_sessions",
            "Sessions left on draining pods",
            draining.clone().map(|drain| drain.sessions).sum(),
        );
        let oldest = draining.map(|drain| now.since(drain.started).as_secs()).max();
        self.gauge("drains_oldest_seconds", "The age of the oldest running drain", oldest.unwrap_or(0));
    }

    /// Takes the fleet's lock for one service at a time.
    fn count_sessions_and_pods(&mut self, keeper: &Keeper) {
        let names: Vec<Name> =
            keeper.read(|fleet, _| fleet.services().map(|service| service.spec.name.clone()).collect());
        let (mut live, mut unprotected) = (0, HashSet::new());
        let by_service = ByService::register(&mut self.0);
        for name in &names {
            keeper.read(|fleet, now| {
                let Some(service) = fleet.service(name) else { return };
                by_service.read(fleet, service, now);
                live += fleet.members(service).map(|pod| service.table.count(&pod.spec().uid) as u64).sum::<u64>();
                unprotected.extend(
                    fleet.members(service).filter(|pod| pod.is_unprotected()).map(|pod| pod.spec().uid.clone()),
                );
            });
        }
        self.gauge("sessions_live", "Live sessions", live);
        self.gauge("services", "Services that drainkeeper looks after", names.len() as u64);
        self.gauge("pods_unprotected", "Pods of a labelled Service that have no hook", unprotected.len() as u64);
    }

    fn faults(&mut self, faults: &[Fault]) {
        let family = Family::<Labels, Gauge>::default();
        for kind in FaultKind::ALL {
            family
                .get_or_create(&vec![("kind", kind.name())])
                .set(faults.iter().any(|fault| fault.kind == kind).into());
        }
        self.0.register("fault", "1 while a fault of this kind lasts, or for a minute after a brief one", family);
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<u64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let counter = Counter::<u64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (&'static str, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (value, count) in values {
            family.get_or_create(&vec![(label, value)]).inc_by(count);
        }
        self.0.register(name, help, family);
    }
}
