//! One service's sessions: the ids of each, who owns it, and when it was last used.
//!
//! A session is kept under the key of its first id. The methods that take a key take that of any of its ids.

mod ends;
mod entry;
mod expiry;
mod ids;
mod index;
mod key_map;
mod merge;
mod state;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use self::ends::Ends;
use self::entry::Entry;
use self::expiry::Backlog;
pub(crate) use self::expiry::Fate;
pub(crate) use self::ids::{Id, Ids, Origin, SlotChange};
use self::index::ExpiryIndex;
pub(crate) use self::key_map::KeyMap;
pub(crate) use self::merge::{IdRecord, Stale};
pub(crate) use self::state::{Lifetimes, Mark, MarkKind, State};
use super::id::{PodUid, SessionKey};
use super::settings::OFFERED_TIMEOUT;
use super::time::Time;

/// Uses are recorded no finer than this, rounded up, so a busy session is rarely written.
const GRAIN_MS: u64 = 100;
/// A session keeps this many of its last minted ids, and as many of its last used.
pub(crate) const KEPT_IDS: usize = 32;

pub(crate) use self::Standing as PinState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// A cookie that we or Envoy made, and that no client has returned yet.
    Offered,
    /// An id that an older release saw rotated away. It routes, and holds no pod.
    Replaced,
}

impl Standing {
    /// How long store format 1 keeps such a pin.
    pub fn lifetime(self, idle: Duration) -> Duration {
        if self == Self::Live { idle } else { idle.min(OFFERED_TIMEOUT) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub owner: PodUid,
    pub standing: Standing,
    pub started: Time,
    pub last_used: Time,
}

/// Ids that have left the table, and the session that they were of.
#[derive(Debug)]
pub(crate) struct Removed {
    pub session: SessionKey,
    pub pin: Pin,
    pub ids: Vec<Id>,
}

#[derive(Default)]
pub struct SessionTable {
    sessions: KeyMap<Entry>,
    /// The ids of each session whose entry cannot hold them.
    ids: KeyMap<Ids>,
    /// The session of each id that is not the first of its session.
    aliases: KeyMap<SessionKey>,
    marks: KeyMap<Mark>,
    index: ExpiryIndex,
    backlog: Vec<Backlog>,
    ends: Ends,
    /// How many requests each session has open.
    open: HashMap<SessionKey, u32>,
    /// Every session counts as used at this time.
    floor: Time,
    /// The sessions that have left the table, lost an id or become dormant, with their pins. `None` if nobody asks.
    displaced: Option<Vec<(SessionKey, Pin)>>,
}

impl SessionTable {
    /// How many sessions there are, whether they hold their pod or only route.
    pub fn total(&self) -> usize {
        self.sessions.len()
    }

    pub(crate) fn id_count(&self) -> usize {
        self.sessions.len() + self.aliases.len()
    }

    pub fn pin(&self, key: SessionKey) -> Option<&Pin> {
        self.find(key).map(|(_, entry)| &entry.pin)
    }

    pub fn all(&self) -> impl Iterator<Item = (SessionKey, &Pin)> {
        self.sessions.iter().map(|(key, entry)| (key, &entry.pin))
    }

    pub fn owners(&self) -> impl Iterator<Item = &PodUid> {
        self.index.0.keys()
    }

    /// The pin, unless the session is idle.
    pub fn current(&self, key: SessionKey, idle: Duration, now: Time) -> Option<&Pin> {
        self.routing(key, Lifetimes::by_idle_timeout(idle), now).map(|(_, pin, _)| pin)
    }

    /// Makes `key` a session of its own, in place of any that it was of.
    pub fn put(&mut self, key: SessionKey, pin: Pin) {
        self.remove_id(key);
        let _ = self.merge(IdRecord::of_pin(key, pin), KEPT_IDS);
    }

    pub fn remove(&mut self, key: SessionKey) -> Option<Pin> {
        self.take(self.session_of(key)?).map(|removed| removed.pin)
    }

    /// Records a use of the session, and returns the one before if that changed anything. A late report never shortens a
    /// session.
    pub fn touch(&mut self, key: SessionKey, now: Time) -> Option<Time> {
        let session = self.session_of(key)?;
        let entry = self.sessions.get_mut(session).filter(|entry| now > entry.pin.last_used)?;
        let (before, last_used) = (entry.pin.last_used, Time(now.0.next_multiple_of(GRAIN_MS)));
        let may_change_state = matches!(entry.state(), State::Ending | State::Lapsed);
        match u32::try_from(last_used.0 - entry.indexed_at().0) {
            Ok(lag) if !may_change_state && !self.index.is_exact(&entry.pin.owner) => {
                (entry.pin.last_used, entry.index_lag) = (last_used, lag);
            }
            _ => self.index.reindex(session, entry, |entry| {
                entry.pin.last_used = last_used;
                let mark = self.marks.get(session).copied().unwrap_or_default();
                entry.set_state(State::of(&entry.pin, entry.is_returned(), mark));
            }),
        }
        Some(before)
    }

    /// Makes [`Self::last_expiry`] exact for `pod`, from now on.
    pub fn follow_closely(&mut self, pod: &PodUid) {
        self.track_exact_expiry(pod, &mut { usize::MAX });
    }

    /// Records a use of every session that has a stream open, and returns those.
    pub fn touch_open(&mut self, now: Time) -> Vec<SessionKey> {
        let keys: Vec<SessionKey> = self.open_sessions().collect();
        keys.iter().for_each(|key| _ = self.touch(*key, now));
        keys
    }

    /// A request or a stream of the session with this first id began. It is not idle until that has closed.
    pub fn open(&mut self, key: SessionKey) {
        *self.open.entry(key).or_default() += 1;
    }

    pub fn close(&mut self, key: SessionKey) {
        match self.open.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.open.remove(&key)),
        }
    }

    pub fn open_streams(&self, key: SessionKey) -> u32 {
        self.open.get(&key).copied().unwrap_or(0)
    }

    /// The sessions that hold `pod`.
    pub fn count(&self, pod: &PodUid) -> usize {
        self.count_in(pod, &State::HOLDING)
    }

    pub fn sessions(&self, pod: &PodUid) -> impl Iterator<Item = (SessionKey, &Pin)> {
        let index = self.index.0.get(pod).into_iter();
        let keys = index.flat_map(|index| State::HOLDING.map(|state| &index.by_state[state as usize])).flatten();
        keys.filter_map(|(_, key)| Some((*key, self.pin(*key)?)))
    }

    /// When the last of `pod`'s sessions will be idle, if none is used again.
    pub fn last_expiry(&self, pod: &PodUid, idle: Duration) -> Option<Time> {
        self.last_hold(pod, Lifetimes::by_idle_timeout(idle), Time(u64::MAX))
    }

    /// Removes and returns `pod`'s idle sessions.
    pub fn expire(&mut self, pod: &PodUid, idle: Duration, now: Time) -> Vec<SessionKey> {
        let expired = self.expire_some(pod, Lifetimes::by_idle_timeout(idle), now, &mut { usize::MAX });
        expired.into_iter().map(|removed| removed.session).collect()
    }

    /// Removes and returns every id that routes to `pod`.
    pub fn forget(&mut self, pod: &PodUid) -> Vec<SessionKey> {
        let sessions = self.index.0.remove(pod).into_iter().flat_map(|index| index.by_state).flatten();
        sessions.filter_map(|(_, key)| self.take(key)).flat_map(|removed| removed.ids).map(|id| id.key).collect()
    }

    /// Counts every session as used at `now`: their clients may have been busy while nobody was looking.
    pub fn touch_all(&mut self, now: Time) {
        self.floor = self.floor.max(now);
    }
}

impl SessionTable {
    pub(crate) fn session_of(&self, key: SessionKey) -> Option<SessionKey> {
        self.find(key).map(|(session, _)| session)
    }

    /// The id's session, unless that is idle.
    pub(crate) fn routing(
        &self,
        key: SessionKey,
        lifetimes: Lifetimes,
        now: Time,
    ) -> Option<(SessionKey, &Pin, State)> {
        let (session, entry) = self.find(key)?;
        (!self.has_expired(session, entry, lifetimes, now)).then(|| (session, &entry.pin, entry.state()))
    }

    pub(crate) fn state(&self, key: SessionKey) -> Option<State> {
        self.find(key).map(|(_, entry)| entry.state())
    }

    pub(crate) fn is_returned(&self, key: SessionKey) -> bool {
        self.find(key).is_some_and(|(_, entry)| entry.is_returned())
    }

    pub(crate) fn ids_of(&self, session: SessionKey) -> Ids {
        let only_id = || Ids(self.sessions.get(session).map(|entry| entry.only_id(session)).into_iter().collect());
        self.ids.get(session).cloned().unwrap_or_else(only_id)
    }

    /// Whether nothing has replaced or removed this id of `session`.
    pub(crate) fn is_current(&self, session: SessionKey, key: SessionKey) -> bool {
        self.ids.get(session).is_none_or(|ids| ids.is_current(key))
    }

    /// Records that a request carried this very id of a session with several. Returns when it was last seen before.
    pub(crate) fn note_carried(&mut self, session: SessionKey, key: SessionKey, at: Time) -> Option<Time> {
        let id = self.ids.get_mut(session)?.0.iter_mut().find(|id| id.key == key)?;
        let before = id.used.max(id.since);
        id.used = id.used.max(at);
        Some(before)
    }

    /// Whether a session that began with this id has ended lately.
    pub(crate) fn has_ended(&self, key: SessionKey) -> bool {
        self.ends.of(key).is_some()
    }

    pub(crate) fn mark(&self, session: SessionKey) -> Mark {
        self.marks.get(session).copied().unwrap_or_default()
    }

    pub(crate) fn open_sessions(&self) -> impl Iterator<Item = SessionKey> {
        self.open.keys().copied()
    }

    /// The sessions whose key begins with this byte: a page of the table.
    pub(crate) fn page(&self, first: u8) -> impl Iterator<Item = SessionKey> {
        self.sessions.keys_from(first)
    }

    pub(crate) fn count_in(&self, pod: &PodUid, states: &[State]) -> usize {
        self.index.0.get(pod).map_or(0, |index| states.iter().map(|state| index.by_state[*state as usize].len()).sum())
    }

    /// Of `pod`'s sessions in `state`, the one that has been there for longest.
    pub(crate) fn oldest_in(&self, pod: &PodUid, state: State) -> Option<SessionKey> {
        self.index.of(pod, state)?.first().map(|(_, key)| *key)
    }

    /// Removes a session with all its ids.
    pub(crate) fn take(&mut self, session: SessionKey) -> Option<Removed> {
        let entry = self.sessions.remove(session)?;
        self.index.remove(session, &entry);
        self.marks.remove(session);
        self.note_displaced(session, &entry.pin);
        let ids = self.ids.remove(session).map_or_else(|| vec![entry.only_id(session)], |ids| ids.0);
        ids.iter().filter(|id| id.key != session).for_each(|id| _ = self.aliases.remove(id.key));
        Some(Removed { session, pin: entry.pin, ids })
    }

    /// Removes one id. The whole session goes with its first.
    pub(crate) fn remove_id(&mut self, key: SessionKey) -> Option<Removed> {
        let Some(session) = self.aliases.remove(key) else { return self.take(key) };
        let ids = self.ids.get_mut(session)?.0.extract_if(.., |id| id.key == key).collect();
        let pin = self.sessions.get(session)?.pin.clone();
        self.note_displaced(session, &pin);
        Some(Removed { session, pin, ids })
    }

    pub(crate) fn keep_displaced(&mut self, is_wanted: bool) {
        self.displaced = is_wanted.then(Vec::new);
    }

    pub(crate) fn take_displaced(&mut self) -> impl Iterator<Item = (SessionKey, Pin)> {
        self.displaced.take().into_iter().flatten()
    }

    fn note_displaced(&mut self, session: SessionKey, pin: &Pin) {
        self.displaced.iter_mut().for_each(|displaced| displaced.push((session, pin.clone())));
    }

    fn find(&self, key: SessionKey) -> Option<(SessionKey, &Entry)> {
        let by_alias = || self.aliases.get(key).and_then(|session| Some((*session, self.sessions.get(*session)?)));
        self.sessions.get(key).map(|entry| (key, entry)).or_else(by_alias)
    }
}
