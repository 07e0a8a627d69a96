//! Callers in ambient mode, and no waypoint: ztunnel picks a pod for each connection.

use std::time::Instant;

use serde_json::json;
use tokio::process::Command;

use super::connections;
use crate::kube::timeline::is_ready;
use crate::kube::workload::{Pod, Spec, Workload};
use crate::kube::{apply, drainkeeper, list};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{DRAINKEEPER, pause, until};

/// Deletes one of three pods. An open stream holds it until the third value is dropped.
pub(super) async fn with_a_draining_pod(spec: Spec) -> (Workload, Pod, impl Sized) {
    let workload = spec.replicas(3).deploy().await;
    let stream = workload.ambient_client().await.send("GET", "/sse", &[]).await.unwrap();
    let pod = workload.ready_pods(3).await.into_iter().find(|pod| stream.1.headers()["x-pod"] == pod.name).unwrap();
    workload.delete(&pod.name).await;
    workload.serving_pods(3).await;
    (workload, pod, stream)
}

/// The entry that the first release made for a draining pod.
pub(super) async fn add_old_entry(workload: &Workload, pod: &Pod) {
    let mut labels = json!({ "istio.io/draining": "drainkeeper", "security.istio.io/tlsMode": "disabled" });
    json_patch::merge(&mut labels, &pod.json["metadata"]["labels"]);
    let spec = json!({ "address": pod.ip, "serviceAccount": "default", "labels": labels, "ports": { "web": 8080 } });
    let mut entry = workload.object("networking.istio.io/v1", "WorkloadEntry", &pod.name, spec);
    entry["metadata"]["labels"] = json!({ "drainkeeper.io/made-by": "drainkeeper" });
    entry["metadata"]["ownerReferences"] =
        json!([{ "apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.json["metadata"]["uid"] }]);
    apply(&[entry]).await;
    pause(2.0).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_drain_fails_no_connection_and_draws_none() {
    for (kind, spec) in [("ambient", Spec::new("harm").ambient()), ("sidecar", Spec::new("harm"))] {
        let (workload, pod, _stream) = with_a_draining_pod(spec).await;
        let client = workload.ambient_client().await;
        let astray = async |mode: &str| {
            let policy = json!({ "mtls": { "mode": mode } });
            apply(&[workload.object("security.istio.io/v1", "PeerAuthentication", "mode", policy)]).await;
            pause(2.0).await;
            let by_pod = connections(&client, 120).await;
            ["", &pod.name].map(|name| by_pod.get(name).copied().unwrap_or_default())
        };
        let ours = [astray("STRICT").await, astray("PERMISSIVE").await];
        add_old_entry(&workload, &pod).await;
        let control = [astray("STRICT").await, astray("PERMISSIVE").await];
        println!(
            "{kind} pods, [failed, drawn] of 120 under STRICT and PERMISSIVE: {ours:?}; with an entry, {control:?}"
        );
        assert!(workload.noted(&pod.name, "sigterm").is_none());
        assert_eq!(ours, [[0, 0]; 2]);
        assert!(control.iter().all(|[failed, drawn]| failed + drawn > 0));
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn an_open_stream_holds_its_pod_and_an_idle_connection_does_not() {
    let spec = Spec::new("streams").ambient();
    let run = async |spec: Spec| {
        let workload = spec.deploy().await;
        let (client, pod) = (workload.ambient_client().await, workload.only_pod().await);
        assert_eq!(client.get("/").await.status, 200, "this connection stays in the client's pool");
        let stream = Stream::open(&client, StreamKind::WebSocket).await;
        workload.delete(&pod.name).await;
        pause(15.0).await;
        let has_survived = stream.works().await;
        drop(stream);
        let closed = Instant::now();
        workload.wait_for(&pod.name, "sigterm").await;
        (has_survived, closed.elapsed())
    };
    let (control, ours) = tokio::join!(run(spec.control()), run(spec));
    println!("SIGTERM came {:?} after the stream's end", ours.1);
    assert_eq!((control.0, ours.0), (false, true));
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_slow_first_request_on_a_connection_holds_its_pod() {
    let spec = Spec::new("slow").ambient();
    let status = async |spec: Spec| {
        let workload = spec.deploy().await;
        let (client, pod) = (workload.ambient_client().await, workload.only_pod().await);
        let deletion = async {
            pause(1.0).await;
            workload.delete(&pod.name).await;
            workload.wait_for(&pod.name, "sigterm").await;
        };
        tokio::select! { reply = client.get("/slow?ms=14000") => Some(reply.status), () = deletion => None }
    };
    let (control, ours) = tokio::join!(status(spec.control()), status(spec));
    assert!(control != Some(200) && ours == Some(200), "{control:?}, {ours:?}");
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn the_only_pod_stays_in_reach_until_its_replacement_is_ready() {
    let spec = Spec::new("only").ambient();
    let run = async |spec: Spec| {
        let workload = spec.deploy().await;
        let (client, pod) = (workload.ambient_client().await, workload.only_pod().await);
        let stream = Stream::open(&client, StreamKind::Sse).await;
        let (_, failed) = tokio::join!(workload.kubectl("scale deployment chat --replicas 0"), async {
            let mut failed = 0;
            for _ in 0..100 {
                failed += usize::from(client.fresh().get("/").await.status != 200);
                pause(0.05).await;
            }
            failed
        });
        (workload, client, pod, stream, failed)
    };
    let ((.., control), (workload, client, old, stream, failed)) = tokio::join!(run(spec.control()), run(spec));
    println!("of 100 new connections, {failed} failed; without drainkeeper, {control}");
    assert!(failed == 0 && control > 0);

    workload.kubectl("scale deployment chat --replicas 1").await;
    let mut last_drawn = Instant::now();
    let watch = async {
        loop {
            let reply = client.fresh().get("/").await;
            assert_eq!(reply.status, 200, "{reply:?}");
            last_drawn = if reply.pod == old.name { Instant::now() } else { last_drawn };
            pause(0.01).await;
        }
    };
    let replaced = async {
        let path = format!("/api/v1/namespaces/{}/pods", workload.namespace);
        let is_new = |pod: &serde_json::Value| pod["metadata"]["name"] != old.name && is_ready(pod);
        until("the replacement", 60, async || list(&path).await.iter().any(is_new).then_some(())).await;
        let ready = Instant::now();
        pause(5.0).await;
        ready
    };
    let ready = tokio::select! { ready = replaced => ready, never = watch => never };
    println!(
        "it drew connections for {:?} after its replacement was ready",
        last_drawn.saturating_duration_since(ready)
    );
    assert!(!connections(&client, 60).await.contains_key(&old.name) && stream.works().await);
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn the_drain_command_says_what_ztunnel_cannot_honour() {
    let workload = Spec::new("command").ambient().replicas(2).deploy().await;
    let pod = workload.ready_pods(2).await.remove(0);
    let warning = async || {
        let line = ["drain", "-n", &workload.namespace, &pod.name];
        let output = Command::new(DRAINKEEPER).args(line).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let said = warning().await;
    assert!(said.contains("ztunnel") && said.contains("Service chat"), "{said}");
    pause(2.0).await;
    assert!(connections(&workload.ambient_client().await, 40).await.contains_key(&pod.name));

    let client = workload.add_waypoint().await;
    assert_eq!(warning().await, "");
    assert!(!connections(&client, 40).await.contains_key(&pod.name));
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn the_restart_command_says_so_too() {
    let workload = Spec::new("restart").ambient().set("idle-timeout", "5s").control().deploy().await;
    workload.kubectl("label service chat drainkeeper.io/long-drain=true").await;
    pause(2.0).await;
    let said = drainkeeper(&format!("restart deployment/chat -n {}", workload.namespace)).await;
    assert!(said.contains("ztunnel does not honour"), "{said}");
}
