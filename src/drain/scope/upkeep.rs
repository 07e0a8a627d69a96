//! The work that time brings to a table. Each step takes one from a `budget`, so that no call keeps requests waiting.

use std::time::Duration;

use super::writing::removals;
use super::{Scopes, SessionScope};
use crate::drain::record::{Record, RemovalCause};
use crate::session::id::PodUid;
use crate::session::table::{Fate, Lifetimes, MarkKind};
use crate::session::time::Time;

const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How long an address that answered is remembered while no source shows its pod.
const UNKNOWN_ADDRESS_TTL: Duration = Duration::from_secs(3600);

impl Scopes {
    /// Empties the discarded tables, with a removal for each id.
    pub fn empty_discarded(&mut self, records: &mut Vec<Record>, budget: &mut usize) {
        while *budget > 0
            && let Some((name, table)) = self.discarded.last_mut()
        {
            table.owners().cloned().collect::<Vec<_>>().iter().for_each(|pod| table.set_aside(pod, Fate::Removed));
            while let Some((session, _)) = table.next_in_backlog(budget) {
                let removed = table.take(session);
                records.extend(removed.iter().flat_map(|removed| removals(name, removed, |_| RemovalCause::PodGone)));
            }
            if *budget > 0 {
                self.discarded.pop();
            }
        }
    }
}

impl SessionScope<'_> {
    /// Does what is due. If that uses up the budget, more may be left.
    pub fn upkeep(&mut self, now: Time, budget: &mut usize) {
        self.work_off_backlog(now, budget);
        self.mark_lasting_streams(now, budget);
        self.share_uses_when_due(now, budget);
        if now < self.state.next_sweep {
            return;
        }
        // This goes by the table, since another replica may have pinned a session to a pod that this one never sees.
        for pod in self.table.owners().cloned().collect::<Vec<_>>() {
            self.unmark_if_pod_is_gone(&pod, now, budget);
            self.expire(&pod, now, budget);
        }
        self.table.forget_old_ends(now, budget);
        self.state.unknown_addresses.retain(|_, at| now < *at + UNKNOWN_ADDRESS_TTL);
        if *budget > 0 {
            self.state.next_sweep = now + SWEEP_EVERY;
        }
    }

    /// Removes the pod's idle sessions.
    pub fn expire(&mut self, pod: &PodUid, now: Time, budget: &mut usize) {
        for expired in self.table.expire_some(pod, Lifetimes::of(self.settings()), self.expiry_time(now), budget) {
            self.publish_removal(&expired, RemovalCause::Expired(expired.pin.last_used));
        }
    }

    pub fn track_exact_expiry(&mut self, pod: &PodUid, budget: &mut usize) {
        self.table.track_exact_expiry(pod, budget);
    }

    /// The pod's sessions stop holding it at once, and [`Self::work_off_backlog`] then gives each its fate.
    pub fn set_aside(&mut self, pod: &PodUid, fate: Fate) {
        self.table.set_aside(pod, fate);
    }

    pub fn work_off_backlog(&mut self, now: Time, budget: &mut usize) {
        while let Some((session, fate)) = self.table.next_in_backlog(budget) {
            match fate {
                Fate::Dormant(since) if self.table.pin(session).is_some_and(|pin| pin.last_used >= since) => {}
                Fate::Dormant(_) => self.set_mark(session, MarkKind::Dormant, now),
                Fate::Removed => {
                    let Some(removed) = self.table.take(session) else { continue };
                    *budget = budget.saturating_sub(removed.ids.len() - 1);
                    self.publish_removal(&removed, RemovalCause::PodGone);
                }
            }
        }
    }

    /// The uses that this replica has missed include the leases that the others have granted.
    pub fn touch_all(&mut self, now: Time) {
        self.table.touch_all(if self.policy.shared { now + self.lease_length() } else { now });
    }
}
