//! What the hook and the coordinator say to each other: JSON over HTTPS, with the pod's token.
//!
//! A pod keeps its hook through upgrades of the coordinator, so fields may be added here but never changed.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::cluster::plan::PodPort;

pub const PATH: &str = "/hook/v1/hold";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Question {
    pub in_flight: u32,
    pub app_exited: bool,
    pub app_hook_returned: bool,
    /// If true, the coordinator may delay its answer briefly, until something changes.
    pub wait: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Answer {
    /// The kubelet is stopping a container for another reason, such as a failed probe.
    NotDeleted,
    Held {
        /// The time until the deadline. It is relative because the node's clock may differ from the coordinator's.
        millis_left: u64,
        by_app_hook: bool,
        ports: Vec<PodPort>,
        /// Peers whose requests the coordinator counts itself.
        proxies: Vec<IpAddr>,
    },
    Released,
}
