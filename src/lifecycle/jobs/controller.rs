//! Asks the sidecars that are not native to quit, in pods whose work is done.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::events::EventType;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use serde_json::json;

use super::attempts::{Attempts, Outcome, Report};
use super::sidecars::Endpoint;
use super::sidecars::{self, Sidecar};
use super::{Choice, LABEL, work};
use crate::cluster::events::Events;
use crate::cluster::port_forward::{self, Call};
use crate::cluster::reasons;
use crate::cluster::{name_of, plain};
use crate::lifecycle::Context;
use crate::session::time::Time;
use crate::store::keeper::now;

const UNFINISHED: &str = "spec.restartPolicy!=Always,status.phase!=Succeeded,status.phase!=Failed";
/// How many pods are handled at a time, so that a backlog of stuck pods does not flood the API server.
const CONCURRENCY: u16 = 16;
const QUIT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(5);
const SWEEP: Duration = Duration::from_secs(60);

pub struct Finisher {
    client: Client,
    events: Events,
    quit: Counter,
    not_stopped: Counter,
    /// By the pod's UID.
    notes: Mutex<HashMap<String, Notes>>,
}

#[derive(Default)]
struct Notes {
    problems_told: bool,
    attempts: HashMap<String, Attempts>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Failure(anyhow::Error);

impl Finisher {
    pub fn new(context: &Context) -> Self {
        let (quit, not_stopped) = (Counter::default(), Counter::default());
        let mut metrics = context.metrics.lock();
        metrics.register("jobs_sidecars_quit", "Sidecars that agreed to quit when asked", quit.clone());
        metrics.register("jobs_sidecars_not_stopped", "Sidecars that keep a finished pod running", not_stopped.clone());
        Self {
            client: context.client.clone(),
            events: context.events.clone(),
            quit,
            not_stopped,
            notes: Mutex::default(),
        }
    }

    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let controller =
            Controller::new(Api::<Pod>::all(self.client.clone()), watcher::Config::default().fields(UNFINISHED));
        let (known, store) = (controller.store(), controller.store());
        let pods_of = move |namespace: Namespace| {
            let pods = store.state_filter(|pod| pod.metadata.namespace == namespace.metadata.name);
            pods.into_iter().map(|pod| ObjectRef::from_obj(&*pod))
        };
        let retry = |pod: Arc<Pod>, error: &Failure, _| {
            tracing::warn!(pod = %name_of(&*pod), "cannot look after its sidecars, and will try again: {error}");
            Action::requeue(RETRY)
        };
        let reconciling = controller
            .watches(Api::all(self.client.clone()), watcher::Config::default().labels(LABEL), pods_of)
            .with_config(controller::Config::default().concurrency(CONCURRENCY))
            .run(|pod, this| async move { this.reconcile(&pod).await.map_err(Failure) }, retry, self.clone())
            .for_each(|result| async {
                if let Err(controller::Error::QueueError(error)) = result {
                    tracing::warn!("a watch of the jobs module failed, and is tried again: {error}");
                }
            });
        let sweeping = async {
            loop {
                tokio::time::sleep(SWEEP).await;
                let mut notes = self.notes.lock();
                let uids = known.state().into_iter().filter_map(|pod| pod.uid());
                *notes = uids.filter_map(|uid| notes.remove_entry(&uid)).collect();
            }
        };
        tokio::select! {
            () = reconciling => Ok(()),
            never = sweeping => never,
        }
    }

    async fn reconcile(&self, pod: &Pod) -> anyhow::Result<Action> {
        let (name, raw) = (name_of(pod), json!(pod));
        let (sidecars, mut problems) = sidecars::find(&raw);
        let labelled = pod.labels().contains_key(LABEL);
        let idle = work::due(&raw, sidecars).is_empty();
        if idle && problems.is_empty() && !labelled {
            return Ok(Action::await_change());
        }
        let choice = Choice::of(&self.client, &name.namespace, &raw).await?;
        match &choice {
            Choice::Off => problems.clear(),
            Choice::Bad(problem) => problems = vec![problem.clone()],
            Choice::On => {}
        }
        if !problems.is_empty() && !self.with_notes(pod, |notes| std::mem::replace(&mut notes.problems_told, true)) {
            self.say(pod, EventType::Warning, reasons::BAD_SETTING, &problems.join(". "));
        }
        if idle || choice != Choice::On {
            return Ok(Action::await_change());
        }

        // Read the pod again: a port-forward addresses it by name, and a new pod may have taken the name since the
        // watch reported it.
        let pods = Api::<Pod>::namespaced(self.client.clone(), &name.namespace);
        let fresh = tokio::time::timeout(CALL_TIMEOUT, pods.get_opt(&name.name)).await?.map_err(plain)?;
        let Some(pod) = fresh.filter(|fresh| fresh.uid() == pod.uid()) else { return Ok(Action::await_change()) };
        let raw = json!(pod);
        let due = work::due(&raw, sidecars::find(&raw).0);
        let next = futures::future::join_all(due.iter().map(|sidecar| self.stop(&pods, &pod, sidecar))).await;
        Ok(next.into_iter().min().map_or(Action::await_change(), |next| Action::requeue(next.since(now()))))
    }

    /// Asks the sidecar to quit if an attempt is due, and returns when to try again.
    async fn stop(&self, pods: &Api<Pod>, pod: &Pod, sidecar: &Sidecar) -> Time {
        let earlier = self.with_notes(pod, |notes| notes.attempts.get(&sidecar.name).copied());
        let mut attempts = earlier.unwrap_or(Attempts::new(now()));
        if now() < attempts.next {
            return attempts.next;
        }
        let on_host = pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
        let outcome = match &sidecar.quit {
            _ if on_host => Outcome::Impossible("on the node's network, its port could be another program's"),
            None => Outcome::Impossible("it has no known quit endpoint"),
            Some(endpoint) => match ask_to_quit(pods, &pod.name_any(), endpoint).await {
                Ok(()) => Outcome::Accepted,
                Err(error) => Outcome::Failed(format!("{endpoint}: {error:#}")),
            },
        };
        let name = &sidecar.name;
        match attempts.record(outcome, now()) {
            None => {}
            Some(Report::Quit) => {
                self.quit.inc();
                self.say(
                    pod,
                    EventType::Normal,
                    reasons::SIDECAR_QUIT,
                    &format!("The work is done, so {name} was told to quit"),
                );
            }
            Some(Report::NotStopped(cause)) => {
                self.not_stopped.inc();
                let fix = if on_host { "make it a native sidecar" } else { sidecar.fix };
                let note = format!("The work is done, but {name} keeps the pod running: {cause}; {fix}");
                self.say(pod, EventType::Warning, reasons::SIDECAR_NOT_STOPPED, &note);
            }
        }
        self.with_notes(pod, |notes| notes.attempts.insert(name.clone(), attempts));
        attempts.next
    }

    fn with_notes<T>(&self, pod: &Pod, edit: impl FnOnce(&mut Notes) -> T) -> T {
        edit(self.notes.lock().entry(pod.uid().unwrap_or_default()).or_default())
    }

    fn say(&self, pod: &Pod, kind: EventType, reason: &str, note: &str) {
        tracing::info!(pod = %name_of(pod), "{note}");
        self.events.publish(pod.object_ref(&()), kind, "FinishSidecars", reason, note);
    }
}

async fn ask_to_quit(pods: &Api<Pod>, pod: &str, endpoint: &Endpoint) -> anyhow::Result<()> {
    let (method, port, path) = (endpoint.method.clone(), endpoint.port, endpoint.path.as_str());
    let call = Call { method, port, path, max_body_bytes: None, timeout: QUIT_TIMEOUT };
    port_forward::send(pods, pod, &call).await.map(drop)
}
