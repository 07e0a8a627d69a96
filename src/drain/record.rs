//! What replicas tell each other and the store. A [`Change`] is the part of a record that store format 1 has.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::model::Name;
use super::output::{Change, Notice, Output};
use super::replica::{Heartbeat, PeerPodLoad};
use crate::session::id::{PodUid, SessionKey};
use crate::session::table::{IdRecord, Pin, PinState};
use crate::session::time::Time;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Record {
    /// A pin, a removal or a heartbeat in this form was written by a release that knows only format 1.
    Change(Change),
    Id(Name, IdRecord),
    Removal(Name, Removal),
    Heartbeat(String, Heartbeat, Box<HeartbeatDetail>),
}

/// An id has left a replica's table.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Removal {
    pub key: SessionKey,
    pub session: SessionKey,
    pub owner: PodUid,
    /// A later claim to the id is not removed.
    pub claimed: Time,
    pub cause: RemovalCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RemovalCause {
    /// The session was ended at this time.
    Ended(Time),
    /// The session was last used at this time, and is idle or had to make room.
    Expired(Time),
    /// The id was last carried at this time, and its session has no room for it.
    Dropped(Time),
    PodGone,
}

/// The part of a heartbeat that format 1 lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct HeartbeatDetail {
    /// How many sessions the replica counts on each pod that is leaving.
    pub sessions: BTreeMap<PodUid, u64>,
    /// What it has on each pod that is leaving only some of its services.
    pub departures: BTreeMap<PodUid, PeerPodLoad>,
    /// The keys of unanswered first requests that a proxy would no longer balance to the same pod.
    pub first_requests: BTreeMap<Name, BTreeSet<String>>,
    pub id_collisions: BTreeMap<Name, u64>,
    /// It holds some pod, and so needs frequent heartbeats even from a replica that has let that pod go.
    pub is_holding: bool,
    /// The store has been full, and lacks sessions that would be lost with the last replica that has them.
    pub has_unstored_sessions: bool,
    /// When its last gap ended.
    pub last_gap: Time,
    /// When it last read the store in place of the log. It cannot tell which pods there are still running.
    pub last_refill: Time,
}

/// As [`Output`], with whole records.
#[derive(Default)]
pub(crate) struct Outbox {
    pub records: Vec<Record>,
    pub notices: Vec<Notice>,
    pub services: BTreeSet<Name>,
    pub pods: BTreeSet<PodUid>,
    pub voided_sessions: Vec<VoidedSession>,
    /// Pods whose leases are void, although they may get new ones.
    pub voided_pods: BTreeSet<PodUid>,
}

/// A session that has ended, left its pod or become dormant, so that no proxy may go on routing it by a lease.
pub(crate) struct VoidedSession {
    pub session: SessionKey,
    pub owner: PodUid,
    /// When it would have been idle. By then it has no lease.
    pub idle_at: Time,
}

impl From<Change> for Record {
    fn from(change: Change) -> Self {
        Self::Change(change)
    }
}

/// In format 1 each id is a session of its own.
impl From<Record> for Change {
    fn from(record: Record) -> Self {
        match record {
            Record::Change(change) => change,
            Record::Id(service, IdRecord { id, session, pin, .. }) => {
                let standing = if id.key == session { pin.standing } else { PinState::Live };
                Self::Pin { service, key: id.key, pin: Pin { started: id.claimed(), standing, ..pin }, over: None }
            }
            Record::Removal(service, removal) => Self::Unpin(service, removal.key, removal.owner),
            Record::Heartbeat(id, presence, _) => Self::Replica(id, Some(presence)),
        }
    }
}

impl From<Outbox> for Output {
    fn from(Outbox { records, notices, services, pods, .. }: Outbox) -> Self {
        Self { changes: records.into_iter().map(Change::from).collect(), notices, services, pods }
    }
}

impl Record {
    /// The service whose table the record adds an id to, or removes one from.
    pub fn table(&self) -> Option<&Name> {
        match self {
            Self::Id(service, _) | Self::Removal(service, _) => Some(service),
            Self::Change(Change::Pin { service, .. } | Change::Unpin(service, ..)) => Some(service),
            _ => None,
        }
    }

    /// The replica whose heartbeat or farewell this is.
    pub fn replica(&self) -> Option<&str> {
        match self {
            Self::Heartbeat(id, ..) | Self::Change(Change::Replica(id, _)) => Some(id),
            _ => None,
        }
    }
}

impl Removal {
    pub fn of(record: &IdRecord, cause: RemovalCause) -> Self {
        let IdRecord { id, session, pin, .. } = record;
        Self { key: id.key, session: *session, owner: pin.owner.clone(), claimed: id.claimed(), cause }
    }
}
