//! Reads and writes the gate's taint on the cluster's nodes.

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};

use super::node::Host;
use crate::cluster::{US, is_status, plain};
use crate::lifecycle::text::printable;
use crate::session::time::Time;
use crate::store::keeper::now;

/// How often a write is tried when it conflicts. Many controllers write to a node that has just joined.
const ATTEMPTS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct GatedNode {
    pub name: String,
    pub since: Time,
    /// Safe to print.
    pub why: String,
}

pub async fn gated_nodes(client: &Client) -> anyhow::Result<Vec<GatedNode>> {
    let gated = |host: Host| {
        let why = match &host.gated_by {
            Some(sets) => format!("waiting for {}", printable(sets, 500)),
            None => "the node gate has not looked at it yet".into(),
        };
        Some(GatedNode { since: host.gated_since()?, name: host.name, why })
    };
    Ok(hosts(client).await?.into_iter().filter_map(gated).collect())
}

/// Opens every gated node, also when one of them cannot be written.
pub async fn remove_all(client: &Client) -> anyhow::Result<()> {
    let mut result = Ok(());
    for host in hosts(client).await?.iter().filter(|host| host.patch(&[], now()).is_some()) {
        let written = write(client, &host.name, |_| Vec::new()).await;
        result = result.and(written.map(drop).map_err(plain).with_context(|| format!("Node {}", host.name)));
    }
    result
}

/// Reads the node, and gates or opens it according to `awaited`. If that took a write, returns the node as it was
/// before, and what it waits for.
pub async fn write(
    client: &Client,
    name: &str,
    awaited: impl Fn(&Host) -> Vec<String>,
) -> kube::Result<Option<(Host, Vec<String>)>> {
    let (nodes, mut attempt) = (Api::<Node>::all(client.clone()), 1);
    let params = PatchParams { field_manager: Some(US.into()), ..Default::default() };
    loop {
        let Some(node) = nodes.get_opt(name).await? else { return Ok(None) };
        let host = Host::from(&node);
        let awaited = awaited(&host);
        let Some(mut patch) = host.patch(&awaited, now()) else { return Ok(None) };
        // Taints are written as one list, so without this guard the patch could undo another writer's change.
        patch["metadata"]["resourceVersion"] = node.metadata.resource_version.into();
        match nodes.patch(name, &params, &Patch::Merge(patch)).await {
            Err(error) if is_status(&error, 409) && attempt < ATTEMPTS => attempt += 1,
            Err(error) if is_status(&error, 404) => return Ok(None),
            written => return written.map(|_| Some((host, awaited))),
        }
    }
}

async fn hosts(client: &Client) -> anyhow::Result<Vec<Host>> {
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await;
    Ok(nodes.map_err(plain).context("cannot list the nodes")?.iter().map(Host::from).collect())
}
