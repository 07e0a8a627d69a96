//! Each check, on a healthy cluster with one thing changed.

mod ambient;
mod fixes;
mod releases;

use serde_json::{Value, json};

use super::*;
use crate::server::proto::{Pod, Service};

fn object(namespace: &str, name: &str, mut rest: Value) -> Value {
    json_patch::merge(&mut rest, &json!({ "metadata": { "namespace": namespace, "name": name } }));
    rest
}

fn pod(namespace: &str, name: &str, labels: Value, node: &str, container: Value) -> Value {
    let status =
        json!({ "phase": "Running", "podIP": "10.1.2.3", "conditions": [{ "type": "Ready", "status": "True" }] });
    object(
        namespace,
        name,
        json!({ "metadata": { "labels": labels }, "spec": { "nodeName": node, "containers": [container] }, "status": status }),
    )
}

fn healthy() -> Survey {
    let ours = json!({ "app.kubernetes.io/name": "drainkeeper", "app.kubernetes.io/component": "coordinator" });
    let mut chat = pod("shop", "chat-0", json!({ "app": "chat" }), "a", json!({ "name": "istio-proxy" }));
    chat["metadata"]["annotations"] =
        json!({ "drainkeeper.io/hook": r#"{"ownGraceSeconds":30,"sidecar":true,"ownPreStop":false}"# });
    chat["spec"]["terminationGracePeriodSeconds"] = 3630.into();
    let pods = vec![
        chat,
        pod("dk", "one", ours.clone(), "a", json!({ "args": ["serve"] })),
        pod("dk", "two", ours, "b", json!({ "args": ["serve"] })),
        pod(
            "istio-system",
            "istiod",
            json!({ "app": "istiod" }),
            "a",
            json!({ "image": "hub:5000/pilot:1.30.2-distroless" }),
        ),
    ];
    let service = json!({ "metadata": { "labels": { "drainkeeper.io/long-drain": "true" } }, "spec": { "selector": { "app": "chat" } } });
    let template = json!({ "spec": { "template": { "metadata": { "labels": { "app": "chat" } } } } });
    let objects = [
        ("pods", pods),
        ("services", vec![object("shop", "chat", service)]),
        ("deployments", vec![object("shop", "chat", template)]),
        (
            "envoyfilters",
            ["filters", "services", "stub"]
                .map(|it| object("istio-system", &format!("drainkeeper-{it}"), json!({})))
                .into(),
        ),
        ("nodes", vec![object("", "a", json!({}))]),
        (
            "namespaces",
            vec![object("", "dk", json!({ "metadata": { "labels": { "kubernetes.io/metadata.name": "dk" } } }))],
        ),
    ];
    let service = Service {
        namespace: "shop".into(),
        name: "chat".into(),
        settings: [("session".into(), "cookie:sid".into())].into(),
        pods: vec![Pod { name: "chat-0".into(), ..Default::default() }],
        requests: 50,
        requests_with_id: 1,
        ..Default::default()
    };
    Survey { in_cluster: true, services: vec![service], objects: objects.into(), ..Survey::default() }
}

impl Survey {
    fn add(&mut self, kind: &'static str, namespace: &str, spec: Value) {
        self.objects.entry(kind).or_default().push(object(namespace, "it", json!({ "spec": spec })));
    }

    /// As the chart's `istio.namespaces` does.
    fn limit_to(&mut self, namespaces: &[&str]) {
        let args: Vec<String> = namespaces.iter().map(|it| format!("--istio-namespaces={it}")).collect();
        self.patch("pods", 1, json!({ "spec": { "containers": [{ "args": args }] } }));
        self.make_filters_in(namespaces);
    }

    fn make_filters_in(&mut self, namespaces: &[&str]) {
        let missing = crate::cluster::istio::filters::missing(namespaces, &Default::default()).collect::<Vec<_>>();
        self.objects
            .insert("envoyfilters", missing.iter().map(|it| object(&it.namespace, &it.name, json!({}))).collect());
    }

    fn patch(&mut self, kind: &str, index: usize, patch: Value) {
        json_patch::merge(&mut self.objects.get_mut(kind).unwrap()[index], &patch);
    }
}

fn found(change: impl FnOnce(&mut Survey)) -> String {
    let mut survey = healthy();
    change(&mut survey);
    let line = |it: &Finding| format!("{:?} {} {}: {} Fix: {}", it.severity, it.check, it.object, it.problem, it.fix);
    examine(&survey).iter().map(line).collect::<Vec<_>>().join("\n")
}

fn split() -> Value {
    let to = |subset| json!({ "destination": { "host": "chat", "subset": subset }, "weight": 50 });
    json!({ "http": [{ "route": [to("v1"), to("v2")] }] })
}

#[test]
fn a_healthy_cluster_has_no_finding() {
    assert_eq!(found(|_| {}), "");
    let across = found(|it| {
        it.add("virtualservices", "shop", split());
        it.services[0].settings.insert("across-subsets".into(), "true".into());
    });
    let short = found(|it| {
        it.autoscaled = true;
        it.services[0].settings.insert("max-drain".into(), "9m".into());
    });
    assert_eq!((across, short), Default::default());
}

#[test]
fn each_fault_is_found_and_has_a_fix() {
    let faults: [fn(&mut Survey); 22] = [
        |it| it.services[0].pods[0].unprotected = true,
        |it| it.services[0].requests_with_id = 0,
        |it| it.services[0].settings.clear(),
        |it| it.services[0].requests = 0,
        |it| it.add("networkpolicies", "shop", json!({ "policyTypes": ["Egress"] })),
        |it| it.add("sidecars", "shop", json!({ "egress": [{ "hosts": ["istio-system/*"] }] })),
        |it| it.patch("services", 0, json!({ "spec": { "type": "LoadBalancer" } })),
        |it| it.add("ingresses", "shop", json!({ "defaultBackend": { "service": { "name": "chat" } } })),
        |it| it.limit_to(&["other"]),
        |it| it.add("virtualservices", "shop", split()),
        |it| {
            it.add(
                "httproutes",
                "shop",
                json!({ "rules": [{ "backendRefs": [{ "name": "chat" }, { "name": "canary" }] }] }),
            )
        },
        |it| it.patch("pods", 3, json!({ "spec": { "containers": [{ "image": "pilot:1.24.0" }] } })),
        ambient::in_ambient_mode,
        |it| it.patch("services", 0, json!({ "spec": { "clusterIP": "None" } })),
        |it| it.patch("pods", 2, json!({ "status": { "conditions": [] } })),
        |it| it.patch("pods", 2, json!({ "spec": { "nodeName": "a" } })),
        |it| {
            it.add("pods", "kube-system", json!({ "containers": [{ "image": "cluster-autoscaler:1", "command": ["--max-graceful-termination-sec=900"] }] }))
        },
        |it| it.patch("nodes", 0, json!({ "metadata": { "labels": { "cloud.google.com/gke-spot": "true" } } })),
        |it| {
            it.patch("nodes", 0, json!({ "metadata": { "labels": { "karpenter.sh/nodepool": "it" } } }));
            it.add("nodepools", "", json!({ "template": { "spec": { "terminationGracePeriod": "30m" } } }));
        },
        |it| it.patch("deployments", 0, json!({ "spec": { "strategy": { "type": "Recreate" } } })),
        |it| it.add("statefulsets", "shop", json!({ "template": { "metadata": { "labels": { "app": "chat" } } } })),
        |it| {
            it.patch(
                "services",
                0,
                json!({ "metadata": { "annotations": { "drainkeeper.io/idle-timeout": "soon\u{1b}[2J" } } }),
            )
        },
    ];
    let findings = faults.map(found);
    assert!(findings.iter().all(|text| !text.is_empty() && !text.contains('\u{1b}')), "{findings:#?}");
    insta::assert_snapshot!(findings.join("\n\n"));
}

#[test]
fn a_network_policy_is_read_as_kubernetes_reads_it() {
    let blocks = |namespace: &str, spec: Value| !found(|it| it.add("networkpolicies", namespace, spec)).is_empty();
    let egress = |rule: Value| blocks("shop", json!({ "policyTypes": ["Egress"], "egress": [rule] }));
    let to_us = json!([{ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "dk" } } }]);
    for rule in [
        json!({}),
        json!({ "to": to_us, "ports": [{ "port": 7443 }, { "port": "webhook" }] }),
        json!({ "to": [{ "ipBlock": { "cidr": "10.0.0.0/8" } }], "ports": [{ "port": 7000, "endPort": 9000 }] }),
    ] {
        assert!(!egress(rule.clone()), "{rule}");
    }
    for rule in [
        json!({ "to": to_us, "ports": [{ "port": 7443 }] }),
        json!({ "ports": [{ "protocol": "UDP" }] }),
        json!({ "to": [{ "podSelector": {} }] }),
        json!({ "to": [{ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["10.1.0.0/16"] } }] }),
    ] {
        assert!(egress(rule.clone()), "{rule}");
    }
    assert!(
        blocks("dk", json!({ "policyTypes": ["Ingress"] })) && !blocks("shop", json!({ "policyTypes": ["Ingress"] }))
    );
    assert!(!blocks(
        "shop",
        json!({ "policyTypes": ["Egress"], "podSelector": { "matchLabels": { "app": "other" } } })
    ));
}

#[test]
fn a_sidecars_hosts_are_read_as_istio_reads_them() {
    let hides =
        |host: &str| !found(|it| it.add("sidecars", "shop", json!({ "egress": [{ "hosts": [host] }] }))).is_empty();
    let seen =
        ["./*", "*/*", "shop/chat.shop.svc.cluster.local", "*/*.shop.svc.cluster.local", "*/*.svc.cluster.local"];
    let hidden = ["~/*", "other/*", "./cart.shop.svc.cluster.local", "*/*.other.svc.cluster.local"];
    assert_eq!((seen.map(hides), hidden.map(hides)), ([false; 5], [true; 4]));
}

#[test]
fn a_callers_own_rule_is_named_if_it_has_a_key_or_a_subset_that_we_lack() {
    let rule = |cookie: &str, subset: &str| {
        let policy = json!({ "loadBalancer": { "consistentHash": { "httpCookie": { "name": cookie } } } });
        json!({ "host": "chat.shop.svc.cluster.local", "trafficPolicy": policy, "subsets": [{ "name": subset }] })
    };
    let with = |theirs: Value| {
        found(|it| {
            it.patch("services", 0, json!({ "spec": { "ports": [{ "port": 80 }] } }));
            it.add("destinationrules", "shop", rule("sid", "v1"));
            it.add("destinationrules", "other", theirs);
        })
    };
    assert_eq!(with(rule("sid", "v1")), "");
    let named = with(rule("theirs", "v2"));
    assert!(named.starts_with("Note callers-rule DestinationRule other/it"), "{named}");
    assert!(named.contains("the key cookie:theirs, the subset v2"), "{named}");
}

#[test]
fn a_proxyless_pod_is_an_error_only_where_it_costs_a_service_its_label() {
    let with = |namespace: &str| {
        let env = json!([{ "name": "ISTIO_META_GENERATOR", "value": "grpc" }]);
        let mut agent = pod(namespace, "it", json!({}), "a", json!({ "name": "istio-proxy", "env": env }));
        agent["metadata"]["annotations"] = json!({ "sidecar.istio.io/status": "{}" });
        let app = json!({ "name": "app", "env": [{ "name": "GRPC_XDS_BOOTSTRAP" }] });
        agent["spec"]["containers"].as_array_mut().unwrap().push(app);
        found(|it| it.objects.get_mut("pods").unwrap().push(agent))
    };
    assert_eq!(with("other"), "");
    let named = with("shop");
    assert!(named.starts_with("Error istio-mode Service shop/chat") && named.contains("shop/it"), "{named}");
}

#[test]
fn an_annotation_accepts_the_findings_of_one_check_on_its_own_object() {
    let accepting = |kind: &'static str, checks: &str| {
        found(|survey| {
            survey.patch("deployments", 0, json!({ "spec": { "strategy": { "type": "Recreate" } } }));
            survey.patch(kind, 0, json!({ "metadata": { "annotations": { "drainkeeper.io/accept": checks } } }));
        })
    };
    assert!(accepting("deployments", "no-hook, Rollout_Stalls\r\n").starts_with("Note rollout-stalls Deployment"));
    for (kind, checks) in [("deployments", "no-hook"), ("services", "rollout-stalls")] {
        let findings = accepting(kind, checks);
        assert!(findings.starts_with("Warning rollout-stalls") && findings.lines().count() == 1, "{findings}");
    }
    assert!(accepting("deployments", "stalls").contains(r#""stalls" is not one of doctor's checks"#));
}

#[test]
fn findings_of_the_mesh_and_of_drainkeeper_itself_can_be_accepted_too() {
    let findings = |checks: &str| {
        found(|it| {
            let metadata = json!({ "labels": { "app": "istiod" }, "annotations": { "drainkeeper.io/accept": checks } });
            let mesh = json!({ "metadata": metadata, "mesh": { "rootNamespace": "other" } });
            it.objects.insert("configmaps", vec![object("istio-system", "istio", mesh)]);
            let deployments = [("istio-system", "istiod"), ("dk", "drainkeeper")];
            it.objects.insert(
                "deployments",
                deployments.map(|(namespace, name)| object(namespace, name, json!({ "metadata": metadata }))).into(),
            );
            it.patch("pods", 3, json!({ "spec": { "containers": [{ "image": "pilot:1.40.0" }] } }));
            it.faults.push("no_mesh_roots".into());
        })
    };
    let notes = |checks: &str| findings(checks).lines().filter(|line| line.starts_with("Note")).count();
    assert_eq!((findings("").lines().count(), notes(""), notes("no-filters istio-version no-mesh-roots")), (3, 0, 3));
}
