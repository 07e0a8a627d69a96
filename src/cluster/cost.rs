//! Orders a scale-down through Kubernetes' pod deletion cost: drained pods first, then those with the fewest sessions.

use std::collections::HashMap;
use std::time::Duration;

use kube::Client;

use super::Labels;
use super::annotation::SharedAnnotation;
use super::index::SharedIndex;
use super::pod::PodInfo;
use super::scan::{Scan, Scanner};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::drain::state::Cause;
use crate::session::id::PodUid;
use crate::session::time::Time;
use crate::store::keeper::{Keeper, now};

const COST: SharedAnnotation =
    SharedAnnotation { key: "controller.kubernetes.io/pod-deletion-cost", copy: "drainkeeper.io/deletion-cost" };

/// These limits keep writes few, since every write to a pod wakes every controller that watches pods.
const ROUND: Duration = Duration::from_secs(2);
const WRITES_PER_ROUND: usize = 20;
const REST_PER_POD: Duration = Duration::from_secs(10);
/// How long a pod's last write is remembered, to put pods that have waited longer ahead of it.
const REMEMBER_WRITES: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    Unset,
    /// The annotation's signed number, in two's complement.
    Ours(u64),
    Theirs,
}

impl Cost {
    /// The cost of a drained pod: -1, just below an unset cost. With a far lower one, Karpenter would ignore the pod
    /// and treat its node as empty.
    const DRAINED: Self = Self::Ours((-1_i64).cast_unsigned());

    pub fn read(annotations: &Labels) -> Self {
        match COST.ours(annotations).and_then(|cost| cost.parse::<i64>().ok()) {
            Some(cost) => Self::Ours(cost.cast_unsigned()),
            None if annotations.contains_key(COST.key) => Self::Theirs,
            None => Self::Unset,
        }
    }

    /// The cost that a pod should have.
    fn wanted(info: &PodInfo, fleet: &Fleet) -> Self {
        match fleet.pod(&info.uid).filter(|pod| !pod.spec().services.is_empty()) {
            Some(pod) if pod.drain().is_some_and(|drain| drain.cause == Cause::Operator) => Self::DRAINED,
            Some(pod) if info.hook.is_some() => Self::Ours(fleet.sessions_on(pod)),
            _ => Self::Unset,
        }
    }

    fn is_worth_changing_to(self, wanted: Self) -> bool {
        match (self, wanted) {
            (Self::Theirs, _) | (Self::Unset, Self::Ours(0)) => false,
            (Self::DRAINED, _) | (_, Self::DRAINED) => self != wanted,
            // A change of a tenth or less would reorder only pods that are nearly equal.
            (Self::Ours(cost), Self::Ours(sessions)) => cost.abs_diff(sessions) > cost / 10,
            _ => self != wanted,
        }
    }

    fn value(self) -> Option<String> {
        if let Self::Ours(cost) = self { Some(cost.cast_signed().to_string()) } else { None }
    }
}

struct Write {
    uid: PodUid,
    pod: Name,
    from: Cost,
    to: Cost,
}

impl Write {
    fn needed(info: &PodInfo, fleet: &Fleet) -> Option<Self> {
        let from: Cost = info.cost.filter(|_| info.deletion.is_none())?;
        let to: Cost = Cost::wanted(info, fleet);
        from.is_worth_changing_to(to).then(|| Self { uid: info.uid.clone(), pod: info.name.clone(), from, to })
    }

    /// A change to or from `DRAINED` cannot wait, since the operator may scale the workload right after a drain or
    /// undrain.
    fn is_urgent(&self) -> bool {
        self.from == Cost::DRAINED || self.to == Cost::DRAINED
    }
}

pub async fn run(client: Client, index: SharedIndex, keeper: Keeper) -> anyhow::Result<()> {
    let mut scanner = Scanner::new(index, keeper, ROUND);
    let mut written: HashMap<PodUid, Time> = HashMap::new();
    loop {
        let scan: Scan<Write> = scanner.next(|info, fleet, _| Write::needed(info, fleet)).await;
        for Write { uid, pod, from, to } in due(scan, &mut written, now()) {
            written.insert(uid, now());
            if let Err(error) = COST.swap(&client, &pod, from.value().as_deref(), to.value().as_deref()).await {
                tracing::warn!("cannot set the deletion cost of pod {pod}: {error:#}");
            }
        }
    }
}

pub async fn remove_all(client: &Client) -> anyhow::Result<()> {
    COST.remove_all(client).await
}

/// The writes to make now, given when each pod was last written to.
fn due(scan: Scan<Write>, written: &mut HashMap<PodUid, Time>, now: Time) -> Vec<Write> {
    match scan {
        Scan::Changed(writes) => writes.into_iter().filter(Write::is_urgent).collect(),
        Scan::Round(mut writes) => {
            written.retain(|_, at| now < *at + REMEMBER_WRITES);
            let last_written = |write: &Write| written.get(&write.uid).copied();
            writes.retain(|write| write.is_urgent() || last_written(write).is_none_or(|at| now >= at + REST_PER_POD));
            writes.sort_by_key(|write| (!write.is_urgent(), last_written(write)));
            writes.truncate(WRITES_PER_ROUND);
            writes
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Cost {
        Cost::read(&pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
    }

    #[test]
    fn a_users_cost_is_never_touched() {
        assert_eq!(read(&[(COST.key, "7"), (COST.copy, "7")]), Cost::Ours(7));
        for theirs in [read(&[(COST.key, "7")]), read(&[(COST.key, "-1"), (COST.copy, "7")])] {
            assert_eq!(
                [Cost::Ours(99), Cost::Unset, Cost::DRAINED].map(|to| theirs.is_worth_changing_to(to)),
                [false; 3]
            );
        }
    }

    #[test]
    fn only_a_change_that_matters_is_written() {
        let from_unset = [Cost::Ours(0), Cost::Ours(1), Cost::Unset].map(|to| Cost::Unset.is_worth_changing_to(to));
        assert_eq!(from_unset, [false, true, false]);
        let from_a_hundred = [Cost::Ours(91), Cost::Ours(110), Cost::Ours(111), Cost::Ours(0), Cost::Unset]
            .map(|to| Cost::Ours(100).is_worth_changing_to(to));
        assert_eq!(from_a_hundred, [false, false, true, true, true]);
    }

    #[test]
    fn a_drained_pod_costs_minus_one_until_it_is_undrained() {
        assert_eq!(Cost::DRAINED.value().as_deref(), Some("-1"));
        assert_eq!(read(&[(COST.key, "-1"), (COST.copy, "-1")]), Cost::DRAINED);
        for other in [Cost::Unset, Cost::Ours(0), Cost::Ours(100)] {
            assert!(other.is_worth_changing_to(Cost::DRAINED) && Cost::DRAINED.is_worth_changing_to(other));
        }
        assert!(!Cost::DRAINED.is_worth_changing_to(Cost::DRAINED));
    }

    #[test]
    fn a_drained_pod_waits_neither_for_a_round_nor_for_other_pods() {
        let write = |uid: &str, to| Write { uid: uid.into(), pod: uid.into(), from: Cost::Ours(5), to };
        let writes = || {
            let busy = (0..30).map(|number| write(&format!("busy-{number}"), Cost::Ours(50)));
            busy.chain([write("drained", Cost::DRAINED)]).collect::<Vec<_>>()
        };
        let names = |scan| {
            let mut written = HashMap::from([("drained".into(), Time(1000)), ("busy-0".into(), Time(1000))]);
            due(scan, &mut written, Time(2000)).into_iter().map(|write| write.pod.name).collect::<Vec<_>>()
        };
        assert_eq!(names(Scan::Changed(writes())), ["drained"]);
        let round = names(Scan::Round(writes()));
        assert_eq!((round.len(), &*round[0], &*round[1]), (WRITES_PER_ROUND, "drained", "busy-1"));
    }
}
