//! The cache in the proxy. Each of Envoy's workers has its own, so a test keeps to one connection.

use drainkeeper::drain::caching::TRUST;

use super::rig::Rig;
use super::routing::BY_HEADER;
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session};
use crate::support::{pause, until};

const BY_COOKIE: &str = "session: cookie:sid\nended-by: DELETE /close";

async fn asked(rig: &Rig) -> u64 {
    rig.metric(0, "requests_total").await.unwrap()
}

/// A session whose next request the proxy will route by itself.
async fn hot(rig: &Rig, client: &Client, kind: Kind) -> Session {
    let session = Session::open(client, kind).await;
    let is_hit = async || {
        let before = asked(rig).await;
        assert!(session.works(client).await);
        (asked(rig).await == before).then_some(())
    };
    until("a hit", 10, is_hit).await;
    session
}

async fn broken(client: &Client, sessions: &[Session]) -> usize {
    let mut broken = 0;
    for session in sessions {
        broken += usize::from(!session.works(client).await);
    }
    broken
}

#[tokio::test]
async fn a_session_is_routed_without_a_question_whatever_the_carrier() {
    let rig = Rig::start(BY_HEADER, 3).await;
    for (kind, session) in [
        (Kind::MintedHeader, "header:x-session-id"),
        (Kind::MintedCookie, "cookie:sid"),
        (Kind::Query, "query:sid"),
        (Kind::Path, "path:/**/s/{id}"),
    ] {
        rig.change_services(&format!("session: {session}"), 0..3).await;
        let client = rig.client.fresh();
        let mut sessions = Vec::new();
        for _ in 0..5 {
            sessions.push(hot(&rig, &client, kind).await);
        }
        let (before, start) = (asked(&rig).await, std::time::Instant::now());
        for _ in 0..40 {
            assert_eq!(broken(&client, &sessions).await, 0, "{kind:?}");
        }
        let most = 5 * (1 + start.elapsed().as_secs() / TRUST.as_secs());
        assert!(asked(&rig).await - before <= most, "{kind:?}");
    }
}

#[tokio::test]
async fn every_way_to_end_a_session_is_seen_on_a_hit() {
    let rig = Rig::start(&format!("{BY_COOKIE}, status 404"), 2).await;
    for (method, verb) in [("DELETE", "close"), ("POST", "logout"), ("POST", "bye")] {
        let session = hot(&rig, &rig.client, Kind::MintedCookie).await;
        let reply = session.call(&rig.client, method, verb).await;
        assert_eq!((reply.status, rig.sessions().await), (200, 0), "{verb}");
        assert!(reply.headers.keys().all(|name| !name.as_str().contains("dk-") && name != "drainkeeper-session"));
    }
    let session = hot(&rig, &rig.client, Kind::MintedCookie).await;
    let owner = rig.backend(session.pod.trim_start_matches("chat-").parse().unwrap());
    session.close(&Client::new(None, owner, "chat")).await;
    assert_eq!((session.works(&rig.client).await, rig.sessions().await), (false, 0));
}

#[tokio::test]
async fn an_id_rotated_on_a_hit_routes_at_once_through_any_worker() {
    for (settings, kind) in [(BY_HEADER, Kind::MintedHeader), (BY_COOKIE, Kind::MintedCookie)] {
        let rig = Rig::start(settings, 4).await;
        for count in 1..=8 {
            let mut session = hot(&rig, &rig.client, kind).await;
            session.id = session.call(&rig.client, "POST", "mint").await.header("x-session-id").unwrap().into();
            for _ in 0..4 {
                assert!(session.works(&rig.client.fresh()).await);
            }
            assert_eq!(rig.sessions().await, count);
        }
    }
}

#[tokio::test]
async fn a_stream_that_the_cache_routed_holds_the_pod() {
    let rig = Rig::start(BY_HEADER, 1).await;
    let session = hot(&rig, &rig.client, Kind::Header).await;
    // Nothing in this request says that its response will be long.
    let stream = rig.client.send("GET", "/quiet", &[("x-session-id", session.id.clone())]).await.unwrap();
    assert_eq!(rig.metric(0, "requests_open").await, Some(0));
    session.close(&rig.client).await;
    pause(1.0).await;
    rig.cli(&["drain", "chat-0"]).await;
    pause(2.0).await;
    let drain = rig.drain_of("chat-0").await;
    assert!(drain["phase"] == "DRAINING" && drain["inFlight"] == 1, "{drain}");
    drop(stream);
    rig.released("chat-0").await;
}

#[tokio::test]
async fn an_id_that_ended_does_not_begin_again_on_a_draining_pod() {
    let rig = Rig::start(BY_HEADER, 2).await;
    let (session, keeper) = (
        Session::open_on(&rig.client, Kind::Header, "chat-0").await,
        Session::open_on(&rig.client, Kind::Header, "chat-0").await,
    );
    rig.cli(&["drain", "chat-0"]).await;
    pause(TRUST.as_secs_f64()).await;
    let workers: Vec<Client> = (0..8).map(|_| rig.client.fresh()).collect();
    for client in &workers {
        assert!(session.works(client).await);
    }
    for client in &workers {
        session.close(&rig.client).await;
        assert_eq!(session.call(client, "POST", "open").await.pod, "chat-1");
    }
    assert!(keeper.works(&rig.client).await);
}

#[tokio::test]
async fn it_covers_for_a_dead_coordinator_and_refills_an_empty_one() {
    let mut rig = Rig::start(BY_HEADER, 3).await;
    let (client, mut sessions) = (rig.client.fresh(), Vec::new());
    for _ in 0..60 {
        sessions.push(Session::open(&client, Kind::MintedHeader).await);
    }
    rig.kill_coordinator().await;
    sessions.push(Session::open(&client, Kind::MintedHeader).await);
    pause(TRUST.as_secs_f64()).await;
    // `outages` has the control, in which most of them break.
    assert_eq!(broken(&client, &sessions).await, 0);

    std::fs::remove_dir_all(rig.path("state")).unwrap();
    rig.start_coordinator().await;
    rig.wait_until_asked().await;
    assert_eq!((broken(&client, &sessions).await, rig.sessions().await), (0, 61));
}

#[tokio::test]
async fn an_entry_is_dropped_when_its_owner_fails_to_answer() {
    let mut rig = Rig::start(BY_HEADER, 2).await;
    let (client, mut sessions) = (rig.client.fresh(), Vec::new());
    while sessions.len() < 20 {
        sessions
            .extend(Some(Session::open(&client, Kind::MintedHeader).await).filter(|session| session.pod == "chat-0"));
    }
    rig.kill_coordinator().await;
    rig.stop_backend(0).await;
    let mut answered = [0, 0];
    for round in &mut answered {
        for session in &sessions {
            *round += usize::from(session.call(&client, "GET", "headers").await.pod == "chat-1");
        }
    }
    // Pinned at first, and then left to the hash.
    assert!(answered[0] == 0 && answered[1] > 0, "{answered:?}");
}

#[tokio::test]
async fn it_is_bounded() {
    let mut rig = Rig::start(BY_HEADER, 4).await;
    let (client, mut first) = (rig.client.fresh(), Vec::new());
    for _ in 0..20 {
        first.push(Session::open(&client, Kind::MintedHeader).await);
    }
    // More than its 8 MiB of ids.
    for n in 0..2200 {
        assert_eq!(client.call("POST", "/open", &[("x-session-id", format!("{n:04000}"))]).await.status, 200);
    }
    let last = Session::open(&client, Kind::MintedHeader).await;
    rig.kill_coordinator().await;
    assert!(last.works(&client).await && broken(&client, &first).await > 5);
}
