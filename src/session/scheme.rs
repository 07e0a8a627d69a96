//! One kind of session: where its id travels, where it is minted, and what ends it.

use std::str::FromStr;
use std::time::Duration;

use super::carrier::{Carrier, SOURCE_HEADER};
use super::ending::Ending;
use super::entry::SessionEntry;
use super::id::SessionId;
use super::message::Headers;
use super::source::Source;

/// Each preset of a service is a scheme, and its other carriers together are one. They are kept apart so that one's
/// `DELETE` or new cookie does not end another's session.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scheme {
    pub carriers: Vec<Carrier>,
    pub minted_in: Vec<Source>,
    pub ended_by: Vec<Ending>,
}

/// One entry of the `session` setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Carrier(Carrier),
    Preset(Scheme, Duration),
}

impl Scheme {
    /// The schemes that `entries` stand for, in the order in which a request's ids are tried. There is at least one.
    pub fn all_of(entries: &[Entry]) -> Vec<Self> {
        let (mut own, mut schemes) = (Self::default(), Vec::new());
        for entry in entries {
            match entry {
                Entry::Carrier(carrier) if own.carriers.contains(carrier) => {}
                Entry::Carrier(carrier) => own.carriers.push(carrier.clone()),
                Entry::Preset(scheme, _) if schemes.contains(scheme) => {}
                Entry::Preset(scheme, _) => schemes.push(scheme.clone()),
            }
        }
        if schemes.is_empty() || !own.carriers.is_empty() {
            schemes.push(own);
        }
        // A browser sends its cookies with everything. Any other id says what this very request is about.
        let has_cookie = |scheme: &Self| scheme.carriers.iter().any(|carrier| matches!(carrier, Carrier::Cookie(_)));
        schemes.sort_by_key(|scheme| (scheme.is_by_address(), has_cookie(scheme)));
        schemes
    }

    /// Whether this is `source-ip`.
    pub(crate) fn is_by_address(&self) -> bool {
        matches!(&self.carriers[..], [Carrier::Header(name)] if name == SOURCE_HEADER)
    }

    /// The id that a client would bring if it followed `url`, which is in the response to a request for `base`.
    pub fn id_in_url(&self, url: &str, base: &str) -> Option<SessionId> {
        let request = Headers::from_iter([(":path", resolve(url.trim(), base))]);
        let mut in_url = self.carriers.iter().filter(|carrier| carrier.is_in_url()).peekable();
        match in_url.peek() {
            Some(_) => in_url.flat_map(|carrier| carrier.ids(&request)).next(),
            None => Carrier::MintedUrl.ids(&request).pop(),
        }
    }

    /// Reads a minted value, which is the id itself or a URL that has it.
    pub fn id_in_value(&self, value: &str, base: &str) -> Option<SessionId> {
        let certainly_url = value.contains('?') || value.contains("://");
        // An id in base64 may have slashes too.
        let maybe_url = certainly_url || value.contains('/');
        let found = self.id_in_url(value, base).filter(|_| maybe_url && self.carriers.iter().any(Carrier::is_in_url));
        found.or_else(|| SessionId::new(value).filter(|_| !certainly_url))
    }
}

impl FromStr for Entry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(|parsed: SessionEntry| parsed.entry)
    }
}

/// The path and query that a reference leads to, from a page at the path `base`.
fn resolve(url: &str, base: &str) -> String {
    let (path, rest) = url.split_at(url.find(['?', '#']).unwrap_or(url.len()));
    let authority = path.split_once("//").filter(|(scheme, _)| scheme.is_empty() || scheme.ends_with(':'));
    let path = match authority {
        Some((_, after)) => after.find('/').map_or("/", |at| &after[at..]).to_owned(),
        None if path.is_empty() => base.to_owned(),
        None if path.starts_with('/') => path.to_owned(),
        None => format!("{}/{path}", base.rsplit_once('/').map_or("", |(directory, _)| directory)),
    };
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    format!("/{}{rest}", segments.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::settings::list;

    fn scheme(carriers: &str) -> Scheme {
        Scheme { carriers: list(carriers).unwrap(), ..Scheme::default() }
    }

    #[test]
    fn a_url_is_read_as_a_client_would_follow_it() {
        let uploads = scheme("path:/api/up/{id}");
        for url in ["https://h:1/api/up/a?x=//y", "//h/api/up/a", "/api/up/a#b", "up/a", "./up/a/", "../api/up/a"] {
            assert_eq!(uploads.id_in_url(url, "/api/new"), SessionId::new("a"), "{url}");
        }
        assert_eq!(uploads.id_in_url("/login", "/api/new"), None);
        assert_eq!(scheme("query:s").id_in_url("?s=a", "/new"), SessionId::new("a"));
        assert_eq!(scheme("header:s").id_in_url("/sessions/a", "/new"), SessionId::new("a"));
    }

    #[test]
    fn a_minted_value_is_an_id_or_a_url_with_one() {
        let read = |value| scheme("query:s").id_in_value(value, "/");
        assert_eq!([read("/m?s=a"), read("/b/64="), read("/m?other=a")], ["a", "/b/64=", ""].map(SessionId::new));
    }
}
