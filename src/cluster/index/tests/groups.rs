//! The Services and pods of Argo Rollouts and Flagger, as those tools write them.

use super::*;
use crate::cluster::istio::routes::RouteTargets;
use crate::drain::exchange::Upstream;
use crate::drain::placement::{Route, Target};

const HASH: &str = "rollouts-pod-template-hash";

impl World {
    fn argos_service(&mut self, name: &str, hash: &str) {
        let annotations = json!({ "argo-rollouts.argoproj.io/managed-by-rollouts": "chat" });
        self.service(
            json!({ "metadata": { "name": name, "annotations": annotations }, "spec": { "selector": { HASH: hash } } }),
        );
    }

    /// The pod's name and UID are its version.
    fn version(&mut self, hash: &str, ip: u8) {
        let metadata = json!({ "name": hash, "uid": hash, "labels": { HASH: hash } });
        self.pod(json!({ "metadata": metadata, "status": { "podIP": format!("10.0.0.{ip}") } }));
    }

    fn route_to(&mut self, hosts: &[&str]) {
        self.route_from("shop", hosts);
    }

    fn route_from(&mut self, namespace: &str, hosts: &[&str]) {
        let route: Vec<Value> = hosts.iter().map(|host| json!({ "destination": { "host": host } })).collect();
        let leads =
            RouteTargets::of_virtual_service("shop", &json!({ "hosts": ["chat"], "http": [{ "route": route }] }));
        self.index.apply(
            Seen::Route("VirtualService", Name::new(namespace, "chat"), Some(leads)),
            &mut self.fleet,
            self.now,
        );
        self.fleet.advance(self.now);
    }

    fn settings_of(&self, name: &str) -> &Settings {
        &self.fleet.service(&Name::new("shop", name)).unwrap().spec.settings
    }

    /// The name of each of the pod's entries, and its value of `label`.
    fn entries_of(&self, uid: &str, label: &str) -> BTreeMap<String, String> {
        let places = self.fleet.pod(&uid.into()).map(|pod| overlay::places(&self.fleet, pod)).unwrap_or_default();
        let entries = overlay::entries_for(&self.index, &places, self.index.pod_by_uid(&uid.into()).unwrap());
        entries
            .iter()
            .map(|it| (it.name.name.clone(), it.body["spec"]["labels"][label].as_str().unwrap().into()))
            .collect()
    }

    fn hashes_of(&self, uid: &str) -> BTreeSet<String> {
        self.entries_of(uid, HASH).into_values().collect()
    }
}

fn both() -> BTreeSet<String> {
    ["new".into(), "old".into()].into()
}

fn canary() -> World {
    let mut world = World::new();
    world.version("old", 1);
    ["stable", "canary"].iter().for_each(|name| world.argos_service(name, "old"));
    world.route_to(&["stable", "canary"]);
    world
}

#[test]
fn argos_services_are_a_group_only_while_one_route_leads_to_both() {
    let mut world = canary();
    assert_eq!(["stable", "canary"].map(|name| world.settings_of(name).group()), [Some("rollout/chat"); 2]);
    world.route_to(&["stable"]);
    assert_eq!(["stable", "canary"].map(|name| world.settings_of(name).group()), [None; 2]);
    world.route_from("other", &["stable", "canary"]);
    assert_eq!(world.settings_of("stable").group(), None);
}

#[test]
fn a_group_that_was_found_outlasts_its_route_and_its_canary_service_for_its_sessions() {
    let mut world = canary();
    let session =
        json!({ "drainkeeper.io/session": "header:sid", "argo-rollouts.argoproj.io/managed-by-rollouts": "chat" });
    for name in ["stable", "canary"] {
        world.service(json!({ "metadata": { "name": name, "annotations": session } }));
    }
    let call = |world: &mut World, service: &str| {
        let target = Target { service: Name::new("shop", service), port: 80, subset: String::new() };
        let mut exchange = world.fleet.request(&target, [("sid", "a")].into_iter().collect(), world.now).unwrap();
        let upstream = Upstream { pod: Some(([10, 0, 0, 1], 8080).into()), proxy: None };
        world.fleet.response(&mut exchange, upstream, &[(":status", "200")].into_iter().collect(), world.now);
        world.fleet.finish(&mut exchange, world.now);
        exchange.route
    };
    call(&mut world, "canary");
    world.route_to(&["stable"]);
    world.index.apply(Seen::Service("shop/canary".into(), None), &mut world.fleet, world.now);
    world.fleet.advance(world.now + std::time::Duration::from_secs(5));
    assert!(matches!(call(&mut world, "stable"), Route::Pinned(..)));
}

#[test]
fn each_version_has_its_entries_before_a_selector_changes_and_keeps_them_through_it() {
    let mut world = canary();
    assert!(world.entries_of("old", HASH).is_empty());
    world.index.take_effects();
    world.version("new", 2);
    assert!(world.index.take_effects().stale.contains(&Unit::Pod("old".into())));
    for (service, hash) in
        [("canary", "old"), ("canary", "new"), ("stable", "new"), ("stable", "old"), ("canary", "old")]
    {
        let before = ["old", "new"].map(|uid| world.entries_of(uid, HASH));
        world.argos_service(service, hash);
        for (uid, mut kept) in ["old", "new"].into_iter().zip(before) {
            let after = world.entries_of(uid, HASH);
            kept.retain(|name, hash| after.get(name) == Some(hash));
            assert!(kept.values().any(|hash| hash != uid), "{uid} lost its entry when {service} went to {hash}");
            assert_eq!(world.hashes_of(uid), both());
        }
    }
}

#[test]
fn the_pods_of_a_blue_green_and_of_subsets_have_entries_for_the_next_version() {
    let mut world = World::new();
    world.version("old", 1);
    world.argos_service("chat", "old");
    world.version("new", 2);
    assert_eq!((world.hashes_of("old"), world.hashes_of("new")), (both(), BTreeSet::new()));

    world.service(json!({ "metadata": { "annotations": { "drainkeeper.io/across-subsets": "true" } } }));
    let subsets = ["stable", "canary"].map(|name| json!({ "name": name, "labels": { HASH: "old" } }));
    world.rule(json!({ "host": "chat", "subsets": subsets }));
    assert_eq!((world.hashes_of("old"), world.hashes_of("new")), (both(), both()));
}

#[test]
fn beside_ztunnel_a_pod_gets_no_entry_that_would_draw_connections_to_it() {
    let mut world = canary();
    world.version("new", 2);
    let ztunnel = json!({ "namespace": "istio-system", "name": "ztunnel", "uid": "z", "labels": { "app": "ztunnel" } });
    world.pod(json!({ "metadata": ztunnel }));
    assert!(world.hashes_of("old").is_empty() && world.hashes_of("new").is_empty());
}

#[test]
fn flaggers_services_are_a_group_with_one_session_key_unless_one_is_kept_apart() {
    let mut world = World::new();
    world.pod(json!({}));
    world.service(json!({ "spec": { "selector": { "app": "chat-primary" } } }));
    let owners = json!([{ "apiVersion": "flagger.app/v1beta1", "kind": "Canary", "name": "chat", "uid": "c" }]);
    for (name, app) in [("chat-primary", "chat-primary"), ("chat-canary", "chat")] {
        world.service(
            json!({ "metadata": { "name": name, "ownerReferences": owners }, "spec": { "selector": { "app": app } } }),
        );
    }
    let hash = json!({ "loadBalancer": { "consistentHash": { "httpHeaderName": "sid" } } });
    world.rule(json!({ "host": "chat-primary", "trafficPolicy": hash }));
    world.fleet.advance(world.now);
    for name in ["chat", "chat-primary", "chat-canary"] {
        let settings = world.settings_of(name);
        assert_eq!((settings.group(), settings.carriers[0].to_string()), (Some("canary/chat"), "header:sid".into()));
    }
    assert_eq!(world.entries_of("a", "app").into_values().collect::<Vec<_>>(), ["chat", "chat-primary"]);

    let apart = json!({ "annotations": { "drainkeeper.io/group": "None" } });
    world.service(json!({ "metadata": apart, "spec": { "selector": { "app": "chat-primary" } } }));
    assert_eq!((world.settings_of("chat").group(), world.settings_of("chat").carriers.len()), (None, 0));
}
