//! Carries what the watches see to the fleet, and what the fleet decides back to the cluster.

use std::sync::Arc;

use futures::StreamExt;
use kube::Client;
use tokio::sync::{mpsc, oneshot};

use crate::cluster::events::Events;
use crate::cluster::index::{ReconcileKey, SharedIndex};
use crate::cluster::watch::{self as watches, Watched};
use crate::store::keeper::{Keeper, Update};

pub struct Watcher {
    pub index: SharedIndex,
    pub keeper: Keeper,
    pub events: Events,
    pub stale: mpsc::UnboundedSender<ReconcileKey>,
}

impl Watcher {
    pub async fn run(self, client: Client, istio: bool, synced: oneshot::Sender<()>) -> anyhow::Result<()> {
        let (mut unlisted, mut watched) = watches::all(&client, istio);
        let mut synced = Some(synced);
        self.index.write().defer_batches();
        while let Some(next) = watched.next().await {
            let mut index = self.index.write();
            match next {
                Watched::Seen(seen) => self.keeper.update(|fleet, now| index.apply(seen, fleet, now)),
                Watched::Synced(kind) => {
                    unlisted.remove(kind);
                    if unlisted.is_empty() && synced.is_some() {
                        self.keeper.update(|fleet, now| index.finish_sync(fleet, now));
                    }
                }
            }
            // The fleet's lock is given up after each batch, so that requests get their turn.
            while let Some(batch) = index.next_batch() {
                self.keeper.update(batch);
            }
            if let Some(synced) = synced.take_if(|_| unlisted.is_empty()) {
                let _ = synced.send(());
            }
            let effects = index.take_effects();
            drop(index);
            effects.stale.into_iter().try_for_each(|unit| self.stale.send(unit))?;
            for remark in effects.remarks {
                tracing::warn!(object = %remark.name, "{}", remark.note);
                self.events.say(remark);
            }
        }
        Ok(())
    }
}

/// Passes what the fleet decides on to the writer and to the pods' Events.
pub async fn announce(
    mut updates: mpsc::UnboundedReceiver<Arc<Update>>,
    events: Events,
    stale: mpsc::UnboundedSender<ReconcileKey>,
) -> anyhow::Result<()> {
    while let Some(update) = updates.recv().await {
        update.notices.iter().for_each(|notice| events.say(notice.into()));
        let filters = update.settings_changed.then_some(ReconcileKey::Filters);
        let units = update
            .services
            .iter()
            .cloned()
            .map(ReconcileKey::Service)
            .chain(update.pods.iter().cloned().map(ReconcileKey::Pod));
        units.chain(filters).try_for_each(|unit| stale.send(unit))?;
    }
    Ok(())
}
