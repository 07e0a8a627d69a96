//! The `drainkeeper` command.

mod aborted;
mod client;
mod commands;
mod demo;
mod doctor;
pub mod envoy_binary;
mod find;
mod plugin;
mod preview;
mod progress;
mod raw_api;
#[cfg(test)]
mod reference_tests;
mod release;
mod render;
mod restart;
mod resume;
mod serve;
mod status;
mod webhooks;
mod ztunnel;

use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

use self::client::{Cluster, Connection, Server};
use crate::drain::model::Name;
use crate::server::proto::PodRequest;

/// Keeps each established session on its pod while the pod drains.
#[derive(Parser)]
#[command(name = "drainkeeper", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the coordinator
    Serve(Box<serve::Options>),
    /// Print a complete bootstrap configuration for a plain Envoy (one outside Istio)
    EnvoyBootstrap {
        /// The address at which Envoy reaches the coordinator; repeat the flag for each replica
        #[arg(long, value_name = "ADDR", default_value = client::LOCAL)]
        server: Vec<Server>,
        /// Also serve Envoy's admin interface on this address
        #[arg(long, value_name = "ADDR")]
        admin: Option<SocketAddr>,
    },
    /// Show what holds each draining pod and until when, and list faults, gated nodes and stopped workloads
    Status {
        /// Keep showing the drains as they change
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        view: View,
    },
    /// List the services that drainkeeper protects, and their pods
    Services(View),
    /// Start a drain without deleting the pod
    Drain {
        /// Wait until the pod is released
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        pod: PodArgs,
    },
    /// Cancel a drain that `drainkeeper drain` started, so that the pod gets new sessions again
    Undrain(PodArgs),
    /// End the drain of one pod, or of all pods that match a selector, now; their sessions are lost
    Release(release::Options),
    /// Replace a Deployment's pods that lack the hook, without breaking sessions; if interrupted, run it again
    Restart(restart::Options),
    /// List a pod's sessions by key (the keyed hash of a session's id)
    Sessions {
        /// End the session with this key, instead of listing sessions
        #[arg(long, value_name = "KEY")]
        end: Option<String>,
        /// The output format
        #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
        output: Format,
        #[command(flatten)]
        pod: PodArgs,
    },
    /// Find problems that silently leave sessions unprotected, and suggest fixes; fails on any error or warning
    Doctor(View),
    /// Read a session's id on standard input, and show its service and its pod
    Find(View),
    /// Show what draining a node or rolling a Deployment would hold, and for how long; this changes nothing
    Preview(preview::Options),
    /// Let a workload create pods again after the restart guard has stopped it
    Resume(resume::Options),
    /// Drain a local backend behind a real Envoy twice: with ring hash alone, and then with drainkeeper
    Demo {
        /// Only print the path of the demo's Envoy, after installing it if it is missing
        #[arg(long)]
        print_envoy: bool,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell that will read them
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Run the lifecycle modules; the chart does this in a Deployment of their own
    #[command(hide = true)]
    Lifecycle(Box<crate::server::lifecycle::Options>),
    /// Return once the API server reaches every webhook; the chart runs this after an install or an upgrade
    #[command(hide = true)]
    WaitForWebhooks(webhooks::Options),
    /// Remove what the coordinator added to the cluster; `helm uninstall` runs this
    Uninstall {
        /// Remove only what these parts of drainkeeper added
        #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, default_values_t = Part::value_variants().to_vec())]
        only: Vec<Part>,
        #[command(flatten)]
        cluster: Cluster,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    NodeGate,
    RestartGuard,
    Drains,
}

#[derive(Args)]
struct View {
    /// Show only this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Show every namespace that you have access to (the default)
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The output format
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,
    #[command(flatten)]
    connection: Connection,
}

impl View {
    /// The namespace to show, or empty for all namespaces.
    fn namespace(&self) -> String {
        self.namespace.as_deref().filter(|_| !self.all_namespaces).unwrap_or_default().trim().into()
    }
}

#[derive(Args)]
struct PodArgs {
    /// The pod, as NAME or NAMESPACE/NAME
    pod: String,
    /// The pod's namespace; needed only if several namespaces have a pod of this name
    #[arg(short, long)]
    namespace: Option<String>,
    /// The pod's service; needed only if several services have a pod of this name
    #[arg(long)]
    service: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl PodArgs {
    fn request(&self) -> PodRequest {
        let Name { namespace, name } = self.pod.trim().into();
        // `kubectl get -o name` prints pod/NAME.
        let namespace = Some(namespace).filter(|given| !["", "pod", "pods"].contains(&given.as_str()));
        PodRequest {
            namespace: namespace.or_else(|| self.namespace.clone()).unwrap_or_default(),
            pod: name,
            service: self.service.clone().unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
}

pub fn main() -> ExitCode {
    let words: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    if let Some((_, typed)) = words.split_first().filter(|(program, _)| program.ends_with(plugin::COMPLETER)) {
        return say(plugin::complete(&Cli::command(), typed)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let command = Cli::parse().command;
    let level = if matches!(command, Command::Serve(_) | Command::Lifecycle(_)) { "info" } else { "off" };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| level.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(run(command)));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("drainkeeper: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(options) => serve::run(*options).await,
        Command::EnvoyBootstrap { server, admin } => {
            let servers: Vec<(String, u16)> = server.into_iter().map(|server| (server.host, server.port)).collect();
            say(format_args!("{:#}", crate::envoy::bootstrap::bootstrap(&servers, admin)))
        }
        Command::Status { watch: false, view } => status::run(view).await,
        Command::Find(view) => find::run(view).await,
        Command::Preview(options) => preview::run(options).await,
        Command::Doctor(view) => doctor::run(view).await,
        Command::Completions { shell } => say(plugin::script(Cli::command(), shell)),
        Command::Status { watch: true, view } => commands::watch(view).await,
        Command::Services(view) => commands::services(view).await,
        Command::Drain { wait, pod } => commands::drain(pod, wait).await,
        Command::Undrain(pod) => commands::undrain(pod).await,
        Command::Release(options) => release::run(options).await,
        Command::Restart(options) => restart::run(options).await,
        Command::Sessions { end: Some(key), pod, .. } => commands::end_session(pod, key).await,
        Command::Sessions { end: None, output, pod } => commands::sessions(pod, output).await,
        Command::Demo { print_envoy: true } => say(envoy_binary::find().await?.display()),
        Command::Demo { print_envoy: false } => demo::run().await,
        Command::Resume(options) => resume::run(options).await,
        Command::Lifecycle(options) => crate::server::lifecycle::run(*options).await,
        Command::WaitForWebhooks(options) => webhooks::wait(options).await,
        Command::Uninstall { only, cluster } => uninstall(&cluster.require().await?, &only).await,
    }
}

/// A part that fails does not keep the others from being removed.
async fn uninstall(client: &kube::Client, parts: &[Part]) -> anyhow::Result<()> {
    let mut result = Ok(());
    for part in parts {
        result = result.and(match part {
            Part::NodeGate => crate::lifecycle::node_gate::remove_all(client).await,
            Part::RestartGuard => crate::lifecycle::restart_guard::remove_all(client).await,
            Part::Drains => {
                // The removal goes ahead even if the warning about cut drains fails.
                match crate::cluster::uninstall::announce_cut_drains(client).await {
                    Ok(lines) => lines.iter().for_each(|line| eprintln!("{line}")),
                    Err(error) => eprintln!("drainkeeper: cannot tell which drains this cuts: {error:#}"),
                }
                crate::cluster::uninstall::run(client).await
            }
        });
    }
    result
}

/// The reader closed standard output, as `| head` does. The command stops, and exits with success.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
struct ReaderGone;

fn say(line: impl std::fmt::Display) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        other => Ok(other?),
    }
}
