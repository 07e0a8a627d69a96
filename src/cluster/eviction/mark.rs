//! Marks a pod while its drain is held, so that cluster-autoscaler leaves its node alone.
//!
//! The autoscaler would evict the terminating pod again, with a shorter grace period that counts from the first delete.
//! Pods that merely have sessions are not marked, or a busy Service would keep its nodes for ever.

use std::time::Duration;

use futures::StreamExt;
use kube::Client;

use crate::cluster::Labels;
use crate::cluster::annotation::SharedAnnotation;
use crate::cluster::index::SharedIndex;
use crate::cluster::pod::PodInfo;
use crate::cluster::scan::{Scan, Scanner};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::drain::state::Phase;
use crate::session::time::Time;
use crate::store::keeper::Keeper;

pub(in crate::cluster) const SAFE_TO_EVICT: SharedAnnotation =
    SharedAnnotation { key: "cluster-autoscaler.kubernetes.io/safe-to-evict", copy: "drainkeeper.io/safe-to-evict" };

const ROUND: Duration = Duration::from_secs(2);
const WRITES_AT_ONCE: usize = 8;
/// A drain that began with no session is marked only after this long. Most are over by then, which saves two writes.
const SHORT_DRAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cluster) enum Mark {
    Unset,
    Ours,
    Theirs,
}

impl Mark {
    pub(in crate::cluster) fn read(annotations: &Labels) -> Self {
        match SAFE_TO_EVICT.ours(annotations) {
            Some(_) => Self::Ours,
            None if annotations.contains_key(SAFE_TO_EVICT.key) => Self::Theirs,
            None => Self::Unset,
        }
    }

    fn value(self) -> Option<&'static str> {
        (self == Self::Ours).then_some("false")
    }
}

/// The mark that the pod should have, if that is not the one that it has.
pub(super) fn change(info: &PodInfo, fleet: &Fleet, now: Time) -> Option<Mark> {
    let drain = fleet.pod(&info.uid).and_then(|pod| pod.drain()).filter(|drain| drain.phase() == Phase::Draining);
    let is_held: bool = drain.is_some_and(|drain| drain.sessions_at_start > 0 || now >= drain.started + SHORT_DRAIN);
    match info.eviction.mark {
        Mark::Unset if is_held => Some(Mark::Ours),
        Mark::Ours if drain.is_none() => Some(Mark::Unset),
        _ => None,
    }
}

pub(crate) async fn run(client: Client, index: SharedIndex, keeper: Keeper) -> anyhow::Result<()> {
    let mut scanner = Scanner::new(index, keeper, ROUND);
    loop {
        let scan: Scan<(Name, Mark, Mark)> = scanner
            .next(|info, fleet, now| change(info, fleet, now).map(|to| (info.name.clone(), info.eviction.mark, to)))
            .await;
        let (Scan::Round(writes) | Scan::Changed(writes)) = scan;
        let writes = futures::stream::iter(writes);
        writes.for_each_concurrent(WRITES_AT_ONCE, |(pod, from, to)| write(&client, pod, from, to)).await;
    }
}

async fn write(client: &Client, pod: Name, from: Mark, to: Mark) {
    if let Err(error) = SAFE_TO_EVICT.swap(client, &pod, from.value(), to.value()).await {
        tracing::warn!("cannot change the annotation {} of pod {pod}: {error:#}", SAFE_TO_EVICT.key);
    }
}
