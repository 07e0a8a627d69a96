//! Tests that restart or remove drainkeeper, and so run one at a time.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::ztunnel::{add_old_entry, with_a_draining_pod};
use super::{ambient_client, broken_by, connections};
use crate::alone::listeners::listener_changes;
use crate::kube::workload::{Spec, Workload};
use crate::kube::{CHART, apply, doctor, feed, get, kubectl, list, old_pods_gone, proxy_admin, text, try_run, upgrade};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::{pause, until};

const BODIES: &str =
    "/apis/networking.istio.io/v1alpha3/namespaces/istio-system/envoyfilters/drainkeeper-ambient-filters";

async fn scale_coordinator(replicas: usize) {
    kubectl(&format!("-n drainkeeper scale deployment/drainkeeper --replicas {replicas}")).await;
    kubectl("-n drainkeeper rollout status deployment/drainkeeper").await;
    pause(1.0).await;
    old_pods_gone().await;
}

async fn waypoint_pod(workload: &Workload) -> String {
    let path = format!("/api/v1/namespaces/{}/pods?labelSelector=gateway.istio.io/managed", workload.namespace);
    text(&list(&path).await[0]["metadata"]["name"])
}

/// Gives the waypoints `bodies`, with the slot's default in place of the one named `missing`. Returns what it wrote.
async fn set_bodies(bodies: &Value, missing: &str) -> Value {
    let mut spec = bodies.clone();
    let values = spec["configPatches"].as_array_mut().unwrap().iter_mut().map(|it| &mut it["patch"]["value"]);
    for value in values.filter(|value| value["name"] == format!("drainkeeper.waypoint.{missing}")) {
        value["typed_config"] =
            json!({ "@type": "type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation" });
    }
    let line = "-n istio-system patch envoyfilter drainkeeper-ambient-filters --type merge --patch-file /dev/stdin";
    feed(line, &json!({ "spec": spec })).await.unwrap();
    pause(1.5).await;
    spec
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_new_coordinator_removes_the_first_releases_entries() {
    let (workload, pod, _stream) = with_a_draining_pod(Spec::new("old-entry").ambient()).await;
    let client = workload.ambient_client().await;
    add_old_entry(&workload, &pod).await;
    assert!(connections(&client, 60).await.contains_key(""));

    kubectl("-n drainkeeper rollout restart deployment/drainkeeper").await;
    kubectl("-n drainkeeper rollout status deployment/drainkeeper").await;
    old_pods_gone().await;
    workload.wait_for_entries(0).await;
    pause(1.0).await;
    assert!(!connections(&client, 60).await.contains_key("") && workload.exists(&pod.name).await);
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_gateway_keeps_a_draining_pod_whose_replacement_was_ready_before_istios_label_came_back() {
    let workload = Spec::new("late-label").ambient().deploy().await;
    let client = workload.gateway_client().await;
    let sessions = Session::open_many(&client, Kind::MintedHeader, 10).await;
    workload.wait_for_entries(1).await;
    workload.kubectl("scale deployment chat --replicas 0").await;
    scale_coordinator(0).await;
    workload.kubectl("scale deployment chat --replicas 1").await;
    workload.only_pod().await;
    scale_coordinator(2).await;
    workload.wait_for_entries(0).await;
    pause(5.0).await;
    assert_eq!(count_broken(&client, &sessions).await, 0);
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn the_node_gate_keeps_an_ambient_pod_off_a_node_that_has_no_ztunnel() {
    let values = try_run("helm", "get values drainkeeper -n drainkeeper -o json").await.unwrap();
    let listed = serde_json::from_str::<Value>(&values).unwrap()["nodeGate"]["daemonSets"].take();
    let spec =
        Spec::new("gated").ambient().pod(json!({ "spec": { "nodeSelector": { "kubernetes.io/hostname": "node2" } } }));
    for is_gated in [false, true] {
        if is_gated {
            upgrade("--set nodeGate.daemonSets={istio-system/istio-cni-node,istio-system/ztunnel}").await;
        }
        kubectl("-n istio-system create quota full --hard pods=1").await;
        kubectl("-n istio-system delete pod -l app=ztunnel --field-selector spec.nodeName=node2").await;
        let workload = spec.clone().create().await;
        pause(5.0).await;
        let node = workload.kubectl("get pods -o jsonpath={.items[0].spec.nodeName}").await;
        kubectl("-n istio-system delete quota full").await;
        kubectl("-n istio-system rollout status daemonset/ztunnel").await;
        assert_eq!(node.trim(), if is_gated { "" } else { "node2" });
        if is_gated {
            workload.serving_pods(1).await;
            assert!(!connections(&workload.ambient_client().await, 5).await.contains_key(""));
        }
    }
    upgrade(&format!("--set-json nodeGate.daemonSets={listed}")).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn no_header_steers_a_waypoint() {
    let workload = Spec::new("steering").ambient().replicas(2).set("session", "header:x-session-id").deploy().await;
    workload.add_service("other", json!({ "app": "other" })).await;
    workload.add_service("plain", json!({ "app": "chat" })).await;
    workload.kubectl("label service plain drainkeeper.io/long-drain-").await;
    workload.add_pods("other", json!({ "app": "other" })).await;
    let pods = workload.ready_pods(4).await;
    let labelled = workload.add_waypoint().await;
    let host = |name: &str| format!("{name}.{}.svc.cluster.local", workload.namespace);
    let (plain, other) = (ambient_client(&host("plain")).await, ambient_client(&host("other")).await);
    let theirs = Session::open(&other, Kind::MintedHeader).await;
    let address_of = |name: &str| format!("{}:8080", pods.iter().find(|pod| pod.name.starts_with(name)).unwrap().ip);
    let spellings = |address: String| {
        let tunnel = BASE64_STANDARD.encode(format!("envoy://connect_originate/{address}"));
        [BASE64_STANDARD.encode(&address), tunnel, address]
    };
    let (outside, inside) = (spellings(address_of(&theirs.pod)), spellings(address_of("chat-")));
    // A route's headers pass our filters as a backend's do.
    for name in ["chat", "plain"] {
        let set = json!({ "x-dk-owner": format!("60000 + {}", outside[0]), "drainkeeper.owner": outside[2] });
        let rule = json!({ "route": [{ "destination": { "host": name } }], "headers": { "response": { "set": set } } });
        let spec = json!({ "hosts": [name], "http": [rule] });
        apply(&[workload.object("networking.istio.io/v1", "VirtualService", name, spec)]).await;
    }
    let cluster = format!("inbound-vip|80|http|{}", host("other"));
    let service = format!("outbound|80||{}|{}/other||x-session-id;", host("other"), workload.namespace);
    let pod_reached = async |client: &Client, owner: &String, id: String| {
        let names = ["x-dk-owner", "drainkeeper.owner", "x-envoy-original-dst-host"].map(|name| (name, owner.clone()));
        let clusters = ["x-dk-waypoint-cluster", "drainkeeper.cluster"].map(|name| (name, cluster.clone()));
        let rest = [("x-dk-service", service.clone()), ("x-session-id", id)];
        client.call("GET", "/use", &[&names[..], &clusters, &rest].concat()).await.pod
    };
    let is_not_steered = async |client: &Client, case: &str| {
        for (outside, inside) in outside.iter().zip(&inside) {
            let mut reached = BTreeSet::new();
            for _ in 0..3 {
                reached.insert(pod_reached(client, outside, theirs.id.clone()).await);
            }
            assert!(reached.iter().all(|pod| pod.starts_with("chat-")), "{case}, {}: {reached:?}", client.host);
            // New ids that name one of the Service's two pods must still reach both.
            reached.clear();
            for _ in 0..40 {
                if reached.len() < 2 {
                    reached.insert(pod_reached(client, inside, rand::random::<u64>().to_string()).await);
                }
            }
            assert!(reached.len() == 2 && !reached.contains(""), "{case}, {}: {reached:?}", client.host);
        }
    };

    let bodies = get(BODIES).await["spec"].clone();
    for replicas in [2, 0] {
        scale_coordinator(replicas).await;
        for missing in ["enter", "cache", "ask", "pin", "none"] {
            let case = format!("{replicas} replicas, {missing} missing");
            // The coordinator repairs its filters twice a minute.
            let is_pinned = loop {
                let written = set_bodies(&bodies, missing).await;
                is_not_steered(&labelled, &case).await;
                is_not_steered(&plain, &case).await;
                let mut is_pinned = true;
                for _ in 0..20 {
                    is_pinned &= theirs.works(&other).await;
                }
                if get(BODIES).await["spec"] == written {
                    break is_pinned;
                }
            };
            // The redirect does reach that pod, and only by all three bodies and an answer.
            assert_eq!(is_pinned, replicas > 0 && ["cache", "none"].contains(&missing), "{case}");
        }
    }
    assert!(!connections(&labelled, 100).await.contains_key(""), "with no coordinator");
    let chats: Vec<&String> = pods.iter().map(|pod| &pod.name).filter(|name| name.starts_with("chat-")).collect();
    workload.delete(chats[0]).await;
    pause(2.0).await;
    let reached = connections(&labelled, 100).await;
    assert!(!reached.contains_key("") && !reached.contains_key(chats[0]), "with a terminating pod: {reached:?}");
    scale_coordinator(2).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn an_upgrade_changes_no_waypoint_until_it_is_told_to() {
    let workload = Spec::new("upgrade").ambient().replicas(2).deploy().await;
    scale_coordinator(0).await;
    kubectl("-n istio-system delete envoyfilter drainkeeper-ambient-stub drainkeeper-ambient-filters").await;
    let (clients, waypoint) = ([workload.add_waypoint().await], waypoint_pod(&workload).await);
    let changes = listener_changes(&workload.namespace, &waypoint).await;
    scale_coordinator(2).await;
    let findings = doctor::expect(&workload.namespace, &["no-filters"]).await;
    assert!(text(&findings[0]["fix"]).contains("istio.ambient=true"));
    assert!(broken_by("before istio.ambient", &clients, 20, pause(10.0)).await > 0);
    assert_eq!(listener_changes(&workload.namespace, &waypoint).await, changes);

    upgrade("--set istio.ambient=true").await;
    until("the filters", 30, async || (!get(BODIES).await.is_null()).then_some(())).await;
    pause(3.0).await;
    let with_stub = listener_changes(&workload.namespace, &waypoint).await;
    // The connections from before the stub keep their listener for a while.
    let back = upgrade("--set istio.ambient=false");
    assert_eq!(broken_by("after istio.ambient", &[clients[0].fresh()], 20, back).await, 0);
    assert!(with_stub > changes && listener_changes(&workload.namespace, &waypoint).await == with_stub);
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn uninstalling_leaves_nothing_in_a_waypoint() {
    let workload = Spec::new("uninstall").ambient().deploy().await;
    let (client, waypoint) = (workload.add_waypoint().await, waypoint_pod(&workload).await);
    workload.wait_for_entries(1).await;
    let has_ours = async || {
        // The agent logs a line before the page.
        let page = proxy_admin(&workload.namespace, &waypoint, "config_dump").await;
        let dump: Value = serde_json::from_str(&page[page.find('{').unwrap()..]).unwrap();
        let parts = dump["configs"].as_array().unwrap().iter();
        let listeners =
            parts.clone().filter_map(|it| it["dynamic_listeners"].as_array()).flatten().map(|it| &it["active_state"]);
        let active = json!(Vec::from_iter(listeners.chain(parts.map(|it| &it["dynamic_active_clusters"])))).to_string();
        ["drainkeeper.waypoint", "drainkeeper.owner", r#""name":"drainkeeper""#].map(|ours| active.contains(ours))
    };
    assert_eq!(has_ours().await, [true; 3]);
    let values = try_run("helm", "get values drainkeeper -n drainkeeper -o yaml").await.unwrap();
    try_run("helm", "uninstall drainkeeper -n drainkeeper --wait").await.unwrap();
    until("the waypoint to be rid of it", 30, async || (has_ours().await == [false; 3]).then_some(())).await;
    assert!(workload.entries().await.is_empty() && !connections(&client, 20).await.contains_key(""));

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, values).unwrap();
    let install = format!("install drainkeeper {CHART} -n drainkeeper --wait -f {}", file.path().display());
    try_run("helm", &install).await.unwrap();
    until("a fresh install to configure it", 60, async || (has_ours().await == [true; 3]).then_some(())).await;
}
