//! `drainkeeper preview`: what the drain of a node, or the rollout of a Deployment, would hold. It changes nothing.

use anyhow::{Context, bail};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::client::explain;
use super::{Format, View, render, say};
use crate::cluster::plain;
use crate::drain::model::Name;
use crate::drain::state::plural;
use crate::server::proto::{DrainPreview, PreviewDrainsRequest};
use crate::session::settings::excerpt;
use crate::session::time::{Time, show_duration};
use crate::store::keeper::now;

/// This many UIDs fit in one request to the API.
const PODS_IN_A_REQUEST: usize = 1000;

#[derive(clap::Args)]
pub struct Options {
    /// node/NAME or deployment/NAME
    #[arg(value_name = "OBJECT", required = true, num_args = 1..=2)]
    object: Vec<String>,
    #[command(flatten)]
    view: View,
}

pub async fn run(Options { object, view }: Options) -> anyhow::Result<()> {
    let cluster = view.connection.require_cluster().await.context("nodes and Deployments are read from Kubernetes")?;
    let uids: Vec<String> = pods_of(cluster, &object.join("/"), &view.namespace()).await?;
    let (mut client, mut pods) = (view.connection.open_lookup().await?, Vec::new());
    for uids in uids.chunks(PODS_IN_A_REQUEST) {
        let request = PreviewDrainsRequest { namespace: view.namespace(), pod_uids: uids.into() };
        pods.extend(client.preview_drains(request).await.map_err(explain)?.into_inner().pods);
    }
    match view.output {
        Format::Json => say(format_args!("{:#}", json!({ "pods": pods.iter().map(as_json).collect::<Value>() }))),
        Format::Table => say(as_table(&pods, now())),
    }
}

/// The UIDs of the object's pods. An empty `namespace` means all for a node, and the kubeconfig's for a Deployment.
async fn pods_of(client: kube::Client, object: &str, namespace: &str) -> anyhow::Result<Vec<String>> {
    let (kind, name) = object.trim().split_once('/').unwrap_or_default();
    let (namespace, params) = match kind.to_ascii_lowercase().as_str() {
        "node" | "nodes" | "no" => {
            Api::<Node>::all(client.clone()).get_metadata(name).await.map_err(plain)?;
            (namespace, ListParams::default().fields(&format!("spec.nodeName={name}")))
        }
        "deployment" | "deployments" | "deploy" | "deployment.apps" => {
            let namespace: &str = if namespace.is_empty() { client.default_namespace() } else { namespace };
            let deployment = Api::<Deployment>::namespaced(client.clone(), namespace).get(name).await.map_err(plain)?;
            let selector = Selector::try_from(deployment.spec.selector)?;
            (namespace, ListParams::default().labels_from(&selector))
        }
        _ => bail!("{}: is not a node or a Deployment; write node/NAME or deployment/NAME", excerpt(object)),
    };
    let pods: Api<Pod> =
        if namespace.is_empty() { Api::all(client.clone()) } else { Api::namespaced(client.clone(), namespace) };
    Ok(pods.list_metadata(&params).await.map_err(plain)?.iter().filter_map(ResourceExt::uid).collect())
}

fn as_json(pod: &DrainPreview) -> Value {
    json!({
        "namespace": pod.namespace,
        "pod": pod.pod,
        "podUid": pod.pod_uid,
        "sessions": pod.sessions,
        "unprotected": pod.unprotected,
        "draining": pod.draining,
        "earliestEnd": render::time(pod.earliest_end).to_string(),
        "deadline": render::time(pod.deadline).to_string(),
    })
}

fn as_table(pods: &[DrainPreview], now: Time) -> String {
    if pods.is_empty() {
        return "drainkeeper would hold none of its pods.".into();
    }
    let until = |at| render::time(at).since(now);
    let row = |pod: &DrainPreview| {
        let note: &str = match (pod.unprotected, pod.draining) {
            (true, _) => "no hook: its sessions would break",
            (false, true) => "draining already",
            (false, false) => "",
        };
        let [earliest, latest] = [pod.earliest_end, pod.deadline].map(|at| show_duration(until(at)));
        [Name::new(&pod.namespace, &pod.pod).to_string(), pod.sessions.to_string(), earliest, latest, note.into()]
    };
    let longest =
        |end: fn(&DrainPreview) -> _| show_duration(pods.iter().map(|pod| until(end(pod))).max().unwrap_or_default());
    format!(
        "{}\n\n{} on {}. They would be released within {} if no session is used again, and within {} at the latest.",
        render::table(["POD", "SESSIONS", "IF IDLE", "AT THE LATEST", "NOTE"], pods.iter().map(row)),
        plural(pods.iter().map(|pod| u64::from(pod.sessions)).sum(), "session"),
        plural(pods.len() as u64, "pod"),
        longest(|pod| pod.earliest_end),
        longest(|pod| pod.deadline),
    )
}
