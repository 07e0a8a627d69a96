//! The way into the core. Every method forwards to the coordinator or to one of its parts.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::caching::Grant;
use super::coordinator::{Coordinator, Preview};
use super::exchange::{Exchange, Upstream};
use super::faults::{Fault, FaultKind};
use super::holding::Refusal;
use super::lease_board::{Lease, LeaseBoard};
use super::model::{Health, Name, PodSpec, Report, ServiceSpec};
use super::output::{Change, Counters, Output, Totals};
use super::placement::Target;
pub use super::policy::Policy;
use super::record::{Outbox, Record};
use super::replica::Heartbeat;
pub(crate) use super::scope::Memory;
use super::state::Phase;
use super::status::DrainStatus;
pub use super::topology::{Pod, Service, Traffic};
use super::tunnels::Tunnel;
use crate::session::body::Found;
use crate::session::id::{HashKey, PodUid, SessionKey};
use crate::session::message::Headers;
use crate::session::time::Time;

pub struct Fleet(Coordinator);

impl Fleet {
    pub fn new(policy: Policy, key: HashKey) -> Self {
        Self(Coordinator::new(policy, key))
    }

    #[cfg(test)]
    pub(crate) fn policy_mut(&mut self) -> &mut Policy {
        self.0.policy_mut()
    }

    pub fn policy(&self) -> Policy {
        self.0.policy()
    }

    pub fn key(&self) -> &HashKey {
        self.0.scopes().key()
    }

    pub fn totals(&self) -> &Totals {
        self.0.totals()
    }

    pub(crate) fn counters(&self) -> Counters {
        self.0.scopes().counters()
    }

    pub(crate) fn totals_of(&self, service: &Name) -> super::output::ServiceTotals {
        self.0.scopes().totals_of(service)
    }

    /// What has happened since the last call, in the terms of store format 1.
    pub fn take_output(&mut self) -> Output {
        self.0.take_output().into()
    }

    pub(crate) fn take_outbox(&mut self) -> Outbox {
        self.0.take_output()
    }

    /// Lets time act, however long that takes.
    pub fn advance(&mut self, now: Time) {
        while self.0.advance(now) {}
    }

    /// Lets time act on the drains and on one batch of sessions. Returns whether more are due.
    pub(crate) fn advance_one_batch(&mut self, now: Time) -> bool {
        self.0.advance(now)
    }

    /// By how much the fleet's time is ahead of the system's clock, since that was stepped back.
    pub(crate) fn set_lead_over_wall_clock(&mut self, lead: Duration) {
        self.0.set_lead_over_wall_clock(lead);
    }

    /// A random number, which keeps the cookies that two replicas make apart.
    pub(crate) fn set_nonce(&mut self, nonce: u64) {
        self.0.scopes_mut().set_nonce(nonce);
    }
}

/// Services and pods.
impl Fleet {
    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.0.topology().service(name)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.0.topology().services()
    }

    /// The services of the group that this one is in. Empty if it is in none.
    pub(crate) fn group_of(&self, name: &Name) -> impl Iterator<Item = &Service> + use<'_> {
        self.0.topology().group_of(name)
    }

    pub fn pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.0.topology().pod(uid)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.0.topology().pods()
    }

    /// In any namespace.
    pub(crate) fn pods_named(&self, name: &str) -> impl Iterator<Item = &Pod> {
        self.0.topology().pods_named(name)
    }

    pub fn members<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a Pod> + Clone {
        self.0.topology().members(service)
    }

    /// The service's pods that only another replica's sources list.
    pub(crate) fn peers_members<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a Pod> {
        self.0.topology().peers_members(service)
    }

    pub fn services_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Service> {
        self.0.topology().services_of(pod)
    }

    pub fn apply_service(&mut self, spec: ServiceSpec) {
        self.0.apply_service(spec);
    }

    /// Says whether a release tool switches the selector of a service that has been applied.
    pub(crate) fn set_switched(&mut self, name: &Name, is_switched: bool) {
        self.0.set_switched(name, is_switched);
    }

    /// The service is no longer wanted. Drains that have begun finish first.
    pub fn retire_service(&mut self, name: &Name, now: Time) {
        self.0.retire_service(name, now);
    }

    /// The service is gone, and with it its sessions, unless its group can still reach them.
    pub fn delete_service(&mut self, name: &Name) {
        self.0.delete_service(name);
    }

    /// Records what a source says of a pod, and starts or cancels its drain accordingly.
    pub fn apply_pod(&mut self, spec: PodSpec, now: Time) {
        self.0.apply_pod(spec, now);
    }

    /// No service lists the pod any more. It drains.
    pub fn withdraw_pod(&mut self, uid: &PodUid, now: Time) {
        self.0.withdraw_pod(uid, now);
    }

    pub fn set_health(&mut self, uid: &PodUid, health: Health, now: Time) {
        self.0.set_health(uid, health, now);
    }

    /// The pod's application has restarted, too quickly to be seen down.
    pub(crate) fn note_restart(&mut self, uid: &PodUid, running_since: Time, now: Time) {
        self.0.note_restart(uid, running_since, now);
    }

    /// The pod has exited. Its sessions end with it.
    pub fn remove_pod(&mut self, uid: &PodUid, now: Time) {
        self.0.remove_pod(uid, now);
    }

    /// Says how a pod is reached, until it is removed.
    pub(crate) fn set_tunnel(&mut self, uid: &PodUid, tunnel: Tunnel) {
        self.0.set_tunnel(uid, tunnel);
    }

    /// How the pod to which a request has been routed is reached.
    pub(crate) fn tunnel_to_pod_of(&self, exchange: &Exchange) -> Tunnel {
        self.0.tunnel_to_pod_of(exchange)
    }

    /// Until when a waypoint's request must wait, because its balancer would have no host to pick.
    pub(crate) fn stand_in_due(&self, target: &Target) -> Option<Time> {
        self.0.stand_in_due(target)
    }
}

/// Requests and sessions.
impl Fleet {
    /// Routes a request. `None` if the service is not ours.
    pub fn request(&mut self, target: &Target, request: Headers, now: Time) -> Option<Exchange> {
        self.0.request(target, request, now)
    }

    /// Routes the request again if one of its ids has been pinned since.
    pub fn reconsider(&mut self, target: &Target, exchange: &mut Exchange, now: Time) {
        self.0.reconsider(target, exchange, now);
    }

    /// The proxy remembers `address` as the owner. If the table has none, it may have missed or lost the session.
    pub fn heed_cache(&mut self, target: &Target, exchange: &mut Exchange, address: SocketAddr, now: Time) {
        if let Some(mut scope) = self.0.scope(&exchange.service) {
            scope.adopt_cached_owner(target, exchange, address, now);
        }
    }

    /// Learns from the response headers. Returns a `Set-Cookie` to send in place of any of that name, if the client is
    /// owed one.
    pub fn response(
        &mut self,
        exchange: &mut Exchange,
        upstream: Upstream,
        response: &Headers,
        now: Time,
    ) -> Option<String> {
        self.0.response(exchange, upstream, response, now)
    }

    /// For a request that has had its response. `None` if proxies have no cache.
    pub fn grant(&self, exchange: &mut Exchange, proxy_reports_load: bool, now: Time) -> Option<Grant> {
        self.0.grant(exchange, proxy_reports_load, now)
    }

    /// As `grant`, for a proxy that checks in, and so may get a lease too.
    pub(crate) fn grant_with_lease(
        &mut self,
        exchange: &mut Exchange,
        proxy_reports_load: bool,
        now: Time,
    ) -> Option<(Grant, Option<Lease>)> {
        self.0.grant_with_lease(exchange, proxy_reports_load, now)
    }

    pub(crate) fn lease_board(&self) -> &Arc<LeaseBoard> {
        self.0.lease_board()
    }

    /// Call this before the output is taken.
    pub(crate) fn update_lease_board(&mut self, now: Time) {
        self.0.update_lease_board(now);
    }

    #[cfg(test)]
    pub(crate) fn set_leases_per_idle_timeout(&mut self, count: u32) {
        self.0.scopes_mut().set_leases_per_idle_timeout(count);
    }

    /// Pins an id that the exchange's body reader found.
    pub fn minted_in_body(&mut self, exchange: &mut Exchange, minted: &Found, now: Time) {
        self.0.step(&exchange.service.clone(), now, |scope| scope.minted_in_body(exchange, minted, now));
        self.0.note_collisions_in_group(exchange, now);
    }

    /// A gRPC call's outcome is in its trailers.
    pub fn trailers(&mut self, exchange: &Exchange, trailers: &Headers, now: Time) {
        self.0.step(&exchange.service, now, |scope| scope.trailers(exchange, trailers, now));
    }

    /// The request is over, however it ended.
    pub fn finish(&mut self, exchange: &mut Exchange, now: Time) {
        if let Some(mut scope) = self.0.scope(&exchange.service) {
            scope.finish(exchange, now);
        }
    }

    /// The request can no longer be followed, and may well go on.
    pub(crate) fn abandon(&mut self, exchange: &mut Exchange, now: Time) {
        self.0.step(&exchange.service.clone(), now, |scope| scope.abandon(exchange, now));
    }

    /// Another replica will route the request instead.
    pub(crate) fn withdraw(&mut self, exchange: &mut Exchange, now: Time) {
        self.0.step(&exchange.service.clone(), now, |scope| scope.withdraw(exchange, now));
    }

    /// Learns from an exchange that a proxy routed to `pod` with no answer from us.
    pub(crate) fn note_missed(
        &mut self,
        target: &Target,
        request: Headers,
        pod: SocketAddr,
        response: &Headers,
        now: Time,
    ) {
        let service = self.0.sibling_for(target, &request, now).unwrap_or_else(|| target.service.clone());
        self.0.step(&service, now, |scope| scope.missed(target, request, pod, response, now));
    }

    pub(crate) fn note_unreadable_body(&mut self) {
        self.0.scopes_mut().note_unreadable_body();
    }

    /// How often two of the service's pods have minted the same id, by all replicas' counts.
    pub(crate) fn id_collisions(&self, service: &Name) -> u64 {
        self.0.id_collisions(service)
    }

    /// The same for all services, by this replica's count.
    pub(crate) fn own_id_collisions(&self) -> u64 {
        self.0.scopes().id_collisions().values().sum()
    }

    /// Those of the pod's sessions whose id no client has sent back.
    pub(crate) fn unreturned_on(&self, uid: &PodUid) -> u64 {
        self.0.unreturned_on(uid)
    }

    /// What a drain of the pod would hold if it began now.
    pub(crate) fn preview(&self, uid: &PodUid, now: Time) -> Option<Preview> {
        self.0.preview(uid, now)
    }

    /// Whether the request keeps a draining pod from being released.
    pub fn holds_a_drain(&self, exchange: &Exchange) -> bool {
        self.0.holds_a_drain(exchange)
    }

    /// Whether the request holds a drain, or would hold a later one that nothing else could tell of it.
    pub(crate) fn must_follow_to_its_end(&self, exchange: &Exchange) -> bool {
        self.holds_a_drain(exchange) || self.tunnel_to_pod_of(exchange) == Tunnel::Required
    }

    pub fn open_requests(&self) -> usize {
        self.0.scopes().open_requests()
    }

    pub fn sessions_on(&self, pod: &Pod) -> u64 {
        self.0.sessions_on(pod)
    }

    pub(crate) fn set_memory(&mut self, memory: Memory) {
        self.0.scopes_mut().set_memory(memory);
    }

    /// Returns whether there was such a session.
    pub fn end_session(&mut self, name: &Name, key: SessionKey) -> bool {
        self.end_session_at(name, key, Time(0))
    }

    pub(crate) fn end_session_at(&mut self, name: &Name, key: SessionKey, now: Time) -> bool {
        self.0.scope(name).is_some_and(|mut scope| scope.end_session(key, now))
    }
}

/// Drains.
impl Fleet {
    pub fn draining(&self) -> impl Iterator<Item = &Pod> {
        self.0.leaving().filter(|pod| pod.phase() == Some(Phase::Draining))
    }

    /// The pods that are draining, or leaving some of their services.
    pub(crate) fn pods_being_held(&self) -> impl Iterator<Item = &Pod> {
        self.0.pods_being_held()
    }

    /// Oldest first.
    pub fn drains(&self, now: Time) -> Vec<DrainStatus> {
        self.0.drains(now)
    }

    pub fn drain_status(&self, uid: &PodUid, now: Time) -> Option<DrainStatus> {
        self.0.drain_status(uid, now)
    }

    /// Starts a drain without a delete. A pod that already has one keeps it.
    pub fn start_drain(&mut self, uid: &PodUid, now: Time) {
        self.0.start_drain(uid, now);
    }

    pub fn cancel_drain(&mut self, uid: &PodUid, now: Time) -> Result<(), Refusal> {
        self.0.cancel_drain(uid, now)
    }

    pub fn release_now(&mut self, uid: &PodUid, now: Time) -> Result<(), Refusal> {
        self.0.release_now(uid, now)
    }

    pub fn report(&mut self, uid: &PodUid, report: Report, now: Time) {
        self.0.report(uid, report, now);
    }

    /// Replaces what a proxy has counted. With nothing, the proxy is forgotten.
    pub fn note_load(&mut self, proxy: u64, counts: impl IntoIterator<Item = (Name, SocketAddr, u32)>) {
        let mut counts = counts.into_iter().peekable();
        // With no time given, the count never goes out of date.
        if counts.peek().is_some() {
            self.0.note_load(proxy, counts, Time(u64::MAX))
        } else {
            self.0.forget_proxy(proxy)
        }
    }

    /// Replaces what a proxy has counted. Its load is unknown if the next report is overdue.
    pub(crate) fn note_load_report(
        &mut self,
        proxy: u64,
        counts: impl IntoIterator<Item = (Name, SocketAddr, u32)>,
        now: Time,
    ) {
        self.0.note_load(proxy, counts, now);
    }

    pub(crate) fn note_proxy_disconnected(&mut self, proxy: u64) {
        self.0.note_proxy_disconnected(proxy);
    }

    /// Whether the application's own preStop runs at once and has a say in the release.
    pub fn waits_for_app_hook(&self, pod: &Pod) -> bool {
        self.0.waits_for_app_hook(pod)
    }

    /// The addresses of the proxies whose requests to the pod are all counted.
    pub fn counted_proxies(&self, pod: &Pod) -> BTreeSet<IpAddr> {
        self.0.counted_proxies(pod)
    }
}

/// Gaps.
impl Fleet {
    /// The pod may have gained sessions up to `until` that the table lacks.
    pub fn mark_unseen(&mut self, uid: &PodUid, until: Time) {
        self.0.mark_untracked_sessions(uid, until);
    }

    /// Counts every session as used at `now`.
    pub fn touch_all(&mut self, now: Time) {
        self.0.touch_all(now);
    }

    /// Proxies routed without us from `since` until `now`.
    pub fn note_gap(&mut self, since: Time, now: Time) {
        self.0.note_gap(since, now);
    }

    /// A proxy has routed requests to this service without us, and cannot say which.
    pub(crate) fn note_gap_in(&mut self, service: &Name, now: Time) {
        self.0.note_gap_in(service, now);
    }

    /// The fault has just happened. It is shown for a minute.
    pub(crate) fn note_fault(&mut self, kind: FaultKind, now: Time) {
        self.0.note_fault(kind, now);
    }

    /// The fault is shown until this says that it is over.
    pub(crate) fn set_fault(&mut self, kind: FaultKind, is_present: bool) {
        self.0.set_fault(kind, is_present);
    }

    pub(crate) fn faults(&self, now: Time) -> Vec<Fault> {
        self.0.faults(now)
    }
}

/// The store and the other replicas.
impl Fleet {
    /// Takes in what a store holds: services, then pods, then pins.
    pub fn load(&mut self, change: Change, now: Time) {
        self.0.load(change.into(), now);
    }

    pub(crate) fn load_record(&mut self, record: Record, now: Time) {
        self.0.load(record, now);
    }

    /// Takes in a change that another replica wrote in store format 1.
    pub fn absorb(&mut self, change: Change, now: Time) {
        self.0.absorb(change.into(), now);
    }

    pub(crate) fn absorb_record(&mut self, record: Record, now: Time) {
        self.0.absorb(record, now);
    }

    /// Takes in a record from a store that may have been restored from a snapshot.
    pub(crate) fn absorb_stored(&mut self, record: Record, now: Time) {
        self.0.absorb_stored(record, now);
    }

    /// The service, its pods and its pins, for a store that has lost them.
    pub fn records_of(&self, name: &Name) -> Vec<Change> {
        let sessions = (0..=u8::MAX).flat_map(|page| self.session_records(name, &self.sessions_in_page(name, page)));
        self.service_records(name).into_iter().chain(sessions).map(Change::from).collect()
    }

    /// The records of a service and of its pods.
    pub(crate) fn service_records(&self, name: &Name) -> Vec<Record> {
        self.0.service_records(name)
    }

    /// The sessions in one of the 256 pages of a service's table.
    pub(crate) fn sessions_in_page(&self, name: &Name, page: u8) -> Vec<SessionKey> {
        self.0.sessions_in_page(name, page)
    }

    /// The records of all ids of these sessions.
    pub(crate) fn session_records(&self, name: &Name, sessions: &[SessionKey]) -> Vec<Record> {
        self.0.session_records(name, sessions)
    }

    /// How many replicas there are, with this one.
    pub fn replicas(&self) -> usize {
        self.0.replicas()
    }

    pub(crate) fn peers_refills(&self) -> Vec<(String, Time)> {
        self.0.peers_refills()
    }

    pub fn is_cut_off(&self) -> bool {
        self.0.is_cut_off()
    }

    pub fn presence(&self, now: Time) -> Heartbeat {
        self.0.heartbeat(now).0
    }

    pub(crate) fn heartbeat(&self, id: &str, now: Time) -> Record {
        let (presence, detail) = self.0.heartbeat(now);
        Record::Heartbeat(id.into(), presence, Box::new(detail))
    }

    /// Whether some pod's release waits for this replica's heartbeats.
    pub(crate) fn has_running_drain(&self) -> bool {
        self.0.is_any_replica_holding()
    }

    /// Whether the table may lack sessions that the other replicas have made.
    pub(crate) fn is_behind(&self, now: Time) -> bool {
        self.0.is_behind(now)
    }

    /// Everything in the store up to now has been absorbed, so silence means death.
    pub fn synced(&mut self, now: Time) {
        self.0.synced(now);
    }

    /// As `synced`, for a read of the store that began at `began` and has ended only `now`.
    pub(crate) fn synced_as_of(&mut self, began: Time, now: Time) {
        self.0.note_if_behind(now);
        self.0.synced(began);
    }

    /// The log no longer had our place, so the store's records have been read instead.
    pub(crate) fn note_refill(&mut self, now: Time) {
        self.0.note_refill(now);
    }

    /// Whether this replica is in the middle of writing sessions that the store and the others may lack.
    pub(crate) fn set_republishing(&mut self, is_republishing: bool) {
        self.0.set_republishing(is_republishing);
    }

    /// Whether another replica may have missed our pods' records since the last call.
    pub(crate) fn take_request_for_pods(&mut self) -> bool {
        self.0.take_request_for_pods()
    }

    /// The store is out of reach. Others may be using sessions that look idle from here.
    pub fn cut_off(&mut self, _now: Time) {
        self.0.cut_off();
    }

    /// Does one batch of the work of `leave`. Returns whether more is left.
    pub(crate) fn prepare_to_leave(&mut self, now: Time) -> bool {
        self.0.prepare_to_leave(now)
    }

    /// This replica is about to stop. The last one stays on record, so that the next knows when the gap began.
    pub fn leave(&mut self, id: &str, now: Time) {
        self.0.leave(id, now);
    }

    /// The store has an older table under another key, against which our pins mean nothing.
    pub fn rekey(&mut self, key: HashKey, now: Time) {
        self.0.rekey(key, now);
    }
}
