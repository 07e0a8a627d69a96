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
    /// Its proxy may ignore the Service's hash, as Istio 1.30's waypoints do if the Service has no route.
    pub(crate) may_be_unhashed: bool,
    pub(super) service: Name,
    pub(super) request: Headers,
    /// When it began, and its number.
    pub(super) serial: (Time, u64),
    /// In order of preference.
    pub(super) ids: Vec<CarriedId>,
    /// Keys that the table lacked, which another replica may have pinned just now.
    pub(super) unknown: Vec<SessionKey>,
    /// The id that it was routed by, as an index into `ids`.
    pub(super) routed_by: Option<usize>,
    /// The owner of that id's session, if the request could be sent there.
    pub(super) owner: Option<PodUid>,
    pub(super) turn: Turn,
    /// The pod that it is in flight on, once that is known.
    pub(super) pod: Option<PodUid>,
    /// The sessions that it keeps from being idle, each with the id that it knows the session by.
    pub(super) opened: Vec<(SessionKey, SessionKey)>,
    /// For how long the proxy may now use them without saying so.
    pub(super) trusted: Duration,
    /// When it made a session of the id that it was routed by.
    pub(super) adopted_at: Option<Time>,
    /// That is all that its response changed, and a replica which lacked the session would choose the same pod.
    pub(super) is_repeatable: bool,
    /// Its response has ended a session.
    pub(super) has_ended: bool,
    /// Its response's headers hand out ids, and all of them route to `pod`.
    pub(super) has_pinned_mints: bool,
    /// The session that ends when this stream does.
    pub(super) tied: Option<SessionKey>,
    pub(super) stage: Stage,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Routed,
    Answered,
    Finished,
}

/// Where a request stands among those that carry the same unknown id.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Turn {
    #[default]
    None,
    /// Its answer will show which pod has the session of this key.
    First(SessionKey),
    /// An earlier request has no answer yet, and this one might not reach the same pod.
    Waiting,
}

/// An id that a request carries.
pub(super) struct CarriedId {
    pub key: SessionKey,
    pub used: Used,
    /// Its session when the request began.
    pub session: Option<CarriedSession>,
}

pub(super) struct CarriedSession {
    pub key: SessionKey,
    pub owner: PodUid,
    /// Nothing had replaced the id.
    pub was_current: bool,
    pub was_dormant: bool,
}

impl Exchange {
    pub fn has_unknown_id(&self) -> bool {
        !self.unknown.is_empty()
    }

    /// Whether the request should wait, and be reconsidered, until an earlier one with its id has been answered.
    pub(crate) fn awaits_first_answer(&self) -> bool {
        self.turn == Turn::Waiting
    }

    /// Whether the response has only made a session of the client's id, on the pod that any replica would choose for it.
    pub(crate) fn is_adoption_repeatable(&self) -> bool {
        self.is_repeatable
    }

    /// The key of the id that the request was routed by, if that has no owner.
    pub(crate) fn unowned_key(&self) -> Option<SessionKey> {
        self.routing_id().filter(|id| id.session.is_none()).map(|id| id.key)
    }

    pub(super) fn new(service: Name, request: Headers, serial: (Time, u64), followed: bool) -> Self {
        let (ids, unknown, routed_by, owner, turn, pod, opened, trusted) = Default::default();
        let (body, adopted_at, has_ended, has_pinned_mints, tied, stage) = Default::default();
        let route = Route::Balanced;
        Self {
            route,
            body,
            followed,
            may_be_unhashed: false,
            service,
            request,
            serial,
            ids,
            unknown,
            routed_by,
            owner,
            turn,
            pod,
            opened,
            trusted,
            adopted_at,
            is_repeatable: false,
            has_ended,
            has_pinned_mints,
            tied,
            stage,
        }
    }

    pub(super) fn routing_id(&self) -> Option<&CarriedId> {
        self.ids.get(self.routed_by?)
    }

    /// The carried ids whose sessions `pod` had.
    pub(super) fn ids_on<'a>(
        &'a self,
        pod: &'a PodUid,
    ) -> impl Iterator<Item = (&'a CarriedId, &'a CarriedSession)> + Clone {
        self.ids.iter().filter_map(move |id| Some((id, id.session.as_ref().filter(|session| session.owner == *pod)?)))
    }

    /// Whether the request carried an id of `session` to its pod, or the response has handed one out already.
    pub(super) fn is_of(&self, session: SessionKey, pod: &PodUid) -> bool {
        self.opened.iter().any(|(opened, _)| *opened == session) || self.ids_on(pod).any(|(_, it)| it.key == session)
    }

    /// A slow answer can put a cookie back into the jar after a logout. Beside another session's cookie of that name, it
    /// must neither route the request nor come back to life.
    pub(super) fn drop_leftover_cookies(&mut self) {
        let is_leftover = |id: &CarriedId| {
            let (own, name) = (id.session.as_ref().filter(|session| session.was_dormant)?, id.used.cookie_name()?);
            let namesakes = self.ids.iter().filter(|other| other.used.known && other.used.cookie_name() == Some(name));
            let best =
                namesakes.filter_map(|other| other.session.as_ref()).min_by_key(|session| session.was_dormant)?;
            (best.key != own.key).then_some(id.key)
        };
        let leftovers: Vec<SessionKey> = self.ids.iter().filter_map(is_leftover).collect();
        self.ids.retain(|id| !leftovers.contains(&id.key));
    }

    /// Whether `id` is a cookie, and the request has no other of that name.
    pub(super) fn is_sole_cookie(&self, id: &CarriedId) -> bool {
        id.used.cookie_name().is_some_and(|name| self.request.cookies(name).nth(1).is_none())
    }
}

/// The two ends of the connection that a response came over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upstream {
    pub pod: Option<SocketAddr>,
    pub proxy: Option<IpAddr>,
}
