//! The coordinator in Kubernetes. Each kind of caller has a port of its own, with its own proof of identity.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Resource};
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::access::Access;
use super::certificates::{Certificates, RootSources, server_name};
use super::collisions::announce_collisions;
use super::following::{Watcher, announce};
use super::health::{self, Health};
use super::http::Limits;
use super::self_check::SelfCheck;
use super::tasks::Tasks;
use super::throttle::Throttles;
use super::{Audience, Running, Store, grpc, hooks, http, memory, modules, open_keeper};
use crate::cluster::events::Events;
use crate::cluster::index::{Index, SharedIndex};
use crate::cluster::inject::Injector;
use crate::cluster::istio::DEFAULT_ROOTS_CONFIG_MAP;
use crate::cluster::istio::filters::Mesh;
use crate::cluster::lease;
use crate::cluster::plan::Coordinator;
use crate::cluster::writer::Writer;
use crate::cluster::{US, admission, cost, eviction, probe};
use crate::drain::fleet::Policy;
use crate::envoy::ext_proc::Proxies;
use crate::lifecycle;

/// The chart's Service has the same numbers.
const PLAIN_PORT: u16 = 7071;
const MESH_PORT: u16 = 7443;
pub(crate) const WEBHOOK_PORT: u16 = 8443;
pub(super) const HEALTH_PORT: u16 = 9090;
/// How long every node's kube-proxy may take to learn that this pod is stopping.
pub(super) const LAME_DUCK: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Options {
    pub api: SocketAddr,
    pub store: Store,
    /// The store is the chart's Valkey, whose password we make.
    pub bundled_store: bool,
    pub hook_image: String,
    pub hook_pull_policy: String,
    pub cluster_domain: String,
    /// `None` leaves Istio alone.
    pub istio: Option<IstioOptions>,
    pub plain_envoy: bool,
    pub lifecycle: lifecycle::Options,
}

#[derive(Clone)]
pub struct IstioOptions {
    pub root_namespace: String,
    /// Empty for the whole mesh.
    pub namespaces: Vec<String>,
}

impl IstioOptions {
    /// The namespaces that get the EnvoyFilters.
    pub(super) fn filter_namespaces(&self) -> &[String] {
        if self.namespaces.is_empty() { std::slice::from_ref(&self.root_namespace) } else { &self.namespaces }
    }
}

/// What some clusters need to have different.
#[derive(Clone, clap::Args)]
#[group(skip)]
pub(crate) struct Platform {
    /// The port of this pod that the Service's port 8443 leads to
    #[arg(long, value_name = "PORT", default_value_t = WEBHOOK_PORT)]
    webhook_port: u16,
    /// Add this pull secret to each pod that gets the hook; repeat the flag for several
    #[arg(long, value_name = "NAME")]
    hook_pull_secret: Vec<String>,
    /// The ConfigMap in which istiod publishes the mesh's root certificates
    #[arg(long, value_name = "NAME", default_value = DEFAULT_ROOTS_CONFIG_MAP)]
    istio_roots_config_map: String,
    /// Also trust the mesh root certificates in this PEM file, which is read again every few seconds
    #[arg(long, value_name = "FILE")]
    istio_roots_file: Option<PathBuf>,
    /// Configure ambient mode's waypoints after an upgrade too, which cuts their long streams once
    #[arg(long)]
    istio_ambient: bool,
}

pub async fn start(options: Options, policy: Policy) -> anyhow::Result<Running> {
    let platform = Platform {
        webhook_port: WEBHOOK_PORT,
        hook_pull_secret: Vec::new(),
        istio_roots_config_map: DEFAULT_ROOTS_CONFIG_MAP.into(),
        istio_roots_file: None,
        istio_ambient: false,
    };
    start_on(platform, options, policy).await
}

pub(crate) async fn start_on(platform: Platform, mut options: Options, policy: Policy) -> anyhow::Result<Running> {
    let client =
        Client::try_default().await.context("there is no cluster to watch; give --file to run without Kubernetes")?;
    let (namespace, (own, own_ip)) = (client.default_namespace().to_owned(), own_service(&client, US).await?);
    let bind = async |port: u16| bind_all(own_ip, port).await;

    let (mut tasks, health, closing) = (Tasks::default(), Health::default(), CancellationToken::new());
    ["certificates", "store", "watches", "listeners"].into_iter().for_each(|what| health.wait_for(what));
    let (listener, probes) = (bind(HEALTH_PORT).await?, health::router(health.clone()).into());
    tasks.spawn("health server", http::serve(listener, health.port(Limits::HEALTH), None, probes, Default::default()));

    let roots = options.istio.as_ref().map(|istio| RootSources {
        root_namespace: istio.root_namespace.clone(),
        config_map: platform.istio_roots_config_map,
        file: platform.istio_roots_file,
    });
    let certificates = Certificates::start(client.clone(), US, roots).await?;
    let (authority, server_name) = (certificates.authority.clone(), server_name(US, &client));
    let (open_tls, mesh_tls, meshed) =
        (certificates.open.subscribe(), certificates.mesh.subscribe(), certificates.meshed.subscribe());
    tasks.spawn("certificates", certificates.run());
    health.done("certificates");

    if let (Store::Shared(address), true) = (&mut options.store, options.bundled_store) {
        address.password = Some(authority.store_password());
    }
    let keeper = open_keeper(options.store.clone(), policy, &mut tasks).await?;
    health.watch(keeper.clone());
    tasks.spawn("memory", memory::watch(keeper.clone(), &mut health.modules.lock()));
    health.done("store");

    let name = std::env::var("HOSTNAME").unwrap_or_else(|_| keeper.id().into());
    let (leadership, election) = lease::stand(client.clone(), name, own.owner_ref(&()), closing.clone());
    let root_namespace = options.istio.as_ref().map(|istio| istio.root_namespace.clone());
    let index =
        Index::new(&options.cluster_domain).rooted_in(root_namespace).adding_waypoint_stub(platform.istio_ambient);
    let index: SharedIndex = Arc::new(RwLock::new(index));
    let (events, publisher) = Events::new(client.clone(), leadership.clone());
    let (stale, stale_units) = mpsc::unbounded_channel();
    let (synced, is_synced) = oneshot::channel();
    tasks.spawn("events", publisher);
    tasks.spawn("announcer", announce(keeper.follow(), events.clone(), stale.clone()));
    tasks.spawn("collisions", announce_collisions(keeper.clone(), index.clone(), events.clone()));
    let watcher = Watcher { index: index.clone(), keeper: keeper.clone(), events: events.clone(), stale };
    tasks.spawn("watches", watcher.run(client.clone(), options.istio.is_some(), synced));
    tasks.during(is_synced).await??;
    let evictions = eviction::webhook::router(index.clone(), keeper.clone(), events.clone());
    let (hook_image, hook_pull_policy) = (options.hook_image.clone(), options.hook_pull_policy.clone());
    let context = lifecycle::Context {
        client: client.clone(),
        events,
        hook_image,
        hook_pull_policy,
        metrics: health.modules.clone(),
    };
    let (webhooks, _) = modules::start(&options.lifecycle, &context, &leadership, &mut tasks).await?;
    health.done("watches");

    let mesh_port = health.port(Limits::MESH);
    let self_check = SelfCheck {
        client: client.clone(),
        index: index.clone(),
        keeper: keeper.clone(),
        istio: options.istio.clone(),
        has_roots: meshed.clone(),
        handshakes: mesh_port.handshake_results(),
    };
    tasks.spawn("self-check", self_check.run(health.modules.clone()));

    let mesh = Mesh {
        namespaces: options.istio.as_ref().map(|istio| istio.filter_namespaces().to_vec()).unwrap_or_default(),
        replicas: format!("{US}-replicas.{namespace}.svc.{}.", options.cluster_domain),
        cache: policy.cache,
        coordinator: (own_ip, MESH_PORT).into(),
        authority: authority.certificate.clone(),
    };
    let writer = Writer { client: client.clone(), index: index.clone(), keeper: keeper.clone(), mesh, meshed };
    let costs = (client.clone(), index.clone(), keeper.clone());
    tasks.spawn("election", election);
    tasks.spawn("writer", writer.run(leadership.clone(), stale_units));
    let marks = costs.clone();
    let mark = move || eviction::mark::run(marks.0.clone(), marks.1.clone(), marks.2.clone());
    tasks.spawn("eviction marks", leadership.clone().run(mark));
    tasks.spawn("deletion costs", leadership.run(move || cost::run(costs.0.clone(), costs.1.clone(), costs.2.clone())));
    tasks.spawn("clock", keeper.clone().keep_time());

    let injector = Injector {
        image: options.hook_image,
        pull_policy: options.hook_pull_policy,
        coordinator: Coordinator {
            address: (own_ip, WEBHOOK_PORT).into(),
            server_name,
            authority: authority.certificate,
        },
        max_drain_ceiling: policy.max_drain_ceiling,
    };
    let throttles = Throttles::register(&mut health.modules.lock());
    let access = || Access::rbac(client.clone(), keeper.clone(), &throttles);
    let api = grpc(&keeper, &[Audience::Operators(&access())]).await?;
    let open = webhooks
        .merge(evictions)
        .merge(probe::router("coordinator".into()))
        .merge(admission::router_with(index.clone(), injector, platform.hook_pull_secret))
        .merge(hooks::router(client.clone(), index, keeper.clone(), &throttles))
        .fallback_service(grpc(&keeper, &[Audience::Operators(&access())]).await?.router);
    let proxies = async |kind| grpc(&keeper, &[Audience::Proxies(kind)]).await;
    let local = http::bind(options.api, "--listen").await?;
    let address = local.local_addr()?;
    let mut listeners = vec![
        (
            "webhook server",
            bind(platform.webhook_port).await?,
            health.port(Limits::WEBHOOK),
            Some(open_tls),
            open.into(),
        ),
        ("mesh server", bind(MESH_PORT).await?, mesh_port, Some(mesh_tls), proxies(Proxies::Mesh).await?),
        ("API server", local, health.port(Limits::API), None, api),
    ];
    if options.plain_envoy {
        let site = proxies(Proxies::Plain).await?;
        listeners.push(("xDS server", bind(PLAIN_PORT).await?, health.port(Limits::PLAIN_ENVOY), None, site));
    }
    for (name, listener, port, tls, site) in listeners {
        tasks.spawn(name, http::serve(listener, port, tls, site, closing.clone()));
    }
    health.done("listeners");
    tracing::info!("serving");
    Ok(Running { keeper, address, tasks, closing, lame_duck: LAME_DUCK })
}

/// Listens on every address of the family of `like`.
pub(super) async fn bind_all(like: IpAddr, port: u16) -> anyhow::Result<tokio::net::TcpListener> {
    let any: IpAddr = if like.is_ipv6() { [0u16; 8].into() } else { [0u8; 4].into() };
    http::bind((any, port).into(), "port").await
}

pub(super) async fn own_service(client: &Client, name: &str) -> anyhow::Result<(Service, IpAddr)> {
    let own = Api::<Service>::default_namespaced(client.clone()).get(name).await.with_context(|| {
        format!(
            "Service {}/{name}; install the Helm chart, or give --file to run without Kubernetes",
            client.default_namespace()
        )
    })?;
    let ip = own.spec.as_ref().and_then(|spec| spec.cluster_ip.as_ref()?.parse().ok());
    Ok((own, ip.context("our Service has no cluster IP")?))
}
