//! `drainkeeper serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::Args;

use crate::drain::fleet::Policy;
use crate::server::in_cluster::{self, IstioOptions};
use crate::server::tasks::interrupted;
use crate::server::{Store, standalone};
use crate::session::time::parse_duration;
use crate::store::valkey::Address;

#[derive(Args)]
pub struct Options {
    /// Read the services from this file instead of from Kubernetes, and reload it when it changes
    #[arg(long, value_name = "F")]
    file: Option<PathBuf>,
    /// The address of the API; with --file, Envoy and Prometheus connect to it too
    #[arg(long, value_name = "ADDR", default_value = super::client::LOCAL, value_parser = listen_address)]
    listen: SocketAddr,
    /// Keep sessions and drains in this directory, so that they survive a restart
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Share sessions and drains with other replicas through this Valkey, instead of using --state-dir. Write
    /// redis://HOST:PORT, redis+sentinel://HOST:PORT,…/PRIMARY or redis+cluster://HOST:PORT,…, with rediss for TLS
    #[arg(long, value_name = "URL", env = "DRAINKEEPER_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Allow a --listen address that other hosts can reach, although its traffic is not encrypted
    #[arg(long)]
    insecure_plaintext: bool,
    /// How long a routing change may take to reach every proxy [default: 1s with --file, else 2s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    settle: Option<Duration>,
    /// The longest that any drain may last, even if a service's max-drain is longer
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = parse_duration)]
    max_drain_ceiling: Duration,
    /// The most sessions of one service; beyond that, new sessions replace dormant or unreturned ones, or are served
    /// unpinned
    #[arg(long, value_name = "N", default_value_t = Policy::default().max_sessions)]
    max_sessions: usize,
    /// The most open requests that this replica follows for one service; further requests are routed but not followed
    #[arg(long, value_name = "N", default_value_t = Policy::default().max_streams)]
    max_streams: usize,
    /// Turn off the proxies' cache of session owners, so that they ask the coordinator about every request
    #[arg(long)]
    no_cache: bool,
    #[command(flatten, next_help_heading = "In Kubernetes (the chart sets these)")]
    cluster: ClusterOptions,
}

#[derive(Args)]
struct ClusterOptions {
    /// Treat --store as the chart's own Valkey, and generate its password
    #[arg(long)]
    bundled_store: bool,
    /// The image that pods copy the hook from
    #[arg(long, value_name = "IMAGE", default_value = "drainkeeper:dev")]
    hook_image: String,
    /// The pull policy of --hook-image
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent")]
    hook_pull_policy: String,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
    /// Do not read or write Istio's objects
    #[arg(long)]
    no_istio: bool,
    /// Istio's root namespace, whose configuration applies to the whole mesh
    #[arg(long, value_name = "NAMESPACE", default_value = "istio-system")]
    istio_root_namespace: String,
    /// Configure only the Istio proxies in these namespaces [default: all namespaces]
    #[arg(long, value_name = "NAMESPACE", value_delimiter = ',')]
    istio_namespaces: Vec<String>,
    /// Serve xDS and ext_proc to plain Envoys on port 7071, in plain text and to any caller
    #[arg(long)]
    plain_envoy: bool,
    #[command(flatten)]
    platform: in_cluster::Platform,
    #[command(flatten)]
    lifecycle: crate::lifecycle::Options,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(interrupted()?);
    let policy = Policy {
        settle: options.settle.unwrap_or(Duration::from_secs(if options.file.is_some() { 1 } else { 2 })),
        max_drain_ceiling: options.max_drain_ceiling,
        max_sessions: options.max_sessions,
        max_streams: options.max_streams,
        cache: !options.no_cache,
        ..Policy::default()
    };
    ensure!(
        options.listen.ip().is_loopback() || options.insecure_plaintext,
        "--listen: {} can be reached from other hosts, and would be served in plain text{}; listen on 127.0.0.1, or give \
         --insecure-plaintext on a network that you trust",
        options.listen,
        if options.file.is_some() { " to anyone" } else { "" }
    );
    let store = options.store()?;
    let start = async {
        let Some(file) = &options.file else {
            let cluster = options.cluster;
            let istio =
                IstioOptions { root_namespace: cluster.istio_root_namespace, namespaces: cluster.istio_namespaces };
            let options = in_cluster::Options {
                api: options.listen,
                store,
                bundled_store: cluster.bundled_store,
                hook_image: cluster.hook_image,
                hook_pull_policy: cluster.hook_pull_policy,
                cluster_domain: cluster.cluster_domain,
                istio: (!cluster.no_istio).then_some(istio),
                plain_envoy: cluster.plain_envoy,
                lifecycle: cluster.lifecycle,
            };
            return in_cluster::start_on(cluster.platform, options, policy).await;
        };
        standalone::start(file, options.listen, store, policy).await
    };
    let mut server = tokio::select! {
        server = start => server?,
        () = &mut stop => return Ok(()),
    };
    server.tasks.during(stop).await?;
    server.stop(interrupted()?).await;
    Ok(())
}

impl Options {
    fn store(&self) -> anyhow::Result<Store> {
        let Some(url) = &self.store else { return Ok(self.state_dir.clone().map_or(Store::Memory, Store::Embedded)) };
        // Parsed here, since clap would repeat a bad one, password and all.
        let mut address: Address = url.parse().map_err(|cause| anyhow!("--store: {cause}"))?;
        // A Secret that was made from a file often ends in a line break.
        let secret = |name: &str| {
            Some(std::env::var(name).ok()?.trim_end_matches(['\r', '\n']).to_owned()).filter(|text| !text.is_empty())
        };
        address.password = secret("DRAINKEEPER_STORE_PASSWORD").or(address.password);
        address.sentinel_password = secret("DRAINKEEPER_SENTINEL_PASSWORD");
        Ok(Store::Shared(address))
    }
}

fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
    text.parse().map_err(|_| "is not an IP address with a port; write one such as 127.0.0.1:7070")
}
