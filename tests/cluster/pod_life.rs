//! What holds a pod, and what happens inside it when the hold ends.

use futures::future::join_all;
use serde_json::json;

use crate::kube::firewall::Firewall;
use crate::kube::workload::{Spec, Workload};
use crate::kube::{event, feed, meshed, millis, minicluster, own_node, text};
use crate::support::sessions::{Kind, Session, Traffic};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{pause, until};

async fn open(workload: &Workload, kind: StreamKind) -> Stream {
    let client = match kind {
        StreamKind::Grpc => &workload.grpc,
        StreamKind::Tcp => &workload.tcp,
        _ => &workload.client,
    };
    Stream::open(client, kind).await
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn each_kind_of_stream_holds_the_pod_and_keeps_working() {
    let kinds = [StreamKind::WebSocket, StreamKind::Sse, StreamKind::Grpc, StreamKind::Tcp];
    let spec = Spec::new("stream");
    let control = async {
        let control = spec.control().deploy().await;
        pause(1.0).await;
        let streams = join_all(kinds.map(|kind| open(&control, kind))).await;
        control.delete(&control.only_pod().await.name).await;
        until("the control's streams to be cut", 20, async || streams.iter().all(Stream::is_cut).then_some(())).await;
    };
    let held = async |kind: StreamKind| {
        let workload = spec.named(&format!("{kind:?}").to_lowercase()).deploy().await;
        pause(1.0).await;
        let (pod, stream) = (workload.only_pod().await, open(&workload, kind).await);
        workload.delete(&pod.name).await;
        pause(12.0).await;
        // A hook that counts sockets also counts a readiness probe that happens to be open.
        let without_a_probe = async || Some(workload.drain_of(&pod.name).await).filter(|drain| drain["inFlight"] == 1);
        let drain = until(&format!("the {kind:?} stream alone to be in flight"), 20, without_a_probe).await;
        assert!(drain["phase"] == "DRAINING" && drain["sessions"] == 0, "{kind:?}: {drain}");
        assert!(stream.works().await, "{kind:?}");
        drop(stream);
        workload.gone(&pod.name, 30).await;
    };
    tokio::join!(control, join_all(kinds.map(held)));
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn at_a_deadline_the_application_still_gets_its_own_time() {
    let spec = Spec::new("deadline")
        .pod(json!({ "spec": { "terminationGracePeriodSeconds": 15 } }))
        .app(json!({ "env": [{ "name": "SHUTDOWN_SECONDS", "value": "5" }] }));
    let evict = async |workload: &Workload, grace: Option<u64>| {
        let pod = workload.only_pod().await.name;
        Session::open_many(&workload.client, Kind::Header, 3).await;
        let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod }, "deleteOptions": { "gracePeriodSeconds": grace } });
        let start = millis();
        feed(&format!("create --raw /api/v1/namespaces/{}/pods/{pod}/eviction -f -", workload.namespace), &eviction)
            .await
            .unwrap();
        workload.gone(&pod, 50).await;
        (pod, start)
    };
    let control = async {
        // The usual workaround: a preStop that waits for the sessions. It uses up the whole grace period.
        let waiting = json!({ "lifecycle": { "preStop": { "sleep": { "seconds": 30 } } } });
        let control =
            spec.control().app(waiting).pod(json!({ "spec": { "terminationGracePeriodSeconds": 38 } })).deploy().await;
        let (pod, _) = evict(&control, Some(21)).await;
        assert_eq!(control.noted(&pod, "exit"), None, "the control finished its shutdown");
    };
    let kept = async |spec: Spec, grace: Option<u64>| {
        let workload = spec.deploy().await;
        let (pod, start) = evict(&workload, grace).await;
        assert!(workload.noted(&pod, "sigterm").unwrap() - start >= 5000, "it was not held until the deadline");
        assert!(workload.noted(&pod, "exit").is_some(), "it was killed in its shutdown");
        assert_eq!(
            event(&workload.namespace, &pod, "SessionsLost").await,
            "Released because the deadline passed; 3 sessions lost"
        );
        let drain = workload.drain_of(&pod).await;
        assert!(
            drain["phase"] == "EXITED" && drain["releaseReason"] == "DEADLINE" && drain["sessionsLost"] == 3,
            "{drain}"
        );
    };
    tokio::join!(control, kept(spec.named("max").set("max-drain", "6"), None), kept(spec.named("short"), Some(21)));
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn an_application_that_ignores_sigterm_gets_only_its_own_grace() {
    let spec = Spec::new("stubborn")
        .pod(json!({ "spec": { "terminationGracePeriodSeconds": 3 } }))
        .app(json!({ "env": [{ "name": "SHUTDOWN_SECONDS", "value": "9999" }] }));
    let ended = async {
        let shared = spec.named("shared").pod(json!({ "spec": { "shareProcessNamespace": true } })).deploy().await;
        let pod = shared.only_pod().await.name;
        shared.delete(&pod).await;
        shared.gone(&pod, 40).await;
    };
    // As PID 1 it cannot be killed from inside.
    let reported = async {
        let workload = spec.named("init").set("max-drain", "30s").deploy().await;
        let pod = workload.only_pod().await.name;
        workload.delete(&pod).await;
        assert!(event(&workload.namespace, &pod, "ShutdownOverdue").await.contains("the kubelet kills it at"));
        assert_eq!(workload.drain_of(&pod).await["holds"][0]["kind"], "OVERDUE");
    };
    tokio::join!(ended, reported);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn every_kind_of_own_pre_stop_runs_after_the_hold() {
    let mut spec = Spec::new("hooks")
        .classic_sidecar()
        .app(json!({ "lifecycle": { "preStop": { "httpGet": { "path": "/note?event=own", "port": 8080 } } } }));
    let mut helper = |name: &str, hook| {
        let mounts = spec.template["spec"]["containers"][0]["volumeMounts"].clone();
        let env = json!([{ "name": "HOSTNAME", "value": name }]);
        let container = json!({ "name": name, "image": "test-app:1", "args": ["idle"], "env": env, "volumeMounts": mounts, "lifecycle": { "preStop": hook }, "securityContext": { "runAsUser": 2000 + name.len() } });
        spec.template["spec"]["containers"].as_array_mut().unwrap().push(container);
    };
    helper("exec", json!({ "exec": { "command": ["/test-app", "note", "it's \"$(own)\""] } }));
    helper("sleep", json!({ "sleep": { "seconds": 3 } }));
    let workload = spec.deploy().await;
    let (pod, session) = (workload.only_pod().await.name, Session::open(&workload.client, Kind::Header).await);
    workload.delete(&pod).await;
    pause(5.0).await;
    let released = millis();
    session.close(&workload.client).await;
    workload.gone(&pod, 30).await;
    for (name, own) in [(pod.as_str(), "own"), ("exec", "it's \"$(own)\"")] {
        assert!(
            (released..=workload.noted(name, "sigterm").unwrap()).contains(&workload.noted(name, own).unwrap()),
            "{name}"
        );
    }
    assert!(workload.noted("sleep", "sigterm").unwrap() >= released + 3000);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_kubelet_restart_in_mid_drain_does_no_harm() {
    own_node("restless").await;
    let spec = Spec::new("kubelet").on_node("restless");
    let (control, workload) = tokio::join!(spec.control().deploy(), spec.deploy());
    let (pod, lost) = (workload.only_pod().await, Session::open(&control.client, Kind::Header).await);
    assert_eq!(pod.json["spec"]["nodeName"], "restless");
    let sessions = Session::open_many(&workload.client, Kind::Header, 1).await;
    let traffic = Traffic::start(&workload.client, &sessions);
    tokio::join!(workload.delete(&pod.name), control.delete(&lost.pod));
    pause(4.0).await;
    minicluster("restart-kubelet restless").await;
    pause(15.0).await;
    traffic.assert_unbroken();
    drop(traffic);
    assert!(!lost.works(&control.client).await);
    assert_eq!(workload.noted(&pod.name, "sigterm"), None);
    sessions[0].close(&workload.client).await;
    workload.gone(&pod.name, 40).await;
    assert!(workload.noted(&pod.name, "exit").is_some());
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_crash_looping_pod_deletes_promptly() {
    let spec = Spec::new("crash").app(json!({ "args": ["crash"] }));
    let time = async |spec: Spec| {
        let workload = spec.create().await;
        let looping = async || {
            let pod = workload.get("pods").await["items"][0].clone();
            (pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"] == "CrashLoopBackOff").then_some(pod)
        };
        let pod = crate::kube::text(&until("a crash loop", 120, looping).await["metadata"]["name"]);
        let start = millis();
        workload.delete(&pod).await;
        workload.gone(&pod, 25).await;
        millis() - start
    };
    let (control, kept) = tokio::join!(time(spec.control()), time(spec.clone()));
    println!("gone in {kept} ms, and in {control} ms without drainkeeper; meshed: {}", meshed().await);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_hook_that_reaches_no_coordinator_lets_go_and_an_event_says_why() {
    let workload = Spec::new("gave-up").set("idle-timeout", "3s").deploy().await;
    let pod = workload.only_pod().await;
    let _wall = Firewall::refuse(&text(&pod.json["spec"]["nodeName"]), &pod.ip, 8443).await;
    workload.delete(&pod.name).await;
    let note = event(&workload.namespace, &pod.name, "HookGaveUp").await;
    println!("{note}");
    assert!(note.contains("no request for 3s, and no coordinator answers") && note.contains("refused"), "{note}");
}
