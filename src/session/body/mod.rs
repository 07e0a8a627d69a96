//! Finds a minted id in a response body as its chunks pass, without holding any of them back.

mod coding;
mod events;
mod json;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::coding::Decoder;
use self::events::{FirstEvent, Part};
use self::json::Scanner;
use super::carrier::Carrier;
use super::claim::Used;
use super::ending::Ending;
use super::id::SessionId;
use super::message::Headers;
use super::reading::Mint;
use super::scheme::Scheme;
use super::settings::Settings;
use super::source::Place;

/// How much of a body is searched, both as it is sent and after decompression.
pub const LIMIT: usize = 1024 * 1024;

pub struct BodyReader {
    /// `None` once the id has been found or ruled out.
    search: Option<Search>,
    is_event_stream: bool,
    received: usize,
    /// Where the id was found.
    found_in: Option<(Arc<Scheme>, Place)>,
}

pub struct Found {
    pub id: SessionId,
    /// The client will use it instead of the id that the request was routed by.
    pub replaces: bool,
    /// The session lasts as long as this response.
    pub ends_with_stream: bool,
}

struct Search {
    decoder: Decoder,
    event: Option<FirstEvent>,
    /// In the order of the setting. The first that finds an id wins, wherever in the body that is.
    probes: Vec<Probe>,
    base: String,
}

struct Probe {
    scheme: Arc<Scheme>,
    place: Place,
    replaces: bool,
    target: Target,
    outcome: Outcome,
}

enum Target {
    Json(Scanner),
    Event(Option<String>),
}

/// It has no `Debug`, since it may hold an id.
#[derive(Clone, PartialEq)]
enum Outcome {
    Pending,
    Found(String),
    Absent,
}

impl BodyReader {
    /// `None` unless an id is expected in the body that follows `response`.
    pub fn expecting(settings: &Settings, request: &Headers, used: Option<&Used>, response: &Headers) -> Option<Self> {
        if !(200..300).contains(&response.status()) || matches!(request.method(), "HEAD" | "OPTIONS") {
            return None;
        }
        let is_event_stream = response.is_event_stream();
        // Such a stream may stay silent, and Envoy 1.39 holds the headers of a body that we read until its first byte.
        let is_anothers_stream =
            is_event_stream && used.is_some_and(|used| !matches!(used.carrier, Some(Carrier::Cookie(_))));
        let mut probes = Vec::new();
        for scheme in settings.schemes() {
            let used = used.filter(|used| used.scheme == *scheme);
            let starts_session = used.map_or(!is_anothers_stream, |used| !used.known);
            for source in scheme.minted_in.iter().filter(|source| source.applies_to(request)) {
                let target = match &source.place {
                    _ if !starts_session && !source.names_a_path() => continue,
                    Place::Json { pointer, after } if source.names_a_path() || may_hold_json(response) => {
                        Target::Json(Scanner::new(pointer.clone(), after.clone()))
                    }
                    Place::Event(name) if is_event_stream => Target::Event(name.clone()),
                    _ => continue,
                };
                let replaces = used.is_some_and(|used| used.is_replaced_from(&source.place));
                let (scheme, place) = (scheme.clone(), source.place.clone());
                probes.push(Probe { scheme, place, replaces, target, outcome: Outcome::Pending });
            }
        }
        if probes.is_empty() {
            return None;
        }
        let decoder = Decoder::named(response.first("content-encoding").unwrap_or_default())?;
        let event = is_event_stream.then(FirstEvent::default);
        let search = Search { decoder, event, probes, base: request.path().into() };
        Some(Self { search: Some(search), is_event_stream, received: 0, found_in: None })
    }

    /// Returns the id with the chunk that completes it, and never again.
    pub fn feed(&mut self, chunk: &[u8], is_last: bool) -> Option<Found> {
        let room = LIMIT.saturating_sub(self.received);
        self.received = self.received.saturating_add(chunk.len());
        let search = self.search.as_mut()?;
        let (text, can_go_on) = search.decoder.decode(&chunk[..chunk.len().min(room)]);
        search.read(&text);
        let is_over = is_last || !can_go_on || self.received >= LIMIT;
        let minted = match search.best(is_over) {
            Some((Probe { outcome: Outcome::Pending, .. }, _)) => return None,
            Some((probe, id)) => {
                self.found_in = Some((probe.scheme.clone(), probe.place.clone()));
                let ends_with_stream = self.is_event_stream && probe.scheme.ended_by.contains(&Ending::StreamClose);
                id.map(|id| Found { id, replaces: probe.replaces, ends_with_stream })
            }
            None => None,
        };
        self.search = None;
        minted
    }

    /// What [`Self::feed`] found, with the place that it found it in.
    pub(crate) fn mint_of(&self, found: &Found) -> Option<Mint> {
        self.found_in.clone().map(|(scheme, place)| Mint::from_source(found.id.clone(), scheme, place))
    }

    /// Whether this is a download that has gone past the limit. An event stream is not, however long it lasts.
    pub fn is_bulk(&self) -> bool {
        !self.is_event_stream && self.received > LIMIT
    }
}

impl Search {
    fn read(&mut self, text: &[u8]) {
        match &mut self.event {
            Some(event) => event.read(text, |part| self.probes.iter_mut().for_each(|probe| probe.read_event(&part))),
            None => self.probes.iter_mut().for_each(|probe| probe.read(text)),
        }
    }

    /// The first probe that has an id or may yet find one.
    fn best(&self, is_over: bool) -> Option<(&Probe, Option<SessionId>)> {
        self.probes.iter().find_map(|probe| match &probe.outcome {
            Outcome::Pending if !is_over => Some((probe, None)),
            Outcome::Found(value) => Some((probe, Some(probe.scheme.id_in_value(value, &self.base)?))),
            Outcome::Pending | Outcome::Absent => None,
        })
    }
}

impl Probe {
    fn read(&mut self, text: &[u8]) {
        if let (Target::Json(scanner), Outcome::Pending) = (&mut self.target, &self.outcome) {
            self.outcome = scanner.read(text);
        }
    }

    fn read_event(&mut self, part: &Part<'_>) {
        match (&self.target, part) {
            _ if self.outcome != Outcome::Pending => {}
            (Target::Json(_), Part::Data(line)) => self.read(line),
            (Target::Event(wanted), Part::Named { name, first_data })
                if wanted.as_deref().is_none_or(|wanted| Some(wanted) == *name) =>
            {
                self.outcome = Outcome::Found((*first_data).into());
            }
            (_, Part::End) => self.outcome = Outcome::Absent,
            _ => {}
        }
    }
}

/// A whole body without its `Content-Encoding`. `None` if it is too long as sent, or the coding is unknown. One that is
/// too long only once decompressed is cut short.
pub(super) fn decode_whole(coding: &str, body: &[u8]) -> Option<Vec<u8>> {
    Some(Decoder::named(coding).filter(|_| body.len() <= LIMIT)?.decode(body).0)
}

/// Engine.IO, for one, sends its JSON as plain text.
fn may_hold_json(response: &Headers) -> bool {
    let kind = response.first("content-type").map(str::to_ascii_lowercase);
    kind.is_none_or(|kind| kind.contains("json") || kind.starts_with("text/plain")) || response.is_event_stream()
}
