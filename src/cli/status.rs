//! `drainkeeper status`: why each pod is still there, and what else drainkeeper is holding back.

use serde_json::{Value, json};

use super::aborted::{self, AbortedRelease};
use super::client::explain;
use super::restart::detached::{self, DetachedPod};
use super::{Format, View, render, say};
use crate::drain::model::Name;
use crate::lifecycle::node_gate::{GatedNode, gated_nodes};
use crate::lifecycle::restart_guard::{StoppedWorkload, stopped_workloads};
use crate::server::proto::{Fault, ListDrainsRequest, ListDrainsResponse, ListServicesRequest};
use crate::session::time::show_duration;
use crate::store::keeper::now;

pub async fn run(view: View) -> anyhow::Result<()> {
    let (mut client, namespace) = (view.connection.open().await?, view.namespace());
    let filter = ListDrainsRequest { namespace: namespace.clone(), ..Default::default() };
    let ListDrainsResponse { drains, faults } = client.list_drains(filter).await.map_err(explain)?.into_inner();
    let services = client
        .list_services(ListServicesRequest { namespace: namespace.clone() })
        .await
        .map_err(explain)?
        .into_inner()
        .services;
    let (nodes, workloads, detached, aborted) = match view.connection.cluster().await? {
        Some(cluster) => {
            let permitted = services.iter().map(|service| service.namespace.as_str()).collect();
            let (nodes, workloads, detached, aborted) = tokio::join!(
                gated_nodes(&cluster),
                stopped_workloads(&cluster, Some(&*namespace).filter(|name| !name.is_empty())),
                detached::list(&cluster, &namespace, permitted),
                aborted::list(&cluster, &drains)
            );
            (
                or_say("gated nodes", nodes),
                or_say("stopped workloads", workloads),
                or_say("detached pods", detached),
                or_say("aborted releases", aborted),
            )
        }
        None => Default::default(),
    };
    if view.output == Format::Json {
        let mut status = render::status_json(&drains, &services);
        let node = |it: &GatedNode| json!({ "node": it.name, "since": it.since.to_string(), "why": it.why });
        let workload = |it: &StoppedWorkload| json!({ "namespace": it.namespace, "workload": it.workload, "since": it.since.to_string(), "why": it.why });
        (status["gatedNodes"], status["stoppedWorkloads"]) =
            (nodes.iter().map(node).collect::<Value>(), workloads.iter().map(workload).collect());
        let pod = |it: &DetachedPod| json!({ "namespace": it.name.namespace, "pod": it.name.name, "deployment": it.deployment });
        status["detachedPods"] = detached.iter().map(pod).collect();
        let release = |it: &AbortedRelease| json!({ "namespace": it.namespace, "release": it.name, "sessions": it.sessions, "command": it.command() });
        status["abortedReleases"] = aborted.iter().map(release).collect();
        let fault = |it: &Fault| json!({ "kind": it.kind, "description": it.description, "namespace": it.namespace, "service": it.service });
        status["faults"] = faults.iter().map(fault).collect();
        return say(format_args!("{status:#}"));
    }
    say(render::status_table(&drains, &services, now()))?;
    if !faults.is_empty() {
        say(format_args!(
            "\n{}",
            render::table(["FAULT", "WHAT IT MEANS"], faults.into_iter().map(|it| [it.kind, it.description]))
        ))?;
    }
    if !aborted.is_empty() {
        let rows =
            aborted.iter().map(|it| [it.namespace.clone(), it.name.clone(), it.sessions.to_string(), it.command()]);
        let header = ["NAMESPACE", "ABORTED RELEASE", "SESSIONS STILL ON IT", "TO GIVE THEM UP, RUN"];
        say(format_args!("\n{}", render::table(header, rows)))?;
    }
    if !detached.is_empty() {
        let rows = detached.iter().map(|it| [it.name.to_string(), it.how_to_finish()]);
        say(format_args!("\n{}", render::table(["DETACHED BY A RESTART", "IF THAT HAS STOPPED, RUN"], rows)))?;
    }
    let age = |since| show_duration(now().since(since));
    if !nodes.is_empty() {
        let rows = nodes.into_iter().map(|it| [it.name, age(it.since), it.why]);
        say(format_args!("\n{}", render::table(["GATED NODE", "FOR", "WHY"], rows)))?;
    }
    if !workloads.is_empty() {
        let rows =
            workloads.into_iter().map(|it| [Name::new(it.namespace, it.workload).to_string(), age(it.since), it.why]);
        say(format_args!("\n{}", render::table(["STOPPED WORKLOAD", "FOR", "WHY"], rows)))?;
    }
    Ok(())
}

/// Returns the list, or prints why it is missing. The lists are read with the caller's rights, which may be too few.
fn or_say<T>(what: &str, listed: anyhow::Result<Vec<T>>) -> Vec<T> {
    listed.inspect_err(|error| eprintln!("drainkeeper: {what} are not shown: {error:#}")).unwrap_or_default()
}
