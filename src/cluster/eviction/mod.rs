//! Evictions: keeps autoscalers from cutting a drain short, and shortens a drain for a node upgrade that will not wait.

pub(crate) mod mark;
#[cfg(test)]
mod tests;
pub(crate) mod webhook;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use self::mark::Mark;
use super::index::Index;
use super::pod::PodInfo;
use crate::drain::fleet::Fleet;
use crate::drain::model::Deletion;
use crate::drain::state::Cause;
use crate::session::time::Time;

/// What a pod says about its eviction.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EvictionInfo {
    mark: Mark,
    /// The pod's whole grace period, which includes the longest drain.
    grace_seconds: i64,
    evicted_at: Option<Time>,
}

impl From<&Pod> for EvictionInfo {
    fn from(pod: &Pod) -> Self {
        // Preemption and taints set this condition with other reasons, and a plain delete does not set it.
        let eviction = pod.status.iter().flat_map(|status| status.conditions.iter().flatten()).find(|condition| {
            condition.type_ == "DisruptionTarget"
                && condition.status == "True"
                && condition.reason.as_deref() == Some("EvictionByEvictionAPI")
        });
        Self {
            mark: Mark::read(pod.annotations()),
            grace_seconds: pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds).unwrap_or(0),
            evicted_at: eviction.and_then(|condition| Some(condition.last_transition_time.as_ref()?.0.into())),
        }
    }
}

/// The pod's deletion, brought forward by `max-eviction-drain`. Of several Services' limits, the longest counts.
///
/// The limit is applied to `kill_at`, since the fleet sets a drain's deadline to `kill_at` minus the pod's own grace
/// period.
pub(super) fn limited_deletion(info: &PodInfo, index: &Index, fleet: &Fleet) -> Option<Deletion> {
    let (deletion, pod) = (info.deletion?, fleet.pod(&info.uid));
    // After the release, `kill_at` only tells operators when the kubelet will kill the pod.
    let is_over: bool =
        pod.and_then(|pod| pod.drain()).is_some_and(|it| it.cause == Cause::Deleted && it.release.is_some());
    let (Some(evicted_at), Some(hook), false) = (info.eviction.evicted_at, info.hook, is_over) else {
        return Some(deletion);
    };
    // Ask both the index and the fleet: a new pod is not in the fleet yet, and only the fleet still links a pod to a
    // Service that has stopped selecting it.
    let selecting = index.managed_for(&info.name.namespace, &info.labels).map(|(_, settings)| settings);
    let holding = pod.into_iter().flat_map(|pod| fleet.services_of(pod)).map(|service| &service.spec.settings);
    let limit = selecting.chain(holding).filter_map(|settings| settings.max_eviction_drain()).max();
    let kill_at: Time = limit.map_or(deletion.kill_at, |limit| evicted_at + limit + hook.own_grace());
    Some(Deletion { kill_at: kill_at.min(deletion.kill_at) })
}
