//! Picks the one replica that writes to Kubernetes.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{US, is_status};

const TERM: Duration = Duration::from_secs(10);
/// A leader that has failed to renew for this long stops leading, before another replica may take over.
const GIVE_UP: Duration = Duration::from_secs(7);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Whether this replica leads. While it does, the value is the last moment at which the previous leader is known to
/// have led.
#[derive(Clone)]
pub struct Leadership(watch::Receiver<Option<Instant>>);

impl Leadership {
    pub fn since(&self) -> Option<Instant> {
        *self.0.borrow()
    }

    pub async fn until(&mut self, leads: bool) {
        if self.0.wait_for(|since| since.is_some() == leads).await.is_err() {
            std::future::pending().await
        }
    }

    /// Runs `work` each time that this replica becomes the leader, and drops it when the replica stops leading.
    pub async fn run<F>(mut self, work: impl Fn() -> F) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        loop {
            self.until(true).await;
            tokio::select! {
                result = work() => return result,
                () = self.until(false) => {}
            }
        }
    }
}

/// Returns the task that competes for the Lease as `name`, and gives it up once `closing` is cancelled. The task
/// creates the Lease, since Argo CD would leave that kind out of the chart. The Lease is deleted with `owner`.
pub fn stand(
    client: Client,
    name: String,
    owner: Option<OwnerReference>,
    closing: CancellationToken,
) -> (Leadership, impl Future<Output = anyhow::Result<()>>) {
    stand_for(US, client, name, owner, closing)
}

/// As `stand`, for the Lease of this name.
pub(crate) fn stand_for(
    lease: &'static str,
    client: Client,
    name: String,
    owner: Option<OwnerReference>,
    closing: CancellationToken,
) -> (Leadership, impl Future<Output = anyhow::Result<()>>) {
    let (leading, leadership) = watch::channel(None);
    let mut candidate =
        Candidate { leases: Api::default_namespaced(client), lease, name, owner, seen: None, changed: Instant::now() };
    let task = async move {
        let mut renewed = Instant::now();
        while !closing.is_cancelled() {
            let (asked, led) = (Instant::now(), leading.borrow().is_some());
            let before = candidate.changed;
            let leads = match timeout(RENEW_EVERY, candidate.claim()).await {
                Ok(Ok(won)) => {
                    renewed = asked;
                    won
                }
                Ok(Err(error)) if !is_status(&error, 409) => {
                    tracing::warn!("cannot renew the Lease {lease}, and tries again: {error}");
                    led && renewed.elapsed() + RENEW_EVERY < GIVE_UP
                }
                _ => led && renewed.elapsed() + RENEW_EVERY < GIVE_UP,
            };
            if leads != led {
                tracing::info!("this replica {}", if leads { "leads" } else { "no longer leads" });
                leading.send_replace(leads.then_some(before));
            }
            closing.run_until_cancelled(sleep(if leads { RENEW_EVERY } else { LOOK_EVERY })).await;
        }
        leading.send_replace(None);
        let _ = timeout(RENEW_EVERY, candidate.resign()).await;
        std::future::pending().await
    };
    (Leadership(leadership), task)
}

struct Candidate {
    leases: Api<Lease>,
    lease: &'static str,
    name: String,
    owner: Option<OwnerReference>,
    seen: Option<LeaseSpec>,
    /// When another holder last renewed, by our own clock, since theirs may differ.
    changed: Instant,
}

impl Candidate {
    async fn claim(&mut self) -> kube::Result<bool> {
        let mut lease = match self.leases.get_opt(self.lease).await? {
            Some(lease) => lease,
            None => {
                let owner_references = Some(Vec::from_iter(self.owner.clone()));
                let metadata = ObjectMeta { name: Some(self.lease.into()), owner_references, ..Default::default() };
                self.leases.create(&PostParams::default(), &Lease { metadata, spec: None }).await?
            }
        };
        let spec = lease.spec.get_or_insert_default();
        let holder = spec.holder_identity.as_deref().unwrap_or_default();
        if !holder.is_empty() && holder != self.name {
            if self.seen.as_ref() != Some(spec) {
                (self.seen, self.changed) = (Some(spec.clone()), Instant::now());
            }
            if self.changed.elapsed() < TERM {
                return Ok(false);
            }
        }
        spec.holder_identity = Some(self.name.clone());
        spec.lease_duration_seconds = Some(TERM.as_secs() as i32);
        spec.renew_time = Some(MicroTime(jiff::Timestamp::now()));
        self.leases.replace(self.lease, &PostParams::default(), &lease).await.map(|_| true)
    }

    async fn resign(&self) -> kube::Result<()> {
        let mut lease = self.leases.get(self.lease).await?;
        if lease.spec.get_or_insert_default().holder_identity.take_if(|holder| *holder == self.name).is_some() {
            self.leases.replace(self.lease, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }
}
