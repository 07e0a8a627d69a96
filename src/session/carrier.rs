//! Where a request carries its session id.

use std::fmt;
use std::str::FromStr;

use super::id::SessionId;
use super::message::Headers;
use super::pattern::{PathTemplate, segments};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// The name is in lower case.
    Header(String),
    Cookie(String),
    Query(String),
    Path(PathTemplate),
    /// `;name=value` on any segment of the path.
    PathParam(String),
    /// The last segment of the path. Every request has one, so it counts only if it was minted.
    MintedUrl,
}

/// An id from a request's body is read as if it had come in this header. No such header is ever sent.
pub(crate) const BODY_HEADER: &str = "x-dk-body";
/// The same for the caller's address.
pub(crate) const SOURCE_HEADER: &str = "x-dk-source";

/// A browser may send one cookie name several times; more than this are not looked at.
const MAX_IDS: usize = 8;

impl Carrier {
    /// The ids that `request` carries here, in its order.
    pub fn ids(&self, request: &Headers) -> Vec<SessionId> {
        fn read<'a>(values: impl Iterator<Item = &'a str>) -> Vec<SessionId> {
            values.filter_map(SessionId::new).take(MAX_IDS).collect()
        }
        match self {
            Self::Header(name) => read(header_values(request, name)),
            Self::Cookie(name) => read(request.cookies(name)),
            Self::Query(name) => read(request.query(name)),
            Self::Path(template) => template.match_start(request.path()).and_then(|m| m.id).into_iter().collect(),
            Self::PathParam(name) => read(request.path_parameters(name)),
            Self::MintedUrl => read(segments(request.path()).last().into_iter()),
        }
    }

    /// Whether a proxy can hash on it.
    pub(crate) fn is_hashable(&self) -> bool {
        matches!(self, Self::Header(_) | Self::Cookie(_) | Self::Query(_))
    }

    pub fn is_in_url(&self) -> bool {
        !matches!(self, Self::Header(_) | Self::Cookie(_))
    }

    /// Whether the request has this header or query parameter. A proxy hashes even an empty one.
    pub(crate) fn is_present(&self, request: &Headers) -> bool {
        match self {
            Self::Header(name) => request.first(name).is_some(),
            Self::Query(name) => request.query(name).next().is_some(),
            _ => false,
        }
    }

    /// Whether it stands for the body or the caller's address, and is no header that a proxy could read.
    pub(crate) fn is_synthetic(&self) -> bool {
        matches!(self, Self::Header(name) if name == BODY_HEADER || name == SOURCE_HEADER)
    }
}

/// gRPC's binary metadata is base64, padded or not, and its repeats may be joined by commas.
pub fn header_values<'a>(headers: &'a Headers, name: &'a str) -> impl Iterator<Item = &'a str> {
    let binary = name.ends_with("-bin");
    let values = headers.all(name).flat_map(move |value| value.split(move |c| binary && c == ','));
    values.map(move |value| if binary { value.trim().trim_end_matches('=') } else { value })
}

/// Checks a header or cookie name. These end up in Envoy's configuration, so nothing but a token gets through.
pub fn parse_name(kind: &str, name: &str) -> Result<String, String> {
    let extra = if kind == "query" { "!$'*+-.^_`|~[]:" } else { "!#$&'*+-.^_`|~" };
    if name.is_empty() || name.len() > 128 {
        return Err(format!("needs a name of 1 to 128 characters; write {kind}:NAME"));
    }
    if let Some(bad) = name.chars().find(|&c| !c.is_ascii_alphanumeric() && !extra.contains(c)) {
        return Err(format!(
            "has {bad:?} in a {kind} name; write the name alone, with commas between several carriers"
        ));
    }
    if kind != "header" {
        return Ok(name.into());
    }
    let name = name.to_ascii_lowercase();
    if name.starts_with("x-dk-") || name == "drainkeeper-session" {
        return Err("names a header that drainkeeper uses itself; write the application's own header".into());
    }
    Ok(name)
}

impl FromStr for Carrier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let (kind, name) = (kind.trim().to_ascii_lowercase(), name.trim());
        match kind.as_str() {
            "header" => parse_name(&kind, name).map(Self::Header),
            "cookie" => parse_name(&kind, name).map(Self::Cookie),
            "query" => parse_name(&kind, name).map(Self::Query),
            "path-param" => parse_name(&kind, name.trim_matches([';', '='])).map(Self::PathParam),
            "minted-url" if name.is_empty() => Ok(Self::MintedUrl),
            "path" => match name.parse::<PathTemplate>()? {
                template if template.has_id() => Ok(Self::Path(template)),
                _ => Err("has no {id} in its path; write one such as path:/session/{id}".into()),
            },
            _ => Err("does not say where the id travels; \
                      write header:NAME, cookie:NAME, query:NAME or path:/session/{id}"
                .into()),
        }
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Path(template) => write!(f, "path:{template}"),
            Self::PathParam(name) => write!(f, "path-param:{name}"),
            Self::MintedUrl => f.write_str("minted-url"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(carrier: &str, fields: &[(&str, &str)]) -> Vec<SessionId> {
        carrier.parse::<Carrier>().unwrap().ids(&fields.iter().copied().collect())
    }

    fn expected(values: &[&str]) -> Vec<SessionId> {
        values.iter().map(|value| SessionId::new(value).unwrap()).collect()
    }

    #[test]
    fn each_carrier_finds_its_id() {
        assert_eq!(ids(" Header : X-Sid", &[("X-SID", "a,b")]), expected(&["a,b"]));
        assert_eq!(ids("header:sid-bin", &[("sid-bin", "YQ==, Yg")]), expected(&["YQ", "Yg"]));
        assert_eq!(ids("query:s[id]", &[(":path", "/?xs[id]=no&s%5Bid%5D=a%2Fb#c")]), expected(&["a/b"]));
        assert_eq!(ids("path:/s/{id}", &[(":path", "/s/a/b?c")]), expected(&["a"]));
    }

    #[test]
    fn cookies_are_read_from_every_field() {
        let fields = [("cookie", "xsid=no; SID=no; sid=\"a=1\""), ("cookie", "sid=;sid=b")];
        assert_eq!(ids("cookie:sid", &fields), expected(&["a=1", "b"]));
    }

    #[test]
    fn names_that_could_mean_something_to_envoy_are_refused() {
        for text in ["header:", "header:a b", "header:%REQ(x)%", "header::path", "cookie:a\r\nb", "header:x-dk-owner"] {
            assert!(text.parse::<Carrier>().is_err(), "{text:?}");
        }
    }
}
