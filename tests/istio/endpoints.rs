//! Settings under which a proxy lacks a pod, or takes a draining one for ready. Each does harm, and doctor says so.

use serde_json::json;

use crate::kube::doctor;
use crate::kube::workload::{Spec, Workload};
use crate::support::pause;
use crate::support::sessions::{Kind, Session};

/// Whether a session outlives its pod's leaving the Service, for which the proxy needs our WorkloadEntry.
async fn entry_works(name: &str, change: Option<(&str, serde_json::Value)>) -> bool {
    let workload = Spec::new(name).on_node("node1").deploy().await;
    if let Some((kind, spec)) = change {
        doctor::expect(&workload.namespace, &[]).await;
        make_worse(&workload, kind, spec).await;
    }
    let session = Session::open(&workload.client, Kind::Header).await;
    workload.kubectl(&format!("label pod {} app-", session.pod)).await;
    pause(6.0).await;
    session.works(&workload.client).await
}

async fn make_worse(workload: &Workload, kind: &str, spec: serde_json::Value) {
    workload.kubectl(&format!("patch {kind} chat --type merge -p {}", json!({ "spec": spec }))).await;
    doctor::expect(&workload.namespace, &["endpoints-differ"]).await;
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn a_local_traffic_policy_and_a_split_by_locality_hide_our_entries() {
    let setting = json!({ "enabled": true, "distribute": [{ "from": "r/a/*", "to": { "r/a/*": 100 } }] });
    let policy = json!({ "loadBalancer": { "localityLbSetting": setting }, "outlierDetection": { "consecutive5xxErrors": 1000 } });
    let works = tokio::join!(
        entry_works("entry", None),
        entry_works("local", Some(("service", json!({ "internalTrafficPolicy": "Local" })))),
        entry_works("locality", Some(("destinationrule", json!({ "trafficPolicy": policy })))),
    );
    assert_eq!(works, (true, false, false));
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn with_unready_addresses_published_a_draining_pod_gets_new_sessions() {
    let workload = Spec::new("published").replicas(2).deploy().await;
    doctor::expect(&workload.namespace, &[]).await;
    make_worse(&workload, "service", json!({ "publishNotReadyAddresses": true })).await;
    let held = Session::open(&workload.client, Kind::Header).await;
    workload.delete(&held.pod).await;
    workload.ready_pods(2).await;
    pause(6.0).await;
    let new = Session::open_many(&workload.client, Kind::Header, 60).await;
    assert!(new.iter().any(|session| session.pod == held.pod));
}
