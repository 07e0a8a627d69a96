//! When a drain begins, changes its cause or is cancelled, by the sources' word or by another replica's.

use std::time::Duration;

use crate::drain::holding::Refusal;
use crate::drain::output::PodRecord;
use crate::drain::state::{Cause, Drain, Reason, Release};
use crate::session::time::Time;

/// How long a finished drain stays in the status.
pub(in crate::drain) const HISTORY: Duration = Duration::from_secs(600);
/// The time that the hook, the kubelet and the API server get to remove a pod after its own grace.
const EXIT_SLACK: Duration = Duration::from_secs(10);

/// What should happen to a pod's drain.
pub(in crate::drain) enum Transition {
    Begin(Cause),
    Cancel,
    ChangeCause(Cause),
    Release(Release),
    /// The pod is released, and still running after its own grace period.
    Overdue,
    /// The pod is released, and no source lists it.
    Exit,
    /// The drain has been in the status for long enough.
    Forget,
}

/// What the sources' description of the pod calls for.
pub(in crate::drain) fn by_sources(pod: &PodRecord) -> Option<Transition> {
    let listed = pod.spec.services.len() > pod.left.len();
    let wanted = match (pod.spec.deletion, listed) {
        (Some(_), _) => Some(Cause::Deleted),
        (None, false) => Some(Cause::Removed),
        (None, true) => None,
    };
    match (&pod.drain, wanted) {
        (None, Some(cause)) => Some(Transition::Begin(cause)),
        (Some(drain), None) if drain.cause == Cause::Removed => Some(Transition::Cancel),
        (Some(drain), Some(cause)) if drain.cause != cause && drain.exited.is_none() => {
            // Without a hook running, that release knew nothing of raw connections. Now there is a hook to ask.
            let again = cause == Cause::Deleted && drain.release.is_some_and(|it| it.reason == Reason::SessionsEnded);
            Some(if again { Transition::Begin(cause) } else { Transition::ChangeCause(cause) })
        }
        _ => None,
    }
}

/// What time calls for once the pod is released. `changed` is when the pod last changed.
pub(in crate::drain) fn after_release(pod: &PodRecord, changed: Time, now: Time) -> Option<Transition> {
    let drain = pod.drain.as_ref()?;
    let since = drain.release?.at.max(changed);
    match drain.exited {
        Some(exited) => (now >= exited + HISTORY).then_some(Transition::Forget),
        None if drain.cause == Cause::Removed => Some(Transition::Exit),
        None => {
            let hook = pod.spec.hook.filter(|_| pod.spec.deletion.is_some() && !drain.overdue)?;
            (now > since + hook.own_grace() + EXIT_SLACK).then_some(Transition::Overdue)
        }
    }
}

/// An operator orders a drain. A pod that already has one keeps it.
pub(in crate::drain) fn order_drain(pod: &mut PodRecord, now: Time) -> Option<Transition> {
    pod.drain.is_none().then(|| stamp_order(pod, Transition::Begin(Cause::Operator), now))
}

pub(in crate::drain) fn order_cancel(pod: &mut PodRecord, now: Time) -> Result<Option<Transition>, Refusal> {
    match pod.drain.as_ref().map(|drain| drain.cause) {
        Some(Cause::Deleted) => Err(Refusal::Deleted),
        Some(Cause::Removed) => Err(Refusal::Removed),
        Some(Cause::Operator) => Ok(Some(stamp_order(pod, Transition::Cancel, now))),
        None => Ok(None),
    }
}

fn stamp_order(pod: &mut PodRecord, order: Transition, now: Time) -> Transition {
    // Later than the last order, even if that came from a replica whose clock is ahead.
    pod.ordered = now.max(Time(pod.ordered.0 + 1));
    order
}

/// Takes over an operator's order from another replica's record of the pod. The later order stands.
pub(in crate::drain) fn merge_order(ours: &mut PodRecord, theirs: &PodRecord) -> Option<Transition> {
    if theirs.ordered <= ours.ordered {
        return None;
    }
    ours.ordered = theirs.ordered;
    let wanted = theirs.drain.as_ref().filter(|drain| drain.cause == Cause::Operator);
    match (ours.drain.as_ref().map(|drain| (drain.cause, drain.release)), wanted) {
        (None, Some(_)) => Some(Transition::Begin(Cause::Operator)),
        (Some((Cause::Operator, Some(_))), Some(drain)) if drain.release.is_none() => {
            Some(Transition::Begin(Cause::Operator))
        }
        (Some((Cause::Operator, _)), None) if theirs.drain.is_none() => Some(Transition::Cancel),
        _ => None,
    }
}

/// Whether another replica's record is of a deletion that our own watch has yet to show.
pub(in crate::drain) fn is_ahead(ours: &PodRecord, theirs: &PodRecord) -> bool {
    let is_deleted = |pod: &PodRecord| pod.drain.as_ref().is_some_and(|drain| drain.cause == Cause::Deleted);
    is_deleted(theirs) && !is_deleted(ours)
}

/// Takes over what another replica has recorded of the same drain.
pub(in crate::drain) fn merge_drain(ours: &mut PodRecord, theirs: &PodRecord) -> Option<Transition> {
    let (same_order, drain) = (theirs.ordered == ours.ordered, theirs.drain.as_ref()?);
    let is_same = |ours: &&mut Drain| match drain.cause {
        cause if cause != ours.cause => false,
        Cause::Deleted => true,
        Cause::Operator => same_order,
        // A pod can be taken out and listed again any number of times.
        Cause::Removed => drain.release.is_some_and(|release| release.at >= ours.started),
    };
    let ours = ours.drain.as_mut().filter(is_same)?;
    if drain.release.is_none() && ours.release.is_none() {
        ours.sessions_at_start = ours.sessions_at_start.max(drain.sessions_at_start);
    }
    drain.release.map(Transition::Release)
}
