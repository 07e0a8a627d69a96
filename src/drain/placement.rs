//! Where a request is bound, and where it is sent.

use std::net::SocketAddr;

use super::model::Name;
use crate::session::id::PodUid;
use crate::session::time::Time;
pub use crate::timing::REACH;

/// The cluster that a proxy's route chose.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub service: Name,
    pub port: u16,
    /// Empty for none.
    pub subset: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// To the session's owner, and never retried elsewhere.
    Pinned(PodUid, SocketAddr),
    /// A new session, to the pod that we chose.
    Placed(PodUid, SocketAddr),
    /// Wherever Envoy's balancer sends it.
    Balanced,
    /// As `Balanced`, but not before then: the only ready pod is so new that the proxy may still have none.
    BalancedAfter(Time),
    /// Every pod is draining, and the service takes no new session meanwhile.
    Refused,
}
