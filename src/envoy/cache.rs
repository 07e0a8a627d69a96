//! The coordinator's side of the cache in the proxy: a service's rules for `cache.lua`, and what the two say.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::chain::{OWNER_HEADER, SERVICE_HEADER, target_named};
use super::check_in;
use super::ext_proc::{Proxies, text};
use super::host::Host;
use crate::drain::caching::Grant;
use crate::drain::exchange::Upstream;
use crate::drain::lease_board::Lease;
use crate::session::carrier::{Carrier, SOURCE_HEADER};
use crate::session::ending::Ending;
use crate::session::message::Headers;
use crate::session::pattern::{PathTemplate, RequestPattern, Segment};
use crate::session::settings::Settings;
use crate::session::source::Place;
use crate::store::keeper::Keeper;

pub const SCRIPT: &str =
    concat!("local leases = (function()\n", include_str!("leases.lua"), "end)()\n", include_str!("cache.lua"));
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/').remove(b'=');

/// Entries of the form `KIND:A:B`, with commas between them. Empty if the proxy could not tell sessions apart.
pub fn rules(settings: &Settings) -> String {
    let mut rules = BTreeSet::new();
    let mut add = |kind: &str, first: &str, second: &str| {
        rules.insert(format!(
            "{kind}:{}:{}",
            utf8_percent_encode(first, ESCAPED),
            utf8_percent_encode(second, ESCAPED)
        ));
    };
    for carrier in &settings.carriers {
        match carrier {
            Carrier::Header(name) if name == SOURCE_HEADER => add("source", "", name),
            _ if carrier.is_synthetic() => {}
            Carrier::Header(name) => {
                add("header", name, name);
                add("watch", name, "");
            }
            Carrier::Cookie(name) => {
                add("cookie", &format!("{name}="), "cookie");
                add("watch", "set-cookie", &format!("{name}="));
            }
            // Clients differ in which other characters of a name they encode.
            Carrier::Query(name) if utf8_percent_encode(name, ESCAPED).to_string() != *name => return String::new(),
            Carrier::Query(name) => add("query", &format!("{name}="), "-"),
            Carrier::Path(template) => add("path", &lua_pattern(template), "-"),
            Carrier::MintedUrl => add("path", ".*", "-"),
            Carrier::PathParam(_) => add("parameter", "", "-"),
        }
    }
    for (method, literal) in settings.body_carriers().iter().map(|carrier| carrier.on.landmarks()) {
        add("skip", method, literal);
    }
    for scheme in settings.schemes().iter().filter(|scheme| !scheme.carriers.is_empty()) {
        let mut asks: Vec<&RequestPattern> = Vec::new();
        for source in &scheme.minted_in {
            match &source.place {
                Place::Header(name) => add("watch", name, ""),
                Place::Location => add("watch", "location", ""),
                Place::Json { .. } | Place::Event(_) => asks.extend(&source.on),
            }
        }
        for ending in &scheme.ended_by {
            match ending {
                Ending::Request(pattern) => asks.push(pattern),
                Ending::Status(status, _) => add("status", &status.to_string(), ""),
                Ending::StreamClose => {}
            }
        }
        for (method, literal) in asks.into_iter().map(RequestPattern::landmarks) {
            add("ask", method, literal);
        }
    }
    rules.into_iter().collect::<Vec<_>>().join(",")
}

/// Matches the start of a path, with a slash added to it, up to the template's end.
fn lua_pattern(template: &PathTemplate) -> String {
    let literal = |text: &str| -> String {
        text.chars().flat_map(|c| c.is_ascii_punctuation().then_some('%').into_iter().chain([c])).collect()
    };
    let segment = |segment: &Segment| match segment {
        Segment::Literal(text) => format!("/{}", literal(text)),
        Segment::Any => "/[^/]+".into(),
        Segment::Id { before, after } => format!("/{}[^/]+{}", literal(before), literal(after)),
    };
    let (any_prefix, segments) = template.parts();
    format!("^{}{}/", if any_prefix { ".-" } else { "" }, segments.iter().map(segment).collect::<String>())
}

/// `MILLISECONDS MINTED OWNER`: how long to trust the request's id, and whether to keep the response's. `-` is no.
/// It takes the place of the bare owner in a response's [`OWNER_HEADER`], so that a hit looks for one field less.
pub fn grant_field(grant: Grant, owner: Option<SocketAddr>) -> String {
    leased_grant_field(grant, None, owner.map(Host::from))
}

/// A lease takes the place of a `MINTED` that is `-`. A script that knows no leases still reads that as no.
pub(super) fn leased_grant_field(grant: Grant, lease: Option<Lease>, owner: Option<Host>) -> String {
    let millis = grant.trust.map_or("-".into(), |trust| trust.as_millis().to_string());
    let minted = if grant.minted { "+".into() } else { lease.as_ref().map_or("-".into(), check_in::lease_field) };
    format!("{millis} {minted} {}", owner.map(Host::field).unwrap_or_default())
}

/// As Envoy's stateful_session filter spells an address.
pub fn owner_field(address: SocketAddr) -> String {
    Host::from(address).field()
}

pub fn owner_in(request: &Headers) -> Option<SocketAddr> {
    Host::named_in(request).map(|host| host.address)
}

/// Takes check-ins, the exchanges that a proxy routed by its cache and whose responses turned out to matter, and those
/// that it routed with no answer from us.
pub fn router(keeper: Keeper, proxies: Proxies) -> Router {
    let (for_missed, check_ins) = (keeper.clone(), check_in::router(keeper.clone()));
    let told = move |body: Bytes| async move {
        let grant = replay(&keeper, proxies, &body).await.ok_or(StatusCode::BAD_REQUEST)?;
        Ok::<_, StatusCode>([(OWNER_HEADER, grant)])
    };
    let missed = move |body: Bytes| async move { note_missed(&for_missed, &body).await };
    check_ins.route("/proxy/v1/tell", post(told)).route("/proxy/v1/missed", post(missed))
}

/// Each is the request's header lines, an empty line, the response's, and an empty line if another follows.
fn exchanges(body: &[u8]) -> impl Iterator<Item = (Headers, Headers)> {
    let mut lines = body.split(|byte| *byte == b'\n').map(|line| text(line.to_vec())).peekable();
    std::iter::from_fn(move || {
        lines.peek()?;
        let mut section = || -> Headers {
            let field = |line: String| line.split_once(": ").map(|(name, value)| (name.to_owned(), value.to_owned()));
            lines.by_ref().take_while(|line| !line.is_empty()).filter_map(field).collect()
        };
        Some((section(), section()))
    })
}

/// An exchange that names no pod stands for all those of its service that the proxy's list had no room for.
async fn note_missed(keeper: &Keeper, body: &[u8]) {
    keeper.catch_up().await;
    for (request, response) in exchanges(body) {
        let Some(target) = request.first(SERVICE_HEADER).and_then(target_named) else { continue };
        keeper.update(|fleet, now| match owner_in(&request) {
            Some(pod) => fleet.note_missed(&target, request, pod, &response, now),
            None => fleet.note_gap_in(&target.service, now),
        });
    }
}

async fn replay(keeper: &Keeper, proxies: Proxies, body: &[u8]) -> Option<String> {
    let (request, response) = exchanges(body).next()?;
    let (target, owner) = (target_named(request.first(SERVICE_HEADER)?)?, Host::named_in(&request));
    keeper.catch_up().await;
    let granted = keeper.update_durably(|fleet, now| {
        let mut exchange = fleet.request(&target, request, now)?;
        fleet.response(&mut exchange, Upstream { pod: owner.map(|host| host.address), proxy: None }, &response, now);
        let grant = fleet.grant_with_lease(&mut exchange, proxies == Proxies::Plain, now);
        fleet.finish(&mut exchange, now);
        grant
    });
    let (grant, lease) = granted.await.unwrap_or_default();
    Some(leased_grant_field(grant, lease, owner))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::settings::settings;

    #[test]
    fn the_rules_say_where_the_id_is_and_what_the_coordinator_must_see() {
        let of = |session: &str| {
            percent_encoding::percent_decode_str(&rules(&settings(&[("session", session)])))
                .decode_utf8_lossy()
                .into_owned()
        };
        assert_eq!(of("mcp"), "ask:DELETE:,header:mcp-session-id:mcp-session-id,status:404:,watch:mcp-session-id:");
        assert_eq!(of("webdriver"), "ask:DELETE:session,ask:POST:session,path:^.-/session/[^/]+/:-");
        assert_eq!(of("path:/a.b/(S({id}))"), "path:^/a%.b/%(S%([^/]+%)%)/:-");
        assert_eq!((of("query:s[id]"), rules(&Settings::default())), (String::new(), String::new()));
    }

    #[test]
    fn a_users_text_cannot_break_out_of_its_entry() {
        let text = rules(&settings(&[("session", "cookie:a|b"), ("ended-by", "POST /x:y|z")]));
        assert_eq!(text, "ask:POST:x%3Ay%7Cz,cookie:a%7Cb=:cookie,watch:set-cookie:a%7Cb=");
    }
}
