//! Watches stopped owners. It reports each stop in Events up to the top-level owner, and clears a stop whose template
//! has been replaced.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use kube::runtime::events::EventType::{Normal, Warning};
use kube::runtime::watcher::Config;
use tokio::sync::Notify;

use super::owner::{Kind, Owner, ROLLOUT};
use super::{Guard, STOPPED, workloads};
use crate::cluster::reasons;
use crate::lifecycle::Work;
use crate::lifecycle::follow::{Cache, Retries, WhileLeading, next_pass};
use crate::session::time::Time;
use crate::store::keeper::now;

/// By default Events last an hour, and a stop may last longer.
const REMIND_AFTER: Duration = Duration::from_secs(45 * 60);
/// Stops are also rechecked on a timer, since a Deployment that is scaled to zero can change its template without
/// changing the stopped ReplicaSet.
const RECHECK_AFTER: Duration = Duration::from_secs(60);

struct Followed {
    owner: Arc<Owner>,
    checked: Time,
    /// When the announced stop began, and when it was last announced.
    told: Option<(Time, Time)>,
}

pub fn work(guard: &Arc<Guard>) -> Vec<Work> {
    let changed = Arc::new(Notify::new());
    let caches = Kind::ALL.map(|_| Cache::new(&changed));
    let watch = |(kind, cache): (Kind, &Cache<Owner>)| {
        let api = workloads::api(&guard.client, kind, None);
        cache.follow(api, Config::default().labels(STOPPED), move |object| Owner::read(kind, object))
    };
    let mut work: Vec<_> = Kind::ALL.into_iter().zip(&caches).map(watch).collect();
    work.push(keep(guard.clone(), caches, changed).boxed());
    work
}

async fn keep(guard: Arc<Guard>, caches: [Cache<Owner>; 5], changed: Arc<Notify>) -> anyhow::Result<()> {
    let _leading = WhileLeading(std::slice::from_ref(&guard.metrics.workloads));
    let (mut followed, mut retries) = (BTreeMap::<String, Followed>::new(), Retries::default());
    loop {
        next_pass(&changed).await;
        let owners: Vec<_> = caches.iter().filter_map(Cache::all).flatten().collect();
        guard.metrics.workloads.set(owners.iter().filter(|owner| owner.stop().is_some()).count() as i64);
        let mut before = std::mem::take(&mut followed);
        for owner in owners {
            let mut entry =
                before.remove(&owner.uid).unwrap_or(Followed { owner: owner.clone(), checked: Time(0), told: None });
            if (entry.owner != owner || now().since(entry.checked) >= RECHECK_AFTER)
                && retries.is_due(&owner.uid, now())
            {
                match review(&guard, &owner, &mut entry.told).await {
                    Ok(()) => (entry.owner, entry.checked) = (owner.clone(), now()),
                    Err(error) => {
                        retries.failed(&owner.uid, format_args!("review the stop of {}", owner.name), &error, now())
                    }
                }
            }
            followed.insert(owner.uid.clone(), entry);
        }
        // An owner that has left the watch was either resumed or deleted.
        for Followed { owner, .. } in before.into_values().filter(|entry| entry.told.is_some()) {
            if let Ok(Some(owner)) = workloads::read(&guard.client, &owner.name.namespace, &owner.as_reference()).await
            {
                let objects = workloads::lineage(&guard.client, &owner).await;
                guard.tell(objects, Normal, reasons::RESUMED, &format!("{} is no longer stopped", owner.workload()));
            }
        }
    }
}

async fn review(guard: &Guard, owner: &Owner, told: &mut Option<(Time, Time)>) -> anyhow::Result<()> {
    let is_superseded = match &owner.idle_at_rollout {
        Some(own) => {
            let latest = workloads::parent(&guard.client, owner).await?.and_then(|it| it.annotations?.remove(ROLLOUT));
            latest.is_some_and(|latest| latest != *own)
        }
        None => false,
    };
    let Some(stop) = owner.stop().filter(|_| !is_superseded) else {
        let mut lift = owner.lift();
        // Guard the patch, since a pod of the new template may have stopped the owner after we read it.
        lift["metadata"]["resourceVersion"] = owner.version.as_str().into();
        return workloads::patch(&guard.client, owner, &lift).await;
    };
    if !guard.dry_run && told.is_none_or(|(since, at)| since != stop.since || now().since(at) >= REMIND_AFTER) {
        guard.tell(
            workloads::lineage(&guard.client, owner).await,
            Warning,
            reasons::RESTARTS_STOPPED,
            &owner.explain(stop),
        );
        *told = Some((stop.since, now()));
    }
    Ok(())
}
