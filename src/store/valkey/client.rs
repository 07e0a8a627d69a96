//! The calls that a replica makes to Valkey. `docs/store.md` describes what they keep there.

use anyhow::{Context, bail};
use futures::FutureExt;
use redis::{Cmd, ErrorKind, FromRedisValue, Script, ServerErrorKind, cmd};

use super::address::{Address, Connection};
use crate::session::id::HashKey;
use crate::session::time::Time;
use crate::store::codec::FORMAT;
use crate::store::shared::{Joined, LogEntry, LogPage, Operation, SharedStore, StoredRecord, Table, Unreadable, Write};

/// One hash tag, so that a script can use them all in a Cluster.
const KEYS: [&str; 4] = ["{drainkeeper}:meta", LOG, "{drainkeeper}:records", "{drainkeeper}:details"];
const LOG: &str = "{drainkeeper}:log";
/// In one page of the log.
const MAX_ENTRIES: usize = 100;
const COMMIT: &str = include_str!("commit.lua");

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

pub struct Client {
    address: Address,
    connection: Option<Connection>,
    commit_hash: String,
}

impl Client {
    pub fn new(address: Address) -> Self {
        Self { address, connection: None, commit_hash: Script::new(COMMIT).get_hash().into() }
    }

    /// A connection on which a call has failed is not used again.
    async fn send(&mut self, command: &Cmd) -> anyhow::Result<redis::RedisResult<redis::Value>> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            // Boxed, since the library's future is nested too deeply for the compiler to lay it out within ours.
            None => self.address.connect().boxed().await?,
        };
        let reply = connection.send(command).await;
        self.connection = (reply.is_ok() || reply.as_ref().is_err_and(is_unknown_script)).then_some(connection);
        Ok(reply)
    }

    /// A commit with nothing to write, which a script would make several times as costly.
    async fn read_log(&mut self, cursor: &str) -> anyhow::Result<Option<LogPage>> {
        let mut read = cmd("XRANGE");
        let mut entries =
            log_entries(self.ask(read.arg(LOG).arg(cursor).arg("+").arg("COUNT").arg(MAX_ENTRIES)).await?)?;
        let (is_all, has_cursor) =
            (entries.len() < MAX_ENTRIES, entries.first().is_some_and(|first| first.id == cursor));
        Ok(has_cursor.then(|| LogPage { entries: entries.split_off(1), refused: Vec::new(), is_all, is_full: false }))
    }

    async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> anyhow::Result<T> {
        T::from_redis_value(self.send(command).await??).context("its reply")
    }
}

impl SharedStore for Client {
    async fn join(&mut self, ours: &Table, in_use: bool) -> anyhow::Result<Joined> {
        let mut join = script("EVAL", include_str!("join.lua"));
        join.arg(FORMAT).arg(&ours.key.0[..]).arg(ours.born.0).arg(u8::from(in_use));
        let (format, key, born, made, first, last): (String, Vec<u8>, u64, bool, String, String) =
            self.ask(&join).await?;
        let key = match (format.parse::<u32>(), key.try_into()) {
            (Ok(1..=FORMAT), Ok(key)) => HashKey(key),
            (Ok(newer), _) if newer > FORMAT => bail!(Unreadable(format!(
                "it has format {newer} and this drainkeeper reads up to {FORMAT}; run the newer drainkeeper"
            ))),
            _ => bail!(Unreadable::damaged("it has no format version or no hash key")),
        };
        Ok(Joined { table: Table { key, born: Time(born) }, made, first, last })
    }

    async fn scan(&mut self, cursor: u64) -> anyhow::Result<(u64, Vec<StoredRecord>)> {
        self.ask(script("EVAL", include_str!("scan.lua")).arg(cursor)).await
    }

    async fn commit(&mut self, log_cursor: &str, tag: &str, writes: &[Write]) -> anyhow::Result<Option<LogPage>> {
        if writes.is_empty() {
            return self.read_log(log_cursor).await;
        }
        let call = |verb: &str, body: &str| {
            let mut call = script(verb, body);
            call.arg(log_cursor).arg(tag).arg(MAX_ENTRIES);
            for Write { operation, stored, meant } in writes {
                call.arg(name_of(*operation)).arg(&stored.key).arg(stored.value.as_deref().unwrap_or_default());
                call.arg(&stored.detail).arg(meant);
            }
            call
        };
        let reply = match self.send(&call("EVALSHA", &self.commit_hash)).await? {
            Err(error) if is_unknown_script(&error) => self.send(&call("EVAL", COMMIT)).await?,
            reply => reply,
        };
        let Some((is_all, is_full, refused, entries)) =
            Option::<(bool, bool, Vec<StoredRecord>, Vec<redis::Value>)>::from_redis_value(reply?)?
        else {
            return Ok(None);
        };
        Ok(Some(LogPage { entries: log_entries(entries)?, refused, is_all, is_full }))
    }
}

fn log_entries(replies: Vec<redis::Value>) -> anyhow::Result<Vec<LogEntry>> {
    let entry = |reply| <(String, Fields)>::from_redis_value(reply).map(|(id, fields)| LogEntry { id, fields });
    Ok(replies.into_iter().map(entry).collect::<Result<_, _>>()?)
}

fn name_of(operation: Operation) -> &'static str {
    match operation {
        Operation::Pin => "pin",
        Operation::Restore => "restore",
        Operation::Unpin => "unpin",
        Operation::End => "end",
        Operation::Set => "set",
        Operation::Delete => "delete",
        Operation::Beat => "beat",
        Operation::Tell => "tell",
    }
}

fn is_unknown_script(error: &redis::RedisError) -> bool {
    error.kind() == ErrorKind::Server(ServerErrorKind::NoScript)
}

fn script(verb: &str, body: &str) -> Cmd {
    let mut call = cmd(verb);
    call.arg(body).arg(KEYS.len()).arg(&KEYS[..]);
    call
}
