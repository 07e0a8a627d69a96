//! What the table keeps for every session. Most sessions need nothing more.

use super::Pin;
use super::ids::{Id, Origin, SlotChange};
use super::state::State;
use crate::session::id::SessionKey;
use crate::session::slot::Slot;
use crate::session::time::Time;

pub(super) struct Entry {
    pub pin: Pin,
    /// How many milliseconds before its last use the expiry index has it.
    pub index_lag: u32,
    /// The slot of its only id.
    pub slot: Slot,
    /// From the lowest bit: three for its state, two for the origin of its only id, and one for whether it was returned.
    flags: u8,
}

const STATE: u8 = 0b111;
const ORIGIN: u8 = 0b11 << 3;
const RETURNED: u8 = 1 << 5;

const _: () = assert!(size_of::<Entry>() == size_of::<(Pin, Time)>());

impl Entry {
    pub fn new(pin: Pin) -> Self {
        Self { pin, index_lag: 0, slot: Slot::NONE, flags: 0 }
    }

    pub fn indexed_at(&self) -> Time {
        Time(self.pin.last_used.0 - u64::from(self.index_lag))
    }

    pub fn state(&self) -> State {
        State::ALL[usize::from(self.flags & STATE)]
    }

    pub fn set_state(&mut self, state: State) {
        self.flags = self.flags & !STATE | state as u8;
    }

    pub fn is_returned(&self) -> bool {
        self.flags & RETURNED != 0
    }

    pub fn set_returned(&mut self, is_returned: bool) {
        self.flags = self.flags & !RETURNED | if is_returned { RETURNED } else { 0 };
    }

    /// The id of a session that has only the one that it began with.
    pub fn only_id(&self, key: SessionKey) -> Id {
        let origins = [Origin::Unrecorded, Origin::Adopted, Origin::Minted, Origin::Shared];
        let (started, slot) = (self.pin.started, Some(self.slot).filter(|slot| *slot != Slot::NONE));
        Id {
            key,
            since: started,
            session_started: started,
            origin: origins[usize::from((self.flags & ORIGIN) >> 3)],
            used: if self.is_returned() { self.pin.last_used } else { Time(0) },
            slots: slot.map(|slot| SlotChange { at: started, cleared: false, slot }).into_iter().collect(),
        }
    }

    /// Keeps `id` as the session's only one, and returns whether there was room for all that is known of it.
    pub fn keep_only_id(&mut self, id: &Id) -> bool {
        self.slot = match id.slots[..] {
            [] => Slot::NONE,
            [SlotChange { at, cleared: false, slot }] if at == self.pin.started => slot,
            _ => return false,
        };
        self.flags = self.flags & !ORIGIN | (id.origin as u8) << 3;
        true
    }
}
