//! A real keeper and a real link, with the clock and the scheduler of the simulation.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use rand::RngExt;

use super::wire::{Connection, Wire};
use super::{Sim, TrueTime};
use crate::drain::exchange::Exchange;
use crate::drain::fleet::Policy;
use crate::drain::tests::chat;
use crate::session::id::HashKey;
use crate::session::time::Time;
use crate::store::clock::Clock;
use crate::store::keeper::Keeper;
use crate::store::link::{Link, Loaded};
use crate::store::shared::Table;

pub struct VirtualClock {
    time: TrueTime,
    skew_ms: i64,
    /// By how much the system's clock has been stepped since the replica started.
    pub step_ms: AtomicI64,
}

pub struct Replica {
    pub keeper: Keeper,
    pub clock: Arc<VirtualClock>,
    pub wire: Arc<Mutex<Wire>>,
    /// The link between two of its steps, or else the step that waits for the store.
    link: Option<Box<Link<Connection>>>,
    step: Option<LocalBoxFuture<'static, Box<Link<Connection>>>>,
    pub is_paused: bool,
    pub has_lagging_watch: bool,
    /// The pods whose latest state its watch has yet to show.
    pub unshown: BTreeSet<u32>,
    pub shown: BTreeSet<u32>,
    /// When it last could not run, or could not follow the log.
    pub last_trouble: Time,
    /// For the oracle: whether what it learnt last found no room in its table, and whether another session made room.
    pub was_full: (bool, bool),
    /// That count, when it was last looked at.
    pub landed_elsewhere: u64,
    pub behind_since: Option<Time>,
    /// Requests whose proxy has gone on without it, and when it will notice.
    pub orphans: Vec<(Time, Exchange)>,
}

impl Clock for VirtualClock {
    fn now(&self) -> Time {
        Time(self.time.now().0.saturating_add_signed(self.skew_ms))
    }

    fn wall(&self) -> Time {
        Time(self.now().0.saturating_add_signed(self.step_ms.load(Ordering::Relaxed)))
    }
}

impl Replica {
    /// `seed` names the replica, and makes the key of its table if the store has none.
    pub fn start(mut connection: Connection, policy: Policy, skew_ms: i64, seed: u64) -> Self {
        let (wire, now) = (connection.wire.clone(), connection.time.now());
        let clock = Arc::new(VirtualClock { time: connection.time.clone(), skew_ms, step_ms: 0.into() });
        let table = Table { key: HashKey(blake3::hash(&seed.to_be_bytes()).into()), born: clock.now() };
        let loaded = Loaded::from_store(&mut connection, &table).now_or_never().unwrap().unwrap();
        let mut link = Link::new(connection, "simulated".into(), loaded, policy, clock.clone(), seed);
        link.load_sessions().now_or_never().unwrap().unwrap();
        let (step, is_paused, has_lagging_watch, unshown, behind_since, orphans) = Default::default();
        let mut replica = Self {
            keeper: link.keeper().clone(),
            clock,
            wire,
            link: Some(Box::new(link)),
            step,
            is_paused,
            has_lagging_watch,
            unshown,
            shown: BTreeSet::new(),
            last_trouble: now,
            was_full: (false, false),
            landed_elsewhere: 0,
            behind_since,
            orphans,
        };
        replica.sync();
        replica
    }

    /// Writes what has queued up and reads the log. Returns false if the store has not answered that at once.
    pub fn sync(&mut self) -> bool {
        if !self.poll_step() {
            return false;
        }
        let mut link = self.link.take().unwrap();
        self.step = Some(Box::pin(async move {
            link.step(Duration::ZERO).await;
            link
        }));
        self.poll_step() && !self.keeper.store_failed()
    }

    /// As `Keeper::try_to_catch_up`.
    pub fn catch_up(&mut self) -> bool {
        self.keeper.can_catch_up() && self.sync()
    }

    /// What its health check says.
    pub fn is_degraded(&self) -> bool {
        self.keeper.read(|fleet, now| fleet.is_behind(now)) || self.keeper.stopping().is_cancelled()
    }

    /// Whether it has run and followed the log for long enough to have shared all that it knows.
    pub fn is_in_step(&self, now: Time) -> bool {
        now >= self.last_trouble + Duration::from_secs(2) && !self.is_paused && self.wire.lock().trouble.is_none()
    }

    pub fn table(&self) -> HashKey {
        self.keeper.read(|fleet, _| fleet.key().clone())
    }

    pub fn sessions(&self) -> usize {
        self.keeper.read(|fleet, _| fleet.service(&chat()).map_or(0, |service| service.table.total()))
    }

    pub fn run(&mut self, now: Time) {
        for (_, mut exchange) in self.orphans.extract_if(.., |(at, _)| now >= *at) {
            self.keeper.update(|fleet, now| fleet.abandon(&mut exchange, now));
        }
        while self.keeper.tick() {}
        if !self.sync() {
            self.last_trouble = now;
        }
        let is_behind = self.keeper.read(|fleet, now| fleet.is_behind(now) && fleet.replicas() > 1);
        self.behind_since = is_behind.then(|| self.behind_since.unwrap_or(now));
    }

    /// Returns whether the link is between two steps.
    fn poll_step(&mut self) -> bool {
        if let Some(step) = &mut self.step
            && let Poll::Ready(link) = step.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            (self.link, self.step) = (Some(link), None);
        }
        self.step.is_none()
    }
}

impl Sim {
    pub(super) fn start_replica(&mut self) {
        let (number, skew) = (self.next_number(), self.plan.skew.as_millis() as i64);
        let skew_ms = self.random.random_range(-skew..=skew);
        let connection = Connection { store: self.store.clone(), wire: Arc::default(), time: self.time.clone() };
        let replica = Replica::start(connection, self.plan.policy(), skew_ms, self.random.random());
        replica.keeper.update(|fleet, now| {
            fleet.set_leases_per_idle_timeout(self.plan.leases_per_idle_timeout);
            // Its start has counted every session as used for a lease of the real length.
            fleet.touch_all(now);
        });
        self.replicas.insert(number, replica);
        self.record(None, format!("replica {number} starts, with a skew of {skew_ms} ms"));
        self.list_pods(number);
    }

    pub(super) fn run_replicas(&mut self) {
        self.show_pods();
        for replica in self.replicas.values_mut() {
            if replica.is_paused {
                replica.last_trouble = self.now;
            } else {
                replica.run(self.now);
            }
        }
    }

    pub(super) fn running_replicas(&self) -> impl Iterator<Item = (u32, &Replica)> {
        self.replicas.iter().filter(|(_, replica)| !replica.is_paused).map(|(number, replica)| (*number, replica))
    }
}
