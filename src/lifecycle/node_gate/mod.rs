//! Keeps pods off a node until the listed DaemonSets are ready on it.

mod admission;
mod controller;
mod daemon_set;
mod node;
mod taints;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::sync::Notify;

use self::controller::{Controller, Metrics};
use self::daemon_set::Required;
pub use self::taints::{GatedNode, gated_nodes, remove_all};
use super::{Context, Module};
use crate::drain::model::Name;
use crate::lifecycle::follow::{Cache, together};
use crate::lifecycle::text::is_plain_name;
use crate::session::time::parse_duration;

/// cluster-autoscaler leaves a taint with this prefix out of a node group's template, and waits for it to go.
pub const TAINT: &str = "startup-taint.cluster-autoscaler.kubernetes.io/drainkeeper";
/// On a gated node: the DaemonSets that it waits for.
const GATED_BY: &str = "drainkeeper.io/gated-by";
/// A node with this label set to false is never gated.
const SWITCH: &str = "drainkeeper.io/node-gate";

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Keep new pods off a node until the DaemonSets of --node-gate-daemon-set are ready on it
    #[arg(long)]
    node_gate: bool,
    /// A DaemonSet that the node gate waits for; repeat the flag for several
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', value_parser = daemon_set_name)]
    node_gate_daemon_set: Vec<Name>,
    /// Report a node in an Event and a metric once it has been gated for this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    node_gate_warn_after: Duration,
}

pub async fn start(options: &Options, context: &Context) -> anyhow::Result<Option<Module>> {
    if !options.node_gate {
        return Ok(None);
    }
    let changed = Arc::new(Notify::new());
    let names = BTreeSet::from_iter(options.node_gate_daemon_set.iter().cloned());
    let caches = names.into_iter().map(|name| (name, Cache::new(&changed))).collect();
    let listed = Arc::new(Listed { client: context.client.clone(), caches });
    let controller = Arc::new(Controller {
        listed: listed.clone(),
        changed,
        events: context.events.clone(),
        warn_after: options.node_gate_warn_after,
        metrics: Metrics::register(&mut context.metrics.lock()),
    });
    Ok(Some(Module {
        name: "node gate",
        watches: Some(together(listed.watches()).boxed()),
        webhooks: admission::router(listed),
        controller: Some(Box::new(move || controller.clone().run().boxed())),
    }))
}

/// The DaemonSets that `--node-gate-daemon-set` lists. Reads leave out any that does not exist.
struct Listed {
    client: Client,
    caches: Vec<(Name, Cache<Required>)>,
}

impl Listed {
    fn api(&self, name: &Name) -> Api<DaemonSet> {
        Api::namespaced(self.client.clone(), &name.namespace)
    }

    fn watches(&self) -> Vec<super::Work> {
        let watch = |(name, cache): &(Name, Cache<Required>)| {
            // The chart grants these names only, and RBAC reads the name of a watch from this selector.
            let config = watcher::Config::default().fields(&format!("metadata.name={}", name.name));
            cache.follow(self.api(name), config, Required::read)
        };
        self.caches.iter().map(watch).collect()
    }

    /// `None` until every watch has listed.
    fn cached(&self) -> Option<Vec<Arc<Required>>> {
        Some(self.caches.iter().map(|(_, cache)| cache.all()).collect::<Option<Vec<_>>>()?.concat())
    }

    async fn fresh(&self) -> kube::Result<Vec<Arc<Required>>> {
        let reads = self.caches.iter().map(|(name, _)| async move { self.api(name).get_opt(&name.name).await });
        Ok(try_join_all(reads).await?.iter().flatten().filter_map(Required::read).map(Arc::new).collect())
    }
}

fn daemon_set_name(text: &str) -> Result<Name, &'static str> {
    let given = Name::from(text.to_ascii_lowercase());
    let name = Name::new(given.namespace.trim(), given.name.trim());
    let valid = is_plain_name(&name.namespace) && is_plain_name(&name.name);
    valid
        .then_some(name)
        .ok_or("is not NAMESPACE/NAME; in nodeGate.daemonSets write one such as istio-system/istio-cni-node")
}
