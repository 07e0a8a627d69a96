//! An install or an upgrade returns only when the webhooks work, and doctor says when they do not.

use serde_json::{Value, json};

use crate::kube::doctor::{self, expect_sample};
use crate::kube::firewall::Firewall;
use crate::kube::workload::Spec;
use crate::kube::{feed, helm_upgrade, kubectl, old_pods_gone, upgrade};
use crate::support::sessions::{Kind, Session, count_broken};

/// The address from which the lab's API server calls a Service, through `node1`.
const API_SERVER: &str = "10.200.0.1";

/// Asserts that a new pod gets the coordinator's webhook and a module's, and returns the pod.
pub async fn assert_admitted() -> Value {
    let metadata = json!({
        "name": "next",
        "labels": { "drainkeeper.io/long-drain": "true" },
        "annotations": { "drainkeeper.io/wait-for": "tcp:db:5432" },
    });
    let spec = json!({ "containers": [{ "name": "app", "image": "test-app:1" }] });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec });
    let pod: Value = serde_json::from_str(&feed("create --dry-run=server -o json -f -", &pod).await.unwrap()).unwrap();
    assert!(pod["metadata"]["annotations"]["drainkeeper.io/hook"].is_string(), "{pod}");
    assert!(pod["spec"]["initContainers"].to_string().contains("5432"), "{pod}");
    pod
}

/// As on a private GKE cluster.
#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_firewall_before_the_webhook_fails_doctor_and_helm_until_the_port_is_changed() {
    let workload = Spec::new("firewall").deploy().await;
    let session = Session::open(&workload.client, Kind::MintedHeader).await;
    let mut findings = doctor::findings(&workload.namespace).await;
    // The lab's scheduler is free to put both replicas on one node.
    findings.retain(|finding| finding["check"] != "single-replica");
    assert_eq!(findings, [] as [Value; 0], "a sound cluster has not even a note");

    let wall = Firewall::refuse("node1", API_SERVER, 8443).await;
    doctor::expect(&workload.namespace, &["webhook-fails"]).await;
    helm_upgrade("--set webhook.wait=false").await.expect("the control sees only that the pods are ready");
    let error = helm_upgrade("--set webhook.wait=true --timeout 15s").await.unwrap_err();
    assert!(error.contains("drainkeeper-wait"), "{error}");
    expect_sample(r#"fault{kind="webhook_unreachable"} 1"#).await;

    helm_upgrade("--set webhook.wait=true,webhook.port=10250,webhook.imagePullSecrets[0].name=registry").await.unwrap();
    assert_eq!(assert_admitted().await["spec"]["imagePullSecrets"], json!([{ "name": "registry" }]));
    old_pods_gone().await;
    doctor::expect(&workload.namespace, &[]).await;
    // The pod is older than the new port, and its hook still has its answers.
    workload.delete(&session.pod).await;
    workload.serving_pods(1).await;
    session.close(&workload.client).await;
    workload.gone(&session.pod, 40).await;

    drop(wall);
    upgrade("--set webhook.port=8443 --set-json webhook.imagePullSecrets=[]").await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn sessions_are_kept_while_the_modules_are_down_and_doctor_says_that_they_are() {
    kubectl("-n drainkeeper scale deployment drainkeeper-lifecycle --replicas 0").await;
    let workload = Spec::new("no-modules").deploy().await;
    let sessions = Session::open_many(&workload.client, Kind::MintedHeader, 20).await;
    workload.delete(&sessions[0].pod).await;
    workload.serving_pods(1).await;
    assert_eq!(count_broken(&workload.client, &sessions).await, 0);
    doctor::expect(&workload.namespace, &["webhook-fails"]).await;
    helm_upgrade("").await.unwrap();
    assert_admitted().await;
    doctor::expect(&workload.namespace, &[]).await;
}
