//! Keeps the objects and labels that drainkeeper owns in step with the fleet.

mod queue;
#[cfg(test)]
mod tests;
mod wanted;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::api::DynamicObject;
use kube::{Client, ResourceExt};
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, interval_at};

use self::queue::Queue;
use self::wanted::Handover;
use super::index::{Index, ReconcileKey, SharedIndex};
use super::istio::filters::{self, Mesh};
use super::istio::{slices, stand_in, waypoints};
use super::lease::Leadership;
use super::name_of;
use super::objects::{Kind, MADE_BY_LABEL};
use crate::drain::model::Name;
use crate::store::keeper::Keeper;

const RETRY: Duration = Duration::from_secs(2);
/// How often everything is written again, in case someone changed or removed it.
const REPAIR_EVERY: Duration = Duration::from_secs(300);
const REPAIR_FILTERS_EVERY: Duration = Duration::from_secs(30);

pub struct Writer {
    pub client: Client,
    pub index: SharedIndex,
    pub keeper: Keeper,
    pub mesh: Mesh,
    /// Whether there is an istiod.
    pub meshed: watch::Receiver<bool>,
}

/// What was last written for one `ReconcileKey`. Null stands for an object whose contents are unknown.
type Written = BTreeMap<(Kind, Name), Value>;

impl Writer {
    /// `stale` delivers the keys whose objects may have to change. A new leader begins by writing everything.
    pub async fn run(
        self,
        mut leadership: Leadership,
        mut stale: mpsc::UnboundedReceiver<ReconcileKey>,
    ) -> anyhow::Result<()> {
        loop {
            tokio::select! {
                () = leadership.until(true) => tokio::select! {
                    result = self.lead(&mut stale) => return result,
                    () = leadership.until(false) => {}
                },
                Some(_) = stale.recv() => {}
            }
        }
    }

    async fn lead(&self, stale: &mut mpsc::UnboundedReceiver<ReconcileKey>) -> anyhow::Result<()> {
        let mut written = loop {
            match self.find_existing().await {
                Ok(found) => break found,
                Err(error) => tracing::warn!("cannot list drainkeeper's own objects, and tries again: {error}"),
            }
            tokio::time::sleep(RETRY).await;
        };
        let mut meshed = self.meshed.clone();
        let every = |period| interval_at(Instant::now() + period, period);
        let (mut retry, mut repair, mut repair_filters) =
            (every(RETRY), every(REPAIR_EVERY), every(REPAIR_FILTERS_EVERY));
        let (mut due, mut failed) = (self.all_units(&written), BTreeSet::new());
        let (mut queue, mut running) = (Queue::default(), FuturesUnordered::new());
        loop {
            for unit in std::mem::take(&mut due) {
                queue.push(self.namespace_of(&unit, &written), unit);
            }
            while let Some(unit) = queue.start() {
                running.push(self.write(written.remove(&unit).unwrap_or_default(), unit));
            }
            let doubt = |objects: &mut Written| objects.values_mut().for_each(|body| *body = Value::Null);
            let mut units = Vec::new();
            tokio::select! {
                Some((unit, now_written, result)) = running.next() => {
                    queue.finish(&unit);
                    if let Err(error) = result {
                        tracing::warn!("cannot write, and tries again: {error:#}");
                        failed.insert(unit.clone());
                    }
                    written.extend((!now_written.is_empty()).then_some((unit, now_written)));
                }
                _ = stale.recv_many(&mut units, usize::MAX) => due.extend(units),
                _ = retry.tick() => due = std::mem::take(&mut failed),
                _ = meshed.changed() => due = self.all_units(&written),
                _ = repair_filters.tick() => {
                    written.get_mut(&ReconcileKey::Filters).map(doubt);
                    due.insert(ReconcileKey::Filters);
                }
                _ = repair.tick() => {
                    written.values_mut().for_each(doubt);
                    due = self.all_units(&written);
                }
            }
        }
    }

    /// Empty for the filters, and for a pod that has gone and left nothing behind.
    fn namespace_of(&self, unit: &ReconcileKey, written: &HashMap<ReconcileKey, Written>) -> String {
        let name = match unit {
            ReconcileKey::Filters => None,
            ReconcileKey::Service(name) => Some(name.clone()),
            ReconcileKey::Pod(uid) => {
                let left_behind = || Some(written.get(unit)?.keys().next()?.1.clone());
                self.index.read().pod_by_uid(uid).map(|pod| pod.name.clone()).or_else(left_behind)
            }
        };
        name.unwrap_or_default().namespace
    }

    fn all_units(&self, written: &HashMap<ReconcileKey, Written>) -> BTreeSet<ReconcileKey> {
        self.index.read().units().chain(written.keys().cloned()).collect()
    }

    /// Lists the objects that an earlier process made, so that those no longer wanted get removed.
    async fn find_existing(&self) -> kube::Result<HashMap<ReconcileKey, Written>> {
        let mut found: HashMap<ReconcileKey, Written> = HashMap::new();
        for kind in Kind::MADE {
            let listed = kind.marked_if_allowed(&self.client, MADE_BY_LABEL).await?;
            // Filters that we may not list may exist, and so this must not count as a fresh install.
            if kind == Kind::EnvoyFilter && listed.is_none() {
                let stub = |namespace: &String| ((kind, Name::new(namespace, filters::STUB)), Value::Null);
                found.insert(ReconcileKey::Filters, self.mesh.namespaces.iter().map(stub).collect());
            }
            for object in listed.into_iter().flatten() {
                if let Some(unit) = unit_of(kind, &object, &self.index.read()) {
                    found.entry(unit).or_default().insert((kind, name_of(&object)), Value::Null);
                }
            }
        }
        Ok(found)
    }

    async fn write(&self, mut written: Written, unit: ReconcileKey) -> (ReconcileKey, Written, anyhow::Result<()>) {
        // A replica that has not found the mesh's roots leaves the filters alone, since removing them cuts streams.
        if unit == ReconcileKey::Filters && !self.mesh.namespaces.is_empty() && !*self.meshed.borrow() {
            return (unit, written, Ok(()));
        }
        let wanted = self.wanted(&unit, &written, &self.index.read());
        let result = async {
            let patch = async || match wanted.patch.clone() {
                Some((kind, name, uid, metadata)) => kind
                    .patch_metadata(&self.client, &name, &uid, metadata)
                    .await
                    .with_context(|| format!("{kind:?} {name}")),
                None => Ok(()),
            };
            let patches_last = wanted.handover == Some(Handover::ToStandIns);
            if !patches_last {
                patch().await?;
            }
            let objects: BTreeMap<_, _> =
                wanted.objects.into_iter().map(|object| ((object.kind, object.name.clone()), object)).collect();
            // A write that fails in one namespace must not stop the writes to the others, nor the waypoints' filters the
            // sidecars'.
            let (mut refused, mut outcome) = (BTreeSet::new(), Ok(()));
            for (key, object) in &objects {
                let series = (&key.1.namespace, key.0 == Kind::EnvoyFilter && waypoints::is_theirs(&key.1));
                if written.get(key) != Some(&object.body) && !refused.contains(&series) {
                    // A write that fails may yet have landed, and a stand-in that we forgot would go on drawing traffic.
                    if key.0 == Kind::WorkloadEntry && matches!(unit, ReconcileKey::Service(_)) {
                        written.insert(key.clone(), Value::Null);
                    }
                    match object.apply(&self.client).await {
                        Ok(()) => drop(written.insert(key.clone(), object.body.clone())),
                        Err(error) => {
                            refused.insert(series);
                            outcome = Err(error).with_context(|| format!("{:?} {}", key.0, key.1));
                        }
                    }
                }
            }
            if patches_last && outcome.is_ok() {
                outcome = patch().await;
            }
            if let Some(Handover::ToLabel(service)) = &wanted.handover {
                slices::wait_for_label(&self.client, service).await;
            }
            let mut kept = BTreeSet::new();
            for key in written.keys().rev().filter(|key| !objects.contains_key(key)).cloned().collect::<Vec<_>>() {
                if !kept.contains(&key.1.namespace) {
                    match key.0.delete(&self.client, &key.1).await {
                        Ok(()) => drop(written.remove(&key)),
                        Err(error) => {
                            outcome = Err(error).with_context(|| format!("{:?} {}", key.0, key.1));
                            kept.insert(key.1.namespace);
                        }
                    }
                }
            }
            outcome
        };
        let result = result.await;
        (unit, written, result)
    }
}

/// The key for which an object with our label was made. Anyone can copy the label and name any UID as the owner, so an
/// owner in another namespace is rejected.
fn unit_of(kind: Kind, object: &DynamicObject, index: &Index) -> Option<ReconcileKey> {
    if kind == Kind::EnvoyFilter {
        return Some(ReconcileKey::Filters);
    }
    let (namespace, owner) = (object.namespace()?, object.owner_references().first()?);
    if let Some(service) = object.annotations().get(stand_in::STANDS_IN_FOR) {
        return Some(ReconcileKey::Service(Name::new(namespace, service)));
    }
    if owner.kind != "Pod" {
        return Some(ReconcileKey::Service(Name::new(namespace, &owner.name)));
    }
    let uid = owner.uid.as_str().into();
    index.pod_by_uid(&uid).is_none_or(|pod| pod.name.namespace == namespace).then_some(ReconcileKey::Pod(uid))
}
