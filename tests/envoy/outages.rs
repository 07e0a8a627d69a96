//! The coordinator dies, hangs or comes back.

use std::time::Duration;

use rustix::process::Signal;

use super::rig::Rig;
use super::routing::BY_HEADER;
use crate::support::sessions::{Kind, Session, close_all, count_broken};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{pause, until};

#[tokio::test]
async fn pins_drains_and_a_waiting_client_survive_sigkill() {
    let mut rig = Rig::start_with(BY_HEADER, 3, |rig| rig.cache = false).await;
    let sessions = Session::open_many(&rig.client, Kind::MintedHeader, 100).await;
    let mut waiter = rig.command(&["drain", "chat-0", "--wait"]).spawn().unwrap();
    pause(3.0).await;
    let last = Session::open(&rig.client, Kind::MintedHeader).await;
    let stream = Stream::open(&rig.client, StreamKind::WebSocket).await;
    rig.kill_coordinator().await;
    assert!(count_broken(&rig.client, &sessions).await > 20, "without the coordinator, minted ids should break");

    rig.start_coordinator().await;
    rig.wait_until_asked().await;
    assert!(last.works(&rig.client).await && stream.works().await);
    assert_eq!(count_broken(&rig.client, &sessions).await, 0);
    assert!(waiter.try_wait().unwrap().is_none());
    close_all(&rig.client, &sessions).await;
    assert!(tokio::time::timeout(Duration::from_secs(10), waiter.wait()).await.unwrap().unwrap().success());
}

#[tokio::test]
async fn after_a_gap_a_pod_waits_out_the_idle_timeout() {
    for keep_store in [true, false] {
        let mut rig = Rig::start(BY_HEADER, 2).await;
        rig.kill_coordinator().await;
        let unseen = Session::open_on(&rig.client, Kind::Header, "chat-0").await;
        if !keep_store {
            std::fs::remove_dir_all(rig.path("state")).unwrap();
        }
        rig.start_coordinator().await;
        rig.wait_until_asked().await;
        // The hash still leads to its pod, so its next request adopts it.
        assert!(unseen.works(&rig.client).await);
        rig.cli(&["drain", "chat-0"]).await;
        unseen.close(&rig.client).await;
        pause(1.5).await;
        assert_eq!(rig.drain_of("chat-0").await["holds"][0]["kind"], "UNKNOWN_SESSIONS");
        rig.change_services(&format!("{BY_HEADER}\nidle-timeout: 1s"), 0..2).await;
        rig.released("chat-0").await;
    }
}

#[tokio::test]
async fn a_hung_coordinator_leaves_plain_ring_hash() {
    let rig = Rig::start(BY_HEADER, 3).await;
    let sessions = Session::open_many(&rig.client, Kind::Header, 100).await;
    let stream = Stream::open(&rig.client, StreamKind::Sse).await;
    rig.signal_coordinator(Signal::STOP);
    assert!(sessions[0].works(&rig.client).await);
    let counter = async |name: &str| {
        let stats = rig.admin().get(&format!("/stats?filter={name}")).await.body;
        let value = stats.lines().find_map(|line| line.strip_prefix(&format!("cluster.drainkeeper.{name}: ")));
        value.unwrap_or_else(|| panic!("{stats}")).parse::<u64>().unwrap()
    };
    until("the health check to fail", 30, async || (counter("membership_healthy").await == 0).then_some(())).await;
    let asked = counter("upstream_rq_total").await;
    assert_eq!(count_broken(&rig.client, &sessions).await, 0);
    assert_eq!(counter("upstream_rq_total").await, asked, "requests still wait for the coordinator");
    assert!(stream.works().await);
}
