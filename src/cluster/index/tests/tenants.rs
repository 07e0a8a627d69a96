//! Nothing that the namespace `other` can create changes the Service `shop/chat`.

use super::*;
use crate::cluster::istio::budget::{Fitted, fit};
use crate::cluster::istio::filters::filters;
use crate::drain::model::{PodSpec, ServiceSpec};

const HOST: &str = "chat.shop.svc.cluster.local";

impl World {
    fn rule_in(&mut self, name: &str, spec: Value) {
        let name = Name::from(name);
        let rule = Rule::parse(&name.namespace, &spec);
        self.index.apply(Seen::Rule(name, rule), &mut self.fleet, self.now);
    }

    /// The pod `NAMESPACE/grpc`, as Istio's template `grpc-agent` leaves it.
    fn proxyless_pod(&mut self, namespace: &str, patch: Value) {
        let annotations = json!({ "inject.istio.io/templates": "grpc-agent", "sidecar.istio.io/status": "{}" });
        let agent = json!({ "name": "istio-proxy", "env": [{ "name": "ISTIO_META_GENERATOR", "value": "grpc" }] });
        let base = json!({
            "metadata": { "namespace": namespace, "name": "grpc", "uid": namespace, "labels": null, "annotations": annotations },
            "spec": { "containers": [{ "name": "app" }, agent] },
            "status": { "phase": "Running" },
        });
        self.pod(merged(base, patch));
    }

    fn keeps_draining(&self) -> bool {
        self.index.can_keep_draining(self.index.service(&"shop/chat".into()).unwrap())
    }

    /// All that decides how the Service is routed and held.
    fn state(&self) -> (ServiceSpec, Vec<PodSpec>, Vec<Value>) {
        let service = self.fleet.service(&"shop/chat".into()).unwrap();
        (service.spec.clone(), self.fleet.members(service).map(|pod| pod.spec().clone()).collect(), self.entries())
    }

    fn specs(&self) -> Vec<ServiceSpec> {
        self.fleet.services().map(|service| service.spec.clone()).collect()
    }

    fn fitted(&self, limit: usize) -> Fitted<'static> {
        let Fitted { objects, left_out, .. } = fit(&mesh("istio-system"), &self.index, &self.specs(), limit);
        assert!(objects.iter().all(|object| object.body.to_string().len() <= limit));
        Fitted { objects, left_out, services: Vec::new() }
    }
}

fn hashing(host: &str, header: &str) -> Value {
    let policy = json!({ "loadBalancer": { "consistentHash": { "httpHeaderName": header } } });
    json!({ "host": host, "trafficPolicy": policy, "subsets": [{ "name": header, "labels": { "version": header } }] })
}

fn grpc_with_istios_label() -> Value {
    let ports = json!([{ "name": "grpc", "port": 80, "targetPort": "web" }]);
    json!({ "metadata": { "labels": { "istio.io/persistent-session": "drainkeeper" } }, "spec": { "ports": ports } })
}

fn annotated(key: &str, value: &str) -> Value {
    json!({ "metadata": { "annotations": { format!("drainkeeper.io/{key}"): value } } })
}

/// A Service with a wildcard rule and a draining pod.
fn shop() -> World {
    let mut world = World::new();
    world.rule(hashing("*.shop.svc.cluster.local", "x-user"));
    world.service(merged(grpc_with_istios_label(), annotated("across-subsets", "true")));
    world.pod(deleted());
    world.index.take_effects();
    world
}

#[test]
fn another_namespaces_rule_is_not_even_looked_at() {
    let mut world = shop();
    let before = world.state();
    for spec in [hashing(HOST, "x-theirs"), hashing("*", "x-theirs"), json!({ "host": HOST })] {
        world.rule_in("other/chat", spec);
        assert!(world.index.take_effects().stale.is_empty());
    }
    world.rule_in("shop/unrelated", hashing("*.example", "x-user"));
    assert_eq!(world.state(), before);
}

#[test]
fn the_root_namespace_is_the_one_that_we_are_told() {
    let mut world = World::new();
    world.index = world.index.rooted_in(Some("mesh".into()));
    world.service(json!({}));
    world.rule_in("istio-system/all", hashing(HOST, "x-theirs"));
    world.rule_in("mesh/all", hashing("*.local", "x-user"));
    assert_eq!(world.settings().carriers[0].to_string(), "header:x-user");
    world.rule_in("mesh/all", Value::Null);
    assert_eq!(world.settings().carriers, []);
}

#[test]
fn a_twin_with_the_same_names_labels_and_address_changes_nothing() {
    let mut world = shop();
    let before = world.state();
    let elsewhere = json!({ "metadata": { "namespace": "other" } });
    world.service(merged(elsewhere.clone(), annotated("idle-timeout", "1s")));
    world.service(json!({ "metadata": { "namespace": "other", "name": "chat-drain" } }));
    let twin = json!({ "metadata": { "uid": "b", "labels": { "istio.io/draining": "yes" } }, "status": { "startTime": "2027-01-15T09:00:00Z" } });
    world.pod(merged(elsewhere, twin));
    assert_eq!(world.fleet.pods().count(), 2);
    assert!(world.state() == before && world.index.can_mirror(&"shop/chat".into()));
}

#[test]
fn only_a_running_pod_that_istio_injected_is_proxyless() {
    let simple =
        json!({ "spec": { "initContainers": [{ "name": "grpc-bootstrap-init" }], "containers": [{ "name": "app" }] } });
    for (patch, counts) in [
        (json!({}), true),
        (simple, true),
        (json!({ "metadata": { "annotations": { "inject.istio.io/templates": null } } }), true),
        (json!({ "metadata": { "annotations": { "sidecar.istio.io/status": null } } }), false),
        (json!({ "spec": { "containers": [{ "name": "app" }, { "name": "istio-proxy" }] } }), false),
        (json!({ "status": { "phase": "Pending" } }), false),
        (json!({ "status": { "phase": "Succeeded" } }), false),
    ] {
        let mut world = shop();
        world.proxyless_pod("shop", patch.clone());
        assert_eq!((world.index.has_proxyless_grpc(), world.keeps_draining()), (counts, !counts), "{patch}");
    }
}

#[test]
fn a_proxyless_pod_takes_the_label_off_in_its_own_namespace_until_it_has_gone() {
    let mut world = shop();
    world.proxyless_pod("other", json!({}));
    world.index.take_effects();
    world.proxyless_pod("shop", json!({}));
    let Effects { stale, remarks } = world.index.take_effects();
    assert!(!world.keeps_draining() && stale.contains(&ReconcileKey::Service("shop/chat".into())));
    assert!(remarks[0].reason == "ProxylessGrpc" && remarks[0].note.contains("running: shop/grpc. "), "{remarks:?}");

    world.index.apply(Seen::Pod("shop/grpc".into(), None), &mut world.fleet, world.now);
    assert!(
        world.keeps_draining() && world.index.take_effects().stale.contains(&ReconcileKey::Service("shop/chat".into()))
    );
}

#[test]
fn a_proxyless_pod_cannot_take_the_label_off_in_another_namespace() {
    let mut world = shop();
    let before = world.state();
    world.proxyless_pod("other", json!({}));
    assert!(world.keeps_draining() && world.state() == before);
    let remarks = world.index.take_effects().remarks;
    assert!(remarks[0].reason == "ProxylessGrpcElsewhere" && remarks[0].note.contains("other/grpc"), "{remarks:?}");
}

#[test]
fn a_service_that_proxyless_pods_may_be_calling_already_waits_for_its_owners_word() {
    let mut world = World::new();
    world.proxyless_pod("other", json!({}));
    let port = |name: &str| json!({ "spec": { "ports": [{ "name": name, "port": 80 }] } });
    world.service(port("http"));
    assert!(world.keeps_draining() && world.notes().is_empty());
    world.service(port("grpc"));
    assert!(!world.keeps_draining() && world.notes()[0].contains("proxyless-callers=false"));
    world.service(merged(port("grpc"), annotated("proxyless-callers", "false")));
    assert!(world.keeps_draining() && world.notes().is_empty());
}

#[test]
fn an_owner_can_say_that_proxyless_clients_call_its_service() {
    let mut world = shop();
    world.service(merged(grpc_with_istios_label(), annotated("proxyless-callers", "maybe")));
    assert!(
        world.keeps_draining() && world.notes()[0].contains("proxyless-callers: \"maybe\" is neither true nor false")
    );
    world.service(merged(grpc_with_istios_label(), annotated("proxyless-callers", "Yes")));
    assert!(!world.keeps_draining() && world.notes()[0].contains("says that one does"));
}

#[test]
fn filters_that_fit_are_left_as_they_are() {
    let world = shop();
    assert_eq!(world.fitted(100_000).objects, filters(&mesh("istio-system"), &world.index, &[&world.specs()[0]]));
}

#[test]
fn a_route_with_very_many_hosts_cannot_make_the_filters_too_large() {
    let mut world = shop();
    let hosts: Vec<String> = (0..500).map(|number| format!("{number}.example")).collect();
    let spec =
        json!({ "hosts": hosts, "gateways": ["it"], "http": [{ "route": [{ "destination": { "host": HOST } }] }] });
    let route =
        Seen::Route("VirtualService", "other/it".into(), Some(RouteTargets::of_virtual_service("other", &spec)));
    world.index.apply(route, &mut world.fleet, world.now);
    assert!(filters(&mesh("istio-system"), &world.index, &[&world.specs()[0]])[1].body.to_string().len() > 100_000);

    let fitted = world.fitted(100_000);
    let patches = fitted.objects[1].body["spec"]["configPatches"].as_array().unwrap();
    let places: Vec<&Value> = patches.iter().map(|patch| &patch["match"]).collect();
    let expected =
        json!([{ "cluster": { "service": HOST } }, { "context": "SIDECAR_OUTBOUND" }, { "context": "GATEWAY" }]);
    assert!(json!(places) == expected && fitted.left_out.is_empty(), "{places:?}");
}

#[test]
fn a_namespace_that_fills_the_filters_crowds_out_only_its_own_newest_services() {
    let mut world = World::new();
    for number in 0..100 {
        let created = format!("2020-01-01T00:{:02}:00Z", 59 - number / 2);
        let metadata =
            json!({ "metadata": { "namespace": "other", "name": format!("s{number}"), "creationTimestamp": created } });
        world.service(merged(metadata, annotated("session", &format!("header:x-{number}"))));
    }
    (0..5).for_each(|number| world.service(json!({ "metadata": { "name": format!("s{number}") } })));
    let fitted = world.fitted(100_000);
    assert_eq!(fitted.left_out.keys().collect::<Vec<_>>(), ["other"]);
    let has = |host: &str| fitted.objects[1].body.to_string().contains(&format!("\"{host}.svc"));
    assert_eq!(["s0.shop", "s4.shop", "s99.other", "s0.other"].map(has), [true, true, true, false]);
}
