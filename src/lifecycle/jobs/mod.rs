//! Ends a pod's sidecars when its work has ended: by making them native at admission, or else by asking each to quit.

pub(super) mod admit;
mod attempts;
mod controller;
mod sidecars;
mod work;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use serde_json::Value;

use self::controller::Finisher;
use super::{Context, Module};
use crate::cluster::inject::native::Support;
use crate::cluster::plain;
use crate::session::settings::{excerpt, parse_bool};

const LABEL: &str = "drainkeeper.io/finish-sidecars";
/// The time limit for reading a namespace. It is shorter than the webhook's timeout.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// End the sidecars of pods labelled drainkeeper.io/finish-sidecars when their work has ended
    #[arg(long)]
    jobs: bool,
    /// Whether --jobs turns sidecars into native sidecars: auto (from Kubernetes 1.33), true or false
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    jobs_native_sidecars: Support,
}

pub async fn start(options: &Options, context: &Context) -> anyhow::Result<Option<Module>> {
    if !options.jobs {
        return Ok(None);
    }
    let native = options.jobs_native_sidecars.settle(&context.client).await;
    let finisher = Arc::new(Finisher::new(context));
    Ok(Some(Module {
        name: "jobs",
        webhooks: admit::router(context.client.clone(), native),
        watches: None,
        controller: Some(Box::new(move || finisher.clone().run().boxed())),
    }))
}

/// What the label says for a pod.
#[derive(Debug, PartialEq)]
enum Choice {
    On,
    Off,
    /// The label's value is invalid, which counts as off.
    Bad(String),
}

impl Choice {
    /// The pod's own label, or else its namespace's.
    async fn of(client: &Client, namespace: &str, pod: &Value) -> anyhow::Result<Self> {
        if let Some(value) = pod["metadata"]["labels"][LABEL].as_str() {
            return Ok(Self::read("", value));
        }
        let namespaces = Api::<Namespace>::all(client.clone());
        let lookup = tokio::time::timeout(LOOKUP_TIMEOUT, namespaces.get_metadata_opt(namespace)).await;
        let found = lookup.map_err(Into::into).and_then(|found| found.map_err(plain));
        let labels = found.with_context(|| format!("reading namespace {namespace}"))?.and_then(|it| it.metadata.labels);
        let value = labels.as_ref().and_then(|labels| labels.get(LABEL));
        Ok(value.map_or(Self::Off, |value| Self::read(&format!("namespace {namespace}: "), value)))
    }

    fn read(object: &str, value: &str) -> Self {
        match parse_bool(value) {
            Ok(true) => Self::On,
            Ok(false) => Self::Off,
            Err(cause) => Self::Bad(format!("{object}label {LABEL}: {} {cause}", excerpt(value))),
        }
    }
}
