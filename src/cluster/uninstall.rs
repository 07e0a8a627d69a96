//! Removes what the coordinator added to the cluster. The chart runs it once the coordinator has gone.

use std::time::Duration;

use anyhow::Context;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Client, Resource, ResourceExt};
use serde_json::json;

use super::annotation::{PodMetadata, find_pods};
use super::eviction::mark::{Mark, SAFE_TO_EVICT};
use super::inject::HOOK_ANNOTATION;
use super::istio::{DRAINING_LABEL, PERSISTENT_SESSION_LABEL, filters, waypoints};
use super::objects::{Kind, MADE_BY_LABEL};
use super::{US, cost, name_of, plain};
use crate::cluster::reasons;

/// The pause after deleting a stub, so that it leaves the proxies before the filters and the cluster that it refers
/// to.
const STUB_LEAD: Duration = Duration::from_secs(2);

const CUT: &str =
    "drainkeeper is being uninstalled, which cuts this pod's drain; any session that it still has may break";

/// Returns a line for each drain that `run` will cut. Each pod also gets an Event, since older versions of Helm do not
/// show the lines.
pub(crate) async fn announce_cut_drains(client: &Client) -> anyhow::Result<Vec<String>> {
    let pods =
        find_pods(client, |pod| is_draining(pod).then(|| (name_of(pod), pod.object_ref(&())))).await.map_err(plain)?;
    let recorder = Recorder::new(client.clone(), US.into());
    let (reason, action): (String, String) = (reasons::DRAIN_CUT.into(), "Uninstall".into());
    let event = Event { type_: EventType::Warning, reason, note: Some(CUT.into()), action, secondary: None };
    let mut lines: Vec<String> = Vec::new();
    for (name, reference) in pods {
        if let Err(error) = recorder.publish(&event, &reference).await {
            tracing::warn!("cannot publish an Event on pod {name}: {error}");
        }
        lines.push(format!("Warning: pod {name}: {CUT}."));
    }
    Ok(lines)
}

/// Guesses from the pod's metadata, since the coordinator has gone. In doubt, it says that the pod is draining.
fn is_draining(pod: &PodMetadata) -> bool {
    let is_deleted: bool = pod.metadata.deletion_timestamp.is_some() && pod.annotations().contains_key(HOOK_ANNOTATION);
    match Mark::read(pod.annotations()) {
        Mark::Ours => true,
        Mark::Theirs => is_deleted || pod.labels().contains_key(DRAINING_LABEL),
        Mark::Unset => is_deleted,
    }
}

pub async fn run(client: &Client) -> anyhow::Result<()> {
    for kind in Kind::MADE.into_iter().rev() {
        let mut names: Vec<_> = kind.marked(client, MADE_BY_LABEL).await?.iter().map(name_of).collect();
        names.sort_by(|a, b| b.name.cmp(&a.name));
        for (at, name) in names.iter().enumerate() {
            kind.delete(client, name).await.with_context(|| format!("{kind:?} {name}"))?;
            let is_stub = [filters::STUB, waypoints::STUB].contains(&name.name.as_str());
            if is_stub && names.get(at + 1).is_some_and(|next| next.name != name.name) {
                tokio::time::sleep(STUB_LEAD).await;
            }
        }
    }
    for (kind, label) in [(Kind::Pod, DRAINING_LABEL), (Kind::Service, PERSISTENT_SESSION_LABEL)] {
        for object in kind.marked(client, label).await? {
            let (name, uid) = (name_of(&object), object.uid().unwrap_or_default());
            let patched = kind.patch_metadata(client, &name, &uid, json!({ "labels": { label: null } })).await;
            patched.with_context(|| format!("{kind:?} {name}"))?;
        }
    }
    SAFE_TO_EVICT.remove_all(client).await?;
    cost::remove_all(client).await
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_pod_is_named_if_it_is_held_or_may_be() {
        let is_named = |metadata: Value| is_draining(&serde_json::from_value(json!({ "metadata": metadata })).unwrap());
        let (deleted, drained) = ("2027-01-15T08:00:00Z", json!({ DRAINING_LABEL: US }));
        assert!(is_named(json!({ "annotations": { SAFE_TO_EVICT.key: "false", SAFE_TO_EVICT.copy: "false" } })));
        assert!(is_named(json!({ "annotations": { HOOK_ANNOTATION: "{}" }, "deletionTimestamp": deleted })));
        assert!(is_named(json!({ "annotations": { SAFE_TO_EVICT.key: "true" }, "labels": drained })));
        assert!(!is_named(json!({ "annotations": { HOOK_ANNOTATION: "{}", SAFE_TO_EVICT.key: "false" } })));
        assert!(!is_named(json!({ "deletionTimestamp": deleted })));
        assert!(!is_named(json!({ "labels": drained })), "it has been released");
    }
}
