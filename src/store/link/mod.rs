//! Keeps a replica in step with the shared store: it writes its own records to the log, follows that log, and repairs a
//! store that has been away, has been full, or has lost writes.

mod republish;
mod scan;
mod skew;

use std::sync::Arc;
use std::time::Duration;

use self::republish::Republish;
use self::scan::{Scan, decode_all};
use self::skew::Skew;
use super::StoredRecords;
use super::clock::Clock;
use super::codec::is_pin_key;
use super::journal::{self, Journal};
use super::keeper::Keeper;
use super::records::Codec;
use super::shared::{LogEntry, Operation, SharedStore, Table, Unreadable, Write, writer_tag};
use crate::drain::faults::FaultKind;
use crate::drain::fleet::{Fleet, Policy};
use crate::drain::output::Change;
use crate::drain::record::Record;
use crate::session::time::Time;
use crate::timing::{HEARTBEAT, HEARTBEAT_IN_A_DRAIN, WRITE_PATIENCE};

pub(crate) const RETRY: Duration = Duration::from_millis(200);
pub(crate) const COMPLAIN_EVERY: Duration = Duration::from_secs(30);
/// Lua unpacks at most 8,000 values, and a write takes up to four in the log.
const MAX_WRITES: usize = 1000;
/// How many records are merged while requests wait for the lock.
const RECORDS_PER_LOCK: usize = 250;
/// Past this, a replica that is cut off stops keeping its writes, and compares all that it has with the store instead.
const MAX_BACKLOG: usize = 200_000;
/// The least and the most time between two tries to fill in what a full store did not keep.
const RESTORE_BACKOFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));

/// What a store held when a replica started, but for the sessions. [`Link::load_sessions`] reads those.
pub(crate) struct Loaded {
    table: Table,
    log_cursor: String,
    codec: Codec,
    records: Vec<Record>,
}

pub(crate) struct Link<S> {
    store: S,
    /// The store's address, for the log.
    name: String,
    keeper: Keeper,
    journal: Journal,
    codec: Codec,
    table: Table,
    /// The last entry of the log that the fleet has.
    log_cursor: String,
    /// While a log that may be old is read again, its last entry.
    replay_until: Option<String>,
    skew: Skew,
    last_beat: Option<Time>,
    outage: Option<Outage>,
    republish: Option<Republish>,
    is_full: bool,
    unstored: Option<Unstored>,
}

struct Outage {
    /// The records that may not have been written.
    backlog: Vec<Record>,
    must_refill: bool,
    retry_at: Time,
    complained: Time,
}

/// The store has been full, and lacks some sessions.
struct Unstored {
    retry_at: Time,
    backoff: Duration,
    /// The other replicas, each with the time of its last refill.
    replicas: Vec<(String, Time)>,
}

#[derive(Debug, thiserror::Error)]
#[error("it has lost writes")]
struct LostWrites;

impl Loaded {
    /// `ours` becomes the store's table if it has none.
    pub async fn from_store(store: &mut impl SharedStore, ours: &Table) -> anyhow::Result<Self> {
        let joined = store.join(ours, false).await?;
        let (mut codec, mut records, mut scan) = (Codec::default(), Vec::new(), Scan::start());
        while let Some(page) = scan.next(store, &mut codec, |key| !is_pin_key(key)).await? {
            records.extend(page);
        }
        records.sort_by_key(|record| match record {
            Record::Change(Change::Service(..)) => 0,
            Record::Change(Change::Pod(..)) => 1,
            _ => 2,
        });
        Ok(Self { table: joined.table, log_cursor: joined.last, codec, records })
    }
}

impl<S: SharedStore> Link<S> {
    /// `seed` is a random number, which names the replica.
    pub fn new(store: S, name: String, loaded: Loaded, policy: Policy, clock: Arc<dyn Clock>, seed: u64) -> Self {
        let Loaded { table, log_cursor, codec, records } = loaded;
        let (writer, journal) = journal::channel();
        // With no replica on record, nothing tells since when the store's pods have been served without one.
        let has_pods = records.iter().any(|record| matches!(record, Record::Change(Change::Pod(..))));
        let alive = (has_pods && records.iter().all(|record| record.replica().is_none())).then_some(Time(0));
        let contents = StoredRecords { key: table.key.clone(), alive, records };
        let keeper = Keeper::new(Policy { shared: true, ..policy }, contents, Some(writer), clock, seed);
        let (replay_until, skew, last_beat, outage, republish, is_full, unstored) = Default::default();
        Self {
            store,
            name,
            keeper,
            journal,
            codec,
            table,
            log_cursor,
            replay_until,
            skew,
            last_beat,
            outage,
            republish,
            is_full,
            unstored,
        }
    }

    pub fn keeper(&self) -> &Keeper {
        &self.keeper
    }

    /// Loads the sessions a page at a time, so that a start needs no more memory than the table. It can be repeated.
    pub async fn load_sessions(&mut self) -> anyhow::Result<()> {
        let mut scan = Scan::start();
        while let Some(records) = scan.next(&mut self.store, &mut self.codec, is_pin_key).await? {
            self.keeper.load(records);
        }
        Ok(())
    }

    /// Writes what has queued up, after waiting at most `patience` for anything to, and reads the log.
    pub async fn step(&mut self, patience: Duration) {
        self.beat_if_due();
        let is_busy = self.republish.is_some() && self.outage.is_none();
        let mut batch = self.journal.next_records(if is_busy { Duration::ZERO } else { patience }).await;
        if let Some(mut outage) = self.outage.take() {
            outage.keep(std::mem::take(&mut batch.records));
            drop(batch);
            return self.recover(outage).await;
        }
        if let Err(error) = self.commit(&batch.records, Operation::Pin).await {
            return self.begin_outage(&error, std::mem::take(&mut batch.records));
        }
        // Replicas that leave together each count on another to stay. The last one stays on record.
        let is_farewell =
            |record: &Record| matches!(record, Record::Change(Change::Replica(id, None)) if id == self.keeper.id());
        if batch.records.iter().any(is_farewell) && self.keeper.read(|fleet, _| fleet.replicas() == 1) {
            let last = self.keeper.read(|fleet, now| fleet.heartbeat(self.keeper.id(), now));
            let _ = self.commit(&[last], Operation::Pin).await;
        }
        drop(batch);
        if let Err(error) = self.republish_a_page().await {
            self.begin_outage(&error, Vec::new());
        }
    }

    fn beat_if_due(&mut self) {
        let (is_draining, now) = self.keeper.read(|fleet, now| (fleet.has_running_drain(), now));
        let period = if is_draining { HEARTBEAT_IN_A_DRAIN } else { HEARTBEAT };
        if self.outage.is_none() && self.last_beat.is_none_or(|at| now >= at + period) {
            self.last_beat = Some(now);
            self.keeper.beat();
        }
    }

    fn begin_outage(&mut self, error: &anyhow::Error, unwritten: Vec<Record>) {
        self.journal.set_failed(true);
        let now = self.keeper.update(|fleet, now| {
            fleet.cut_off(now);
            fleet.set_fault(FaultKind::StoreAway, true);
            now
        });
        tracing::warn!("store {}: {error:#}; until it is back, routing goes on from memory and drains wait", self.name);
        // A page that was on its way may be lost.
        let must_refill = self.republish.take().is_some_and(|republish| republish.is_logged);
        let mut outage = Outage { backlog: Vec::new(), must_refill, retry_at: now, complained: now };
        outage.keep(unwritten);
        self.outage = Some(outage);
    }

    async fn recover(&mut self, mut outage: Outage) {
        if self.keeper.now() >= outage.retry_at {
            let was_refilling = outage.must_refill;
            let Err(error) = self.reconnect(&mut outage).await else {
                self.journal.set_failed(false);
                self.keeper.update(|fleet, _| fleet.set_fault(FaultKind::StoreAway, false));
                self.last_beat = None;
                return tracing::info!("store {} is back", self.name);
            };
            let now = self.keeper.now();
            if now >= outage.complained + COMPLAIN_EVERY || (error.is::<Unreadable>() && !was_refilling) {
                tracing::error!("store {}: {error:#}", self.name);
                outage.complained = now;
            }
            outage.must_refill |= error.is::<Unreadable>();
            outage.retry_at = now + RETRY;
        }
        self.outage = Some(outage);
    }

    async fn reconnect(&mut self, outage: &mut Outage) -> anyhow::Result<()> {
        if !outage.must_refill {
            match self.commit(&outage.backlog, Operation::Pin).await {
                Err(error) if error.is::<LostWrites>() => outage.must_refill = true,
                result => return result,
            }
        }
        self.refill(&mut outage.backlog).await
    }

    /// Takes what the store has, and begins to give it all that we have.
    async fn refill(&mut self, backlog: &mut Vec<Record>) -> anyhow::Result<()> {
        let joined = self.store.join(&self.table, true).await?;
        if joined.table.key != self.table.key {
            tracing::warn!("the store has an older table than this replica's, and that one stands");
            self.keeper.update(|fleet, now| fleet.rekey(joined.table.key.clone(), now));
            backlog.retain(|record| record.table().is_none());
        }
        self.replay_until = (joined.first != joined.last).then(|| joined.last.clone());
        (self.table, self.log_cursor) = (joined.table, joined.first);
        // The old entries have removals that the records cannot show. But the other replicas keep trimming them.
        match self.read_log().await {
            Err(error) if error.is::<LostWrites>() => (self.log_cursor, self.replay_until) = (joined.last, None),
            result => result?,
        }
        let mut scan = Scan::start();
        while let Some(records) = scan.next(&mut self.store, &mut self.codec, |_| true).await? {
            self.absorb(records, Fleet::absorb_stored);
            // A long scan must not lose its place in the log.
            self.read_log().await?;
        }
        // Should this replica stop before the store has all its sessions, the heartbeat tells the next one of the gap.
        let heartbeat = self.keeper.update(|fleet, now| {
            fleet.note_refill(now);
            fleet.set_republishing(true);
            fleet.heartbeat(self.keeper.id(), now)
        });
        backlog.push(heartbeat);
        let committed = self.commit(backlog, Operation::Pin).await;
        backlog.pop();
        committed?;
        self.republish = Some(Republish::begin(&self.keeper, true));
        Ok(())
    }

    async fn republish_a_page(&mut self) -> anyhow::Result<()> {
        let now = self.keeper.now();
        if let Some(unstored) = self.unstored.as_mut().filter(|_| self.republish.is_none()) {
            // A replica that has started or refilled since has not read in the log what the store did not keep.
            let replicas = self.keeper.read(|fleet, _| fleet.peers_refills());
            let has_newcomer = replicas.iter().any(|replica| !unstored.replicas.contains(replica));
            unstored.replicas = replicas;
            if has_newcomer || (!self.is_full && now >= unstored.retry_at) {
                unstored.backoff = RESTORE_BACKOFF.1.min(unstored.backoff * 2);
                unstored.retry_at = now + unstored.backoff;
                self.republish = Some(Republish::begin(&self.keeper, has_newcomer));
                self.keeper.update(|fleet, _| fleet.set_republishing(has_newcomer));
            }
        }
        if self.republish.is_none() && self.keeper.update(|fleet, _| fleet.take_request_for_pods()) {
            self.republish = Some(Republish::of_pods(&self.keeper));
        }
        let Some(republish) = &mut self.republish else { return Ok(()) };
        let (records, is_logged) = (republish.next(&self.keeper), republish.is_logged);
        self.commit(&records, if is_logged { Operation::Pin } else { Operation::Restore }).await?;
        if !is_logged {
            // Another replica may have removed an id just before our copy arrived, and would never hear of that copy.
            let removals = republish::removals_of_gone(&self.keeper, &records);
            if !removals.is_empty() {
                self.commit(&removals, Operation::Pin).await?;
            }
        }
        if records.is_empty() || (self.is_full && !is_logged) {
            self.republish = None;
            self.keeper.update(|fleet, _| fleet.set_republishing(false));
            if !self.is_full && !is_logged {
                self.unstored = None;
                self.keeper.update(|fleet, _| fleet.set_fault(FaultKind::StoreFull, false));
            }
        }
        Ok(())
    }

    /// Writes `records`, their pins by the operation `pin_by`, and reads the log to its end.
    async fn commit(&mut self, records: &[Record], pin_by: Operation) -> anyhow::Result<()> {
        let mut chunks = records.chunks(MAX_WRITES);
        loop {
            let mut writes: Vec<Write> =
                chunks.next().into_iter().flatten().map(|it| Write::of(it, &mut self.codec)).collect();
            writes
                .iter_mut()
                .filter(|write| write.operation == Operation::Pin)
                .for_each(|write| write.operation = pin_by);
            let began = self.keeper.now();
            let tag = writer_tag(self.keeper.id(), began);
            let page = self.store.commit(&self.log_cursor, &tag, &writes).await?.ok_or(LostWrites)?;
            if self.keeper.now() > began + WRITE_PATIENCE {
                self.keeper.update(|fleet, now| fleet.note_fault(FaultKind::StoreSlow, now));
            }
            if !writes.is_empty() {
                self.note_fullness(page.is_full);
            }
            let refused = decode_all(&mut self.codec, page.refused)?;
            self.absorb(refused, Fleet::absorb_record);
            page.entries.into_iter().try_for_each(|entry| self.follow(entry))?;
            if page.is_all {
                self.keeper.update(|fleet, now| fleet.synced_as_of(began, now));
            }
            if page.is_all && chunks.len() == 0 {
                return Ok(());
            }
        }
    }

    /// Reads the log to its end, while the fleet still counts as cut off.
    async fn read_log(&mut self) -> anyhow::Result<()> {
        loop {
            let page = self.store.commit(&self.log_cursor, "", &[]).await?.ok_or(LostWrites)?;
            page.entries.into_iter().try_for_each(|entry| self.follow(entry))?;
            if page.is_all {
                // Only a second restore can have taken the entry at which the old ones end.
                return self.replay_until.take().map_or(Ok(()), |_| Err(LostWrites.into()));
            }
        }
    }

    fn follow(&mut self, entry: LogEntry) -> Result<(), Unreadable> {
        let writer = entry.writer();
        if writer.is_none_or(|(id, _)| id != self.keeper.id()) {
            let mut records = entry.records(&mut self.codec)?;
            if self.replay_until.is_some() {
                records.retain(|record| record.replica().is_none());
                self.absorb(records, Fleet::absorb_stored);
            } else {
                writer.into_iter().for_each(|(id, at)| self.skew.correct(id, at, self.keeper.now(), &mut records));
                self.absorb(records, Fleet::absorb_record);
            }
        }
        self.replay_until.take_if(|last| *last == entry.id);
        self.log_cursor = entry.id;
        Ok(())
    }

    fn absorb(&self, records: Vec<Record>, take_in: impl Fn(&mut Fleet, Record, Time)) {
        let mut records = records.into_iter().filter(|record| record.replica() != Some(self.keeper.id())).peekable();
        while records.peek().is_some() {
            self.keeper.update_fairly(|fleet, now| {
                let mut left = RECORDS_PER_LOCK;
                while left > 0
                    && let Some(record) = records.next()
                {
                    left = left.saturating_sub(if let Record::Change(Change::Uses(_, uses)) = &record {
                        uses.len()
                    } else {
                        1
                    });
                    take_in(fleet, record, now);
                }
            });
        }
    }

    fn note_fullness(&mut self, is_full: bool) {
        self.is_full = is_full;
        if is_full && self.unstored.is_none() {
            self.unstored = Some(self.keeper.update(|fleet, now| {
                fleet.set_fault(FaultKind::StoreFull, true);
                Unstored {
                    retry_at: now + RESTORE_BACKOFF.0,
                    backoff: RESTORE_BACKOFF.0,
                    replicas: fleet.peers_refills(),
                }
            }));
        }
    }
}

impl Outage {
    fn keep(&mut self, records: Vec<Record>) {
        self.backlog.extend(records.into_iter().filter(|record| record.replica().is_none()));
        if self.backlog.len() > MAX_BACKLOG {
            // The refill brings everything else.
            self.backlog.retain(|record| matches!(record, Record::Removal(..)));
            self.backlog.truncate(MAX_BACKLOG / 2);
            self.must_refill = true;
        }
    }
}
