//! Sessions at a person's pace, through all setups at the same time.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep_until};

use crate::load::{Connection, Session, open_sessions};
use crate::meter::{Measured, Meter, print};
use crate::setups::{Kind, Setup};

pub const CONNECTIONS: usize = 32;
const SESSIONS: usize = 10_000;
/// The mean time between two requests of a session.
const PAUSE: Duration = Duration::from_secs(10);
/// By then, nearly every session has been through both workers.
const WARM_UP: Duration = Duration::from_secs(80);
/// Longer than a lease at the default `idle-timeout`.
const SECONDS: usize = 200;

pub async fn behind_a_plain_envoy(backends: &[SocketAddr]) {
    let setups = Setup::start_all(&[Kind::RingHash, Kind::Cached], 2, backends).await;
    let run = async |setup: &Setup| {
        measure(&setup.meter, &mut Connection::open_many(setup.listen, CONNECTIONS).await, SESSIONS).await
    };
    print("A person's pace", setups.iter().map(Setup::name), &join_all(setups.iter().map(run)).await);
}

pub async fn measure(meter: &Meter, connections: &mut [Connection], sessions: usize) -> Measured {
    let sessions = open_sessions(connections, sessions).await;
    send_for(connections, &sessions, WARM_UP).await;
    let length = Duration::from_secs(crate::setting("BENCH_SECONDS", SECONDS) as u64);
    let (usage, latencies) = meter.measure(send_for(connections, &sessions, length)).await;
    Measured { usage, requests: latencies.len(), latencies }
}

/// Requests arrive at random, each of a random session, on whichever connection has been idle longest.
async fn send_for(connections: &mut [Connection], sessions: &[Session], length: Duration) -> Vec<Duration> {
    let (next, end) = (&Cell::new(Instant::now()), Instant::now() + length);
    let client = async |connection: &mut Connection| {
        let mut times = Vec::new();
        while next.get() < end {
            let gap = PAUSE.mul_f64(-(1.0 - rand::random::<f64>()).ln() / sessions.len() as f64);
            sleep_until(next.replace(next.get() + gap)).await;
            let (mut session, start) = (sessions[rand::random_range(0..sessions.len())].clone(), Instant::now());
            assert!(connection.call("/use", &mut session).await, "a session broke");
            times.push(start.elapsed());
        }
        times
    };
    join_all(connections.iter_mut().map(client)).await.concat()
}
