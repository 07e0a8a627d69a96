//! From the released program, which `RELEASED_BIN` names, to this one and back.

use drainkeeper::drain::caching::TRUST;
use rustix::process::Signal;
use serde_json::Value;

use super::leases::{is_hit, wait_for_leases};
use super::rig::Rig;
use super::routing::BY_HEADER;
use super::site::{User, count_on, count_strays};
use super::valkey::Valkey;
use crate::support::sessions::{Kind, Session};
use crate::support::{DRAINKEEPER, pause};

const PODS: usize = 3;
const USERS: usize = 24;

/// Each has a services file of its own, since the released program refuses one with a setting that it does not know.
#[derive(Clone, Copy)]
enum Release {
    Released,
    This,
}

impl Release {
    /// The rig runs this one from now on.
    fn choose(self, rig: &mut Rig) {
        (rig.program, rig.services_file) = match self {
            Self::Released => (std::env::var("RELEASED_BIN").expect("RELEASED_BIN").into(), "released.yaml"),
            Self::This => (DRAINKEEPER.into(), "services.yaml"),
        };
    }

    fn settings(self) -> &'static str {
        match self {
            Self::Released => "session: cookie:sid",
            Self::This => "session: cookie:sid, body:/id on POST /say\nunreturned-timeout: 10m\nignore-ids: guest",
        }
    }
}

/// Users of the released program, whose cookies change on every page. The first one's pod is draining.
struct Scene {
    rig: Rig,
    replicas: usize,
    users: Vec<User>,
    _valkey: Valkey,
}

impl Scene {
    /// One replica has the embedded store, and two share a Valkey.
    async fn start(replicas: usize) -> Self {
        let mut rig = Rig::with_site(PODS).await;
        let valkey = if replicas > 1 { rig.use_valkey().await } else { Valkey::on(rig.ip) };
        // The cache would cover for a session that was lost.
        rig.cache = false;
        for release in [Release::This, Release::Released] {
            release.choose(&mut rig);
            rig.write_services(release.settings(), 0..PODS);
        }
        for n in 0..replicas {
            rig.start_replica(n).await;
        }
        let servers: Vec<String> = (0..replicas).map(|n| rig.replica(n)).collect();
        rig.start_envoy(&rig.bootstrap(&servers).await.to_string()).await;
        rig.wait_until_asked().await;
        let users = User::log_in_many(&rig.client, USERS).await;
        rig.cli(&["drain", &users[0].pod]).await;
        let mut scene = Self { rig, replicas, users, _valkey: valkey };
        scene.browse("on the released program").await;
        scene
    }

    async fn start_replica(&mut self, n: usize, release: Release) {
        release.choose(&mut self.rig);
        self.rig.start_replica(n).await;
        self.rig.wait_until_replica_asked(n).await;
        assert!(!self.rig.log().contains("ERROR"), "the replica has refused its file or the store");
    }

    /// Every user keeps their pod, some more come, and each replica holds the draining pod.
    async fn browse(&mut self, stage: &str) {
        let pod = self.users[0].pod.clone();
        self.rig.held(&pod).await;
        let newcomers = User::log_in_many(&self.rig.client, 4).await;
        assert_eq!(count_on(&newcomers, &pod), 0, "{stage}");
        self.users.extend(newcomers);
        for _ in 0..3 {
            assert_eq!(count_strays(&mut self.users, "/page").await, 0, "{stage}");
        }
        for n in (0..self.replicas).rev() {
            self.rig.server = self.rig.replica(n);
            let drain = self.rig.held(&pod).await;
            assert!(drain["sessions"].as_u64() >= Some(count_on(&self.users, &pod) as u64), "{stage}: {drain}");
        }
    }

    async fn listeners(&self) -> Value {
        serde_json::from_str(&self.rig.admin().get("/config_dump?resource=dynamic_listeners").await.body).unwrap()
    }

    /// With no replica to ask, sessions break.
    async fn run_control(mut self) {
        for n in 0..self.replicas {
            self.rig.stop_replica(n, Signal::KILL).await;
        }
        assert!(count_strays(&mut self.users, "/page").await > 0, "the control broke no session");
    }
}

async fn opens_whole(replicas: usize) {
    let mut scene = Scene::start(replicas).await;
    let pod = scene.users[0].pod.clone();
    let before = scene.rig.held(&pod).await;
    for n in 0..replicas {
        scene.rig.stop_replica(n, Signal::TERM).await;
    }
    for n in 0..replicas {
        scene.start_replica(n, Release::This).await;
    }
    let after = scene.rig.held(&pod).await;
    for field in ["podUid", "cause", "sessions", "sessionsAtStart"] {
        assert_eq!(after[field], before[field], "{field}");
    }
    assert_eq!(scene.rig.sessions().await, scene.users.len() as u64);
    scene.browse("after the upgrade").await;
    assert_eq!(scene.rig.sessions().await, scene.users.len() as u64);
    scene.run_control().await;
}

#[tokio::test]
#[ignore = "needs RELEASED_BIN"]
async fn an_embedded_store_of_format_1_opens_whole() {
    opens_whole(1).await;
}

#[tokio::test]
#[ignore = "needs RELEASED_BIN"]
async fn a_valkey_of_format_1_opens_whole() {
    opens_whole(2).await;
}

#[tokio::test]
#[ignore = "needs RELEASED_BIN"]
async fn two_releases_serve_side_by_side_and_a_rollback_keeps_the_sessions_and_the_listener() {
    let mut scene = Scene::start(2).await;
    let listeners = scene.listeners().await;
    assert!(listeners["configs"][0]["active_state"]["last_updated"].is_string(), "{listeners}");
    for (n, release, stage) in [
        (0, Release::This, "side by side"),
        (1, Release::This, "after the upgrade"),
        (0, Release::Released, "side by side again"),
        (1, Release::Released, "after the rollback"),
    ] {
        scene.rig.stop_replica(n, Signal::TERM).await;
        scene.start_replica(n, release).await;
        scene.browse(stage).await;
        assert_eq!(scene.listeners().await, listeners, "{stage}");
        if stage == "after the upgrade" {
            // The store gets sessions of a kind that the released program does not know.
            let mut talker = User::new(&scene.rig.client);
            talker.body = r#"{"id":"secret-body"}"#.into();
            let before = scene.rig.sessions().await;
            for _ in 0..8 {
                assert!(talker.is_served("/say").await);
            }
            assert_eq!(scene.rig.sessions().await, before + 1);
        }
    }
    scene.run_control().await;
}

#[tokio::test]
#[ignore = "needs RELEASED_BIN"]
async fn the_released_program_confirms_no_lease() {
    let mut rig = Rig::with_backends(PODS).await;
    let _valkey = rig.use_valkey().await;
    rig.write_services(BY_HEADER, 0..PODS);
    rig.start_replica(0).await;
    // The proxy asks either replica, and keeps this release's script, as a mesh does until the new leader has written.
    let mut bootstrap = rig.bootstrap(&[rig.replica(0), rig.replica(1)]).await;
    let of_first = rig.bootstrap(&[rig.replica(0)]).await["static_resources"]["clusters"].take();
    let clusters = bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().iter_mut();
    for (cluster, of_first) in clusters.zip(of_first.as_array().unwrap()).filter(|(it, _)| it["name"] != "drainkeeper")
    {
        *cluster = of_first.clone();
    }
    rig.start_envoy(&bootstrap.to_string()).await;
    rig.wait_until_asked().await;
    let session = Session::open(&rig.client, Kind::MintedHeader).await;
    wait_for_leases(&rig, &rig.client, &[&session]).await;

    rig.program = std::env::var("RELEASED_BIN").expect("RELEASED_BIN").into();
    rig.start_replica(1).await;
    rig.stop_replica(0, Signal::TERM).await;
    rig.wait_until_replica_asked(1).await;
    pause(TRUST.as_secs_f64()).await;
    assert!(!is_hit(&rig, &rig.client, &session).await);
}
