//! Gathers what each part knows about a draining pod, for the release rule and for the status.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::Coordinator;
use crate::drain::drains::rule::{Evidence, PeerEvidence, ServiceEvidence, left_to_app_hook};
use crate::drain::model::Name;
use crate::drain::state::{Drain, Phase};
use crate::drain::status::DrainStatus;
use crate::drain::topology::{Pod, Service};
use crate::session::id::PodUid;
use crate::session::table::{Lifetimes, State};
use crate::session::time::Time;
use crate::timing::TRUST;

impl Coordinator {
    /// `drain` is the pod's own, or else its departure, in which only the services that it has left have a say.
    pub(super) fn evidence<'a>(&'a self, pod: &'a Pod, drain: &Drain, now: Time) -> Evidence<'a> {
        let (uid, is_departure) = (&pod.spec().uid, pod.drain().is_none());
        let counts = |name: &Name| !is_departure || drain.services.contains(name);
        let settled_at = self.drains.settled_at(uid, drain, self.policy.settle);
        // A drain cuts the pod's leases short, as soon as every replica knows of it.
        let leases_end = if is_departure { Time(u64::MAX) } else { now + TRUST };
        let of_service = |service: &'a Service| ServiceEvidence {
            settings: &service.spec.settings,
            sessions: service.table.count(uid),
            last_expiry: service.table.last_hold(uid, Lifetimes::of(&service.spec.settings), leases_end),
            unanswered: self.scopes.unanswered_before(&service.spec.name, settled_at),
        };
        let all_confirmed = if is_departure {
            self.peers.all_confirmed_departure(uid, drain.started, now)
        } else {
            self.peers.all_confirmed(uid, now)
        };
        let mut peers = PeerEvidence {
            all_confirmed: !self.is_cut_off() && all_confirmed,
            heard: self.peers.heard(),
            sessions: if self.is_cut_off() { 0 } else { self.peers.sessions_on(uid) },
            ..PeerEvidence::default()
        };
        for load in self.peers.loads(uid, is_departure) {
            peers.followed += load.in_flight;
            peers.load += load.load;
            peers.unanswered += load.unanswered;
        }
        Evidence {
            pod: &pod.record,
            is_ambient: self.tunnels.is_ambient(uid),
            services: self
                .topology
                .services_holding(pod)
                .filter(|service| counts(&service.spec.name))
                .map(of_service)
                .collect(),
            settled_at: settled_at.max(self.loads.unknown_until(now).unwrap_or_default()),
            followed: pod
                .spec()
                .services
                .keys()
                .filter(|name| counts(name))
                .map(|name| self.scopes.in_flight(name, uid))
                .sum(),
            load: self.loads.on(uid, counts),
            has_load_reports: self.loads.has_all_reports(self.peers.last_change().max(self.scopes.last_gap()), now),
            report: self.drains.report(uid).filter(|_| !is_departure),
            first_idle: self.drains.first_idle(uid),
            peers,
            lead_over_wall_clock: self.lead_over_wall_clock,
        }
    }

    /// The pod's drain, or else its departure from some of its services.
    pub(super) fn drain_of<'a>(&'a self, pod: &'a Pod) -> Option<&'a Drain> {
        pod.drain().or_else(|| self.drains.departure(&pod.spec().uid))
    }

    pub(super) fn sessions_in(&self, uid: &PodUid, services: &[Name]) -> u64 {
        services
            .iter()
            .filter_map(|name| self.topology.service(name))
            .map(|service| service.table.count(uid) as u64)
            .sum()
    }

    /// Those of the pod's sessions whose id no client has sent back.
    pub fn unreturned_on(&self, uid: &PodUid) -> u64 {
        let services = self.topology.pod(uid).into_iter().flat_map(|pod| self.topology.services_of(pod));
        services.map(|service| service.table.count_in(uid, &State::UNRETURNED) as u64).sum()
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
        let theirs = self.peers.loads(uid, false).flat_map(|load| load.proxies.iter().copied());
        // After a gap, any of them may have a stream that no replica follows.
        self.drains.proxies(uid).chain(theirs).filter(|_| pod.record.unseen_until.is_none()).collect()
    }

    pub fn leaving(&self) -> impl Iterator<Item = &Pod> {
        self.drains.leaving().filter_map(|uid| self.topology.pod(uid))
    }

    pub fn pods_being_held(&self) -> impl Iterator<Item = &Pod> {
        self.leaving().filter(|pod| self.drain_of(pod).is_some_and(|drain| drain.release.is_none()))
    }

    pub fn drains(&self, now: Time) -> Vec<DrainStatus> {
        let mut drains: Vec<DrainStatus> =
            self.drains.leaving().filter_map(|uid| self.drain_status(uid, now)).collect();
        drains.sort_by(|a, b| (a.started, &a.pod).cmp(&(b.started, &b.pod)));
        drains
    }

    pub fn drain_status(&self, uid: &PodUid, now: Time) -> Option<DrainStatus> {
        let pod = self.topology.pod(uid)?;
        let drain = self.drain_of(pod)?;
        let evidence = self.evidence(pod, drain, now);
        let holds = evidence.shown_holds(drain, now);
        Some(DrainStatus {
            uid: uid.clone(),
            pod: pod.spec().name.clone(),
            services: drain.services.clone(),
            cause: drain.cause,
            phase: drain.phase(),
            sessions: if pod.drain().is_some() {
                self.sessions_on(pod)
            } else {
                self.sessions_in(uid, &drain.services)
            },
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
