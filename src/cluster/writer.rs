//! Keeps the objects and labels that drainkeeper owns in step with the fleet.

mod queue;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::api::DynamicObject;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, interval_at};

use self::queue::Queue;
use super::index::{Index, ReconcileKey, SharedIndex};
use super::istio::filters::Mesh;
use super::istio::{DRAINING_LABEL, PERSISTENT_SESSION_LABEL, budget, inbound, overlay, stand_in, waypoints};
use super::lease::Leadership;
use super::objects::{Kind, MADE_BY_LABEL, Object};
use super::{Labels, US, mirror, name_of};
use crate::drain::model::{Name, ServiceSpec};
use crate::drain::state::Cause;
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

#[derive(Default)]
struct Wanted {
    objects: Vec<Object>,
    /// A change to the metadata of the user's own object: its kind, name and UID, and the patch.
    patch: Option<(Kind, Name, String, Value)>,
    /// The patch waits for the objects, since they take over from what it removes.
    patches_last: bool,
}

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
            for object in kind.marked(&self.client, MADE_BY_LABEL).await? {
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
            if !wanted.patches_last {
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
                    match object.apply(&self.client).await {
                        Ok(()) => drop(written.insert(key.clone(), object.body.clone())),
                        Err(error) => {
                            refused.insert(series);
                            outcome = Err(error).with_context(|| format!("{:?} {}", key.0, key.1));
                        }
                    }
                }
            }
            if wanted.patches_last && outcome.is_ok() {
                outcome = patch().await;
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

    /// Requests wait for the fleet's lock, so data is only copied out under it.
    fn wanted(&self, unit: &ReconcileKey, written: &Written, index: &Index) -> Wanted {
        let meshed = *self.meshed.borrow();
        match unit {
            ReconcileKey::Filters if meshed => {
                let mut services: Vec<ServiceSpec> =
                    self.keeper.read(|fleet, _| fleet.services().map(|service| service.spec.clone()).collect());
                services
                    .retain(|spec| !spec.is_remnant() && index.service(&spec.name).is_some_and(|info| !info.headless));
                let fitted = budget::fit(&self.mesh, index, &services, budget::MAX_OBJECT_BYTES);
                for (namespace, count) in fitted.left_out {
                    tracing::warn!(
                        "namespace {namespace}: the newest {count} of its labelled Services do not fit in the \
                         EnvoyFilters, so their sessions are not kept; label fewer Services, or shorten their settings"
                    );
                }
                let exists = |name| written.contains_key(&(Kind::EnvoyFilter, name));
                let mut objects = waypoints::filters(&self.mesh, index, &fitted.services, exists);
                objects.extend(fitted.objects);
                Wanted { objects, ..Wanted::default() }
            }
            ReconcileKey::Filters => Wanted::default(),
            ReconcileKey::Service(name) => {
                let Some(info) = index.service(name) else { return Wanted::default() };
                let (is_ours, mirrored, last_pods) = self.keeper.read(|fleet, _| {
                    let service = fleet.service(name);
                    let mirrored = service.filter(|service| service.spec.settings.mirror);
                    let last_pods = service.filter(|_| meshed).and_then(|service| stand_in::last_pods(fleet, service));
                    (service.is_some(), mirrored.map(|service| mirror::endpoints(fleet, service)), last_pods)
                });
                let mirrored = mirrored.filter(|_| index.can_mirror(name));
                let mut objects = last_pods.map(|last| stand_in::entries(index, info, &last)).unwrap_or_default();
                let has_stand_ins = !objects.is_empty();
                let keeps_draining = meshed && is_ours && index.can_keep_draining(info) && !has_stand_ins;
                objects.extend(mirrored.into_iter().flat_map(|endpoints| mirror::objects(index, &endpoints, info)));
                objects.extend(inbound::service(index, info).filter(|_| meshed && is_ours));
                Wanted {
                    objects,
                    patch: relabel(&info.labels, PERSISTENT_SESSION_LABEL, keeps_draining)
                        .map(|patch| (Kind::Service, name.clone(), info.uid.clone(), patch)),
                    patches_last: has_stand_ins,
                }
            }
            ReconcileKey::Pod(uid) => {
                let Some(info) = index.pod_by_uid(uid) else { return Wanted::default() };
                let copied = self.keeper.read(|fleet, _| {
                    let pod = fleet.pod(uid)?;
                    Some((overlay::places(fleet, pod), pod.drain().is_some_and(|drain| drain.cause == Cause::Operator)))
                });
                let (places, drained) = copied.unwrap_or_default();
                // Taking the label off a pod that has since been deleted could put it back in the balancer for a moment.
                let patch = relabel(&info.labels, DRAINING_LABEL, drained).filter(|_| info.deletion.is_none());
                Wanted {
                    objects: if meshed { overlay::entries_for(index, &places, info) } else { Vec::new() },
                    patch: patch.map(|patch| (Kind::Pod, info.name.clone(), uid.as_str().into(), patch)),
                    patches_last: false,
                }
            }
        }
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

/// The patch that adds or removes our value of a label. A user's own value is left alone.
fn relabel(labels: &Labels, label: &str, wanted: bool) -> Option<Value> {
    match (labels.get(label).map(String::as_str), wanted) {
        (None | Some(""), true) => Some(json!({ "labels": { label: US } })),
        (Some(US), false) => Some(json!({ "labels": { label: null } })),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::index::tests::World;

    #[test]
    fn an_object_is_never_taken_for_part_of_another_namespaces_unit() {
        let mut world = World::new();
        world.pod(json!({}));
        let unit = |namespace: &str, kind: &str| {
            let owner = json!({ "apiVersion": "v1", "kind": kind, "name": "chat", "uid": "a" });
            let object = json!({ "metadata": { "namespace": namespace, "name": "it", "ownerReferences": [owner] } });
            unit_of(Kind::WorkloadEntry, &serde_json::from_value(object).unwrap(), &world.index)
        };
        assert_eq!((unit("shop", "Pod"), unit("other", "Pod")), (Some(ReconcileKey::Pod("a".into())), None));
        assert_eq!(unit("other", "Service"), Some(ReconcileKey::Service("other/chat".into())));
    }
}
