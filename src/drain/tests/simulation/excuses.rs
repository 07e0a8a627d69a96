//! The combinations of faults under which a promise cannot be kept, and what must show that each has happened.
//!
//! An excuse goes by what the models did, such as which records a replica was sent. It never goes by a replica's table.

use std::collections::BTreeMap;

use super::Sim;
use super::pods::uid;
use super::replica::Replica;
use crate::drain::faults::FaultKind;
use crate::drain::output::Change;
use crate::drain::tests::chat;
use crate::session::id::{HashKey, SessionId};
use crate::session::time::Time;
use crate::store::codec;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excuse {
    /// No replica answered the proxy, and its cache lacked the id.
    NoAnswerAndNoCache,
    /// The id was handed out with no answer from a replica, and its proxy has not handed it over.
    IdNeverReported,
    /// The id has not reached the replica that answered: that one is cut off, or all that had the id are cut off or dead.
    IdNotShared,
    /// The replica's watch lacked the session's pod, and no other replica could tell it.
    PodUnknown,
    /// The table had no room for the session.
    TableFull,
    /// For `idle-timeout`, or from its start, the session was used only through a proxy that was cut off from every
    /// replica that follows the log.
    UsedInPartition,
    /// For `idle-timeout`, the session had only a stream that no replica could put on record, whose record was lost,
    /// or that is on record under an id which the table does not connect with the latest.
    StreamUnseen,
    /// Two first requests with a client's own id asked different replicas just as the pods changed, or their proxy or
    /// their replica heard of the change late.
    FirstRequestsRaced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    Fault(FaultKind),
    /// Envoy's count of requests that went on without ext_proc's answer, or of failed health checks.
    ProxyFailure,
    /// A pod is marked as having sessions that the table lacks.
    UntrackedSessions,
    /// The count of requests that another pod than their owner answered.
    LandedElsewhere,
}

#[derive(Default)]
pub struct Signs {
    last_seen: BTreeMap<Sign, Time>,
    /// Each excuse that was used, and the time from which one of its signs must show.
    pub owed: Vec<(Excuse, Time)>,
}

impl Excuse {
    fn signs(self) -> &'static [Sign] {
        use FaultKind::*;
        match self {
            Self::NoAnswerAndNoCache | Self::IdNeverReported | Self::UsedInPartition => &[Sign::ProxyFailure],
            Self::IdNotShared | Self::StreamUnseen => &[
                Sign::Fault(StoreAway),
                Sign::Fault(StoreSlow),
                Sign::Fault(StoreFull),
                Sign::Fault(StoreLostWrites),
                Sign::Fault(ReplicaSilent),
                Sign::Fault(Stalled),
                Sign::ProxyFailure,
                Sign::UntrackedSessions,
            ],
            Self::PodUnknown => &[Sign::Fault(PodsDiffer), Sign::UntrackedSessions, Sign::LandedElsewhere],
            Self::TableFull => &[Sign::Fault(TableFull)],
            Self::FirstRequestsRaced => &[Sign::UntrackedSessions],
        }
    }
}

impl Signs {
    pub fn note(&mut self, sign: Sign, now: Time) {
        self.last_seen.insert(sign, now);
    }
}

/// The store's key for the pin of `id`.
pub fn pin_key(key: &HashKey, id: &str) -> Vec<u8> {
    codec::encode(&Change::Unpin(chat(), key.hash(&SessionId::new(id).unwrap()), uid(0))).0
}

impl Replica {
    pub fn was_told_of_id(&self, id: &str) -> bool {
        self.wire.lock().delivered.contains(&self.keeper.read(|fleet, _| pin_key(fleet.key(), id)))
    }
}

impl Sim {
    pub(super) fn excuse(&mut self, session: u32, excuse: Excuse, what: &str) {
        self.count(format!("excused, {what}: {excuse:?}"));
        self.record(None, format!("session {session} {what}, which is excused: {excuse:?}"));
        self.signs.owed.extend(self.sessions.get(&session).map(|session| (excuse, session.began)));
    }

    pub(super) fn watch_signs(&mut self) {
        for replica in self.replicas.values_mut().filter(|replica| !replica.is_paused) {
            replica.keeper.read(|fleet, now| {
                fleet.faults(now).into_iter().for_each(|fault| self.signs.note(Sign::Fault(fault.kind), self.now));
                if std::mem::replace(&mut replica.landed_elsewhere, fleet.totals().landed_elsewhere)
                    < replica.landed_elsewhere
                {
                    self.signs.note(Sign::LandedElsewhere, self.now);
                }
                if fleet.pods().any(|pod| pod.record.unseen_until.is_some_and(|at| now < at + super::plan::IDLE)) {
                    self.signs.note(Sign::UntrackedSessions, self.now);
                }
            });
        }
        if self.proxies.iter().any(|proxy| proxy.cut_from.keys().any(|replica| !proxy.is_healthy(*replica))) {
            self.signs.note(Sign::ProxyFailure, self.now);
        }
        let Signs { last_seen, owed } = &mut self.signs;
        owed.retain(|(excuse, since)| !excuse.signs().iter().any(|sign| last_seen.get(sign) >= Some(since)));
    }

    /// Whether the replica's own sources have shown the pod, or it has had the word of a replica whose sources have.
    pub(super) fn should_know_pod(&self, replica: u32, pod: u32) -> bool {
        let replica = &self.replicas[&replica];
        let was_told = || replica.wire.lock().delivered.contains(&codec::encode(&Change::Pod(uid(pod), None)).0);
        let can_tell = |other: &Replica| other.is_in_step(self.now) && other.shown.contains(&pod);
        replica.shown.contains(&pod)
            || (replica.is_in_step(self.now) && was_told() && self.replicas.values().any(can_tell))
    }

    /// Whether the store has had the id since it last lost writes, or a replica that was told of it could have shared it.
    pub(super) fn should_be_shared(&self, id: &str) -> bool {
        let store = self.store.lock();
        let is_stored =
            store.data.table.as_ref().is_some_and(|it| store.data.ever_kept.contains(&pin_key(&it.key, id)));
        is_stored || self.replicas.values().any(|replica| replica.is_in_step(self.now) && replica.was_told_of_id(id))
    }
}
