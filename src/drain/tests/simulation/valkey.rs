//! What `join.lua`, `scan.lua` and `commit.lua` do to the store.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::session::time::Time;
use crate::store::shared::{Joined, LogEntry, LogPage, Operation, StoredRecord, Table, Write};

const LOG_KEPT: Duration = Duration::from_secs(30);
const LOG_KEPT_WHEN_FULL: Duration = Duration::from_secs(3);
const MAX_ENTRIES: usize = 100;
const RECORDS_PER_PAGE: usize = 16;
const OWNER_AT: usize = 17;

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Default)]
pub struct Valkey {
    pub data: Data,
    pub snapshot: Data,
    pub is_full: bool,
    /// Numbers the log's entries, so that no id comes twice.
    serial: u64,
}

/// All that a snapshot has.
#[derive(Clone, Default)]
pub struct Data {
    pub table: Option<Table>,
    /// Each key's value and detail.
    pub records: BTreeMap<Vec<u8>, (Vec<u8>, Vec<u8>)>,
    log: VecDeque<(Time, LogEntry)>,
    /// For the oracle: every key that `records` has had.
    pub ever_kept: BTreeSet<Vec<u8>>,
}

impl Valkey {
    pub fn join(&mut self, ours: &Table, in_use: bool, now: Time) -> Joined {
        let made =
            self.data.table.as_ref().is_none_or(|table| in_use && table.key != ours.key && ours.born < table.born);
        if made {
            self.data = Data { table: Some(ours.clone()), ..Data::default() };
        }
        let last = self.append(vec![Default::default()], now);
        Joined { table: self.data.table.clone().unwrap(), made, first: self.data.log[0].1.id.clone(), last }
    }

    /// In the order of a hash, as `HSCAN` goes.
    pub fn scan(&self, cursor: u64) -> (u64, Vec<StoredRecord>) {
        let place = |key: &[u8]| xxhash_rust::xxh3::xxh3_64(key).max(1);
        let mut left: Vec<_> = self.data.records.iter().filter(|(key, _)| place(key) > cursor).collect();
        left.sort_by_key(|(key, _)| place(key));
        let next = if left.len() > RECORDS_PER_PAGE { place(left[RECORDS_PER_PAGE - 1].0) } else { 0 };
        let page = left.into_iter().take(RECORDS_PER_PAGE);
        (next, page.map(|(key, (value, detail))| (key.clone(), value.clone(), detail.clone())).collect())
    }

    pub fn commit(&mut self, cursor: &str, tag: &str, writes: &[Write], now: Time) -> Option<LogPage> {
        let place = |log: &VecDeque<(Time, LogEntry)>| log.iter().rposition(|(_, entry)| entry.id == cursor);
        let cursor_time = self.data.log[place(&self.data.log)?].0;
        let is_full = self.is_full && !writes.is_empty();
        let oldest = cursor_time.min(now - if is_full { LOG_KEPT_WHEN_FULL } else { LOG_KEPT });
        while !writes.is_empty() && self.data.log[0].0 < oldest {
            self.data.log.pop_front();
        }
        let (mut logged, mut refused) = (vec![(Vec::new(), tag.into())], Vec::new());
        writes.iter().for_each(|write| self.data.apply(write, is_full, &mut logged, &mut refused));
        if logged.len() > 1 {
            self.append(logged, now);
        }
        let after = self.data.log.range(place(&self.data.log)? + 1..);
        let entries: Vec<LogEntry> = after.take(MAX_ENTRIES).map(|(_, entry)| entry.clone()).collect();
        Some(LogPage { is_all: entries.len() < MAX_ENTRIES, entries, refused, is_full })
    }

    fn append(&mut self, fields: Fields, now: Time) -> String {
        assert!(fields.len() < 1000, "the replicas answer each other's records without end");
        self.serial += 1;
        self.data.log.push_back((now, LogEntry { id: self.serial.to_string(), fields }));
        self.serial.to_string()
    }
}

impl Data {
    fn apply(&mut self, write: &Write, is_full: bool, logged: &mut Fields, refused: &mut Vec<StoredRecord>) {
        let (key, detail) = (&write.stored.key, &write.stored.detail[..]);
        let value = write.stored.value.as_deref().unwrap_or_default();
        let mut log = |sign: u8, value: &[u8], detail: &[u8]| {
            logged.push(([&[sign], &key[..]].concat(), value.into()));
            logged.extend((!detail.is_empty()).then(|| (Vec::new(), detail.into())));
        };
        let started = |pin: &[u8]| u64::from_be_bytes(pin[1..9].try_into().unwrap());
        let stored = self.records.get(key).cloned();
        match write.operation {
            Operation::Pin | Operation::Restore => match stored {
                Some((stored, detail)) if started(&stored) > started(value) => {
                    refused.push((key.clone(), stored, detail))
                }
                _ => {
                    if stored.is_some() || !is_full {
                        self.keep(key, value, detail);
                    }
                    if write.operation == Operation::Pin {
                        log(b'+', value, detail);
                    }
                }
            },
            Operation::Unpin | Operation::End => {
                let owner = &write.meant[OWNER_AT..];
                let is_meant = stored.is_none_or(|(stored, _)| {
                    stored[OWNER_AT..] == *owner && started(&stored) <= started(&write.meant)
                });
                if (is_meant && self.records.remove(key).is_some()) || write.operation == Operation::End {
                    log(b'-', owner, detail);
                }
            }
            Operation::Delete => {
                self.records.remove(key);
                log(b'-', &[], &[]);
            }
            Operation::Set | Operation::Beat => {
                self.keep(key, value, if write.operation == Operation::Set { detail } else { &[] });
                log(b'+', value, detail);
            }
            Operation::Tell => log(b'+', value, detail),
        }
    }

    fn keep(&mut self, key: &[u8], value: &[u8], detail: &[u8]) {
        if self.records.insert(key.into(), (value.into(), detail.into())).is_none() {
            self.ever_kept.insert(key.into());
        }
    }
}
