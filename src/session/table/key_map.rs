//! A map by session key that wastes little memory, and never has to move more than a small part of its entries at once.

use hashbrown::HashTable;

use crate::session::id::SessionKey;

/// One for each value of a key's first byte.
const SHARDS: usize = 256;
/// A smaller map is not split, so that a service with few sessions costs little.
const SPLIT_AT: usize = 3000;
const ENTRIES_PER_PAGE: usize = 512;

pub(crate) struct KeyMap<V> {
    /// Each key's position among the entries.
    shards: Vec<HashTable<u32>>,
    entries: Pages<(SessionKey, V)>,
}

/// A list that grows by a page at a time. A `Vec` that is moved to grow leaves holes which the allocator cannot fill.
struct Pages<T>(Vec<Vec<T>>);

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { shards: vec![HashTable::new()], entries: Pages(Vec::new()) }
    }
}

impl<V> KeyMap<V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, key: SessionKey) -> Option<&V> {
        Some(&self.entries.get(self.position(key)?).1)
    }

    pub fn get_mut(&mut self, key: SessionKey) -> Option<&mut V> {
        Some(&mut self.entries.get_mut(self.position(key)?).1)
    }

    pub fn insert(&mut self, key: SessionKey, value: V) {
        if let Some(known) = self.get_mut(key) {
            return *known = value;
        }
        if self.len() == SPLIT_AT && self.shards.len() == 1 {
            self.shards = vec![HashTable::new(); SHARDS];
            (0..SPLIT_AT as u32).for_each(|position| self.index(position));
        }
        self.entries.push((key, value));
        self.index(self.len() as u32 - 1);
    }

    /// The last entry takes its place.
    pub fn remove(&mut self, key: SessionKey) -> Option<V> {
        let (shard, entries) = (self.shard_of(key), &self.entries);
        let (position, _) = self.shards[shard].find_entry(hash(key), |at| entries.get(*at).0 == key).ok()?.remove();
        let last = self.entries.pop()?;
        let (last_position, shard) = (self.len() as u32, self.shard_of(last.0));
        if position == last_position {
            return Some(last.1);
        }
        *self.shards[shard].find_mut(hash(last.0), |at| *at == last_position)? = position;
        Some(std::mem::replace(self.entries.get_mut(position), last).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SessionKey, &V)> {
        self.entries.0.iter().flatten().map(|(key, value)| (*key, value))
    }

    /// The keys that begin with this byte.
    pub fn keys_from(&self, first: u8) -> impl Iterator<Item = SessionKey> {
        let positions = self.shards[self.shard_of(SessionKey([first; 16]))].iter();
        positions.map(|position| self.entries.get(*position).0).filter(move |key| key.0[0] == first)
    }

    pub fn into_keys(self) -> impl Iterator<Item = SessionKey> {
        self.entries.0.into_iter().flatten().map(|(key, _)| key)
    }

    fn position(&self, key: SessionKey) -> Option<u32> {
        self.shards[self.shard_of(key)].find(hash(key), |at| self.entries.get(*at).0 == key).copied()
    }

    fn index(&mut self, position: u32) {
        let (shard, entries) = (self.shard_of(self.entries.get(position).0), &self.entries);
        let hash_at = |position: &u32| hash(entries.get(*position).0);
        self.shards[shard].insert_unique(hash_at(&position), position, hash_at);
    }

    fn shard_of(&self, key: SessionKey) -> usize {
        usize::from(key.0[0]) & (self.shards.len() - 1)
    }
}

/// A key is a keyed hash already, so its last bytes serve as they are.
fn hash(key: SessionKey) -> u64 {
    u128::from_be_bytes(key.0) as u64
}

impl<T> Pages<T> {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * ENTRIES_PER_PAGE + last.len())
    }

    fn get(&self, position: u32) -> &T {
        &self.0[position as usize / ENTRIES_PER_PAGE][position as usize % ENTRIES_PER_PAGE]
    }

    fn get_mut(&mut self, position: u32) -> &mut T {
        &mut self.0[position as usize / ENTRIES_PER_PAGE][position as usize % ENTRIES_PER_PAGE]
    }

    /// The first page starts small.
    fn push(&mut self, entry: T) {
        match self.0.last_mut() {
            Some(last) if last.len() < ENTRIES_PER_PAGE => last.push(entry),
            Some(_) => {
                self.0.push(Vec::with_capacity(ENTRIES_PER_PAGE));
                self.push(entry);
            }
            None => self.0.push(vec![entry]),
        }
    }

    fn pop(&mut self) -> Option<T> {
        self.0.pop_if(|last| last.is_empty());
        self.0.last_mut()?.pop()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_an_ordinary_map_as_it_grows_past_a_split_and_empties() {
        let mut random = StdRng::seed_from_u64(1);
        let keys: Vec<SessionKey> = (0..6000).map(|_| SessionKey(random.random())).collect();
        let (mut map, mut model) = (KeyMap::default(), BTreeMap::new());
        for share_of_inserts in [0.9, 0.5, 0.0] {
            for value in 0..30_000 {
                let key = keys[random.random_range(0..keys.len())];
                if random.random_bool(share_of_inserts) {
                    map.insert(key, value);
                    model.insert(key, value);
                } else {
                    assert_eq!(map.remove(key), model.remove(&key));
                }
                assert_eq!((map.len(), map.get(key)), (model.len(), model.get(&key)));
            }
            assert_eq!(map.iter().map(|(key, value)| (key, *value)).collect::<BTreeMap<_, _>>(), model);
            assert_eq!((0..=u8::MAX).flat_map(|first| map.keys_from(first)).count(), model.len());
        }
        assert_eq!((map.shards.len(), map.entries.0.len()), (SHARDS, 1));
    }
}
