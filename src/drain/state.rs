//! The state machine of one drain: `DRAINING`, `RELEASED`, `EXITED`.

use std::fmt;
use std::mem::discriminant;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::model::Name;
use crate::session::time::Time;

/// A drain that is over sooner needs no explaining, and none is explained more often.
const EXPLAIN_AFTER: Duration = Duration::from_secs(10);
/// An Event lasts an hour.
const EXPLAIN_AGAIN: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub cause: Cause,
    pub services: Vec<Name>,
    pub started: Time,
    pub deadline: Time,
    pub sessions_at_start: u64,
    /// It has streams that only this process knows of, so a restart would lose count of them.
    pub has_streams: bool,
    pub release: Option<Release>,
    pub overdue: bool,
    pub exited: Option<Time>,
    /// Since when only the hook's word has been missing.
    #[serde(skip)]
    pub(super) clear_since: Option<Time>,
    #[serde(skip)]
    pub(super) quiet_since: Option<Time>,
    /// When operators were last told what holds it, and what they were told.
    #[serde(skip)]
    explained: Option<(Time, Hold)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Deleted,
    /// Taken out of the file, or no longer selected by its Service.
    Removed,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Draining,
    Released,
    Exited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub at: Time,
    pub reason: Reason,
    pub sessions_lost: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    SessionsEnded,
    AppHookReturned,
    Deadline,
    Operator,
    AppNotRunning,
    /// The pod has no hook, so nothing could hold it.
    Unprotected,
}

impl Reason {
    pub const ALL: [Self; 6] = [
        Self::SessionsEnded,
        Self::AppHookReturned,
        Self::Deadline,
        Self::Operator,
        Self::AppNotRunning,
        Self::Unprotected,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::SessionsEnded => "sessions_ended",
            Self::AppHookReturned => "app_hook_returned",
            Self::Deadline => "deadline",
            Self::Operator => "operator",
            Self::AppNotRunning => "app_not_running",
            Self::Unprotected => "unprotected",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SessionsEnded => "its sessions ended",
            Self::AppHookReturned => "its own preStop returned",
            Self::Deadline => "the deadline passed",
            Self::Operator => "an operator released it",
            Self::AppNotRunning => "its application is not running",
            Self::Unprotected => "it has no drainkeeper hook to hold it",
        })
    }
}

/// Why a pod is still there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Settling(Time),
    Sessions(u64),
    UnknownSessions(Time),
    AppHook,
    InFlight(u32),
    /// Requests from before the drain that have no answer yet, and so may be on any pod.
    Unanswered(u32),
    HookReport,
    Replicas,
    Overdue(Time),
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Settling(_) => f.write_str("the routing change is reaching the proxies"),
            Self::Sessions(count) => write!(f, "{}", plural(count, "live session")),
            Self::UnknownSessions(until) => write!(f, "sessions that drainkeeper may have missed, until {until}"),
            Self::AppHook => f.write_str("the application's own preStop"),
            Self::InFlight(count) => write!(f, "{count} in flight"),
            Self::Unanswered(count) => write!(f, "{} that may be on it", plural(count.into(), "unanswered request")),
            Self::HookReport => f.write_str("a report from the pod's hook"),
            Self::Replicas => f.write_str("word from drainkeeper's other replicas, through the store"),
            Self::Overdue(kill_at) => {
                write!(
                    f,
                    "a process that outlived its grace period and cannot be ended; the kubelet kills it at {kill_at}"
                )
            }
        }
    }
}

pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What is known about a draining pod at one moment.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// Nothing that a hold could protect is left.
    pub futile: Option<Reason>,
    pub holds: Vec<Hold>,
    pub by_app_hook: bool,
    pub hook: Sighting,
    /// The time up to which every other replica has been heard, if there is any.
    pub heard: Option<Time>,
}

pub(crate) use self::Sighting as HookStatus;

/// What the pod's hook has said about what is in flight.
#[derive(Clone, Copy, Debug, Default)]
pub enum Sighting {
    #[default]
    NotNeeded,
    Awaited,
    Seen {
        at: Time,
        in_flight: u32,
    },
}

impl Drain {
    pub fn new(cause: Cause, services: Vec<Name>, sessions: u64, now: Time) -> Self {
        Self {
            cause,
            services,
            started: now,
            deadline: now,
            sessions_at_start: sessions,
            has_streams: false,
            release: None,
            overdue: false,
            exited: None,
            clear_since: None,
            quiet_since: None,
            explained: None,
        }
    }

    pub fn phase(&self) -> Phase {
        match (self.exited, self.release) {
            (Some(_), _) => Phase::Exited,
            (None, Some(_)) => Phase::Released,
            (None, None) => Phase::Draining,
        }
    }

    /// Whether the release now waits on what is in flight alone, so that the hook should report often.
    pub fn is_nearly_done(&self) -> bool {
        self.clear_since.is_some()
    }

    /// Whether to tell operators now what holds the pod.
    pub fn take_explanation(&mut self, facts: &Facts, now: Time) -> bool {
        // Every drain waits briefly for the hook's last report, which is not worth telling.
        let is_hook_silent = matches!(facts.hook, HookStatus::Awaited)
            && self.clear_since.is_some_and(|since| now >= since + EXPLAIN_AFTER);
        let Some(hold) = facts.holds.first().copied().or(is_hook_silent.then_some(Hold::HookReport)) else {
            return false;
        };
        let due = match self.explained {
            None => self.started + EXPLAIN_AFTER,
            Some((at, told)) if discriminant(&told) == discriminant(&hold) => at + EXPLAIN_AGAIN,
            Some((at, _)) => at + EXPLAIN_AFTER,
        };
        self.explained = if now >= due { Some((now, hold)) } else { self.explained };
        now >= due
    }
}
