//! Splits the work that one change makes for the fleet into batches, since every request waits for the fleet's lock.

use std::collections::{BTreeSet, VecDeque};

use super::Index;
use crate::cluster::istio::DRAINING_LABEL;
use crate::cluster::service::is_labelled;
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::session::id::PodUid;
use crate::session::time::Time;

const PODS_IN_A_BATCH: usize = 128;

#[derive(Default)]
pub(super) struct Backlog {
    steps: VecDeque<Step>,
    /// If true, the index's owner calls [`Index::next_batch`]. If false, each change is applied to the fleet in full at
    /// once.
    is_deferred: bool,
}

/// One batch of work.
pub(super) enum Step {
    /// Applies a Service and the first batch of its pods. `reselect` is true if pods may have joined it.
    Service { name: Name, reselect: bool },
    /// More of a Service's pods. `late` is as in [`Index::project_pod`].
    Pods { names: Vec<Name>, late: bool },
    /// Removes any of these pods, which came from the store, that the cluster no longer has.
    RemoveGone(Vec<PodUid>),
    /// Drains the pods that have the draining label, except those whose stored record already says whether they drain.
    DrainLabelled { except: BTreeSet<PodUid> },
}

impl Step {
    pub(super) fn remove_gone(stored: &[PodUid]) -> impl Iterator<Item = Self> {
        stored.chunks(PODS_IN_A_BATCH).map(|uids| Self::RemoveGone(uids.into()))
    }
}

impl Index {
    /// From now on a change does at most one pod's work on the fleet, and leaves the rest to [`Self::next_batch`].
    pub(crate) fn defer_batches(&mut self) {
        self.backlog.is_deferred = true;
    }

    /// Prepares the next batch without the fleet's lock, and returns the closure to run under that lock. The caller
    /// must run every batch before it applies the next change.
    pub(crate) fn next_batch(&mut self) -> Option<impl FnOnce(&mut Fleet, Time)> {
        let step = self.backlog.steps.pop_front()?;
        let found: Vec<Name> = match &step {
            Step::Service { name, .. } => {
                let labelled = self.services.get(name).filter(|info| is_labelled(&info.labels) != Ok(false));
                labelled.into_iter().flat_map(|info| self.pods_selected_by(info)).map(|pod| pod.name.clone()).collect()
            }
            Step::DrainLabelled { except } => {
                let labelled = self.pods.values().filter(|pod| pod.labels.contains_key(DRAINING_LABEL));
                labelled.filter(|pod| !except.contains(&pod.uid)).map(|pod| pod.name.clone()).collect()
            }
            Step::Pods { .. } | Step::RemoveGone(_) => Vec::new(),
        };
        Some(move |fleet: &mut Fleet, now| match step {
            Step::Service { name, reselect } => self.project_spec(&name, reselect, found, fleet, now),
            Step::Pods { names, late } => names.iter().for_each(|name| self.project_pod(name, late, fleet, now)),
            Step::RemoveGone(uids) => {
                uids.iter().filter(|uid| !self.pod_names.contains_key(uid)).for_each(|uid| fleet.remove_pod(uid, now));
            }
            Step::DrainLabelled { .. } => found.iter().for_each(|name| fleet.start_drain(&self.pods[name].uid, now)),
        })
    }

    pub(super) fn schedule(&mut self, steps: impl IntoIterator<Item = Step>, fleet: &mut Fleet, now: Time) {
        self.backlog.steps.extend(steps);
        while !self.backlog.is_deferred
            && let Some(batch) = self.next_batch()
        {
            batch(fleet, now);
        }
    }

    /// Applies the first batch of pods now, so that no request finds a Service without pods. The other batches go to
    /// the front of the backlog, in order.
    pub(super) fn project_pods(&mut self, names: &[Name], late: bool, fleet: &mut Fleet, now: Time) {
        let mut batches = names.chunks(PODS_IN_A_BATCH);
        batches.next().into_iter().flatten().for_each(|name| self.project_pod(name, late, fleet, now));
        batches.rev().for_each(|names| self.backlog.steps.push_front(Step::Pods { names: names.into(), late }));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::index::tests::World;

    const PODS: usize = 300;

    /// How many pods the fleet has, and how many of those drain, after each batch.
    fn batches(world: &mut World) -> Vec<(usize, usize)> {
        let mut counts = Vec::new();
        loop {
            let Some(batch) = world.index.next_batch() else { return counts };
            batch(&mut world.fleet, world.now);
            counts.push((world.fleet.pods().count(), world.fleet.draining().count()));
        }
    }

    #[test]
    fn a_large_service_is_carried_over_in_batches_and_pods_join_before_others_leave() {
        let mut world = World::new();
        world.index.defer_batches();
        for (set, n) in ["blue", "green"].into_iter().flat_map(|set| (0..PODS).map(move |n| (set, n))) {
            let (name, ip) = (format!("{set}-{n}"), format!("10.{}.{}.{}", set.len(), n / 256, n % 256));
            let metadata = json!({ "name": name, "uid": name, "labels": { "set": set } });
            world.pod(json!({ "metadata": metadata, "status": { "podIP": ip } }));
        }
        world.service(json!({ "spec": { "selector": { "set": "blue" } } }));
        assert_eq!(world.fleet.services().count(), 0);
        assert_eq!(batches(&mut world), [(128, 0), (256, 0), (300, 0)]);
        world.service(json!({ "spec": { "selector": { "set": "green" } } }));
        assert_eq!(batches(&mut world), [(428, 0), (556, 0), (600, 84), (600, 212), (600, 300)]);

        // A restart, after which the cluster has none of the stored pods.
        world.index = Index::new("cluster.local");
        world.index.defer_batches();
        world.index.finish_sync(&mut world.fleet, world.now);
        assert_eq!(world.fleet.draining().count(), 300);
        assert_eq!(batches(&mut world).last().map(|(_, draining)| *draining), Some(0));
    }
}
