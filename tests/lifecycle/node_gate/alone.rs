//! Stalls, restarts and switches off the modules' Deployment, so nothing else can run meanwhile.

use std::time::{Duration, Instant};

use drainkeeper::lifecycle::node_gate::TAINT;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{daemon_set, is_gated, namespace, register};
use crate::kube::firewall::Firewall;
use crate::kube::timeline::{Timeline, in_phase, is_ready};
use crate::kube::{apply, drainkeeper, kubectl, minicluster, old_pods_gone, own_pods, text, try_run, upgrade};
use crate::lifecycle::restart_guard::{Space, refused};
use crate::support::pause;

const CNI_DELAY: Duration = Duration::from_secs(20);
const BARE_PODS: usize = 3;

/// A node that is yet to join, its late CNI, and bare pods that fail if they start before that is ready.
struct Pool {
    node: String,
    cni_name: &'static str,
    nodes: Timeline,
    cni: Timeline,
    pods: Timeline,
    _network: TempDir,
}

impl Pool {
    async fn pending(cni_name: &'static str) -> Self {
        let (node, network) = (format!("join-{:04x}", rand::random::<u16>()), TempDir::new().unwrap());
        let pod = |script: &str| {
            let mounts = json!([{ "name": "network", "mountPath": "/network" }]);
            let container = json!({ "name": "main", "image": "busybox:1", "command": ["sh", "-c", script], "volumeMounts": mounts });
            json!({ "containers": [container], "volumes": [{ "name": "network", "hostPath": { "path": network.path() } }] })
        };
        let mut cni = pod(&format!("sleep {}; touch /network/up; exec sleep 9999", CNI_DELAY.as_secs()));
        cni["containers"][0]["readinessProbe"] =
            json!({ "exec": { "command": ["test", "-e", "/network/up"] }, "periodSeconds": 1, "timeoutSeconds": 9 });
        let mut bare = pod("test -e /network/up");
        let placement = json!({ "nodeSelector": { cni_name: node }, "tolerations": [{ "key": "gate-join", "operator": "Exists" }] });
        json_patch::merge(&mut bare, &placement);
        bare["restartPolicy"] = "Never".into();

        let mut objects =
            vec![namespace("gate-join"), daemon_set("gate-join", cni_name, &node, &["gate-join", TAINT], cni)];
        objects.push(json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "namespace": "gate-join", "name": "default" } }));
        objects.extend((0..BARE_PODS).map(|number| {
            let metadata =
                json!({ "namespace": "gate-join", "name": format!("{node}-{number}"), "labels": { "app": node } });
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": bare })
        }));
        apply(&objects).await;
        let (cni, pods) = (Timeline::of_pods("gate-join", cni_name).await, Timeline::of_pods("gate-join", &node).await);
        Self { nodes: Timeline::of_node(&node).await, node, cni_name, cni, pods, _network: network }
    }

    async fn join(&self) {
        let (node, label) = (&self.node, self.cni_name);
        minicluster(&format!(
            "add-node {node} --node-labels={label}={node} --register-with-taints=gate-join:NoSchedule"
        ))
        .await;
    }

    /// Waits for the bare pods to end, and counts those that succeeded.
    async fn succeeded(&self) -> usize {
        let mut count = 0;
        for uid in self.pods.uids() {
            let has_ended =
                |pod: &Value| pod["metadata"]["uid"] == uid && (in_phase("Failed")(pod) || in_phase("Succeeded")(pod));
            count += usize::from(in_phase("Succeeded")(&self.pods.first("a bare pod to end", has_ended).await.1));
        }
        count
    }
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn no_pod_lands_before_its_cni_and_gates_and_stops_outlast_the_modules_pods() {
    let (gated, control) = (Pool::pending("cni").await, Pool::pending("unlisted-cni").await);
    let (uids, space) = (gated.pods.uids(), Space::new("guard-restart").await);
    let denied = space.deploy("Deployment", "denied", Some("security-denial"), refused()).await;
    denied.first("the refused pod to be stopped", in_phase("Failed")).await;

    let addresses = Vec::from_iter(own_pods("lifecycle").await.iter().map(|pod| text(&pod["status"]["podIP"])));
    let (stall, stalled) = (Firewall::drop_api_answers(&addresses).await, Instant::now());
    gated.join().await;
    let (joined, admitted) = gated.nodes.first("the node", |_| true).await;
    assert!(is_gated(&admitted));
    // The scheduler has considered the node once the CNI's pod is on it.
    let is_there = |pod: &Value| pod["spec"]["nodeName"] == *gated.node;
    gated.cni.first("the CNI's pod", is_there).await;
    pause(1.0).await;
    drop(stall);
    let stalled = stalled.elapsed();

    let restart = async {
        kubectl("rollout restart -n drainkeeper deployment/drainkeeper-lifecycle").await;
        kubectl("rollout status -n drainkeeper deployment/drainkeeper-lifecycle").await;
    };
    tokio::join!(restart, control.join());
    let (ready, cni) = gated.cni.first("the CNI to be ready", |pod| is_there(pod) && is_ready(pod)).await;
    let opened = gated.nodes.first("the gate to open", |node| !is_gated(node)).await.0;
    let bound = gated.pods.first("a bare pod to be bound", is_there).await.1;
    let (succeeded, control_succeeded) = (gated.succeeded().await, control.succeeded().await);
    println!(
        "node gate: watches stalled for {stalled:.1?}; CNI ready {:.1?} after the join, gate open {:.0?} later; \
         {succeeded} of {BARE_PODS} bare pods succeeded, and {control_succeeded} without the gate",
        ready - joined,
        opened - ready,
    );
    assert!(ready - joined >= CNI_DELAY && super::revision(&bound) > super::revision(&cni));
    assert_eq!((succeeded, control_succeeded, gated.pods.uids()), (BARE_PODS, 0, uids));

    // Scaling has the ReplicaSet ask the new pods at once.
    old_pods_gone().await;
    let refusals = super::metric("restart_guard_pods_refused_total").await;
    space.kubectl("scale deployment denied --replicas 2").await;
    let is_refused = async || (super::metric("restart_guard_pods_refused_total").await > refusals).then_some(());
    crate::support::until("the new pods to refuse a replacement", 60, is_refused).await;
    let (before, start) = (denied.uids(), Instant::now());
    drainkeeper("uninstall --only restart-guard").await;
    denied.next(start, "a pod after the clean-up", |pod| !before.contains(&text(&pod["metadata"]["uid"]))).await;
    kubectl("delete -n gate-join daemonsets,pods --all --wait=false").await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_rollback_that_switches_the_modules_off_leaves_no_taint_and_no_stop() {
    let switch = |on: bool| format!("--set nodeGate.enabled={on},restartGuard.enabled={on}");
    upgrade(&switch(false)).await;
    upgrade(&switch(true)).await;
    let (name, space) = (format!("rollback-{:04x}", rand::random::<u16>()), Space::new("guard-rollback").await);
    let pod = json!({ "containers": [{ "name": "cni", "image": "pause:1" }] });
    apply(&[namespace("gate-rules"), daemon_set("gate-rules", "cni", &name, &["gate-rules", TAINT], pod)]).await;
    let (node, denied) = (
        Timeline::of_node(&name).await,
        space.deploy("Deployment", "denied", Some("security-denial"), refused()).await,
    );
    register(&name, json!({ "cni": name })).await;
    node.first("the gate", is_gated).await;
    denied.first("the refused pod to be stopped", in_phase("Failed")).await;
    let stops = async || space.kubectl("get replicasets -l drainkeeper.io/stopped -o name").await.lines().count();
    assert_eq!(stops().await, 1);

    try_run("helm", "rollback drainkeeper -n drainkeeper --wait --force-conflicts").await.unwrap();
    assert!(!is_gated(&crate::kube::get(&format!("/api/v1/nodes/{name}")).await));
    assert_eq!(stops().await, 0);
    kubectl(&format!("delete -n gate-rules daemonset/cni node/{name} --wait=false")).await;
    drop(space);
    upgrade(&switch(true)).await;
}
