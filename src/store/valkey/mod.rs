//! The store of several replicas. Each writes its changes to one log, and follows that log.

mod address;
mod wire;

use std::time::{Duration, Instant};

use anyhow::Context;

pub use self::address::Address;
use self::wire::{MAX_CHANGES, Table, Unreadable, Wire};
use super::Contents;
use super::journal::Journal;
use super::keeper::{Keeper, now};
use crate::drain::fleet::Policy;
use crate::drain::output::Change;
use crate::session::id::HashKey;
use crate::timing::{HEARTBEAT, HEARTBEAT_IN_A_DRAIN};

/// The log is read with every write, and at least this often.
const POLL: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(200);
const COMPLAIN_EVERY: Duration = Duration::from_secs(30);
/// For running replicas to notice an emptied store and refill it.
const REFILL_WAIT: Duration = Duration::from_secs(1);
/// Past either, the replica compares all that it has with the store.
const MAX_BACKLOG: usize = 200_000;
const SHORT_OUTAGE: Duration = Duration::from_secs(10);

/// Waits for the store and loads it. Returns the task that keeps the two in step.
pub async fn open(
    address: Address,
    policy: Policy,
) -> anyhow::Result<(Keeper, impl Future<Output = anyhow::Result<()>>)> {
    let mut complained: Option<Instant> = None;
    let (wire, table, place, changes) = loop {
        match load(&address).await {
            Ok(loaded) => break loaded,
            Err(error) if error.is::<Unreadable>() => return Err(error).context(format!("store {address}")),
            Err(error) if complained.is_none_or(|at| at.elapsed() > COMPLAIN_EVERY) => {
                tracing::warn!("store {address}: {error:#}; waiting for it; check --store and its password");
                complained = Some(Instant::now());
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    };
    let contents = Contents { key: table.key.clone(), alive: None, changes };
    let (keeper, journal) = Keeper::stored(Policy { shared: true, ..policy }, contents);
    let mut link = Link { keeper: keeper.clone(), wire, table, place };
    // The others must know of this replica before any proxy does.
    let presence = keeper.read(|fleet, now| fleet.presence(now));
    let _ = link.commit(&[Change::Replica(keeper.id().into(), Some(presence))]).await;
    Ok((keeper, link.run(address, journal)))
}

async fn load(address: &Address) -> anyhow::Result<(Wire, Table, String, Vec<Change>)> {
    let (mut wire, ours) = (Wire::open(address).await?, Table { key: HashKey(rand::random()), born: now() });
    let mut joined = wire.join(&ours, false).await?;
    if joined.made {
        tokio::time::sleep(REFILL_WAIT).await;
        joined = wire.join(&ours, false).await?;
    }
    let mut changes = Vec::new();
    wire.scan(|page| changes.extend(page)).await?;
    changes.sort_by_key(|change| match change {
        Change::Service(..) => 0,
        Change::Pod(..) => 1,
        _ => 2,
    });
    Ok((wire, joined.table, joined.last, changes))
}

#[derive(Debug, thiserror::Error)]
#[error("it has lost writes")]
struct LostWrites;

struct Link {
    keeper: Keeper,
    wire: Wire,
    table: Table,
    /// The last entry of the log that the fleet has.
    place: String,
}

impl Link {
    async fn run(mut self, address: Address, mut journal: Journal) -> anyhow::Result<()> {
        loop {
            let (error, backlog) = self.follow(&mut journal).await;
            journal.set_failed(true);
            self.keeper.update(|fleet, now| fleet.cut_off(now));
            tracing::warn!("store {address}: {error:#}; until it is back, routing goes on from memory and drains wait");
            self.recover(&address, &mut journal, backlog).await;
            journal.set_failed(false);
            tracing::info!("store {address} is back");
        }
    }

    /// Returns at the first failure, with the changes that may not have been written.
    async fn follow(&mut self, journal: &mut Journal) -> (anyhow::Error, Vec<Change>) {
        let mut last_beat: Option<Instant> = None;
        loop {
            let period = if self.keeper.read(|fleet, _| fleet.draining().next().is_some()) {
                HEARTBEAT_IN_A_DRAIN
            } else {
                HEARTBEAT
            };
            if last_beat.is_none_or(|at| at.elapsed() >= period) {
                last_beat = Some(Instant::now());
                self.keeper.beat();
            }
            let mut batch = journal.next(POLL).await;
            if let Err(error) = self.commit(&batch.changes).await {
                return (error, std::mem::take(&mut batch.changes));
            }
            self.keeper.update(|fleet, now| fleet.synced(now));
        }
    }

    async fn recover(&mut self, address: &Address, journal: &mut Journal, mut backlog: Vec<Change>) {
        let (since, mut complained, mut compare) = (Instant::now(), Instant::now(), false);
        loop {
            backlog.retain(|change| !matches!(change, Change::Replica(..)));
            match self.reconnect(address, &backlog, compare || since.elapsed() > SHORT_OUTAGE).await {
                Ok(()) => return,
                Err(error) if complained.elapsed() > COMPLAIN_EVERY || (error.is::<Unreadable>() && !compare) => {
                    tracing::error!("store {address}: {error:#}");
                    (complained, compare) = (Instant::now(), true);
                }
                Err(_) => {}
            }
            let retry = Instant::now() + RETRY;
            while let Some(left) = retry.checked_duration_since(Instant::now()) {
                backlog.append(&mut journal.next(left).await.changes);
            }
            if backlog.len() > MAX_BACKLOG {
                // The refill brings everything else.
                backlog.retain(|change| matches!(change, Change::Unpin(..)));
                backlog.truncate(MAX_BACKLOG / 2);
                compare = true;
            }
        }
    }

    async fn reconnect(&mut self, address: &Address, backlog: &[Change], compare: bool) -> anyhow::Result<()> {
        self.wire = Wire::open(address).await?;
        if !compare {
            match self.commit(backlog).await {
                Err(error) if error.is::<LostWrites>() => {}
                result => return result,
            }
        }
        // Should the refill fail half way, the next try must not take the store for whole.
        let refilled = self.refill(backlog).await;
        refilled.inspect_err(|_| self.place = "0-0".into())
    }

    /// Takes what the store has, and gives it all that we have.
    async fn refill(&mut self, backlog: &[Change]) -> anyhow::Result<()> {
        let joined = self.wire.join(&self.table, true).await?;
        if joined.table.key != self.table.key {
            tracing::warn!("the store has an older table than this replica's, and that one stands");
            self.keeper.update(|fleet, now| fleet.rekey(joined.table.key.clone(), now));
        }
        (self.table, self.place) = (joined.table, joined.first);
        let keeper = self.keeper.clone();
        self.wire.scan(|page| absorb(&keeper, page)).await?;
        // Sessions that ended during the outage go first, or the refill would bring them back.
        self.commit(backlog).await?;
        let names: Vec<_> = keeper.read(|fleet, _| fleet.services().map(|service| service.spec.name.clone()).collect());
        for name in names {
            self.commit(&keeper.read(|fleet, _| fleet.records_of(&name))).await?;
        }
        keeper.update(|fleet, now| fleet.touch_all(now));
        Ok(())
    }

    /// Writes `changes`, and reads the log to its end.
    async fn commit(&mut self, changes: &[Change]) -> anyhow::Result<()> {
        let mut chunks = changes.chunks(MAX_CHANGES);
        loop {
            let news = self.wire.commit(&mut self.place, chunks.next().unwrap_or_default()).await?.ok_or(LostWrites)?;
            absorb(&self.keeper, news.changes);
            if news.is_all && chunks.len() == 0 {
                return Ok(());
            }
        }
    }
}

fn absorb(keeper: &Keeper, mut changes: Vec<Change>) {
    changes.retain(|change| !matches!(change, Change::Replica(id, _) if id == keeper.id()));
    if !changes.is_empty() {
        keeper.update(|fleet, now| changes.into_iter().for_each(|change| fleet.absorb(change, now)));
    }
}
