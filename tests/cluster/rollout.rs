//! A thousand sessions under traffic, through a rollout, a scale-up and a scale-down.

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::kube::workload::{Pod, Spec, Workload};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, Traffic, close_all, count_broken};
use crate::support::{pause, until};

const SESSIONS: usize = 1000;

pub fn by_cookie() -> Value {
    json!({ "httpCookie": { "name": "lb", "ttl": "3600s" } })
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn sessions_hashed_by_a_header_survive() {
    let spec = Spec::new("header").replicas(3);
    control_breaks_all(&spec, Kind::Header).await;
    let workload = spec.deploy().await;
    none_breaks(&workload, std::slice::from_ref(&workload.client), Kind::Header).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn sessions_hashed_by_a_cookie_that_envoy_generates_survive() {
    let spec = Spec::new("cookie").replicas(3).hash(by_cookie());
    control_breaks_all(&spec, Kind::EnvoyCookie).await;
    let workload = spec.deploy().await;
    none_breaks(&workload, std::slice::from_ref(&workload.client), Kind::EnvoyCookie).await;
}

async fn control_breaks_all(spec: &Spec, kind: Kind) {
    let control = spec.control().deploy().await;
    control_breaks(&control, std::slice::from_ref(&control.client), kind).await;
}

pub async fn control_breaks(control: &Workload, clients: &[Client], kind: Kind) {
    let old = control.ready_pods(3).await;
    wait_until_sticky(clients, kind).await;
    let sessions = Session::open_many(&clients[0], kind, SESSIONS).await;
    assert_eq!(count_broken(&clients[0], &sessions[..100]).await, 0);
    roll(control, &old).await;
    for pod in &old {
        control.gone(&pod.name, 60).await;
    }
    for client in clients {
        let broken = count_broken(client, &sessions).await;
        println!("without drainkeeper: {broken} of {SESSIONS} broken by the rollout, through {}", client.host);
        assert_eq!(broken, SESSIONS);
    }
}

/// Sessions are opened through each of `clients` in turn, and every one is used through all of them.
pub async fn none_breaks(workload: &Workload, clients: &[Client], kind: Kind) {
    let open = async |count: usize| -> Vec<Session> {
        let each = clients.iter().map(|client| Session::open_many(client, kind, count.div_ceil(clients.len())));
        futures::future::join_all(each).await.concat()
    };
    let on = |pods: &[Pod], sessions: &[Session]| {
        sessions.iter().filter(|session| pods.iter().any(|pod| pod.name == session.pod)).count()
    };
    let old = workload.ready_pods(3).await;
    wait_until_sticky(clients, kind).await;
    let mut sessions = open(SESSIONS).await;
    let mut traffic: Vec<Traffic> = clients.iter().map(|client| Traffic::start(client, &sessions)).collect();

    let rolled = roll(workload, &old).await;
    let after_rollout = open(150).await;
    assert_eq!(on(&rolled, &after_rollout), after_rollout.len(), "a new session started on a draining pod");
    traffic.push(Traffic::start(&clients[0], &after_rollout));

    workload.kubectl("scale deployment chat --replicas 4").await;
    let grown = workload.serving_pods(4).await;
    let after_growth = open(150).await;
    assert!(grown.chunks(1).all(|pod| on(pod, &after_growth) > 0), "a pod got no session");
    traffic.push(Traffic::start(&clients[0], &after_growth));

    workload.kubectl("scale deployment chat --replicas 2").await;
    let kept = workload.serving_pods(2).await;
    let after_shrinking = open(150).await;
    assert_eq!(on(&kept, &after_shrinking), after_shrinking.len(), "a new session started on a draining pod");

    for each in &traffic {
        each.round().await;
        each.assert_unbroken();
    }
    sessions.extend([after_rollout, after_growth].concat());
    println!(
        "with drainkeeper: 0 of {} broken, in {} requests",
        sessions.len(),
        traffic.iter().map(Traffic::requests).sum::<usize>()
    );
    drop(traffic);
    let drain = workload.drain_of(&old[0].name).await;
    assert!(
        drain["phase"] == "DRAINING" && drain["service"] == "chat" && drain["sessions"] == on(&old[..1], &sessions),
        "{drain}"
    );

    close_all(&clients[0], &sessions).await;
    for pod in old.iter().chain(&grown).filter(|pod| kept.iter().all(|kept| kept.name != pod.name)) {
        workload.gone(&pod.name, 40).await;
    }
}

/// istiod may send a route's hash policy well after its endpoints.
async fn wait_until_sticky(clients: &[Client], kind: Kind) {
    for client in clients {
        let probes = Mutex::new(Vec::new());
        let all_stick = async || {
            for _ in 0..12 {
                let session = Session::try_open(client, kind).await.ok()?;
                probes.lock().push(session.clone());
                session.works(client).await.then_some(())?;
            }
            Some(())
        };
        until("the proxy to hash", 60, all_stick).await;
        // A logout that overtakes its session's first write, through the other replica, would end nothing.
        pause(1.0).await;
        for probe in probes.into_inner() {
            probe.call(client, "DELETE", "close").await;
        }
    }
}

async fn roll(workload: &Workload, old: &[Pod]) -> Vec<Pod> {
    workload.kubectl("rollout restart deployment chat").await;
    let replaced = async || {
        Some(workload.ready_pods(old.len()).await)
            .filter(|new| new.iter().all(|new| old.iter().all(|old| old.name != new.name)))
    };
    let new = until("the rollout", 180, replaced).await;
    workload.balanced_over(&new).await;
    new
}
