//! How the core grows: memory per session, look-ups against the table's size, events against the cluster's, and
//! a group's WorkloadEntries against its pods.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::{Duration, Instant};

use drainkeeper::cluster::index::{Index, Seen, Unit};
use drainkeeper::cluster::istio::overlay;
use drainkeeper::drain::exchange::Upstream;
use drainkeeper::drain::fleet::{Fleet, Policy};
use drainkeeper::drain::model::Name;
use drainkeeper::drain::placement::{Route, Target};
use drainkeeper::envoy::resources::endpoints_of;
use drainkeeper::session::id::HashKey;
use drainkeeper::session::message::Headers;
use drainkeeper::session::time::Time;
use k8s_openapi::api::core::v1::{Pod, Service};
use serde_json::{Value, json};

const PODS_PER_SERVICE: usize = 10;
const HASH: &str = "rollouts-pod-template-hash";
const ROUNDS: usize = 21;

/// A cluster as the coordinator's watches would show it.
struct Cluster {
    index: Index,
    fleet: Fleet,
    now: Time,
    services: usize,
    sessions: usize,
}

impl Cluster {
    fn new(services: usize) -> Self {
        let fleet = Fleet::new(Policy { shared: true, ..Policy::default() }, HashKey([1; 32]));
        let mut cluster =
            Self { index: Index::new("cluster.local"), fleet, now: Time(1_800_000_000_000), services, sessions: 0 };
        for n in 0..services {
            let metadata = json!({
                "namespace": "shop", "name": format!("s{n}"), "uid": format!("s{n}"),
                "labels": { "drainkeeper.io/long-drain": "true" },
                "annotations": { "drainkeeper.io/session": "header:x-session-id" },
            });
            let spec = json!({ "selector": { "app": format!("s{n}") }, "ports": [{ "name": "http", "port": 80 }] });
            let service: Service = serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
            cluster.see(Seen::Service(Name::new("shop", format!("s{n}")), Some(Box::new((&service).into()))));
        }
        (0..services * PODS_PER_SERVICE).for_each(|n| cluster.see(pod(n, true)));
        cluster.index.finish_sync(&mut cluster.fleet, cluster.now);
        cluster.settle();
        cluster.now = cluster.now + Duration::from_secs(5);
        cluster
    }

    fn see(&mut self, seen: Seen) {
        self.index.apply(seen, &mut self.fleet, self.now);
    }

    /// Works out what a proxy would be sent.
    fn settle(&mut self) {
        let services = self.fleet.take_output().services;
        black_box((self.index.take_effects().stale, endpoints_of(&self.fleet, &services)));
    }

    /// All that the core does for one request.
    fn request(&mut self, target: &Target, session: usize) -> Route {
        let request = Headers::from_iter([(":method", "GET"), ("x-session-id", &format!("{session:032x}"))]);
        let mut exchange = self.fleet.request(target, request, self.now).unwrap();
        let (Route::Pinned(_, address) | Route::Placed(_, address)) = exchange.route else { panic!("it has no pod") };
        let upstream = Upstream { pod: Some(address), proxy: None };
        self.fleet.response(&mut exchange, upstream, &Headers::from_iter([(":status", "200")]), self.now);
        self.fleet.finish(&mut exchange, self.now);
        self.fleet.take_output();
        exchange.route
    }

    fn with_sessions(sessions: usize) -> Self {
        let (mut cluster, target) = (Self { sessions, ..Self::new(1) }, target());
        (0..sessions).for_each(|session| drop(cluster.request(&target, session)));
        assert_eq!(cluster.fleet.service(&target.service).unwrap().table.total(), sessions);
        cluster
    }

    /// Nanoseconds for a request of a random session. Each is used rarely enough for its use to be recorded.
    fn time_lookups(&mut self) -> f64 {
        let target = target();
        self.now = self.now + Duration::from_secs(4);
        self.fleet.advance(self.now);
        per_call(5000, || {
            assert!(matches!(self.request(&target, rand::random_range(0..self.sessions)), Route::Pinned(..)))
        })
    }

    /// Nanoseconds for a random pod's change of readiness, from the watch to the proxy's endpoints.
    fn time_events(&mut self) -> f64 {
        let pods = (0..1000).map(|_| rand::random_range(0..self.services * PODS_PER_SERVICE));
        let mut events = pods.flat_map(|n| [pod(n, false), pod(n, true)]).collect::<Vec<_>>().into_iter();
        per_call(2000, || {
            self.see(events.next().unwrap());
            self.settle();
        })
    }
}

/// An Argo Rollout with a stable and a canary Service, and the WorkloadEntries that the coordinator would write for it.
struct Canary {
    cluster: Cluster,
    entries: BTreeMap<Unit, BTreeMap<Name, Value>>,
    most_entries: usize,
    writes: usize,
}

impl Canary {
    /// From the start of the release to the scale-down of the old version.
    fn release(pods: usize) -> Self {
        let mut canary = Self { cluster: Cluster::new(0), entries: BTreeMap::new(), most_entries: 0, writes: 0 };
        let (old, new) = (0..pods, pods..2 * pods);
        old.clone().for_each(|n| canary.see(pod_with(n, true, json!({ "app": "chat", HASH: "old" }))));
        ["stable", "canary"].iter().for_each(|service| canary.select(service, "old"));
        new.for_each(|n| canary.see(pod_with(n, true, json!({ "app": "chat", HASH: "new" }))));
        ["canary", "stable"].iter().for_each(|service| canary.select(service, "new"));
        old.for_each(|n| canary.see(Seen::Pod(Name::new("shop", format!("p{n}")), None)));
        canary
    }

    fn select(&mut self, name: &str, version: &str) {
        let metadata = json!({
            "namespace": "shop", "name": name, "uid": name,
            "labels": { "drainkeeper.io/long-drain": "true" }, "annotations": { "drainkeeper.io/group": "chat" },
        });
        let spec = json!({ "selector": { "app": "chat", HASH: version }, "ports": [{ "name": "http", "port": 80 }] });
        let service: Service = serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
        self.see(Seen::Service(Name::new("shop", name), Some(Box::new((&service).into()))));
    }

    /// Counts the entries that the event adds, changes or removes. Those of a pod that no Service selects yet count
    /// from when one does.
    fn see(&mut self, seen: Seen) {
        self.cluster.see(seen);
        let Cluster { index, fleet, now, .. } = &mut self.cluster;
        fleet.advance(*now);
        for uid in fleet.take_output().pods.into_iter().map(Unit::Pod).chain(index.take_effects().stale) {
            let Unit::Pod(pod) = &uid else { continue };
            let wanted =
                fleet.pod(pod).zip(index.pod_by_uid(pod)).map(|(pod, info)| overlay::entries(index, fleet, pod, info));
            let wanted: BTreeMap<Name, Value> = wanted.into_iter().flatten().map(|it| (it.name, it.body)).collect();
            let before = self.entries.remove(&uid).unwrap_or_default();
            self.writes += wanted.iter().filter(|(name, body)| before.get(name) != Some(body)).count();
            self.writes += before.keys().filter(|name| !wanted.contains_key(name)).count();
            self.entries.insert(uid, wanted);
        }
        self.most_entries = self.most_entries.max(self.entries.values().map(BTreeMap::len).sum());
    }
}

fn target() -> Target {
    Target { service: Name::new("shop", "s0"), port: 80, subset: String::new() }
}

fn pod(n: usize, ready: bool) -> Seen {
    pod_with(n, ready, json!({ "app": format!("s{}", n / PODS_PER_SERVICE) }))
}

fn pod_with(n: usize, ready: bool, labels: Value) -> Seen {
    let name = format!("p{n}");
    let pod: Pod = serde_json::from_value(json!({
        "metadata": { "namespace": "shop", "name": name, "uid": format!("{n:036}"), "labels": labels },
        "spec": { "containers": [{ "name": "app" }] },
        "status": {
            "podIP": std::net::Ipv4Addr::from(0x0a00_0000 + n as u32),
            "conditions": [{ "type": "Ready", "status": if ready { "True" } else { "False" } }],
            "containerStatuses": [{ "name": "app", "state": { "running": {} } }],
        },
    }))
    .unwrap();
    Seen::Pod(Name::new("shop", name), Some(Box::new((&pod).into())))
}

fn per_call(calls: u32, mut call: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..calls).for_each(|_| call());
    start.elapsed().as_nanos() as f64 / f64::from(calls)
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}

/// Takes turns, and prints the medians.
fn compare(what: &str, mut pair: [(&str, Cluster); 2], time: fn(&mut Cluster) -> f64) {
    let rounds: Vec<[f64; 2]> = (0..ROUNDS).map(|_| pair.each_mut().map(|(_, cluster)| time(cluster))).collect();
    let [small, large] = [0, 1].map(|side| {
        let mut times: Vec<f64> = rounds.iter().map(|round| round[side]).collect();
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    println!("{what}: {small:.0} ns with {}, {large:.0} ns with {}: {:.2}x", pair[0].0, pair[1].0, large / small);
}

fn main() {
    let before = resident_bytes();
    let million = Cluster::with_sessions(1_000_000);
    println!("memory: {} bytes for each of 1,000,000 sessions", (resident_bytes() - before) / million.sessions);
    compare(
        "a request",
        [("10,000 sessions", Cluster::with_sessions(10_000)), ("1,000,000", million)],
        Cluster::time_lookups,
    );
    let sizes = [("10 services and 100 pods", Cluster::new(10)), ("1,000 and 10,000", Cluster::new(1000))];
    compare("a pod's event", sizes, Cluster::time_events);
    for pods in [10, 100, 1000] {
        let Canary { most_entries, writes, .. } = Canary::release(pods);
        println!("a canary with {pods} pods of each version: at most {most_entries} entries, and {writes} writes");
    }
}
