//! The names of doctor's checks. A test compares them with the docs.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

/// Findings of one severity are listed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    BadSetting,
    CallersRule,
    ConfigRejected,
    DeletedAtOnce,
    EndpointsDiffer,
    FlaggerResets,
    GraceCutShort,
    GroupDiffers,
    GroupUnreachable,
    HandshakesRefused,
    HookImage,
    IdCollision,
    IstioMode,
    IstioVersion,
    LoneSubset,
    NeverAsks,
    NextVersionNoHook,
    NoCoordinator,
    NoFilters,
    NoHook,
    NoMeshRoots,
    NoServices,
    NoTunnel,
    NoWaypoint,
    NodeUpgradeFails,
    NotChecked,
    QuotaExhausted,
    RolloutStalls,
    SessionKey,
    SingleReplica,
    TokenExpires,
    WebhookFails,
    WeightedRoute,
}

impl fmt::Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.to_possible_value().expect("no check is skipped").get_name())
    }
}
