//! Valkey as the store of several replicas.

mod address;
mod client;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;

pub use self::address::Address;
use self::client::Client;
use super::clock::{Clock, SystemClock};
use super::keeper::Keeper;
use super::link::{COMPLAIN_EVERY, Link, Loaded, RETRY};
use super::shared::{SharedStore, Table, Unreadable};
use crate::drain::fleet::Policy;
use crate::session::id::HashKey;

/// The log is read with every write, and at least this often.
const POLL: Duration = Duration::from_millis(50);
/// For running replicas to notice an emptied store and refill it.
const REFILL_WAIT: Duration = Duration::from_secs(1);

/// Waits for the store and loads it. Returns the task that keeps the two in step.
pub async fn open(
    address: Address,
    policy: Policy,
) -> anyhow::Result<(Keeper, impl Future<Output = anyhow::Result<()>>)> {
    let (mut client, clock) = (Client::new(address.clone()), Arc::new(SystemClock::start()));
    let mut waiting = Waiting { address: &address, complained: None };
    let loaded = loop {
        match load(&mut client, Table { key: HashKey(rand::random()), born: clock.now() }).await {
            Ok(loaded) => break loaded,
            Err(error) => waiting.after(error).await?,
        }
    };
    let mut link = Link::new(client, address.to_string(), loaded, policy, clock, rand::random());
    while let Err(error) = link.load_sessions().await {
        waiting.after(error).await?;
    }
    // The others must know of this replica before any proxy does.
    link.step(Duration::ZERO).await;
    let keeper = link.keeper().clone();
    let run = async move {
        loop {
            link.step(POLL).await;
        }
    };
    Ok((keeper, run))
}

/// A replica that starts waits for a store that is away, and refuses one that it cannot read.
struct Waiting<'a> {
    address: &'a Address,
    complained: Option<Instant>,
}

impl Waiting<'_> {
    /// Returns when it is time to try again.
    async fn after(&mut self, error: anyhow::Error) -> anyhow::Result<()> {
        let address = self.address;
        if error.is::<Unreadable>() {
            return Err(error).context(format!("store {address}"));
        }
        if self.complained.is_none_or(|at| at.elapsed() > COMPLAIN_EVERY) {
            tracing::warn!("store {address}: {error:#}; waiting for it; check --store and its password");
            self.complained = Some(Instant::now());
        }
        tokio::time::sleep(RETRY).await;
        Ok(())
    }
}

async fn load(client: &mut Client, ours: Table) -> anyhow::Result<Loaded> {
    if client.join(&ours, false).await?.made {
        tokio::time::sleep(REFILL_WAIT).await;
    }
    Loaded::from_store(client, &ours).await
}
