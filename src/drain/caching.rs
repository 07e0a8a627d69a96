//! What a proxy may remember of a session.

use std::time::Duration;

pub use crate::timing::TRUST;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// For the request's id. With zero, the entry is only a cover for an outage; with `None`, it is dropped.
    pub trust: Option<Duration>,
    /// The id that the response hands out belongs to the same pod.
    pub minted: bool,
}
