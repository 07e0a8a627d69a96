//! The restart guard lets a pod restart until a failure matches its condition. Then the guard fails the pod, and
//! refuses its owner any more pods from the same template.

mod admission;
mod check;
mod condition;
mod failure;
mod library;
mod owner;
mod pods;
mod stops;
#[cfg(test)]
mod tests;
mod workloads;

use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::EventType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use self::library::Library;
pub use self::workloads::{StoppedWorkload, remove_all, resume, stopped_workloads};
use super::{Context, Module};
use crate::cluster::events::Events;
use crate::lifecycle::follow::together;
use crate::session::settings::parse_bool;

/// The user's annotations on a pod.
const CONDITION: &str = "drainkeeper.io/restart-unless";
const DRY_RUN: &str = "drainkeeper.io/restart-dry-run";
/// The guard's annotations on a pod: its recent failures, and why the guard failed it.
const HISTORY: &str = "drainkeeper.io/failures";
const CAUSE: &str = "drainkeeper.io/stopped-because";
/// The label on a stopped owner, and what its annotations start with.
const STOPPED: &str = "drainkeeper.io/stopped";

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Stop restarting a pod when the condition in its annotation drainkeeper.io/restart-unless is true
    #[arg(long)]
    restart_guard: bool,
    /// Have the restart guard stop nothing, and only report in Events what it would stop
    #[arg(long, value_name = "BOOL", default_value = "false", action = clap::ArgAction::Set, value_parser = parse_bool)]
    restart_guard_dry_run: bool,
    /// Define a named condition for use in drainkeeper.io/restart-unless
    #[arg(long, value_name = "NAME=CEL")]
    restart_guard_condition: Vec<String>,
    /// An extra phrase that makes a container's create or start error match the condition security-denial
    #[arg(long, value_name = "TEXT")]
    restart_guard_denial_phrase: Vec<String>,
}

pub async fn start(options: &Options, context: &Context) -> anyhow::Result<Option<Module>> {
    if !options.restart_guard {
        return Ok(None);
    }
    let guard = Arc::new(Guard {
        client: context.client.clone(),
        events: context.events.clone(),
        library: Library::new(&options.restart_guard_condition, &options.restart_guard_denial_phrase).await?,
        dry_run: options.restart_guard_dry_run,
        metrics: Metrics::register(&mut context.metrics.lock()),
    });
    Ok(Some(Module {
        name: "restart guard",
        webhooks: admission::router(guard.clone()),
        watches: None,
        controller: Some(Box::new(move || {
            together(pods::work(&guard).into_iter().chain(stops::work(&guard)).collect()).boxed()
        })),
    }))
}

struct Guard {
    client: Client,
    events: Events,
    library: Library,
    dry_run: bool,
    metrics: Metrics,
}

impl Guard {
    /// Publishes an Event on each of `objects`, and logs one line.
    fn tell(&self, objects: Vec<ObjectReference>, kind: EventType, reason: &str, note: &str) {
        if let Some(top) = objects.last() {
            tracing::info!(namespace = top.namespace, kind = top.kind, name = top.name, "{reason}: {note}");
        }
        objects.into_iter().for_each(|object| self.events.publish(object, kind, "GuardRestarts", reason, note));
    }
}

#[derive(Default)]
struct Metrics {
    stopped: Counter,
    refused: Counter,
    would_stop: Counter,
    workloads: Gauge,
}

impl Metrics {
    fn register(registry: &mut Registry) -> Self {
        let (metrics, registry) = (Self::default(), registry.sub_registry_with_prefix("restart_guard"));
        registry.register("pods_stopped", "Pods failed because their condition held", metrics.stopped.clone());
        registry.register("pods_refused", "Replacements refused at admission", metrics.refused.clone());
        registry.register("dry_run_matches", "Pods that a dry run would have stopped", metrics.would_stop.clone());
        registry.register("workloads_stopped", "Owners whose replacements are refused", metrics.workloads.clone());
        metrics
    }
}
