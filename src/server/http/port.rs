//! One port's quotas, and the record of what it has refused.

use std::net::IpAddr;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tonic::Status;

use super::handshakes::HandshakeResults;
use super::limits::{Limits, MAX_HEADER_BYTES};
use super::quota::Quota;
use crate::server::sparingly::Sparingly;

/// Recording a gap visits every pod under the fleet's lock, so a flood of refusals records one only this often.
const GAP_PERIOD: Duration = Duration::from_secs(1);

type Labels = Vec<(&'static str, &'static str)>;

/// The limit that a connection or a request was refused for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the port has all the connections that it takes; add replicas, or raise the limit on open files")]
    Connections,
    #[error("its address has too many connections; close some")]
    PeerConnections,
    #[error("too many TLS handshakes are unfinished; try again")]
    Handshakes,
    #[error("the TLS handshake took too long")]
    SlowHandshake,
    #[error("the TLS handshake failed; a proxy needs a certificate from one of the mesh's roots")]
    FailedHandshake,
    #[error("the request took too long to arrive")]
    SlowRequest,
    #[error("too many requests are open; try again")]
    Requests,
    #[error("the request's headers are longer than {MAX_HEADER_BYTES} bytes; send fewer")]
    LargeHeaders,
    #[error("the request's body is too large; send less")]
    LargeBody,
    #[error("too many large requests are open; try again")]
    Bodies,
}

impl Refusal {
    const LABELS: [(Self, &str); 10] = [
        (Self::Connections, "connections"),
        (Self::PeerConnections, "peer_connections"),
        (Self::Handshakes, "handshakes"),
        (Self::SlowHandshake, "slow_handshake"),
        (Self::FailedHandshake, "failed_handshake"),
        (Self::SlowRequest, "slow_request"),
        (Self::Requests, "requests"),
        (Self::LargeHeaders, "large_headers"),
        (Self::LargeBody, "large_body"),
        (Self::Bodies, "bodies"),
    ];

    pub fn response(self, is_grpc: bool) -> Response {
        let (status, grpc): (_, fn(String) -> Status) = match self {
            Self::SlowRequest => (StatusCode::REQUEST_TIMEOUT, Status::deadline_exceeded),
            Self::LargeHeaders => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, Status::resource_exhausted),
            Self::LargeBody => (StatusCode::PAYLOAD_TOO_LARGE, Status::resource_exhausted),
            _ => (StatusCode::TOO_MANY_REQUESTS, Status::resource_exhausted),
        };
        if is_grpc { grpc(self.to_string()).into_http() } else { (status, format!("{self}\n")).into_response() }
    }
}

/// The metrics of all ports.
#[derive(Clone, Default)]
pub struct PortMetrics {
    refusals: Family<Labels, Counter>,
    connections: Family<Labels, Gauge>,
    capacity: Family<Labels, Gauge>,
}

impl PortMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let Self { refusals, connections, capacity } = metrics.clone();
        registry.register("listener_refusals", "Connections and requests refused, by port and limit", refusals);
        registry.register("listener_connections", "Open connections, by port", connections);
        registry.register("listener_capacity", "The connections that each port takes", capacity);
        metrics
    }

    pub fn port(&self, limits: Limits) -> Port {
        let port = ("port", limits.name);
        self.capacity.get_or_create(&vec![port]).set(limits.connections.total as i64);
        let record = |(refusal, reason)| {
            (refusal, self.refusals.get_or_create(&vec![port, ("reason", reason)]).clone(), Sparingly::default())
        };
        Port {
            limits,
            connections: Quota::new(limits.connections),
            handshakes: Quota::new(limits.handshakes),
            requests: Quota::new(limits.requests),
            bodies: Quota::new(limits.bodies),
            refusals: Refusal::LABELS.map(record).into(),
            results: HandshakeResults::default(),
            gaps: Sparingly::every(GAP_PERIOD),
            open: self.connections.get_or_create(&vec![port]).clone(),
        }
    }
}

pub struct Port {
    pub(super) limits: Limits,
    pub(super) connections: Quota,
    pub(super) handshakes: Quota,
    pub(super) requests: Quota,
    pub(super) bodies: Quota,
    pub(super) open: Gauge,
    pub(super) results: HandshakeResults,
    pub(super) gaps: Sparingly,
    refusals: Vec<(Refusal, Counter, Sparingly)>,
}

impl Port {
    pub fn handshake_results(&self) -> HandshakeResults {
        self.results.clone()
    }

    /// Counts the refusal, and logs it unless one of its kind has just been logged.
    pub(super) fn record(&self, peer: IpAddr, refusal: Refusal) -> Refusal {
        if let Some((_, counter, log)) = self.refusals.iter().find(|(kind, ..)| *kind == refusal) {
            let so_far = counter.inc() + 1;
            log.run(|| tracing::warn!(port = self.limits.name, %peer, so_far, "refused a caller: {refusal}"));
        }
        refusal
    }
}
