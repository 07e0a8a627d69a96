//! `drainkeeper restart`: replaces a Deployment's pods that have no hook, and breaks no session.
//!
//! Nothing can hold such a pod once it is deleted, so it is drained first. Each pod is detached from its ReplicaSet,
//! which then makes a replacement. The old pod is drained once the replacement is ready, and deleted once it is
//! released.
//!
//! The progress is kept on the pods, so another run resumes it. `snapshot` reads, `plan` decides, and this file acts.

pub(super) mod detached;
mod plan;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};

use self::plan::{Run, Step};
use self::snapshot::Snapshot;
use super::client::{Client, Connection, explain};
use super::progress::Progress;
use super::{say, ztunnel};
use crate::cluster::pod::PodInfo;
use crate::cluster::{US, is_status, plain, unless_gone};
use crate::drain::model::Name;
use crate::drain::state::plural;
use crate::lifecycle::text::{is_plain_name, printable};
use crate::server::proto::drain::{Phase, ReleaseReason};
use crate::server::proto::{Drain, PodRequest};
use crate::session::settings::excerpt;
use crate::session::time::Time;
use crate::store::keeper::now;

const POLL: Duration = Duration::from_secs(1);
/// A restart may take hours, so it outlasts an outage of the coordinator or the API server that is shorter than this.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(120);
/// How long a quota may take to stop counting a deleted pod, or a new label to reach every replica's webhook.
const ADMISSION_LAG: Duration = Duration::from_secs(10);
const MAX_NOTE_BYTES: usize = 2000;

#[derive(clap::Args)]
pub struct Options {
    /// The Deployment, as deployment/NAME, deployment NAME or NAME
    #[arg(value_name = "WORKLOAD", required = true, num_args = 1..=2)]
    workload: Vec<String>,
    /// The Deployment's namespace [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Start without waiting until one idle-timeout after the Service was labelled; sessions that have been idle since
    /// the labelling may break
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let name: String = deployment_name(&options.workload.join("/"))?;
    let cluster: kube::Client = options.connection.require_cluster().await?;
    let namespace: &str = options.namespace.as_deref().unwrap_or(cluster.default_namespace()).trim();
    ensure!(is_plain_name(namespace), "--namespace: {} is not a name; see `kubectl get ns`", excerpt(namespace));
    let deployment = Name::new(namespace, name);

    let mut coordinator: Client = options.connection.open().await?;
    let first = Snapshot::take(&cluster, &mut coordinator, &deployment).await?;
    let mut restart = Restart {
        run: Run::new(&first, snapshot::installed_at(&cluster).await, options.now, now()),
        pods: Api::namespaced(cluster.clone(), &deployment.namespace),
        cluster,
        coordinator,
        connection: options.connection,
        deployment: deployment.clone(),
        progress: Progress::new(),
        last_note: String::new(),
        last_progress: now(),
        drains: BTreeMap::new(),
        deleted: 0,
    };
    plan::warnings(&first).iter().try_for_each(|warning| restart.note(warning))?;
    if let Some(pod) = first.pods.iter().map(PodInfo::from).find(|pod| pod.hook.is_none() && pod.deletion.is_none())
        && let Some(warning) = ztunnel::warning(&restart.cluster, &deployment.namespace, &pod.name.name).await
    {
        restart.note(&warning)?;
    }
    restart.finish().await.with_context(|| format!("Deployment {deployment}"))?;

    let Restart { progress, drains, deleted, .. } = restart;
    drop(progress);
    let lost = |drain: &Drain| u64::from(drain.sessions_lost);
    say(format_args!(
        "Every pod of Deployment {deployment} has the hook: {} replaced, {} lost.",
        plural(deleted, "pod"),
        plural(drains.values().map(lost).sum(), "session")
    ))?;
    let cut: u64 = drains.values().filter(|drain| drain.release_reason() == ReleaseReason::Deadline).map(lost).sum();
    ensure!(cut == 0, "{} outlasted the Service's max-drain; raise it before the next rollout", plural(cut, "session"));
    Ok(())
}

fn deployment_name(workload: &str) -> anyhow::Result<String> {
    let workload: String = workload.trim().to_ascii_lowercase();
    let (kind, name) = workload.split_once('/').unwrap_or(("deployment", &workload));
    let cause: &str = match kind.split('.').next().unwrap_or_default() {
        "deployment" | "deployments" | "deploy" if is_plain_name(name) => return Ok(name.into()),
        "statefulset" | "statefulsets" | "sts" => {
            "is a StatefulSet, whose pod must go before its replacement can start; for each pod, run `drainkeeper \
             drain --wait POD` and then delete it"
        }
        "rollout" | "rollouts" | "ro" => {
            "is a Rollout, whose Services would drop a pod that left its ReplicaSet; for each pod, run `drainkeeper \
             drain --wait POD` and then delete it"
        }
        _ => "is not a Deployment; write deployment/NAME, and give the namespace with -n",
    };
    bail!("{} {cause}", excerpt(&workload))
}

struct Restart {
    cluster: kube::Client,
    pods: Api<Pod>,
    coordinator: Client,
    connection: Connection,
    deployment: Name,
    run: Run,
    progress: Progress,
    last_note: String,
    last_progress: Time,
    /// The drains of the detached pods, by pod UID.
    drains: BTreeMap<String, Drain>,
    deleted: u64,
}

enum Outcome {
    Acted,
    Waiting,
    Stopped(String),
    Done,
}

impl Restart {
    async fn finish(&mut self) -> anyhow::Result<()> {
        let mut failing_since: Option<Time> = None;
        loop {
            let outcome: anyhow::Result<Outcome> = self.advance().await;
            failing_since = outcome.is_err().then(|| failing_since.unwrap_or_else(now));
            match outcome {
                Ok(Outcome::Done) => return Ok(()),
                Ok(Outcome::Stopped(why)) => bail!("{}", printable(&why, MAX_NOTE_BYTES)),
                Ok(Outcome::Acted) => {
                    self.last_progress = now();
                    continue;
                }
                Ok(Outcome::Waiting) => {}
                Err(error) if failing_since.is_some_and(|since| now() > since + OUTAGE_PATIENCE) => {
                    return Err(error.context("the restart is not finished; run it again to resume"));
                }
                Err(error) => {
                    self.note(&format!("Trying again: {error:#}"))?;
                    if let Ok(coordinator) = self.connection.open().await {
                        self.coordinator = coordinator;
                    }
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn advance(&mut self) -> anyhow::Result<Outcome> {
        let snapshot = Snapshot::take(&self.cluster, &mut self.coordinator, &self.deployment).await?;
        self.show_drains(&snapshot)?;
        // A draining or terminating pod counts as progress, since it may free the room that a replacement needs.
        if snapshot.detached().any(|pod| snapshot.drain_of(pod).is_some() || pod.metadata.deletion_timestamp.is_some())
        {
            self.last_progress = now();
        }
        match plan::next_step(&snapshot, &self.run, now()) {
            Step::Detach(pod, replica_set) => self.detach(&snapshot, pod, replica_set).await,
            Step::Drain(pod) => {
                let namespace: String = self.deployment.namespace.clone();
                let request = PodRequest { namespace, pod: pod.name_any(), ..Default::default() };
                self.coordinator.start_drain(request).await.map_err(explain)?;
                Ok(Outcome::Acted)
            }
            Step::Delete(pod) => {
                let deleted = self.pods.delete(&pod.name_any(), &only(pod)).await;
                unless_gone(deleted).with_context(|| format!("cannot delete pod {}", pod.name_any()))?;
                self.deleted += 1;
                self.note(&format!("Deleted pod {}.", pod.name_any()))?;
                Ok(Outcome::Acted)
            }
            Step::Wait(why) => {
                self.last_progress = now();
                self.note(&why).map(|()| Outcome::Waiting)
            }
            Step::Blocked { why, patience } => self.wait_or_stop(&snapshot, &why, patience),
            Step::Done => Ok(Outcome::Done),
        }
    }

    async fn detach(&mut self, snapshot: &Snapshot, pod: &Pod, replica_set: &ReplicaSet) -> anyhow::Result<Outcome> {
        let name: String = pod.name_any();
        let forbidden = |error: kube::Error| Outcome::Stopped(format!("{}; ask for that right", plain(error)));
        // Check the right to delete first: a detached pod must be deleted in the end, and the coordinator has no such
        // right.
        match self.pods.delete(&name, &only(pod).dry_run()).await {
            Err(error) if is_status(&error, 403) => return Ok(forbidden(error)),
            other => unless_gone(other)?,
        }
        if let Some(why) = self.try_replacement(replica_set).await {
            return self.wait_or_stop(snapshot, &why, plan::patience_with_refusal(snapshot).max(ADMISSION_LAG));
        }
        let params = PatchParams { field_manager: Some(US.into()), ..Default::default() };
        match self.pods.patch(&name, &params, &Patch::Merge(detached::patch(pod, &snapshot.deployment))).await {
            Ok(_) => {
                self.note(&format!("Replacing pod {name}. If this is interrupted, run it again to resume."))?;
                Ok(Outcome::Acted)
            }
            // The pod has changed since the snapshot.
            Err(error) if is_status(&error, 409) || is_status(&error, 404) => Ok(Outcome::Waiting),
            Err(error) if is_status(&error, 403) => Ok(forbidden(error)),
            Err(error) => Err(plain(error)).context(format!("cannot detach pod {name}")),
        }
    }

    /// What a dry run shows to be wrong with the ReplicaSet's next pod.
    async fn try_replacement(&self, replica_set: &ReplicaSet) -> Option<String> {
        let template = replica_set.spec.template.clone()?;
        let mut pod = Pod { metadata: template.metadata?, spec: template.spec, status: None };
        (pod.metadata.name, pod.metadata.generate_name) = (None, Some(format!("{}-", replica_set.name_any())));
        match self.pods.create(&PostParams { dry_run: true, ..Default::default() }, &pod).await {
            Ok(made) => PodInfo::from(&made).hook.is_none().then(|| format!("a new pod {}", plan::WITHOUT_HOOK)),
            Err(kube::Error::Api(status)) => {
                // Only a quota's refusal counts. Any other may apply to this caller alone, and not to the ReplicaSet.
                let (_, quota) = status.message.split_once("exceeded quota: ")?;
                Some(format!("a replacement would exceed the ResourceQuota {quota}; make room for one more pod"))
            }
            Err(_) => None,
        }
    }

    fn wait_or_stop(&mut self, snapshot: &Snapshot, why: &str, patience: Duration) -> anyhow::Result<Outcome> {
        let is_draining = |pod: &Pod| snapshot.drain_of(pod).is_some() && pod.metadata.deletion_timestamp.is_none();
        if now() < self.last_progress + patience || snapshot.detached().any(is_draining) {
            return self.note(&format!("Waiting: {why}.")).map(|()| Outcome::Waiting);
        }
        let serving: Vec<String> = snapshot.undrained().map(ResourceExt::name_any).collect();
        Ok(Outcome::Stopped(if serving.is_empty() {
            why.into()
        } else {
            format!("{why}. Still serving, outside the ReplicaSet: {}. Run this again to resume", serving.join(", "))
        }))
    }

    /// Shows the drains, each frozen at its release. Deleting the pod then starts a second, empty drain, which is not
    /// shown.
    fn show_drains(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        let unfinished: BTreeMap<String, Drain> =
            self.drains.extract_if(.., |_, shown| shown.phase() == Phase::Draining).collect();
        let running = snapshot.detached().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        // Keep following a pod that someone else deleted in mid-drain, so that its lost sessions are counted too.
        let continued = snapshot.drains.iter().filter(|drain| unfinished.contains_key(&drain.pod_uid));
        for drain in running.filter_map(|pod| snapshot.drain_of(pod)).chain(continued) {
            self.drains.insert(drain.pod_uid.clone(), drain.clone());
        }
        if self.drains.is_empty() {
            return Ok(());
        }
        self.progress.show(&Vec::from_iter(self.drains.values().cloned()), now())
    }

    /// Prints `text`, unless it repeats the last note.
    fn note(&mut self, text: &str) -> anyhow::Result<()> {
        if self.last_note == text {
            return Ok(());
        }
        self.last_note = text.into();
        self.progress.note(&printable(text, MAX_NOTE_BYTES))
    }
}

/// Parameters that delete only this pod, and not another that has taken its name.
fn only(pod: &Pod) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None })
}
