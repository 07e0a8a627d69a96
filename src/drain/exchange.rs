//! One request, from its headers to its end.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::model::Name;
use super::placement::Route;
use crate::session::body::BodyReader;
use crate::session::id::{PodUid, SessionKey};
use crate::session::message::Headers;
use crate::session::time::Time;
use crate::session::verdict::Used;

/// One request in progress. Give it back to [`super::fleet::Fleet::finish`].
pub struct Exchange {
    pub route: Route,
    /// Set by [`super::fleet::Fleet::response`] if an id is expected in the body. What it finds goes to [`super::fleet::Fleet::minted_in_body`].
    pub body: Option<BodyReader>,
    /// False if the service has too many requests open. Then this one is routed, and nothing more is learnt from it.
    pub followed: bool,
    /// Ids that the table lacked, which another replica may have pinned just now.
    pub(super) unknown: Vec<SessionKey>,
    pub(super) service: Name,
    pub(super) request: Headers,
    pub(super) serial: (Time, u64),
    /// The id that it was routed by.
    pub(super) key: Option<SessionKey>,
    pub(super) used: Option<Used>,
    /// The session's owner when the request began.
    pub(super) owner: Option<PodUid>,
    /// The pod that it is in flight on, once that is known.
    pub(super) pod: Option<PodUid>,
    /// Sessions that it keeps from being idle.
    pub(super) opened: Vec<SessionKey>,
    /// For how long the proxy may now use them without saying so.
    pub(super) trusted: Duration,
    /// When it made the pin for `key`.
    pub(super) pinned_at: Option<Time>,
    pub(super) reached_session: bool,
    /// The session that ends when this stream does.
    pub(super) tied: Option<SessionKey>,
}

impl Exchange {
    pub fn has_unknown_id(&self) -> bool {
        !self.unknown.is_empty()
    }

    pub(super) fn ends(&self) -> bool {
        self.used.as_ref().is_some_and(|used| used.ends)
    }
}

/// The two ends of the connection that a response came over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upstream {
    pub pod: Option<SocketAddr>,
    pub proxy: Option<IpAddr>,
}
