//! The store of a single replica: one redb file.

use std::fs::{DirBuilder, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use parking_lot::Mutex;
use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use super::codec::{self, FORMAT};
use super::journal::Journal;
use super::keeper::now;
use super::records::{Codec, Stored};
use super::{Contents, StoredRecords};
use crate::drain::output::Change;
use crate::drain::record::Record;
use crate::session::id::HashKey;
use crate::session::time::Time;

pub const FILE_NAME: &str = "drainkeeper.redb";
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
/// What format 1 has no words for, under the keys of `RECORDS`.
const DETAILS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("details");
/// Lookups never come here, so the cache only has to serve writes.
const CACHE_BYTES: usize = 16 << 20;
const HEARTBEAT: Duration = Duration::from_secs(1);

type Reading<'a> = StoredRecords<&'a mut dyn Iterator<Item = Record>>;

pub struct Embedded(Database, Mutex<Codec>);

impl Embedded {
    /// Opens or makes the store in `dir`. One that cannot be read is refused, never replaced.
    pub fn open(dir: &Path) -> anyhow::Result<(Self, Contents)> {
        Self::open_with(dir, |contents| contents.into())
    }

    /// As `open`. `load` gets the records one by one, so that they need not all be in memory at once.
    pub(crate) fn open_with<T>(dir: &Path, load: impl FnOnce(Reading) -> T) -> anyhow::Result<(Self, T)> {
        let path = dir.join(FILE_NAME);
        // The file holds the key that ids are hashed with.
        let file = DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| {
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path)
        });
        file.with_context(|| format!("cannot write {}; give --state-dir a writable directory", path.display()))?;
        // redb panics on some kinds of damage.
        let open = || match Database::builder().set_cache_size(CACHE_BYTES).create(&path) {
            Ok(database) => Self(database, Mutex::default()).read(load),
            Err(DatabaseError::DatabaseAlreadyOpen) => {
                bail!("another drainkeeper has it open; stop that one, or give this one its own --state-dir")
            }
            Err(error) => Err(damaged(error)),
        };
        catch_unwind(AssertUnwindSafe(open))
            .unwrap_or_else(|_| Err(damaged("its pages are inconsistent")))
            .context(format!("store {}", path.display()))
    }

    /// Commits whatever has queued up in one transaction, and at least once a second to mark the process alive.
    pub async fn run(self, mut journal: Journal) -> anyhow::Result<()> {
        let (store, mut failed) = (Arc::new(self), false);
        loop {
            let mut batch = journal.next_records(HEARTBEAT).await;
            if !failed {
                let (store, records) = (store.clone(), std::mem::take(&mut batch.records));
                if let Err(error) = tokio::task::spawn_blocking(move || store.write_records(&records, now())).await? {
                    failed = true;
                    journal.set_failed(true);
                    tracing::error!(
                        "the store cannot be written ({error:#}); sessions are kept in memory only, and a restart will \
                         lose the new ones; free some space in --state-dir, then restart when no pod is draining"
                    );
                }
            }
        }
    }

    /// Returns once `changes` would survive a crash.
    pub fn write(&self, changes: &[Change], alive: Time) -> anyhow::Result<()> {
        self.write_records(&changes.iter().cloned().map(Record::from).collect::<Vec<_>>(), alive)
    }

    fn write_records(&self, records: &[Record], alive: Time) -> anyhow::Result<()> {
        let (transaction, mut codec) = (self.0.begin_write()?, self.1.lock());
        {
            let (mut values, mut details) = (transaction.open_table(RECORDS)?, transaction.open_table(DETAILS)?);
            for record in records {
                let Stored { key, value, detail } = codec.encode(record);
                // The id may have been claimed anew while its removal waited in a backlog.
                if let Record::Removal(_, removal) = record
                    && values.get(&key[..])?.is_some_and(|pin| codec::pin_started(pin.value()) > Some(removal.claimed))
                {
                    continue;
                }
                match &value {
                    Some(value) => drop(values.insert(&key[..], &value[..])?),
                    None => drop(values.remove(&key[..])?),
                }
                match value.filter(|_| !detail.is_empty()) {
                    Some(_) => drop(details.insert(&key[..], &detail[..])?),
                    None => drop(details.remove(&key[..])?),
                }
            }
            transaction.open_table(META)?.insert("alive", &alive.0.to_be_bytes()[..])?;
        }
        Ok(transaction.commit()?)
    }

    fn read<T>(self, load: impl FnOnce(Reading) -> T) -> anyhow::Result<(Self, T)> {
        let transaction = self.0.begin_read().map_err(damaged)?;
        if transaction.list_tables().map_err(damaged)?.next().is_none() {
            let Contents { key, alive, .. } = Contents::empty();
            self.initialise(&key)?;
            return Ok((self, load(StoredRecords { key, alive, records: &mut std::iter::empty() })));
        }
        let meta = transaction.open_table(META).map_err(damaged)?;
        let field = |name: &str| Some(meta.get(name).ok()??.value().to_vec());
        let format = field("format").and_then(|bytes| bytes.try_into().ok()).map(u32::from_be_bytes);
        let format = format.ok_or_else(|| damaged("it has no format version"))?;
        ensure!(
            format <= FORMAT,
            "it has format {format} and this drainkeeper reads up to {FORMAT}; run the newer drainkeeper, or move the file away"
        );
        let key = field("key").and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| damaged("it has no hash key"))?;
        let alive = field("alive").and_then(|bytes| bytes.try_into().ok()).map(|bytes| Time(u64::from_be_bytes(bytes)));
        let details = match transaction.open_table(DETAILS) {
            Err(TableError::TableDoesNotExist(_)) => None,
            details => Some(details.map_err(damaged)?),
        };
        let (values, mut codec) = (transaction.open_table(RECORDS).map_err(damaged)?, Codec::default());
        let decoded = values.iter().map_err(damaged)?.map(|entry| -> anyhow::Result<Option<Record>> {
            let (key, value) = entry?;
            let detail = details.as_ref().map(|details| details.get(key.value())).transpose()?.flatten();
            let detail = detail.as_ref().map(|detail| detail.value()).unwrap_or_default();
            codec.decode(key.value(), value.value(), detail, false)
        });
        let mut damage: Option<anyhow::Error> = None;
        let mut records = decoded.map_while(|record| record.map_err(|error| damage = Some(error)).ok()).flatten();
        let loaded = load(StoredRecords { key: HashKey(key), alive, records: &mut records });
        damage.map_or(Ok(()), |error| Err(damaged(error)))?;
        *self.1.lock() = codec;
        Ok((self, loaded))
    }

    fn initialise(&self, key: &HashKey) -> anyhow::Result<()> {
        let transaction = self.0.begin_write()?;
        {
            transaction.open_table(RECORDS)?;
            let mut meta = transaction.open_table(META)?;
            meta.insert("format", &FORMAT.to_be_bytes()[..])?;
            meta.insert("key", &key.0[..])?;
        }
        Ok(transaction.commit()?)
    }
}

fn damaged(cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("it cannot be read ({cause}); restore it, or move it away to start without its sessions")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::id::SessionKey;
    use crate::session::table::{Pin, PinState};

    fn refusal(dir: &Path) -> String {
        format!("{:#}", Embedded::open(dir).err().unwrap())
    }

    #[test]
    fn what_was_written_is_read_back() {
        let dir = tempfile::tempdir().unwrap();
        let pin = Pin { owner: "uid".into(), standing: PinState::Offered, started: Time(1), last_used: Time(2) };
        let put =
            |n| Change::Pin { service: "shop/chat".into(), key: SessionKey([n; 16]), pin: pin.clone(), over: None };
        let (store, first) = Embedded::open(dir.path()).unwrap();
        store
            .write(&[put(1), put(2), Change::Unpin("shop/chat".into(), SessionKey([1; 16]), "uid".into())], Time(9))
            .unwrap();
        assert!(refusal(dir.path()).contains("another drainkeeper has it open"));
        drop(store);
        let (_, second) = Embedded::open(dir.path()).unwrap();
        assert!(second.key == first.key);
        assert_eq!((second.alive, second.changes), (Some(Time(9)), vec![put(2)]));
    }

    #[test]
    fn a_damaged_store_is_refused_and_left_as_it_was() {
        let dir = tempfile::tempdir().unwrap();
        drop(Embedded::open(dir.path()).unwrap());
        let path = dir.path().join(FILE_NAME);
        let whole = std::fs::read(&path).unwrap();
        for damage in [b"not a database".repeat(1000), whole[..whole.len().min(5000)].to_vec()] {
            std::fs::write(&path, &damage).unwrap();
            assert!(refusal(dir.path()).contains("move it away"));
            assert!(std::fs::read(&path).unwrap() == damage);
        }
    }

    #[test]
    fn a_newer_store_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let (store, _) = Embedded::open(dir.path()).unwrap();
        let transaction = store.0.begin_write().unwrap();
        transaction.open_table(META).unwrap().insert("format", &99u32.to_be_bytes()[..]).unwrap();
        transaction.commit().unwrap();
        drop(store);
        assert!(refusal(dir.path()).contains("it has format 99"));
    }
}
