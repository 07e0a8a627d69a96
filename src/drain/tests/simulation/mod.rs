//! Real replicas on a virtual clock, between models of Valkey, of the proxies and of an application, under faults that a
//! seed chooses. [`oracle`] says what must hold after every step, and [`healing`] what must hold at the end.
//!
//! `SIM_SEEDS` seeds run, from `SIM_FIRST_SEED` on. `SIM_DAYS`, which may be a fraction, is how long the faults go on.

mod call;
mod clients;
mod excuses;
mod faults;
mod healing;
mod leases;
mod oracle;
mod plan;
mod pods;
mod proxy;
pub(super) mod replica;
mod requests;
mod streams;
pub(super) mod valkey;
pub(super) mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::StdRng;

use self::clients::Session;
use self::excuses::Signs;
use self::faults::{FaultType, Repair};
use self::plan::{Plan, Sabotage};
use self::pods::Pod;
use self::proxy::Proxy;
use self::replica::Replica;
use self::requests::Request;
use self::valkey::Valkey;
use crate::session::time::Time;

/// Between them, these have every type of fault.
const SEEDS: u64 = 6;
const STEP: Duration = Duration::from_millis(250);
const START: Time = Time(1_800_000_000_000);

type Counts = BTreeMap<String, u64>;

/// The true time, which no replica can read.
#[derive(Clone)]
pub(super) struct TrueTime(Arc<AtomicU64>);

struct Sim {
    plan: Plan,
    random: StdRng,
    now: Time,
    time: TrueTime,
    /// Numbers the replicas, the pods and the sessions.
    serial: u32,
    store: Arc<Mutex<Valkey>>,
    replicas: BTreeMap<u32, Replica>,
    proxies: Vec<Proxy>,
    pods: BTreeMap<u32, Pod>,
    /// Since when every replica has known of each pod's drain.
    drain_known_since: BTreeMap<u32, Time>,
    sessions: BTreeMap<u32, Session>,
    requests: Vec<Request>,
    repairs: Vec<(Time, Repair)>,
    signs: Signs,
    counts: Counts,
    /// What has happened, each line with its session if it is about one.
    history: Vec<(Time, Option<u32>, String)>,
    violation: Option<(Option<u32>, String)>,
}

impl TrueTime {
    pub fn start() -> Self {
        Self(Arc::new(START.0.into()))
    }

    pub fn now(&self) -> Time {
        Time(self.0.load(Ordering::Relaxed))
    }

    pub fn step(&self) -> Time {
        self.0.store((self.now() + STEP).0, Ordering::Relaxed);
        self.now()
    }
}

impl Sim {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let (plan, time) = (Plan::draw(seed, &mut random), TrueTime::start());
        let proxies = (0..3).map(|_| Proxy::default()).collect();
        let (serial, store, replicas, pods, sessions, requests) = Default::default();
        let (repairs, signs, counts, history, violation) = Default::default();
        Self {
            plan,
            random,
            now: START,
            time,
            serial,
            store,
            replicas,
            proxies,
            pods,
            drain_known_since: BTreeMap::new(),
            sessions,
            requests,
            repairs,
            signs,
            counts,
            history,
            violation,
        }
    }

    /// The error is the first violation, and then what led to it.
    fn run(mut self, length: Duration) -> Result<Counts, String> {
        (0..self.plan.replicas).for_each(|_| self.start_replica());
        (0..3).for_each(|_| self.add_pod());
        self.run_for(Duration::from_secs(5), |_| {});
        self.run_for(length, |sim| {
            sim.cause_faults();
            sim.replace_pods();
            sim.send_requests();
        });
        self.check_healing();
        let Some((session, violation)) = &self.violation else { return Ok(self.counts) };
        let history = self.history.iter().filter(|(_, about, _)| about.is_none() || about == session);
        let lines: Vec<String> =
            history.map(|(at, _, line)| format!("{:9.2} {line}", at.since(START).as_secs_f64())).collect();
        Err(format!("{violation}\n{:?}\n{}", self.plan, lines[lines.len().saturating_sub(200)..].join("\n")))
    }

    fn run_for(&mut self, length: Duration, mut act: impl FnMut(&mut Self)) {
        let end = self.now + length;
        while self.now < end && self.violation.is_none() {
            self.now = self.time.step();
            self.make_repairs();
            self.run_replicas();
            self.check_releases();
            self.note_known_drains();
            self.run_proxies();
            act(self);
            self.advance_requests();
            self.run_hooks();
            if self.now.0.is_multiple_of(1000) {
                self.watch_signs();
            }
            self.check_releases();
        }
    }

    fn next_number(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    fn record(&mut self, session: Option<u32>, line: String) {
        if self.violation.is_none() {
            self.history.push((self.now, session, line));
        }
    }

    fn fail(&mut self, session: Option<u32>, violation: String) {
        self.record(None, violation.clone());
        self.violation.get_or_insert((session, violation));
    }
}

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn the_promises_hold_in_a_simulation_of_drains_and_faults() {
    let (first, seeds) = (setting("SIM_FIRST_SEED").unwrap_or(0), setting("SIM_SEEDS").unwrap_or(SEEDS));
    let length = Duration::from_secs_f64(setting("SIM_DAYS").unwrap_or(0.004) * 86_400.0);
    let (next, counts, failures) = (AtomicU64::new(first), Mutex::new(Counts::new()), Mutex::new(BTreeMap::new()));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|n| *n < first + seeds) {
            match Sim::new(seed).run(length) {
                Ok(seen) => seen.into_iter().for_each(|(what, count)| *counts.lock().entry(what).or_default() += count),
                Err(failure) => {
                    println!("seed {seed}: {}", failure.lines().next().unwrap_or_default());
                    failures.lock().insert(seed, failure);
                }
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let (counts, failures) = (counts.into_inner(), failures.into_inner());
    println!("{counts:#?}");
    if let Some((seed, failure)) = failures.first_key_value() {
        panic!("{} of {seeds} seeds failed; the first is SIM_FIRST_SEED={seed} SIM_SEEDS=1: {failure}", failures.len());
    }
    let faults = FaultType::ALL.map(|fault| format!("fault: {fault:?}"));
    let events = ["released: SessionsEnded", "requests to a draining pod", "cache hits", "missed requests handed over"];
    let events = events.into_iter().chain(["hits by a lease", "leases renewed", "leases void with their pod"]);
    for expected in faults.iter().map(String::as_str).chain(events).filter(|_| first == 0 && seeds >= SEEDS) {
        assert!(counts.contains_key(expected), "no seed had this: {expected}");
    }
}

#[test]
fn a_replica_that_is_cut_off_stops_waiting_for_anothers_first_answer() {
    Sim::new(136).run(Duration::from_secs(120)).unwrap();
}

#[test]
fn a_simulation_repeats_exactly() {
    let run = || Sim::new(1).run(Duration::from_secs(60));
    assert_eq!(run(), run());
}

#[test]
fn the_simulation_notices_a_broken_session_and_an_early_release() {
    let sabotages = [
        (Sabotage::IgnorePins, "left pod"),
        (Sabotage::ReleaseAtOnce, "released early"),
        (Sabotage::SkipCheckIns, "routed by a lease"),
    ];
    for (sabotage, expected) in sabotages {
        let mut sim = Sim::new(0);
        (sim.plan.sabotage, sim.plan.faults) = (Some(sabotage), Vec::new());
        (sim.plan.has_cache, sim.plan.leases_per_idle_timeout) = (true, 2);
        let failure = sim.run(Duration::from_secs(600)).unwrap_err();
        assert!(failure.lines().next().unwrap().contains(expected), "{failure}");
    }
}
