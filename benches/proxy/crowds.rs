//! The running program with a million sessions, and with the check-ins of thousands of workers.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use drainkeeper::envoy::cache::owner_field;
use futures::future::join_all;
use http::Request;
use tokio::time::{Instant, sleep, sleep_until};

use crate::http2::Channel;
use crate::load::{CONNECTIONS, Connection, Session, drive, field};
use crate::meter::{Measured, print};
use crate::setups::{Kind, Setup};
use crate::turns::{Clients, take_turns};

const SIZES: [usize; 2] = [10_000, 1_000_000];
const WORKERS: usize = 5000;
const CHECK_IN_EVERY: Duration = Duration::from_secs(4);
const ROUNDS: u32 = 8;
const PODS: usize = 20;
const LEASES: usize = 50_000;
const RENEWALS_PER_CHECK_IN: usize = 5;
/// For a replica to have shared the uses that it has batched, and for its first leases to be confirmed.
const SETTLE: Duration = Duration::from_secs(20);

/// Makes the sessions `0..count`, as proxies do that report an exchange. `on_grant` is given each answer.
async fn fill(setup: &Setup, backends: &[SocketAddr], count: usize, on_grant: impl Fn(&str)) {
    let tell = async |connection: &mut Connection, id: usize| {
        let owner = owner_field(backends[id % backends.len()]);
        let request = format!(":method: GET\n:path: /\nx-session-id: {id:032x}");
        let body = format!("x-dk-service: outbound|0||chat|chat\nx-dk-owner: {owner}\n{request}\n\n:status: 200");
        let head = format!("POST /proxy/v1/tell HTTP/1.1\r\nhost: drainkeeper\r\ncontent-length: {}", body.len());
        field(&connection.exchange(&format!("{head}\r\n\r\n{body}")).await, "x-dk-owner").map(&on_grant).is_some()
    };
    drive(&mut Connection::open_many(setup.server, 64).await, count, tell).await;
    assert_eq!(setup.meter.metric("sessions_live").await, count as f64);
}

fn resident_bytes(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}

/// No cache holds a million sessions, so it is off for both sizes, and every request reaches the table.
pub async fn a_million_sessions(backends: &[SocketAddr]) {
    let (mut setups, mut clients) = (Vec::new(), Vec::new());
    for _ in SIZES {
        setups.push(Setup::start(Kind::Uncached, 1, backends).await);
    }
    let resident = || [0, 1].map(|process| resident_bytes(setups[1].meter.behind[process]));
    let before = resident();
    for (setup, size) in setups.iter().zip(SIZES) {
        fill(setup, backends, size, |_| {}).await;
        let sessions = (0..100_000).map(|_| Session::with_id(rand::random_range(0..size) as u128)).collect();
        clients.push(Clients::new(&setup.meter, Connection::open_many(setup.listen, CONNECTIONS).await, sessions));
    }
    let measured = take_turns(&mut clients, async |connection, session| connection.call("/", session).await).await;
    print("A request of a random session", ["10,000 sessions", "1,000,000 sessions"], &measured);
    let [coordinator, store] = [0, 1].map(|process| (resident()[process] - before[process]) / SIZES[1]);
    println!("\nResident bytes for each of 1,000,000 sessions: {coordinator} in the coordinator, {store} in Valkey.");
}

/// The peer is a health check, the cheapest request that a proxy makes, from the same connections at the same rate.
pub async fn check_ins() {
    let backends = join_all([(); PODS].map(|()| crate::load::backend())).await;
    let (setup, leases) = (Setup::start(Kind::Cached, 1, &backends).await, RefCell::new(Vec::new()));
    let note_lease = |grant: &str| {
        let (pod, renewal) = grant.split(' ').nth(1).and_then(|lease| lease.split_once(':')).expect("a lease");
        leases.borrow_mut().push((pod.to_owned(), renewal.to_owned()));
    };
    fill(&setup, &backends, LEASES, note_lease).await;
    let leases = leases.into_inner();
    let pods: std::collections::BTreeSet<&String> = leases.iter().map(|(pod, _)| pod).collect();
    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        workers.push(Channel::open(setup.server).await);
        assert!(health_check(workers.last_mut().unwrap()).await);
    }
    sleep(SETTLE).await;

    let check_in = async |worker: &mut Channel| {
        let used: Vec<_> = (0..RENEWALS_PER_CHECK_IN).map(|_| &leases[rand::random_range(0..LEASES)]).collect();
        let mut body = String::new();
        for pod in &pods {
            body += &format!("{pod} {}\n", CHECK_IN_EVERY.as_millis());
            used.iter().filter(|(of, _)| of == *pod).for_each(|(_, renewal)| body += &format!("{renewal}\n"));
        }
        let request = Request::post("http://drainkeeper/proxy/v2/check-in").body(()).unwrap();
        worker.send(request, body.into()).await.is_some_and(|(void, _)| void == b"void\n")
    };
    let measured =
        [every_round(&setup, &mut workers, health_check).await, every_round(&setup, &mut workers, check_in).await];
    print(&format!("{WORKERS} workers"), ["A health check", "A check-in"], &measured);
    let cores = measured[1].usage.cpu() / (CHECK_IN_EVERY * ROUNDS).as_micros() as f64;
    println!("\nTheir check-ins take {cores:.2} of a core.");
}

async fn health_check(worker: &mut Channel) -> bool {
    worker.send(Request::get("http://drainkeeper/proxy/v1/health").body(()).unwrap(), Bytes::new()).await.is_some()
}

async fn every_round(setup: &Setup, workers: &mut [Channel], send: impl AsyncFn(&mut Channel) -> bool) -> Measured {
    let (start, send) = (Instant::now(), &send);
    let run = async |worker: &mut Channel| {
        let (first, mut times) = (start + CHECK_IN_EVERY.mul_f64(rand::random()), Vec::new());
        for round in 0..ROUNDS {
            sleep_until(first + CHECK_IN_EVERY * round).await;
            let sent = Instant::now();
            assert!(send(worker).await, "a request failed, or a lease was void");
            times.push(sent.elapsed());
        }
        times
    };
    let (usage, times) = setup.meter.measure(join_all(workers.iter_mut().map(run))).await;
    let latencies = times.concat();
    Measured { usage, requests: latencies.len(), latencies }
}
