//! The ids of one session, and the slots that they fill.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::session::id::SessionKey;
use crate::session::slot::Slot;
use crate::session::time::Time;

const MAX_SLOTS_PER_ID: usize = 8;
/// The ids in this many slots are kept, however old they are.
const MAX_SLOTS_PER_SESSION: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Id {
    pub key: SessionKey,
    /// When it was minted or first seen.
    pub since: Time,
    /// When the session that it joined had started. A client may use a key again, for a later session.
    pub session_started: Time,
    pub origin: Origin,
    /// When a request last carried it. Zero if none has.
    pub used: Time,
    /// The last change to each slot that it has been in.
    pub slots: Vec<SlotChange>,
}

/// How an id came to be known. Of two accounts, the later in this order stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Origin {
    /// Its record does not say, as none of store format 1 does.
    #[default]
    Unrecorded,
    /// A client brought it, so it may be a credential that many share.
    Adopted,
    Minted,
    /// It was handed to more than one client.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SlotChange {
    pub at: Time,
    /// The id was removed from the slot, and not put there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cleared: bool,
    pub slot: Slot,
}

impl Id {
    /// Since when it has belonged to its session. If two sessions claim an id, the later claim stands.
    pub fn claimed(&self) -> Time {
        self.since.max(self.session_started)
    }

    /// Combines two accounts of one id. Their order makes no difference.
    pub fn merge(&mut self, other: Id) {
        if other.session_started > self.session_started {
            *self = other;
        } else if other.session_started == self.session_started {
            self.since = self.since.max(other.since);
            self.origin = self.origin.max(other.origin);
            self.used = self.used.max(other.used);
            self.slots.extend(other.slots);
            keep_latest(&mut self.slots, MAX_SLOTS_PER_ID);
        }
    }

    pub fn has_been_in(&self, slot: Slot) -> bool {
        self.slots.iter().any(|change| change.slot == slot)
    }

    /// Whether we have seen it set as a cookie, and so know its domain and path.
    pub fn has_cookie_scope(&self) -> bool {
        self.slots.iter().any(|change| change.slot.is_cookie() && change.slot != Slot::UNSEEN_COOKIE)
    }

    /// Whether it is a cookie that we never saw set, and that the client should still have.
    pub fn is_unseen_cookie(&self) -> bool {
        self.slots.iter().any(|change| change.slot == Slot::UNSEEN_COOKIE && !change.cleared)
    }
}

/// All the ids of one session.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ids(pub Vec<Id>);

impl Ids {
    pub fn get(&self, key: SessionKey) -> Option<&Id> {
        self.0.iter().find(|id| id.key == key)
    }

    /// The id that the client should have in `slot`.
    pub fn holder(&self, slot: Slot) -> Option<&Id> {
        self.last_change(slot).filter(|(change, _)| !change.cleared).map(|(_, id)| id)
    }

    /// A time for a change to `slot` that outranks all before it.
    pub fn next_change(&self, slot: Slot, now: Time) -> Time {
        self.last_change(slot).map_or(now, |(change, _)| now.max(change.at.next()))
    }

    /// Whether nothing has replaced or removed the id.
    pub fn is_current(&self, key: SessionKey) -> bool {
        self.get(key).is_some_and(|id| id.slots.is_empty() || id.slots.iter().any(|change| self.fills(id, change)))
    }

    /// Whether the client should still have a cookie of this session. An id of which nothing is known may be one.
    pub fn has_cookie(&self) -> bool {
        let is_cookie = |id: &Id| id.slots.iter().any(|change| change.slot.is_cookie() && self.fills(id, change));
        self.0.iter().any(|id| id.slots.is_empty() || is_cookie(id))
    }

    /// Removes and returns all but `first`, the `keep` last minted, the `keep` last used, and those in slots.
    pub(super) fn prune(&mut self, first: SessionKey, keep: usize) -> Vec<Id> {
        if self.0.len() <= 2 * keep + 1 {
            return Vec::new();
        }
        let mut changes: Vec<SlotChange> = self.0.iter().flat_map(|id| id.slots.iter().copied()).collect();
        keep_latest(&mut changes, MAX_SLOTS_PER_SESSION);
        let mut kept: Vec<SessionKey> =
            changes.iter().filter_map(|change| Some(self.last_change(change.slot)?.1.key)).chain([first]).collect();
        self.0.sort_unstable_by_key(|id| Reverse((id.used, id.since, id.key)));
        kept.extend(self.0.iter().take(keep).map(|id| id.key));
        self.0.sort_unstable_by_key(|id| Reverse((id.since, id.key)));
        self.0.extract_if(keep.., |id| !kept.contains(&id.key)).collect()
    }

    fn fills(&self, id: &Id, change: &SlotChange) -> bool {
        !change.cleared
            && (change.slot == Slot::UNSEEN_COOKIE || self.holder(change.slot).is_some_and(|it| it.key == id.key))
    }

    fn last_change(&self, slot: Slot) -> Option<(SlotChange, &Id)> {
        let changes = self.0.iter().flat_map(|id| id.slots.iter().map(move |change| (*change, id)));
        changes.filter(|(change, _)| change.slot == slot).max_by_key(|(change, id)| (*change, id.key))
    }
}

/// Keeps the last change to each slot, and of those the `limit` latest.
fn keep_latest(changes: &mut Vec<SlotChange>, limit: usize) {
    changes.sort_unstable_by_key(|change| Reverse((change.slot, *change)));
    changes.dedup_by_key(|change| change.slot);
    changes.sort_unstable_by_key(|change| Reverse(*change));
    changes.truncate(limit);
}
