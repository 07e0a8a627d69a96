//! Releases that Argo Rollouts or Flagger have given up, and whose version still has sessions on draining pods.

use std::collections::BTreeSet;

use kube::Client;
use serde_json::Value;

use super::raw_api;
use super::release::matching_uids;
use crate::cluster::{is_status, plain};
use crate::server::proto::Drain;
use crate::server::proto::drain::Phase;

pub struct AbortedRelease {
    pub namespace: String,
    /// As kubectl names it: `rollout/NAME` or `canary/NAME`.
    pub name: String,
    pub sessions: u32,
    selector: String,
}

impl AbortedRelease {
    pub fn command(&self) -> String {
        format!("drainkeeper release -n {} -l {}", self.namespace, self.selector)
    }
}

pub async fn list(client: &Client, drains: &[Drain]) -> anyhow::Result<Vec<AbortedRelease>> {
    let held = drains.iter().filter(|drain| drain.phase() == Phase::Draining && drain.sessions > 0);
    let mut aborted: Vec<AbortedRelease> = Vec::new();
    for namespace in held.clone().map(|drain| drain.namespace.as_str()).collect::<BTreeSet<_>>() {
        let drains: Vec<Drain> = held.clone().filter(|drain| drain.namespace == namespace).cloned().collect();
        for (name, selector) in bad_versions(client, namespace).await.map_err(plain)? {
            let uids: BTreeSet<String> = matching_uids(client, &drains, &selector).await?;
            let sessions = drains.iter().filter(|drain| uids.contains(&drain.pod_uid)).map(|it| it.sessions).sum();
            aborted.extend((sessions > 0).then(|| AbortedRelease {
                namespace: namespace.into(),
                name,
                sessions,
                selector,
            }));
        }
    }
    Ok(aborted)
}

/// Each aborted release of the namespace, and the label selector of its version's pods.
async fn bad_versions(client: &Client, namespace: &str) -> kube::Result<Vec<(String, String)>> {
    let list = async |api: &str, kind: &str| -> kube::Result<Vec<Value>> {
        match raw_api::list(client, format!("/apis/{api}/namespaces/{namespace}/{kind}")).await {
            // A caller who may not list the kind probably does not use the tool.
            Err(error) if is_status(&error, 404) || is_status(&error, 403) => Ok(Vec::new()),
            listed => listed,
        }
    };
    let mut versions: Vec<_> = list("argoproj.io/v1alpha1", "rollouts").await?.iter().filter_map(of_rollout).collect();
    let mut failed: Vec<Value> = list("flagger.app/v1beta1", "canaries").await?;
    failed.retain(|canary| canary["status"]["phase"] == "Failed");
    if !failed.is_empty() {
        let replica_sets: Vec<Value> = list("apps/v1", "replicasets").await?;
        versions.extend(failed.iter().filter_map(|canary| of_failed_canary(canary, &replica_sets)));
    }
    Ok(versions)
}

fn of_rollout(rollout: &Value) -> Option<(String, String)> {
    let hash: &str = hash_in(&rollout["status"]["currentPodHash"]).filter(|_| rollout["status"]["abort"] == true)?;
    Some((format!("rollout/{}", rollout["metadata"]["name"].as_str()?), format!("rollouts-pod-template-hash={hash}")))
}

/// Flagger runs each new version in the Canary's target. An earlier, good one may still be draining there too.
fn of_failed_canary(canary: &Value, replica_sets: &[Value]) -> Option<(String, String)> {
    let is_targets =
        |set: &&Value| set["metadata"]["ownerReferences"][0]["name"] == canary["spec"]["targetRef"]["name"];
    let revision = |set: &&Value| -> Option<u64> {
        set["metadata"]["annotations"]["deployment.kubernetes.io/revision"].as_str()?.parse().ok()
    };
    let newest: &Value = replica_sets.iter().filter(is_targets).max_by_key(revision)?;
    let hash: &str = hash_in(&newest["metadata"]["labels"]["pod-template-hash"])?;
    Some((format!("canary/{}", canary["metadata"]["name"].as_str()?), format!("pod-template-hash={hash}")))
}

/// Anyone who may edit the object can write this field, and it ends up in a command.
fn hash_in(field: &Value) -> Option<&str> {
    field.as_str().filter(|hash| hash.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_selector_names_only_the_version_that_was_given_up() {
        let rollout = |abort: bool, hash: &str| {
            of_rollout(&json!({ "metadata": { "name": "chat" }, "status": { "abort": abort, "currentPodHash": hash } }))
        };
        assert_eq!(rollout(true, "7d9c"), Some(("rollout/chat".into(), "rollouts-pod-template-hash=7d9c".into())));
        assert_eq!((rollout(false, "7d9c"), rollout(true, "x; reboot")), (None, None));

        let sets = [("chat", "9", "good"), ("chat", "10", "bad"), ("chat-primary", "11", "primary")].map(|(owner, revision, hash)| {
            let annotations = json!({ "deployment.kubernetes.io/revision": revision });
            json!({ "metadata": { "ownerReferences": [{ "name": owner }], "annotations": annotations, "labels": { "pod-template-hash": hash } } })
        });
        let canary = json!({ "metadata": { "name": "it" }, "spec": { "targetRef": { "name": "chat" } } });
        assert_eq!(of_failed_canary(&canary, &sets), Some(("canary/it".into(), "pod-template-hash=bad".into())));
    }
}
