//! One replica's connection to the store, and what can go wrong on it.

use std::collections::HashSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::bail;
use parking_lot::Mutex;

use super::TrueTime;
use super::valkey::Valkey;
use crate::session::time::Time;
use crate::store::shared::{Joined, LogPage, SharedStore, StoredRecord, Table, Write};

/// How long the real client waits for a reply.
const TIMEOUT: Duration = Duration::from_secs(2);
const SLOW_REPLY: Duration = Duration::from_millis(750);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Refused,
    RequestsLost,
    /// The store has the writes, and the replica sends them again.
    RepliesLost,
    /// Writes reach the store long after the replica has given up on them.
    Delayed,
    Slow,
}

#[derive(Default)]
pub struct Wire {
    pub trouble: Option<Trouble>,
    /// The commits that are on their way: a cursor, a tag and the writes.
    pub delayed: Vec<(String, String, Vec<Write>)>,
    /// For the oracle: the key of every record that the replica has been told of.
    pub delivered: HashSet<Vec<u8>>,
}

#[derive(Clone)]
pub struct Connection {
    pub store: Arc<Mutex<Valkey>>,
    pub wire: Arc<Mutex<Wire>>,
    pub time: TrueTime,
}

impl Connection {
    async fn call<T>(&self, script: impl FnOnce(&mut Valkey, Time) -> T) -> anyhow::Result<T> {
        let (trouble, now) = (self.wire.lock().trouble, self.time.now());
        let arrives = matches!(trouble, None | Some(Trouble::RepliesLost | Trouble::Slow));
        let reply = arrives.then(|| script(&mut self.store.lock(), now));
        match (trouble, reply) {
            (None, Some(reply)) => Ok(reply),
            (Some(Trouble::Slow), Some(reply)) => {
                self.wait_until(now + SLOW_REPLY).await;
                Ok(reply)
            }
            (Some(Trouble::Refused), _) => bail!("connection refused"),
            _ => {
                self.wait_until(now + TIMEOUT).await;
                bail!("timed out")
            }
        }
    }

    async fn wait_until(&self, time: Time) {
        poll_fn(|_| if self.time.now() >= time { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}

impl SharedStore for Connection {
    async fn join(&mut self, ours: &Table, in_use: bool) -> anyhow::Result<Joined> {
        self.call(|store, now| store.join(ours, in_use, now)).await
    }

    async fn scan(&mut self, cursor: u64) -> anyhow::Result<(u64, Vec<StoredRecord>)> {
        let (next, page) = self.call(|store, _| store.scan(cursor)).await?;
        self.wire.lock().delivered.extend(page.iter().map(|(key, ..)| key.clone()));
        Ok((next, page))
    }

    async fn commit(&mut self, cursor: &str, tag: &str, writes: &[Write]) -> anyhow::Result<Option<LogPage>> {
        if self.wire.lock().trouble == Some(Trouble::Delayed) {
            self.wire.lock().delayed.push((cursor.into(), tag.into(), writes.into()));
        }
        let page = self.call(|store, now| store.commit(cursor, tag, writes, now)).await?;
        let fields = page.iter().flat_map(|page| &page.entries).flat_map(|entry| &entry.fields);
        self.wire.lock().delivered.extend(fields.filter_map(|(name, _)| name.strip_prefix(b"+")).map(Vec::from));
        Ok(page)
    }
}
