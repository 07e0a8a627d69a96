//! Reads and writes owners on the cluster: finding the stopped ones, and resuming them.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow, bail};
use futures::future::join_all;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::CronJob;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DynamicObject, ListParams, ObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::owner::{Kind, Owner, controller_of, reference};
use super::{HISTORY, STOPPED};
use crate::cluster::{US, is_status, name_of, objects, plain};
use crate::lifecycle::follow::patiently;
use crate::lifecycle::text::is_plain_name;
use crate::session::settings::excerpt;
use crate::session::time::Time;

const SHORT_KINDS: [(&str, &str); 7] = [
    ("deploy", "deployment"),
    ("rs", "replicaset"),
    ("sts", "statefulset"),
    ("ds", "daemonset"),
    ("cj", "cronjob"),
    ("rc", "replicationcontroller"),
    ("po", "pod"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct StoppedWorkload {
    pub namespace: String,
    /// `KIND/NAME`, as `resume` takes it.
    pub workload: String,
    pub since: Time,
    /// Safe to print.
    pub why: String,
}

/// Lists the stopped workloads of `namespace`, or of all namespaces.
pub async fn stopped_workloads(client: &Client, namespace: Option<&str>) -> anyhow::Result<Vec<StoppedWorkload>> {
    let (owners, listed) = marked(client, namespace).await;
    listed.map(|()| describe(&owners))
}

/// Lifts the stop of `workload`, which is `KIND/NAME` or `NAME`, and returns what it lifted.
pub async fn resume(client: &Client, namespace: &str, workload: &str) -> anyhow::Result<Vec<StoppedWorkload>> {
    let namespace = namespace.trim().to_ascii_lowercase();
    if !is_plain_name(&namespace) {
        bail!("--namespace: {} is not the name of a namespace; write one such as default", excerpt(&namespace));
    }
    let (owners, listed) = marked(client, Some(&namespace)).await;
    let chosen = match choose(&owners, workload) {
        Ok(chosen) => chosen,
        // The workload may be of a kind that could not be listed, so report that error first.
        Err(problem) => return listed.and(Err(anyhow!("namespace {namespace}: {problem}"))),
    };
    for owner in &chosen {
        patch(client, owner, &owner.lift()).await.with_context(|| format!("cannot resume {}", owner.workload()))?;
    }
    Ok(describe(chosen))
}

/// Lifts every stop and forgets every failure. A failed pod keeps its cause.
pub async fn remove_all(client: &Client) -> anyhow::Result<()> {
    let (owners, mut result) = marked(client, None).await;
    for owner in &owners {
        let lifted = patch(client, owner, &owner.lift()).await;
        result = result.and(lifted.with_context(|| format!("{:?} {}", owner.kind, owner.name)));
    }
    let (pods, mut page) = (Api::<Pod>::all(client.clone()), ListParams::default().limit(500));
    loop {
        let listed = pods.list_metadata(&page).await.map_err(plain).context("cannot list the pods")?;
        for pod in listed.iter().filter(|pod| pod.annotations().contains_key(HISTORY)) {
            let (name, uid, change) =
                (name_of(pod), pod.uid().unwrap_or_default(), json!({ "annotations": { HISTORY: null } }));
            let forgotten = objects::Kind::Pod.patch_metadata(client, &name, &uid, change).await;
            result = result.and(forgotten.with_context(|| format!("Pod {name}")));
        }
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return result;
        }
    }
}

/// Those of `owners` that `workload` names: by their own name, their parent's, or that of the pod that stopped them.
pub fn choose<'a>(owners: &'a [Owner], workload: &str) -> Result<Vec<&'a Owner>, String> {
    let text = workload.to_ascii_lowercase();
    let (kind, name) = text.split_once('/').unwrap_or(("", &text));
    let (kind, name) = (kind.split('.').next().unwrap_or_default().trim(), name.trim());
    let kind = SHORT_KINDS.iter().find(|(short, _)| *short == kind).map_or(kind, |(_, long)| long);
    let is_named = |its_kind: &str, its_name: &str| {
        let fits = |kind: &str| kind.eq_ignore_ascii_case(its_kind);
        its_name == name && (kind.is_empty() || fits(kind) || kind.strip_suffix('s').is_some_and(fits))
    };
    let is_chosen = |owner: &&Owner| {
        let Some(stop) = owner.stop() else { return false };
        is_named("Pod", &stop.pod)
            || owner.parent.iter().chain([&owner.as_reference()]).any(|it| is_named(&it.kind, &it.name))
    };
    let chosen: Vec<_> = owners.iter().filter(is_chosen).collect();
    let names = |stopped: Vec<StoppedWorkload>| {
        Vec::from_iter(stopped.into_iter().map(|it| it.workload).collect::<BTreeSet<_>>())
    };
    let (given, meant, all) = (excerpt(workload.trim()), names(describe(chosen.clone())), names(describe(owners)));
    match meant.len() {
        0 if ["pod", "pods"].contains(&kind) => Err(format!(
            "{given} stopped no owner, and a failed pod cannot restart; name its owner, or create it again"
        )),
        0 if all.is_empty() => {
            Err(format!("{given} is not stopped, and nothing else is; check the namespace, or give -n"))
        }
        0 => Err(format!("{given} is not stopped; write one of {}", all.join(", "))),
        2.. if kind.is_empty() => Err(format!("{given} names several workloads; write one of {}", meant.join(", "))),
        _ => Ok(chosen),
    }
}

pub fn api(client: &Client, kind: Kind, namespace: Option<&str>) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
        None => Api::all_with(client.clone(), &kind.resource()),
    }
}

/// The owner as it is now. `None` if it has gone, or is of a kind that takes no stop.
pub async fn read(client: &Client, namespace: &str, owner: &OwnerReference) -> anyhow::Result<Option<Owner>> {
    let Some(kind) = Kind::of(owner) else { return Ok(None) };
    let object = patiently(api(client, kind, Some(namespace)).get_opt(&owner.name)).await?;
    Ok(object.and_then(|object| Owner::read(kind, &object)).filter(|found| found.uid == owner.uid))
}

pub async fn patch(client: &Client, owner: &Owner, patch: &Value) -> anyhow::Result<()> {
    merge(&api(client, owner.kind, Some(&owner.name.namespace)), &owner.name.name, patch).await
}

/// Applies a merge patch. A missing object or a conflict counts as success, since the watch will show the new state.
pub async fn merge(api: &Api<DynamicObject>, name: &str, patch: &Value) -> anyhow::Result<()> {
    let params = PatchParams { field_manager: Some(US.into()), ..Default::default() };
    let write = async {
        match api.patch(name, &params, &Patch::Merge(patch)).await {
            Err(error) if is_status(&error, 404) || is_status(&error, 409) => Ok(()),
            written => written.map(drop),
        }
    };
    patiently(write).await
}

/// The metadata of the owner's Deployment or CronJob.
pub async fn parent(client: &Client, owner: &Owner) -> anyhow::Result<Option<ObjectMeta>> {
    let (Some(parent), client, namespace) = (&owner.parent, client.clone(), &owner.name.namespace) else {
        return Ok(None);
    };
    Ok(match (parent.api_version.as_str(), parent.kind.as_str()) {
        ("apps/v1", "Deployment") => patiently(Api::<Deployment>::namespaced(client, namespace).get_opt(&parent.name))
            .await?
            .map(|it| it.metadata),
        ("batch/v1", "CronJob") => {
            patiently(Api::<CronJob>::namespaced(client, namespace).get_opt(&parent.name)).await?.map(|it| it.metadata)
        }
        _ => None,
    })
}

/// The owner and those above it, as far up as they can be read.
pub async fn lineage(client: &Client, owner: &Owner) -> Vec<ObjectReference> {
    let top = parent(client, owner).await.ok().flatten().as_ref().and_then(controller_of);
    let all = [Some(owner.as_reference()), owner.parent.clone(), top];
    all.into_iter().flatten().map(|it| reference(&owner.name.namespace, it)).collect()
}

/// The owners that have the label, and whether every kind could be listed.
async fn marked(client: &Client, namespace: Option<&str>) -> (Vec<Owner>, anyhow::Result<()>) {
    let list =
        |kind| async move { (kind, api(client, kind, namespace).list(&ListParams::default().labels(STOPPED)).await) };
    let (mut owners, mut result) = (Vec::new(), Ok(()));
    for (kind, listed) in join_all(Kind::ALL.map(list)).await {
        match listed {
            Ok(objects) => owners.extend(objects.iter().filter_map(|object| Owner::read(kind, object))),
            Err(error) => result = result.and(Err(plain(error).context(format!("cannot list the {kind:?}s")))),
        }
    }
    (owners, result)
}

fn describe<'a>(owners: impl IntoIterator<Item = &'a Owner>) -> Vec<StoppedWorkload> {
    let stopped = |owner: &Owner| {
        let (stop, namespace) = (owner.stop()?, owner.name.namespace.clone());
        Some(StoppedWorkload { namespace, workload: owner.workload(), since: stop.since, why: stop.why() })
    };
    owners.into_iter().filter_map(stopped).collect()
}
