//! A worker's leases and check-ins, as in `leases.lua`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Sim;
use super::clients::Message;
use super::plan::Sabotage;
use super::pods::uid;
use super::replica::Replica;
use crate::drain::lease_board::{Lease, LeasedPod, PodTag};
use crate::session::time::Time;
use crate::timing::TRUST;

const CHECK_IN_AFTER: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Leases {
    by_id: BTreeMap<String, Held>,
    confirmed: BTreeMap<PodTag, Time>,
    last_check_in: Time,
}

struct Held {
    lease: Lease,
    ends: Time,
    wants_renewal: bool,
}

impl Leases {
    pub fn set(&mut self, id: &str, lease: Option<Lease>, now: Time) {
        self.by_id.remove(id);
        if let Some(lease) = lease {
            self.confirmed.entry(lease.pod).or_insert(now);
            self.by_id.insert(id.into(), Held { ends: now + lease.length, lease, wants_renewal: false });
        }
    }

    /// How long ago the id's lease was confirmed, if it has one that has not run out.
    fn age(&self, id: &str, now: Time) -> Option<Duration> {
        let held = self.by_id.get(id).filter(|held| now < held.ends)?;
        Some(now.since(self.confirmed[&held.lease.pod]))
    }
}

impl Sim {
    /// Returns whether the proxy routes the request to `owner` by a lease.
    pub(super) fn use_lease(&mut self, proxy: usize, message: &Message, owner: u32) -> bool {
        let (id, now, leases) = (message.id.as_ref().unwrap(), self.now, &self.proxies[proxy].leases);
        if leases.age(id, now).is_some_and(|age| age >= CHECK_IN_AFTER) && now >= leases.last_check_in + RETRY {
            self.check_in(proxy);
        }
        let leases = &mut self.proxies[proxy].leases;
        if leases.age(id, now).is_none_or(|age| age >= TRUST) {
            return false;
        }
        let held = leases.by_id.get_mut(id).unwrap();
        held.wants_renewal |= now + held.lease.length / 2 >= held.ends;
        self.count("hits by a lease");
        self.check_lease_use(message, owner);
        true
    }

    fn check_in(&mut self, proxy: usize) {
        let replica = self.pick_replica(proxy, &[]).filter(|number| self.answers(proxy, *number));
        let (now, leases) = (self.now, &mut self.proxies[proxy].leases);
        leases.last_check_in = now;
        leases.by_id.retain(|_, held| now < held.ends);
        leases.confirmed.retain(|pod, _| leases.by_id.values().any(|held| held.lease.pod == *pod));
        if self.plan.sabotage == Some(Sabotage::SkipCheckIns) {
            return leases.confirmed.values_mut().for_each(|at| *at = now);
        }
        let describe = |(pod, at): (&PodTag, &Time)| {
            let used = leases.by_id.values().filter(|held| held.wants_renewal && held.lease.pod == *pod);
            LeasedPod { pod: *pod, age: now.since(*at), renewals: used.map(|held| held.lease.clone()).collect() }
        };
        let leased = leases.confirmed.iter().map(describe).collect();
        let Some(void) = replica.and_then(|number| self.replicas[&number].keeper.check_in(leased)) else { return };
        leases.confirmed.retain(|pod, _| !void.pods.contains(pod));
        leases.confirmed.values_mut().for_each(|at| *at = now);
        let mut events = Vec::new();
        leases.by_id.retain(|_, held| {
            let (is_pod_void, is_void) =
                (void.pods.contains(&held.lease.pod), void.sessions.contains(&held.lease.session));
            events.extend(is_pod_void.then_some("leases void with their pod"));
            events.extend(is_void.then_some("leases void with their session"));
            if std::mem::take(&mut held.wants_renewal) && !is_pod_void {
                held.ends = now + held.lease.length;
                events.push("leases renewed");
            }
            !is_pod_void && !is_void
        });
        events.into_iter().for_each(|event| self.count(event));
        if !self.proxies[proxy].missed.is_empty() {
            self.hand_over_missed(proxy);
        }
    }

    /// For the oracle: notes the pods of whose drain every replica knows.
    pub(super) fn note_known_drains(&mut self) {
        for number in self.pods.keys() {
            let knows = |replica: &Replica| {
                replica.keeper.read(|fleet, _| fleet.pod(&uid(*number)).is_some_and(|pod| pod.drain().is_some()))
            };
            if self.replicas.values().all(knows) {
                self.drain_known_since.entry(*number).or_insert(self.now);
            } else {
                self.drain_known_since.remove(number);
            }
        }
    }

    fn check_lease_use(&mut self, message: &Message, pod: u32) {
        if self.drain_known_since.get(&pod).is_some_and(|since| self.now >= *since + TRUST) {
            self.fail(Some(message.session), format!("a request was routed by a lease on pod {pod}, which drains"));
        }
    }
}
