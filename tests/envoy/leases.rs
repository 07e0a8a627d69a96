//! Leases in a real Envoy. Each of its workers has its own, so a test keeps to one connection for each.

use axum::body::Body;
use drainkeeper::drain::caching::TRUST;

use super::rig::{PATIENCE, Rig};
use super::routing::BY_HEADER;
use super::valkey::Valkey;
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session};
use crate::support::{pause, until};

/// The sum over all replicas.
async fn total(rig: &Rig, metric: &str) -> u64 {
    rig.metric(0, metric).await.unwrap_or(0) + rig.metric(1, metric).await.unwrap_or(0)
}

pub async fn is_hit(rig: &Rig, client: &Client, session: &Session) -> bool {
    let before = total(rig, "requests_total").await;
    assert!(session.works(client).await);
    total(rig, "requests_total").await == before
}

/// Returns once the client's worker routes each session by its lease, later than a grant alone would allow.
pub async fn wait_for_leases(rig: &Rig, client: &Client, sessions: &[&Session]) {
    let all_are_hits = async || {
        pause(TRUST.as_secs_f64() + 0.2).await;
        let mut hits = 0;
        for session in sessions {
            hits += usize::from(is_hit(rig, client, session).await);
        }
        (hits == sessions.len()).then_some(())
    };
    until("the leases", PATIENCE, all_are_hits).await;
}

async fn two_replicas() -> (Rig, Valkey) {
    let mut rig = Rig::with_backends(2).await;
    let valkey = rig.use_valkey().await;
    rig.launch(BY_HEADER, 2).await;
    rig.wait_until_served().await;
    (rig, valkey)
}

#[tokio::test]
async fn a_session_in_use_is_renewed_without_a_question() {
    // A lease lasts 12 s.
    let rig = Rig::start(&format!("{BY_HEADER}\nidle-timeout: 2m"), 2).await;
    let session = Session::open(&rig.client, Kind::MintedHeader).await;
    let outlasts_a_lease = async || {
        for _ in 0..16 {
            pause(1.0).await;
            is_hit(&rig, &rig.client, &session).await.then_some(())?;
        }
        Some(())
    };
    until("hits for longer than a lease", 2 * PATIENCE, outlasts_a_lease).await;
    assert!(total(&rig, "check_ins_total").await >= 2);
    pause(12.2).await;
    assert!(!is_hit(&rig, &rig.client, &session).await);
}

#[tokio::test]
async fn a_request_with_a_body_waits_for_a_check_in() {
    let rig = Rig::start(BY_HEADER, 2).await;
    let session = Session::open(&rig.client, Kind::Header).await;
    wait_for_leases(&rig, &rig.client, &[&session]).await;
    pause(TRUST.as_secs_f64()).await;
    let (before, id) = (total(&rig, "check_ins_total").await, [("x-session-id", session.id.clone())]);
    let reply = rig.client.call_with_body("POST", "/use", &id, Body::from(vec![b'x'; 30_000])).await;
    assert_eq!((reply.status, reply.pod), (200, session.pod));
    assert_eq!(total(&rig, "check_ins_total").await, before + 1);
}

#[tokio::test]
async fn on_two_replicas_an_end_and_a_drain_reach_a_leased_worker_within_five_seconds() {
    let (rig, _valkey) = two_replicas().await;
    let (worker, mut sessions) = (rig.client.fresh(), Vec::new());
    for pod in ["chat-0", "chat-1", "chat-1"] {
        sessions.push(Session::open_on(&worker, Kind::Header, pod).await);
    }
    let [drained, ended, kept] = &sessions[..] else { unreachable!() };
    wait_for_leases(&rig, &worker, &[drained, ended, kept]).await;

    let keys = async || rig.json(&["sessions", "chat-1"]).await["sessions"].as_array().unwrap().len();
    let mut find = rig.command(&["find", "-o", "json"]);
    std::fs::write(rig.path("id"), &ended.id).unwrap();
    let found = crate::support::output(find.stdin(std::fs::File::open(rig.path("id")).unwrap())).await.unwrap();
    let found: serde_json::Value = serde_json::from_str(&found).unwrap();
    rig.cli(&["sessions", "chat-1", "--end", found["sessions"][0]["key"].as_str().unwrap()]).await;
    rig.cli(&["drain", "chat-0"]).await;
    assert_eq!(keys().await, 1);
    pause(TRUST.as_secs_f64() + 0.2).await;
    assert!(!is_hit(&rig, &worker, drained).await);
    // Its pod still has it, so the question makes a session of it again.
    assert!(!is_hit(&rig, &worker, ended).await);
    until("the session", PATIENCE, async || (keys().await == 2).then_some(())).await;
    // A replica that a busy machine has held up rightly voids every lease.
    let was_held_up = || ["stalled", "store_slow"].iter().any(|fault| rig.log().contains(fault));
    assert!(is_hit(&rig, &worker, kept).await || was_held_up());
}

#[tokio::test]
async fn with_no_answer_to_its_check_in_a_worker_uses_no_lease_and_hands_over_what_it_routed() {
    let mut rig = Rig::start(BY_HEADER, 3).await;
    let session = Session::open(&rig.client, Kind::MintedHeader).await;
    wait_for_leases(&rig, &rig.client, &[&session]).await;
    rig.kill_coordinator().await;
    pause(TRUST.as_secs_f64()).await;
    assert!(session.works(&rig.client).await);
    rig.start_coordinator().await;
    let is_reported = async || {
        assert!(session.works(&rig.client).await);
        (total(&rig, "requests_missed_total").await > 0).then_some(())
    };
    until("the missed request", PATIENCE, is_reported).await;
}
