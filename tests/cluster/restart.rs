//! The first rollout, of pods that are older than their Service's label.

use std::collections::BTreeSet;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::kube::workload::{Pod, Spec, Workload};
use crate::kube::{apply, client_of, drainkeeper, drainkeeper_json, list, try_run};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, Traffic, close_all, count_broken};
use crate::support::{DRAINKEEPER, until};

/// Two pods without the hook.
async fn deploy(name: &str) -> Workload {
    let workload = Spec::new(name).replicas(2).set("idle-timeout", "15s").control().create().await;
    workload.ready_pods(2).await;
    workload
}

/// Returns a client that calls through the lab's proxy, and the pods.
async fn label(workload: &Workload) -> (Client, Vec<Pod>) {
    workload.kubectl("label service chat drainkeeper.io/long-drain=true").await;
    let (client, pods) = (client_of(&workload.client.host, 80).await, workload.ready_pods(2).await);
    // Until the proxy has heard of the label it hashes, and a hash finds a minted id's pod every other time.
    let is_pinned = async || {
        let mut reached = BTreeSet::new();
        for _ in 0..20 {
            let session = Session::try_open(&client, Kind::MintedHeader).await.ok()?;
            (session.call(&client, "DELETE", "close").await.status == 200).then(|| reached.insert(session.pod))?;
        }
        (reached.len() == pods.len()).then_some(())
    };
    until("sessions to be pinned to each pod", 60, is_pinned).await;
    (client, pods)
}

fn restart(workload: &Workload) -> Child {
    let mut command = Command::new(DRAINKEEPER);
    command.args(["restart", "deployment/chat", "-n", &workload.namespace]);
    command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

async fn detached(workload: &Workload) -> Vec<Value> {
    list(&format!("/api/v1/namespaces/{}/pods?labelSelector=drainkeeper.io/detached", workload.namespace)).await
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn restart_breaks_no_session_and_resumes_where_kubectls_breaks_all() {
    let (control, workload) = tokio::join!(deploy("kubectl-restart"), deploy("restart"));
    tokio::join!(kubectl_breaks_all(&control), none_breaks(&workload));
}

async fn kubectl_breaks_all(control: &Workload) {
    let (client, old) = label(control).await;
    let sessions = Session::open_many(&client, Kind::MintedHeader, 40).await;
    assert_eq!(count_broken(&client, &sessions).await, 0);
    let _traffic = Traffic::start(&client, &sessions);
    control.kubectl("rollout restart deployment chat").await;
    for pod in &old {
        control.gone(&pod.name, 120).await;
    }
    assert_eq!(count_broken(&client, &sessions).await, 40);
}

async fn none_breaks(workload: &Workload) {
    let namespace: &str = &workload.namespace;
    let (client, old) = label(workload).await;
    let mut sessions = Session::open_many(&client, Kind::MintedHeader, 38).await;
    for pod in &old {
        sessions.push(Session::open_on(&client, Kind::MintedHeader, &pod.name).await);
    }
    let traffic = Traffic::start(&client, &sessions);

    let mut first_run = restart(workload);
    let left: Value = until("a detached pod", 90, async || detached(workload).await.pop()).await;
    first_run.kill().await.unwrap();
    let status: Value = drainkeeper_json(&format!("status -n {namespace}")).await;
    let named = json!({ "namespace": namespace, "pod": left["metadata"]["name"], "deployment": "chat" });
    assert!(status["detachedPods"].as_array().unwrap().contains(&named), "{status}");
    let status: String = drainkeeper("status").await;
    assert!(status.contains(&format!("drainkeeper restart -n {namespace} deployment/chat")), "{status}");

    let second_run = restart(workload);
    for pod in &old {
        until("its drain", 120, async || (workload.drain_of(&pod.name).await["phase"] == "DRAINING").then_some(()))
            .await;
    }
    traffic.round().await;
    traffic.assert_unbroken();
    println!("with drainkeeper restart: 0 of {} broken, in {} requests", sessions.len(), traffic.requests());
    drop(traffic);
    assert!(old.iter().all(|pod| workload.noted(&pod.name, "sigterm").is_none()));
    close_all(&client, &sessions).await;

    let finished = tokio::time::timeout(std::time::Duration::from_secs(120), second_run.wait_with_output());
    let output = finished.await.unwrap().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    println!("{printed}");
    assert!(output.status.success() && printed.contains("2 pods replaced, 0 sessions lost"));
    assert!(old.iter().all(|pod| printed.contains(&format!("{} RELEASED", pod.name))));
    let pods: Vec<Value> = list(&format!("/api/v1/namespaces/{namespace}/pods")).await;
    let hooks = pods.iter().map(|pod| pod["metadata"]["annotations"]["drainkeeper.io/hook"].is_string());
    assert_eq!(hooks.collect::<Vec<_>>(), [true, true]);
    assert!(drainkeeper(&format!("restart chat -n {namespace}")).await.contains("0 pods replaced"));
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn restart_refuses_an_unlabelled_service_and_a_full_quota_and_changes_nothing() {
    let workload = Spec::new("refuse").set("session", "header:x-session-id").control().create().await;
    workload.only_pod().await;
    let line: String = format!("restart deployment/chat --now -n {}", workload.namespace);
    let error: String = try_run(DRAINKEEPER, &line).await.unwrap_err();
    assert!(error.contains("no labelled Service selects pod"), "{error}");

    workload.kubectl("label service chat drainkeeper.io/long-drain=true").await;
    apply(&[workload.object("v1", "ResourceQuota", "tight", json!({ "hard": { "pods": "1" } }))]).await;
    let is_counted =
        async || (workload.get("resourcequotas/tight").await["status"]["used"]["pods"] == "1").then_some(());
    until("the quota to be counted", 60, is_counted).await;
    let error: String = try_run(DRAINKEEPER, &line).await.unwrap_err();
    assert!(error.contains("would exceed the ResourceQuota tight"), "{error}");
    assert!(detached(&workload).await.is_empty());
}
