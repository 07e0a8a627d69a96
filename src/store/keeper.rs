//! The one fleet that every server and controller shares, with its clock and its way to the store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::clock::{Clock, SystemClock, wall_time};
use super::journal::{self, Journal, Writer};
use super::{Contents, StoredRecords};
use crate::drain::faults::{Fault, FaultKind};
use crate::drain::fleet::{Fleet, Policy};
use crate::drain::lease_board::{LeaseBoard, LeasedPod, Void};
use crate::drain::model::Name;
use crate::drain::output::{Change, Notice};
use crate::drain::record::Record;
use crate::session::id::{PodUid, SessionId};
use crate::session::time::Time;
use crate::timing::{STALL, WRITE_PATIENCE};

const TICK: Duration = Duration::from_millis(50);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
/// The system's clock has been stepped if it is further than this from the fleet's.
const LEAST_CLOCK_STEP: Duration = Duration::from_secs(2);

/// The system's clock. The fleet has its own, which is monotonic.
pub fn now() -> Time {
    wall_time()
}

#[derive(Clone)]
pub struct Keeper(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    lease_board: Arc<LeaseBoard>,
    store: Option<Writer>,
    /// This process, among the replicas.
    id: String,
    replicated: bool,
    clock: Arc<dyn Clock>,
    stopping: CancellationToken,
}

struct State {
    fleet: Fleet,
    last_active: Time,
    /// When the previous process on this store stopped, until this one serves.
    down_since: Option<Time>,
    has_left: bool,
    followers: Vec<mpsc::UnboundedSender<Arc<Update>>>,
}

/// What one step changed.
#[derive(Debug)]
pub struct Update {
    pub services: BTreeSet<Name>,
    pub pods: BTreeSet<PodUid>,
    pub notices: Vec<Notice>,
    /// A service came, went or changed, and not only its endpoints.
    pub settings_changed: bool,
}

impl Keeper {
    pub fn in_memory(policy: Policy) -> Self {
        Self::new(policy, StoredRecords::from(Contents::empty()), None, Arc::new(SystemClock::start()), rand::random())
    }

    /// The journal is for the store that had `contents`.
    pub fn stored(policy: Policy, contents: Contents) -> (Self, Journal) {
        Self::with_records(policy, StoredRecords::from(contents))
    }

    pub(crate) fn with_records(
        policy: Policy,
        contents: StoredRecords<impl IntoIterator<Item = Record>>,
    ) -> (Self, Journal) {
        let (writer, journal) = journal::channel();
        (Self::new(policy, contents, Some(writer), Arc::new(SystemClock::start()), rand::random()), journal)
    }

    /// `seed` is a random number, which names the replica.
    pub(crate) fn new(
        policy: Policy,
        contents: StoredRecords<impl IntoIterator<Item = Record>>,
        store: Option<Writer>,
        clock: Arc<dyn Clock>,
        seed: u64,
    ) -> Self {
        let (mut fleet, start) = (Fleet::new(policy, contents.key), clock.now());
        fleet.set_nonce(seed);
        contents.records.into_iter().for_each(|record| fleet.load_record(record, start));
        if let Some(since) = contents.alive {
            fleet.note_gap(since, start);
        }
        let lease_board = fleet.lease_board().clone();
        let state = State {
            fleet,
            last_active: clock.now(),
            down_since: contents.alive,
            has_left: false,
            followers: Vec::new(),
        };
        let (id, stopping) = (format!("{seed:016x}"), CancellationToken::new());
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            lease_board,
            store,
            id,
            replicated: policy.shared,
            clock,
            stopping,
        }))
    }

    /// Adds more of what the store held at the start, before this replica serves.
    pub(crate) fn load(&self, records: Vec<Record>) {
        let (mut state, now) = (self.0.state.lock(), self.now());
        records.into_iter().for_each(|record| state.fleet.load_record(record, now));
        state.last_active = self.now();
    }

    /// The fleet's time.
    pub(crate) fn now(&self) -> Time {
        self.0.clock.now()
    }

    /// Cancelled once this replica wants proxies to use another.
    pub(crate) fn stopping(&self) -> &CancellationToken {
        &self.0.stopping
    }

    pub(crate) fn is_replicated(&self) -> bool {
        self.0.replicated
    }

    pub(crate) fn has_left(&self) -> bool {
        self.0.stopping.is_cancelled() && self.0.state.lock().has_left
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Differs between two processes unless the second has the first one's sessions.
    pub fn table_id(&self) -> String {
        self.read(|fleet, _| SessionId::new("table").map(|id| fleet.key().hash(&id).to_string()).unwrap_or_default())
    }

    pub fn store_failed(&self) -> bool {
        self.0.store.as_ref().is_some_and(Writer::has_failed)
    }

    /// Whether other replicas may know what this one does not yet.
    pub fn can_catch_up(&self) -> bool {
        self.0.replicated && !self.store_failed()
    }

    /// Answers a worker's check-in, without the fleet's lock.
    pub(crate) fn check_in(&self, leased: Vec<LeasedPod>) -> Option<Void> {
        self.0.lease_board.check_in(leased, self.now())
    }

    pub fn read<T>(&self, look: impl FnOnce(&Fleet, Time) -> T) -> T {
        look(&self.0.state.lock().fleet, self.now())
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        self.step(change, drop).0
    }

    /// As `update`, for one batch of a long job. Whoever is waiting for the lock gets it before the next batch.
    pub(crate) fn update_fairly<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        self.step(change, MutexGuard::unlock_fair).0
    }

    /// As `update`, and returns once the store has what changed.
    pub async fn update_durably<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        self.update_durably_if(|fleet, now| (change(fleet, now), true)).await
    }

    /// As `update_durably` if `change` also returns true, and else as `update`.
    pub(crate) async fn update_durably_if<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> (T, bool)) -> T {
        let ((result, must_wait), written) = self.step(change, drop);
        if let Some(written) = written.filter(|_| must_wait && !self.store_failed()) {
            let _ = tokio::time::timeout(WRITE_PATIENCE, written).await;
        }
        result
    }

    /// Returns once the fleet has all that the other replicas have stored so far.
    pub async fn catch_up(&self) {
        self.try_to_catch_up().await;
    }

    /// As `catch_up`. Returns false if the store did not answer in time.
    pub(crate) async fn try_to_catch_up(&self) -> bool {
        if let Some(store) = self.0.store.as_ref().filter(|_| self.can_catch_up()) {
            return tokio::time::timeout(WRITE_PATIENCE, store.write(Vec::new())).await.is_ok() && !self.store_failed();
        }
        !self.0.replicated
    }

    pub fn follow(&self) -> mpsc::UnboundedReceiver<Arc<Update>> {
        let (sender, updates) = mpsc::unbounded_channel();
        self.0.state.lock().followers.push(sender);
        updates
    }

    /// Queues this replica's heartbeat, behind every change that it takes into account.
    pub fn beat(&self) {
        let state = self.0.state.lock();
        if let Some(store) = self.0.store.as_ref().filter(|_| !state.has_left) {
            store.write_records(vec![state.fleet.heartbeat(&self.0.id, self.now())]);
        }
    }

    /// Lets time act, for ever. Start it when proxies can reach this process.
    pub async fn keep_time(self) -> anyhow::Result<()> {
        let down_since = self.0.state.lock().down_since.take();
        if let Some(since) = down_since {
            self.update(|fleet, now| fleet.note_gap(since, now));
        }
        let mut known = Vec::new();
        loop {
            while self.tick() {
                tokio::task::yield_now().await;
            }
            let faults = self.read(|fleet, now| fleet.faults(now));
            log_changes(&known, &faults);
            known = faults;
            tokio::time::sleep(TICK).await;
        }
    }

    /// Lets time act on the drains and on one batch of sessions. Returns whether more are due.
    pub(crate) fn tick(&self) -> bool {
        let (now, wall) = (self.now(), self.0.clock.wall());
        let is_stepped = now.since(wall).max(wall.since(now)) >= LEAST_CLOCK_STEP;
        self.update_fairly(|fleet, at| {
            fleet.set_fault(FaultKind::ClockStepped, is_stepped);
            fleet.set_lead_over_wall_clock(if is_stepped { now.since(wall) } else { Duration::ZERO });
            fleet.advance_one_batch(at)
        })
    }

    /// Hands what only this process knows to the store.
    pub async fn leave(&self) {
        self.queue_farewell();
        if let Some(store) = &self.0.store {
            let _ = tokio::time::timeout(FLUSH_PATIENCE, store.write(Vec::new())).await;
        }
    }

    pub(crate) fn queue_farewell(&self) {
        self.0.stopping.cancel();
        while self.update_fairly(Fleet::prepare_to_leave) {}
        self.0.state.lock().has_left = true;
        self.update(|fleet, now| fleet.leave(self.id(), now));
    }

    fn step<'a, T>(
        &'a self,
        change: impl FnOnce(&mut Fleet, Time) -> T,
        unlock: impl FnOnce(MutexGuard<'a, State>),
    ) -> (T, Option<oneshot::Receiver<()>>) {
        let mut state = self.0.state.lock();
        let (since, at) = (state.last_active, self.now());
        if at.since(since) > STALL {
            state.fleet.note_gap(since, at);
            state.fleet.note_fault(FaultKind::Stalled, at);
            // Whatever the others said meanwhile is still to be read.
            state.fleet.cut_off(at);
        }
        let result = change(&mut state.fleet, at);
        state.last_active = at;
        state.fleet.update_lease_board(at);
        let output = state.fleet.take_outbox();
        let settings_changed =
            output.records.iter().any(|record| matches!(record, Record::Change(Change::Service(..))));
        // Still under the lock, so that the store and the followers see changes in their order.
        let store = self.0.store.as_ref().filter(|_| !output.records.is_empty());
        let written = store.map(|store| store.write_records(output.records));
        let update = (!output.services.is_empty() || !output.pods.is_empty()).then(|| {
            let update =
                Update { services: output.services, pods: output.pods, notices: output.notices, settings_changed };
            Arc::new(update)
        });
        if let Some(update) = &update {
            state.followers.retain(|follower| follower.send(update.clone()).is_ok());
        }
        unlock(state);
        for notice in update.iter().flat_map(|update| &update.notices) {
            tracing::info!(pod = %notice.drain.pod, "{notice}");
        }
        (result, written)
    }
}

fn log_changes(before: &[Fault], after: &[Fault]) {
    for fault in after.iter().filter(|fault| !before.contains(fault)) {
        tracing::warn!(fault = fault.kind.name(), "{fault}");
    }
    for fault in before.iter().filter(|fault| !after.contains(fault)) {
        tracing::info!(
            fault = fault.kind.name(),
            service = fault.service.as_ref().map(Name::to_string),
            "the fault is over"
        );
    }
}
