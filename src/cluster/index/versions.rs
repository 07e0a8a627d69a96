//! Services that a release tool points at one version of a workload at a time.

use super::Index;
use crate::cluster::Labels;
use crate::cluster::service::ServiceInfo;
use crate::session::settings::Settings;

/// Labels that a controller gives each version's pods. Argo Rollouts writes the first into its Services' selectors.
const VERSION_HASHES: [&str; 2] = ["rollouts-pod-template-hash", "pod-template-hash"];

impl Index {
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
