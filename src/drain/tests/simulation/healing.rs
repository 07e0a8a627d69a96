//! What must hold once the faults are over: the replicas agree, every drain ends, and nothing is left behind.

use std::time::Duration;

use super::Sim;
use super::faults::FaultType;
use super::plan::{IDLE, MAX_DRAIN};
use super::pods::uid;
use crate::drain::faults::FaultKind;
use crate::drain::tests::chat;
use crate::session::id::SessionId;
use crate::session::table::State;
use crate::session::time::Time;

const TIME_TO_AGREE: Duration = Duration::from_secs(15);
/// A link waits up to five minutes before it tries a full store again.
const TIME_TO_HEAL: Duration = Duration::from_secs(420);

impl Sim {
    /// Nothing can show that an ambient pod's stream has closed once no replica follows it, so it holds until the deadline.
    fn may_have_silent_stream(&self, pod: u32) -> bool {
        let is_marked = |replica: &super::Replica| {
            replica.keeper.read(|fleet, _| {
                fleet.service(&chat()).is_some_and(|service| service.table.count_in(&uid(pod), &[State::Streaming]) > 0)
            })
        };
        self.plan.is_ambient && self.replicas.values().any(is_marked)
    }

    pub(super) fn check_healing(&mut self) {
        self.record(None, "the faults are over".into());
        self.repairs.iter_mut().for_each(|(at, _)| *at = Time(0));
        self.run_for(TIME_TO_AGREE, Self::send_requests);
        self.check_agreement();

        self.add_pod();
        self.run_for(Duration::from_secs(3), |_| {});
        let (last, began) = (self.pods.keys().max().copied(), self.now);
        let old = self.pods.iter().filter(|(number, pod)| Some(**number) != last && pod.deleted.is_none());
        let old: Vec<u32> = old.map(|(number, _)| *number).collect();
        old.iter().for_each(|number| self.delete_pod(*number));
        let mut has_restarted = false;
        while let Some(unhealed) = self.unhealed().filter(|_| self.violation.is_none()) {
            self.requests.iter_mut().for_each(|request| request.close_stream());
            self.run_for(Duration::from_secs(2), |_| {});
            let lingering =
                old.iter().find(|number| self.pods.contains_key(number) && !self.may_have_silent_stream(**number));
            if let Some(number) = lingering.filter(|_| self.now > began + (IDLE + MAX_DRAIN) / 2 + 2 * self.plan.skew) {
                let holds = |replica: &super::Replica| {
                    replica.keeper.read(|fleet, now| fleet.drain_status(&uid(*number), now).map(|drain| drain.holds))
                };
                let holds: Vec<_> = self.replicas.values().map(holds).collect();
                self.fail(None, format!("pod {number} lingers with no session: {holds:?}"));
            } else if self.now > began + TIME_TO_HEAL && self.may_have_late_writes() && !has_restarted {
                // A write that arrives after its session is over stays in the store until a replica loads it.
                self.count("restarts to clear late writes");
                self.start_replica();
                has_restarted = true;
                self.run_for(IDLE + TIME_TO_AGREE, |_| {});
            } else if self.now > began + TIME_TO_HEAL {
                self.fail(None, format!("it does not heal: {unhealed}"));
            }
        }
    }

    fn may_have_late_writes(&self) -> bool {
        use FaultType::*;
        self.plan.faults.iter().any(|fault| matches!(fault, StorePartition | StoreAway | Failover | Restore))
    }

    /// Every replica has every live session that any has been told of.
    fn check_agreement(&mut self) {
        self.replicas.values_mut().for_each(|replica| _ = replica.sync());
        let mut failures = Vec::new();
        for (number, session) in self.sessions.iter().filter(|(_, it)| it.lost_by.is_none() && it.is_established) {
            let (id, pod) = (session.id.as_ref().unwrap(), session.pod.map(uid));
            for (by, replica) in self.replicas.iter().filter(|_| self.should_be_shared(id)) {
                let owner = replica.keeper.read(|fleet, _| {
                    let key = fleet.key().hash(&SessionId::new(id)?);
                    Some(fleet.service(&chat())?.table.pin(key)?.owner.clone())
                });
                failures.extend(
                    (owner != pod).then(|| (*number, format!("replica {by} has session {number} on {owner:?}"))),
                );
            }
        }
        failures.into_iter().for_each(|(session, failure)| self.fail(Some(session), failure));
    }

    fn unhealed(&self) -> Option<String> {
        if let Some(owed) = self.signs.owed.first() {
            return Some(format!("nothing has shown {owed:?}"));
        }
        let of_replica = |(number, replica): (&u32, &super::Replica)| {
            replica.keeper.read(|fleet, now| {
                let faults = fleet.faults(now);
                let fault = faults.iter().find(|fault| fault.kind != FaultKind::ClockStepped).map(|fault| fault.kind);
                let sessions = fleet.service(&chat()).unwrap().table.total();
                let left = (fleet.draining().count(), sessions, fleet.open_requests(), fault, fleet.replicas());
                (left != (0, 0, 0, None, self.replicas.len()))
                    .then(|| format!("replica {number} has (drains, sessions, requests, fault, replicas) {left:?}"))
            })
        };
        let pins = self.store.lock().data.records.keys().filter(|key| key[0] == b'3').count();
        self.replicas.iter().find_map(of_replica).or((pins > 0).then(|| format!("the store has {pins} pins")))
    }
}
