//! Building blocks for controllers: caches that watches keep up to date, and backoff for work that failed.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::cluster::name_of;
use crate::drain::model::Name;
use crate::lifecycle::Work;
use crate::session::time::Time;

/// A controller makes a pass at least this often, to catch what changes only with time.
const TICK: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// The time limit of one API request, so that a request that hangs does not hold up the others.
const PATIENCE: Duration = Duration::from_secs(10);

type Objects<T> = BTreeMap<Name, Arc<T>>;

/// The watched objects that a controller cares about, each reduced to the fields that it needs.
pub struct Cache<T> {
    objects: Arc<Mutex<Option<Objects<T>>>>,
    changed: Arc<Notify>,
}

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    pub fn new(changed: &Arc<Notify>) -> Self {
        Self { objects: Arc::default(), changed: changed.clone() }
    }

    /// `None` until the watch has finished its first list.
    pub fn all(&self) -> Option<Vec<Arc<T>>> {
        Some(self.objects.lock().as_ref()?.values().cloned().collect())
    }

    /// Returns the task that keeps this cache up to date. The task retries after any error.
    pub fn follow<K>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        read: impl Fn(&K) -> Option<T> + Send + 'static,
    ) -> Work
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let cache = Self { objects: self.objects.clone(), changed: self.changed.clone() };
        let keep = async move {
            let url = api.resource_url().to_owned();
            let (mut events, mut listing) = (watcher(api, config).boxed(), Objects::new());
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => listing.clear(),
                    Ok(Event::InitApply(object)) => {
                        listing.extend(read(&object).map(|it| (name_of(&object), it.into())))
                    }
                    Ok(Event::InitDone) => {
                        *cache.objects.lock() = Some(std::mem::take(&mut listing));
                        cache.changed.notify_one();
                    }
                    Ok(Event::Apply(object)) => cache.set(name_of(&object), read(&object)),
                    Ok(Event::Delete(object)) => cache.set(name_of(&object), None),
                    Err(error) => {
                        tracing::warn!("the watch on {url} failed, and is tried again: {error}");
                        tokio::time::sleep(TICK).await;
                    }
                }
            }
            Ok(())
        };
        keep.boxed()
    }

    fn set(&self, name: Name, new: Option<T>) {
        let mut objects = self.objects.lock();
        let Some(objects) = objects.as_mut().filter(|all| all.get(&name).map(Arc::as_ref) != new.as_ref()) else {
            return;
        };
        match new {
            Some(new) => objects.insert(name, new.into()),
            None => objects.remove(&name),
        };
        self.changed.notify_one();
    }
}

/// When each object, by UID, may be tried again.
#[derive(Default)]
pub struct Retries(BTreeMap<String, (Time, Duration)>);

impl Retries {
    pub fn is_due(&self, uid: &str, now: Time) -> bool {
        self.0.get(uid).is_none_or(|(due, _)| *due <= now)
    }

    pub fn postpone(&mut self, uid: &str, until: Time) {
        self.0.insert(uid.into(), (until, Duration::ZERO));
    }

    /// Logs a failure and puts the next try off, for longer each time.
    pub fn failed(&mut self, uid: &str, what: impl std::fmt::Display, error: &anyhow::Error, now: Time) {
        tracing::warn!("cannot {what}, and tries again: {error:#}");
        // An entry that was not renewed belongs to an object that has recovered or gone.
        self.0.retain(|_, (due, _)| now.since(*due) < SLOWEST_RETRY * 3);
        let pause = self.0.get(uid).map_or(Duration::ZERO, |(_, last)| *last * 2).clamp(FIRST_RETRY, SLOWEST_RETRY);
        self.0.insert(uid.into(), (now + pause, pause));
    }
}

/// Zeroes these gauges when the replica stops leading, so that they can be summed over all replicas.
pub struct WhileLeading<'a>(pub &'a [Gauge]);

impl Drop for WhileLeading<'_> {
    fn drop(&mut self) {
        for gauge in self.0 {
            gauge.set(0);
        }
    }
}

/// Returns when a cache has changed, or after a tick.
pub async fn next_pass(changed: &Notify) {
    let _ = tokio::time::timeout(TICK, changed.notified()).await;
}

pub async fn patiently<T>(work: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let answer = tokio::time::timeout(PATIENCE, work).await;
    answer.map_err(|_| anyhow::anyhow!("the API server did not answer"))?.map_err(crate::cluster::plain)
}

/// Runs all of `work` until one task ends. Dropping the future stops them all.
pub async fn together(work: Vec<Work>) -> anyhow::Result<()> {
    let mut tasks = tokio::task::JoinSet::from_iter(work);
    match tasks.join_next().await {
        Some(ended) => ended?,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_retried_ever_more_slowly_and_holds_up_no_other() {
        let (mut retries, mut now, mut pauses) = (Retries::default(), Time(0), Vec::new());
        for _ in 0..8 {
            retries.failed("a", "write", &anyhow::anyhow!("refused"), now);
            assert!(retries.is_due("b", now));
            let due = (now.0..).step_by(250).map(Time).find(|at| retries.is_due("a", *at)).unwrap();
            pauses.push(due.since(now).as_millis());
            now = due;
        }
        assert_eq!(pauses, [250, 500, 1000, 2000, 4000, 8000, 10_000, 10_000]);
    }
}
