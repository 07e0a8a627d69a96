//! Removes sessions that are idle, whose pod has gone, or that must make room. Long jobs are done in batches: each step
//! takes one from a `budget`, and the job stops at zero.

use std::ops::Bound::{Excluded, Unbounded};

use super::entry::Entry;
use super::index::Sessions;
use super::state::{Lifetimes, State};
use super::{GRAIN_MS, Removed, SessionTable};
use crate::session::id::{PodUid, SessionKey};
use crate::session::time::Time;

/// Where the index lags behind the uses, an estimate reads this many of a pod's sessions in each state.
const ESTIMATE_SAMPLE: usize = 1000;

/// Sessions that have left their pod's count, and have yet to be dealt with one by one.
pub(super) struct Backlog {
    sessions: Sessions,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Removed,
    /// Unless it has been used since this time.
    Dormant(Time),
}

impl SessionTable {
    /// Removes and returns `pod`'s idle sessions, and lets its unreturned ones lapse.
    pub(crate) fn expire_some(
        &mut self,
        pod: &PodUid,
        lifetimes: Lifetimes,
        now: Time,
        budget: &mut usize,
    ) -> Vec<Removed> {
        let mut expired = Vec::new();
        for state in State::ALL {
            while *budget > 0
                && let Some(&(indexed_at, key)) = self.index.of(pod, state).and_then(Sessions::first)
                && indexed_at.max(self.floor) + lifetimes.in_state(state) <= now
                && indexed_at < now
            {
                *budget -= 1;
                if self.open.contains_key(&key) {
                    self.touch(key, now);
                }
                let Some(entry) = self.sessions.get_mut(key) else { break };
                if entry.pin.last_used > indexed_at {
                    self.index.reindex(key, entry, |_| {});
                } else if matches!(state, State::Unreturned | State::Offered) {
                    self.index.reindex(key, entry, |entry| entry.set_state(State::Lapsed));
                } else if let Some(removed) = self.take(key) {
                    *budget = budget.saturating_sub(removed.ids.len() - 1);
                    expired.push(removed);
                }
            }
        }
        if self.index.0.get(pod).is_some_and(|index| index.by_state.iter().all(Sessions::is_empty)) {
            self.index.0.remove(pod);
        }
        expired
    }

    pub(crate) fn forget_old_ends(&mut self, now: Time, budget: &mut usize) {
        self.ends.forget_old(now, budget);
    }

    /// When the last of `pod`'s sessions will stop holding it, if none is used again and no lease outlasts `leases_end`.
    pub(crate) fn last_hold(&self, pod: &PodUid, lifetimes: Lifetimes, leases_end: Time) -> Option<Time> {
        let sample = if self.index.is_exact(pod) { 1 } else { ESTIMATE_SAMPLE };
        let end = |state: State| {
            // A stream may close at any moment, and its session then has `idle-timeout` left.
            let lifetime = lifetimes.in_state(state).min(lifetimes.idle);
            let newest = self.index.of(pod, state)?.iter().rev().take(sample);
            let last_used = newest.filter_map(|(_, key)| Some(self.pin(*key)?.last_used)).max()?;
            Some(last_used.min(leases_end).max(self.floor) + lifetime)
        };
        State::HOLDING.into_iter().filter_map(end).max()
    }

    /// Makes [`Self::last_hold`] exact for `pod`, once this has been called with budget to spare.
    pub(crate) fn track_exact_expiry(&mut self, pod: &PodUid, budget: &mut usize) {
        let Some(index) = self.index.0.get(pod) else { return };
        let (mut position, mut time, mut key) = index.exact_until.unwrap_or_default();
        while *budget > 0
            && let Some(state) = State::HOLDING.get(position)
        {
            match self.index.of(pod, *state).and_then(|set| set.range((Excluded((time, key)), Unbounded)).next()) {
                Some(next) => (time, key) = *next,
                None => (position, time, key) = (position + 1, Time(0), SessionKey::default()),
            }
            if let Some(entry) = self.sessions.get_mut(key).filter(|entry| entry.index_lag > 0) {
                self.index.reindex(key, entry, |_| {});
            }
            *budget -= 1;
        }
        self.index.0.entry(pod.clone()).and_modify(|index| index.exact_until = Some((position, time, key)));
    }

    /// Takes back the uses after `limit` that leases have promised for `pod`'s sessions. It finds them all once
    /// [`Self::track_exact_expiry`] has finished.
    pub(crate) fn limit_last_use(&mut self, pod: &PodUid, limit: Time, budget: &mut usize) {
        for state in [State::Active, State::Streaming] {
            while *budget > 0
                && let Some(&(_, key)) =
                    self.index.of(pod, state).and_then(Sessions::last).filter(|(at, _)| at.0 > limit.0 + GRAIN_MS)
                && let Some(entry) = self.sessions.get_mut(key)
            {
                *budget -= 1;
                self.index.reindex(key, entry, |entry| entry.pin.last_used = limit);
            }
        }
    }

    /// Takes `pod`'s sessions out of its count at once. [`Self::next_in_backlog`] then hands them out.
    pub(crate) fn set_aside(&mut self, pod: &PodUid, fate: Fate) {
        let Some(index) = self.index.0.get_mut(pod) else { return };
        let states = State::ALL.into_iter().filter(|state| fate == Fate::Removed || state.holds());
        let sets = states.map(|state| std::mem::take(&mut index.by_state[state as usize]));
        self.backlog.extend(sets.filter(|set| !set.is_empty()).map(|sessions| Backlog { sessions, fate }));
    }

    /// A session that was set aside, and is now back in the index for the caller to remove or to change.
    pub(crate) fn next_in_backlog(&mut self, budget: &mut usize) -> Option<(SessionKey, Fate)> {
        while *budget > 0 {
            let Backlog { sessions, fate } = self.backlog.last_mut()?;
            let Some((_, key)) = sessions.pop_first() else {
                self.backlog.pop();
                continue;
            };
            *budget -= 1;
            // One that is in the index again has begun anew meanwhile.
            if let Some(entry) = self.sessions.get_mut(key).filter(|entry| !self.index.has(key, entry)) {
                self.index.add(key, entry);
                return Some((key, *fate));
            }
        }
        None
    }

    /// Removes the session that is least likely to be missed, and says what state it was in. No returned session goes.
    pub(crate) fn evict(&mut self) -> Option<(Removed, State)> {
        let oldest = |state: State| {
            let idle = |(_, key): &&(Time, SessionKey)| !self.open.contains_key(key);
            let firsts = self.index.0.values().filter_map(|pod| pod.by_state[state as usize].iter().take(8).find(idle));
            firsts.min().map(|(_, key)| (*key, state))
        };
        let (key, state) =
            [State::Lapsed, State::Dormant, State::Offered, State::Unreturned].into_iter().find_map(oldest)?;
        Some((self.take(key)?, state))
    }

    pub(super) fn has_expired(&self, key: SessionKey, entry: &Entry, lifetimes: Lifetimes, now: Time) -> bool {
        entry.pin.last_used.max(self.floor) + lifetimes.routing(entry.state()) <= now && !self.open.contains_key(&key)
    }
}
