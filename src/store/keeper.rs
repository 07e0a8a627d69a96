//! The one fleet that every server and controller shares, with its clock and its way to the store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::Contents;
use super::journal::{self, Journal, Writer};
use crate::drain::fleet::{Fleet, Policy};
use crate::drain::model::Name;
use crate::drain::output::{Change, Notice};
use crate::session::id::{PodUid, SessionId};
use crate::session::time::Time;
use crate::timing::{STALL, WRITE_PATIENCE};

const TICK: Duration = Duration::from_millis(50);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

pub fn now() -> Time {
    jiff::Timestamp::now().into()
}

#[derive(Clone)]
pub struct Keeper(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    store: Option<Writer>,
    /// This process, among the replicas.
    id: String,
    replicated: bool,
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
        Self::new(policy, Contents::empty(), None)
    }

    /// The journal is for the store that had `contents`.
    pub fn stored(policy: Policy, contents: Contents) -> (Self, Journal) {
        let (writer, journal) = journal::channel();
        (Self::new(policy, contents, Some(writer)), journal)
    }

    fn new(policy: Policy, contents: Contents, store: Option<Writer>) -> Self {
        let (mut fleet, start) = (Fleet::new(policy, contents.key), now());
        contents.changes.into_iter().for_each(|change| fleet.load(change, start));
        if let Some(since) = contents.alive {
            fleet.note_gap(since, start);
        }
        let state =
            State { fleet, last_active: now(), down_since: contents.alive, has_left: false, followers: Vec::new() };
        let id = format!("{:016x}", rand::random::<u64>());
        Self(Arc::new(Shared { state: Mutex::new(state), store, id, replicated: policy.shared }))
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

    pub fn read<T>(&self, look: impl FnOnce(&Fleet, Time) -> T) -> T {
        look(&self.0.state.lock().fleet, now())
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        self.step(change).0
    }

    /// As `update`, and returns once the store has what changed.
    pub async fn update_durably<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        let (result, written) = self.step(change);
        if let Some(written) = written.filter(|_| !self.store_failed()) {
            let _ = tokio::time::timeout(WRITE_PATIENCE, written).await;
        }
        result
    }

    /// Returns once the fleet has all that the other replicas have stored so far.
    pub async fn catch_up(&self) {
        if let Some(store) = self.0.store.as_ref().filter(|_| self.can_catch_up()) {
            let _ = tokio::time::timeout(WRITE_PATIENCE, store.write(Vec::new())).await;
        }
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
            store.write(vec![Change::Replica(self.0.id.clone(), Some(state.fleet.presence(now())))]);
        }
    }

    /// Lets time act, for ever. Start it when proxies can reach this process.
    pub async fn keep_time(self) -> anyhow::Result<()> {
        let down_since = self.0.state.lock().down_since.take();
        if let Some(since) = down_since {
            self.update(|fleet, now| fleet.note_gap(since, now));
        }
        loop {
            self.update(|fleet, now| fleet.advance(now));
            tokio::time::sleep(TICK).await;
        }
    }

    /// Hands what only this process knows to the store.
    pub async fn leave(&self) {
        self.0.state.lock().has_left = true;
        if self.0.replicated {
            self.update(|fleet, now| fleet.leave(self.id(), now));
        }
        if let Some(store) = &self.0.store {
            let _ = tokio::time::timeout(FLUSH_PATIENCE, store.write(Vec::new())).await;
        }
    }

    fn step<T>(&self, change: impl FnOnce(&mut Fleet, Time) -> T) -> (T, Option<oneshot::Receiver<()>>) {
        let mut state = self.0.state.lock();
        let (since, at) = (state.last_active, now());
        if at.since(since) > STALL {
            state.fleet.note_gap(since, at);
            // Whatever the others said meanwhile is still to be read.
            state.fleet.cut_off(at);
        }
        let result = change(&mut state.fleet, at);
        state.last_active = at;
        let output = state.fleet.take_output();
        let settings_changed = output.changes.iter().any(|change| matches!(change, Change::Service(..)));
        // Still under the lock, so that the store and the followers see changes in their order.
        let store = self.0.store.as_ref().filter(|_| !output.changes.is_empty());
        let written = store.map(|store| store.write(output.changes));
        for notice in &output.notices {
            tracing::info!(pod = %notice.drain.pod, "{notice}");
        }
        if !output.services.is_empty() || !output.pods.is_empty() {
            let update = Arc::new(Update {
                services: output.services,
                pods: output.pods,
                notices: output.notices,
                settings_changed,
            });
            state.followers.retain(|follower| follower.send(update.clone()).is_ok());
        }
        (result, written)
    }
}
