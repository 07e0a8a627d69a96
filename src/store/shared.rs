//! What a replica needs of the store that it shares with the others: a table of records, and a log of their changes.

use super::codec;
use super::records::{Codec, Stored};
use crate::drain::output::Change;
use crate::drain::record::{Record, RemovalCause};
use crate::session::id::HashKey;
use crate::session::table::{Pin, PinState};
use crate::session::time::Time;

/// A key, its value and its detail.
pub(crate) type StoredRecord = (Vec<u8>, Vec<u8>, Vec<u8>);

pub(crate) trait SharedStore {
    /// Makes the store if there is none, and marks a place in its log. `in_use` if this replica has sessions under `ours`.
    fn join(&mut self, ours: &Table, in_use: bool) -> impl Future<Output = anyhow::Result<Joined>> + Send;

    /// A page of records in no order, after the cursor for the next. The first and the last cursor are 0.
    fn scan(&mut self, cursor: u64) -> impl Future<Output = anyhow::Result<(u64, Vec<StoredRecord>)>> + Send;

    /// Applies `writes` and logs them under `tag`. `None`, with nothing written, if the log no longer has `log_cursor`.
    fn commit(
        &mut self,
        log_cursor: &str,
        tag: &str,
        writes: &[Write],
    ) -> impl Future<Output = anyhow::Result<Option<LogPage>>> + Send;
}

/// The store holds something that must not be written over.
#[derive(Debug, thiserror::Error)]
#[error("{0}, or delete the keys {{drainkeeper}}:* to start without its sessions")]
pub(crate) struct Unreadable(pub String);

/// The key that a table's ids are hashed with, and when the table began.
#[derive(Clone)]
pub(crate) struct Table {
    pub key: HashKey,
    pub born: Time,
}

pub(crate) struct Joined {
    pub table: Table,
    /// The store was empty.
    pub made: bool,
    /// Cursors into the log.
    pub first: String,
    pub last: String,
}

#[derive(Clone)]
pub(crate) struct Write {
    pub operation: Operation,
    pub stored: Stored,
    /// For the removal of a pin, that pin. One with another owner or a later start stays.
    pub meant: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Refused if the store has a later claim. Logged and not kept while the store is full.
    Pin,
    /// As `Pin`, and not logged.
    Restore,
    /// Logged only if it removes something.
    Unpin,
    /// As `Unpin`, and always logged.
    End,
    Set,
    Delete,
    /// As `Set`, and its detail is only logged.
    Beat,
    /// Only logged.
    Tell,
}

/// What followed a cursor in the log.
pub(crate) struct LogPage {
    pub entries: Vec<LogEntry>,
    /// What the store has in place of the pins that it refused.
    pub refused: Vec<StoredRecord>,
    pub is_all: bool,
    /// Only a commit with writes finds this out.
    pub is_full: bool,
}

/// One commit. Each change is a field named `+KEY` or `-KEY`. A field with no name is the detail of the change before
/// it or, if it comes first, the writer's tag.
#[derive(Clone)]
pub(crate) struct LogEntry {
    pub id: String,
    pub fields: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Unreadable {
    pub fn damaged(cause: impl std::fmt::Display) -> Self {
        Self(format!("it cannot be read ({cause}); restore it"))
    }
}

impl Write {
    pub fn of(record: &Record, codec: &mut Codec) -> Self {
        let stored = codec.encode(record);
        let pin =
            |owner, started| codec::encode_pin(&Pin { owner, standing: PinState::Live, started, last_used: started });
        let (operation, meant) = match record {
            Record::Id(..) | Record::Change(Change::Pin { .. }) => (Operation::Pin, Vec::new()),
            Record::Removal(_, removal) => {
                let is_end = matches!(removal.cause, RemovalCause::Ended(_)) && removal.key == removal.session;
                (if is_end { Operation::End } else { Operation::Unpin }, pin(removal.owner.clone(), removal.claimed))
            }
            Record::Change(Change::Unpin(.., owner)) => (Operation::Unpin, pin(owner.clone(), Time(u64::MAX))),
            // A replica that starts after this one has gone must read that in the store.
            Record::Heartbeat(.., detail) if detail.has_unstored_sessions => (Operation::Set, Vec::new()),
            Record::Heartbeat(..) => (Operation::Beat, Vec::new()),
            Record::Change(Change::Uses(..)) => (Operation::Tell, Vec::new()),
            Record::Change(_) => (if stored.value.is_some() { Operation::Set } else { Operation::Delete }, Vec::new()),
        };
        Self { operation, stored, meant }
    }
}

impl LogEntry {
    /// Who wrote it, and when by their clock. A release that knows only format 1 does not say.
    pub fn writer(&self) -> Option<(&str, Time)> {
        let (_, tag) = self.fields.first().filter(|(name, _)| name.is_empty())?;
        let (id, at) = str::from_utf8(tag).ok()?.split_once(' ')?;
        Some((id, Time(at.parse().ok()?)))
    }

    pub fn records(&self, codec: &mut Codec) -> Result<Vec<Record>, Unreadable> {
        let mut records = Vec::new();
        for (index, (name, value)) in self.fields.iter().enumerate() {
            let Some((sign @ (b'+' | b'-'), key)) = name.split_first() else { continue };
            let detail = self.fields.get(index + 1).filter(|(name, _)| name.is_empty()).map(|(_, detail)| &detail[..]);
            records.extend(
                codec.decode(key, value, detail.unwrap_or_default(), *sign == b'-').map_err(Unreadable::damaged)?,
            );
        }
        Ok(records)
    }
}

pub(crate) fn writer_tag(id: &str, now: Time) -> String {
    format!("{id} {}", now.0)
}
