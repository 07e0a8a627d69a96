//! The queue of changes on their way from the fleet to a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use crate::drain::output::Change;
use crate::drain::record::Record;

const MAX_WRITES_PER_BATCH: usize = 10_000;

type Write = (Vec<Record>, oneshot::Sender<()>);

pub fn channel() -> (Writer, Journal) {
    let ((sender, writes), failed) = (mpsc::unbounded_channel(), Arc::<AtomicBool>::default());
    (Writer { sender, failed: failed.clone() }, Journal { writes, failed })
}

pub struct Writer {
    sender: mpsc::UnboundedSender<Write>,
    failed: Arc<AtomicBool>,
}

impl Writer {
    /// The receiver wakes when the store has the changes, or has failed to take them.
    pub fn write(&self, changes: Vec<Change>) -> oneshot::Receiver<()> {
        self.write_records(changes.into_iter().map(Record::from).collect())
    }

    pub(crate) fn write_records(&self, records: Vec<Record>) -> oneshot::Receiver<()> {
        let (done, written) = oneshot::channel();
        let _ = self.sender.send((records, done));
        written
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }
}

/// The store's end.
pub struct Journal {
    writes: mpsc::UnboundedReceiver<Write>,
    failed: Arc<AtomicBool>,
}

/// Dropping it wakes those who wait for its changes.
#[derive(Default)]
pub struct Batch {
    pub changes: Vec<Change>,
    _waiters: Vec<oneshot::Sender<()>>,
}

/// As [`Batch`], with whole records.
pub(crate) struct RecordBatch {
    pub records: Vec<Record>,
    waiters: Vec<oneshot::Sender<()>>,
}

impl Journal {
    /// Whatever has queued up, or nothing once `patience` is over.
    pub async fn next(&mut self, patience: Duration) -> Batch {
        let RecordBatch { records, waiters } = self.next_records(patience).await;
        Batch { changes: records.into_iter().map(Change::from).collect(), _waiters: waiters }
    }

    /// With no patience, this needs no timer.
    pub(crate) async fn next_records(&mut self, patience: Duration) -> RecordBatch {
        let mut writes = Vec::new();
        if patience.is_zero() {
            writes.extend(std::iter::from_fn(|| self.writes.try_recv().ok()).take(MAX_WRITES_PER_BATCH));
        } else if tokio::time::timeout(patience, self.writes.recv_many(&mut writes, MAX_WRITES_PER_BATCH)).await
            == Ok(0)
        {
            std::future::pending::<()>().await;
        }
        let (records, waiters): (Vec<Vec<Record>>, _) = writes.into_iter().unzip();
        RecordBatch { records: records.into_iter().flatten().collect(), waiters }
    }

    pub fn set_failed(&self, failed: bool) {
        self.failed.store(failed, Ordering::Relaxed);
    }
}
