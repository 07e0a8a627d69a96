//! What doctor says of a Service's callers where ztunnel runs.

use serde_json::json;

use super::super::proxy_admin::{CalledService, ProxyState};
use super::{Survey, found, object, pod};

pub fn beside_ztunnel(survey: &mut Survey) {
    let ztunnel = pod("istio-system", "ztunnel", json!({ "app": "ztunnel" }), "a", json!({}));
    survey.objects.entry("pods").or_default().push(ztunnel);
}

pub fn in_ambient_mode(survey: &mut Survey) {
    let metadata = json!({ "annotations": { "ambient.istio.io/redirection": "enabled" } });
    survey.patch("pods", 0, json!({ "metadata": metadata, "spec": { "containers": [{ "name": "app" }] } }));
}

fn bind(survey: &mut Survey, message: &str) {
    let condition = json!({
        "type": "istio.io/WaypointBound",
        "status": "True",
        "reason": "WaypointAccepted",
        "lastTransitionTime": "2027-01-15T08:00:00Z",
        "message": format!("Successfully attached to waypoint {message}"),
    });
    survey.patch("services", 0, json!({ "status": { "conditions": [condition] } }));
}

pub fn bind_waypoint(survey: &mut Survey) {
    bind(survey, "shop/waypoint");
}

/// Two pods behind a waypoint. The first is the subset `v2`.
pub fn two_versions(survey: &mut Survey) {
    in_ambient_mode(survey);
    bind_waypoint(survey);
    survey.patch("pods", 0, json!({ "metadata": { "labels": { "version": "v2" } } }));
    survey.objects.entry("pods").or_default().push(pod("shop", "chat-1", json!({ "app": "chat" }), "a", json!({})));
    survey.services[0].pods.push(super::Pod { name: "chat-1".into(), ..Default::default() });
    let spec = json!({ "host": "chat", "subsets": [{ "name": "v2", "labels": { "version": "v2" } }] });
    survey.objects.entry("destinationrules").or_default().push(object("shop", "chat", json!({ "spec": spec })));
}

pub fn add_waypoint_stub(survey: &mut Survey) {
    let stub = object("istio-system", "drainkeeper-ambient-stub", json!({}));
    survey.objects.entry("envoyfilters").or_default().push(stub);
}

#[test]
fn each_service_has_an_account_of_its_callers() {
    let with = |changes: &[fn(&mut Survey)]| found(|survey| changes.iter().for_each(|change| change(survey)));
    let through_it = |it: &mut Survey| bind(it, "edge/front. Ingress traffic will traverse the waypoint");
    let several_networks = |it: &mut Survey| {
        let env = json!([{ "name": "AMBIENT_ENABLE_MULTI_NETWORK", "value": "true" }]);
        it.patch("pods", 3, json!({ "spec": { "containers": [{ "image": "pilot:1.30.0", "env": env }] } }));
    };
    let across_subsets = |it: &mut Survey| drop(it.services[0].settings.insert("across-subsets".into(), "true".into()));
    let accounts = [
        with(&[beside_ztunnel]),
        with(&[in_ambient_mode, across_subsets]),
        with(&[in_ambient_mode, across_subsets, bind_waypoint, add_waypoint_stub]),
        with(&[in_ambient_mode, through_it, add_waypoint_stub]),
        with(&[in_ambient_mode, through_it, |it| it.limit_to(&["shop"])]),
        with(&[in_ambient_mode, bind_waypoint, add_waypoint_stub, several_networks]),
    ];
    insta::assert_snapshot!(accounts.join("\n\n"));
}

#[test]
fn any_service_without_a_waypoint_that_selects_the_pods_is_named() {
    let beside = |spec: serde_json::Value| {
        found(|it| {
            [in_ambient_mode, bind_waypoint, add_waypoint_stub].iter().for_each(|change| change(it));
            it.services[0].settings.insert("across-subsets".into(), "true".into());
            it.objects.entry("services").or_default().push(object("shop", "metrics", json!({ "spec": spec })));
        })
    };
    assert!(!beside(json!({ "selector": { "app": "other" } })).contains("group-unreachable"));
    assert!(beside(json!({ "selector": { "app": "chat" } })).contains("metrics has no waypoint"));
    assert!(beside(json!({ "selector": { "app": "chat" }, "clusterIP": "None" })).contains("headless Service metrics"));
}

#[test]
fn an_only_pod_that_shares_a_service_with_other_pods_is_at_risk() {
    let is_at_risk = |change: fn(&mut Survey)| {
        let findings: String = found(|it| {
            [in_ambient_mode, bind_waypoint, add_waypoint_stub].iter().for_each(|change| change(it));
            it.patch("pods", 0, json!({ "metadata": { "labels": { "team": "shop" } } }));
            it.objects.entry("pods").or_default().push(pod("shop", "cart", json!({ "team": "shop" }), "a", json!({})));
            let status = it.find("services", &"shop/chat".into()).unwrap()["status"].clone();
            let all = json!({ "spec": { "selector": { "team": "shop" } }, "status": status });
            it.objects.entry("services").or_default().push(object("shop", "all", all));
            change(it);
        });
        findings.contains("lone-subset Service shop/chat: It has one pod, which the Service all selects")
    };
    assert!(is_at_risk(|_| {}));
    assert!(is_at_risk(|it| drop(it.services[0].settings.insert("across-subsets".into(), "true".into()))));
    assert!(!is_at_risk(|it| it.patch("pods", 4, json!({ "metadata": { "labels": { "team": "other" } } }))));
    assert!(!is_at_risk(|it| it.patch("pods", 4, json!({ "status": { "phase": "Succeeded" } }))));
    assert!(!is_at_risk(|it| {
        it.services[0].settings.insert("group".into(), "shop".into());
        let pods = vec![super::Pod { name: "cart".into(), ..Default::default() }];
        it.services.push(super::Service { name: "all".into(), pods, ..it.services[0].clone() });
        it.patch("pods", 4, json!({ "metadata": { "annotations": { "ambient.istio.io/redirection": "enabled" } } }));
    }));
}

#[test]
fn a_waypoint_that_the_filters_of_its_namespace_leave_out_pins_nothing() {
    let is_pinned = |target: &str| {
        let findings: String = found(|it| {
            [in_ambient_mode, bind_waypoint].iter().for_each(|change| change(it));
            it.limit_to(&["shop"]);
            let spec = json!({ "targetRefs": [{ "kind": "Gateway", "name": target }] });
            let stub = object("shop", "drainkeeper-ambient-stub", json!({ "spec": spec }));
            it.objects.entry("envoyfilters").or_default().push(stub);
        });
        findings.contains("are pinned by the waypoint")
    };
    assert_eq!(["waypoint", "older"].map(is_pinned), [true, false]);
}

#[test]
fn sidecars_that_istiod_has_called_through_the_tunnel_are_not_pinned() {
    let is_faulted = |(prefers, tunnel): (&str, &str)| {
        let findings: String = found(|it| {
            beside_ztunnel(it);
            it.patch("pods", 0, json!({ "metadata": { "labels": { "networking.istio.io/tunnel": tunnel } } }));
            let env = json!([{ "name": "PILOT_PREFER_SENDING_HBONE", "value": prefers }]);
            it.patch("pods", 3, json!({ "spec": { "containers": [{ "image": "pilot:1.30.0", "env": env }] } }));
        });
        assert_ne!(findings.contains("PILOT_PREFER_SENDING_HBONE"), findings.contains("gateways, are pinned."));
        findings.contains("Error istio-mode")
    };
    assert_eq!([("true", "http"), ("false", "http"), ("true", "")].map(is_faulted), [true, false, false]);
}

#[test]
fn a_gateway_that_sends_through_the_waypoint_needs_no_settings() {
    let is_faulted = |role: &str, message: &str| {
        let findings: String = found(|it| {
            bind(it, message);
            it.patch(
                "pods",
                0,
                json!({ "spec": { "containers": [{ "name": "istio-proxy", "args": ["proxy", role] }] } }),
            );
            let called = CalledService { settings: [String::new()].into(), ..CalledService::default() };
            let calls = [("shop/chat".into(), called)].into();
            it.proxies
                .insert("shop/chat-0".into(), Ok(ProxyState { calls, has_filters: true, reaches_coordinator: true }));
        });
        findings.contains("config-rejected")
    };
    let through_it = "shop/waypoint. Ingress traffic will traverse the waypoint";
    let faulted =
        [is_faulted("router", through_it), is_faulted("sidecar", through_it), is_faulted("router", "shop/waypoint")];
    assert_eq!(faulted, [false, true, true]);
}
