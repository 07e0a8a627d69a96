//! The ids that a request carries.

use std::sync::Arc;

use super::carrier::{Carrier, header_values};
use super::ending::Ending;
use super::id::SessionId;
use super::message::Headers;
use super::pattern::Match;
use super::scheme::Scheme;
use super::settings::Settings;
use super::source::Place;

pub(crate) const AUTHORIZATION: &str = "authorization";

/// How a request came by an id.
#[derive(Clone, Debug, PartialEq)]
pub struct Used {
    pub scheme: Arc<Scheme>,
    /// `None` for an id that only an `ended-by` path names.
    pub carrier: Option<Carrier>,
    /// The request ends that session if it succeeds.
    pub ends: bool,
    /// The id had an owner when the request began. Whoever has the table sets this.
    pub known: bool,
}

impl Used {
    /// Whether another id, minted in `place`, takes this one's place rather than starting a session beside it.
    pub fn is_replaced_from(&self, place: &Place) -> bool {
        self.carrier.as_ref().is_some_and(|carrier| match place {
            Place::Header(_) => true,
            _ if !self.known => true,
            // A client has one value for a header or a cookie, but can keep any number of URLs.
            Place::Json { .. } | Place::Event(_) => !carrier.is_in_url(),
            Place::Location => false,
        })
    }

    /// Whether it is a credential, sent to a route that `minted-in` names to get an id in return.
    pub(crate) fn is_login_credential(&self, request: &Headers) -> bool {
        self.is_in_header(AUTHORIZATION)
            && self.scheme.minted_in.iter().any(|source| source.names_a_path() && source.applies_to(request))
    }

    /// Whether that credential is a password, as opposed to a token that is to be renewed.
    pub(crate) fn is_login_password(&self, request: &Headers) -> bool {
        let is_basic =
            |value: &str| value.trim().split(' ').next().is_some_and(|word| word.eq_ignore_ascii_case("basic"));
        self.is_login_credential(request) && request.first(AUTHORIZATION).is_some_and(is_basic)
    }

    pub(crate) fn cookie_name(&self) -> Option<&str> {
        if let Some(Carrier::Cookie(name)) = &self.carrier { Some(name) } else { None }
    }

    pub(crate) fn is_in_header(&self, header: &str) -> bool {
        matches!(&self.carrier, Some(Carrier::Header(name)) if name == header)
    }
}

pub struct Claim {
    /// In order of preference.
    pub ids: Vec<(SessionId, Used)>,
}

impl Claim {
    pub fn read(settings: &Settings, request: &Headers) -> Self {
        Self { ids: Candidates::read(settings, request).ids.into_iter().map(|it| (it.id, it.used)).collect() }
    }
}

/// Everything in a request that may be an id.
pub(crate) struct Candidates {
    /// In order of preference.
    pub ids: Vec<Candidate>,
    /// A carrier holds a value that means "no id".
    pub has_placeholder: bool,
}

pub(crate) struct Candidate {
    pub id: SessionId,
    /// What follows an authentication scheme such as `Bearer`. It is the id if the table knows it.
    pub token: Option<SessionId>,
    pub used: Used,
}

impl Candidates {
    pub fn read(settings: &Settings, request: &Headers) -> Self {
        let mut found = Self { ids: Vec::new(), has_placeholder: false };
        for scheme in settings.schemes() {
            let end = scheme.ended_by.iter().find_map(|ending| match ending {
                Ending::Request(pattern) => pattern.matches(request),
                Ending::Status(..) | Ending::StreamClose => None,
            });
            let ends = end.is_some();
            let used = |carrier| Used { scheme: scheme.clone(), carrier, ends, known: false };
            // `DELETE /session/{id}` is about the session that it names, whichever one the caller is in.
            if let Some(Match { id: Some(id) }) = end {
                found.ids.clear();
                found.add(settings, Candidate { id, token: None, used: used(None) });
                found.add_sticky_cookie(settings, request);
                return found;
            }
            for carrier in &scheme.carriers {
                let ids = carrier.ids(request);
                found.has_placeholder |= ids.is_empty() && carrier.is_present(request);
                for id in ids {
                    let token = token_of(carrier, &id, request);
                    found.add(settings, Candidate { id, token, used: used(Some(carrier.clone())) });
                }
            }
        }
        found
    }

    /// Our own cookie says which pod's id the request means, since two pods may mint the same one.
    fn add_sticky_cookie(&mut self, settings: &Settings, request: &Headers) {
        let Some(carrier) = settings.sticky_cookie().map(|name| Carrier::Cookie(name.into())) else { return };
        let Some(scheme) = settings.schemes().iter().find(|scheme| scheme.carriers.contains(&carrier)) else { return };
        for id in carrier.ids(request) {
            let used = Used { scheme: scheme.clone(), carrier: Some(carrier.clone()), ends: false, known: false };
            self.add(settings, Candidate { id, token: None, used });
        }
    }

    fn add(&mut self, settings: &Settings, candidate: Candidate) {
        let lacks_token = candidate.used.is_in_header(AUTHORIZATION)
            && (candidate.id.is_any_of(&["bearer"]) || candidate.token.iter().any(|it| settings.is_placeholder(it)));
        if lacks_token || settings.is_placeholder(&candidate.id) {
            self.has_placeholder = true;
        } else {
            self.ids.push(candidate);
        }
    }
}

/// The second word of the header field that `id` was read from.
fn token_of(carrier: &Carrier, id: &SessionId, request: &Headers) -> Option<SessionId> {
    let Carrier::Header(name) = carrier else { return None };
    header_values(request, name).find_map(|value| {
        let (scheme, token) = value.trim().split_once(' ')?;
        let is_scheme = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        SessionId::new(token).filter(|_| is_scheme && SessionId::new(value).as_ref() == Some(id))
    })
}
