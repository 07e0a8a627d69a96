//! `drainkeeper resume`. It patches the workload directly, with the caller's own rights, and needs no coordinator.

use super::client::Cluster;
use super::say;
use crate::lifecycle::restart_guard;

#[derive(clap::Args)]
pub struct Options {
    /// The workload, as KIND/NAME, KIND NAME or NAME, such as deployment/chat
    #[arg(value_name = "WORKLOAD", required = true, num_args = 1..=2)]
    workload: Vec<String>,
    /// The workload's namespace [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = &options.cluster.require().await?;
    let namespace = options.namespace.as_deref().unwrap_or(client.default_namespace());
    for stopped in restart_guard::resume(client, namespace, &options.workload.join("/")).await? {
        say(format_args!("{} resumed. It was stopped at {}: {}", stopped.workload, stopped.since, stopped.why))?;
    }
    Ok(())
}
