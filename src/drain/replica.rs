//! What a replica tells the others about the draining pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::session::id::PodUid;
use crate::session::time::Time;
pub use crate::timing::DEAD_AFTER;

pub(crate) use self::{Presence as Heartbeat, View as PeerPodLoad};

/// A replica's heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub at: Time,
    /// One for each pod that it knows to be draining.
    pub views: BTreeMap<PodUid, View>,
}

/// What one replica's proxies have on a draining pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct View {
    pub in_flight: u32,
    /// As plain Envoys count it, which overlaps with `in_flight`.
    pub load: u32,
    pub unanswered: u32,
    /// Its proxies have all heard of the drain.
    pub settled: bool,
    pub proxies: BTreeSet<IpAddr>,
}
