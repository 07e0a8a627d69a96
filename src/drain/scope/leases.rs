//! What a proxy may remember of a session, and what its memory counts for.

use std::net::SocketAddr;
use std::time::Duration;

use super::SessionScope;
use crate::drain::caching::Grant;
use crate::drain::exchange::Exchange;
use crate::drain::model::{Health, ServiceSpec};
use crate::drain::placement::{Route, Target};
use crate::drain::topology::{Endpoints, Pod, address_in};
use crate::session::ending::Ending;
use crate::session::settings::Settings;
use crate::session::source::Place;
use crate::session::table::{SessionTable, Standing};
use crate::session::time::Time;
use crate::timing::{SHORTEST_CACHED_IDLE, TRUST};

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
    let standing = |key| {
        let pin = table.current(key, settings.idle_timeout(), now)?;
        (pin.owner == pod.spec().uid && pin.standing != Standing::Replaced).then_some(pin.standing)
    };
    // A draining pod's requests all come here, so that its release is exact. For the rest, something else must be able
    // to say what is in flight when a drain begins.
    let is_safe = pod.takes_new_sessions(&exchange.service)
        && (proxy_reports_load || pod.spec().has_sidecar_hook())
        && is_cacheable(settings);
    let trust = exchange
        .key
        .and_then(standing)
        .map(|standing| if is_safe && standing == Standing::Live { TRUST } else { Duration::ZERO });
    exchange.trusted = trust.unwrap_or_default();
    Grant { trust, minted: exchange.opened.iter().any(|key| Some(*key) != exchange.key && standing(*key).is_some()) }
}

impl SessionScope<'_> {
    /// The proxy remembers `address` as the owner. If the table has none, it may have missed or lost the session.
    pub fn adopt_cached_owner(&mut self, target: &Target, exchange: &mut Exchange, address: SocketAddr, now: Time) {
        let spec = self.endpoints.spec;
        let pod = self.endpoints.pod_at(address);
        let pod =
            pod.filter(|pod| address_in(pod, target) == Some(address) && may_have_unknown_session(spec, pod, now));
        if let Some(pod) = pod.filter(|_| exchange.key.is_some() && exchange.owner.is_none()) {
            self.set_route(exchange, Route::Placed(pod.spec().uid.clone(), address));
        }
    }
}

/// Whether the proxy can tell by itself each exchange that starts or ends a session.
fn is_cacheable(settings: &Settings) -> bool {
    let mut sources = settings.schemes().iter().flat_map(|scheme| &scheme.minted_in);
    settings.idle_timeout() >= SHORTEST_CACHED_IDLE
        && !settings.schemes().iter().any(|scheme| scheme.ended_by.contains(&Ending::StreamClose))
        && !sources.any(|source| matches!(source.place, Place::Json { .. } | Place::Event(_)) && source.on.is_none())
}

/// A draining pod has one only after a gap. Otherwise the id is of a session that ended, and is new again.
fn may_have_unknown_session(service: &ServiceSpec, pod: &Pod, now: Time) -> bool {
    let in_doubt = pod.record.unseen_until.is_some_and(|gap| now < gap + service.settings.idle_timeout());
    let leaving = pod.is_leaving(&service.name) && pod.spec().health != Health::Down;
    pod.takes_new_sessions(&service.name) || (leaving && in_doubt)
}
