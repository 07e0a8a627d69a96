//! A session's owner turns unready, is dropped by its Service, goes down, or comes back as another pod.

use std::cell::Cell;

use serde_json::json;

use crate::kube::workload::{Spec, Workload};
use crate::kube::{drainkeeper_json, meshed};
use crate::support::sessions::{Kind, Session, Traffic, close_all, count_broken};
use crate::support::{pause, until};

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_pod_that_turns_unready_while_it_drains_keeps_its_sessions() {
    // The control is held by a preStop of its own, so that only its readiness can break the session.
    let spec = Spec::new("unready").app(json!({ "readinessProbe": { "failureThreshold": 1 } }));
    let held = spec.control().app(json!({ "lifecycle": { "preStop": { "sleep": { "seconds": 25 } } } }));
    let (control, workload) = tokio::join!(held.deploy(), spec.deploy());
    let (lost, kept) =
        (Session::open(&control.client, Kind::Header).await, Session::open(&workload.client, Kind::Header).await);
    lost.call(&control.client, "POST", "fail-readiness").await;
    let traffic = Traffic::start(&workload.client, std::slice::from_ref(&kept));
    tokio::join!(control.delete(&lost.pod), workload.delete(&kept.pod));
    pause(3.0).await;
    assert_eq!(kept.call(&workload.client, "POST", "fail-readiness").await.pod, kept.pod);
    let unready = async || {
        let pod = workload.get(&format!("pods/{}", kept.pod)).await;
        pod["status"]["conditions"]
            .as_array()?
            .iter()
            .find(|condition| condition["type"] == "Ready" && condition["status"] == "False")
            .map(drop)
    };
    until("the pod to turn unready", 30, unready).await;
    pause(5.0).await;
    assert!(!lost.works(&control.client).await);
    traffic.assert_unbroken();
    println!("0 of {} requests failed", traffic.requests());
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_pod_that_its_service_stops_selecting_keeps_its_sessions() {
    const REQUESTS_AFTER_THE_SWITCH: usize = 600;
    let spec = Spec::new("blue");
    let switch = async |workload: &Workload| {
        let select = |set: &str| format!(r#"patch service SERVICE -p {{"spec":{{"selector":{{"set":"{set}"}}}}}}"#);
        workload.patch_services(&select("chat")).await;
        workload.add_pods("green", json!({})).await;
        let mut pods = workload.ready_pods(2).await;
        let green = pods.iter().position(|pod| pod.name.starts_with("green")).map(|at| pods.remove(at)).unwrap();
        workload.balanced_over(&pods).await;
        let session = Session::open(&workload.client, Kind::Header).await;
        // Whether each request reached the owner, from before the switch until a while after the proxies have it.
        let (mut reached, switched) = (Vec::new(), Cell::new(false));
        let watch = async {
            let mut afterwards = 0;
            while afterwards < REQUESTS_AFTER_THE_SWITCH {
                reached.push(session.works(&workload.client).await);
                afterwards += usize::from(switched.get());
                pause(0.005).await;
            }
        };
        let switch = async {
            workload.patch_services(&select("green")).await;
            workload.balanced_over(&[green]).await;
            switched.set(true);
        };
        tokio::join!(watch, switch);
        (session, reached)
    };
    let (control, workload) = tokio::join!(spec.control().deploy(), spec.deploy());
    let ((lost, without), (kept, with)) = tokio::join!(switch(&control), switch(&workload));
    let missed = |reached: &[bool]| reached.iter().filter(|reached| !**reached).count();
    println!(
        "{} of {} requests missed the owner, and {} without drainkeeper",
        missed(&with),
        with.len(),
        missed(&without)
    );
    assert!(missed(&without) > REQUESTS_AFTER_THE_SWITCH / 3);
    // istiod drops the pod before it hears of the overlay that brings it back. A plain Envoy never loses it.
    assert!(missed(&with) <= if meshed().await { REQUESTS_AFTER_THE_SWITCH / 3 } else { 0 });
    assert!(!lost.works(&control.client).await);
    assert!(kept.works(&workload.client).await);
    assert!(
        Session::open_many(&workload.client, Kind::Header, 20).await.iter().all(|new| new.pod.starts_with("green"))
    );
    assert_eq!(workload.drain_of(&kept.pod).await["cause"], "REMOVED");
    kept.close(&workload.client).await;
    until("the drain to end", 20, async || (workload.drain_of(&kept.pod).await["phase"] == "EXITED").then_some(()))
        .await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_pod_that_its_service_selects_only_later_is_held() {
    const HASH: &str = "rollouts-pod-template-hash";
    let workload = Spec::new("later").pod(json!({ "metadata": { "labels": { HASH: "old" } } })).deploy().await;
    let select = |hash: &str| format!(r#"patch service chat -p {{"spec":{{"selector":{{"{HASH}":"{hash}"}}}}}}"#);
    workload.kubectl(&select("none")).await;
    // The coordinator has then seen a selector that the next version does not match.
    let old = workload.only_pod().await.name;
    until("the old pod's drain", 30, async || workload.drain_of(&old).await.is_object().then_some(())).await;
    workload.add_pods("next", json!({ HASH: "next" })).await;
    let mut pods = workload.ready_pods(2).await;
    pods.retain(|pod| pod.name != old);
    workload.kubectl(&select("next")).await;
    workload.balanced_over(&pods).await;

    let session = Session::open_on(&workload.client, Kind::Header, &pods[0].name).await;
    workload.delete(&session.pod).await;
    pause(3.0).await;
    assert_eq!(workload.noted(&session.pod, "sigterm"), None);
    assert!(session.works(&workload.client).await);
    session.close(&workload.client).await;
    workload.gone(&session.pod, 60).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn nobody_stays_pinned_to_an_owner_that_is_down() {
    let workload = Spec::new("down").replicas(2).deploy().await;
    let session = Session::open(&workload.client, Kind::Header).await;
    // An image that cannot start keeps the pod there and its application down.
    workload.kubectl(&format!("set image pod/{} app=missing:1", session.pod)).await;
    let moved = async || Some(session.call(&workload.client, "POST", "open").await).filter(|reply| reply.status == 200);
    assert_ne!(until("another pod to answer", 40, moved).await.pod, session.pod);
    assert!(session.works(&workload.client).await);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_statefulset_pod_that_comes_back_inherits_nothing() {
    let mut spec = Spec::new("stateful").set("max-drain", "6s");
    spec.kind = "StatefulSet";
    let workload = spec.deploy().await;
    let (old, sessions) = (workload.only_pod().await, Session::open_many(&workload.client, Kind::Header, 5).await);
    workload.delete("chat-0").await;
    pause(1.0).await;
    let refusal = Session::try_open(&workload.client, Kind::Header).await.unwrap_err();
    assert_eq!((refusal.status, refusal.header("retry-after")), (503, Some("5")));

    let new = workload.only_pod().await;
    assert!(new.name == old.name && new.json["metadata"]["uid"] != old.json["metadata"]["uid"]);
    workload.balanced_over(&[new]).await;
    assert_eq!(count_broken(&workload.client, &sessions).await, 5);
    assert_eq!(drainkeeper_json(&format!("sessions {}/chat-0", workload.namespace)).await["total"], 0);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_scale_down_removes_the_pod_with_the_fewest_sessions() {
    const COST: &str = "controller.kubernetes.io/pod-deletion-cost";
    let workload = Spec::new("cost").deploy().await;
    // Kubernetes by itself removes the newest pod, so the oldest is given the fewest sessions.
    let oldest = workload.only_pod().await;
    workload.kubectl("scale deployment chat --replicas 3").await;
    let mut pods = workload.serving_pods(3).await;
    pods.retain(|pod| pod.name != oldest.name);
    workload.kubectl(&format!("annotate pod {} {COST}=1000", pods[1].name)).await;
    let sessions = Session::open_many(&workload.client, Kind::Header, 90).await;
    let on_oldest: Vec<Session> = sessions.iter().filter(|session| session.pod == oldest.name).cloned().collect();
    close_all(&workload.client, &on_oldest[1..]).await;

    let cost = async |pod: &str| {
        workload.get(&format!("pods/{pod}")).await["metadata"]["annotations"][COST].as_str()?.parse::<u64>().ok()
    };
    until("the costs", 40, async || (cost(&oldest.name).await? == 1 && cost(&pods[0].name).await? > 5).then_some(()))
        .await;
    assert_eq!(cost(&pods[1].name).await, Some(1000));
    workload.kubectl("scale deployment chat --replicas 2").await;
    assert!(workload.ready_pods(2).await.iter().all(|pod| pod.name != oldest.name));
}
