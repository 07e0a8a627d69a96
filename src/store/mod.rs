//! The fleet in memory, and the store behind it.

pub(crate) mod clock;
pub mod codec;
pub mod embedded;
pub mod journal;
pub mod keeper;
pub(crate) mod link;
pub(crate) mod records;
pub(crate) mod shared;
pub mod valkey;

use crate::drain::output::Change;
use crate::drain::record::Record;
use crate::session::id::HashKey;
use crate::session::time::Time;

/// What a store held when it was opened.
pub struct Contents {
    pub key: HashKey,
    /// When its last writer was last known to be running.
    pub alive: Option<Time>,
    /// Services, then pods, then pins.
    pub changes: Vec<Change>,
}

impl Contents {
    pub fn empty() -> Self {
        Self { key: HashKey(rand::random()), alive: None, changes: Vec::new() }
    }
}

/// As [`Contents`], with whole records, which may be read one by one.
pub(crate) struct StoredRecords<R = Vec<Record>> {
    pub key: HashKey,
    pub alive: Option<Time>,
    pub records: R,
}

impl From<Contents> for StoredRecords {
    fn from(Contents { key, alive, changes }: Contents) -> Self {
        Self { key, alive, records: changes.into_iter().map(Record::from).collect() }
    }
}

impl<R: IntoIterator<Item = Record>> From<StoredRecords<R>> for Contents {
    fn from(StoredRecords { key, alive, records }: StoredRecords<R>) -> Self {
        Self { key, alive, changes: records.into_iter().map(Change::from).collect() }
    }
}
