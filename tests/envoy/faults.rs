//! Partial faults. Each shows while it lasts, breaks no established session, releases no pod early, and heals by itself.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use drainkeeper::envoy::chain::{self, typed};
use futures::StreamExt;
use parking_lot::Mutex;
use rustix::process::{Signal, kill_process};
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::relay::{Line, Relay};
use super::rig::{PATIENCE, Rig, has_hold};
use super::routing::BY_HEADER;
use super::site::{User, count_strays};
use super::valkey::Valkey;
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, Traffic, close_all, count_broken};
use crate::support::{pause, until};

const PODS: usize = 3;
const VALKEY: u16 = 6379;
const SHORT_IDLE_SECONDS: f64 = 6.0;

/// Two replicas, each with a line of its own to one Valkey.
struct Pair {
    rig: Rig,
    valkey: Valkey,
    lines: [Relay; 2],
}

/// A pair with sessions whose ids are minted, so that no hash finds their pods. The first one's pod is draining.
struct Scene {
    pair: Pair,
    sessions: Vec<Session>,
    traffic: Option<Traffic>,
}

impl Pair {
    async fn start(prepare: impl FnOnce(&mut Rig)) -> Self {
        let mut rig = Rig::with_backends(PODS).await;
        // The cache would cover for a replica that failed.
        rig.cache = false;
        prepare(&mut rig);
        let lines = [Relay::to(rig.ip, VALKEY).await, Relay::to(rig.ip, VALKEY).await];
        let mut pair = Self { valkey: Valkey::on(rig.ip), rig, lines };
        pair.start_valkey().await;
        pair.rig.write_services(BY_HEADER, 0..PODS);
        pair.start_replica(0).await;
        pair.start_replica(1).await;
        let bootstrap = pair.rig.bootstrap(&[pair.rig.replica(0), pair.rig.replica(1)]).await;
        pair.rig.start_envoy(&bootstrap.to_string()).await;
        pair.rig.wait_until_served().await;
        pair.wait_until_both_serve().await;
        pair
    }

    /// From its last `SAVE`, if there was one.
    async fn start_valkey(&mut self) {
        self.valkey.start(VALKEY, &format!("dir {}", self.rig.dir.path().display())).await;
    }

    async fn start_replica(&mut self, n: usize) {
        self.rig.flags.retain(|flag| !flag.starts_with("--store"));
        self.rig.flags.push(format!("--store=redis://{}", self.lines[n].address));
        self.rig.start_replica(n).await;
    }

    async fn wait_for_replicas(&self, n: usize, count: u64) {
        let check = async || (self.rig.metric(n, "replicas").await == Some(count)).then_some(());
        until(&format!("replica {n} to count {count} replicas"), PATIENCE, check).await;
    }

    async fn wait_until_both_serve(&self) {
        for n in [0, 1] {
            self.wait_for_replicas(n, 2).await;
            self.rig.wait_until_replica_asked(n).await;
        }
    }

    async fn wait_for_fault(&self, kind: &str, is_present: bool) {
        for n in [0, 1] {
            self.rig.wait_for_fault(n, kind, is_present).await;
        }
    }

    fn set_lines(&self, line: Line) {
        self.lines.iter().for_each(|relay| relay.set(line));
    }

    fn signal(&self, n: usize, signal: Signal) {
        kill_process(self.rig.pid(n), signal).unwrap();
    }

    /// Neither then has anything that the store did not give it.
    async fn roll_out(&mut self) {
        for n in [0, 1] {
            self.rig.stop_replica(n, Signal::TERM).await;
            self.start_replica(n).await;
            self.rig.wait_until_replica_asked(n).await;
        }
    }
}

async fn set_idle_timeout(rig: &Rig, seconds: f64) {
    rig.change_services(&format!("{BY_HEADER}\nidle-timeout: {seconds}s"), 0..PODS).await;
}

async fn wait_for_sessions(rig: &Rig, count: usize) {
    until(&format!("{count} sessions"), PATIENCE, async || (rig.sessions().await == count as u64).then_some(())).await;
}

impl Scene {
    async fn start() -> Self {
        let mut scene = Self { pair: Pair::start(|_| {}).await, sessions: Vec::new(), traffic: None };
        scene.add_sessions(30).await;
        scene.pair.rig.cli(&["drain", scene.draining()]).await;
        scene.assert_held().await;
        scene
    }

    fn draining(&self) -> &str {
        &self.sessions[0].pod
    }

    async fn add_sessions(&mut self, count: usize) {
        let new = Session::open_many(&self.pair.rig.client, Kind::MintedHeader, count).await;
        self.keep_busy(new).await;
    }

    /// Puts `new` under traffic, with all earlier sessions.
    async fn keep_busy(&mut self, new: Vec<Session>) {
        self.rest().await;
        self.sessions.extend(new);
        self.traffic = Some(Traffic::start(&self.pair.rig.client, &self.sessions));
    }

    /// Stops the traffic, which must have broken no session.
    async fn rest(&mut self) {
        if let Some(traffic) = self.traffic.take() {
            traffic.round().await;
            if !traffic.failures().is_empty() {
                let counters = "/stats?usedonly&filter=ext_proc|cluster.drainkeeper[.]";
                eprintln!("{}", self.pair.rig.admin().get(counters).await.body);
            }
            traffic.assert_unbroken();
        }
    }

    async fn assert_held(&self) {
        let on_pod = self.sessions.iter().filter(|session| session.pod == self.draining()).count();
        assert_eq!(self.pair.rig.held(self.draining()).await["sessions"], on_pod);
    }

    /// The pod is released once its sessions have ended. Then the control: with no replica, the other sessions break.
    async fn finish(mut self) {
        self.rest().await;
        self.assert_held().await;
        let (pod, rig) = (self.draining().to_owned(), &mut self.pair.rig);
        let (on_pod, others): (Vec<_>, Vec<_>) = self.sessions.into_iter().partition(|session| session.pod == pod);
        close_all(&rig.client, &on_pod).await;
        // After a gap, the pod waits this out.
        set_idle_timeout(rig, 1.0).await;
        let released = async || Some(rig.drain_of(&pod).await).filter(|drain| drain["releaseReason"].is_string());
        let drain = until("the release", PATIENCE, released).await;
        assert!(drain["releaseReason"] == "SESSIONS_ENDED" && drain["sessionsLost"] == 0, "{drain}");
        for n in [0, 1] {
            rig.stop_replica(n, Signal::KILL).await;
        }
        assert!(count_broken(&rig.client, &others).await > 0, "the control broke no session");
    }
}

/// A brief fault is shown for a minute, so this one test waits for them all.
#[tokio::test]
async fn a_brief_fault_of_any_kind_clears_by_itself() {
    let pair = Pair::start(|rig| (rig.cache, rig.flags) = (true, vec!["--max-sessions=10".into()])).await;
    let (rig, client) = (&pair.rig, pair.rig.client.fresh());
    pair.signal(1, Signal::STOP);
    pair.wait_for_replicas(0, 1).await;
    pair.signal(0, Signal::STOP);
    Session::open(&client, Kind::MintedHeader).await;
    pause(2.0).await;
    [0, 1].into_iter().for_each(|n| pair.signal(n, Signal::CONT));
    let handed_over = async || {
        client.get("/").await;
        let counts = [rig.metric(0, "requests_missed").await, rig.metric(1, "requests_missed").await];
        counts.iter().position(|count| *count > Some(0))
    };
    let told = until("the proxy to hand over its list", PATIENCE, handed_over).await;
    pair.wait_until_both_serve().await;

    let sessions = Session::open_many(&client, Kind::Header, 40).await;
    pair.valkey.cli(VALKEY, "FLUSHALL").await;
    rig.wait_for_fault(0, "store_lost_writes", true).await;
    pair.set_lines(Line::Slow(0.7));
    rig.wait_for_fault(0, "store_slow", true).await;
    pair.set_lines(Line::Clear);
    close_all(&client, &sessions).await;

    let kinds = ["replica_silent", "stalled", "table_full", "store_lost_writes", "store_slow"];
    let faults = kinds.into_iter().map(|kind| (0, kind)).chain([(told, "routed_without_us")]);
    for is_present in [true, false] {
        for (n, kind) in faults.clone() {
            rig.wait_for_fault(n, kind, is_present).await;
        }
    }
}

#[tokio::test]
async fn a_stall_of_two_seconds_releases_no_pod_whose_sessions_began_in_it() {
    let rig = Rig::start_with(BY_HEADER, 2, |rig| rig.cache = false).await;
    rig.wait_until_asked().await;
    // The control: with no stall, a pod with no known session goes at once.
    rig.cli(&["drain", "chat-1"]).await;
    rig.emptied("chat-1").await;

    rig.signal_coordinator(Signal::STOP);
    let resume = async {
        pause(2.0).await;
        rig.signal_coordinator(Signal::CONT);
    };
    let (sessions, ()) = tokio::join!(Session::open_many(&rig.client, Kind::MintedHeader, 12), resume);
    rig.wait_for_fault(0, "stalled", true).await;
    rig.wait_until_asked().await;
    rig.cli(&["drain", "chat-0"]).await;
    assert!(has_hold(&rig.held("chat-0").await, "UNKNOWN_SESSIONS"));
    assert_eq!(count_broken(&rig.client, &sessions).await, 0);
    assert_eq!(rig.held("chat-0").await["sessions"], sessions.len());
    close_all(&rig.client, &sessions).await;
    rig.change_services(&format!("{BY_HEADER}\nidle-timeout: 1s"), 0..2).await;
    rig.emptied("chat-0").await;
}

#[tokio::test]
async fn a_replica_that_hangs_for_a_moment_breaks_no_session() {
    let scene = Scene::start().await;
    for n in [0, 1] {
        scene.pair.signal(n, Signal::STOP);
        pause(2.0).await;
        scene.pair.signal(n, Signal::CONT);
        scene.pair.rig.wait_for_fault(n, "stalled", true).await;
        scene.pair.wait_until_both_serve().await;
    }
    scene.finish().await;
}

#[tokio::test]
async fn a_replica_that_hangs_until_it_counts_as_dead_catches_up() {
    let mut scene = Scene::start().await;
    scene.pair.signal(1, Signal::STOP);
    scene.pair.rig.wait_for_fault(0, "replica_silent", true).await;
    scene.pair.wait_for_replicas(0, 1).await;
    scene.add_sessions(20).await;
    scene.assert_held().await;
    scene.pair.signal(1, Signal::CONT);
    scene.pair.rig.wait_for_fault(1, "stalled", true).await;
    scene.pair.wait_until_both_serve().await;
    scene.pair.rig.server = scene.pair.rig.replica(1);
    wait_for_sessions(&scene.pair.rig, scene.sessions.len()).await;
    scene.finish().await;
}

#[tokio::test]
async fn a_replica_that_is_cut_off_from_valkey_expires_and_releases_nothing() {
    let mut scene = Scene::start().await;
    set_idle_timeout(&scene.pair.rig, SHORT_IDLE_SECONDS).await;
    scene.pair.lines[1].set(Line::Cut);
    scene.pair.rig.wait_for_fault(1, "store_away", true).await;
    scene.pair.rig.wait_for_fault(0, "replica_silent", true).await;
    scene.add_sessions(20).await;
    pause(SHORT_IDLE_SECONDS + 2.0).await;
    for n in [0, 1] {
        scene.pair.rig.server = scene.pair.rig.replica(n);
        scene.assert_held().await;
    }
    scene.pair.lines[1].set(Line::Clear);
    scene.pair.rig.wait_for_fault(1, "store_away", false).await;
    scene.pair.wait_until_both_serve().await;
    wait_for_sessions(&scene.pair.rig, scene.sessions.len()).await;
    scene.finish().await;
}

#[tokio::test]
async fn a_slow_valkey_breaks_no_session() {
    let mut scene = Scene::start().await;
    scene.pair.set_lines(Line::Slow(0.8));
    scene.pair.wait_for_fault("store_slow", true).await;
    let begun_meanwhile = Session::open_many(&scene.pair.rig.client, Kind::MintedHeader, 12).await;
    scene.assert_held().await;
    scene.pair.set_lines(Line::Clear);
    for n in [0, 1] {
        scene.pair.rig.server = scene.pair.rig.replica(n);
        wait_for_sessions(&scene.pair.rig, scene.sessions.len() + begun_meanwhile.len()).await;
    }
    scene.keep_busy(begun_meanwhile).await;
    scene.finish().await;
}

#[tokio::test]
async fn a_full_valkey_takes_ends_and_once_it_has_room_gets_the_sessions_that_it_refused() {
    let mut scene = Scene::start().await;
    let client = scene.pair.rig.client.clone();
    let passing = Session::open_many(&client, Kind::MintedHeader, 60).await;
    let (early, late) = passing.split_at(20);
    let stored = async |scene: &Scene| {
        let records = scene.pair.valkey.cli(VALKEY, "HKEYS {drainkeeper}:records").await;
        records.lines().filter(|key| key.ends_with("chat")).count()
    };
    for line in ["SETRANGE ballast 20000000 x", "CONFIG SET maxmemory-policy noeviction maxmemory 15mb"] {
        scene.pair.valkey.cli(VALKEY, line).await;
    }
    scene.pair.wait_for_fault("store_full", true).await;
    let left = stored(&scene).await - early.len();
    scene.add_sessions(20).await;
    close_all(&client, early).await;
    until("the store to shrink", PATIENCE, async || (stored(&scene).await == left).then_some(())).await;

    // Sessions end through one replica while the other's copies of them are on their way to the store.
    scene.pair.lines[0].set(Line::Slow(0.8));
    scene.pair.valkey.cli(VALKEY, "DEL ballast").await;
    for session in late {
        session.close(&client).await;
        pause(0.1).await;
    }
    scene.pair.lines[0].set(Line::Clear);
    scene.pair.wait_for_fault("store_full", false).await;
    scene.pair.roll_out().await;
    assert_eq!(scene.pair.rig.sessions().await, scene.sessions.len() as u64);
    scene.finish().await;
}

#[tokio::test]
async fn an_old_snapshot_moves_no_session_and_revives_none() {
    let pair = Pair::start(|_| {}).await;
    let client = pair.rig.client.clone();
    let lasting = Session::open_many(&client, Kind::MintedHeader, 30).await;
    let ended = Session::open_many(&client, Kind::MintedHeader, 10).await;
    let mut rooms = Session::open_many(&client, Kind::Header, 10).await;
    rooms.push(Session::open_on(&client, Kind::Header, &lasting[0].pod).await);
    pair.valkey.cli(VALKEY, "SAVE").await;

    // The ids that clients chose begin again, and the snapshot has some of them on the pod that now drains.
    close_all(&client, &[ended, rooms.clone()].concat()).await;
    pair.rig.cli(&["drain", &lasting[0].pod]).await;
    pair.rig.held(&lasting[0].pod).await;
    for room in &mut rooms {
        room.pod = room.call(&client, "POST", "open").await.pod;
        assert_ne!(room.pod, lasting[0].pod);
    }
    let mut scene = Scene { pair, sessions: lasting, traffic: None };
    scene.keep_busy(rooms).await;
    scene.add_sessions(20).await;

    scene.pair.valkey.kill(VALKEY).await;
    scene.pair.start_valkey().await;
    scene.pair.wait_for_fault("store_lost_writes", true).await;
    scene.pair.wait_until_both_serve().await;
    scene.assert_held().await;
    scene.pair.roll_out().await;
    assert_eq!(scene.pair.rig.sessions().await, scene.sessions.len() as u64);
    scene.finish().await;
}

#[tokio::test]
async fn no_session_expires_while_valkey_is_away_for_longer_than_the_idle_timeout() {
    let mut scene = Scene::start().await;
    set_idle_timeout(&scene.pair.rig, SHORT_IDLE_SECONDS).await;
    scene.pair.set_lines(Line::Cut);
    scene.pair.wait_for_fault("store_away", true).await;
    // Neither replica can know that the other sees no use of them either.
    scene.rest().await;
    pause(SHORT_IDLE_SECONDS + 2.0).await;
    scene.assert_held().await;
    scene.keep_busy(Vec::new()).await;
    scene.pair.set_lines(Line::Clear);
    scene.pair.wait_for_fault("store_away", false).await;
    scene.rest().await;
    scene.assert_held().await;

    // The control: with Valkey there, the same rest ends them.
    wait_for_sessions(&scene.pair.rig, 0).await;
    scene.pair.rig.emptied(scene.draining()).await;
    assert!(count_broken(&scene.pair.rig.client, &scene.sessions).await > 0, "the control broke no session");
}

#[tokio::test]
async fn a_full_table_keeps_established_sessions_as_their_ids_change() {
    const LIMIT: usize = 30;
    let mut rig = Rig::with_site(PODS).await;
    (rig.cache, rig.flags) = (false, vec![format!("--max-sessions={LIMIT}")]);
    rig.launch("session: cookie:sid", PODS).await;
    rig.wait_until_asked().await;
    let settle_in = async |count| {
        let mut users = User::log_in_many(&rig.client, count).await;
        let strays = count_strays(&mut users, "/page").await;
        (users, strays)
    };
    let (mut established, strays) = settle_in(LIMIT / 2).await;
    assert_eq!(strays, 0);

    // Clients that keep no cookie make room for those that do.
    User::log_in_many(&rig.client, 2 * LIMIT).await;
    rig.wait_for_fault(0, "table_full", true).await;
    let (later, strays) = settle_in(LIMIT / 2).await;
    assert!(strays == 0 && rig.metric(0, "sessions_evicted").await == Some(2 * LIMIT as u64));
    established.extend(later);

    // The control: now there is no room, and a newcomer is not pinned.
    assert!(settle_in(LIMIT).await.1 > 0, "the control broke no session");
    for _ in 0..3 {
        assert_eq!(count_strays(&mut established, "/page").await, 0);
    }
    assert_eq!(count_strays(&mut established, "/logout").await, 0);
    assert_eq!(settle_in(LIMIT).await.1, 0);

    // The newcomers that were served unpinned may still be there.
    let pod = &established[0].pod;
    rig.cli(&["drain", pod]).await;
    assert!(has_hold(&rig.held(pod).await, "UNKNOWN_SESSIONS"));
}

#[tokio::test]
async fn a_stream_keeps_its_session_after_the_replica_that_followed_it_has_gone() {
    let mut pair = Pair::start(|_| {}).await;
    let client = pair.rig.client.clone();
    let listening = Session::open_many(&client, Kind::MintedHeader, 12).await;
    let control = Session::open_many(&client, Kind::MintedHeader, 24).await;
    let mut streams = Vec::new();
    for session in &listening {
        streams.push(client.send("GET", "/sse", &[("x-session-id", session.id.clone())]).await.unwrap());
    }
    pair.roll_out().await;
    let (rig, pod) = (&pair.rig, &listening[0].pod);
    set_idle_timeout(rig, 1.0).await;
    wait_for_sessions(rig, listening.len()).await;
    rig.cli(&["drain", pod]).await;
    // Envoy takes 5 s to report its load to a new replica.
    pause(8.0).await;
    assert_eq!(rig.held(pod).await["sessions"], listening.iter().filter(|session| session.pod == *pod).count());
    assert!(count_broken(&client, &control).await > 0, "the control broke no session");
    assert_eq!(count_broken(&client, &listening).await, 0);
    drop(streams);
    rig.emptied(pod).await;
}

#[tokio::test]
async fn a_proxy_that_could_not_reach_the_coordinator_tells_it_what_it_routed() {
    const COUNT: usize = 24;
    let mut rig = Rig::with_backends(PODS).await;
    rig.write_services(BY_HEADER, 0..PODS);
    rig.start_coordinator().await;
    let line = Relay::to(rig.ip, 7070).await;
    let bootstrap = rig.bootstrap(&[line.address.to_string()]).await.to_string();
    let restart_envoy = async |rig: &mut Rig| {
        rig.start_envoy(&bootstrap).await;
        rig.wait_until_asked().await;
    };
    // Each of Envoy's workers has a list of its own, so this keeps to one connection.
    let open_unseen = async |client: &Client| {
        line.set(Line::Cut);
        let mut sessions = Vec::new();
        for _ in 0..COUNT {
            sessions.push(Session::open(client, Kind::MintedHeader).await);
        }
        line.set(Line::Clear);
        sessions
    };
    restart_envoy(&mut rig).await;
    let client = rig.client.fresh();
    let sessions = open_unseen(&client).await;
    assert_eq!(rig.sessions().await, 0);
    let handed_over = async || {
        client.get("/").await;
        (rig.sessions().await == COUNT as u64).then_some(())
    };
    until("the proxy to hand over its list", PATIENCE, handed_over).await;
    assert_eq!(rig.metric(0, "requests_missed_total").await, Some(COUNT as u64));
    rig.wait_for_fault(0, "routed_without_us", true).await;

    // The control: these are on a list that is lost with its proxy.
    let untold = open_unseen(&client).await;
    restart_envoy(&mut rig).await;
    assert!(count_broken(&rig.client, &untold).await > 0, "the control broke no session");
    rig.cli(&["drain", &sessions[0].pod]).await;
    assert!(has_hold(&rig.held(&sessions[0].pod).await, "UNKNOWN_SESSIONS"));
    assert_eq!(count_broken(&rig.client, &sessions).await, 0);
}

/// Starts Envoy with a second listener, on port 10001, whose gRPC access log goes to `sink`. Such a log has all dynamic
/// metadata, but only the filter state that it names. A filter of that listener copies `x-leak` to the metadata.
async fn start_logging_envoy(rig: &mut Rig, sink: u16) {
    let address = |port: u16| json!({ "socket_address": { "address": rig.ip, "port_value": port } });
    let mut filters = chain::stub();
    filters.iter_mut().for_each(|slot| slot["disabled"] = false.into());
    let mut state_keys: Vec<_> = filters.iter().map(|slot| slot["name"].clone()).collect();
    state_keys.extend(
        [
            "drainkeeper",
            "composite",
            "envoy.filters.http.ext_proc",
            "envoy.filters.http.lua",
            "envoy.filters.http.stateful_session",
            "envoy.extensions.filters.http.composite.matched_actions",
        ]
        .map(Into::into),
    );
    let leak = r#"function envoy_on_request(handle)
        handle:streamInfo():dynamicMetadata():set("control", "leak", handle:headers():get("x-leak") or "")
    end"#;
    let leak =
        typed("envoy.extensions.filters.http.lua.v3.Lua", json!({ "default_source_code": { "inline_string": leak } }));
    let router = typed("envoy.extensions.filters.http.router.v3.Router", json!({}));
    filters
        .extend([json!({ "name": "leak", "typed_config": leak }), json!({ "name": "router", "typed_config": router })]);
    let log = json!({
        "common_config": {
            "log_name": "all",
            "grpc_service": { "envoy_grpc": { "cluster_name": "sink" } },
            "buffer_size_bytes": 0,
            "filter_state_objects_to_log": state_keys,
        },
        "additional_request_headers_to_log": chain::OWN_HEADERS,
        "additional_response_headers_to_log": chain::OWN_HEADERS,
    });
    let log = typed("envoy.extensions.access_loggers.grpc.v3.HttpGrpcAccessLogConfig", log);
    let manager = json!({
        "stat_prefix": "logged",
        "rds": { "route_config_name": rig.client.host, "config_source": { "ads": {} } },
        "http_filters": filters,
        "access_log": [{ "name": "all", "typed_config": log }],
    });
    let manager = typed("envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
    let mut bootstrap = rig.bootstrap(&[rig.replica(0)]).await;
    let chains = json!([{ "filters": [{ "name": "http", "typed_config": manager }] }]);
    bootstrap["static_resources"]["listeners"] =
        json!([{ "name": "logged", "address": address(10001), "filter_chains": chains }]);
    let endpoints = json!([{ "lb_endpoints": [{ "endpoint": { "address": address(sink) } }] }]);
    let cluster = json!({ "name": "sink", "http2_protocol_options": {}, "load_assignment": { "cluster_name": "sink", "endpoints": endpoints } });
    bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().push(cluster);
    rig.start_envoy(&bootstrap.to_string()).await;
}

#[tokio::test]
async fn no_raw_id_is_in_an_access_log_of_all_metadata() {
    let mut rig = Rig::with_site(PODS).await;
    rig.write_services("session: cookie:sid, header:x-session-id, body:/id on POST /say", 0..PODS);
    rig.start_coordinator().await;
    let (sink, log) = (TcpListener::bind((rig.ip, 0)).await.unwrap(), Arc::new(Mutex::new(Vec::new())));
    start_logging_envoy(&mut rig, sink.local_addr().unwrap().port()).await;
    let written = log.clone();
    let collect = async move |request: Request| {
        let mut chunks = request.into_body().into_data_stream();
        while let Some(Ok(chunk)) = chunks.next().await {
            written.lock().extend_from_slice(&chunk);
        }
    };
    let _sink = AbortOnDropHandle::new(tokio::spawn(axum::serve(sink, Router::new().fallback(collect)).into_future()));
    rig.wait_until_asked().await;

    // One connection, so that the entries come in order. Its requests miss the cache, hit it, and then find nobody to ask.
    let mut user = User::new(&Client::new(None, format!("{}:10001", rig.ip), "chat")).entering_at("/login").await;
    (user.fields, user.body) = (vec![("x-session-id", "secret-header".into())], r#"{"id":"secret-body"}"#.into());
    for path in ["/api", "/api", "/api", "/page", "/page", "/say"] {
        assert!(user.is_served(path).await, "{path}");
    }
    rig.kill_coordinator().await;
    for path in ["/page", "/say", "/logout"] {
        user.visit(path).await;
    }
    user.fields.push(("x-leak", "the-control".into()));
    user.visit("/").await;
    let read =
        async || Some(String::from_utf8_lossy(&log.lock()).into_owned()).filter(|log| log.contains("the-control"));
    let log = until("the control to show in the log", PATIENCE, read).await;
    assert!(log.contains("/login") && log.contains("cache"), "the log lacks our own metadata: {log:?}");
    assert!(!log.contains("secret-"), "{log:?}");
}
