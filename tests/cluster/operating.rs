//! Labels, annotations and commands, as an operator uses them.

use serde_json::{Value, json};

use crate::kube::workload::{Spec, Workload};
use crate::kube::{apply, drainkeeper, drainkeeper_json, event, feed, get, kubectl, list, text, try_run};
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::{DRAINKEEPER, pause, until};

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_bad_annotation_is_an_event_and_the_last_good_settings_stay() {
    let workload = Spec::new("typo").replicas(2).deploy().await;
    let sessions = Session::open_many(&workload.client, Kind::MintedHeader, 20).await;
    workload
        .kubectl("annotate service chat drainkeeper.io/session=cookie:other drainkeeper.io/idle-timeout=soon")
        .await;
    let expected = format!(
        "Service {}/chat: annotation drainkeeper.io/idle-timeout: \"soon\" is not a duration; write seconds or a number with a unit, \
         such as 90, 90s or 1h30m. The last good settings stay in force",
        workload.namespace
    );
    assert_eq!(event(&workload.namespace, "chat", "BadSetting").await, expected);
    pause(2.0).await;
    assert_eq!(count_broken(&workload.client, &sessions).await, 0);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn drain_undrain_and_release_work_through_a_kubeconfig() {
    let workload = Spec::new("manual").replicas(2).deploy().await;
    let session = Session::open(&workload.client, Kind::Header).await;
    let pod = &session.pod;
    assert!(drainkeeper(&format!("drain {pod}")).await.contains("DRAINING 1/1"));
    let mut others = workload.ready_pods(2).await;
    others.retain(|other| other.name != *pod);
    workload.balanced_over(&others).await;
    assert!(Session::open_many(&workload.client, Kind::Header, 30).await.iter().all(|new| new.pod != *pod));
    assert!(session.works(&workload.client).await);
    assert_eq!(drainkeeper_json(&format!("sessions {}/{pod}", workload.namespace)).await["total"], 1);

    drainkeeper(&format!("undrain {pod}")).await;
    workload.serving_pods(2).await;
    workload.delete(pod).await;
    assert!(event(&workload.namespace, pod, "DrainStarted").await.starts_with("Draining 1 session, until "));
    until("the new drain", 10, async || (workload.drain_of(pod).await["cause"] == "DELETED").then_some(())).await;
    drainkeeper(&format!("release {pod}")).await;
    workload.gone(pod, 30).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_drained_pod_is_the_first_to_go_with_or_without_the_hook() {
    let cost = async |workload: &Workload, pod: &str| {
        let pod = workload.get(&format!("pods/{pod}")).await;
        pod["metadata"]["annotations"]["controller.kubernetes.io/pod-deletion-cost"].as_str().map(String::from)
    };
    let spec = Spec::new("first").replicas(2).pod(json!({ "spec": { "nodeName": "node1" } }));
    let (hooked, bare) = tokio::join!(spec.clone().deploy(), spec.control().deploy());

    // By its sessions, this pod would be the last to go.
    let session = Session::open(&hooked.client, Kind::Header).await;
    until("its cost", 30, async || (cost(&hooked, &session.pod).await? == "1").then_some(())).await;
    drainkeeper(&format!("drain {}/{}", hooked.namespace, session.pod)).await;
    until("a negative cost", 30, async || (cost(&hooked, &session.pod).await? == "-1").then_some(())).await;
    hooked.kubectl("scale deployment chat --replicas 1").await;
    assert_ne!(hooked.only_pod().await.name, session.pod);
    session.close(&hooked.client).await;

    let pod = bare.ready_pods(2).await.remove(0).name;
    bare.kubectl("label service chat drainkeeper.io/long-drain=true").await;
    until("the drain", 30, async || try_run(DRAINKEEPER, &format!("drain {}/{pod}", bare.namespace)).await.ok()).await;
    until("a negative cost", 30, async || (cost(&bare, &pod).await? == "-1").then_some(())).await;
    drainkeeper(&format!("undrain {}/{pod}", bare.namespace)).await;
    until("no cost", 30, async || cost(&bare, &pod).await.is_none().then_some(())).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn release_with_a_selector_ends_only_the_drains_that_match() {
    let workload = Spec::new("select").replicas(3).deploy().await;
    let (namespace, client) = (&workload.namespace, &workload.client);
    let mut sessions: Vec<Session> = Vec::new();
    for pod in workload.ready_pods(3).await {
        sessions.push(Session::open_on(client, Kind::Header, &pod.name).await);
    }
    let [bad, serving, other] = [0, 1, 2].map(|index| sessions[index].pod.as_str());
    workload.kubectl(&format!("label pod {bad} {serving} build={namespace}")).await;
    workload.delete(&format!("{bad} {other}")).await;
    for pod in [bad, other] {
        until("its drain", 30, async || (workload.drain_of(pod).await["phase"] == "DRAINING").then_some(())).await;
    }

    let error = try_run(DRAINKEEPER, &format!("release -n {namespace} -l a=(")).await.unwrap_err();
    assert!(error.contains("--selector"), "{error}");
    let printed = drainkeeper(&format!("release -l app=chat,build={namespace}")).await;
    assert!(printed.lines().count() == 1 && printed.contains(bad) && printed.contains("1 session lost"), "{printed}");
    workload.gone(bad, 60).await;
    assert_eq!(workload.drain_of(other).await["phase"], "DRAINING");
    assert_eq!(count_broken(client, &sessions[1..]).await, 0);
    assert_eq!(drainkeeper(&format!("release -l build={namespace}")).await, "No draining pod matches.\n");
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_pod_that_missed_the_webhook_is_shown_as_unprotected() {
    let workload = Spec::new("late").control().deploy().await;
    let pod = workload.only_pod().await.name;
    workload.kubectl("label service chat drainkeeper.io/long-drain=true").await;
    event(&workload.namespace, &pod, "Unprotected").await;
    assert_eq!(drainkeeper_json(&format!("status -n {}", workload.namespace)).await["unprotected"][0]["pod"], pod);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn removing_the_label_lets_a_drain_finish_and_then_takes_everything_back() {
    let workload = Spec::new("unlabel").set("mirror", "true").deploy().await;
    let session = Session::open(&workload.client, Kind::Header).await;
    workload.delete(&session.pod).await;
    let replacement = workload.only_pod().await.name;

    let slices = format!(
        "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices?labelSelector=kubernetes.io/service-name=chat-drain",
        workload.namespace
    );
    let mirrored = async || {
        let endpoints = list(&slices).await.first()?["endpoints"].as_array()?.clone();
        let mut ready: Vec<String> = endpoints
            .iter()
            .filter(|end| end["conditions"]["ready"] == true)
            .map(|end| text(&end["targetRef"]["name"]))
            .collect();
        ready.retain(|name| [&session.pod, &replacement].contains(&name));
        (ready.len() == 2).then_some(())
    };
    until("both pods in the mirror", 20, mirrored).await;
    assert_eq!(workload.get("services/chat-drain").await["spec"]["selector"], Value::Null);

    workload.kubectl("label service chat drainkeeper.io/long-drain-").await;
    pause(4.0).await;
    session.close(&workload.client).await;
    workload.gone(&session.pod, 30).await;
    let clean = async || {
        let labels = workload.get("services/chat").await["metadata"]["labels"].clone();
        (labels.is_null() && workload.get("services/chat-drain").await.is_null() && list(&slices).await.is_empty())
            .then_some(())
    };
    until("the label and the mirror to go", 20, clean).await;
    workload.delete(&replacement).await;
    workload.gone(&replacement, 30).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_pod_labelled_itself_gets_the_hook_under_the_restricted_standard() {
    let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted" });
    apply(&[
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "restricted", "labels": labels } }),
    ])
    .await;
    until("its service account", 20, async || {
        get("/api/v1/namespaces/restricted/serviceaccounts/default").await.as_object().map(drop)
    })
    .await;
    let security = json!({ "runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" } });
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": "app", "labels": { "drainkeeper.io/long-drain": "true" }, "annotations": { "drainkeeper.io/max-drain": "99h" } },
        "spec": { "containers": [{ "name": "app", "image": "test-app:1", "securityContext": security }] },
    });
    let admitted: Value =
        serde_json::from_str(&feed("create -n restricted --dry-run=server -o json -f -", &pod).await.unwrap()).unwrap();
    assert_eq!(admitted["spec"]["terminationGracePeriodSeconds"], 24 * 3600 + 30, "the chart's ceiling, and its own");
    assert_eq!(admitted["status"]["qosClass"], "BestEffort");
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_coordinator_has_no_more_rights_than_it_needs() {
    for denied in [
        "get secrets -A",
        "list secrets -n drainkeeper",
        "delete pods -A",
        "create pods -A",
        "list configmaps -A",
        "patch envoyfilters.networking.istio.io/other -A",
        // The lifecycle modules have these.
        "patch nodes",
        "patch replicasets -A",
        "create pods --subresource portforward -A",
        "get secrets/drainkeeper-lifecycle-authority -n drainkeeper",
    ] {
        let asked =
            try_run("kubectl", &format!("auth can-i {denied} --as system:serviceaccount:drainkeeper:drainkeeper"))
                .await;
        assert!(asked.is_err(), "it may {denied}");
    }
    assert_eq!(kubectl("auth can-i watch pods -A --as system:serviceaccount:drainkeeper:drainkeeper").await, "yes\n");

    let as_modules = "--as system:serviceaccount:drainkeeper:drainkeeper-lifecycle";
    assert_eq!(kubectl(&format!("auth can-i patch replicasets -A {as_modules}")).await, "yes\n");
    for denied in ["get secrets/drainkeeper-authority -n drainkeeper", "patch services -A"] {
        assert!(try_run("kubectl", &format!("auth can-i {denied} {as_modules}")).await.is_err(), "they may {denied}");
    }
}
