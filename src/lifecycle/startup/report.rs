//! Publishes an Event on a new pod whose annotations have no effect. The webhook's warnings are not enough, since they
//! go to the pod's creator, which is usually a controller.

use std::collections::HashSet;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::WatchStreamExt;
use kube::runtime::events::EventType;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use prometheus_client::metrics::counter::Counter;
use serde_json::{Value, json};

use super::Editor;
use super::detach::is_detached;
use super::settings::{POST_START, Settings, WAIT_FOR};
use super::waits::is_wait;
use crate::cluster::events::Events;
use crate::cluster::inject::mesh::sidecar_proxy;
use crate::cluster::inject::raw::all_containers;
use crate::cluster::reasons;
use crate::lifecycle::Context;

#[derive(Clone)]
pub struct Reporter {
    client: Client,
    events: Events,
    editor: Arc<Editor>,
    missed: Counter,
}

impl Reporter {
    pub fn new(context: &Context, editor: Arc<Editor>) -> Self {
        let missed = Counter::default();
        let help = "Pods with wait-for or post-start that the webhook did not change";
        context.metrics.lock().register("startup_pods_missed", help, missed.clone());
        Self { client: context.client.clone(), events: context.events.clone(), editor, missed }
    }

    pub async fn run(self) -> anyhow::Result<()> {
        // Every pod begins as Pending, and the watch reports it as deleted when it moves on.
        let pending = watcher::Config::default().fields("status.phase=Pending");
        let mut changes = watcher(Api::<Pod>::all(self.client.clone()), pending).default_backoff().boxed();
        let (mut seen, mut before_relist) = (HashSet::new(), HashSet::new());
        while let Some(change) = changes.next().await {
            match change {
                Ok(Event::Init) => before_relist.extend(seen.drain()),
                Ok(Event::InitDone) => before_relist.clear(),
                Ok(Event::Delete(pod)) => _ = seen.remove(&pod.uid()),
                Ok(Event::InitApply(pod) | Event::Apply(pod)) => {
                    let annotated = [WAIT_FOR, POST_START].iter().any(|key| pod.annotations().contains_key(*key));
                    if annotated && seen.insert(pod.uid()) && !before_relist.contains(&pod.uid()) {
                        self.report(&pod);
                    }
                }
                Err(error) => tracing::warn!("the watch of the startup module failed, and is tried again: {error}"),
            }
        }
        Ok(())
    }

    fn report(&self, pod: &Pod) {
        for (reason, note) in findings(&self.editor, &json!(pod)) {
            self.missed.inc_by((reason == reasons::STARTUP_NOT_APPLIED).into());
            self.events.publish(pod.object_ref(&()), EventType::Warning, "Start", reason, &note);
        }
    }
}

/// The Events for a pod as it was admitted.
pub fn findings(editor: &Editor, pod: &Value) -> Vec<(&'static str, String)> {
    let (wanted, mut problems) = editor.edit(pod);
    if Settings::read(pod).0.proxy && sidecar_proxy(pod).is_none() {
        problems.push(format!(
            "annotation {WAIT_FOR}: the pod has no sidecar proxy to wait for; check that it is injected, or remove proxy"
        ));
    }
    let changes = |pod| (all_containers(pod).any(is_wait), all_containers(pod).any(is_detached));
    let missed = (changes(pod) != changes(&wanted)).then(|| {
        let note = "The pod starts as it would without wait-for and post-start: drainkeeper's webhook was down when it was \
                    made, or its namespace is in webhook.excludedNamespaces. Make the pod again";
        (reasons::STARTUP_NOT_APPLIED, note.into())
    });
    (!problems.is_empty()).then(|| (reasons::BAD_SETTING, problems.join(". "))).into_iter().chain(missed).collect()
}
