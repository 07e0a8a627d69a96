//! The node gate. `tests/lab/values.yaml` lists the DaemonSets that these tests make.

mod alone;

use std::time::Instant;

use drainkeeper::lifecycle::node_gate::{TAINT, gated_nodes};
use serde_json::{Value, json};

use crate::kube::timeline::{Timeline, is_ready};
use crate::kube::{apply, drainkeeper, event, feed, kubectl, metrics_pages, text};
use crate::support::until;

fn taints(node: &Value) -> Vec<String> {
    node["spec"]["taints"].as_array().into_iter().flatten().map(|taint| text(&taint["key"])).collect()
}

fn is_gated(node: &Value) -> bool {
    taints(node).iter().any(|key| key == TAINT)
}

/// The lab keeps every kind in one etcd, so these give the order of any two writes.
fn revision(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

fn namespace(name: &str) -> Value {
    json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } })
}

/// On the nodes that have the label `NAME=pool`, past the taints with these keys.
fn daemon_set(namespace: &str, name: &str, pool: &str, tolerated: &[&str], mut pod: Value) -> Value {
    pod["tolerations"] = tolerated.iter().map(|key| json!({ "key": key, "operator": "Exists" })).collect();
    pod["nodeSelector"] = json!({ name: pool });
    pod["terminationGracePeriodSeconds"] = 0.into();
    let template = json!({ "metadata": { "labels": { "app": name } }, "spec": pod });
    let spec = json!({ "selector": { "matchLabels": { "app": name } }, "template": template });
    json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "namespace": namespace, "name": name }, "spec": spec })
}

/// A metric, summed over the modules' pods.
pub(super) async fn metric(name: &str) -> u64 {
    let value = |page: &String| {
        page.lines().find_map(|line| line.strip_prefix(&format!("drainkeeper_{name} "))?.parse::<u64>().ok())
    };
    metrics_pages("lifecycle").await.iter().filter_map(value).sum()
}

/// A Node with no kubelet, which costs no CPU: the test reports its pods' status. Returns it as it was admitted.
async fn register(name: &str, labels: Value) -> Value {
    let status = json!({ "capacity": { "pods": "9" }, "conditions": [{ "type": "Ready", "status": "True" }] });
    let spec = json!({ "taints": [{ "key": "gate-rules", "effect": "NoSchedule" }] });
    let metadata = json!({ "name": name, "labels": labels });
    let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status });
    serde_json::from_str(&feed("create -o json -f -", &node).await.unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_taint_follows_the_daemon_sets_that_select_the_node() {
    let pool = format!("gate-{:04x}", rand::random::<u16>());
    let (name, other) = (format!("{pool}-a"), format!("{pool}-b"));
    let pod = json!({ "containers": [{ "name": "cni", "image": "pause:1" }] });
    apply(&[
        namespace("gate-rules"),
        daemon_set("gate-rules", "cni", &pool, &["gate-rules", TAINT], pod.clone()),
        daemon_set("gate-rules", "intolerant", &pool, &["gate-rules"], pod),
    ])
    .await;
    let (node, pods) = (Timeline::of_node(&name).await, Timeline::of_pods("gate-rules", "cni").await);
    assert!(is_gated(&register(&name, json!({ "cni": pool, "intolerant": pool })).await));
    assert!(!is_gated(&register(&other, json!({ "intolerant": pool })).await));
    assert!(event("gate-rules", "intolerant", "GateNotTolerated").await.contains(TAINT));

    assert!(event("default", &name, "GateOverdue").await.contains("waiting for gate-rules/cni."));
    until("the metric", 30, async || (metric("node_gate_nodes_overdue").await > 0).then_some(())).await;
    let listed = gated_nodes(&kube::Client::try_default().await.unwrap()).await.unwrap();
    let ours: Vec<_> = listed.iter().filter(|it| it.name.starts_with(&pool)).map(|it| (&*it.name, &*it.why)).collect();
    assert_eq!(ours, [(&*name, "waiting for gate-rules/cni")]);

    let cni = pods.first("the CNI's pod", |pod| pod["spec"]["nodeName"] == *name).await.1["metadata"].take();
    let mut delays = Vec::new();
    for ready in [true, false, true, false, true, false] {
        let (start, condition) =
            (Instant::now(), json!({ "type": "Ready", "status": if ready { "True" } else { "False" } }));
        let patch = json!({ "status": { "phase": "Running", "conditions": [condition] } });
        kubectl(&format!("patch pod -n gate-rules {} --subresource status -p {patch}", text(&cni["name"]))).await;
        let (reported, pod) = pods.next(start, "the pod's status", |pod| is_ready(pod) == ready).await;
        let (followed, tainted) = node.next(start, "the taint to follow", |node| is_gated(node) != ready).await;
        assert!(revision(&pod) < revision(&tainted), "the taint changed before the pod did");
        delays.extend(ready.then_some(followed - reported));
    }
    delays.sort();
    println!("node gate: lifted {delays:.0?} after the pod was ready");
    event("default", &name, "GateOpened").await;
    event("default", &name, "GateClosed").await;

    let start = Instant::now();
    drainkeeper("uninstall --only node-gate").await;
    let opened = node.next(start, "the clean-up to open it", |node| !is_gated(node)).await.0;
    let closed = node.next(opened, "the module, which still runs, to close it", is_gated).await.0;
    kubectl(&format!("label node {name} drainkeeper.io/node-gate=false")).await;
    node.next(closed, "the label to open it", |node| !is_gated(node)).await;
    assert!(!node.ever(|node| !taints(node).contains(&"gate-rules".into())), "another's taint was lost");
    assert!(!pods.ever(|pod| pod["metadata"]["uid"] == cni["uid"] && !pod["metadata"]["deletionTimestamp"].is_null()));

    let later = Timeline::of_node(&other).await;
    kubectl(&format!("label node {other} cni={pool}")).await;
    let labelled = later.first("the label", |node| node["metadata"]["labels"]["cni"] == pool).await.1;
    assert!(is_gated(&labelled), "the label and the taint must come in one write");
    kubectl(&format!("delete -n gate-rules daemonset/cni daemonset/intolerant node/{name} node/{other} --wait=false"))
        .await;
}
