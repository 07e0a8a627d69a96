//! A drain as operators see it.

use super::model::Name;
use super::state::{Cause, Hold, Phase, Release};
use crate::session::id::PodUid;
use crate::session::time::Time;

#[derive(Clone, Debug, PartialEq)]
pub struct DrainStatus {
    pub uid: PodUid,
    pub pod: Name,
    pub services: Vec<Name>,
    pub cause: Cause,
    pub phase: Phase,
    pub sessions: u64,
    pub sessions_at_start: u64,
    pub in_flight: u32,
    pub holds: Vec<Hold>,
    pub started: Time,
    pub deadline: Time,
    /// The release, if no session is used again. The deadline, while only something of unknown length holds the pod.
    pub expected_end: Time,
    pub release: Option<Release>,
}
