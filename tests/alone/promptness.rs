//! Nothing waits longer than it must. Every wait that would be wrong is made far longer than the test's patience.

use serde_json::json;

use crate::kube::millis;
use crate::kube::workload::Spec;
use crate::support::sessions::{Kind, Session};
use crate::support::{pause, until};

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_pre_stop_returns_because_the_last_session_ended() {
    let spec = Spec::new("prompt").set("max-drain", "20h").set("idle-timeout", "10h");
    let (control, workload) = tokio::join!(spec.control().deploy(), spec.deploy());
    let (lost, kept) =
        (Session::open(&control.client, Kind::Header).await, Session::open(&workload.client, Kind::Header).await);
    tokio::join!(control.delete(&lost.pod), workload.delete(&kept.pod));
    // Without drainkeeper, SIGTERM does not wait for the session.
    control.wait_for(&lost.pod, "sigterm").await;
    let (empty, _) = tokio::join!(workload.only_pod(), control.only_pod());
    pause(3.0).await;
    assert_eq!(workload.noted(&kept.pod, "sigterm"), None);
    let closing = millis();
    kept.close(&workload.client).await;
    let ended = millis();
    let sigterm = workload.wait_for(&kept.pod, "sigterm").await;
    println!("SIGTERM came {} ms after the last session's end", sigterm - ended);
    let drain = workload.drain_of(&kept.pod).await;
    assert!(closing < sigterm && drain["releaseReason"] == "SESSIONS_ENDED" && drain["sessionsLost"] == 0, "{drain}");

    // The proxy keeps the connection that these use, and an idle one holds nothing.
    workload.serving_pods(1).await;
    assert_eq!(workload.client.get("/").await.pod, empty.name);
    let start = millis();
    workload.delete(&empty.name).await;
    workload.gone(&empty.name, 60).await;
    println!("a pod with no session was gone in {} ms", millis() - start);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_failed_liveness_probe_restarts_the_container_without_a_drain() {
    let probe = json!({ "httpGet": { "path": "/live", "port": 8080 }, "periodSeconds": 1, "failureThreshold": 1, "initialDelaySeconds": 3, "timeoutSeconds": 5 });
    let spec = Spec::new("live").app(json!({ "livenessProbe": probe, "lifecycle": { "preStop": { "exec": { "command": ["/test-app", "note", "own"] } } } }));
    // The kubelet would let a hook that took this for a deletion hold the restart for this long.
    let spec = spec.pod(json!({ "spec": { "terminationGracePeriodSeconds": 3600 } }));
    let (control, workload) = tokio::join!(spec.control().deploy(), spec.deploy());
    pause(3.0).await;
    let mut delays = Vec::new();
    for workload in [&control, &workload] {
        let (session, start) = (Session::open(&workload.client, Kind::Header).await, millis());
        session.call(&workload.client, "POST", "fail-liveness").await;
        let restarted =
            until("the restart", 30, async || workload.noted(&session.pod, "started").filter(|at| *at > start)).await;
        let [own, sigterm] = ["own", "sigterm"].map(|event| workload.noted(&session.pod, event).unwrap());
        assert!([start, own, sigterm, restarted].is_sorted());
        assert!(workload.drain_of(&session.pod).await.is_null());
        // A hook that gives up on the coordinator, which takes seconds, fails with this Event.
        assert_eq!(workload.get("events?fieldSelector=reason=FailedPreStopHook").await["items"], json!([]));
        delays.push(sigterm - start);
    }
    println!("SIGTERM came after {} ms, and after {} ms without drainkeeper", delays[1], delays[0]);

    // Until the kubelet reports the restart, the pod shows the readiness that it had before.
    let is_reported = async || {
        let pod = workload.only_pod().await.json;
        pod["status"]["containerStatuses"].as_array()?.iter().any(|it| it["restartCount"] == 1).then_some(())
    };
    until("the restart to be reported", 30, is_reported).await;
    // The restart has left nothing behind that would spoil a later drain.
    let pod = workload.serving_pods(1).await.remove(0);
    let session = Session::open(&workload.client, Kind::Header).await;
    workload.delete(&pod.name).await;
    pause(5.0).await;
    session.close(&workload.client).await;
}
