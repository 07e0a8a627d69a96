//! The process that runs the lifecycle modules. It shares no right, key or pod with the coordinator.

use std::time::Duration;

use anyhow::Context;
use kube::{Client, Resource};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::certificates::Certificates;
use super::health::{self, Health};
use super::http::Limits;
use super::in_cluster::{HEALTH_PORT, LAME_DUCK, WEBHOOK_PORT, bind_all, own_service};
use super::tasks::{Tasks, interrupted};
use super::{LAST_CALLS, http, modules};
use crate::cluster::events::Events;
use crate::cluster::{LIFECYCLE, lease, probe};
use crate::lifecycle;

const PROBE_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The port of this pod that the Service's port 8443 leads to
    #[arg(long, value_name = "PORT", default_value_t = WEBHOOK_PORT)]
    webhook_port: u16,
    /// The image that pods copy the hook from
    #[arg(long, value_name = "IMAGE")]
    hook_image: String,
    /// The pull policy of --hook-image
    #[arg(long, value_name = "POLICY")]
    hook_pull_policy: String,
    #[command(flatten)]
    modules: lifecycle::Options,
}

/// Serves until a signal asks it to stop.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let (mut stop, closing) = (std::pin::pin!(interrupted()?), CancellationToken::new());
    let mut tasks: Tasks = tokio::select! {
        started = start(options, closing.clone()) => started?,
        () = &mut stop => return Ok(()),
    };
    tasks.during(stop).await?;
    sleep(LAME_DUCK).await;
    closing.cancel();
    sleep(LAST_CALLS).await;
    Ok(())
}

async fn start(options: Options, closing: CancellationToken) -> anyhow::Result<Tasks> {
    let client = Client::try_default().await.context("the lifecycle modules run only in a cluster")?;
    let (own, own_ip) = own_service(&client, LIFECYCLE).await?;
    let (mut tasks, health) = (Tasks::default(), Health::without_store());
    health.wait_for("modules");
    let (listener, probes) = (bind_all(own_ip, HEALTH_PORT).await?, health::router(health.clone()).into());
    tasks.spawn("health server", http::serve(listener, health.port(Limits::HEALTH), None, probes, Default::default()));

    let certificates = Certificates::start(client.clone(), LIFECYCLE, None).await?;
    let tls = certificates.open.subscribe();
    tasks.spawn("certificates", certificates.run());

    let name: String = std::env::var("HOSTNAME").context("HOSTNAME, which names this replica")?;
    let (leadership, election) = lease::stand_for(LIFECYCLE, client.clone(), name, own.owner_ref(&()), closing.clone());
    let (events, publisher) = Events::new(client.clone(), leadership.clone());
    tasks.spawn("events", publisher);
    let Options { webhook_port, hook_image, hook_pull_policy, modules } = options;
    let context = lifecycle::Context { client, events, hook_image, hook_pull_policy, metrics: health.modules.clone() };
    let (webhooks, names) = modules::start(&modules, &context, &leadership, &mut tasks).await?;
    tasks.spawn("election", election);

    let site = webhooks.merge(probe::router(names.join(",").replace(' ', "-"))).into();
    let listener = bind_all(own_ip, webhook_port).await?;
    tasks.spawn("webhook server", http::serve(listener, health.port(Limits::WEBHOOK), Some(tls), site, closing));
    tasks.spawn("self-check", probe_webhooks(context));
    health.done("modules");
    tracing::info!("serving");
    Ok(tasks)
}

/// The webhooks fail open, so only this shows when the API server does not reach them.
async fn probe_webhooks(context: lifecycle::Context) -> anyhow::Result<()> {
    let (client, reachable): (&Client, Gauge) = (&context.client, Gauge::default());
    let help: &str = "1 while the API server gets an answer from the lifecycle modules' webhooks";
    context.metrics.lock().register("module_webhooks_reachable", help, reachable.clone());
    loop {
        if let Ok(Ok(served)) = timeout(PROBE_EVERY, probe::ask(client, client.default_namespace(), LIFECYCLE)).await {
            reachable.set(served.is_some().into());
        }
        sleep(PROBE_EVERY).await;
    }
}
