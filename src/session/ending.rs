//! The entries of `ended-by`.

use std::str::FromStr;

use super::pattern::{RequestPattern, split_condition};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Such a request succeeds.
    Request(RequestPattern),
    /// The session's own pod answers with this status, to such a request or to any.
    Status(u16, Option<RequestPattern>),
    /// The session's WebSocket or event stream closes, and no request follows.
    StreamClose,
}

impl Ending {
    pub(crate) fn names_an_id(&self) -> bool {
        matches!(self, Self::Request(pattern) if pattern.has_id())
    }
}

impl FromStr for Ending {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        if lower.starts_with("stream") {
            let exact = lower.replace(['_', ' '], "-") == "stream-close";
            return exact.then_some(Self::StreamClose).ok_or("is not an ending; did you mean stream-close?".into());
        }
        if !lower.starts_with("status") && !lower.starts_with(|c: char| c.is_ascii_digit()) {
            return text.parse().map(Self::Request);
        }
        let (status, on) = split_condition(text)?;
        match status.to_ascii_lowercase().trim_start_matches("status").trim_start_matches([' ', ':']).parse() {
            Ok(status @ 200..600) => Ok(Self::Status(status, on)),
            _ => {
                Err("has no status from 200 to 599; write one such as \"status 410\" or \"status 404 on POST\"".into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endings_are_read_as_people_type_them() {
        assert_eq!("Status: 404 ON post".parse(), Ok(Ending::Status(404, "POST".parse().ok())));
        assert_eq!("410".parse(), Ok(Ending::Status(410, None)));
        assert_eq!("Stream Close".parse(), Ok(Ending::StreamClose));
        for text in ["status", "status 99", "status 4xx", "stream-closed", "logout"] {
            assert!(text.parse::<Ending>().is_err(), "{text}");
        }
    }
}
