//! A map by session key that never has to move more than a small part of its entries at once.

use std::hash::{BuildHasherDefault, Hasher};

use indexmap::IndexMap;

use crate::session::id::SessionKey;

/// One for each value of a key's first byte.
const SHARDS: usize = 256;
/// A smaller map is not split, so that a service with few sessions costs little.
const SPLIT_AT: usize = 3000;

/// It keeps its entries side by side, where a `HashMap` would leave up to half of their room empty.
type Shard<V> = IndexMap<SessionKey, V, BuildHasherDefault<KeyHasher>>;

pub(crate) struct KeyMap<V> {
    shards: Vec<Shard<V>>,
    len: usize,
}

/// A key is a keyed hash already, so a part of it serves as it is.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.last_chunk().map_or(self.0, |last| u64::from_le_bytes(*last));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { shards: vec![Shard::default()], len: 0 }
    }
}

impl<V> KeyMap<V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: SessionKey) -> Option<&V> {
        self.shards[self.shard_of(key)].get(&key)
    }

    pub fn get_mut(&mut self, key: SessionKey) -> Option<&mut V> {
        let shard = self.shard_of(key);
        self.shards[shard].get_mut(&key)
    }

    pub fn insert(&mut self, key: SessionKey, value: V) {
        if self.len == SPLIT_AT && self.shards.len() == 1 {
            let split = Self { shards: (0..SHARDS).map(|_| Shard::default()).collect(), len: 0 };
            let whole = std::mem::replace(self, split);
            whole.shards.into_iter().flatten().for_each(|(key, value)| self.insert(key, value));
        }
        let shard = self.shard_of(key);
        self.len += usize::from(self.shards[shard].insert(key, value).is_none());
    }

    pub fn remove(&mut self, key: SessionKey) -> Option<V> {
        let shard = self.shard_of(key);
        self.shards[shard].swap_remove(&key).inspect(|_| self.len -= 1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SessionKey, &V)> {
        self.shards.iter().flatten().map(|(key, value)| (*key, value))
    }

    /// The keys that begin with this byte.
    pub fn keys_from(&self, first: u8) -> impl Iterator<Item = SessionKey> {
        self.shards[self.shard_of(SessionKey([first; 16]))].keys().copied().filter(move |key| key.0[0] == first)
    }

    pub fn into_keys(self) -> impl Iterator<Item = SessionKey> {
        self.shards.into_iter().flat_map(Shard::into_keys)
    }

    fn shard_of(&self, key: SessionKey) -> usize {
        usize::from(key.0[0]) & (self.shards.len() - 1)
    }
}
