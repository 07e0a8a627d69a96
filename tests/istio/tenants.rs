//! What one namespace creates does not reach another's sessions. The same object in the Service's own namespace does,
//! which is the control.

use serde_json::{Value, json};

use crate::kube::workload::{Spec, Workload};
use crate::kube::{apply, event, get, kubectl};
use crate::support::sessions::{Kind, Session, Traffic, count_broken};
use crate::support::{pause, until};

const SESSIONS: usize = 60;
const ISTIOS_LABEL: &str = "istio.io/persistent-session";

/// The application mints the ids, so no hash finds their pods.
async fn minted_sessions(workload: &Workload) -> Vec<Session> {
    Session::open_many(&workload.client, Kind::MintedHeader, SESSIONS).await
}

/// Dropping it removes it from the cluster.
struct Neighbour(String);

impl Neighbour {
    async fn of(workload: &Workload) -> Self {
        let name = format!("beside-{}", workload.namespace);
        kubectl(&format!("create namespace {name}")).await;
        Self(name)
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        std::process::Command::new("kubectl").args(["delete", "namespace", &self.0, "--wait=false"]).output().unwrap();
    }
}

fn rule(namespace: &str, name: &str, host: &str, header: &str) -> Value {
    let policy = json!({ "loadBalancer": { "consistentHash": { "httpHeaderName": header } } });
    json!({
        "apiVersion": "networking.istio.io/v1",
        "kind": "DestinationRule",
        "metadata": { "namespace": namespace, "name": name },
        "spec": { "host": host, "trafficPolicy": policy },
    })
}

/// Starts a pod that asks for Istio's proxyless template. Istio gives it that only if `injected`.
async fn start_proxyless_pod(namespace: &str, name: &str, injected: bool) {
    let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
    until("the service account", 30, async || get(&account).await.is_object().then_some(())).await;
    let metadata = json!({
        "namespace": namespace,
        "name": name,
        "labels": { "sidecar.istio.io/inject": injected.to_string() },
        "annotations": { "inject.istio.io/templates": "grpc-agent" },
    });
    let spec = json!({ "terminationGracePeriodSeconds": 1, "containers": [{ "name": "app", "image": "test-app:1", "args": ["serve"] }] });
    apply(&[json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })]).await;
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
    until("the pod to run", 120, async || (get(&path).await["status"]["phase"] == "Running").then_some(())).await;
}

async fn has_istios_label(workload: &Workload) -> bool {
    workload.get("services/chat").await["metadata"]["labels"][ISTIOS_LABEL].is_string()
}

async fn until_some_break(workload: &Workload, sessions: &[Session]) -> usize {
    let broken = async || Some(count_broken(&workload.client, sessions).await).filter(|broken| *broken >= SESSIONS / 6);
    until("sessions to break", 60, broken).await
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn another_namespaces_destination_rule_changes_no_session_key() {
    let workload = Spec::new("rules").replicas(3).deploy().await;
    let (own, host) = (&workload.namespace, &workload.client.host);
    // With a wildcard of its own, any rule with the Service's exact host is the closer one.
    apply(&[rule(own, "chat", &format!("*.{own}.svc.cluster.local"), "x-session-id")]).await;
    let neighbour = Neighbour::of(&workload).await;
    let sessions = minted_sessions(&workload).await;
    let traffic = Traffic::start(&workload.client, &sessions);

    apply(&[rule(&neighbour.0, "theirs", host, "x-theirs")]).await;
    pause(8.0).await;
    traffic.round().await;
    traffic.assert_unbroken();
    println!("a rule in another namespace: 0 of {SESSIONS} broken, in {} requests", traffic.requests());
    drop(traffic);

    apply(&[rule(own, "theirs", host, "x-theirs")]).await;
    println!("the same rule in its own: {} of {SESSIONS} broken", until_some_break(&workload, &sessions).await);
}

/// Run one at a time: while a proxyless pod runs, another test's new gRPC Service would wait for Istio's label.
mod alone {
    use super::*;

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn another_namespaces_proxyless_pod_breaks_no_draining_session() {
        let workload = Spec::new("proxyless").replicas(2).deploy().await;
        let neighbour = Neighbour::of(&workload).await;
        let sessions = minted_sessions(&workload).await;
        let traffic = Traffic::start(&workload.client, &sessions);
        let draining = &sessions[0].pod;
        workload.delete(draining).await;
        until("the drain", 30, async || (workload.drain_of(draining).await["phase"] == "DRAINING").then_some(())).await;

        tokio::join!(
            start_proxyless_pod(&neighbour.0, "real", true),
            start_proxyless_pod(&neighbour.0, "annotated", false),
            start_proxyless_pod(&workload.namespace, "annotated", false),
        );
        let note = event(&workload.namespace, "chat", "ProxylessGrpcElsewhere").await;
        assert!(note.contains(&format!("namespaces: {}/real;", neighbour.0)), "{note}");
        pause(5.0).await;
        traffic.round().await;
        traffic.assert_unbroken();
        assert!(has_istios_label(&workload).await);
        println!("a proxyless pod in another namespace: 0 of {SESSIONS} broken, in {} requests", traffic.requests());
        drop(traffic);

        start_proxyless_pod(&workload.namespace, "real", true).await;
        let note = event(&workload.namespace, "chat", "ProxylessGrpc").await;
        assert!(note.contains(&format!("running: {}/real.", workload.namespace)), "{note}");
        println!("the same pod in its own: {} of {SESSIONS} broken", until_some_break(&workload, &sessions).await);
        assert!(!has_istios_label(&workload).await);

        workload.kubectl("delete pod real").await;
        kubectl(&format!("delete pod real -n {}", neighbour.0)).await;
        until("the label to come back", 30, async || has_istios_label(&workload).await.then_some(())).await;
    }
}
