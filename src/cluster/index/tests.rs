//! Applies objects, and checks the fleet and what would be written.

mod ambient;
mod groups;
mod tenants;

use k8s_openapi::api::core::v1::{Pod, Service};
use serde_json::{Value, json};

use super::*;
use crate::cluster::istio::filters::Mesh;
use crate::cluster::istio::overlay;
use crate::drain::exchange::Upstream;
use crate::drain::fleet::Policy;
use crate::drain::placement::Target;
use crate::drain::state::{Cause, Hold};
use crate::session::id::HashKey;

const THEN: &str = "2027-01-15T08:00:00Z";

pub struct World {
    pub index: Index,
    pub fleet: Fleet,
    pub now: Time,
}

fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

impl World {
    pub fn new() -> Self {
        let (fleet, now) =
            (Fleet::new(Policy::default(), HashKey([1; 32])), THEN.parse::<jiff::Timestamp>().unwrap().into());
        let mut world = Self { index: Index::new("cluster.local"), fleet, now };
        world.index.finish_sync(&mut world.fleet, now);
        world
    }

    pub fn service(&mut self, patch: Value) {
        let base = json!({
            "metadata": { "namespace": "shop", "name": "chat", "creationTimestamp": THEN, "labels": { "drainkeeper.io/long-drain": "true" } },
            "spec": { "selector": { "app": "chat" }, "ports": [{ "port": 80, "targetPort": "web" }] },
        });
        let info = ServiceInfo::from(&serde_json::from_value::<Service>(merged(base, patch)).unwrap());
        self.index.apply(Seen::Service(info.name.clone(), Some(info.into())), &mut self.fleet, self.now);
    }

    pub fn pod(&mut self, patch: Value) {
        let hook = r#"{"ownGraceSeconds":30,"sidecar":true,"ownPreStop":false}"#;
        let base = json!({
            "metadata": { "namespace": "shop", "name": "chat-0", "uid": "a", "labels": { "app": "chat" }, "annotations": { "drainkeeper.io/hook": hook } },
            "spec": { "initContainers": [{ "name": "drainkeeper-init" }], "containers": [{ "name": "app", "ports": [{ "name": "web", "containerPort": 8080 }] }] },
            "status": {
                "podIP": "10.0.0.1",
                "startTime": THEN,
                "conditions": [{ "type": "Ready", "status": "True" }],
                "containerStatuses": [{ "name": "app", "state": { "running": {} }, "image": "", "imageID": "", "ready": true, "restartCount": 0 }],
            },
        });
        let info = PodInfo::from(&serde_json::from_value::<Pod>(merged(base, patch)).unwrap());
        self.index.apply(Seen::Pod(info.name.clone(), Some(info.into())), &mut self.fleet, self.now);
    }

    pub fn rule(&mut self, spec: Value) {
        self.index.apply(Seen::Rule("shop/chat".into(), Rule::parse("shop", &spec)), &mut self.fleet, self.now);
    }

    fn settings(&self) -> &Settings {
        &self.fleet.service(&"shop/chat".into()).unwrap().spec.settings
    }

    fn notes(&mut self) -> Vec<String> {
        self.index.take_effects().remarks.into_iter().map(|remark| remark.note).collect()
    }

    fn entries(&self) -> Vec<Value> {
        let (pod, info) = (self.fleet.pod(&"a".into()).unwrap(), self.index.pod_by_uid(&"a".into()).unwrap());
        overlay::entries(&self.index, &self.fleet, pod, info).into_iter().map(|entry| entry.body).collect()
    }
}

pub fn mesh(namespace: &str) -> Mesh {
    let (replicas, authority, coordinator) = (String::new(), String::new(), ([10, 0, 0, 9], 7443).into());
    Mesh { namespaces: vec![namespace.into()], replicas, coordinator, cache: true, authority }
}

fn deleted() -> Value {
    json!({ "metadata": { "deletionTimestamp": "2027-01-15T12:00:00Z" } })
}

#[test]
fn the_session_key_is_the_destination_rules_unless_one_is_written() {
    let mut world = World::new();
    world.service(json!({}));
    world.rule(json!({ "host": "chat", "trafficPolicy": { "loadBalancer": { "consistentHash": { "httpHeaderName": "x-user" } } } }));
    assert_eq!(world.settings().carriers[0].to_string(), "header:x-user");
    world.service(json!({ "metadata": { "annotations": { "drainkeeper.io/session": "none" } } }));
    assert_eq!(world.settings().carriers, []);
}

#[test]
fn a_bad_annotation_is_explained_once_and_changes_nothing() {
    let mut world = World::new();
    let annotated = |idle: &str, key: &str| json!({ "metadata": { "annotations": { "drainkeeper.io/idle-timeout": idle, "drainkeeper.io/session": key } } });
    world.service(annotated("5m", "header:a"));
    world.service(annotated("soon", "header:b"));
    world.service(annotated("soon", "header:c"));
    assert_eq!(
        (world.settings().idle_timeout().as_secs(), world.settings().carriers[0].to_string()),
        (300, "header:a".into())
    );
    assert_eq!(
        world.notes(),
        [
            "Service shop/chat: annotation drainkeeper.io/idle-timeout: \"soon\" is not a duration; write seconds or a number \
          with a unit, such as 90, 90s or 1h30m. The last good settings stay in force"
        ]
    );
}

#[test]
fn only_a_pod_that_served_before_we_watched_waits_out_the_idle_timeout() {
    for (late, waits) in [(0, false), (60, true)] {
        let mut world = World::new();
        world.now = world.now + std::time::Duration::from_secs(late);
        world.service(json!({ "metadata": { "annotations": { "drainkeeper.io/session": "header:a" } } }));
        world.pod(deleted());
        let holds = &world.fleet.drains(world.now)[0].holds;
        assert_eq!(holds.iter().any(|hold| matches!(hold, Hold::UnknownSessions(_))), waits);
    }
}

#[test]
fn a_pod_without_the_hook_is_named() {
    let mut world = World::new();
    world.service(json!({}));
    world.pod(json!({ "spec": { "initContainers": null } }));
    assert!(world.fleet.pod(&"a".into()).unwrap().is_unprotected());
    assert!(world.notes()[0].contains("restart its workload"));
}

#[test]
fn a_pod_under_an_old_name_is_another_pod() {
    let mut world = World::new();
    world.service(json!({}));
    world.pod(json!({}));
    world.pod(json!({ "metadata": { "uid": "b" }, "status": { "podIP": "10.0.0.2" } }));
    assert_eq!(world.fleet.pods().map(|pod| pod.spec().uid.as_str()).collect::<Vec<_>>(), ["b"]);
}

#[test]
fn a_draining_pod_has_an_overlay_until_it_has_finished() {
    let mut world = World::new();
    world.service(json!({}));
    world.pod(json!({}));
    assert_eq!(world.entries(), [] as [Value; 0]);
    world.pod(deleted());
    insta::assert_snapshot!(serde_json::to_string_pretty(&world.entries()).unwrap());
    world.pod(merged(deleted(), json!({ "status": { "phase": "Failed" } })));
    assert_eq!(world.entries(), [] as [Value; 0]);
}

#[test]
fn a_pod_that_has_lost_its_readiness_has_an_overlay_unless_ztunnel_runs() {
    let unready_since = |time: &str| {
        let app = json!({ "name": "app", "state": { "running": { "startedAt": THEN } }, "image": "", "imageID": "", "ready": false, "restartCount": 0 });
        json!({ "status": { "conditions": [{ "type": "Ready", "status": "False", "lastTransitionTime": time }], "containerStatuses": [app] } })
    };
    let mut world = World::new();
    world.service(json!({}));
    world.pod(unready_since(THEN));
    assert!(world.entries().is_empty(), "a pod that is starting has no sessions");
    world.pod(unready_since("2027-01-15T09:00:00Z"));
    assert_eq!(world.entries()[0]["spec"]["labels"]["istio.io/draining"], "drainkeeper");
    for (namespace, entries) in [("other", 1), ("istio-system", 0)] {
        world.pod(json!({ "metadata": { "namespace": namespace, "uid": namespace, "labels": { "app": "ztunnel" } } }));
        assert_eq!(world.entries().len(), entries);
    }
}

#[test]
fn a_port_that_only_a_headless_service_exposes_rules_the_overlay_out() {
    let mut world = World::new();
    world.service(json!({}));
    world.service(json!({ "metadata": { "name": "peers", "labels": null }, "spec": { "clusterIP": "None", "ports": [{ "port": 7946 }] } }));
    world.pod(deleted());
    assert_eq!(world.entries(), [] as [Value; 0]);
}

#[test]
fn a_pod_that_its_service_stops_selecting_drains_and_is_overlaid_into_it() {
    let mut world = World::new();
    world.service(json!({ "spec": { "selector": { "colour": "blue" } } }));
    world.pod(json!({ "metadata": { "labels": { "colour": "blue" } } }));
    world.service(json!({ "spec": { "selector": { "colour": "green" } } }));
    assert_eq!(world.fleet.drains(world.now)[0].cause, Cause::Removed);
    assert_eq!(world.entries().iter().map(|entry| &entry["spec"]["labels"]["colour"]).collect::<Vec<_>>(), ["green"]);

    // A Service that still selects the pod must keep its ports in the pod's proxy.
    world.service(
        json!({ "metadata": { "name": "blue", "labels": null }, "spec": { "selector": { "colour": "blue" } } }),
    );
    let entries = world.entries();
    assert_eq!(entries[0]["metadata"]["name"], "chat-0");
    assert_eq!(entries.iter().map(|entry| &entry["spec"]["labels"]["colour"]).collect::<Vec<_>>(), ["blue", "green"]);
}

#[test]
fn across_subsets_puts_a_pod_in_every_other_subset_behind_its_real_endpoint() {
    let mut world = World::new();
    let subset = |name: &str| json!({ "name": name, "labels": { "version": name } });
    world.rule(json!({ "host": "chat", "subsets": [subset("v1"), subset("v2"), { "name": "foreign", "labels": { "app": "other" } }] }));
    world.service(json!({}));
    world.pod(json!({ "metadata": { "labels": { "version": "v1" } } }));
    assert_eq!(world.entries(), [] as [Value; 0]);
    world.service(json!({ "metadata": { "annotations": { "drainkeeper.io/across-subsets": "true" } } }));
    let entries = world.entries();
    assert_eq!(entries.iter().map(|entry| &entry["spec"]["labels"]["version"]).collect::<Vec<_>>(), ["v1", "v2"]);
    assert!(
        entries.iter().all(|entry| entry["spec"]["locality"] == "~drainkeeper"
            && entry["spec"]["labels"]["istio.io/draining"].is_string())
    );
}

#[test]
fn a_restart_between_two_looks_stops_the_old_sessions_from_holding_the_pod() {
    // The session is from 08:00:00, and the watch shows the restart a minute later.
    for (restarted_at, still_holding) in [("2027-01-15T08:00:30Z", 0), ("2027-01-15T07:59:59Z", 1)] {
        let mut world = World::new();
        world.service(json!({ "metadata": { "annotations": { "drainkeeper.io/session": "header:sid" } } }));
        world.pod(json!({}));
        let target = Target { service: "shop/chat".into(), port: 80, subset: String::new() };
        let mut exchange = world.fleet.request(&target, [("sid", "a")].into_iter().collect(), world.now).unwrap();
        let upstream = Upstream { pod: Some(([10, 0, 0, 1], 8080).into()), proxy: None };
        world.fleet.response(&mut exchange, upstream, &[(":status", "200")].into_iter().collect(), world.now);
        world.fleet.finish(&mut exchange, world.now);

        world.now = world.now + std::time::Duration::from_secs(60);
        let restarted = json!({ "name": "app", "state": { "running": { "startedAt": restarted_at } }, "image": "", "imageID": "", "ready": true, "restartCount": 1 });
        world.pod(json!({ "status": { "containerStatuses": [restarted] } }));
        let table = &world.fleet.service(&target.service).unwrap().table;
        assert_eq!((table.total(), table.count(&"a".into())), (1, still_holding));
    }
}
