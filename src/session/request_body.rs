//! The `body:` entries of `session`: an id in the JSON body of a request.

use std::str::FromStr;

use serde_json::Value;

use super::body::{LIMIT, decode_whole};
use super::message::Headers;
use super::pattern::{RequestPattern, split_condition};

const EXAMPLE: &str = "write one such as \"body:/session_id on POST /chat\"";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BodyCarrier {
    pointer: String,
    pub on: RequestPattern,
}

/// The body is too long, is not JSON, or has a `Content-Encoding` that cannot be undone.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Unreadable;

/// Whether the request says beforehand that its body is too long to be read.
pub(crate) fn declares_too_much(request: &Headers) -> bool {
    request.first("content-length").and_then(|length| length.parse::<u64>().ok()) > Some(LIMIT as u64)
}

/// The value at the first pointer of `carriers` that has a string or a number.
pub(crate) fn id_in_body(
    carriers: &[BodyCarrier],
    request: &Headers,
    body: &[u8],
) -> Result<Option<String>, Unreadable> {
    let text = decode_whole(request.first("content-encoding").unwrap_or_default(), body).ok_or(Unreadable)?;
    let document: Value = serde_json::from_slice(&text).map_err(|_| Unreadable)?;
    let mut named = carriers.iter().filter(|carrier| carrier.on.matches(request).is_some());
    Ok(named.find_map(|carrier| match document.pointer(&carrier.pointer)? {
        Value::String(id) => Some(id.clone()),
        Value::Number(id) => Some(id.to_string()),
        _ => None,
    }))
}

/// Reads what follows `body:`.
impl FromStr for BodyCarrier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (pointer, on) = split_condition(text)?;
        if !pointer.starts_with('/') {
            return Err(format!("has a JSON pointer that does not start with a slash; {EXAMPLE}"));
        }
        if pointer.contains(' ') {
            return Err(format!("has stray words after its pointer; {EXAMPLE}"));
        }
        match on.filter(RequestPattern::has_path) {
            Some(on) => Ok(Self { pointer, on }),
            None => Err(format!("does not name the path of the requests whose body is read; {EXAMPLE}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: &str) -> Result<Option<String>, Unreadable> {
        let carriers = ["/other on PUT /chat", "/a~1b/0 on post /chat"].map(|text| text.parse().unwrap());
        id_in_body(&carriers, &Headers::from_iter([(":method", "POST"), (":path", "/chat?x")]), body.as_bytes())
    }

    #[test]
    fn a_string_or_a_number_is_an_id() {
        assert_eq!(read(r#"{"other":"no","a/b":["\u0078"]}"#), Ok(Some("x".into())));
        assert_eq!(read(r#"{"a/b":[17]}"#), Ok(Some("17".into())));
        assert_eq!([read(r#"{"a/b":[null]}"#), read("[]")], [Ok(None), Ok(None)]);
    }

    #[test]
    fn a_body_is_read_up_to_the_limit_and_only_if_it_is_whole() {
        let padded = |length: usize| format!("{}{}", " ".repeat(length - 13), r#"{"a/b":["x"]}"#);
        assert_eq!(read(&padded(LIMIT)), Ok(Some("x".into())));
        for body in [&padded(LIMIT + 1), r#"{"a/b":["x"]"#, &"[".repeat(10_000), "a=b"] {
            assert_eq!(read(body), Err(Unreadable));
        }
    }

    #[test]
    fn a_bad_entry_says_why() {
        for (text, cause) in [("/id", "name the path"), ("/id on POST", "name the path"), ("id on /x", "a slash")] {
            assert!(text.parse::<BodyCarrier>().unwrap_err().contains(cause), "{text}");
        }
    }
}
