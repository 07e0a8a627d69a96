//! What a proxy may remember of a session, and what its memory counts for.

use std::net::SocketAddr;
use std::time::Duration;

use super::SessionScope;
use crate::drain::caching::Grant;
use crate::drain::exchange::{Exchange, Turn};
use crate::drain::lease_board::{Lease, PodTag, SessionTag};
use crate::drain::model::{Health, ServiceSpec};
use crate::drain::placement::{Route, Target};
use crate::drain::record::VoidedSession;
use crate::drain::topology::{Endpoints, Pod, address_in};
use crate::session::ending::Ending;
use crate::session::id::PodUid;
use crate::session::settings::Settings;
use crate::session::source::Place;
use crate::session::table::{Lifetimes, SessionTable, State};
use crate::session::time::Time;
use crate::timing::{LONGEST_LEASE, SHORTEST_CACHED_IDLE, TRUST, WRITE_PATIENCE};

/// A request with more ids than this gets no lease.
const MAX_LEASED_IDS: usize = 4;

/// What the proxy may remember of a request that has had its response.
pub(in crate::drain) fn grant(
    endpoints: Endpoints<'_>,
    table: &SessionTable,
    exchange: &mut Exchange,
    proxy_reports_load: bool,
    now: Time,
) -> Grant {
    let Some(pod) = exchange.pod.as_ref().and_then(|uid| endpoints.pod(uid)) else { return Grant::default() };
    let settings = &endpoints.spec.settings;
    let state = |key| {
        let (_, pin, state) = table.routing(key, Lifetimes::of(settings), now)?;
        (pin.owner == pod.spec().uid).then_some(state)
    };
    // A draining pod's requests all come here, so that its release is exact. For the rest, something else must be able
    // to say what is in flight when a drain begins.
    let is_safe = pod.spec().health == Health::Ready
        && !pod.is_leaving(&exchange.service)
        && (proxy_reports_load || pod.spec().has_sidecar_hook())
        && is_cacheable(settings);
    let state = exchange.routing_id().and_then(|id| state(id.key));
    let trust = state.map(|state| if is_safe && is_steady(state) { TRUST } else { Duration::ZERO });
    exchange.trusted = trust.unwrap_or_default();
    Grant { trust, minted: exchange.has_pinned_mints }
}

impl SessionScope<'_> {
    /// Lengthens a request's trust to a lease, unless it carries the ids of several sessions. The session then counts as
    /// used until the lease runs out.
    pub fn lease(&mut self, exchange: &mut Exchange, now: Time) -> Option<Lease> {
        let (session, routed_by) = (exchange.opened.first()?.0, exchange.routing_id()?.key);
        let is_carried = |key: &_| exchange.ids.iter().any(|id| id.key == *key);
        let ids: Vec<_> = exchange.opened.iter().map(|(_, key)| *key).filter(is_carried).collect();
        let is_one_session = exchange.opened.iter().all(|(other, _)| *other == session);
        if !is_one_session || !ids.contains(&routed_by) || ids.len() > MAX_LEASED_IDS {
            return None;
        }
        // Trailers or a body may yet reject a new id, which undoes its session only if that has had no other use.
        let is_grpc = exchange.request.first("content-type").is_some_and(|kind| kind.contains("grpc"));
        if exchange.adopted_at.is_some() && (is_grpc || exchange.body.is_some()) {
            return None;
        }
        let (pod, length) = (PodTag::of(exchange.pod.as_ref()?), self.lease_length());
        exchange.trusted = exchange.trusted.max(length);
        self.touch(session, routed_by, now + length);
        Some(Lease { pod, session: SessionTag::of(session), length, ids })
    }

    /// Returns whether this table has the lease's session, still as it was when the lease was granted.
    pub fn renew(&mut self, lease: &Lease, pod: &PodUid, now: Time) -> bool {
        let mut renews = |key| {
            let found = self.session(key, now).filter(|(_, pin, state)| pin.owner == *pod && is_steady(*state));
            let Some((session, ..)) = found else { return false };
            // The settings may have changed since. The worker then hears that its lease is void.
            let length = lease.length.min(self.lease_length());
            self.touch(session, key, now + length.max(TRUST));
            self.note_carried(session, key, now);
            SessionTag::of(session) == lease.session && length == lease.length
        };
        lease.ids.iter().all(|key| renews(*key))
    }

    /// No lease on `pod` can be used after `end`.
    pub fn end_leases(&mut self, pod: &PodUid, end: Time, budget: &mut usize) {
        self.table.limit_last_use(pod, end, budget);
    }

    /// Zero if the service can have no leases.
    pub(super) fn lease_length(&self) -> Duration {
        let length = LONGEST_LEASE.min(self.settings().idle_timeout() / self.common.leases_per_idle_timeout);
        if self.policy.cache && is_cacheable(self.settings()) { length } else { Duration::ZERO }
    }

    /// The proxy remembers `address` as the owner. If the table has none, it may have missed or lost the session.
    pub fn adopt_cached_owner(&mut self, target: &Target, exchange: &mut Exchange, address: SocketAddr, now: Time) {
        let spec = self.endpoints.spec;
        let pod = self.endpoints.pod_at(address);
        // The id may have been minted through a replica that this one does not hear from.
        let is_behind =
            self.policy.shared && (!self.peers.is_linked() || now >= self.peers.synced_at() + WRITE_PATIENCE);
        let pod = pod.filter(|pod| {
            address_in(pod, target) == Some(address) && may_have_unknown_session(spec, pod, is_behind, now)
        });
        if let Some(pod) = pod.filter(|_| exchange.routed_by.is_some() && exchange.owner.is_none()) {
            if exchange.awaits_first_answer() {
                exchange.turn = Turn::None;
            }
            self.set_route(exchange, Route::Placed(pod.spec().uid.clone(), address));
        }
    }
}

/// Every step that changes a table ends here, so no lease outlives its session unnoticed.
impl Drop for SessionScope<'_> {
    fn drop(&mut self) {
        let settings = self.settings();
        self.voided_sessions.extend(self.table.take_displaced().map(|(session, pin)| VoidedSession {
            session,
            idle_at: pin.last_used + settings.idle_timeout(),
            owner: pin.owner,
        }));
    }
}

/// The next answer may change the state of any other session.
fn is_steady(state: State) -> bool {
    matches!(state, State::Active | State::Streaming)
}

/// Whether the proxy can tell by itself each exchange that starts or ends a session.
fn is_cacheable(settings: &Settings) -> bool {
    let mut sources = settings.schemes().iter().flat_map(|scheme| &scheme.minted_in);
    settings.idle_timeout() >= SHORTEST_CACHED_IDLE
        && !settings.schemes().iter().any(|scheme| scheme.ended_by.contains(&Ending::StreamClose))
        && !sources.any(|source| matches!(source.place, Place::Json { .. } | Place::Event(_)) && source.on.is_none())
}

/// A draining pod or a guest has one only after a gap, or while this replica is behind. Otherwise the id is of a session that ended, and is new again.
fn may_have_unknown_session(service: &ServiceSpec, pod: &Pod, is_behind: bool, now: Time) -> bool {
    let in_doubt = is_behind || pod.record.unseen_until.is_some_and(|gap| now < gap + service.settings.idle_timeout());
    let is_closed = pod.is_leaving(&service.name) || pod.is_guest(&service.name);
    let is_serving = pod.spec().health != Health::Down && !pod.is_released();
    pod.takes_new_sessions(&service.name) || (is_closed && is_serving && in_doubt)
}
