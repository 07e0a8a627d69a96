//! Each pod's sessions by state and by last use, so that counts, expiry and the expected end need no scan.

use std::collections::{BTreeSet, HashMap};

use super::entry::Entry;
use super::state::State;
use crate::session::id::{PodUid, SessionKey};
use crate::session::time::Time;

/// Oldest use first.
pub(super) type Sessions = BTreeSet<(Time, SessionKey)>;

#[derive(Default)]
pub(super) struct ExpiryIndex(pub HashMap<PodUid, PodIndex>);

#[derive(Default)]
pub(super) struct PodIndex {
    pub by_state: [Sessions; State::ALL.len()],
    /// If set, every request updates the index, and the sessions before this place have been brought up to date. If
    /// not, the update waits until the session looks idle, which is cheaper.
    pub exact_until: Option<(usize, Time, SessionKey)>,
}

impl ExpiryIndex {
    pub fn of(&self, pod: &PodUid, state: State) -> Option<&Sessions> {
        self.0.get(pod).map(|index| &index.by_state[state as usize])
    }

    pub fn is_exact(&self, pod: &PodUid) -> bool {
        self.0.get(pod).is_some_and(|index| index.exact_until.is_some())
    }

    pub fn has(&self, key: SessionKey, entry: &Entry) -> bool {
        self.of(&entry.pin.owner, entry.state()).is_some_and(|set| set.contains(&(entry.indexed_at(), key)))
    }

    pub fn add(&mut self, key: SessionKey, entry: &mut Entry) {
        let pod = self.0.entry(entry.pin.owner.clone());
        // A pod's sessions share one copy of its UID.
        (entry.pin.owner, entry.index_lag) = (pod.key().clone(), 0);
        pod.or_default().by_state[entry.state() as usize].insert((entry.pin.last_used, key));
    }

    /// Returns whether the session was there. It is not while it waits in the table's backlog.
    pub fn remove(&mut self, key: SessionKey, entry: &Entry) -> bool {
        let index = self.0.get_mut(&entry.pin.owner);
        index.is_some_and(|index| index.by_state[entry.state() as usize].remove(&(entry.indexed_at(), key)))
    }

    /// Changes a session's state or last use.
    pub fn reindex(&mut self, key: SessionKey, entry: &mut Entry, change: impl FnOnce(&mut Entry)) {
        let was_there = self.remove(key, entry);
        change(entry);
        if was_there {
            self.add(key, entry);
        }
    }
}
