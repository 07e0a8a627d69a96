//! The other replicas: their heartbeats, the state of the link to them, and changes that came before our own watch.
//!
//! Each replica watches the cluster itself, so only what a watch cannot see is shared: sessions, operators' orders,
//! releases, and what is in flight.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::model::Name;
use super::output::{Change, PodRecord};
use super::replica::{PeerPodLoad, Presence};
use crate::session::id::PodUid;
use crate::session::time::Time;
use crate::timing::{DEAD_AFTER, HEARTBEAT_TTL};

/// How long a change waits for our own watch to show what it is about.
const WATCH_LAG: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Peers {
    /// Each one's last heartbeat, and when it arrived.
    others: BTreeMap<String, (Time, Presence)>,
    /// Since when the store has been in reach.
    linked: Option<Time>,
    early_pins: HashMap<Name, (Time, Vec<Change>)>,
    early_pods: HashMap<PodUid, (Time, PodRecord)>,
}

impl Peers {
    pub fn count(&self) -> usize {
        self.others.len()
    }

    pub fn is_linked(&self) -> bool {
        self.linked.is_some()
    }

    pub fn loads<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = &'a PeerPodLoad> {
        self.others.values().filter_map(|(_, presence)| presence.views.get(uid))
    }

    /// The time up to which every other replica has been heard. `None` if there is no other.
    pub fn heard(&self) -> Option<Time> {
        self.others.values().map(|(heard, _)| *heard).min()
    }

    /// Whether every other replica knows of the drain, and has just said what it has on the pod.
    pub fn all_confirmed(&self, uid: &PodUid, now: Time) -> bool {
        self.others.values().all(|(heard, presence)| {
            now < *heard + HEARTBEAT_TTL && presence.views.get(uid).is_some_and(|load| load.settled)
        })
    }

    /// `None` if the replica has left.
    pub fn note_heartbeat(&mut self, id: String, presence: Option<Presence>, now: Time) {
        match presence {
            Some(presence) => self.others.insert(id, (now, presence)),
            None => self.others.remove(&id),
        };
    }

    /// A heartbeat that was in the store already. It may be a dead replica's, so it confirms nothing.
    pub fn load_heartbeat(&mut self, id: String, presence: Presence, now: Time) {
        self.others.insert(id, (now - HEARTBEAT_TTL, presence));
    }

    /// Everything in the store up to now has been read, so silence means death. Returns the replicas that died.
    pub fn note_synced(&mut self, now: Time) -> Vec<(String, Presence)> {
        let linked = *self.linked.get_or_insert(now);
        let dead = self.others.extract_if(.., |_, (heard, _)| now >= linked.max(*heard) + DEAD_AFTER);
        dead.map(|(id, (_, presence))| (id, presence)).collect()
    }

    /// Returns whether the store was in reach until now.
    pub fn note_cut_off(&mut self) -> bool {
        self.linked.take().is_some()
    }

    pub fn keep_pin(&mut self, service: Name, change: Change, now: Time) {
        self.early_pins.entry(service).or_insert((now, Vec::new())).1.push(change);
    }

    pub fn take_pins(&mut self, service: &Name) -> Option<(Time, Vec<Change>)> {
        self.early_pins.remove(service)
    }

    /// A later record replaces one that is waiting, since it says all that that one did.
    pub fn keep_pod(&mut self, record: PodRecord, arrived: Time) {
        self.early_pods.insert(record.spec.uid.clone(), (arrived, record));
    }

    pub fn take_pod(&mut self, uid: &PodUid) -> Option<(Time, PodRecord)> {
        self.early_pods.remove(uid)
    }

    pub fn forget_old_changes(&mut self, now: Time) {
        self.early_pins.retain(|_, (at, _)| now < *at + WATCH_LAG);
        self.early_pods.retain(|_, (at, _)| now < *at + WATCH_LAG);
    }
}
