//! Changes the table, and puts out a record of each change. A change is merged just as another replica will merge it.

use super::SessionScope;
use crate::drain::model::Name;
use crate::drain::record::{Record, Removal, RemovalCause};
use crate::session::id::{PodUid, SessionKey};
use crate::session::slot::Slot;
use crate::session::table::{Id, IdRecord, Mark, MarkKind, Origin, Pin, PinState, Removed, SlotChange};
use crate::session::time::Time;

/// The first id of a new session.
pub(super) struct NewSession<'a> {
    pub key: SessionKey,
    pub owner: &'a PodUid,
    pub origin: Origin,
    pub slot: Slot,
    pub standing: PinState,
    pub started: Time,
    pub mark: MarkKind,
}

impl SessionScope<'_> {
    /// Returns whether the id now routes to its owner. It does not if the table is full or the pod has been released.
    pub(super) fn start_session(&mut self, new: NewSession<'_>, now: Time) -> bool {
        let NewSession { key, owner, origin, slot, standing, started, mark } = new;
        if self.endpoints.pod(owner).is_none_or(|pod| pod.is_released()) {
            return false;
        }
        if self.table.session_of(key) != Some(key) && !self.make_room(now) {
            self.count_over_limit();
            self.note_untracked(owner);
            return false;
        }
        let started = self.table.next_start(key, started);
        // An earlier session of this key is over, and its other ids must not come back to life with the new one.
        if let Some(earlier) = self.table.take(key) {
            self.publish_dropped(vec![Removed {
                ids: earlier.ids.into_iter().filter(|id| id.key != key).collect(),
                ..earlier
            }]);
        }
        let slots =
            (slot != Slot::NONE).then_some(SlotChange { at: started, cleared: false, slot }).into_iter().collect();
        self.totals.sessions_started += 1;
        self.write(IdRecord {
            id: Id { key, since: started, session_started: started, origin, used: Time(0), slots },
            session: key,
            pin: Pin { owner: owner.clone(), standing, started, last_used: now },
            is_returned: origin == Origin::Adopted,
            mark: if mark == MarkKind::Ordinary { Mark::default() } else { Mark { at: now, kind: mark } },
        })
    }

    /// Returns whether the record was taken in.
    pub(super) fn write(&mut self, record: IdRecord) -> bool {
        let key = record.id.key;
        let Ok(removed) = self.table.merge(record, self.kept_ids()) else { return false };
        self.publish(key);
        self.publish_dropped(removed);
        true
    }

    pub(super) fn edit(&mut self, key: SessionKey, change: impl FnOnce(&mut IdRecord)) {
        if let Some(mut record) = self.table.record(key) {
            change(&mut record);
            self.write(record);
        }
    }

    pub(super) fn set_mark(&mut self, session: SessionKey, kind: MarkKind, at: Time) {
        self.edit(session, |record| record.mark = Mark { at: at.max(record.mark.at.next()), kind });
    }

    /// Puts an id of `session` into a slot, or removes it from there.
    pub(super) fn set_slot(&mut self, session: SessionKey, key: SessionKey, slot: Slot, cleared: bool, now: Time) {
        let at = self.table.ids_of(session).next_change(slot, now);
        self.edit(key, |record| record.id.slots.push(SlotChange { at, cleared, slot }));
    }

    pub(super) fn publish(&mut self, key: SessionKey) {
        let record = self.table.record(key).map(|record| Record::Id(self.name().clone(), record));
        self.records.extend(record);
    }

    pub(super) fn publish_removal(&mut self, removed: &Removed, cause: RemovalCause) {
        self.records.extend(removals(self.name(), removed, |_| cause));
    }

    /// For ids that a merge has pushed out. One that the table still has belongs to the session that won it.
    pub(super) fn publish_dropped(&mut self, removed: Vec<Removed>) {
        for mut removed in removed {
            removed.ids.retain(|id| self.table.session_of(id.key).is_none());
            self.records.extend(removals(self.name(), &removed, |id| RemovalCause::Dropped(id.used)));
        }
    }
}

pub(super) fn removals(
    service: &Name,
    removed: &Removed,
    cause: impl Fn(&Id) -> RemovalCause,
) -> impl Iterator<Item = Record> {
    removed.ids.iter().map(move |id| {
        let (owner, claimed) = (removed.pin.owner.clone(), id.claimed().max(removed.pin.started));
        Record::Removal(
            service.clone(),
            Removal { key: id.key, session: removed.session, owner, claimed, cause: cause(id) },
        )
    })
}
