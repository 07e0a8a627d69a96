//! The entries and the filters that are planned where ztunnel runs.

use serde_json::{Value, json};

use super::{ReconcileKey, Seen, THEN, World, deleted, merged, mesh};
use crate::cluster::istio::{borrowed, filters, stand_in, waypoints};
use crate::drain::model::Name;
use crate::drain::placement::Target;

fn beside_ztunnel() -> World {
    let mut world = World::new();
    let ztunnel = json!({ "namespace": "istio-system", "name": "ztunnel", "uid": "z", "labels": { "app": "ztunnel" } });
    world.pod(json!({ "metadata": ztunnel }));
    world.service(json!({}));
    world
}

fn ambient(patch: Value) -> Value {
    merged(json!({ "metadata": { "annotations": { "ambient.istio.io/redirection": "enabled" } } }), patch)
}

fn second(patch: Value) -> Value {
    ambient(merged(json!({ "metadata": { "name": "chat-1", "uid": "b" }, "status": { "podIP": "10.0.0.2" } }), patch))
}

fn unready() -> Value {
    json!({ "status": { "conditions": [] } })
}

fn bound(status: &str, message: &str) -> Value {
    let condition = json!({ "type": "istio.io/WaypointBound", "status": status, "message": message, "reason": "Any", "lastTransitionTime": THEN });
    json!({ "status": { "conditions": [condition] } })
}

/// A Service that is not labelled, and selects more than `chat` does.
fn umbrella() -> Value {
    let metadata = json!({ "name": "all", "labels": null });
    json!({ "metadata": metadata, "spec": { "selector": { "app": null, "team": "shop" } } })
}

fn in_team(app: &str) -> Value {
    json!({ "metadata": { "labels": { "app": app, "team": "shop" } } })
}

impl World {
    fn stand_ins(&self) -> Vec<Value> {
        let name = "shop/chat".into();
        let last = stand_in::last_pods(&self.fleet, self.fleet.service(&name).unwrap());
        let entries =
            last.iter().flat_map(|last| stand_in::entries(&self.index, self.index.service(&name).unwrap(), last));
        entries.map(|entry| entry.body).collect()
    }

    fn stood_in(&self) -> Vec<String> {
        self.stand_ins().iter().map(|entry| entry["spec"]["address"].as_str().unwrap().into()).collect()
    }

    fn is_stale(&mut self, key: ReconcileKey) -> bool {
        self.index.take_effects().stale.contains(&key)
    }
}

#[test]
fn a_draining_pod_gets_an_entry_only_if_ztunnel_balances_none_of_its_services() {
    for pod in [ambient(deleted()), deleted()] {
        let mut world = beside_ztunnel();
        world.pod(merged(pod, in_team("chat")));
        assert!(world.entries().is_empty());
        world.service(bound("False", "no such waypoint"));
        assert!(world.entries().is_empty());
        world.service(bound("True", ""));
        assert_eq!(world.entries().len(), 1);

        world.index.take_effects();
        world.service(umbrella());
        assert!(world.entries().is_empty() && world.is_stale(ReconcileKey::Pod("a".into())));
    }
}

#[test]
fn ztunnel_is_found_in_istio_system_whatever_the_root_namespace() {
    use crate::cluster::istio::ambient::is_ztunnel;
    let labels = [("app".into(), "ztunnel".into())].into();
    let found =
        ["istio-system", "istio-config", "shop"].map(|it| is_ztunnel(&Name::new(it, "z"), &labels, "istio-config"));
    assert_eq!(found, [true, true, false]);
}

#[test]
fn an_ambient_pod_gets_no_entry_even_if_its_ztunnel_is_not_found() {
    let mut world = World::new();
    world.service(json!({}));
    world.pod(ambient(deleted()));
    assert!(world.entries().is_empty() && world.index.is_any_pod_beside_ztunnel());
    world.index.apply(Seen::Pod("shop/chat-0".into(), None), &mut world.fleet, world.now);
    assert!(!world.index.is_any_pod_beside_ztunnel());
}

#[test]
fn the_only_pod_has_its_stand_in_beforehand_and_until_another_is_ready() {
    let mut world = beside_ztunnel();
    world.pod(ambient(json!({})));
    let beforehand = world.stand_ins();
    let labels =
        json!({ "app": "chat", "networking.istio.io/tunnel": "http", "security.istio.io/tlsMode": "disabled" });
    assert_eq!((&beforehand[0]["spec"]["labels"], &beforehand[0]["spec"]["ports"]), (&labels, &json!({ "web": 8080 })));
    assert_eq!(beforehand[0]["metadata"]["ownerReferences"][0]["uid"], "a");

    world.pod(ambient(deleted()));
    world.pod(second(unready()));
    assert_eq!(world.stand_ins(), beforehand);
    world.index.take_effects();
    world.pod(second(json!({})));
    assert!(world.stand_ins().is_empty() && world.is_stale(ReconcileKey::Service("shop/chat".into())));
    world.index.apply(Seen::Pod("shop/chat-0".into(), None), &mut world.fleet, world.now);
    assert_eq!(world.stood_in(), ["10.0.0.2"]);
}

#[test]
fn requests_for_the_only_pod_wait_exactly_if_it_had_no_stand_in_beforehand() {
    let version = json!({ "rollouts-pod-template-hash": "a" });
    for (service, is_beforehand) in [
        (json!({}), true),
        (with_setting("across-subsets", "true"), false),
        (with_setting("group", "chat"), false),
        (json!({ "spec": { "selector": version } }), false),
    ] {
        let mut world = beside_ztunnel();
        world.service(service.clone());
        let pod = ambient(json!({ "metadata": { "labels": version } }));
        world.pod(pod.clone());
        assert_eq!(!world.stand_ins().is_empty(), is_beforehand, "{service}");

        world.pod(merged(pod, deleted()));
        let due = world.fleet.stand_in_due(&Target { service: "shop/chat".into(), port: 80, subset: String::new() });
        assert_eq!((due.is_none(), world.stand_ins().len()), (is_beforehand, 1), "{service}");
    }
}

#[test]
fn several_pods_have_stand_ins_only_while_all_of_them_drain() {
    let mut world = beside_ztunnel();
    world.pod(ambient(json!({})));
    world.pod(second(json!({})));
    assert!(world.stood_in().is_empty());
    world.pod(ambient(deleted()));
    assert!(world.stood_in().is_empty());
    world.pod(second(deleted()));
    assert_eq!(world.stood_in(), ["10.0.0.1", "10.0.0.2"]);
}

#[test]
fn a_stand_in_overrides_neither_readiness_nor_another_services_pods() {
    let mut world = beside_ztunnel();
    world.pod(ambient(unready()));
    assert!(world.stood_in().is_empty());

    world.service(umbrella());
    world.pod(ambient(merged(deleted(), in_team("chat"))));
    assert_eq!(world.stood_in(), ["10.0.0.1"]);
    world.index.take_effects();
    world.pod(second(in_team("cart")));
    assert!(world.stood_in().is_empty() && world.is_stale(ReconcileKey::Service("shop/chat".into())));
}

#[test]
fn a_sidecar_pod_gets_a_stand_in_only_if_it_accepts_the_tunnel_and_ztunnel_runs() {
    let tunnel = json!({ "metadata": { "labels": { "networking.istio.io/tunnel": "http" } } });
    for (mut world, pod, count) in
        [(beside_ztunnel(), tunnel.clone(), 1), (beside_ztunnel(), json!({}), 0), (World::new(), tunnel, 0)]
    {
        world.service(json!({}));
        world.pod(pod);
        assert_eq!(world.stand_ins().len(), count);
    }
}

/// A pod of one version. Its UID is its name.
fn versioned(name: &str, version: &str, ip: u8) -> Value {
    let metadata = json!({ "name": name, "uid": name, "labels": { "version": version } });
    ambient(json!({ "metadata": metadata, "status": { "podIP": format!("10.0.0.{ip}") } }))
}

fn with_setting(key: &str, value: &str) -> Value {
    let annotations = json!({ "drainkeeper.io/session": "header:sid", format!("drainkeeper.io/{key}"): value });
    merged(bound("True", ""), json!({ "metadata": { "annotations": annotations } }))
}

/// The address and the version of each entry that the Service has borrowed.
fn borrowed_by(world: &World, service: &str) -> Vec<String> {
    let name = Name::new("shop", service);
    let borrowers = borrowed::borrowers(&world.fleet, world.fleet.service(&name).unwrap());
    let entries = borrowed::entries(&world.index, world.index.service(&name).unwrap(), &borrowers);
    let describe = |spec: &Value| format!("{} as {}", spec["address"], spec["labels"]["version"]).replace('"', "");
    entries.iter().map(|entry| describe(&entry.body["spec"])).collect()
}

#[test]
fn a_subset_whose_pods_all_drain_borrows_a_ready_pod_only_if_sessions_may_cross_subsets() {
    let mut world = beside_ztunnel();
    let subset = |name: &str| json!({ "name": name, "labels": { "version": name } });
    world.rule(json!({ "host": "chat", "subsets": [subset("v1"), subset("v2")] }));
    world.service(with_setting("across-subsets", "true"));
    world.pod(versioned("stable", "v1", 1));
    world.pod(versioned("canary", "v2", 2));
    assert!(borrowed_by(&world, "chat").is_empty());
    world.pod(merged(versioned("canary", "v2", 2), deleted()));
    assert_eq!(borrowed_by(&world, "chat"), ["10.0.0.1 as v2"]);

    for service in
        [with_setting("across-subsets", "false"), merged(with_setting("across-subsets", "true"), bound("False", ""))]
    {
        world.service(service);
        assert!(borrowed_by(&world, "chat").is_empty());
    }
    world.service(with_setting("across-subsets", "true"));
    world.pod(versioned("next", "v2", 3));
    assert!(borrowed_by(&world, "chat").is_empty());
}

#[test]
fn a_sidecar_pod_borrows_a_host_that_is_dialled_as_its_ambient_lender_is() {
    let mut world = beside_ztunnel();
    world.rule(json!({ "host": "chat", "subsets": [{ "name": "v1", "labels": { "version": "v1" } }] }));
    world.service(with_setting("across-subsets", "true"));
    world.pod(versioned("next", "v2", 2));
    let labels = json!({ "version": "v1", "security.istio.io/tlsMode": "istio" });
    world.pod(merged(deleted(), json!({ "metadata": { "labels": labels } })));
    let entries = borrowed::entries(&world.index, world.index.service(&"shop/chat".into()).unwrap(), &["a".into()]);
    let labels = &entries[0].body["spec"]["labels"];
    assert_eq!([&labels["security.istio.io/tlsMode"], &labels["networking.istio.io/tunnel"]], ["disabled", "http"]);
}

#[test]
fn a_service_borrows_from_its_group_unless_another_service_would_gain_the_pod() {
    let mut world = beside_ztunnel();
    let selecting = |name: &str, version: &str| json!({ "metadata": { "name": name }, "spec": { "selector": { "version": version } } });
    world.service(bound("True", ""));
    for version in ["v1", "v2"] {
        world.service(merged(with_setting("group", "chat"), selecting(version, version)));
    }
    world.pod(versioned("stable", "v1", 1));
    world.pod(merged(versioned("canary", "v2", 2), deleted()));
    assert_eq!((borrowed_by(&world, "v2"), borrowed_by(&world, "v1")), (vec!["10.0.0.1 as v2".into()], vec![]));

    world.service(merged(bound("True", ""), selecting("preview", "v2")));
    assert!(borrowed_by(&world, "v2").is_empty());
}

#[test]
fn the_waypoints_stub_comes_with_a_fresh_install_or_when_asked_for_and_then_stays() {
    let made = |existing: &[&str], is_asked_for: bool| {
        let index = World::new().index.adding_waypoint_stub(is_asked_for);
        let exists = |name: Name| existing.contains(&name.name.as_str());
        waypoints::filters(&mesh("istio-system"), &index, &[], exists).len()
    };
    assert_eq!([made(&[], false), made(&["drainkeeper-stub"], false), made(&["drainkeeper-stub"], true)], [2, 0, 2]);
    assert_eq!(made(&["drainkeeper-stub", "drainkeeper-ambient-stub"], false), 2);
}

#[test]
fn outside_the_root_namespace_each_waypoint_is_named() {
    let mut world = World::new();
    let labels = json!({
        "gateway.istio.io/managed": "istio.io-mesh-controller",
        "gateway.networking.k8s.io/gateway-name": "front",
    });
    world.service(merged(umbrella(), json!({ "metadata": { "labels": labels } })));
    let targets = |namespace: &str| -> Vec<String> {
        let stub = waypoints::filters(&mesh(namespace), &world.index, &[], |_| false).remove(1).body;
        let name = |it: &Value| format!("{}/{}", it["kind"].as_str().unwrap(), it["name"].as_str().unwrap());
        stub["spec"]["targetRefs"].as_array().unwrap().iter().map(name).collect()
    };
    assert_eq!(targets("istio-system"), ["GatewayClass/istio-waypoint"]);
    assert_eq!(targets("shop"), ["Gateway/waypoint", "Gateway/front"]);
    assert_eq!(targets("other"), ["Gateway/waypoint"]);
}

#[test]
fn a_gateway_that_sends_through_the_waypoint_does_not_ask() {
    let mut world = beside_ztunnel();
    for (message, context) in
        [("Attached. Ingress traffic will traverse the waypoint", json!("SIDECAR_OUTBOUND")), ("Attached", Value::Null)]
    {
        world.index.take_effects();
        world.service(bound("True", message));
        let spec = &world.fleet.service(&"shop/chat".into()).unwrap().spec;
        let opt_in = filters::filters(&mesh("istio-system"), &world.index, &[spec]).remove(1).body;
        assert_eq!(opt_in["spec"]["configPatches"][0]["match"]["context"], context);
        assert!(world.is_stale(ReconcileKey::Filters));
    }
}

#[test]
fn ztunnel_is_not_a_proxy_that_should_ask() {
    for (app, has_proxy) in [("chat", true), ("ztunnel", false)] {
        let mut world = World::new();
        world.pod(
            json!({ "metadata": { "labels": { "app": app } }, "spec": { "containers": [{ "name": "istio-proxy" }] } }),
        );
        assert_eq!(world.index.pods().next().unwrap().has_proxy, has_proxy);
    }
}
