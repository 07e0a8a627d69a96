//! Path templates such as `/session/{id}`, and the request patterns of `ended-by` and `minted-in`.

use std::fmt;
use std::str::FromStr;

use super::id::SessionId;
use super::message::Headers;

/// A path of literal segments, `*` (any one), at most one `{id}`, and perhaps a leading `**` (any prefix).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathTemplate {
    text: String,
    any_prefix: bool,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    Literal(String),
    Any,
    Id { before: String, after: String },
}

/// A path that fits a template, and the id in it if the template has one.
pub struct Match {
    pub id: Option<SessionId>,
}

impl PathTemplate {
    pub fn has_id(&self) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Id { .. }))
    }

    /// Whether it starts with `**`, and the rest.
    pub fn parts(&self) -> (bool, &[Segment]) {
        (self.any_prefix, &self.segments)
    }

    /// Matches `path` and everything below it.
    pub fn match_start(&self, path: &str) -> Option<Match> {
        self.find(path, false)
    }

    pub fn match_whole(&self, path: &str) -> Option<Match> {
        self.find(path, true)
    }

    fn find(&self, path: &str, whole: bool) -> Option<Match> {
        let parts: Vec<&str> = segments(path).collect();
        let spare = parts.len().checked_sub(self.segments.len())?;
        let last_start = if self.any_prefix { spare } else { 0 };
        (0..=last_start).filter(|&start| !whole || start == spare).find_map(|start| self.fit(&parts[start..]))
    }

    fn fit(&self, parts: &[&str]) -> Option<Match> {
        let mut id = None;
        for (segment, part) in self.segments.iter().zip(parts) {
            match segment {
                Segment::Literal(text) if text != part => return None,
                Segment::Literal(_) | Segment::Any => {}
                Segment::Id { before, after } => {
                    id = Some(SessionId::new(part.strip_prefix(before)?.strip_suffix(after)?)?);
                }
            }
        }
        Some(Match { id })
    }
}

/// The segments of a path. Any may carry `;name=value` parameters, which are not part of its name.
pub fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter_map(|part| part.split(';').next()).filter(|part| !part.is_empty())
}

impl FromStr for PathTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err("has a path that does not start with a slash; write one such as /session/{id}".into());
        }
        if text.contains(|c: char| c.is_whitespace() || c.is_control() || "?#;".contains(c)) {
            return Err("has a space, ?, # or ; in its path; write the path alone, such as /session/{id}".into());
        }
        let mut parts = text.split('/').filter(|part| !part.is_empty()).peekable();
        let any_prefix = parts.next_if_eq(&"**").is_some();
        let segments = parts.map(parse_segment).collect::<Result<Vec<_>, _>>()?;
        if segments.iter().filter(|segment| matches!(segment, Segment::Id { .. })).count() > 1 {
            return Err("has {id} twice; keep one and write * for the other".into());
        }
        Ok(Self { text: text.into(), any_prefix, segments })
    }
}

fn parse_segment(part: &str) -> Result<Segment, String> {
    let plain = |text: &str| !text.contains(['{', '}', '*']);
    match part.to_ascii_lowercase().find("{id}").map(|at| (&part[..at], &part[at + 4..])) {
        Some((before, after)) if plain(before) && plain(after) => {
            Ok(Segment::Id { before: before.into(), after: after.into() })
        }
        None if part == "*" => Ok(Segment::Any),
        None if plain(part) => Ok(Segment::Literal(part.into())),
        _ => Err(format!("has the path segment {part:?}; write {{id}} for the session id, or * for any one segment")),
    }
}

impl fmt::Display for PathTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// `DELETE /session/{id}`, `DELETE` (any path) or `/logout` (any method).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestPattern {
    method: Option<String>,
    path: Option<PathTemplate>,
}

impl RequestPattern {
    pub fn has_path(&self) -> bool {
        self.path.is_some()
    }

    pub(crate) fn has_id(&self) -> bool {
        self.path.as_ref().is_some_and(PathTemplate::has_id)
    }

    /// The method of every request that matches, and a text in its path. Either is empty if there is none.
    pub fn landmarks(&self) -> (&str, &str) {
        let mut segments = self.path.iter().flat_map(|path| &path.segments);
        let literal = segments.rfind(|segment| matches!(segment, Segment::Literal(_)));
        (self.method.as_deref().unwrap_or_default(), if let Some(Segment::Literal(text)) = literal { text } else { "" })
    }

    pub fn matches(&self, request: &Headers) -> Option<Match> {
        // A browser's preflight succeeds before the request that it asks about has been sent.
        if self.method.as_ref().map_or(request.method() == "OPTIONS", |method| method != request.method()) {
            return None;
        }
        match &self.path {
            Some(path) => path.match_whole(request.path()),
            None => Some(Match { id: None }),
        }
    }
}

impl FromStr for RequestPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
        if text.starts_with('/') {
            return Ok(Self { method: None, path: Some(text.parse()?) });
        }
        let (method, path) = text.split_once(char::is_whitespace).map_or((text, None), |(m, p)| (m, Some(p.trim())));
        let method = method.to_ascii_uppercase();
        if !METHODS.contains(&method.as_str()) {
            return Err("does not start with an HTTP method; write one such as \"DELETE /session/{id}\"".into());
        }
        Ok(Self { method: Some(method), path: path.map(str::parse).transpose()? })
    }
}

/// Parts `WHAT on METHOD /path` into the two. The words of `WHAT` come back one space apart.
pub fn split_condition(text: &str) -> Result<(String, Option<RequestPattern>), String> {
    let words: Vec<&str> = text.split_whitespace().collect();
    match words.iter().position(|word| word.eq_ignore_ascii_case("on")) {
        Some(at) => Ok((words[..at].join(" "), Some(words[at + 1..].join(" ").parse()?))),
        None => Ok((words.join(" "), None)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id_in(template: &str, path: &str) -> Option<SessionId> {
        template.parse::<PathTemplate>().unwrap().match_start(path)?.id
    }

    fn ends(pattern: &str, method: &str, path: &str) -> bool {
        let request = Headers::from_iter([(":method", method), (":path", path)]);
        pattern.parse::<RequestPattern>().unwrap().matches(&request).is_some()
    }

    #[test]
    fn a_carrier_path_covers_what_is_below_it() {
        for (template, path) in [
            ("/session/{id}", "/session/abc"),
            ("/session/{id}", "/session;v=1/abc;x=y/url"),
            ("/t/*/s/{ID}", "/t/acme/s/abc/"),
            ("/files/up-{id}.bin", "/files/up-abc.bin"),
            ("/**/session/{id}", "/wd/hub/session/abc/url"),
        ] {
            assert_eq!(id_in(template, path), SessionId::new("abc"), "{template} {path}");
        }
        for path in ["/session", "/session/", "/sessions/abc", "/x/session/abc"] {
            assert_eq!(id_in("/session/{id}", path), None, "{path}");
        }
    }

    #[test]
    fn an_end_request_must_match_exactly() {
        assert!(ends("delete  /session/{id}", "DELETE", "/session/abc/?force=1"));
        assert!(!ends("DELETE /session/{id}", "DELETE", "/session/abc/window"));
        assert!(!ends("DELETE /session/{id}", "GET", "/session/abc"));
        assert!(!ends("DELETE /**/session/{id}", "DELETE", "/wd/session/abc/cookie"));
        assert!(ends("/logout", "GET", "/logout") && !ends("/logout", "OPTIONS", "/logout"));
        assert!(ends("DELETE", "DELETE", "/anything"));
    }

    #[test]
    fn bad_templates_are_refused() {
        for text in ["session/{id}", "/a/{sid}", "/{id}/{id}", "/a/**/{id}", "/a?b={id}"] {
            assert!(text.parse::<PathTemplate>().is_err(), "{text}");
        }
    }
}
