//! Session ids, which are secrets, and the keyed hashes that stand in for them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

/// A longer id is served unpinned. It leaves room for a JWT.
pub const MAX_ID_BYTES: usize = 4096;

/// An id as an application knows it, in one spelling. It cannot be printed or serialised.
#[derive(Clone, PartialEq, Eq)]
pub struct SessionId(Vec<u8>);

impl SessionId {
    /// `None` for an empty value. An id minted in one place may come back quoted or percent-encoded in another.
    pub fn new(text: &str) -> Option<Self> {
        let mut bytes = text.trim().as_bytes().to_vec();
        // Twice: a value that a framework encoded for its cookie is encoded again in a URL.
        for _ in 0..2 {
            bytes = percent_decode(&bytes).collect();
        }
        let bare = bytes.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(&bytes);
        // A query may spell a space either way.
        let bare: Vec<u8> = bare.iter().map(|&byte| if byte == b' ' { b'+' } else { byte }).collect();
        (!bare.is_empty()).then_some(Self(bare))
    }

    /// Envoy's generated cookie is 64 bits in hexadecimal.
    pub fn could_be_envoys(&self) -> bool {
        self.0.len() == 16 && self.0.iter().all(u8::is_ascii_hexdigit)
    }

    /// Whether it is one of `words`, in any letter case.
    pub(crate) fn is_any_of(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.0.eq_ignore_ascii_case(word.as_bytes()))
    }

    pub(crate) fn eq_ignore_case(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }

    pub fn is_too_long(&self) -> bool {
        self.0.len() > MAX_ID_BYTES
    }
}

impl fmt::Debug for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SessionId(..)")
    }
}

/// The secret that ids are hashed with, so that a hash in the status output cannot be matched to a guessed id.
#[derive(Clone, PartialEq, Eq)]
pub struct HashKey(pub [u8; 32]);

impl HashKey {
    pub fn hash(&self, id: &SessionId) -> SessionKey {
        let mut key = [0; 16];
        key.copy_from_slice(&blake3::keyed_hash(&self.0, &id.0).as_bytes()[..16]);
        SessionKey(key)
    }
}

/// The keyed hash of an id: the only form that is stored or shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey(pub [u8; 16]);

impl fmt::Display for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl FromStr for SessionKey {
    type Err = &'static str;

    // The error does not repeat the text, which may be a raw id pasted by mistake.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let value = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
        value
            .map(|value| Self(value.to_be_bytes()))
            .ok_or("is not 32 hexadecimal digits; copy a key from `drainkeeper sessions POD`")
    }
}

/// One life of one pod. Names and addresses are reused; this is not. Every session has one, so it is a single pointer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodUid(Arc<String>);

impl PodUid {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for PodUid {
    fn from(text: &str) -> Self {
        Self(Arc::new(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_id_agree() {
        for spelling in ["\"s:a+b/c=\"", "s%3Aa%2Bb%2Fc%3D", "s%253Aa%252Bb%252Fc%253D", " s:a%20b/c= "] {
            assert_eq!(SessionId::new(spelling), SessionId::new("s:a+b/c="), "{spelling}");
        }
        assert_ne!(SessionId::new("abc"), SessionId::new("ABC"));
        assert_eq!(SessionId::new("\"\""), None);
    }

    #[test]
    fn an_id_is_never_shown_and_its_hash_depends_on_the_key() {
        let id = SessionId::new("hunter2").unwrap();
        assert_eq!(format!("{id:?}"), "SessionId(..)");
        let key = HashKey([1; 32]).hash(&id);
        assert_ne!(key, HashKey([2; 32]).hash(&id));
        assert_eq!(key.to_string().parse(), Ok(key));
    }
}
