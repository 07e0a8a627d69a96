use serde_json::{Value, from_value, json};

use super::super::failure::{Failing, MAX_FAILURES};
use super::super::{CAUSE, CONDITION, DRY_RUN, HISTORY};
use super::*;

fn ended(reason: &str, code: i32, seconds: u64) -> Value {
    let (id, time) = (format!("containerd://{seconds}"), at(seconds).to_string());
    json!({ "terminated": { "reason": reason, "exitCode": code, "containerID": id, "finishedAt": time } })
}

fn waiting(reason: &str) -> Value {
    json!({ "waiting": { "reason": reason, "message": "why" } })
}

fn running() -> Value {
    json!({ "running": {} })
}

fn status(state: Value, last: Value) -> Value {
    json!([{ "name": "app", "image": "", "imageID": "", "ready": false, "restartCount": 2, "state": state, "lastState": last }])
}

fn read(containers: Value, patch: Value) -> Option<Failing> {
    let mut pod = json!({
        "metadata": { "name": "p", "uid": "1", "creationTimestamp": START.to_string(), "annotations": { CONDITION: "true" } },
        "spec": { "containers": [] },
        "status": { "phase": "Running", "containerStatuses": containers },
    });
    json_patch::merge(&mut pod, &patch);
    Failing::read(&from_value(pod).unwrap())
}

/// The reason, exit code, signal and restart count of each failure that still counts at second 100.
fn judged(containers: Value, patch: Value) -> Vec<String> {
    let failures = read(containers, patch).map(|pod| pod.failures).unwrap_or_default();
    let current = failures.iter().filter(|failure| failure.is_current(at(100)));
    current.map(|it| format!("{} {} {} {}", it.reason, it.exit_code, it.signal, it.restart_count)).collect()
}

#[test]
fn every_form_of_a_failure_is_read() {
    for (state, last, expected) in [
        (waiting("CreateContainerError"), json!({}), &["CreateContainerError -1 0 2"][..]),
        (
            waiting("RunContainerError"),
            ended("StartError", 128, 1),
            &["StartError 128 0 2", "RunContainerError 128 0 2"],
        ),
        (waiting("CrashLoopBackOff"), ended("OOMKilled", 137, 1), &["OOMKilled 137 9 2"]),
        (ended("Error", 1, 99), ended("Error", 143, 95), &["Error 143 15 1", "Error 1 0 2"]),
        (ended("Completed", 0, 99), json!({}), &["Completed 0 0 2"]),
        (running(), ended("Error", 1, 95), &["Error 1 0 1"]),
        (running(), ended("StartError", 128, 1), &[]),
        (running(), ended("ContainerStatusUnknown", 137, 99), &[]),
        (waiting("ContainerCreating"), json!({}), &[]),
    ] {
        assert_eq!(judged(status(state.clone(), last.clone()), json!({})), expected, "{state} after {last}");
    }
}

#[test]
fn a_pod_that_something_else_is_ending_is_not_judged() {
    let killed = || status(ended("Error", 137, 99), json!({}));
    for patch in [
        json!({ "metadata": { "deletionTimestamp": at(130).to_string() } }),
        json!({ "status": { "reason": "Evicted" } }),
        json!({ "status": { "conditions": [{ "type": "DisruptionTarget", "status": "True" }] } }),
        json!({ "metadata": { "annotations": { CAUSE: "x" } }, "spec": { "activeDeadlineSeconds": 1 } }),
        json!({ "metadata": { "annotations": null } }),
    ] {
        assert_eq!(read(killed(), patch.clone()), None, "{patch}");
    }
    assert!(read(killed(), json!({ "metadata": { "annotations": { CAUSE: "copied" } } })).is_some());
}

#[test]
fn work_that_has_ended_well_is_no_failure() {
    let with_init = |policy: &str, own_policy: Value, init: Value| {
        let spec =
            json!({ "restartPolicy": policy, "initContainers": [{ "name": "app", "restartPolicy": own_policy }] });
        json!({ "spec": spec, "status": { "initContainerStatuses": status(init, json!({})) } })
    };
    let (done, busy) = (|| status(ended("Completed", 0, 99), json!({})), || status(running(), json!({})));
    assert!(judged(busy(), with_init("Always", Value::Null, ended("Completed", 0, 99))).is_empty());
    assert!(judged(done(), with_init("Never", json!("Always"), ended("Error", 143, 99))).is_empty());
    assert_eq!(judged(busy(), with_init("Never", json!("Always"), ended("Error", 143, 99))), ["Error 143 15 2"]);
    assert_eq!(judged(busy(), with_init("Always", Value::Null, waiting("ErrImagePull"))), ["ErrImagePull -1 0 2"]);
    let second_try = status(ended("Completed", 0, 99), ended("Error", 1, 95));
    assert!(judged(second_try, json!({ "spec": { "restartPolicy": "OnFailure" } })).is_empty());

    let failed = || json!({ "spec": { "restartPolicy": "Never" }, "status": { "phase": "Failed" } });
    assert_eq!(judged(status(ended("StartError", 128, 99), json!({})), failed()), ["StartError 128 0 2"]);
    assert!(judged(status(ended("StartError", 128, 1), json!({})), failed()).is_empty());
}

/// Replays `ends` through the pod's annotation, showing each three times as the kubelet does. Returns the first one at
/// which the condition matched.
async fn first_stop(ends: &[(&str, u64)]) -> Option<usize> {
    let (condition, mut history, mut last) =
        (library().await.find("oom-loop").await.unwrap(), String::new(), json!({}));
    for (number, (reason, seconds)) in ends.iter().enumerate() {
        let (end, now) = (ended(reason, 137, *seconds), at(*seconds));
        for shown in [
            status(end.clone(), last),
            status(waiting("CrashLoopBackOff"), end.clone()),
            status(running(), end.clone()),
        ] {
            let pod = read(shown, json!({ "metadata": { "annotations": { HISTORY: history } } })).unwrap();
            history = json!(pod.history(now)).to_string();
            if condition.clone().first_match(pod.failures.clone(), pod.history(now), now).await.unwrap().is_some() {
                return Some(number + 1);
            }
        }
        last = end;
    }
    None
}

#[tokio::test]
async fn three_oom_kills_in_ten_minutes_stop_on_the_third() {
    let oom = |seconds| ("OOMKilled", seconds);
    assert_eq!(first_stop(&[oom(1), oom(20), oom(600)]).await, Some(3));
    assert_eq!(first_stop(&[oom(1), ("Error", 9), oom(20), ("Error", 50), oom(90)]).await, Some(5));
    assert_eq!(first_stop(&[oom(1), oom(20), oom(601), oom(900), oom(1000)]).await, Some(5));
    assert_eq!(first_stop(&[("Error", 1), ("Error", 2), ("Error", 3), ("Error", 4)]).await, None);
}

#[test]
fn the_history_counts_a_failure_once_and_keeps_the_latest() {
    let mut pod = read(status(waiting("RunContainerError"), ended("StartError", 128, 1)), json!({})).unwrap();
    assert_eq!(pod.history(at(2)).len(), 1);
    for seconds in 2..40 {
        let remembered = pod.history(at(seconds));
        pod = Failing { remembered, ..read(status(ended("Error", 1, seconds), json!({})), json!({})).unwrap() };
    }
    let history = pod.history(at(40));
    assert_eq!((history.len(), history[0].time), (MAX_FAILURES, Some(at(20))));

    let late =
        Failing { remembered: history, ..read(status(ended("OOMKilled", 1, 39), json!({})), json!({})).unwrap() };
    assert_eq!(late.history(at(40)).iter().filter(|failure| failure.reason == "OOMKilled").count(), 1);
}

#[test]
fn annotations_that_cannot_be_read_stop_nothing() {
    let annotations = json!({ "metadata": { "annotations": { HISTORY: "[[[", DRY_RUN: "ture" } } });
    let pod = read(status(ended("Error", 1, 9), json!({})), annotations).unwrap();
    assert!(pod.remembered.is_empty() && pod.dry_run);
}
