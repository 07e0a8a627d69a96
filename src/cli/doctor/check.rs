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
    DeletedAtOnce,
    FlaggerResets,
    GraceCutShort,
    GroupDiffers,
    GroupUnreachable,
    IdCollision,
    IstioMode,
    IstioVersion,
    NeverAsks,
    NextVersionNoHook,
    NoCoordinator,
    NoHook,
    NoServices,
    NodeUpgradeFails,
    NotChecked,
    QuotaExhausted,
    RolloutStalls,
    SessionKey,
    SingleReplica,
    WeightedRoute,
}

impl fmt::Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.to_possible_value().expect("no check is skipped").get_name())
    }
}
