//! What is wrong with the coordinator or its surroundings at the moment, for the log, the metrics and the status.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::model::Name;
use crate::session::time::Time;

/// A fault that is over at once is shown for this long, so that a scrape sees it.
const SHOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FaultKind {
    StoreAway,
    StoreSlow,
    StoreFull,
    StoreLostWrites,
    ReplicaSilent,
    PodsDiffer,
    Stalled,
    ClockStepped,
    RoutedWithoutUs,
    TableFull,
    IdCollision,
    WebhookUnreachable,
    NoMeshRoots,
    NoFilters,
    HandshakesRefused,
    ConfigRejected,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Fault {
    pub kind: FaultKind,
    /// `None` if it concerns the whole replica.
    pub service: Option<Name>,
}

/// Each fault, and until when it is shown.
#[derive(Default)]
pub(super) struct Faults(BTreeMap<Fault, Time>);

impl FaultKind {
    pub const ALL: [Self; 16] = [
        Self::StoreAway,
        Self::StoreSlow,
        Self::StoreFull,
        Self::StoreLostWrites,
        Self::ReplicaSilent,
        Self::PodsDiffer,
        Self::Stalled,
        Self::ClockStepped,
        Self::RoutedWithoutUs,
        Self::TableFull,
        Self::IdCollision,
        Self::WebhookUnreachable,
        Self::NoMeshRoots,
        Self::NoFilters,
        Self::HandshakesRefused,
        Self::ConfigRejected,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::StoreAway => "store_away",
            Self::StoreSlow => "store_slow",
            Self::StoreFull => "store_full",
            Self::StoreLostWrites => "store_lost_writes",
            Self::ReplicaSilent => "replica_silent",
            Self::PodsDiffer => "pods_differ",
            Self::Stalled => "stalled",
            Self::ClockStepped => "clock_stepped",
            Self::RoutedWithoutUs => "routed_without_us",
            Self::TableFull => "table_full",
            Self::IdCollision => "id_collision",
            Self::WebhookUnreachable => "webhook_unreachable",
            Self::NoMeshRoots => "no_mesh_roots",
            Self::NoFilters => "no_filters",
            Self::HandshakesRefused => "handshakes_refused",
            Self::ConfigRejected => "config_rejected",
        }
    }

    fn explanation(self) -> &'static str {
        match self {
            Self::StoreAway => "the store is out of reach; sessions are routed from memory, and drains wait",
            Self::StoreSlow => {
                "the store answers slowly; other replicas hear late of new sessions, and drains may wait"
            }
            Self::StoreFull => {
                "the store is out of memory; new sessions are kept by the replicas alone; raise its maxmemory"
            }
            Self::StoreLostWrites => "the store lost writes; this replica has written its sessions to it again",
            Self::ReplicaSilent => {
                "another replica is silent; no session expires and drains wait until it answers or counts as dead"
            }
            Self::PodsDiffer => {
                "another replica lists a pod that this one does not; its sessions are routed on that replica's word"
            }
            Self::Stalled => {
                "this replica stood still, so proxies may have routed without it; drains wait out idle-timeout"
            }
            Self::ClockStepped => "the system clock was stepped; timeouts and deadlines go by the monotonic clock",
            Self::RoutedWithoutUs => {
                "a proxy routed requests with no answer from drainkeeper; drains wait out idle-timeout"
            }
            Self::TableFull => {
                "its table is full; new sessions are served unpinned, and drains wait out idle-timeout; raise --max-sessions or the memory limit"
            }
            Self::IdCollision => {
                "two pods minted the same session id, so one client is routed to the wrong pod; add sticky-cookie to its session setting"
            }
            Self::WebhookUnreachable => {
                "the API server gets no answer from drainkeeper's webhook, so new pods get no hook; let it reach the coordinator's webhook port, or change webhook.port"
            }
            Self::NoMeshRoots => {
                "the mesh's root certificates were not found, so no proxy can ask and nothing is pinned; say where they are, in the chart's values under istio.roots"
            }
            Self::NoFilters => {
                "drainkeeper's EnvoyFilters are missing, so nothing is pinned; the leader's log says why it cannot write them"
            }
            Self::HandshakesRefused => {
                "the mesh's proxies fail their TLS handshakes with drainkeeper, and pin nothing; name the roots of their certificates, in the chart's values under istio.roots"
            }
            Self::ConfigRejected => {
                "a plain Envoy has rejected its configuration, and may pin nothing; correct the cause that the coordinator's log gives"
            }
        }
    }
}

impl From<FaultKind> for Fault {
    fn from(kind: FaultKind) -> Self {
        Self { kind, service: None }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.service.iter().try_for_each(|service| write!(f, "service {service}: "))?;
        f.write_str(self.kind.explanation())
    }
}

impl Faults {
    /// The fault has just happened, or still lasts.
    pub fn note(&mut self, fault: Fault, now: Time) {
        self.0.retain(|_, until| now < *until);
        self.0.insert(fault, now + SHOWN_FOR);
    }

    /// For a fault whose end is known.
    pub fn set(&mut self, fault: Fault, is_present: bool) {
        if is_present {
            self.0.insert(fault, Time(u64::MAX));
        } else {
            self.0.remove(&fault);
        }
    }

    pub fn at(&self, now: Time) -> impl Iterator<Item = Fault> {
        self.0.iter().filter(move |(_, until)| now < **until).map(|(fault, _)| fault.clone())
    }
}
