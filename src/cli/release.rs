//! `drainkeeper release`: ends the drain of one pod, or of every pod that a label selector matches.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::client::{Client, Connection, explain};
use super::{PodArgs, render, say};
use crate::cluster::{is_status, plain};
use crate::drain::state::plural;
use crate::server::proto::drain::Phase;
use crate::server::proto::{Drain, ListDrainsRequest, PodRequest};
use crate::store::keeper::now;

#[derive(clap::Args)]
pub struct Options {
    /// The pod, as NAME or NAMESPACE/NAME
    #[arg(required_unless_present = "selector")]
    pod: Option<String>,
    /// Release every draining pod that matches this label selector, such as version=v2
    #[arg(short = 'l', long, conflicts_with = "pod")]
    selector: Option<String>,
    /// The pod's namespace; needed only if the name or the selector matches pods in several namespaces
    #[arg(short, long)]
    namespace: Option<String>,
    /// With --selector, release the matching pods of every namespace
    #[arg(short = 'A', long, conflicts_with_all = ["pod", "namespace"])]
    all_namespaces: bool,
    /// Consider only the pods of this service
    #[arg(long)]
    service: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { pod, selector, namespace, all_namespaces, service, connection } = options;
    let Some(selector) = selector else {
        let pod = PodArgs { pod: pod.unwrap_or_default(), namespace, service, connection };
        return say(render::line(&release(&mut pod.connection.open().await?, pod.request()).await?, now()));
    };
    ensure!(
        !selector.trim().is_empty(),
        "--selector: is empty, which would match every pod; write one such as app=chat"
    );
    let cluster = connection.require_cluster().await.context("--selector: labels are read from Kubernetes")?;
    let mut client: Client = connection.open().await?;
    let (namespace, service) = (namespace.unwrap_or_default().trim().into(), service.unwrap_or_default());
    let filter = ListDrainsRequest { namespace, service, ..Default::default() };
    let drains: Vec<Drain> = client.list_drains(filter).await.map_err(explain)?.into_inner().drains;
    let matching: BTreeSet<String> = matching_uids(&cluster, &drains, &selector).await?;
    let chosen: Vec<&Drain> = choose(&drains, &matching, all_namespaces)?;
    if chosen.is_empty() {
        return say("No draining pod matches.");
    }

    // Print only after all releases, so that a closed standard output cannot leave some of the pods held.
    let (mut lines, mut failed): (Vec<String>, u64) = (Vec::new(), 0);
    for drain in chosen {
        let request = PodRequest { namespace: drain.namespace.clone(), pod: drain.pod.clone(), ..Default::default() };
        match release(&mut client, request).await {
            Ok(released) => lines.push(render::line(&released, now())),
            Err(error) => {
                eprintln!("drainkeeper: {}: {error:#}", render::pod_name(drain));
                failed += 1;
            }
        }
    }
    let printed: anyhow::Result<()> = lines.iter().try_for_each(say);
    ensure!(failed == 0, "could not release {}", plural(failed, "pod"));
    printed
}

async fn release(client: &mut Client, request: PodRequest) -> anyhow::Result<Drain> {
    Ok(client.release_drain(request).await.map_err(explain)?.into_inner())
}

/// Returns the UIDs of the matching pods. The API server evaluates the selector, so it means the same as in kubectl.
pub(super) async fn matching_uids(
    cluster: &kube::Client,
    drains: &[Drain],
    selector: &str,
) -> anyhow::Result<BTreeSet<String>> {
    let list = async |namespace: &str| {
        let pods: Api<Pod> = Api::namespaced(cluster.clone(), namespace);
        pods.list_metadata(&ListParams::default().labels(selector)).await
    };
    let namespaces: BTreeSet<&str> = drains.iter().map(|drain| drain.namespace.as_str()).collect();
    // Have the API server check the selector even when no pod is draining, so that a typo is still an error.
    if namespaces.is_empty()
        && let Err(error) = list(cluster.default_namespace()).await
        && is_status(&error, 400)
    {
        return Err(plain(error)).context("--selector");
    }
    let mut uids: BTreeSet<String> = BTreeSet::new();
    for namespace in namespaces {
        uids.extend(list(namespace).await.map_err(plain).context("--selector")?.iter().filter_map(ResourceExt::uid));
    }
    Ok(uids)
}

/// A label such as `version=v2` is common to many teams, so a release crosses namespaces only when told to.
fn choose<'a>(
    drains: &'a [Drain],
    matching: &BTreeSet<String>,
    all_namespaces: bool,
) -> anyhow::Result<Vec<&'a Drain>> {
    let chosen: Vec<&Drain> =
        drains.iter().filter(|drain| drain.phase() == Phase::Draining && matching.contains(&drain.pod_uid)).collect();
    let namespaces: BTreeSet<&str> = chosen.iter().map(|drain| drain.namespace.as_str()).collect();
    ensure!(
        all_namespaces || namespaces.len() <= 1,
        "--selector: matches draining pods in {}; give one namespace with -n, or -A for all",
        Vec::from_iter(namespaces).join(" and ")
    );
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_draining_pods_that_match_are_chosen_and_in_one_namespace_unless_all_are_asked_for() {
        let drain = |namespace: &str, uid: &str, phase: Phase| Drain {
            namespace: namespace.into(),
            pod_uid: uid.into(),
            phase: phase.into(),
            ..Default::default()
        };
        let drains = [
            drain("shop", "a", Phase::Draining),
            drain("shop", "b", Phase::Draining),
            drain("bank", "c", Phase::Released),
            drain("bank", "d", Phase::Draining),
        ];
        let chosen = |matching: [&str; 2], all_namespaces: bool| {
            let chosen = choose(&drains, &matching.map(String::from).into(), all_namespaces);
            chosen.map(|drains| drains.iter().map(|drain| drain.pod_uid.as_str()).collect::<String>())
        };
        assert_eq!(chosen(["a", "c"], false).unwrap(), "a");
        assert!(chosen(["a", "d"], false).unwrap_err().to_string().contains("in bank and shop"));
        assert_eq!(chosen(["a", "d"], true).unwrap(), "ad");
    }
}
