//! What happens past a limit, and on an address that others can reach.

use tokio::process::Command;

use super::rig::Rig;
use super::routing::BY_HEADER;
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{DRAINKEEPER, output, until};

async fn rig_with(flag: &str) -> Rig {
    Rig::start_with(BY_HEADER, 3, |rig| (rig.flags, rig.cache) = (vec![flag.into()], false)).await
}

#[tokio::test]
async fn past_the_limit_on_sessions_new_ones_are_served_unpinned_and_no_returned_one_is_evicted() {
    let rig = rig_with("--max-sessions=20").await;
    let pinned = Session::open_many(&rig.client, Kind::MintedHeader, 20).await;
    assert_eq!(count_broken(&rig.client, &pinned).await, 0);
    let hashed = Session::open_many(&rig.client, Kind::Header, 10).await;
    assert_eq!((rig.sessions().await, rig.metric(0, "sessions_over_limit").await), (20, Some(10)));
    assert_eq!(count_broken(&rig.client, &[pinned, hashed].concat()).await, 0);
}

#[tokio::test]
async fn past_the_limit_on_streams_established_sessions_are_still_routed() {
    let rig = rig_with("--max-streams=30").await;
    let pinned = Session::open_many(&rig.client, Kind::MintedHeader, 20).await;
    let mut streams = futures::future::join_all((0..32).map(|_| Stream::open(&rig.client, StreamKind::Sse))).await;
    assert_eq!(rig.metric(0, "requests_open").await, Some(30));
    assert_eq!(count_broken(&rig.client, &pinned).await, 0);
    Session::open(&rig.client, Kind::Header).await;
    assert_eq!((rig.sessions().await, rig.metric(0, "sessions_over_limit").await), (20, Some(1)));
    assert!(rig.metric(0, "requests_unfollowed").await >= Some(23) && streams[31].works().await);
    streams.clear();
    until("the streams to end", 10, async || (rig.metric(0, "requests_open").await == Some(0)).then_some(())).await;
}

#[tokio::test]
async fn plain_text_is_served_beyond_loopback_only_on_request() {
    // An address set aside for documentation, which no interface here has, so nothing is ever opened.
    let serve = async |flags: &[&str]| {
        let mut command = Command::new(DRAINKEEPER);
        output(command.args(["serve", "--file", "none.yaml", "--listen", "192.0.2.1:7070"]).args(flags))
            .await
            .unwrap_err()
    };
    assert!(serve(&[]).await.contains("give --insecure-plaintext"));
    assert!(serve(&["--insecure-plaintext"]).await.contains("cannot listen on 192.0.2.1:7070"));
}

#[tokio::test]
async fn a_proxy_that_rejects_its_configuration_is_a_fault_and_fails_doctor() {
    let rig = Rig::start(BY_HEADER, 1).await;
    rig.cli(&["doctor"]).await;
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let file = std::fs::read_to_string(rig.path("services.yaml")).unwrap();
    let second =
        format!("  - {{ name: other, listen: \"{}\", session: none, endpoints: [] }}\n", taken.local_addr().unwrap());
    std::fs::write(rig.path("draft"), file + &second).unwrap();
    std::fs::rename(rig.path("draft"), rig.path("services.yaml")).unwrap();
    rig.wait_for_fault(0, "config_rejected", true).await;
    let printed = rig.command(&["doctor"]).output().await.unwrap();
    assert!(!printed.status.success() && String::from_utf8_lossy(&printed.stdout).contains("Error [config-rejected]"));
}
