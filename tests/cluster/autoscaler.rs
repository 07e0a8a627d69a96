//! Evictions with a short grace period, sent as cluster-autoscaler sends them, and the mark that it heeds.

use serde_json::{Value, json};

use crate::kube::workload::{Spec, Workload};
use crate::kube::{event, feed};
use crate::support::sessions::{Kind, Session};
use crate::support::until;

const AUTOSCALER: &str = "system:serviceaccount:kube-system:cluster-autoscaler";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// The default `max-drain`, and the pod's own grace period.
const WHOLE_GRACE: u64 = 3630;

/// A session on each pod.
async fn deploy<const PODS: usize>(spec: Spec) -> (Workload, [Session; PODS]) {
    let workload = spec.replicas(PODS).deploy().await;
    let mut sessions: Vec<Session> = Vec::new();
    for pod in workload.ready_pods(PODS).await {
        sessions.push(Session::open_on(&workload.client, Kind::Header, &pod.name).await);
    }
    (workload, sessions.try_into().unwrap())
}

/// Returns the grace period that the pod then has, or `None` if it has gone.
async fn evict(workload: &Workload, pod: &str, user: &str, grace_seconds: Option<u64>) -> Option<u64> {
    let namespace: &str = &workload.namespace;
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "namespace": namespace, "name": pod },
        "deleteOptions": { "gracePeriodSeconds": grace_seconds },
    });
    let path: String = format!("/api/v1/namespaces/{namespace}/pods/{pod}/eviction");
    feed(&format!("create --as {user} --as-group system:masters --raw {path} -f -"), &eviction).await.unwrap();
    workload.get(&format!("pods/{pod}")).await["metadata"]["deletionGracePeriodSeconds"].as_u64()
}

async fn until_marked(workload: &Workload, pod: &str, value: Value) {
    let has_it = async || {
        let pod: Value = workload.get(&format!("pods/{pod}")).await;
        (!pod.is_null() && pod["metadata"]["annotations"][SAFE_TO_EVICT] == value).then_some(())
    };
    until(&format!("{SAFE_TO_EVICT} to be {value} on {pod}"), 30, has_it).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn outlast_evictions_keeps_the_sessions_that_a_short_eviction_ends() {
    let spec = Spec::new("outlast");
    let ((control, [cut]), (workload, [running, terminating, by_hand])) =
        tokio::join!(deploy(spec.named("control")), deploy(spec.set("outlast-evictions", "true")));

    assert_eq!(evict(&workload, &running.pod, AUTOSCALER, Some(31)).await, Some(WHOLE_GRACE));
    workload.delete(&terminating.pod).await;
    // The lab's chart lists this user.
    assert_eq!(evict(&workload, &terminating.pod, "upgrader", Some(31)).await, Some(WHOLE_GRACE));
    assert_eq!(evict(&workload, &by_hand.pod, "admin", Some(600)).await, Some(600));
    assert!(event(&workload.namespace, &running.pod, "EvictionLengthened").await.contains(AUTOSCALER));
    assert!(event(&workload.namespace, &by_hand.pod, "EvictionCutsDrain").await.contains("\"admin\" with 10m"));

    assert_ne!(evict(&control, &cut.pod, AUTOSCALER, Some(31)).await, Some(WHOLE_GRACE));
    control.gone(&cut.pod, 60).await;
    assert!(!cut.works(&control.client).await);
    for session in [running, terminating] {
        assert_eq!(workload.drain_of(&session.pod).await["phase"], "DRAINING");
        session.close(&workload.client).await;
        workload.gone(&session.pod, 60).await;
    }
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_held_pod_is_marked_and_max_eviction_drain_limits_only_an_evicted_one() {
    let (workload, [deleted, evicted]) = deploy(Spec::new("mark").set("max-eviction-drain", "3s")).await;
    let namespace: &str = &workload.namespace;
    workload.kubectl(&format!("annotate pod {} {SAFE_TO_EVICT}=true", evicted.pod)).await;
    until_marked(&workload, &deleted.pod, Value::Null).await;
    // The finalizer keeps the pod in sight after its release.
    let finalizers =
        |list: &str| format!(r#"patch pod {} --type merge -p {{"metadata":{{"finalizers":{list}}}}}"#, deleted.pod);
    workload.kubectl(&finalizers(r#"["example.com/test"]"#)).await;
    workload.delete(&format!("{} {}", evicted.pod, deleted.pod)).await;
    until_marked(&workload, &deleted.pod, "false".into()).await;
    until_marked(&workload, &evicted.pod, "true".into()).await;

    evict(&workload, &evicted.pod, "admin", None).await;
    assert!(event(namespace, &evicted.pod, "SessionsLost").await.contains("the deadline passed"));
    workload.gone(&evicted.pod, 60).await;

    assert_eq!(workload.drain_of(&deleted.pod).await["phase"], "DRAINING");
    deleted.close(&workload.client).await;
    until_marked(&workload, &deleted.pod, Value::Null).await;
    workload.kubectl(&finalizers("null")).await;
}
