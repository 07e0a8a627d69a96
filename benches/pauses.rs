//! The longest that a request waits for the core while it does a long job on a million sessions, beside the longest
//! while it does none. `docs/performance.md` has the method.

use std::net::{SocketAddr, TcpListener};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use drainkeeper::drain::exchange::Upstream;
use drainkeeper::drain::fleet::{Fleet, Policy};
use drainkeeper::drain::model::{Health, Membership, Name, PodSpec, ServiceSpec};
use drainkeeper::drain::placement::{Route, Target};
use drainkeeper::session::message::Headers;
use drainkeeper::session::settings::Settings;
use drainkeeper::session::time::Time;
use drainkeeper::store::keeper::Keeper;
use drainkeeper::store::valkey;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;

const SESSIONS: usize = 1_000_000;
const PODS: u8 = 10;

fn name() -> Name {
    Name::new("", "shop")
}

fn service(session: &str, idle_timeout: &str) -> ServiceSpec {
    let mut settings = Settings::default();
    settings.set("session", session).unwrap();
    settings.set("idle-timeout", idle_timeout).unwrap();
    ServiceSpec { name: name(), settings, ..Default::default() }
}

fn pod(n: u8) -> PodSpec {
    let membership =
        Membership { addresses: [(0, SocketAddr::from(([10, 0, 0, n], 80)))].into(), ..Default::default() };
    PodSpec {
        uid: format!("{n:036}").as_str().into(),
        name: Name::new("", format!("shop-{n}")),
        health: Health::Ready,
        started: None,
        stateful: false,
        hook: None,
        deletion: None,
        services: [(name(), membership)].into(),
    }
}

/// All that the core does for one request.
fn request(fleet: &mut Fleet, session: usize, now: Time) {
    let request = Headers::from_iter([(":method", "GET"), ("x-session-id", &format!("{session:032x}"))]);
    let mut exchange = fleet.request(&Target { service: name(), ..Default::default() }, request, now).unwrap();
    let (Route::Pinned(_, address) | Route::Placed(_, address)) = exchange.route else { panic!("it has no pod") };
    let upstream = Upstream { pod: Some(address), proxy: None };
    fleet.response(&mut exchange, upstream, &Headers::from_iter([(":status", "200")]), now);
    fleet.finish(&mut exchange, now);
}

fn sessions(keeper: &Keeper) -> usize {
    keeper.read(|fleet, _| fleet.service(&name()).unwrap().table.total())
}

async fn start_replica(port: u16, tasks: &mut JoinSet<anyhow::Result<()>>) -> Keeper {
    let address = format!("valkey://127.0.0.1:{port}").parse().unwrap();
    let (keeper, link) =
        valkey::open(address, Policy { max_sessions: 2 * SESSIONS, ..Policy::default() }).await.unwrap();
    tasks.spawn(link);
    tasks.spawn(keeper.clone().keep_time());
    keeper
}

async fn ask_store(port: u16, command: &[&str]) -> redis::Value {
    let client = redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap();
    let mut connection = client.get_multiplexed_async_connection().await.unwrap();
    redis::cmd(command[0]).arg(&command[1..]).query_async(&mut connection).await.unwrap()
}

async fn until_stored(port: u16, count: usize) {
    while !matches!(ask_store(port, &["HLEN", "{drainkeeper}:records"]).await, redis::Value::Int(n) if n as usize >= count)
    {
        sleep(Duration::from_millis(200)).await;
    }
}

/// Sends a request every millisecond while `job` runs. Returns the longest that one took, and how long the job did.
async fn longest_pause(keeper: &Keeper, job: impl Future<Output = ()>) -> (Duration, Duration) {
    let (is_done, keeper, began) = (Arc::new(AtomicBool::new(false)), keeper.clone(), Instant::now());
    let stop = is_done.clone();
    let probe = std::thread::spawn(move || {
        let mut longest = Duration::ZERO;
        while !stop.load(Ordering::Relaxed) {
            let began = Instant::now();
            keeper.update(|fleet, now| request(fleet, 0, now));
            longest = longest.max(began.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        longest
    });
    job.await;
    is_done.store(true, Ordering::Relaxed);
    (probe.join().unwrap(), began.elapsed())
}

#[tokio::main]
async fn main() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let found = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/conda-tool"))
        .arg("valkey-server")
        .output()
        .await
        .unwrap();
    let mut server = Command::new(str::from_utf8(&found.stdout).unwrap().trim());
    server.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
    let _server = server.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();

    let mut tasks = JoinSet::new();
    let keeper = start_replica(port, &mut tasks).await;
    keeper.update(|fleet, now| {
        fleet.apply_service(service("header:x-session-id", "2h"));
        (0..PODS).for_each(|n| fleet.apply_pod(pod(n), now));
    });
    let open_sessions = async {
        for first in (0..SESSIONS).step_by(50) {
            keeper
                .update_durably(|fleet, now| (first..first + 50).for_each(|session| request(fleet, session, now)))
                .await;
        }
        until_stored(port, SESSIONS).await;
    };
    let growth = longest_pause(&keeper, open_sessions).await;
    assert_eq!(sessions(&keeper), SESSIONS);

    let idle = longest_pause(&keeper, sleep(Duration::from_secs(10))).await;
    let show = |job: &str, (pause, length): (Duration, Duration)| {
        println!(
            "{job}: longest pause {pause:.1?} in {length:.0?}, {:.1}x that with no job",
            pause.div_duration_f64(idle.0)
        );
    };
    show("no job", idle);
    show("the table grows to a million", growth);

    let change_settings = async {
        keeper.update(|fleet, _| fleet.apply_service(service("header:x-session-id, cookie:sid", "3h")));
        sleep(Duration::from_secs(3)).await;
    };
    show("a change of settings", longest_pause(&keeper, change_settings).await);

    let refill = async {
        ask_store(port, &["FLUSHALL", "ASYNC"]).await;
        until_stored(port, SESSIONS).await;
    };
    show("an emptied store is refilled", longest_pause(&keeper, refill).await);

    let mut second = None;
    let start = async { second = Some(start_replica(port, &mut tasks).await) };
    show("a second replica starts", longest_pause(&keeper, start).await);
    assert_eq!(second.as_ref().map(sessions), Some(SESSIONS));

    let expire = async {
        for replica in second.iter().chain([&keeper]) {
            replica.update(|fleet, _| fleet.apply_service(service("header:x-session-id, cookie:sid", "5s")));
        }
        while sessions(&keeper) > 1 {
            sleep(Duration::from_millis(200)).await;
        }
    };
    show("all sessions expire", longest_pause(&keeper, expire).await);
}
