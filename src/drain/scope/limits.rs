//! Keeps one service, or one namespace, from taking all of the coordinator's memory.

use std::collections::HashMap;

/// A namespace may use as much as this many full services, however many it makes.
const SERVICES_PER_NAMESPACE: usize = 4;

/// The sessions and open requests of one namespace.
#[derive(Clone, Copy, Default)]
pub(in crate::drain) struct Usage {
    pub sessions: usize,
    pub streams: usize,
}

pub(super) type UsageByNamespace = HashMap<String, Usage>;

pub(super) fn has_room(in_service: usize, in_namespace: usize, limit: usize) -> bool {
    in_service < limit && in_namespace < limit.saturating_mul(SERVICES_PER_NAMESPACE)
}
