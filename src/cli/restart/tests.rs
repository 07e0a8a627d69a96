//! The steps of a restart, against a Deployment that the test moves along by hand.

use k8s_openapi::api::core::v1::Service;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::server::proto;

const LONG_AGO: &str = "2027-01-15T06:00:00Z";
const LABELLED: &str = "2027-01-15T08:00:00Z";

struct Scene {
    snapshot: Snapshot,
    run: Run,
    now: Time,
}

fn time(text: &str) -> Time {
    text.parse::<jiff::Timestamp>().unwrap().into()
}

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn patch<T: Serialize + DeserializeOwned>(object: &mut T, patch: Value) {
    let mut value: Value = json!(object);
    json_patch::merge(&mut value, &patch);
    *object = typed(value);
}

fn owner(kind: &str, uid: &str) -> Value {
    json!([{ "apiVersion": "apps/v1", "kind": kind, "name": uid, "uid": uid, "controller": true }])
}

fn ready(is_ready: bool) -> Value {
    let status: &str = if is_ready { "True" } else { "False" };
    json!({ "status": { "conditions": [{ "type": "Ready", "status": status, "lastTransitionTime": LABELLED }] } })
}

fn service(name: &str, selector: Value) -> Service {
    let fields = json!({ "f:metadata": { "f:labels": { "f:drainkeeper.io/long-drain": {} } } });
    let metadata = json!({
        "namespace": "shop",
        "name": name,
        "creationTimestamp": LONG_AGO,
        "labels": { "drainkeeper.io/long-drain": "true" },
        "managedFields": [{ "time": LABELLED, "fieldsV1": fields }, { "time": "2027-01-15T08:50:00Z", "fieldsV1": {} }],
    });
    typed(json!({ "metadata": metadata, "spec": { "selector": selector, "ports": [{ "port": 80 }] } }))
}

impl Scene {
    /// Pods `old-0` and so on, without the hook, an hour after their Service was labelled.
    fn new(replicas: usize, max_surge: Value) -> Self {
        let spec =
            json!({ "replicas": replicas, "selector": {}, "strategy": { "rollingUpdate": { "maxSurge": max_surge } } });
        let template = json!({ "metadata": { "labels": { "app": "chat", "pod-template-hash": "abc" } } });
        let snapshot = Snapshot {
            deployment: typed(json!({ "metadata": { "name": "chat", "uid": "deployment" }, "spec": spec })),
            replica_sets: vec![typed(json!({
                "metadata": { "uid": "set", "ownerReferences": owner("Deployment", "deployment") },
                "spec": { "replicas": replicas, "selector": {}, "template": template },
            }))],
            pods: Vec::new(),
            services: vec![service("chat", json!({ "app": "chat" }))],
            managed: vec![proto::Service {
                name: "chat".into(),
                settings: [("session".into(), "cookie:sid".into())].into(),
                ..Default::default()
            }],
            drains: Vec::new(),
        };
        let now: Time = time(LABELLED) + Duration::from_secs(3600);
        let mut scene = Self { run: Run::new(&snapshot, None, false, now), snapshot, now };
        (0..replicas).for_each(|number| scene.add_pod(&format!("old-{number}"), false, true));
        scene.start_again();
        scene
    }

    fn start_again(&mut self) {
        self.run = Run::new(&self.snapshot, None, false, self.now);
    }

    fn add_pod(&mut self, name: &str, has_hook: bool, is_ready: bool) {
        let labels = json!({ "app": "chat", "pod-template-hash": "abc" });
        let owners: Value = owner("ReplicaSet", "set");
        let metadata =
            json!({ "namespace": "shop", "name": name, "uid": name, "labels": labels, "ownerReferences": owners });
        let mut pod: Pod = typed(json!({ "metadata": metadata, "status": { "startTime": LONG_AGO } }));
        patch(&mut pod, ready(is_ready));
        if has_hook {
            let hook = json!({ "drainkeeper.io/hook": r#"{"ownGraceSeconds":30,"sidecar":true,"ownPreStop":false}"# });
            let spec = json!({ "containers": [], "initContainers": [{ "name": "drainkeeper-init" }] });
            patch(&mut pod, json!({ "metadata": { "annotations": hook }, "spec": spec }));
        }
        self.snapshot.pods.push(pod);
        self.snapshot.managed[0].pods.push(proto::Pod { uid: name.into(), ready: true, ..Default::default() });
    }

    fn patch_pod(&mut self, name: &str, change: Value) {
        patch(self.snapshot.pods.iter_mut().find(|pod| pod.name_any() == name).unwrap(), change);
    }

    fn release(&mut self, name: &str) {
        self.snapshot.drains.iter_mut().find(|drain| drain.pod_uid == name).unwrap().set_phase(Phase::Released);
    }

    /// Carries out steps until one needs something else to happen, and lists them all.
    fn steps(&mut self) -> String {
        let (verb, name): (&str, String) = match plan::next_step(&self.snapshot, &self.run, self.now) {
            Step::Detach(pod, _) => {
                let (name, change) = (pod.name_any(), detached::patch(pod, &self.snapshot.deployment));
                self.patch_pod(&name, change);
                ("detach", name)
            }
            Step::Drain(pod) => {
                let name: String = pod.name_any();
                let drain = Drain { pod_uid: name.clone(), phase: Phase::Draining.into(), ..Default::default() };
                self.snapshot.drains.push(drain);
                ("drain", name)
            }
            Step::Delete(pod) => {
                let name: String = pod.name_any();
                self.snapshot.pods.retain(|pod| pod.name_any() != name);
                ("delete", name)
            }
            Step::Wait(why) => return why,
            Step::Blocked { why, patience } if patience.is_zero() => return format!("stop: {why}"),
            Step::Blocked { why, .. } => return format!("wait: {why}"),
            Step::Done => return "done".into(),
        };
        format!("{verb} {name}, {}", self.steps())
    }
}

const NO_NEW_POD: &str = "wait: the ReplicaSet has not made a new pod";
const DRAINING: &str = "Waiting for the old pods to drain and exit.";

#[test]
fn a_pod_is_drained_once_its_replacement_is_ready_and_deleted_once_it_is_released() {
    for interrupted in [false, true] {
        let mut scene = Scene::new(2, json!(1));
        let mut expect = |change: fn(&mut Scene), steps: &str| {
            change(&mut scene);
            if interrupted {
                scene.start_again();
            }
            assert_eq!(scene.steps(), steps);
        };
        expect(|_| {}, &format!("detach old-0, {NO_NEW_POD}"));
        expect(|it| it.add_pod("new-0", true, false), "wait: pod new-0 is not ready");
        expect(|it| it.patch_pod("new-0", ready(true)), &format!("drain old-0, detach old-1, {NO_NEW_POD}"));
        expect(|it| it.add_pod("new-1", true, true), &format!("drain old-1, {DRAINING}"));
        expect(|it| it.release("old-1"), &format!("delete old-1, {DRAINING}"));
        expect(|it| it.release("old-0"), "delete old-0, done");
    }
}

#[test]
fn no_more_pods_wait_for_a_replacement_than_max_surge_allows() {
    for (max_surge, expected) in [(json!(0), 1), (json!(2), 2), (json!("50%"), 3), (Value::Null, 2), (json!(9), 5)] {
        let mut scene = Scene::new(5, max_surge);
        for number in 0..5 {
            if scene.steps().starts_with("detach") {
                scene.add_pod(&format!("new-{number}"), true, false);
            }
        }
        assert_eq!((scene.snapshot.undrained().count(), scene.snapshot.drains.len()), (expected, 0));
    }
}

#[test]
fn a_replacement_must_be_ready_for_min_ready_seconds_and_for_the_coordinator() {
    let mut scene = Scene::new(1, json!(1));
    scene.steps();
    scene.add_pod("new", true, true);
    patch(&mut scene.snapshot.deployment, json!({ "spec": { "minReadySeconds": 3601 } }));
    assert_eq!(scene.steps(), "wait: pod new is not ready");
    scene.now = scene.now + Duration::from_secs(1);
    scene.snapshot.managed[0].pods[1].ready = false;
    assert_eq!(scene.steps(), "wait: pod new is not ready");
    scene.snapshot.managed[0].pods[1].ready = true;
    assert_eq!(scene.steps(), format!("drain old-0, {DRAINING}"));
}

#[test]
fn a_replacement_that_fails_leaves_the_old_pod_serving() {
    let mut scene = Scene::new(2, json!(1));
    scene.steps();
    scene.add_pod("new", true, false);
    let conditions = json!([{ "type": "PodScheduled", "status": "False", "message": "0/2 nodes are available." }]);
    scene.patch_pod("new", json!({ "status": { "conditions": conditions } }));
    assert_eq!(scene.steps(), "wait: pod new is not ready (0/2 nodes are available)");

    scene.snapshot.pods.pop();
    scene.add_pod("bare", false, true);
    assert_eq!(scene.steps(), format!("stop: the new pod bare {}", plan::WITHOUT_HOOK));
}

#[test]
fn nothing_is_detached_while_a_replica_is_missing_or_a_rollout_may_be_starting() {
    let mut scene = Scene::new(3, json!(3));
    scene.patch_pod("old-2", ready(false));
    assert_eq!(scene.steps(), "wait: pod old-2 is not ready");
    scene.patch_pod("old-2", ready(true));
    patch(&mut scene.snapshot.deployment, json!({ "metadata": { "generation": 2 } }));
    assert!(scene.steps().starts_with("wait: its controller"));
}

#[test]
fn the_first_pod_waits_until_idle_sessions_have_been_seen_or_have_expired() {
    let steps = |change: fn(&mut Scene)| {
        let mut scene = Scene::new(1, json!(1));
        scene.now = time(LABELLED) + Duration::from_secs(60);
        change(&mut scene);
        scene.steps()
    };
    assert!(steps(|_| {}).starts_with("Waiting until 2027-01-15T08:30:00Z"));
    let installed_later = steps(|it| it.run = Run::new(&it.snapshot, Some(it.now), false, it.now));
    assert!(installed_later.starts_with("Waiting until 2027-01-15T08:31:00Z"));
    let needs_no_wait: [fn(&mut Scene); 4] = [
        |it| it.run = Run::new(&it.snapshot, None, true, it.now),
        |it| _ = it.snapshot.managed[0].settings.insert("idle-timeout".into(), "1m".into()),
        |it| _ = it.snapshot.managed[0].settings.insert("session".into(), "none".into()),
        |it| it.patch_pod("old-0", json!({ "status": { "startTime": LABELLED } })),
    ];
    for change in needs_no_wait {
        assert!(steps(change).starts_with("detach old-0"));
    }
}

#[test]
fn what_cannot_be_done_safely_is_refused_before_anything_changes() {
    let refused = |change: fn(&mut Snapshot), cause: &str| {
        let mut scene = Scene::new(1, json!(1));
        change(&mut scene.snapshot);
        let steps: String = scene.steps();
        assert!(steps.starts_with("stop: ") && steps.contains(cause), "{steps}");
    };
    refused(|it| patch(&mut it.deployment, json!({ "spec": { "strategy": { "type": "Recreate" } } })), "Recreate");
    refused(|it| it.replica_sets.push(it.replica_sets[0].clone()), "rollout is under way");
    refused(|it| it.services[0].labels_mut().clear(), "no labelled Service selects pod old-0");
    refused(|it| it.services.push(service("one", json!({ "pod-template-hash": "abc" }))), "shop/one: spec.selector");
    refused(|it| patch(&mut it.services[0], json!({ "spec": { "clusterIP": "None" } })), "headless");
    refused(|it| it.managed[0].settings.clear(), "has no session key");
    let by_hand = |it: &mut Snapshot| {
        it.pods[0].labels_mut().insert("role".into(), "leader".into());
        it.services[0] = service("chat", json!({ "role": "leader" }));
    };
    refused(by_hand, "a label that the pod template lacks");
}

#[test]
fn a_refusal_does_not_strand_a_pod_that_is_detached_already() {
    let mut scene = Scene::new(2, json!(1));
    scene.steps();
    patch(&mut scene.snapshot.deployment, json!({ "spec": { "strategy": { "type": "Recreate" } } }));
    assert!(scene.steps().starts_with("wait: spec.strategy.type"));
    scene.add_pod("new", true, true);
    assert!(scene.steps().starts_with("drain old-0, stop: "));
    scene.release("old-0");
    assert!(scene.steps().starts_with("delete old-0, stop: "));
}

#[test]
fn another_deployments_pods_are_left_alone() {
    let mut scene = Scene::new(2, json!(1));
    scene.steps();
    patch(&mut scene.snapshot.deployment, json!({ "metadata": { "uid": "another" } }));
    assert_eq!(scene.steps(), "done");
}

#[test]
fn a_tcp_port_is_warned_of() {
    let mut scene = Scene::new(1, json!(1));
    assert!(plan::warnings(&scene.snapshot).is_empty());
    patch(&mut scene.snapshot.services[0], json!({ "spec": { "ports": [{ "name": "tcp-game", "port": 9000 }] } }));
    assert!(plan::warnings(&scene.snapshot)[0].contains("port 9000 of Service shop/chat"));
}

#[test]
fn a_deployment_is_named_as_kubectl_names_it() {
    for typed in ["chat", "deployment/chat", "Deploy/chat", " deployments.apps/chat "] {
        assert_eq!(deployment_name(typed).unwrap(), "chat");
    }
    for (typed, cause) in [("sts/chat", "StatefulSet"), ("rollout/chat", "Rollout"), ("deploy/../x", "write")] {
        assert!(deployment_name(typed).unwrap_err().to_string().contains(cause));
    }
}
