//! Services that a release tool points at one version of a workload at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::{Index, ReconcileKey};
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, selects};
use crate::drain::model::Name;
use crate::session::settings::Settings;

/// Labels that a controller gives each version's pods. Argo Rollouts writes the first into its Services' selectors.
const VERSION_HASHES: [&str; 2] = ["rollouts-pod-template-hash", "pod-template-hash"];

/// The versions of a workload among which a Service's selector, or its subsets, may switch without warning.
pub(super) struct Versions {
    /// The label that tells them apart.
    key: &'static str,
    /// The rest of the selector.
    workload: Labels,
    /// The workload's pods, by their value of that label.
    pods: BTreeMap<String, BTreeSet<Name>>,
}

impl Versions {
    fn version_of<'a>(&self, labels: &'a Labels) -> Option<&'a String> {
        labels.get(self.key).filter(|_| selects(&self.workload, labels))
    }
}

impl Index {
    /// `labels` as each version of the Service's workload would have them. Empty if the Service has no versions.
    pub(crate) fn in_each_version(&self, service: &Name, labels: &Labels) -> Vec<Labels> {
        let Some(Versions { key, pods, .. }) = self.versions.get(service) else { return Vec::new() };
        let with = |version: &String| labels.clone().into_iter().chain([(key.to_string(), version.clone())]).collect();
        pods.keys().map(with).collect()
    }

    /// The Services of whose workload the pod is some version.
    pub(crate) fn switching_to<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = &'a Name> {
        let all = self.versions.range(Name::new(&pod.name.namespace, "")..);
        let in_namespace = all.take_while(|(service, _)| service.namespace == pod.name.namespace);
        in_namespace.filter(|(_, versions)| versions.version_of(&pod.labels).is_some()).map(|(service, _)| service)
    }

    /// Looks for the Service's versions anew, after a change to the Service or its subsets.
    pub(super) fn find_versions(&mut self, service: &Name) {
        self.mark_versions_stale(service);
        self.versions.remove(service);
        let Some((info, managed)) = self.services.get(service).zip(self.managed.get(service)) else { return };
        let subsets = managed.subsets.values().filter(|_| managed.settings.across_subsets);
        let is_used = |key: &&str| info.selector.contains_key(*key) || subsets.clone().any(|it| it.contains_key(*key));
        let Some(key) = VERSION_HASHES.into_iter().find(is_used) else { return };
        let workload: Labels = info.selector.clone().into_iter().filter(|(name, _)| name != key).collect();
        if workload.is_empty() {
            return;
        }
        let mut pods: BTreeMap<String, BTreeSet<Name>> = BTreeMap::new();
        for pod in self.pods_matching(&service.namespace, &workload) {
            if let Some(version) = pod.labels.get(key) {
                pods.entry(version.clone()).or_default().insert(pod.name.clone());
            }
        }
        self.versions.insert(service.clone(), Versions { key, workload, pods });
        self.mark_versions_stale(service);
    }

    /// Records a pod's change. A version's first pod, and its last, change the entries of all the workload's pods.
    pub(super) fn follow_versions(&mut self, name: &Name, old_labels: Option<&Labels>) {
        let (pod, mut changed) = (self.pods.get(name), Vec::new());
        let all = self.versions.range_mut(Name::new(&name.namespace, "")..);
        for (service, versions) in all.take_while(|(service, _)| service.namespace == name.namespace) {
            let old = old_labels.and_then(|labels| versions.version_of(labels));
            let new = pod.and_then(|pod| versions.version_of(&pod.labels));
            self.effects
                .stale
                .extend(pod.filter(|_| old.or(new).is_some()).map(|it| ReconcileKey::Pod(it.uid.clone())));
            if old != new {
                let before: Vec<String> = versions.pods.keys().cloned().collect();
                old.and_then(|old| versions.pods.get_mut(old)).map(|pods| pods.remove(name));
                new.map(|new| versions.pods.entry(new.clone()).or_default().insert(name.clone()));
                versions.pods.retain(|_, pods| !pods.is_empty());
                changed.extend((!versions.pods.keys().eq(&before)).then(|| service.clone()));
            }
        }
        changed.iter().for_each(|service| self.mark_versions_stale(service));
    }

    fn mark_versions_stale(&mut self, service: &Name) {
        let names = self.versions.get(service).into_iter().flat_map(|versions| versions.pods.values().flatten());
        let pods = names.filter_map(|name| self.pods.get(name));
        self.effects.stale.extend(pods.map(|pod| ReconcileKey::Pod(pod.uid.clone())));
    }

    /// The labelled Services that select a pod with these labels now, or will once they switch to its version.
    pub(crate) fn managed_now_or_later<'a>(
        &'a self,
        namespace: &str,
        labels: &'a Labels,
    ) -> impl Iterator<Item = (&'a ServiceInfo, &'a Settings)> + use<'a> {
        let by_keys = self.by_selector.get(namespace).into_iter().flatten();
        let versioned = by_keys.filter(|(keys, _)| keys.iter().any(|key| is_version_hash(key)));
        let later =
            versioned.flat_map(|(_, services)| services).filter(|(selector, _)| selects_later(selector, labels));
        let later = later
            .flat_map(|(_, names)| names)
            .filter_map(|name| Some((self.services.get(name)?, &self.managed.get(name)?.settings)));
        self.managed_for(namespace, labels).chain(later)
    }
}

pub(crate) fn is_version_hash(key: &str) -> bool {
    VERSION_HASHES.contains(&key)
}

/// Whether only the value of a version hash keeps `selector` from selecting the pod. A selector with nothing but a hash
/// does not count, since it does not identify the workload.
fn selects_later(selector: &Labels, labels: &Labels) -> bool {
    let differs = |(key, value): &(&String, &String)| labels.get(*key) != Some(*value);
    let mut differing = selector.iter().filter(differs).peekable();
    differing.peek().is_some()
        && differing.all(|(key, _)| is_version_hash(key) && labels.contains_key(key))
        && selector.keys().any(|key| !is_version_hash(key))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::cluster::index::tests::World;

    const HASH: &str = "rollouts-pod-template-hash";

    fn services(selector: Value, namespace: &str, labels: Value) -> usize {
        let mut world = World::new();
        world.service(json!({ "spec": { "selector": selector } }));
        world.index.managed_now_or_later(namespace, &serde_json::from_value(labels).unwrap()).count()
    }

    #[test]
    fn a_service_counts_once_for_every_version_of_its_workload() {
        for version in ["old", "new"] {
            assert_eq!(services(json!({ HASH: "old" }), "shop", json!({ "app": "chat", HASH: version })), 1);
        }
    }

    #[test]
    fn it_does_not_count_for_another_workload() {
        let next = json!({ "app": "chat", HASH: "new" });
        assert_eq!(services(json!({ HASH: "old" }), "other", next.clone()), 0);
        assert_eq!(services(json!({ HASH: "old" }), "shop", json!({ "app": "mail", HASH: "new" })), 0);
        assert_eq!(services(json!({ HASH: "old" }), "shop", json!({ "app": "chat" })), 0);
        assert_eq!(services(json!({ "app": null, HASH: "old" }), "shop", next), 0);
    }
}
