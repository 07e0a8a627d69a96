//! The states of a session, and how long it lasts in each.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Pin, PinState};
use crate::session::settings::{OFFERED_TIMEOUT, Settings};
use crate::session::time::Time;

/// How long a session outlives the stream that `ended-by` ties it to. A client whose upgrade to a WebSocket failed
/// goes on polling, and one whose connection dropped may resume.
const LINGER: Duration = Duration::from_secs(5);
/// How long a stream counts as open once no replica follows it.
const LONGEST_UNFOLLOWED_STREAM: Duration = Duration::from_secs(24 * 3600);

/// The last thing that happened to a session, apart from its uses. Of two marks, the later stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub at: Time,
    pub kind: MarkKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MarkKind {
    /// Its pod may not have it any more.
    Dormant,
    /// The stream that `ended-by` ties it to has closed.
    Ending,
    /// A stream of it is open, and may outlive the replica that follows it.
    Streaming,
    #[default]
    #[serde(other)]
    Ordinary,
}

/// What decides how long a session lasts, and whether it holds its pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Active,
    Streaming,
    Ending,
    /// It began with a minted id, and no request has come back to it.
    Unreturned,
    /// Unreturned, and its id is a cookie that we or Envoy made.
    Offered,
    /// Unreturned for longer than `unreturned-timeout`. It routes, and holds nothing.
    Lapsed,
    /// It routes, and holds nothing until its pod accepts a request of it.
    Dormant,
}

impl State {
    pub(super) const ALL: [Self; 7] =
        [Self::Active, Self::Streaming, Self::Ending, Self::Unreturned, Self::Offered, Self::Lapsed, Self::Dormant];
    pub(super) const HOLDING: [Self; 5] =
        [Self::Active, Self::Streaming, Self::Ending, Self::Unreturned, Self::Offered];

    /// Those that hold a pod although no client has sent their id back.
    pub const UNRETURNED: [Self; 2] = [Self::Unreturned, Self::Offered];

    pub(super) fn of(pin: &Pin, is_returned: bool, mark: Mark) -> Self {
        match mark.kind {
            MarkKind::Dormant => Self::Dormant,
            MarkKind::Streaming => Self::Streaming,
            MarkKind::Ending if pin.last_used <= mark.at => Self::Ending,
            _ if is_returned => Self::Active,
            _ if pin.standing == PinState::Offered => Self::Offered,
            _ => Self::Unreturned,
        }
    }

    pub fn holds(self) -> bool {
        !matches!(self, Self::Lapsed | Self::Dormant)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetimes {
    pub idle: Duration,
    unreturned: Option<Duration>,
}

impl Lifetimes {
    pub fn of(settings: &Settings) -> Self {
        Self { idle: settings.idle_timeout(), unreturned: settings.unreturned_timeout() }
    }

    pub(super) fn by_idle_timeout(idle: Duration) -> Self {
        Self { idle, unreturned: None }
    }

    /// How long after its last use a session leaves `state`.
    pub(super) fn in_state(self, state: State) -> Duration {
        match state {
            State::Unreturned => self.unreturned.unwrap_or(self.idle).min(self.idle),
            State::Offered => self.unreturned.unwrap_or(OFFERED_TIMEOUT).min(self.idle),
            _ => self.routing(state),
        }
    }

    /// How long after its last use a session in `state` stops routing.
    pub(super) fn routing(self, state: State) -> Duration {
        match state {
            State::Streaming => self.idle.max(LONGEST_UNFOLLOWED_STREAM),
            State::Ending => self.idle.min(LINGER),
            _ => self.idle,
        }
    }
}
