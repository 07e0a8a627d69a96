//! A pod that `drainkeeper restart` has taken out of its ReplicaSet, and how one is found again.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use crate::cluster::{is_status, name_of, plain};
use crate::drain::model::Name;

/// A ReplicaSet replaces a pod that loses this label, and the pod's Services keep it.
pub(super) const HASH_LABEL: &str = "pod-template-hash";
/// The label that marks a detached pod. Its value is the pod's former `pod-template-hash`.
pub(super) const DETACHED_LABEL: &str = "drainkeeper.io/detached";

/// The merge patch that detaches the pod. It fails if the pod has changed.
///
/// The Deployment becomes an owner, though not the controller. So the pod is deleted with the Deployment, and Argo CD
/// does not prune it as an orphan.
pub(super) fn patch(pod: &Pod, deployment: &Deployment) -> Value {
    let others = pod.owner_references().iter().filter(|owner| owner.controller != Some(true)).cloned();
    let hash: &str = pod.labels().get(HASH_LABEL).map_or("", String::as_str);
    json!({
        "metadata": {
            "resourceVersion": pod.resource_version(),
            "labels": { HASH_LABEL: null, DETACHED_LABEL: hash },
            "ownerReferences": others.chain(deployment.owner_ref(&())).collect::<Vec<_>>(),
        },
    })
}

/// A detached pod, which stays until `drainkeeper restart` or the user deletes it.
pub(in crate::cli) struct DetachedPod {
    pub name: Name,
    /// `None` if the Deployment was deleted and its pods were kept.
    pub deployment: Option<String>,
}

impl DetachedPod {
    pub(in crate::cli) fn how_to_finish(&self) -> String {
        let Name { namespace, name } = &self.name;
        match &self.deployment {
            Some(deployment) => format!("drainkeeper restart -n {namespace} deployment/{deployment}"),
            None => format!("drainkeeper drain --wait {namespace}/{name} && kubectl -n {namespace} delete pod {name}"),
        }
    }
}

/// Lists the detached pods in `namespace`, or in all namespaces if it is empty. A caller who may not list them all gets
/// those of the namespaces in `permitted`.
pub(in crate::cli) async fn list(
    client: &Client,
    namespace: &str,
    permitted: BTreeSet<&str>,
) -> anyhow::Result<Vec<DetachedPod>> {
    if !namespace.is_empty() {
        return list_in(Api::namespaced(client.clone(), namespace)).await.map_err(plain);
    }
    match list_in(Api::all(client.clone())).await {
        Err(error) if is_status(&error, 403) => {
            let each = permitted.into_iter().map(|namespace| list_in(Api::namespaced(client.clone(), namespace)));
            Ok(futures::future::try_join_all(each).await.map_err(plain)?.into_iter().flatten().collect())
        }
        other => other.map_err(plain),
    }
}

async fn list_in(pods: Api<Pod>) -> kube::Result<Vec<DetachedPod>> {
    let listed = pods.list_metadata(&ListParams::default().labels(DETACHED_LABEL)).await?;
    let running = listed.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let detached = running.map(|pod| {
        let owner = pod.owner_references().iter().find(|owner| owner.kind == "Deployment");
        DetachedPod { name: name_of(pod), deployment: owner.map(|owner| owner.name.clone()) }
    });
    Ok(detached.collect())
}
