//! The places in which a client keeps ids. A client has one value in each, so a new id there replaces the old one.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::carrier::Carrier;
use super::source::Place;

/// A short hash of a place. It is only ever compared with the few other slots of one session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Slot([u8; 3]);

/// The first byte says what kind of place it is.
const COOKIE: u8 = 0x80;
const HASHED: u8 = 0x40;

impl Slot {
    /// Stands for no slot at all, where there is no room for an `Option`.
    pub const NONE: Self = Self([0; 3]);
    /// A cookie that we never saw set, so that its domain and path are unknown. Several ids can each be in one.
    pub const UNSEEN_COOKIE: Self = Self([COOKIE, 0, 0]);

    /// `domain` is the host for a host-only cookie, and starts with a dot otherwise.
    pub fn of_cookie(name: &str, domain: &str, path: &str, is_partitioned: bool) -> Self {
        Self::hashed(COOKIE, &format!("{name};{domain};{path};{is_partitioned}"))
    }

    /// The slot of an id that a request carries in `carrier`.
    pub fn of_carrier(carrier: &Carrier) -> Self {
        match carrier {
            Carrier::Cookie(_) => Self::UNSEEN_COOKIE,
            _ => Self::hashed(0, &carrier.to_string()),
        }
    }

    /// The slot of an id that is minted in `place`, when it is not known in which carrier it will come back.
    pub fn of_place(place: &Place) -> Self {
        let name = match place {
            Place::Header(name) => format!("minted in header {name}"),
            Place::Location => "minted in location".into(),
            Place::Json { pointer, .. } => format!("minted in json {}", pointer.join("/")),
            Place::Event(_) => "minted in event".into(),
        };
        Self::hashed(0, &name)
    }

    pub fn is_cookie(self) -> bool {
        self.0[0] & COOKIE != 0
    }

    fn hashed(kind: u8, name: &str) -> Self {
        let [first, second, third, ..] = xxh3_64(name.as_bytes()).to_be_bytes();
        Self([first & !COOKIE | HASHED | kind, second, third])
    }
}
