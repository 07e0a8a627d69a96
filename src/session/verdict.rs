//! A summary of what one response means for the session that its request was routed by.

use std::collections::BTreeSet;

use super::carrier::{BODY_HEADER, Carrier};
pub use super::claim::{Claim, Used};
use super::ending::Ending;
use super::id::SessionId;
use super::message::Headers;
pub use super::reading::{END_HEADER, says_end};
use super::reading::{Mint, Reading};
use super::settings::Settings;
use super::source::Place;
use super::time::Time;

/// An id that a response hands out. It may repeat the request's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Minted {
    pub id: SessionId,
    /// `None` for one from `minted-in`.
    pub carrier: Option<Carrier>,
    /// The client will use it instead of the id that the request was routed by.
    pub replaces: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// Not a 4xx, a 5xx or a gRPC error.
    pub accepted: bool,
    /// The request's session is over: by our header, a cleared cookie, or an entry of `ended-by`.
    pub ended: bool,
    pub minted: Vec<Minted>,
    /// A WebSocket or an event stream begins.
    pub opens_stream: bool,
}

impl Verdict {
    /// `used` is about the id that the request was routed by.
    pub fn read(settings: &Settings, request: &Headers, used: Option<&Used>, response: &Headers, now: Time) -> Self {
        let reading = Reading::of_headers(settings, request, response, now);
        let is_set_again = |used: &Used| reading.mints.iter().any(|mint| mint.carrier() == used.carrier.as_ref());
        let ends = |used: &Used| {
            reading.is_logout(used)
                || reading.says_gone(request, used)
                || (reading.may_clear(used) && !is_set_again(used))
        };
        let minted = |mint: &Mint| Minted {
            id: mint.id.clone(),
            carrier: mint.carrier().cloned(),
            replaces: used.is_some_and(|used| mint.replaces(used)),
        };
        Self {
            accepted: reading.accepted,
            ended: reading.says_end || used.is_some_and(ends),
            minted: reading.mints.iter().map(minted).collect(),
            opens_stream: reading.opens_stream,
        }
    }
}

/// The header fields that a service's settings read, beyond those that every service needs.
pub fn fields_needed(settings: &Settings) -> BTreeSet<String> {
    let mut fields = BTreeSet::new();
    if !settings.body_carriers().is_empty() {
        fields.extend([":path", "content-encoding", "content-length"]);
    }
    for scheme in settings.schemes() {
        for carrier in &scheme.carriers {
            match carrier {
                Carrier::Header(name) if name == BODY_HEADER => {}
                Carrier::Header(name) => fields.extend([name.as_str()]),
                Carrier::Cookie(_) => fields.extend([":authority", ":path", "cookie", "set-cookie"]),
                _ => fields.extend([":path"]),
            }
        }
        for source in &scheme.minted_in {
            fields.insert(match &source.place {
                Place::Header(name) => name,
                Place::Location => "location",
                Place::Json { .. } | Place::Event(_) => "content-encoding",
            });
            fields.extend(source.names_a_path().then_some(":path"));
        }
        for ending in &scheme.ended_by {
            if let Ending::Request(pattern) | Ending::Status(_, Some(pattern)) = ending {
                fields.extend(pattern.has_path().then_some(":path"));
            }
        }
    }
    fields.into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::settings::settings;

    const NOW: Time = Time(1_800_000_000_000);

    fn on_cookies(fields: &[&str]) -> (Vec<SessionId>, bool) {
        let settings = settings(&[("session", "cookie:sid")]);
        let request = Headers::from_iter([(":path", "/app/logout"), ("cookie", "sid=old")]);
        let (_, used) = Claim::read(&settings, &request).ids.remove(0);
        let response = fields.iter().map(|field| ("Set-Cookie", *field)).chain([(":status", "200")]).collect();
        let verdict = Verdict::read(&settings, &request, Some(&used), &response, NOW);
        (verdict.minted.into_iter().map(|minted| minted.id).collect(), verdict.ended)
    }

    #[test]
    fn every_way_to_clear_a_cookie_ends_the_session() {
        for field in [
            "sid=; Path=/",
            "sid=deleted; Max-Age=0",
            "sid=x; max-age=-1; Expires=Fri, 01 Jan 2100 00:00:00 GMT",
            "sid=x; Expires=Thu, 01 Jan 1970 00:00:10 GMT; Path=/app",
            "sid=deleted; expires=Thu, 01-Jan-1970 00:00:01 GMT; path=/app/",
            "sid=\"\"",
        ] {
            assert_eq!(on_cookies(&[field]), (vec![], true), "{field}");
        }
        assert_eq!(on_cookies(&["sid=a", "sid=a; Max-Age=0"]), (vec![], true));
    }

    #[test]
    fn clearing_another_cookie_ends_nothing() {
        for field in ["xsid=; Max-Age=0", "sid=; Max-Age=0; Path=/other", "sid=; Max-Age=0; Path=/ap"] {
            assert_eq!(on_cookies(&[field]), (vec![], false), "{field}");
        }
    }

    #[test]
    fn the_cookie_that_a_client_would_keep_is_the_minted_one() {
        let minted = (vec![SessionId::new("b").unwrap()], false);
        assert_eq!(on_cookies(&["sid=a", "sid=b"]), minted);
        assert_eq!(on_cookies(&["sid=b; Path=/", "sid=; Path=/app; Max-Age=0"]), minted);
        assert_eq!(on_cookies(&["sid=b; Max-Age=60; Expires=Thu, 01 Jan 1970 00:00:00 GMT"]), minted);
    }

    #[test]
    fn errors_are_not_accepted() {
        let accepted = |fields: &[(&str, &str)]| {
            let response = fields.iter().copied().collect();
            Verdict::read(&Settings::default(), &Headers::default(), None, &response, NOW).accepted
        };
        assert!(accepted(&[(":status", "101")]) && accepted(&[(":status", "302")]));
        assert!(!accepted(&[(":status", "404")]) && !accepted(&[(":status", "503")]));
        assert!(!accepted(&[(":status", "200"), ("grpc-status", "5")]));
    }
}
