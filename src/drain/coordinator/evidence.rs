//! Gathers what each part knows about a draining pod, for the release rule and for the status.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::Coordinator;
use crate::drain::drains::rule::{Evidence, PeerEvidence, ServiceEvidence, left_to_app_hook};
use crate::drain::state::{Drain, Phase};
use crate::drain::status::DrainStatus;
use crate::drain::topology::{Pod, Service};
use crate::session::id::PodUid;
use crate::session::time::Time;

impl Coordinator {
    pub(super) fn evidence<'a>(&'a self, pod: &'a Pod, drain: &Drain, now: Time) -> Evidence<'a> {
        let uid = &pod.spec().uid;
        let settled_at = self.drains.settled_at(uid, drain, self.policy.settle);
        let of_service = |service: &'a Service| ServiceEvidence {
            settings: &service.spec.settings,
            sessions: service.table.count(uid),
            last_expiry: service.table.last_expiry(uid, service.spec.settings.idle_timeout()),
            unanswered: self.scopes.unanswered_before(&service.spec.name, settled_at),
        };
        let mut peers = PeerEvidence {
            all_confirmed: !self.is_cut_off() && self.peers.all_confirmed(uid, now),
            heard: self.peers.heard(),
            ..PeerEvidence::default()
        };
        for load in self.peers.loads(uid) {
            peers.followed += load.in_flight;
            peers.load += load.load;
            peers.unanswered += load.unanswered;
        }
        Evidence {
            pod: &pod.record,
            services: self.topology.services_holding(pod).map(of_service).collect(),
            settled_at,
            followed: self.followed_on(pod),
            load: self.drains.load_on(uid),
            report: self.drains.report(uid),
            peers,
        }
    }

    pub(super) fn followed_on(&self, pod: &Pod) -> u32 {
        pod.spec().services.keys().map(|name| self.scopes.in_flight(name, &pod.spec().uid)).sum()
    }

    pub fn sessions_on(&self, pod: &Pod) -> u64 {
        self.topology.services_of(pod).map(|service| service.table.count(&pod.spec().uid) as u64).sum()
    }

    pub fn waits_for_app_hook(&self, pod: &Pod) -> bool {
        self.topology.services_holding(pod).any(|service| left_to_app_hook(pod.spec(), &service.spec.settings))
    }

    pub fn counted_proxies(&self, pod: &Pod) -> BTreeSet<IpAddr> {
        let uid = &pod.spec().uid;
        let theirs = self.peers.loads(uid).flat_map(|load| load.proxies.iter().copied());
        // After a gap, any of them may have a stream that no replica follows.
        self.drains.proxies(uid).chain(theirs).filter(|_| pod.record.unseen_until.is_none()).collect()
    }

    pub fn leaving(&self) -> impl Iterator<Item = &Pod> {
        self.drains.leaving().filter_map(|uid| self.topology.pod(uid))
    }

    pub fn drains(&self, now: Time) -> Vec<DrainStatus> {
        let mut drains: Vec<DrainStatus> =
            self.drains.leaving().filter_map(|uid| self.drain_status(uid, now)).collect();
        drains.sort_by(|a, b| (a.started, &a.pod).cmp(&(b.started, &b.pod)));
        drains
    }

    pub fn drain_status(&self, uid: &PodUid, now: Time) -> Option<DrainStatus> {
        let pod = self.topology.pod(uid)?;
        let drain = pod.drain()?;
        let evidence = self.evidence(pod, drain, now);
        let holds = evidence.shown_holds(drain, now);
        Some(DrainStatus {
            uid: uid.clone(),
            pod: pod.spec().name.clone(),
            services: drain.services.clone(),
            cause: drain.cause,
            phase: drain.phase(),
            sessions: self.sessions_on(pod),
            sessions_at_start: drain.sessions_at_start,
            in_flight: match drain.phase() {
                Phase::Draining => evidence.in_flight(),
                Phase::Released => evidence.followed,
                Phase::Exited => 0,
            },
            started: drain.started,
            deadline: drain.deadline,
            expected_end: evidence.expected_end(drain, &holds, now),
            release: drain.release,
            holds,
        })
    }
}
