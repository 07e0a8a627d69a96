//! Tells the other replicas of the sessions' uses, and takes in their records. A record that is out of date is answered
//! with ours, so that the store and its writer catch up.

use std::time::Duration;

use super::SessionScope;
use crate::drain::output::Change;
use crate::drain::record::{Record, Removal, RemovalCause};
use crate::session::ending::Ending;
use crate::session::id::{PodUid, SessionKey};
use crate::session::slot::Slot;
use crate::session::table::{IdRecord, KeyMap, MarkKind, Pin, PinState, Stale, State};
use crate::session::time::Time;

/// Uses are shared in batches, at least this often and four times in an `idle-timeout`.
const SHARE_EVERY: Duration = Duration::from_secs(15);
const USES_PER_RECORD: usize = 1000;

#[derive(Default)]
pub(super) struct UnsharedUses {
    /// The ids that have been used since the last round began.
    used: KeyMap<()>,
    round_began: Time,
    has_begun_last_round: bool,
    /// What is left of that round: the sessions that were open, and the ids that had been used.
    open: Vec<SessionKey>,
    round: Option<Box<dyn Iterator<Item = SessionKey> + Send + Sync>>,
}

impl SessionScope<'_> {
    /// Records a use of `session` under the id `key`. The others hear of it at once if they might let the session lapse.
    pub(super) fn touch(&mut self, session: SessionKey, key: SessionKey, at: Time) {
        let is_ending = self.policy.shared && self.table.state(session) == Some(State::Ending);
        if let Some(before) = self.table.touch(session, at) {
            self.share_use(key, if is_ending { Time(0) } else { before }, at);
        }
    }

    /// Records that a request carried this very id. A release that knows only format 1 lets each id lapse by itself.
    pub(super) fn note_carried(&mut self, session: SessionKey, key: SessionKey, at: Time) {
        if let Some(before) = self.table.note_carried(session, key, at) {
            self.share_use(key, before, at);
        }
    }

    fn share_use(&mut self, key: SessionKey, before: Time, at: Time) {
        if !self.policy.shared {
            return;
        }
        if at.since(before) >= self.settings().idle_timeout() / 2 {
            self.records.push(Change::Uses(self.name().clone(), vec![(key, at)]).into());
        } else {
            self.state.uses.used.insert(key, ());
        }
    }

    pub(super) fn share_uses_when_due(&mut self, now: Time, budget: &mut usize) {
        let period = SHARE_EVERY.min(self.settings().idle_timeout() / 4);
        if self.state.uses.round.is_none() && now >= self.state.uses.round_began + period {
            self.begin_round(now);
        }
        self.continue_round(now, budget);
    }

    /// For a replica that is about to stop: finishes the running round, and makes one more.
    pub fn share_last_round(&mut self, now: Time, budget: &mut usize) {
        self.continue_round(now, budget);
        if self.state.uses.round.is_none() && !std::mem::replace(&mut self.state.uses.has_begun_last_round, true) {
            self.begin_round(now);
            self.continue_round(now, budget);
        }
    }

    /// These are few, right after [`Self::share_last_round`].
    pub fn share_uses_since_last_round(&mut self, now: Time) {
        let uses = &mut self.state.uses;
        uses.round = Some(Box::new(std::mem::take(&mut uses.used).into_keys()));
        self.continue_round(now, &mut { usize::MAX });
    }

    fn begin_round(&mut self, now: Time) {
        let uses = &mut self.state.uses;
        (uses.round_began, uses.open) = (now, self.table.open_sessions().collect());
        uses.round = Some(Box::new(std::mem::take(&mut uses.used).into_keys()));
    }

    fn continue_round(&mut self, now: Time, budget: &mut usize) {
        let mut keys = Vec::new();
        while *budget > 0
            && let Some(round) = &mut self.state.uses.round
        {
            if let Some(key) = round.next() {
                keys.push(key);
            } else if let Some(session) = self.state.uses.open.pop() {
                if self.table.open_streams(session) > 0 {
                    self.mark_if_long(session, now);
                    self.table.touch(session, now);
                    keys.extend(self.policy.shared.then_some(session));
                }
            } else {
                self.state.uses.round = None;
                break;
            }
            *budget -= 1;
        }
        let uses: Vec<_> = keys.into_iter().filter_map(|key| Some((key, self.table.pin(key)?.last_used))).collect();
        let name = self.name();
        self.records.extend(uses.chunks(USES_PER_RECORD).map(|uses| Change::Uses(name.clone(), uses.into()).into()));
    }

    /// Takes in a record that the store had at the start. Nothing is written in return.
    pub fn load(&mut self, record: Record) {
        let record = match record {
            Record::Id(_, record) => record,
            Record::Change(Change::Pin { key, pin, .. }) => IdRecord::of_pin(key, pin),
            _ => return,
        };
        let _ = self.table.merge(record, 2 * self.kept_ids());
    }

    pub fn absorb(&mut self, record: Record, now: Time) {
        match record {
            Record::Id(_, record) => self.absorb_id(record),
            Record::Removal(_, removal) => self.absorb_removal(&removal, now),
            Record::Change(Change::Pin { key, pin, .. }) => self.absorb_format_1_pin(key, pin, now),
            Record::Change(Change::Unpin(_, key, owner)) => self.absorb_format_1_unpin(key, &owner, now),
            _ => {}
        }
    }

    /// Takes in a record from a store that may have been restored. A session that we lack, and that was idle when we last
    /// had all that the store had, is one that has expired.
    pub fn absorb_stored(&mut self, record: Record, now: Time) {
        let stored = match &record {
            Record::Id(_, record) => record.clone(),
            Record::Change(Change::Pin { key, pin, .. }) => IdRecord::of_pin(*key, pin.clone()),
            Record::Removal(..) => return self.absorb(record, now),
            // A removal in format 1 does not say which session of that id it meant.
            _ => return,
        };
        let is_lacking = self.table.session_of(stored.session).is_none();
        let was_idle = stored.pin.last_used + self.settings().idle_timeout() < self.peers.synced_at();
        if is_lacking && was_idle && stored.mark.kind != MarkKind::Streaming {
            self.reject(&stored, RemovalCause::Expired(stored.pin.last_used));
        } else {
            self.absorb(record, now);
        }
    }

    pub fn absorb_uses(&mut self, uses: Vec<(SessionKey, Time)>) {
        for (key, at) in uses {
            let Some(session) = self.table.session_of(key) else { continue };
            self.table.touch(session, at);
            self.table.note_carried(session, key, at);
        }
    }

    fn absorb_id(&mut self, record: IdRecord) {
        if self.endpoints.pod(&record.pin.owner).is_some_and(|pod| pod.is_released()) {
            return;
        }
        // The writer drops a session's old ids and says so. Keeping more than it does leaves that to it.
        match self.table.merge(record.clone(), 2 * self.kept_ids()) {
            Ok(removed) => self.publish_dropped(removed),
            Err(Stale::Ended(at)) => self.reject(&record, RemovalCause::Ended(at)),
            Err(Stale::Superseded(key)) => {
                if self.table.session_of(record.id.key).is_none() {
                    self.reject(&record, RemovalCause::Dropped(record.id.used));
                }
                self.publish(key);
            }
        }
    }

    fn reject(&mut self, record: &IdRecord, cause: RemovalCause) {
        self.records.push(Record::Removal(self.name().clone(), Removal::of(record, cause)));
    }

    fn absorb_removal(&mut self, removal: &Removal, now: Time) {
        if let RemovalCause::Ended(at) = removal.cause {
            // The writer names only the ids that it knew.
            for mut ended in self.table.end(removal.session, at) {
                ended.ids.retain(|id| id.key != removal.key);
                self.publish_removal(&ended, removal.cause);
            }
            return;
        }
        let is_meant = |ours: &IdRecord| ours.pin.owner == removal.owner && ours.id.claimed() <= removal.claimed;
        let Some(ours) = self.table.record(removal.key).filter(is_meant) else { return };
        if self.table.open_streams(ours.session) > 0 {
            self.table.touch(ours.session, now);
        }
        let last_used = self.table.pin(ours.session).map(|pin| pin.last_used);
        let is_wrong = match removal.cause {
            RemovalCause::Expired(at) => last_used > Some(at) && self.session(removal.key, now).is_some(),
            RemovalCause::Dropped(used) => ours.id.used > used || removal.key == ours.session,
            RemovalCause::PodGone => self.served_session(removal.key, now).is_some(),
            RemovalCause::Ended(_) => false,
        };
        if is_wrong {
            self.publish(removal.key);
        } else if let Some(mut removed) = self.table.remove_id(removal.key) {
            removed.ids.retain(|id| id.key != removal.key);
            self.publish_removal(&removed, removal.cause);
        }
    }

    /// A release that knows only format 1 takes each id for a session, so its word adds little to an id that we know.
    fn absorb_format_1_pin(&mut self, key: SessionKey, pin: Pin, now: Time) {
        let Some(session) = self.session_on(key, &pin.owner) else { return self.absorb_id(IdRecord::of_pin(key, pin)) };
        self.table.touch(session, pin.last_used);
        let Some(ours) = self.table.record(key).filter(|ours| ours.mark.kind != MarkKind::Dormant) else { return };
        match pin.standing {
            PinState::Replaced if self.table.ids_of(session).0.len() == 1 => {
                self.set_mark(session, MarkKind::Dormant, now)
            }
            PinState::Replaced => {
                let slot = ours.id.slots.first().map_or(Slot::UNSEEN_COOKIE, |change| change.slot);
                self.set_slot(session, key, slot, true, now);
            }
            PinState::Live if key == session && ours.pin.standing == PinState::Offered => {
                self.edit(session, |record| record.is_returned = true);
            }
            PinState::Live | PinState::Offered => {}
        }
    }

    /// Format 1 does not say why an id was removed. One that was used lately cannot have expired, so its session ended.
    fn absorb_format_1_unpin(&mut self, key: SessionKey, owner: &PodUid, now: Time) {
        let Some(ours) = self.table.record(key).filter(|ours| ours.pin.owner == *owner) else { return };
        let (idle, was_current) = (self.settings().idle_timeout(), self.table.is_current(ours.session, key));
        let was_used_lately = now < ours.id.used.max(ours.id.since) + ours.pin.standing.lifetime(idle) * 3 / 4;
        if ours.mark.kind == MarkKind::Dormant {
            return;
        }
        // That release takes a reset of its call for the end of a stream, and an upgrade resets those calls.
        let may_be_reset = self.settings().schemes().iter().any(|it| it.ended_by.contains(&Ending::StreamClose));
        if was_used_lately && was_current && !may_be_reset {
            self.end_session(key, now);
        } else if now < ours.pin.last_used + ours.pin.standing.lifetime(idle) {
            self.publish(key);
        }
    }
}
