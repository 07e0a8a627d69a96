//! Tells the other replicas of the sessions' uses, and takes in their changes to the table.

use std::time::Duration;

use super::SessionScope;
use crate::drain::output::Change;
use crate::drain::topology::Pod;
use crate::session::id::{PodUid, SessionKey};
use crate::session::table::Pin;
use crate::session::time::Time;
use crate::timing::HEARTBEAT_TTL;

/// Uses are shared in batches, at least this often and four times in an `idle-timeout`.
const SHARE_EVERY: Duration = Duration::from_secs(15);
const USES_PER_CHANGE: usize = 1000;

impl SessionScope<'_> {
    /// Records a use. The others hear of it at once if they might otherwise let the session lapse.
    pub(super) fn touch(&mut self, key: SessionKey, at: Time) {
        let Some(before) = self.table.touch(key, at).filter(|_| self.policy.shared) else { return };
        if at.since(before) >= self.endpoints.spec.settings.idle_timeout() / 2 {
            self.changes.push(Change::Uses(self.name().clone(), vec![(key, at)]));
        } else {
            self.state.unshared.insert(key);
        }
    }

    pub fn share_uses(&mut self, now: Time, at_once: bool) {
        let period = SHARE_EVERY.min(self.endpoints.spec.settings.idle_timeout() / 4);
        if !self.policy.shared || !(at_once || now >= self.state.shared + period) {
            return;
        }
        self.state.shared = now;
        let mut keys = std::mem::take(&mut self.state.unshared);
        keys.extend(self.table.touch_open(now));
        let uses: Vec<_> = keys.into_iter().filter_map(|key| Some((key, self.table.pin(key)?.last_used))).collect();
        let name = self.name();
        self.changes.extend(uses.chunks(USES_PER_CHANGE).map(|uses| Change::Uses(name.clone(), uses.into())));
    }

    pub fn load_pin(&mut self, key: SessionKey, pin: Pin) {
        self.table.put(key, pin);
    }

    pub fn absorb_pin(&mut self, key: SessionKey, pin: Pin, now: Time) {
        if self.endpoints.pod(&pin.owner).is_some_and(Pod::is_released) {
            return;
        }
        // Another replica ages a session whose stream has closed, not knowing that it is in use here.
        let used_here = self.table.pin(key).filter(|old| old.owner == pin.owner).and_then(|old| {
            if self.table.open_streams(key) > 0 {
                Some(now)
            } else {
                Some(old.last_used).filter(|at| now < *at + HEARTBEAT_TTL)
            }
        });
        self.table.put(key, pin);
        if let Some(at) = used_here {
            self.touch(key, at);
        }
    }

    pub fn absorb_unpin(&mut self, key: SessionKey, owner: &PodUid) {
        if self.table.pin(key).is_some_and(|pin| pin.owner == *owner) {
            self.table.remove(key);
        }
    }

    pub fn absorb_uses(&mut self, uses: Vec<(SessionKey, Time)>) {
        uses.into_iter().for_each(|(key, at)| _ = self.table.touch(key, at));
    }
}
