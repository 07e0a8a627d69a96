//! Keeps one service, or one namespace, from taking all of the coordinator's memory.

use std::collections::HashMap;

use super::{Scopes, SessionScope};
use crate::drain::faults::FaultKind;
use crate::drain::record::RemovalCause;
use crate::drain::topology::Topology;
use crate::session::table::KEPT_IDS;
use crate::session::time::Time;

/// A namespace may use as much as this many full services, however many it makes.
const SERVICES_PER_NAMESPACE: usize = 4;
const KEPT_IDS_WHILE_MEMORY_IS_SHORT: usize = 4;

/// How near the process is to its memory limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Memory {
    #[default]
    Enough,
    /// The tables of each namespace that has at least the average number of ids count as full.
    Short,
    /// Every table counts as full.
    Exhausted,
}

/// The sessions, ids and open requests of one namespace.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    sessions: usize,
    ids: usize,
    requests: usize,
    /// It has fewer ids than the average namespace that has any.
    is_light: bool,
}

pub(super) type UsageByNamespace = HashMap<String, Usage>;

impl Scopes {
    pub fn measure_usage(&mut self, topology: &Topology) {
        self.common.usage.clear();
        for service in topology.services().filter(|service| !service.spec.name.namespace.is_empty()) {
            let usage = self.common.usage.entry(service.spec.name.namespace.clone()).or_default();
            usage.sessions += service.table.total();
            usage.ids += service.table.id_count();
            usage.requests += self.by_service.get(&service.spec.name).map_or(0, |state| state.followed);
        }
        let in_use = self.common.usage.values().filter(|usage| usage.ids > 0);
        let (ids, namespaces): (usize, usize) = (in_use.clone().map(|usage| usage.ids).sum(), in_use.count());
        self.common.usage.values_mut().for_each(|usage| usage.is_light = usage.ids * namespaces < ids);
    }
}

impl SessionScope<'_> {
    /// Returns whether the table has room for a new session. A session that was never returned may have made that room.
    pub(super) fn make_room(&mut self, now: Time) -> bool {
        let has_room = has_room(self.table.total(), self.namespace_usage().sessions, self.policy.max_sessions);
        if has_room && !self.is_memory_short() {
            return true;
        }
        self.note_fault(FaultKind::TableFull, now);
        let Some((evicted, state)) = self.table.evict() else { return false };
        self.common.counters.sessions_evicted += 1;
        if state.holds() {
            self.note_untracked(&evicted.pin.owner);
        }
        self.publish_removal(&evicted, RemovalCause::Expired(evicted.pin.last_used));
        true
    }

    pub(super) fn can_follow_request(&self) -> bool {
        has_room(self.state.followed, self.namespace_usage().requests, self.policy.max_streams)
    }

    pub(super) fn kept_ids(&self) -> usize {
        if self.is_memory_short() { KEPT_IDS_WHILE_MEMORY_IS_SHORT } else { KEPT_IDS }
    }

    fn is_memory_short(&self) -> bool {
        match self.common.memory {
            Memory::Enough => false,
            Memory::Short => !self.namespace_usage().is_light,
            Memory::Exhausted => true,
        }
    }

    fn namespace_usage(&self) -> Usage {
        self.common.usage.get(&self.name().namespace).copied().unwrap_or_default()
    }
}

fn has_room(in_service: usize, in_namespace: usize, limit: usize) -> bool {
    in_service < limit && in_namespace < limit.saturating_mul(SERVICES_PER_NAMESPACE)
}
