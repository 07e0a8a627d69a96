//! Keeps each node's taint in step with its DaemonSets' pods, and says when something is amiss.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod};
use kube::Api;
use kube::runtime::events::EventType;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::Notify;

use super::daemon_set::{Daemon, Required};
use super::node::Host;
use super::{Listed, SWITCH, TAINT, taints};
use crate::cluster::events::Events;
use crate::cluster::reasons;
use crate::lifecycle::follow::{Cache, Retries, WhileLeading, next_pass, patiently, together};
use crate::session::time::{Time, show_duration};
use crate::store::keeper::now;

const WRITES_AT_ONCE: usize = 16;

pub struct Controller {
    pub listed: Arc<Listed>,
    pub changed: Arc<Notify>,
    pub events: Events,
    pub warn_after: Duration,
    pub metrics: Metrics,
}

/// What the watches have seen.
struct View {
    sets: Vec<Arc<Required>>,
    hosts: Vec<Arc<Host>>,
    by_node: BTreeMap<String, Vec<Arc<Daemon>>>,
}

impl View {
    fn awaited(&self, host: &Host, sets: &[Arc<Required>]) -> Vec<String> {
        host.awaited(sets, self.by_node.get(&host.name).map_or(&[], Vec::as_slice), now())
    }
}

impl Controller {
    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let client = &self.listed.client;
        let nodes = Cache::new(&self.changed);
        let mut work =
            vec![nodes.follow(Api::<Node>::all(client.clone()), Config::default(), |node| Some(node.into()))];
        let mut pods = Vec::new();
        for namespace in BTreeSet::from_iter(self.listed.caches.iter().map(|(name, _)| &name.namespace)) {
            let cache = Cache::new(&self.changed);
            work.push(cache.follow(Api::<Pod>::namespaced(client.clone(), namespace), Config::default(), Daemon::read));
            pods.push(cache);
        }
        work.push(self.clone().keep(nodes, pods).boxed());
        together(work).await
    }

    async fn keep(self: Arc<Self>, nodes: Cache<Host>, pods: Vec<Cache<Daemon>>) -> anyhow::Result<()> {
        let _leading = WhileLeading(&self.metrics.0);
        let (mut retries, mut told) = (Retries::default(), BTreeSet::new());
        loop {
            next_pass(&self.changed).await;
            // Wait until every watch has listed. Pods that are missing from a partial list would look unready.
            let Some(view) = self.view(&nodes, &pods) else { continue };
            self.correct(&view, &mut retries).await;
            told = self.warn(&view, &told, now());
        }
    }

    fn view(&self, nodes: &Cache<Host>, pods: &[Cache<Daemon>]) -> Option<View> {
        let mut view = View { sets: self.listed.cached()?, hosts: nodes.all()?, by_node: BTreeMap::new() };
        for daemon in pods.iter().map(Cache::all).collect::<Option<Vec<_>>>()?.into_iter().flatten() {
            view.by_node.entry(daemon.node.clone()).or_default().push(daemon);
        }
        Some(view)
    }

    async fn correct(&self, view: &View, retries: &mut Retries) {
        let is_wrong = |host: &Host| host.patch(&view.awaited(host, &view.sets), now()).is_some();
        let wrong: Vec<_> =
            view.hosts.iter().filter(|host| is_wrong(host) && retries.is_due(&host.uid, now())).collect();
        if wrong.is_empty() {
            return;
        }
        // Read the DaemonSets again: the webhook may have gated a node for one that our watch has not shown yet.
        let sets = match patiently(self.listed.fresh()).await {
            Ok(sets) => sets,
            Err(error) => {
                tracing::warn!("cannot read the node gate's DaemonSets, and goes by its watch: {error:#}");
                view.sets.clone()
            }
        };
        let writes: Vec<_> = wrong.into_iter().map(|host| self.write(host, view, &sets)).collect();
        let mut writes = futures::stream::iter(writes).buffer_unordered(WRITES_AT_ONCE);
        while let Some((host, result)) = writes.next().await {
            if let Err(error) = result {
                retries.failed(&host.uid, format_args!("write the gate of node {}", host.name), &error, now());
            }
        }
    }

    async fn write<'a>(&self, host: &'a Host, view: &View, sets: &[Arc<Required>]) -> (&'a Host, anyhow::Result<()>) {
        let written = patiently(taints::write(&self.listed.client, &host.name, |host| view.awaited(host, sets))).await;
        if let Ok(Some((before, awaited))) = &written {
            let change = match (before.gated_since(), awaited.is_empty()) {
                (Some(since), true) => {
                    Some((reasons::GATE_OPENED, format!("Takes pods, after {}", show_duration(now().since(since)))))
                }
                (None, false) => {
                    Some((reasons::GATE_CLOSED, format!("Takes no new pod until {} is ready", awaited.join(", "))))
                }
                _ => None,
            };
            if let Some((reason, note)) = change {
                tracing::info!(node = host.name, "{note}");
                self.events.publish(reference(before), EventType::Normal, "Gate", reason, &note);
            }
        }
        (host, written.map(drop))
    }

    /// Publishes each problem that is not among `told`, and returns all current problems.
    fn warn(&self, view: &View, told: &BTreeSet<String>, now: Time) -> BTreeSet<String> {
        let mut problems = BTreeSet::new();
        let mut report = |object: ObjectReference, reason: &str, note: String| {
            let key = format!("{reason} {:?} {:?} {:?}", object.namespace, object.name, object.uid);
            if !told.contains(&key) {
                tracing::warn!(object = object.name, "{note}");
                self.events.publish(object, EventType::Warning, "Gate", reason, &note);
            }
            problems.insert(key);
        };
        let (mut gated, mut overdue, mut ignored) = (0, 0, 0);
        for (host, since) in view.hosts.iter().filter_map(|host| Some((host, host.gated_since()?))) {
            gated += 1;
            if now.since(since) >= self.warn_after {
                overdue += 1;
                let (waited, awaited) = (show_duration(now.since(since)), view.awaited(host, &view.sets).join(", "));
                let awaited = if awaited.is_empty() { "drainkeeper to lift the taint; see its log" } else { &awaited };
                let note = format!(
                    "Gated for {waited}, waiting for {awaited}. The label {SWITCH}=false opens the node regardless"
                );
                report(reference(host), reasons::GATE_OVERDUE, note);
            }
        }
        for (name, _) in &self.listed.caches {
            let set = view.sets.iter().find(|set| set.name == *name);
            let (reason, problem) = match set {
                Some(set) if set.passes_gate() => continue,
                Some(_) => (
                    reasons::GATE_NOT_TOLERATED,
                    format!("its pods do not tolerate {TAINT}:NoSchedule; add that toleration"),
                ),
                None => (
                    reasons::GATE_DAEMON_SET_MISSING,
                    "it does not exist; create it, or correct nodeGate.daemonSets".into(),
                ),
            };
            ignored += 1;
            let object = ObjectReference {
                api_version: Some("apps/v1".into()),
                kind: Some("DaemonSet".into()),
                namespace: Some(name.namespace.clone()),
                name: Some(name.name.clone()),
                uid: set.map(|set| set.uid.clone()),
                ..Default::default()
            };
            report(object, reason, format!("DaemonSet {name} gates no node: {problem}"));
        }
        self.metrics.set([gated, overdue, ignored]);
        problems
    }
}

fn reference(host: &Host) -> ObjectReference {
    let (name, uid) = (Some(host.name.clone()), Some(host.uid.clone()));
    ObjectReference { api_version: Some("v1".into()), kind: Some("Node".into()), name, uid, ..Default::default() }
}

pub struct Metrics([Gauge; 3]);

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let gauges = [
            ("node_gate_nodes_gated", "Nodes that have the gate's taint"),
            ("node_gate_nodes_overdue", "Nodes that have had it for too long"),
            ("node_gate_daemonsets_ignored", "Listed DaemonSets that are missing or do not tolerate the taint"),
        ];
        Self(gauges.map(|(name, help)| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        }))
    }

    fn set(&self, values: [i64; 3]) {
        for (gauge, value) in self.0.iter().zip(values) {
            gauge.set(value);
        }
    }
}
