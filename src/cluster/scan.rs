//! Visits pods for a controller: all of them at intervals, and each one as soon as the fleet changes its record.
//!
//! Every request needs the fleet's lock, so it is never held for more than one batch of pods.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::index::SharedIndex;
use super::pod::PodInfo;
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::session::id::PodUid;
use crate::session::time::Time;
use crate::store::keeper::{Keeper, Update};

const BATCH: usize = 128;

pub(crate) struct Scanner {
    index: SharedIndex,
    keeper: Keeper,
    updates: UnboundedReceiver<Arc<Update>>,
    period: Duration,
    next_round: Instant,
}

/// What was found in the pods that were visited.
pub(crate) enum Scan<T> {
    Round(Vec<T>),
    Changed(Vec<T>),
}

impl Scanner {
    pub(crate) fn new(index: SharedIndex, keeper: Keeper, period: Duration) -> Self {
        Self { index, updates: keeper.follow(), keeper, period, next_round: Instant::now() + period }
    }

    /// Waits for the next round or change. `visit` runs under the locks of the index and of the fleet.
    pub(crate) async fn next<T>(&mut self, visit: impl Fn(&PodInfo, &Fleet, Time) -> Option<T>) -> Scan<T> {
        let mut updates: Vec<Arc<Update>> = Vec::new();
        // With both in one `select!`, constant changes cannot starve the rounds, nor slow rounds the changes.
        tokio::select! {
            () = sleep_until(self.next_round) => {
                let found: Vec<T> = self.visit_all(visit).await;
                self.next_round = Instant::now() + self.period;
                Scan::Round(found)
            }
            _ = self.updates.recv_many(&mut updates, usize::MAX) => {
                let uids: BTreeSet<&PodUid> = updates.iter().flat_map(|update| &update.pods).collect();
                Scan::Changed(self.visit_some(&Vec::from_iter(uids), visit).await)
            }
        }
    }

    async fn visit_all<T>(&self, visit: impl Fn(&PodInfo, &Fleet, Time) -> Option<T>) -> Vec<T> {
        let (mut found, mut cursor): (Vec<T>, Name) = Default::default();
        loop {
            {
                let index = self.index.read();
                let batch: Vec<&PodInfo> = index.pods_after(&cursor).take(BATCH).collect();
                let Some(last) = batch.last() else { return found };
                cursor = last.name.clone();
                self.keeper.read(|fleet, now| found.extend(batch.iter().filter_map(|pod| visit(pod, fleet, now))));
            }
            tokio::task::yield_now().await;
        }
    }

    async fn visit_some<T>(&self, uids: &[&PodUid], visit: impl Fn(&PodInfo, &Fleet, Time) -> Option<T>) -> Vec<T> {
        let mut found: Vec<T> = Vec::new();
        for batch in uids.chunks(BATCH) {
            {
                let index = self.index.read();
                let pods = batch.iter().filter_map(|uid| index.pod_by_uid(uid));
                self.keeper.read(|fleet, now| found.extend(pods.filter_map(|pod| visit(pod, fleet, now))));
            }
            tokio::task::yield_now().await;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::cluster::index::Seen;
    use crate::drain::fleet::Policy;

    #[tokio::test]
    async fn a_round_visits_each_pod_once_and_frees_the_locks_between_batches() {
        let (index, keeper) = (SharedIndex::default(), Keeper::in_memory(Policy::default()));
        let names: Vec<String> = (0..2 * BATCH + 1).map(|number| format!("pod-{number:04}")).collect();
        for name in &names {
            let pod = json!({ "metadata": { "namespace": "shop", "name": name, "uid": name } });
            let info = PodInfo::from(&serde_json::from_value::<Pod>(pod).unwrap());
            keeper
                .update(|fleet, now| index.write().apply(Seen::Pod(info.name.clone(), Some(info.into())), fleet, now));
        }
        let (mut scanner, visited) = (Scanner::new(index.clone(), keeper.clone(), Duration::ZERO), AtomicUsize::new(0));
        let round = scanner.next(|pod, _, _| {
            visited.fetch_add(1, Ordering::Relaxed);
            Some(pod.name.name.clone())
        });
        let mut visited_when_free = BTreeSet::new();
        let another_task = async {
            loop {
                assert!(!index.is_locked());
                keeper.update(|_, _| visited_when_free.insert(visited.load(Ordering::Relaxed)));
                tokio::task::yield_now().await;
            }
        };
        let scan = tokio::select! { biased; scan = round => scan, never = another_task => never };
        assert!(matches!(scan, Scan::Round(found) if found == names));
        assert!(visited_when_free.is_superset(&[BATCH, 2 * BATCH].into()), "{visited_when_free:?}");
    }
}
