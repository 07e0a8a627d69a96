//! The one way in which a record enters the table. Repeating records, or changing their order, gives the same table.

use std::cmp::Ordering;

use super::entry::Entry;
use super::ids::{Id, Ids, Origin};
use super::state::{Mark, MarkKind, State};
use super::{Pin, PinState, Removed, SessionTable};
use crate::session::id::SessionKey;
use crate::session::time::Time;

/// One id, and the state of its session when the record was made.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct IdRecord {
    pub id: Id,
    /// The key of the session's first id.
    pub session: SessionKey,
    pub pin: Pin,
    pub is_returned: bool,
    pub mark: Mark,
}

/// Why a record is out of date.
#[derive(Debug, PartialEq)]
pub(crate) enum Stale {
    /// Its session ended at this time.
    Ended(Time),
    /// A later claim to this id stands.
    Superseded(SessionKey),
}

impl IdRecord {
    /// A session of one id, of which nothing is known but its pin.
    pub fn of_pin(key: SessionKey, pin: Pin) -> Self {
        let is_replaced = pin.standing == PinState::Replaced;
        let mark = if is_replaced { Mark { at: pin.last_used, kind: MarkKind::Dormant } } else { Mark::default() };
        let pin = Pin { standing: if is_replaced { PinState::Live } else { pin.standing }, ..pin };
        Self { id: first_id(key, pin.started), session: key, is_returned: pin.standing == PinState::Live, pin, mark }
    }
}

impl SessionTable {
    /// The record of one id, as the table has it now.
    pub(crate) fn record(&self, key: SessionKey) -> Option<IdRecord> {
        let session = self.session_of(key)?;
        let entry = self.sessions.get(session)?;
        let id = self.ids.get(session).map_or_else(|| Some(entry.only_id(key)), |ids| ids.get(key).cloned())?;
        let id = Id { session_started: entry.pin.started, ..id };
        Some(IdRecord {
            id,
            session,
            pin: entry.pin.clone(),
            is_returned: entry.is_returned(),
            mark: self.mark(session),
        })
    }

    /// Takes in a record. Returns the ids that had to go: those of a session that it displaced, and those beyond the
    /// `keep` last minted and the `keep` last used.
    pub(crate) fn merge(&mut self, record: IdRecord, keep: usize) -> Result<Vec<Removed>, Stale> {
        let IdRecord { session, ref id, ref pin, .. } = record;
        if let Some(at) = self.ends.of(session).filter(|at| pin.started < *at) {
            return Err(Stale::Ended(at));
        }
        let claims = [Some((session, pin.started)), (id.key != session).then(|| (id.key, id.claimed()))];
        let mut lost = Vec::new();
        for (key, claimed) in claims.into_iter().flatten() {
            match self.contest(key, claimed, session, pin) {
                Some(Ordering::Less) => return Err(Stale::Superseded(key)),
                Some(_) => lost.push(key),
                None => {}
            }
        }
        let mut removed: Vec<Removed> = lost.into_iter().filter_map(|key| self.remove_id(key)).collect();
        removed.extend(self.combine(record, keep));
        Ok(removed)
    }

    /// Ends the session if it began before `at`, now and whenever a record of it arrives. Returns what was removed.
    pub(crate) fn end(&mut self, session: SessionKey, at: Time) -> Vec<Removed> {
        self.ends.note(session, at);
        let ids = self.ids_of(session).0.into_iter().filter(|id| id.session_started < at);
        if self.sessions.get(session).is_some_and(|entry| entry.pin.started < at) {
            return self.take(session).into_iter().collect();
        }
        ids.filter_map(|id| self.remove_id(id.key)).collect()
    }

    /// The earliest start, from `wanted` on, with which a session of this key outranks all that the table knows of it.
    pub(crate) fn next_start(&self, key: SessionKey, wanted: Time) -> Time {
        let claimed = self.record(key).map(|record| record.id.claimed().next());
        wanted.max(claimed.max(self.ends.of(key)).unwrap_or_default())
    }

    /// How a claim to `key` for `session` ranks against the table's own. `None` if the two do not conflict.
    fn contest(&self, key: SessionKey, claimed: Time, session: SessionKey, pin: &Pin) -> Option<Ordering> {
        let ours = self.record(key)?;
        if ours.pin.owner != pin.owner {
            return Some((claimed, &pin.owner).cmp(&(ours.id.claimed(), &ours.pin.owner)));
        }
        // On one pod, an id that began a session stays with it, since that session may have other ids to lose.
        let rank = |session: SessionKey, claimed: Time| (session == key, claimed, session);
        (ours.session != session).then(|| rank(session, claimed).cmp(&rank(ours.session, ours.id.claimed())))
    }

    fn combine(&mut self, record: IdRecord, keep: usize) -> Option<Removed> {
        let IdRecord { id, session, pin, is_returned, mark } = record;
        let (started, our_mark) = (pin.started, self.mark(session));
        let known = self.sessions.remove(session);
        let only_id = known.as_ref().map(|entry| entry.only_id(session));
        let mut ids = self.ids.remove(session).unwrap_or_else(|| Ids(only_id.into_iter().collect()));
        let is_indexed =
            known.as_ref().is_none_or(|entry| self.index.remove(session, entry) || started > entry.pin.started);
        let recency = Some(started).cmp(&known.as_ref().map(|entry| entry.pin.started));
        let mut entry = known.unwrap_or_else(|| Entry::new(pin.clone()));

        let (is_returned, mark) = match recency {
            Ordering::Greater => {
                (entry.pin.started, entry.pin.standing) = (started, pin.standing);
                (is_returned, mark)
            }
            Ordering::Equal => (is_returned || entry.is_returned(), mark.max(our_mark)),
            Ordering::Less => (entry.is_returned(), our_mark),
        };
        entry.pin.last_used = entry.pin.last_used.max(pin.last_used);
        entry.pin.standing = if is_returned { PinState::Live } else { entry.pin.standing };
        entry.set_returned(is_returned);
        entry.set_state(State::of(&entry.pin, is_returned, mark));
        if mark.kind == MarkKind::Dormant && our_mark.kind != MarkKind::Dormant {
            self.note_displaced(session, &entry.pin);
        }

        if id.key != session {
            self.aliases.insert(id.key, session);
        }
        for id in [first_id(session, started), id] {
            match ids.0.iter_mut().find(|known| known.key == id.key) {
                Some(known) => known.merge(id),
                None => ids.0.push(id),
            }
        }
        let pruned = ids.prune(session, keep);
        pruned.iter().for_each(|id| _ = self.aliases.remove(id.key));
        if !matches!(&ids.0[..], [only] if entry.keep_only_id(only)) {
            self.ids.insert(session, ids);
        }
        if mark == Mark::default() {
            self.marks.remove(session);
        } else {
            self.marks.insert(session, mark);
        }
        if is_indexed {
            self.index.add(session, &mut entry);
        }
        if !pruned.is_empty() {
            self.note_displaced(session, &entry.pin);
        }
        let removed = (!pruned.is_empty()).then(|| Removed { session, pin: entry.pin.clone(), ids: pruned });
        self.sessions.insert(session, entry);
        removed
    }
}

/// Any record of a session implies the id that it began with.
fn first_id(key: SessionKey, started: Time) -> Id {
    Id { key, since: started, session_started: started, origin: Origin::Unrecorded, used: Time(0), slots: Vec::new() }
}
