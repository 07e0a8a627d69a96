//! Each fix that doctor prints clears its finding. A printed `kubectl annotate` is carried out as it stands. Each other
//! way that the fix offers is carried out by a function, beside the words that offer it.

use std::collections::BTreeSet;

use clap::ValueEnum;
use serde_json::{Value, json};

use super::super::dry_run::DryRun;
use super::super::proxy_admin::{CalledService, ProxyState};
use super::ambient::{add_waypoint_stub, beside_ztunnel, bind_waypoint, in_ambient_mode, two_versions};
use super::{Check, Check::*, Service, Survey, examine, healthy, object, pod, split};

type Change = Box<dyn Fn(&mut Survey)>;

struct Case {
    check: Check,
    fault: Change,
    remedies: Vec<(&'static str, Change)>,
}

fn case(check: Check, fault: impl Fn(&mut Survey) + 'static) -> Case {
    Case { check, fault: Box::new(fault), remedies: Vec::new() }
}

impl Case {
    fn or(mut self, words: &'static str, remedy: impl Fn(&mut Survey) + 'static) -> Self {
        self.remedies.push((words, Box::new(remedy)));
        self
    }
}

fn patch(kind: &'static str, index: usize, patch: Value) -> impl Fn(&mut Survey) {
    move |it| it.patch(kind, index, patch.clone())
}

fn spec(kind: &'static str, spec: Value) -> impl Fn(&mut Survey) {
    patch(kind, 0, json!({ "spec": spec }))
}

fn add(kind: &'static str, namespace: &'static str, spec: Value) -> impl Fn(&mut Survey) {
    move |it| it.add(kind, namespace, spec.clone())
}

fn both(first: impl Fn(&mut Survey), second: impl Fn(&mut Survey)) -> impl Fn(&mut Survey) {
    move |it| {
        first(it);
        second(it);
    }
}

fn setting(key: &'static str, value: &'static str) -> impl Fn(&mut Survey) {
    move |it| drop(it.services.last_mut().unwrap().settings.insert(key.into(), value.into()))
}

fn node_label(key: &str, value: Value) -> impl Fn(&mut Survey) + use<> {
    patch("nodes", 0, json!({ "metadata": { "labels": { key: value } } }))
}

fn istiod(mut container: Value) -> impl Fn(&mut Survey) {
    container["image"] = container.get("image").cloned().unwrap_or("pilot:1.30.0".into());
    patch("pods", 3, json!({ "spec": { "containers": [container] } }))
}

fn mesh(config: Value) -> impl Fn(&mut Survey) {
    move |it| drop(it.objects.insert("configmaps", vec![object("istio-system", "istio", json!({ "mesh": config }))]))
}

/// The coordinator finds these itself, and the cluster tests show that their fixes end them.
fn fault(check: Check, name: &'static str, words: &'static str) -> Case {
    case(check, move |it| it.faults.push(name.into())).or(words, |it| it.faults.clear())
}

/// A proxy that calls the Service.
fn caller(change: fn(&mut ProxyState)) -> impl Fn(&mut Survey) {
    move |it| {
        let called = CalledService { settings: ["ours".into()].into(), ..CalledService::default() };
        let mut proxy =
            ProxyState { calls: [("shop/chat".into(), called)].into(), has_filters: true, reaches_coordinator: true };
        change(&mut proxy);
        it.proxies.insert("shop/chat-0".into(), Ok(proxy));
    }
}

fn called(proxy: &mut ProxyState) -> &mut CalledService {
    proxy.calls.values_mut().next().unwrap()
}

/// A second labelled Service, `it`.
fn sibling(survey: &mut Survey) {
    survey.services.push(Service { name: "it".into(), ..survey.services[0].clone() });
    survey.add("services", "shop", json!({ "selector": { "app": "next" } }));
}

fn grouped(survey: &mut Survey) {
    setting("group", "chat")(survey);
    sibling(survey);
}

fn token(volume: &str, seconds: u64) -> impl Fn(&mut Survey) + use<> {
    let sources = json!([{ "serviceAccountToken": { "expirationSeconds": seconds } }]);
    spec("pods", json!({ "volumes": [{ "name": volume, "projected": { "sources": sources } }] }))
}

fn install_cases() -> Vec<Case> {
    let ready = json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } });
    let flags = |flags: Value| patch("pods", 1, json!({ "spec": { "containers": [{ "args": flags }] } }));
    let hidden_root = || {
        let namespace =
            |it: &mut Survey| it.objects.entry("namespaces").or_default().push(object("", "istio-system", json!({})));
        both(namespace, mesh(json!({ "discoverySelectors": [{ "matchLabels": { "mesh": "on" } }] })))
    };
    let modules = |it: &mut Survey| {
        it.objects.entry("deployments").or_default().push(object("dk", "drainkeeper-lifecycle", json!({})))
    };
    let running = || patch("deployments", 1, json!({ "status": { "readyReplicas": 1 } }));
    vec![
        case(NoCoordinator, |it| it.no_coordinator = Some("refused".into()))
            .or("until it answers", |it| it.no_coordinator = None),
        case(NoServices, |it| it.services.clear()).or("kubectl label service", |it| it.services = healthy().services),
        case(NotChecked, |it| drop(it.unread.insert("nodes", "forbidden".into())))
            .or("may list", |it| it.unread.clear()),
        case(NotChecked, |it| drop(it.proxies.insert("shop/chat-0".into(), Err("forbidden".into()))))
            .or("may port-forward", caller(|_| {})),
        case(NotChecked, |it| drop(it.dry_runs.insert("shop/chat".into(), DryRun::Refused("no".into()))))
            .or("may create", |it| it.dry_runs.clear()),
        case(SingleReplica, patch("pods", 2, json!({ "status": { "conditions": [] } })))
            .or("not ready", patch("pods", 2, ready)),
        case(SingleReplica, patch("pods", 2, json!({ "spec": { "nodeName": "a" } })))
            .or("rollout restart", patch("pods", 2, json!({ "spec": { "nodeName": "b" } }))),
        case(IstioVersion, istiod(json!({ "image": "pilot:1.24.0" })))
            .or("1.28 to", istiod(json!({ "image": "pilot:1.28.0" }))),
        case(IstioVersion, istiod(json!({ "image": "pilot:1.40.0" })))
            .or("to 1.31", istiod(json!({ "image": "pilot:1.31.0" }))),
        case(IstioVersion, istiod(json!({ "image": "pilot:own" })))
            .or("check that", |it| drop(it.istiod_versions.insert("istio-system/istiod".into(), "1.30.3-abc".into()))),
        case(IstioMode, flags(json!(["--no-istio"])))
            .or("istio.enabled=true", flags(json!(["serve"])))
            .or("plainEnvoy.enabled=true", flags(json!(["--no-istio", "--plain-envoy"]))),
        case(
            IstioMode,
            istiod(json!({ "env": [{ "name": "PILOT_ENABLE_PERSISTENT_SESSION_FILTER", "value": "true" }] })),
        )
        .or("remove PILOT", istiod(json!({}))),
        case(NeverAsks, |it| it.limit_to(&["other"])).or("istio.namespaces", |it| it.limit_to(&["other", "shop"])),
        case(NoFilters, |it| it.make_filters_in(&[])).or("makes them", |it| it.make_filters_in(&["istio-system"])),
        case(NoFilters, mesh(json!({ "rootNamespace": "aks-istio-system" }))).or(
            "istio.rootNamespace=aks-istio-system",
            both(flags(json!(["--istio-root-namespace=aks-istio-system"])), |it| {
                it.make_filters_in(&["aks-istio-system"])
            }),
        ),
        case(NoFilters, hidden_root())
            .or(
                "label the namespace istio-system",
                patch("namespaces", 1, json!({ "metadata": { "labels": { "mesh": "on" } } })),
            )
            .or("istio.namespaces", |it| it.limit_to(&["shop"])),
        fault(NoMeshRoots, "no_mesh_roots", "istio.roots"),
        fault(HandshakesRefused, "handshakes_refused", "istio.roots"),
        fault(ConfigRejected, "config_rejected", "log"),
        fault(WebhookFails, "webhook_unreachable", "webhook.port"),
        case(WebhookFails, |it| drop(it.dry_runs.insert("shop/chat".into(), DryRun::NoHook)))
            .or("webhook.excludedNamespaces", |it| drop(it.dry_runs.insert("shop/chat".into(), DryRun::Hook))),
        case(WebhookFails, both(both(modules, running()), |it| it.reaches_modules = Some(false)))
            .or("webhook.port", |it| it.reaches_modules = Some(true)),
        case(WebhookFails, modules).or("keeps its pods", running()),
    ]
}

fn caller_cases() -> Vec<Case> {
    let to_us = json!([{ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "dk" } } }]);
    let open = json!({ "policyTypes": ["Ingress"], "ingress": [{ "ports": [{ "port": 8443 }, { "port": 7443 }] }] });
    let rule = |cookie: &str| {
        let policy = json!({ "loadBalancer": { "consistentHash": { "httpCookie": { "name": cookie } } } });
        json!({ "host": "chat.shop.svc.cluster.local", "trafficPolicy": policy })
    };
    let proxyless = |it: &mut Survey| {
        let env = json!([{ "name": "ISTIO_META_GENERATOR", "value": "grpc" }, { "name": "GRPC_XDS_BOOTSTRAP" }]);
        let mut agent = pod("shop", "it", json!({}), "a", json!({ "name": "istio-proxy", "env": env }));
        agent["metadata"]["annotations"] = json!({ "sidecar.istio.io/status": "{}" });
        it.objects.entry("pods").or_default().push(agent);
    };
    let annotated =
        |kind, key: &str, value: Value| patch(kind, 0, json!({ "metadata": { "annotations": { key: value } } }));
    vec![
        case(NeverAsks, |it| it.services[0].requests = 0).or("give them sidecars", caller(|_| {})),
        case(NeverAsks, add("networkpolicies", "shop", json!({ "policyTypes": ["Egress"] }))).or(
            "{kubernetes.io/metadata.name: dk}}}], ports: [{port: 7443}, {port: 8443}]}",
            spec(
                "networkpolicies",
                json!({ "egress": [{ "to": to_us, "ports": [{ "port": 7443 }, { "port": 8443 }] }] }),
            ),
        ),
        case(NeverAsks, add("networkpolicies", "dk", json!({ "policyTypes": ["Ingress"] })))
            .or("networkPolicy.enabled=true", add("networkpolicies", "dk", open)),
        case(NeverAsks, add("sidecars", "shop", json!({ "egress": [{ "hosts": ["istio-system/*"] }] }))).or(
            "add shop/chat.shop.svc.cluster.local",
            spec(
                "sidecars",
                json!({ "egress": [{ "hosts": ["istio-system/*", "shop/chat.shop.svc.cluster.local"] }] }),
            ),
        ),
        case(NeverAsks, spec("services", json!({ "type": "LoadBalancer" })))
            .or("make it a ClusterIP", spec("services", json!({ "type": "ClusterIP" }))),
        case(NeverAsks, add("ingresses", "shop", json!({ "defaultBackend": { "service": { "name": "chat" } } })))
            .or("Istio gateway", spec("ingresses", json!({ "ingressClassName": "istio" })))
            .or("mirror", spec("ingresses", json!({ "defaultBackend": { "service": { "name": "chat-drain" } } }))),
        case(NeverAsks, both(caller(|_| {}), |it| it.limit_to(&["other"])))
            .or("add shop to", |it| it.limit_to(&["other", "shop"])),
        case(NeverAsks, caller(|it| _ = called(it).bare_hosts.insert("front:80".into())))
            .or("VirtualService", caller(|_| {})),
        case(NeverAsks, caller(|it| it.reaches_coordinator = false)).or("port 7443", caller(|_| {})),
        case(ConfigRejected, caller(|it| it.has_filters = false)).or("correct the EnvoyFilter", caller(|_| {})),
        case(ConfigRejected, caller(|it| called(it).settings = [String::new()].into()))
            .or("logs chat-0", caller(|_| {})),
        case(IstioMode, spec("services", json!({ "clusterIP": "None" })))
            .or("cluster IP", spec("services", json!({ "clusterIP": "10.0.0.9" }))),
        case(NoWaypoint, in_ambient_mode).or("istioctl waypoint apply -n shop", bind_waypoint),
        case(LoneSubset, two_versions)
            .or("a second pod", patch("pods", 4, json!({ "metadata": { "labels": { "version": "v2" } } }))),
        case(NoTunnel, both(beside_ztunnel, bind_waypoint)).or(
            "ISTIO_META_ENABLE_HBONE",
            patch("pods", 0, json!({ "metadata": { "labels": { "networking.istio.io/tunnel": "http" } } })),
        ),
        case(NoFilters, both(in_ambient_mode, bind_waypoint)).or("istio.ambient=true", add_waypoint_stub),
        case(IstioMode, proxyless)
            .or("proxyless-callers=false", annotated("services", "drainkeeper.io/proxyless-callers", "false".into()))
            .or(
                "give them sidecars",
                patch("pods", 4, json!({ "spec": { "containers": [{ "name": "istio-proxy" }] } })),
            ),
        case(
            CallersRule,
            both(
                spec("services", json!({ "ports": [{ "port": 80 }] })),
                add("destinationrules", "other", rule("theirs")),
            ),
        )
        .or("in shop", patch("destinationrules", 0, json!({ "metadata": { "namespace": "shop" } }))),
    ]
}

fn service_cases() -> Vec<Case> {
    let idle = |value: &str| {
        patch("services", 0, json!({ "metadata": { "annotations": { "drainkeeper.io/idle-timeout": value } } }))
    };
    let by_address =
        json!({ "host": "chat", "trafficPolicy": { "loadBalancer": { "consistentHash": { "useSourceIp": true } } } });
    let distribute = |to: Value| json!({ "localityLbSetting": { "distribute": [{ "from": "r/*", "to": to }] } });
    let waiting = |state: Value| {
        patch(
            "pods",
            0,
            json!({ "status": { "initContainerStatuses": [{ "name": "drainkeeper-init", "state": state }] } }),
        )
    };
    let accepting = |checks: &str| {
        let annotation =
            patch("services", 0, json!({ "metadata": { "annotations": { "drainkeeper.io/accept": checks } } }));
        both(annotation, spec("services", json!({ "type": "NodePort" })))
    };
    vec![
        case(NoHook, |it| it.services[0].pods[0].unprotected = true)
            .or("drainkeeper restart -n shop deployment/chat", |it| it.services[0].pods[0].unprotected = false),
        case(SessionKey, |it| it.services[0].requests_with_id = 0),
        case(SessionKey, |it| it.services[0].settings.clear()),
        case(SessionKey, both(|it| it.services[0].settings.clear(), add("destinationrules", "shop", by_address))),
        case(IdCollision, |it| it.services[0].id_collisions = 2),
        case(BadSetting, idle("soon")).or("1h30m", idle("1h30m")),
        case(BadSetting, spec("services", json!({ "selector": null })))
            .or("that has one", spec("services", json!({ "selector": { "app": "chat" } }))),
        case(BadSetting, accepting("asks")).or("in brackets", accepting("never-asks")),
        case(EndpointsDiffer, spec("services", json!({ "publishNotReadyAddresses": true })))
            .or("to false", spec("services", json!({ "publishNotReadyAddresses": false }))),
        case(EndpointsDiffer, spec("services", json!({ "internalTrafficPolicy": "Local" })))
            .or("to Cluster", spec("services", json!({ "internalTrafficPolicy": "Cluster" }))),
        case(EndpointsDiffer, spec("services", json!({ "ipFamilies": ["IPv4", "IPv6"] })))
            .or("SingleStack", spec("services", json!({ "ipFamilies": ["IPv4"] }))),
        case(EndpointsDiffer, mesh(distribute(json!({ "r/a/*": 100 }))))
            .or("failover", mesh(json!({ "localityLbSetting": { "failover": [{ "from": "r", "to": "s" }] } })))
            .or("\"*\"", mesh(distribute(json!({ "*": 100 })))),
        case(HookImage, waiting(json!({ "waiting": { "reason": "ImagePullBackOff" } })))
            .or("webhook.imagePullSecrets", waiting(json!({}))),
        case(TokenExpires, token("azure-identity-token", 3600))
            .or("token-expiration: \"21000\"", token("azure-identity-token", 21_000)),
        case(TokenExpires, token("vault", 7200)).or("expirationSeconds to 21000", token("vault", 21_000)),
    ]
}

fn rollout_cases() -> Vec<Case> {
    let template = json!({ "template": { "metadata": { "labels": { "app": "chat" } } } });
    let pool = |period: &str| json!({ "template": { "spec": { "terminationGracePeriod": period } } });
    let karpenter = || both(node_label("karpenter.sh/nodepool", "it".into()), add("nodepools", "", pool("30m")));
    let autoscaler = |seconds: u64| json!({ "containers": [{ "image": "cluster-autoscaler:1", "args": [format!("--max-graceful-termination-sec={seconds}")] }] });
    let quota = |pods: &'static str| {
        move |it: &mut Survey| {
            it.patch(
                "pods",
                0,
                json!({ "metadata": { "ownerReferences": [{ "kind": "ReplicaSet", "name": "chat-abc" }] } }),
            );
            let status = json!({ "status": { "hard": { "pods": pods }, "used": { "pods": "1" } } });
            it.objects.insert("resourcequotas", vec![object("shop", "team", status)]);
        }
    };
    let canary = |it: &mut Survey| {
        it.add("canaries", "shop", json!({ "targetRef": { "name": "chat" } }));
        it.patch("services", 0, json!({ "metadata": { "ownerReferences": [{ "kind": "Canary" }] } }));
    };
    let label = json!({ "drainkeeper.io/long-drain": "true" });
    let kept = || both(canary, spec("canaries", json!({ "service": { "apex": { "labels": label } } })));
    let two_services = json!({ "rules": [{ "backendRefs": [{ "name": "chat" }, { "name": "it" }] }] });
    let own_port = json!({ "selector": { "app": "chat" }, "ports": [{ "targetPort": 7800 }] });
    let headless = both(
        add("services", "shop", own_port.clone()),
        patch("services", 2, json!({ "spec": { "clusterIP": "None" } })),
    );
    vec![
        case(RolloutStalls, add("statefulsets", "shop", template))
            .or("use a Deployment", |it| drop(it.objects.remove("statefulsets")))
            .or("OnDelete", spec("statefulsets", json!({ "updateStrategy": { "type": "OnDelete" } }))),
        case(RolloutStalls, spec("deployments", json!({ "strategy": { "type": "Recreate" } })))
            .or("RollingUpdate", spec("deployments", json!({ "strategy": { "type": "RollingUpdate" } }))),
        case(WeightedRoute, add("virtualservices", "shop", split())),
        case(WeightedRoute, both(sibling, add("httproutes", "shop", two_services))),
        case(GroupDiffers, both(grouped, setting("session", "cookie:other")))
            .or("same three settings", setting("session", "cookie:sid")),
        case(GroupDiffers, both(grouped, spec("services", json!({ "ports": [{ "port": 80 }] }))))
            .or("same port", patch("services", 1, json!({ "spec": { "ports": [{ "port": 80 }] } }))),
        case(
            GroupUnreachable,
            both(grouped, patch("pods", 3, json!({ "metadata": { "labels": { "app": "ztunnel" } } }))),
        )
        .or("rolling update", |it| it.services.truncate(1)),
        case(GroupUnreachable, both(grouped, headless)).or("has a cluster IP", add("services", "shop", own_port)),
        case(NextVersionNoHook, spec("services", json!({ "selector": { "version": "v1" } })))
            .or("spec.template.metadata.labels", patch("pods", 0, json!({ "metadata": { "labels": label } }))),
        case(QuotaExhausted, quota("1")).or("pods to 2", quota("2")),
        case(FlaggerResets, canary)
            .or("spec.service.apex.labels", spec("canaries", json!({ "service": { "apex": { "labels": label } } }))),
        case(
            FlaggerResets,
            both(
                kept(),
                patch("services", 0, json!({ "metadata": { "annotations": { "drainkeeper.io/max-drain": "2h" } } })),
            ),
        )
        .or(
            "spec.service.apex.annotations",
            spec("canaries", json!({ "service": { "apex": { "annotations": { "drainkeeper.io/max-drain": "2h" } } } })),
        ),
        case(
            FlaggerResets,
            both(
                kept(),
                patch("services", 0, json!({ "metadata": { "labels": { "istio.io/persistent-session": "a" } } })),
            ),
        )
        .or(
            "unmanagedMetadata.labels",
            spec(
                "canaries",
                json!({ "service": { "unmanagedMetadata": { "labels": ["istio.io/persistent-session"] } } }),
            ),
        ),
        case(GraceCutShort, add("pods", "kube-system", autoscaler(900)))
            .or("sec=3660", patch("pods", 4, json!({ "spec": autoscaler(3660) }))),
        case(GraceCutShort, both(node_label("cloud.google.com/gke-nodepool", "a".into()), |it| it.autoscaled = true))
            .or("without its autoscaler", |it| it.autoscaled = false),
        case(GraceCutShort, node_label("cloud.google.com/gke-spot", "true".into()))
            .or("off spot nodes", node_label("cloud.google.com/gke-spot", Value::Null)),
        case(GraceCutShort, karpenter()).or("raise its terminationGracePeriod", spec("nodepools", pool("2h"))),
        case(DeletedAtOnce, karpenter())
            .or("such as to 2h1m", spec("nodepools", pool("2h1m")))
            .or("restart its pods", spec("pods", json!({ "terminationGracePeriodSeconds": 630 }))),
        case(NodeUpgradeFails, node_label("eks.amazonaws.com/nodegroup", "a".into())),
        case(NodeUpgradeFails, node_label("cloud.google.com/gke-nodepool", "a".into())),
        case(NodeUpgradeFails, node_label("kubernetes.azure.com/agentpool", "a".into())),
    ]
}

/// Each `kubectl annotate` of Services in `fix`, as what it does to the cluster and to the coordinator's settings.
fn printed_commands(fix: &str) -> Vec<Change> {
    let command = |rest: &str| -> Change {
        let (services, setting) = rest.split_once(" drainkeeper.io/").unwrap();
        let (key, value) = setting.split_once('=').unwrap();
        let value = value.strip_prefix('\'').map_or(value.split([' ', ',', ';']).next(), |it| it.split('\'').next());
        let (services, key, value) = (services.to_owned(), key.to_owned(), value.unwrap().to_owned());
        Box::new(move |it| {
            it.patch(
                "services",
                0,
                json!({ "metadata": { "annotations": { format!("drainkeeper.io/{key}"): value } } }),
            );
            let named = it.services.iter_mut().filter(|service| services.split(' ').any(|name| name == service.name));
            for service in named.filter(|_| key != "accept") {
                service.settings.insert(key.clone(), value.clone());
                // The coordinator counts anew under a new carrier.
                service.requests_with_id = if key == "session" { service.requests } else { service.requests_with_id };
            }
        })
    };
    fix.split("kubectl -n shop annotate --overwrite service ").skip(1).map(command).collect()
}

#[test]
fn each_way_of_each_fix_clears_its_finding() {
    let cases = [install_cases(), caller_cases(), service_cases(), rollout_cases()].into_iter().flatten();
    let mut covered = BTreeSet::new();
    for Case { check, fault, remedies } in cases {
        let findings = |remedy: &dyn Fn(&mut Survey)| {
            let mut survey = healthy();
            fault(&mut survey);
            remedy(&mut survey);
            let mut findings = examine(&survey);
            findings.retain(|finding| finding.check == check && !finding.problem.ends_with("accepts this"));
            findings
        };
        let fix = findings(&|_| {}).into_iter().next().unwrap_or_else(|| panic!("{check} is not found")).fix;
        remedies.iter().for_each(|(words, _)| assert!(fix.contains(words), "{check}: {fix:?} lacks {words:?}"));
        let ways: Vec<Change> = remedies.into_iter().map(|(_, it)| it).chain(printed_commands(&fix)).collect();
        assert!(!ways.is_empty(), "{check}: nothing carries out {fix:?}");
        for (index, way) in ways.iter().enumerate() {
            assert_eq!(findings(way), [], "way {index} of {fix:?}");
        }
        covered.insert(check);
    }
    assert_eq!(Vec::from_iter(covered), Check::value_variants());
}
