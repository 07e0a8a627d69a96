//! `drainkeeper wait-for-webhooks`. A ready pod is not enough: the API server must trust it, and have a route to it.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::{Api, Client};

use crate::cluster::{LIFECYCLE, US, plain, probe};

/// One answer proves little, since a cluster has several API servers and old replicas answer for a while.
const SUCCESSES_IN_A_ROW: u32 = 10;
const PAUSE: Duration = Duration::from_millis(200);
/// The chart's Job makes two attempts, and both fit in Helm's default timeout.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The lifecycle modules that are enabled, in the order of the chart's values
    #[arg(long, value_name = "NAMES")]
    modules: Option<String>,
}

pub async fn wait(options: Options) -> anyhow::Result<()> {
    let (started, mut successes): (Instant, u32) = (Instant::now(), 0);
    while successes < SUCCESSES_IN_A_ROW {
        match try_all(&options).await {
            Ok(()) => successes += 1,
            Err(error) if started.elapsed() > PATIENCE => return Err(error),
            Err(_) => successes = 0,
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}

async fn try_all(options: &Options) -> anyhow::Result<()> {
    // A new connection may reach another API server.
    let client = Client::try_default().await?;
    try_one(&client, US, "coordinator").await?;
    match &options.modules {
        Some(modules) => try_one(&client, LIFECYCLE, modules).await,
        None => Ok(()),
    }
}

async fn try_one(client: &Client, name: &str, expected: &str) -> anyhow::Result<()> {
    let object: String = format!("MutatingWebhookConfiguration {name}");
    let found = Api::<MutatingWebhookConfiguration>::all(client.clone()).get(name).await;
    let webhooks = found.map_err(plain).context(object.clone())?.webhooks.unwrap_or_default();
    ensure!(
        webhooks.iter().all(|webhook| webhook.client_config.ca_bundle.is_some()),
        "{object}: caBundle: is empty, since no pod of the Deployment {name} is running; see why in its Events"
    );
    let served: Option<String> =
        probe::ask(client, client.default_namespace(), name).await.map_err(plain).context("the probe's dry run")?;
    ensure!(
        served.as_deref() == Some(expected),
        "{object}: the API server gets no answer from the new pods of the Deployment {name}, so new pods would miss \
         its webhooks; check that those are ready, and that a firewall lets the API server reach their webhook.port"
    );
    Ok(())
}
