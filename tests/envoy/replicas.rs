//! Two replicas on one Valkey, any of which dies under traffic and in mid-drain.
//!
//! The ids are minted, so no hash finds their pods: `outages` shows that they break when no replica answers.

use rustix::process::Signal;

use super::rig::Rig;
use super::routing::BY_HEADER;
use super::valkey::Valkey;
use crate::support::sessions::{Kind, Session, Traffic, close_all, count_broken};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{pause, until};

/// Sessions under traffic, some of them on chat-0, which is draining.
pub struct Scene {
    pub rig: Rig,
    sessions: Vec<Session>,
    traffic: Traffic,
}

impl Scene {
    pub async fn on(mut rig: Rig, store: String) -> Self {
        // The cache would cover for a replica that failed.
        (rig.flags, rig.cache) = (vec![format!("--store={store}")], false);
        rig.launch(&format!("{BY_HEADER}\nidle-timeout: 10s"), 3).await;
        rig.wait_until_served().await;
        let sessions = Session::open_many(&rig.client, Kind::MintedHeader, 90).await;
        let traffic = Traffic::start(&rig.client, &sessions);
        rig.cli(&["drain", "chat-0"]).await;
        Self { rig, sessions, traffic }
    }

    async fn plain() -> (Self, Valkey) {
        let rig = Rig::with_backends(3).await;
        let (mut valkey, store) = (Valkey::on(rig.ip), format!("redis://{}", rig.ip));
        valkey.start(6379, "").await;
        (Self::on(rig, store).await, valkey)
    }

    /// Neither then has anything that the store did not give it.
    pub async fn replace_replicas(&mut self, signal: Signal) {
        for n in [0, 1] {
            self.rig.stop_replica(n, signal).await;
            self.traffic.round().await;
            self.rig.start_replica(n).await;
            self.rig.wait_until_replica_asked(n).await;
        }
    }

    pub async fn wait_for_store(&self, failed: bool) {
        for n in [0, 1] {
            let check = async || (self.rig.metric(n, "store_failed").await == Some(failed.into())).then_some(());
            until("the replica to notice the store", 40, check).await;
        }
    }

    pub async fn finish(self, fault: &str) {
        self.traffic.round().await;
        self.traffic.assert_unbroken();
        let on_first = self.sessions.iter().filter(|session| session.pod == "chat-0").count();
        let drain = self.rig.drain_of("chat-0").await;
        assert!(on_first > 0 && drain["phase"] == "DRAINING" && drain["sessions"] == on_first, "{drain}");
        println!("{fault}: 0 of {} sessions broken, in {} requests", self.sessions.len(), self.traffic.requests());
        drop(self.traffic);
        close_all(&self.rig.client, &self.sessions).await;
        assert_eq!(self.rig.released("chat-0").await["sessionsLost"], 0);
    }
}

#[tokio::test]
async fn a_new_id_is_known_to_both_at_once_and_to_the_store_only_by_its_hash() {
    let (scene, valkey) = Scene::plain().await;
    for _ in 0..200 {
        let session = Session::open(&scene.rig.client, Kind::MintedHeader).await;
        assert!(session.pod != "chat-0" && session.works(&scene.rig.client.fresh()).await);
    }
    for n in [0, 1] {
        assert!(scene.rig.metric(n, "requests_total").await > Some(100), "replica {n} was hardly asked");
    }
    let stored = valkey.cli(6379, "HGETALL {drainkeeper}:records").await
        + &valkey.cli(6379, "XRANGE {drainkeeper}:log - +").await;
    assert!(stored.contains("chat-0") && !stored.contains("secret-"));
    scene.finish("no fault").await;
}

#[tokio::test]
async fn sigkill_of_either_replica_breaks_no_session() {
    let (mut scene, _valkey) = Scene::plain().await;
    scene.replace_replicas(Signal::KILL).await;
    scene.finish("SIGKILL of each replica").await;
}

#[tokio::test]
async fn a_rollout_of_the_replicas_loses_not_even_the_sessions_that_begin_in_it() {
    let (mut scene, _valkey) = Scene::plain().await;
    let (client, mut opened) = (scene.rig.client.fresh(), 0);
    let come_and_go = async {
        loop {
            let session = Session::open(&client, Kind::MintedHeader).await;
            assert!(session.works(&client).await, "session {opened} broke");
            session.close(&client).await;
            opened += 1;
        }
    };
    tokio::select! {
        () = scene.replace_replicas(Signal::TERM) => {}
        () = come_and_go => {}
    }
    assert!(opened > 20);
    scene.finish("a rollout").await;
}

#[tokio::test]
async fn valkey_killed_and_back_empty_is_refilled() {
    let (mut scene, mut valkey) = Scene::plain().await;
    valkey.kill(6379).await;
    scene.wait_for_store(true).await;
    scene.traffic.round().await;
    assert_eq!(count_broken(&scene.rig.client, &scene.sessions).await, 0);
    valkey.start(6379, "").await;
    scene.wait_for_store(false).await;
    scene.replace_replicas(Signal::TERM).await;
    scene.finish("Valkey killed, and back empty").await;
}

#[tokio::test]
async fn a_new_replica_that_finds_the_store_empty_takes_the_survivors_table() {
    let (mut scene, mut valkey) = Scene::plain().await;
    valkey.kill(6379).await;
    scene.rig.stop_replica(0, Signal::KILL).await;
    scene.rig.spawn_replica(0);
    scene.traffic.round().await;
    valkey.start(6379, "").await;
    scene.wait_for_store(false).await;
    scene.rig.wait_until_replica_asked(0).await;
    scene.rig.stop_replica(1, Signal::TERM).await;
    scene.finish("a replica and Valkey killed together").await;
}

#[tokio::test]
async fn a_stream_through_either_replica_holds_the_pod() {
    let mut rig = Rig::with_backends(1).await;
    let _valkey = rig.use_valkey().await;
    rig.launch(BY_HEADER, 1).await;
    rig.wait_until_served().await;
    let mut streams = Vec::new();
    while rig.metric(0, "requests_open").await == Some(0) || rig.metric(1, "requests_open").await == Some(0) {
        streams.push(Stream::open(&rig.client, StreamKind::Sse).await);
    }
    rig.cli(&["drain", "chat-0"]).await;
    while !streams.is_empty() {
        pause(1.5).await;
        let drain = rig.drain_of("chat-0").await;
        assert!(drain["phase"] == "DRAINING" && drain["inFlight"] == streams.len(), "{drain}");
        streams.pop();
    }
    rig.released("chat-0").await;
    // An order given to one replica reaches the other.
    rig.server = rig.replica(1);
    assert_eq!(rig.cli(&["undrain", "chat-0"]).await, "chat-0 is back in service\n");
    rig.server = rig.replica(0);
    assert!(rig.drain_of("chat-0").await.is_null());
}
