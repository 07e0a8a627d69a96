//! What the headers or the trailers of a response say about sessions.

use std::sync::Arc;

use super::carrier::{BODY_HEADER, Carrier, SOURCE_HEADER, header_values};
use super::claim::{AUTHORIZATION, Used};
use super::cookies::{SetCookie, set_cookies};
use super::ending::Ending;
use super::id::SessionId;
use super::message::Headers;
use super::scheme::Scheme;
use super::settings::Settings;
use super::slot::Slot;
use super::source::{Place, Source};
use super::time::Time;

/// The response header with which an application ends a session, given the value `end`.
pub const END_HEADER: &str = "drainkeeper-session";
/// A browser's preflight has this field.
pub(crate) const PREFLIGHT_HEADER: &str = "access-control-request-method";

#[derive(Default)]
pub(crate) struct Reading {
    /// Not a 4xx, a 5xx or a gRPC error.
    pub accepted: bool,
    /// Accepted, and no trailers or repeated request can change that.
    pub succeeded: bool,
    pub says_end: bool,
    /// A WebSocket or an event stream begins.
    pub opens_stream: bool,
    /// Zero for trailers.
    pub status: u16,
    pub mints: Vec<Mint>,
    pub clears: Vec<Clear>,
}

/// An id that a response hands out. It may repeat one of the request's.
#[derive(Clone)]
pub(crate) struct Mint {
    pub id: SessionId,
    pub scheme: Arc<Scheme>,
    pub via: Via,
    pub slot: Slot,
}

#[derive(Clone)]
pub(crate) enum Via {
    /// `is_in_scope` if the request would have carried an id from the same slot.
    Carrier {
        carrier: Carrier,
        is_in_scope: bool,
    },
    Source(Place),
}

/// A cookie that a response removes.
pub(crate) struct Clear {
    pub name: String,
    pub slot: Slot,
    /// A cookie in this slot would have been sent with the request.
    pub is_in_scope: bool,
}

impl Mint {
    pub fn from_source(id: SessionId, scheme: Arc<Scheme>, place: Place) -> Self {
        let slot = match &scheme.carriers[..] {
            [only @ Carrier::Header(_)] => Slot::of_carrier(only),
            _ => Slot::of_place(&place),
        };
        Self { id, scheme, via: Via::Source(place), slot }
    }

    pub fn carrier(&self) -> Option<&Carrier> {
        if let Via::Carrier { carrier, .. } = &self.via { Some(carrier) } else { None }
    }

    /// Whether the client will send this id in place of the one that it sent as `used`.
    pub fn replaces(&self, used: &Used) -> bool {
        let Some(sent) = used.carrier.as_ref().filter(|_| used.scheme == self.scheme) else { return false };
        match &self.via {
            // Two headers or cookies may hold two unrelated sessions, but an id in the URL stands in for either.
            Via::Carrier { carrier, is_in_scope } => *is_in_scope && (sent == carrier || sent.is_in_url()),
            Via::Source(place) => !self.may_be_for_another_carrier(used) && used.is_replaced_from(place),
        }
    }

    /// Whether it is minted for the URL, by a request that had its own id there. A client can keep any number of URLs.
    pub fn forks(&self, used: &Used) -> bool {
        let is_for_url = match &self.via {
            Via::Carrier { .. } => false,
            Via::Source(Place::Header(_)) => self.scheme.carriers.iter().all(Carrier::is_in_url),
            Via::Source(_) => true,
        };
        is_for_url && used.carrier.as_ref().is_none_or(Carrier::is_in_url)
    }

    /// A client that names its session in a header or a body may get the id of a query or a job, for use beside it.
    fn may_be_for_another_carrier(&self, used: &Used) -> bool {
        match &used.carrier {
            Some(Carrier::Header(name)) if name == BODY_HEADER => self.scheme.carriers.len() > 1,
            Some(Carrier::Header(name)) => name != AUTHORIZATION && self.scheme.carriers.iter().any(Carrier::is_in_url),
            _ => false,
        }
    }
}

impl Reading {
    pub fn of_headers(settings: &Settings, request: &Headers, response: &Headers, now: Time) -> Self {
        let status = response.status();
        let accepted = (100..400).contains(&status) && response.grpc_ok() != Some(false);
        // A gRPC call's real outcome comes in its trailers, and a 307 or a 308 asks for the same request again.
        let awaits_trailers = response.has_content_type("application/grpc") && response.grpc_ok().is_none();
        let reading = Self {
            accepted,
            succeeded: accepted && !awaits_trailers && !matches!(status, 307 | 308),
            opens_stream: status == 101 || (status == 200 && response.is_event_stream()),
            status,
            ..Self::default()
        };
        reading.with_fields(settings, request, response, now)
    }

    pub fn of_trailers(settings: &Settings, request: &Headers, trailers: &Headers, now: Time) -> Self {
        let (accepted, succeeded) = (trailers.grpc_ok() != Some(false), trailers.grpc_ok() == Some(true));
        Self { accepted, succeeded, ..Self::default() }.with_fields(settings, request, trailers, now)
    }

    /// For an id that came in the body.
    pub fn of_mint(mint: Mint) -> Self {
        Self { accepted: true, mints: vec![mint], ..Self::default() }
    }

    /// Whether this is the success of an `ended-by` request, or the application says that the session is over.
    pub fn is_logout(&self, used: &Used) -> bool {
        (self.says_end && !used.is_in_header(SOURCE_HEADER)) || (used.ends && self.succeeded)
    }

    /// Whether the status is one by which the pod says that it does not have the id.
    pub fn says_gone(&self, request: &Headers, used: &Used) -> bool {
        used.scheme.ended_by.iter().any(|ending| match ending {
            Ending::Status(gone, on) => {
                *gone == self.status && on.as_ref().is_none_or(|it| it.matches(request).is_some())
            }
            Ending::Request(_) | Ending::StreamClose => false,
        })
    }

    /// Whether a cookie that the request sent as `used` may have been removed.
    pub fn may_clear(&self, used: &Used) -> bool {
        self.clears.iter().any(|clear| clear.is_in_scope && used.cookie_name() == Some(&clear.name))
    }

    fn with_fields(mut self, settings: &Settings, request: &Headers, fields: &Headers, now: Time) -> Self {
        self.says_end = says_end(fields);
        if is_preflight(request) {
            return self;
        }
        for scheme in settings.schemes() {
            for carrier in &scheme.carriers {
                self.read_carrier(settings, scheme, carrier, (request, fields), now);
            }
            for source in scheme.minted_in.iter().filter(|source| source.applies_to(request)) {
                let id = self.id_from_source(scheme, source, request, fields);
                self.mints.extend(id.map(|id| Mint::from_source(id, scheme.clone(), source.place.clone())));
            }
        }
        self.mints.retain(|mint| !settings.is_placeholder(&mint.id));
        self
    }

    fn read_carrier(
        &mut self,
        settings: &Settings,
        scheme: &Arc<Scheme>,
        carrier: &Carrier,
        (request, fields): (&Headers, &Headers),
        now: Time,
    ) {
        let mint = |id, slot, is_in_scope| Mint {
            id,
            scheme: scheme.clone(),
            via: Via::Carrier { carrier: carrier.clone(), is_in_scope },
            slot,
        };
        match carrier {
            Carrier::Header(name) => {
                let id = header_values(fields, name).find_map(SessionId::new);
                self.mints.extend(id.map(|id| mint(id, Slot::of_carrier(carrier), true)));
            }
            Carrier::Cookie(name) if fields.first("set-cookie").is_some() => {
                for SetCookie { slot, value, is_in_scope } in set_cookies(name, request, fields, now) {
                    match value.filter(|id| !settings.is_placeholder(id)) {
                        Some(id) => self.mints.push(mint(id, slot, is_in_scope)),
                        None => self.clears.push(Clear { name: name.clone(), slot, is_in_scope }),
                    }
                }
            }
            _ => {}
        }
    }

    fn id_from_source(
        &self,
        scheme: &Scheme,
        source: &Source,
        request: &Headers,
        fields: &Headers,
    ) -> Option<SessionId> {
        // Most redirects lead to an ordinary page, so only a carrier that can tell an id from a page reads any of them.
        let tells_id_from_page = || scheme.carriers.iter().any(|it| it.is_in_url() && *it != Carrier::MintedUrl);
        let leads_to_session = match self.status {
            200..300 => true,
            300..400 if source.names_a_path() => true,
            302 | 303 => tells_id_from_page(),
            _ => false,
        };
        match &source.place {
            Place::Header(name) => header_values(fields, name).find_map(|it| scheme.id_in_value(it, request.path())),
            Place::Location if leads_to_session => scheme.id_in_url(fields.first("location")?, request.path()),
            Place::Location | Place::Json { .. } | Place::Event(_) => None,
        }
    }
}

pub fn says_end(headers: &Headers) -> bool {
    headers.all(END_HEADER).any(|value| value.trim().eq_ignore_ascii_case("end"))
}

/// A browser sends a preflight without cookies, and keeps nothing of its response.
pub(crate) fn is_preflight(request: &Headers) -> bool {
    request.method() == "OPTIONS" && request.first(PREFLIGHT_HEADER).is_some()
}
