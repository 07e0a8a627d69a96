//! Setups that take turns under as much load as they can serve.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;

use rand::seq::SliceRandom;

use crate::http2::Channel;
use crate::load::{CONNECTIONS, Connection, Session, drive, open_sessions};
use crate::meter::{Measured, Meter, print};
use crate::setups::{ALL, Kind, Setup};

const HOT_SESSIONS: usize = 100;
/// In one turn: with every connection busy, for the CPU time, and then one at a time, for the latency.
const BUSY_REQUESTS: usize = 2000;
const LONE_REQUESTS: usize = 300;
const DRAINED_SESSIONS: usize = 1000;

/// One setup's clients. Each request takes the session that has waited longest.
pub struct Clients<'a, C> {
    meter: &'a Meter,
    connections: Vec<C>,
    sessions: RefCell<VecDeque<Session>>,
}

impl<'a, C> Clients<'a, C> {
    pub fn new(meter: &'a Meter, connections: Vec<C>, sessions: Vec<Session>) -> Self {
        Self { meter, connections, sessions: RefCell::new(sessions.into()) }
    }

    async fn take_turn(&mut self, send: &impl AsyncFn(&mut C, &mut Session) -> bool, measured: &mut Measured) {
        let send = async |connection: &mut C, _| {
            let mut session = self.sessions.borrow_mut().pop_front().unwrap();
            let ok = send(connection, &mut session).await;
            self.sessions.borrow_mut().push_back(session);
            ok
        };
        measured.usage += self.meter.measure(drive(&mut self.connections, BUSY_REQUESTS, &send)).await.0;
        measured.requests += BUSY_REQUESTS;
        measured.latencies.extend(drive(&mut self.connections[..1], LONE_REQUESTS, &send).await);
    }
}

/// The setups go in a shuffled order, after two turns each to warm up.
pub async fn take_turns<C>(
    clients: &mut [Clients<'_, C>],
    send: impl AsyncFn(&mut C, &mut Session) -> bool,
) -> Vec<Measured> {
    let (mut measured, mut order): (Vec<Measured>, Vec<usize>) =
        (0..clients.len()).map(|n| (Measured::default(), n)).unzip();
    for turn in -2..crate::setting("BENCH_TURNS", 20) as isize {
        order.shuffle(&mut rand::rng());
        for &n in &order {
            let mut unused = Measured::default();
            clients[n].take_turn(&send, if turn < 0 { &mut unused } else { &mut measured[n] }).await;
        }
    }
    measured
}

async fn with_hot_sessions(setups: &[Setup]) -> Vec<Clients<'_, Connection>> {
    let mut clients = Vec::new();
    for setup in setups {
        let mut connections = Connection::open_many(setup.listen, CONNECTIONS).await;
        let sessions = open_sessions(&mut connections, HOT_SESSIONS).await;
        clients.push(Clients::new(&setup.meter, connections, sessions));
    }
    clients
}

fn report(title: &str, setups: &[Setup], measured: &[Measured]) {
    print(title, setups.iter().map(Setup::name), measured);
}

pub async fn busy_sessions(backends: &[SocketAddr]) {
    let setups = Setup::start_all(&ALL, 1, backends).await;
    let mut clients = with_hot_sessions(&setups).await;
    let measured = take_turns(&mut clients, async |connection, session| connection.call("/use", session).await).await;
    report("Busy sessions", &setups, &measured);
    println!("\nBroken of {DRAINED_SESSIONS} sessions, after one backend is drained:");
    for (setup, Clients { connections, .. }) in setups.iter().zip(&mut clients) {
        let (sessions, mut broken) = (open_sessions(connections, DRAINED_SESSIONS).await, 0);
        setup.drain().await;
        for mut session in sessions {
            broken += usize::from(!connections[0].call("/use", &mut session).await);
        }
        println!("  {}: {broken}", setup.name());
    }
}

pub async fn new_sessions(backends: &[SocketAddr]) {
    let setups =
        Setup::start_all(&[Kind::RingHash, Kind::Cookie, Kind::HaProxy, Kind::Cached, Kind::Uncached], 1, backends)
            .await;
    let open = async |connection: &mut Connection, _: &mut Session| connection.call("/open", &mut Session::new()).await;
    report("New sessions", &setups, &take_turns(&mut with_hot_sessions(&setups).await, open).await);
}

pub async fn changing_cookies(backends: &[SocketAddr]) {
    let setups = Setup::start_all(&[Kind::RingHash, Kind::ByCookie], 1, backends).await;
    let rotate = async |connection: &mut Connection, session: &mut Session| connection.call("/rotate", session).await;
    let measured = take_turns(&mut with_hot_sessions(&setups).await, rotate).await;
    report("A cookie that changes on every answer", &setups, &measured);
}

pub async fn grpc_calls(backends: &[SocketAddr]) {
    let (setups, mut clients) = (Setup::start_all(&[Kind::RingHash, Kind::Cached], 1, backends).await, Vec::new());
    for setup in &setups {
        let sessions = (0..HOT_SESSIONS).map(|_| Session::new()).collect();
        clients.push(Clients::new(&setup.meter, vec![Channel::open(setup.listen).await; CONNECTIONS], sessions));
    }
    let measured = take_turns(&mut clients, async |channel, session| channel.call(session).await).await;
    report("gRPC unary calls", &setups, &measured);
}
