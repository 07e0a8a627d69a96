//! The mark, the webhook's verdicts and `max-eviction-drain`, on a pod of a labelled Service.

use std::time::Duration;

use serde_json::{Value, json};

use super::mark::{self, Mark, SAFE_TO_EVICT};
use super::webhook::{Eviction, Verdict, verdict, without_grace};
use crate::cluster::index::tests::World;
use crate::cluster::pod::PodInfo;
use crate::session::time::Time;

const AUTOSCALER: &str = "system:serviceaccount:kube-system:prod-aws-cluster-autoscaler";
/// A world starts at 08:00:00, and the pod's own grace period is 30 s.
const KILL_AT: &str = "2027-01-15T09:00:30Z";

fn world(annotations: Value) -> World {
    let mut world = World::new();
    world.service(json!({ "metadata": { "annotations": annotations } }));
    world.pod(json!({ "spec": { "terminationGracePeriodSeconds": 3630 } }));
    world
}

fn delete(world: &mut World, mut patch: Value) {
    patch["metadata"]["deletionTimestamp"] = KILL_AT.into();
    patch["spec"]["terminationGracePeriodSeconds"] = 3630.into();
    world.pod(patch);
}

fn info(world: &World) -> &PodInfo {
    world.index.pod_by_uid(&"a".into()).unwrap()
}

fn release(world: &mut World) {
    world.fleet.release_now(&"a".into(), world.now).unwrap();
}

#[test]
fn a_pod_is_marked_from_when_its_drain_lasts_until_its_release() {
    let mut world = world(json!({}));
    let later: Time = world.now + Duration::from_secs(5);
    let change = |world: &World, now: Time| mark::change(info(world), &world.fleet, now);
    assert_eq!(change(&world, later), None);
    delete(&mut world, json!({}));
    assert_eq!((change(&world, world.now), change(&world, later)), (None, Some(Mark::Ours)));

    let marked = json!({ SAFE_TO_EVICT.key: "false", SAFE_TO_EVICT.copy: "false" });
    delete(&mut world, json!({ "metadata": { "annotations": marked } }));
    assert_eq!(change(&world, later), None);
    release(&mut world);
    assert_eq!(change(&world, later), Some(Mark::Unset));
}

#[test]
fn a_users_mark_is_neither_changed_nor_removed() {
    let key: &str = SAFE_TO_EVICT.key;
    for theirs in [json!({ key: "true" }), json!({ key: "false" }), json!({ key: "true", SAFE_TO_EVICT.copy: "false" })]
    {
        let mut world = world(json!({}));
        let later: Time = world.now + Duration::from_secs(60);
        delete(&mut world, json!({ "metadata": { "annotations": theirs } }));
        assert_eq!(mark::change(info(&world), &world.fleet, later), None);
        release(&mut world);
        assert_eq!(mark::change(info(&world), &world.fleet, later), None);
    }
}

#[test]
fn only_a_short_eviction_by_an_autoscaler_or_a_listed_user_is_lengthened() {
    let judge = |world: &World, user: &str, is_listed: bool, grace_seconds: i64| {
        verdict(&Eviction { user, is_listed, grace_seconds }, info(world), &world.fleet)
    };
    let warns = |verdict: Option<Verdict>, of: &str| matches!(verdict, Some(Verdict::Warn(note)) if note.contains(of));
    let mut outlasting = world(json!({ "drainkeeper.io/outlast-evictions": "true" }));
    for (user, is_listed) in [(AUTOSCALER, false), ("system:cluster-autoscaler", false), ("upgrader", true)] {
        assert!(matches!(judge(&outlasting, user, is_listed, 600), Some(Verdict::Lengthen(_))), "{user}");
        assert_eq!(judge(&outlasting, user, is_listed, 3630), None);
    }
    assert_eq!(judge(&outlasting, "admin", false, 600), None, "an idle pod loses nothing");
    delete(&mut outlasting, json!({}));
    assert!(matches!(judge(&outlasting, AUTOSCALER, false, 0), Some(Verdict::Lengthen(_))));
    assert!(warns(judge(&outlasting, "admin", false, 600), "webhook.outlastEvictionsBy"));
    release(&mut outlasting);
    assert_eq!(judge(&outlasting, AUTOSCALER, false, 600), None);

    let mut plain = world(json!({}));
    delete(&mut plain, json!({}));
    assert!(warns(judge(&plain, AUTOSCALER, false, 600), "outlast-evictions=true"));
}

#[test]
fn a_lengthened_eviction_keeps_its_other_options() {
    let eviction = json!({ "deleteOptions": { "gracePeriodSeconds": 600, "preconditions": { "uid": "a" } } });
    assert_eq!(without_grace(&eviction), json!({ "deleteOptions": { "preconditions": { "uid": "a" } } }));
}

fn disrupted(reason: &str, at: &str) -> Value {
    let condition = json!({ "type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": at });
    json!({ "status": { "conditions": [condition] } })
}

#[test]
fn max_eviction_drain_counts_from_the_eviction_and_limits_nothing_else() {
    let minutes = |limit: Value, patch: Value| {
        let mut world = world(json!({ "drainkeeper.io/max-eviction-drain": limit }));
        delete(&mut world, patch);
        world.fleet.drain_status(&"a".into(), world.now).unwrap().deadline.since(world.now).as_secs_f64() / 60.0
    };
    let evicted = |at: &str| disrupted("EvictionByEvictionAPI", &format!("2027-01-15T{at}:00Z"));
    assert_eq!(minutes("10m".into(), evicted("08:00")), 10.0);
    assert_eq!(minutes("10m".into(), evicted("08:20")), 30.0);
    assert_eq!(minutes("2h".into(), evicted("08:00")), 60.0);
    assert_eq!(minutes(Value::Null, evicted("08:00")), 60.0);
    assert_eq!(minutes("10m".into(), json!({})), 60.0);
    assert_eq!(minutes("10m".into(), disrupted("PreemptionByScheduler", "2027-01-15T08:00:00Z")), 60.0);
}
