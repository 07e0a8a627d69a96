//! What the core asks the edges to do: store, announce, and re-route.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::model::{Name, PodSpec, ServiceSpec};
use super::placement::Route;
use super::replica::Heartbeat;
use super::state::{Drain, Hold, plural};
use super::status::DrainStatus;
use crate::session::id::{PodUid, SessionKey};
use crate::session::table::Pin;
use crate::session::time::Time;

#[derive(Default)]
pub struct Output {
    pub changes: Vec<Change>,
    pub notices: Vec<Notice>,
    /// Services whose settings or endpoints changed.
    pub services: BTreeSet<Name>,
    /// Pods whose record changed.
    pub pods: BTreeSet<PodUid>,
}

/// One write to the store. `None` removes.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// In a shared store it loses to a pin with another owner, unless that is `over`.
    Pin {
        service: Name,
        key: SessionKey,
        pin: Pin,
        over: Option<PodUid>,
    },
    /// Does nothing if the session has since gone to another owner.
    Unpin(Name, SessionKey, PodUid),
    /// When sessions were last used. Passed on to other replicas, and not kept.
    Uses(Name, Vec<(SessionKey, Time)>),
    Replica(String, Option<Heartbeat>),
    Service(Name, Option<Box<ServiceRecord>>),
    Pod(PodUid, Option<Box<PodRecord>>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub spec: ServiceSpec,
    /// When it lost its label or left the file. It lasts as long as the drains that had begun by then.
    pub retired: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodRecord {
    /// Its `services` include those in `left`.
    pub spec: PodSpec,
    /// Services that no longer list the pod, and since when. It stays in them for its sessions' sake.
    pub left: std::collections::BTreeMap<Name, Time>,
    /// Until this time the pod may have gained sessions unseen.
    pub unseen_until: Option<Time>,
    pub drain: Option<Drain>,
    /// When an operator last started or cancelled a drain. Between replicas, the later order stands.
    pub ordered: Time,
}

/// Something that an operator would want to be told, once.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub kind: NoticeKind,
    pub drain: DrainStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoticeKind {
    Started,
    Cancelled,
    /// Still draining. Said when what holds it changes, and now and then besides.
    Held,
    Released,
    /// Released, and still running after its own grace period.
    Overdue,
}

/// A sentence for the log and for an Event on the pod.
impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let drain = &self.drain;
        match (self.kind, drain.release) {
            (NoticeKind::Cancelled, _) => f.write_str("Back in service"),
            (NoticeKind::Released, Some(release)) => {
                write!(f, "Released because {}; {} lost", release.reason, plural(release.sessions_lost, "session"))
            }
            (NoticeKind::Held, _) => {
                let holds = drain.holds.iter().map(Hold::to_string).collect::<Vec<_>>().join("; ");
                write!(
                    f,
                    "Held by {holds}; should end at {}, and at {} at the latest",
                    drain.expected_end, drain.deadline
                )
            }
            (NoticeKind::Overdue, _) => drain.holds.iter().try_for_each(|hold| write!(f, "Still held by {hold}")),
            _ => write!(f, "Draining {}, until {} at the latest", plural(drain.sessions, "session"), drain.deadline),
        }
    }
}

/// Running totals, for metrics.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub pinned: u64,
    pub balanced: u64,
    pub placed: u64,
    pub refused: u64,
    /// Requests of a session that another pod than its owner answered.
    pub landed_elsewhere: u64,
    /// Sessions served unpinned, because the id was too long or the table full.
    pub over_limit: u64,
    /// Requests that were routed but not followed to their end, because too many were open.
    pub unfollowed: u64,
    pub sessions_started: u64,
    pub sessions_lost: u64,
    pub released: std::collections::BTreeMap<super::state::Reason, u64>,
}

/// More running totals, for metrics.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    /// Requests that were routed before the first request with their id had shown its pod.
    pub first_request_timeouts: u64,
    /// Request bodies that were too long or malformed, and so were routed as if they had no id.
    pub unreadable_bodies: u64,
    /// Sessions that went to another pod, because their own could not serve them or the route left it out.
    pub sessions_moved: u64,
    /// Sessions that made room in a full table.
    pub sessions_evicted: u64,
    /// Requests that a proxy routed with no answer, and reported afterwards.
    pub missed_requests: u64,
    pub gaps: u64,
}

impl Totals {
    pub(super) fn of_route(&mut self, route: &Route) -> &mut u64 {
        match route {
            Route::Pinned(..) => &mut self.pinned,
            Route::Placed(..) => &mut self.placed,
            Route::Balanced | Route::BalancedAfter(_) => &mut self.balanced,
            Route::Refused => &mut self.refused,
        }
    }
}

/// One service's part of the totals.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServiceTotals {
    pub pinned: u64,
    pub landed_elsewhere: u64,
    /// Sessions that were served unpinned and requests that were not followed, because of a limit.
    pub over_limit: u64,
    pub sessions_lost: u64,
}
