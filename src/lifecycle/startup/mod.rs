//! Holds an application until its network works, and keeps its postStart from blocking the pod.

mod detach;
mod report;
mod settings;
mod waits;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use futures::FutureExt;
use serde_json::Value;

use self::report::Reporter;
use self::settings::Settings;
use super::{Context, Module};
use crate::cluster::admission::{MAX_REVIEW_BYTES, allow};
use crate::cluster::inject::can_take_hook;
use crate::cluster::inject::image::{HookImage, add_pull_secrets};
use crate::cluster::inject::native::{Support, arrange};

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Act on the annotations drainkeeper.io/wait-for and drainkeeper.io/post-start
    #[arg(long)]
    startup: bool,
    /// Whether --startup may turn a mesh proxy into a native sidecar: auto (from Kubernetes 1.33), true or false
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    startup_native_sidecars: Support,
    /// Add this pull secret to each pod that --startup gives the hook; repeat the flag for several
    #[arg(long, value_name = "NAME")]
    startup_pull_secret: Vec<String>,
}

pub async fn start(options: &Options, context: &Context) -> anyhow::Result<Option<Module>> {
    if !options.startup {
        return Ok(None);
    }
    let editor = Arc::new(Editor {
        image: HookImage { image: context.hook_image.clone(), pull_policy: context.hook_pull_policy.clone() },
        native_sidecars: options.startup_native_sidecars.settle(&context.client).await,
        pull_secrets: options.startup_pull_secret.clone(),
    });
    let reporter = Reporter::new(context, editor.clone());
    let route = Router::new().route("/admit/startup", post(admit));
    Ok(Some(Module {
        name: "startup",
        webhooks: route.layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES)).with_state(editor),
        watches: None,
        controller: Some(Box::new(move || reporter.clone().run().boxed())),
    }))
}

async fn admit(State(editor): State<Arc<Editor>>, Json(review): Json<Value>) -> Json<Value> {
    let request = &review["request"];
    let (pod, problems) = (request["operation"] == "CREATE").then(|| editor.edit(&request["object"])).unzip();
    allow(request, pod, problems.unwrap_or_default())
}

struct Editor {
    image: HookImage,
    native_sidecars: bool,
    pull_secrets: Vec<String>,
}

impl Editor {
    /// Returns the pod with its annotations applied, and what could not be applied. A second pass changes nothing.
    fn edit(&self, pod: &Value) -> (Value, Vec<String>) {
        let ((settings, mut problems), mut pod) = (Settings::read(pod), pod.clone());
        if !settings.waits() && !settings.detach {
            return (pod, problems);
        }
        if !can_take_hook(&pod) {
            return (
                pod,
                vec!["wait-for and post-start are ignored in Windows pods and static pods; remove them".into()],
            );
        }
        if settings.detach && detach::apply(&mut pod, settings.timeout) {
            self.image.install(&mut pod, None);
        }
        if settings.waits() {
            problems.extend(waits::apply(&mut pod, &settings, &self.image, self.native_sidecars).err());
        }
        add_pull_secrets(&mut pod, &self.pull_secrets);
        arrange(&mut pod);
        (pod, problems)
    }
}

#[cfg(test)]
mod tests;
