//! Optional modules for the parts of a pod's life other than its drain. Each is off until the chart enables it.

mod follow;
pub mod jobs;
pub mod node_gate;
pub mod restart_guard;
pub mod startup;
pub mod text;

use std::sync::Arc;

use axum::Router;
use futures::future::BoxFuture;
use kube::Client;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;

use crate::cluster::events::Events;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    jobs: jobs::Options,
    #[command(flatten)]
    startup: startup::Options,
    #[command(flatten)]
    node_gate: node_gate::Options,
    #[command(flatten)]
    restart_guard: restart_guard::Options,
}

/// What the process lends to every module.
#[derive(Clone)]
pub struct Context {
    pub client: Client,
    pub events: Events,
    pub hook_image: String,
    pub hook_pull_policy: String,
    /// The modules' metrics, which are served under the prefix `drainkeeper_`.
    pub metrics: Arc<Mutex<Registry>>,
}

/// A task that should run forever. If it returns, that is logged and counted, and a controller is started again.
pub type Work = BoxFuture<'static, anyhow::Result<()>>;

#[derive(Default)]
pub struct Module {
    pub name: &'static str,
    /// Served on the webhook's port, by every replica.
    pub webhooks: Router,
    /// Runs on every replica, to keep the caches that the webhooks read up to date.
    pub watches: Option<Work>,
    /// Called each time that this replica becomes the leader. The task is dropped when the replica stops leading.
    pub controller: Option<Box<dyn Fn() -> Work + Send + Sync>>,
}

/// Starts the enabled modules, and returns them once their webhooks can answer.
pub async fn start(options: &Options, context: &Context) -> anyhow::Result<Vec<Module>> {
    let modules = [
        jobs::start(&options.jobs, context).await?,
        startup::start(&options.startup, context).await?,
        node_gate::start(&options.node_gate, context).await?,
        restart_guard::start(&options.restart_guard, context).await?,
    ];
    Ok(modules.into_iter().flatten().collect())
}
