//! The checks of node upgrades, Karpenter, quotas and Flagger. The healthy pod has 1h of drain and 30s of its own grace.

use serde_json::{Value, json};

use super::{Survey, found, object};

fn on_node(label: &str, settings: &[(&str, &str)]) -> String {
    found(|it| {
        it.patch("nodes", 0, json!({ "metadata": { "labels": { label: "workers" } } }));
        it.services[0].settings.extend(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())));
    })
}

#[test]
fn a_hold_that_would_fail_a_node_upgrade_is_found_and_its_fix_clears_it() {
    let (eks, aks) = ("eks.amazonaws.com/nodegroup", "kubernetes.azure.com/agentpool");
    for (label, timeout, fits) in [(eks, "15m", "13m30s"), (aks, "30m", "28m30s")] {
        let finding: String = on_node(label, &[]);
        assert!(finding.starts_with("Warning node-upgrade-fails Service shop/chat: An evicted pod may stay for 1h30s"));
        assert!(finding.contains(&format!("workers fails after {timeout}")), "{finding}");
        assert!(finding.ends_with(&format!("drainkeeper.io/max-eviction-drain={fits}")), "{finding}");
        assert_eq!(on_node(label, &[("max-eviction-drain", fits)]), "");
        assert_eq!(on_node(label, &[("max-drain", fits)]), "");
    }
    assert!(on_node(eks, &[("max-eviction-drain", "14m45s")]).starts_with("Warning"), "its own grace counts too");
    assert!(on_node(aks, &[("max-eviction-drain", "45m")]).starts_with("Note"));
}

#[test]
fn the_fix_for_aks_keeps_each_check_that_is_already_accepted() {
    let finding: String = found(|it| {
        it.patch("nodes", 0, json!({ "metadata": { "labels": { "kubernetes.azure.com/agentpool": "workers" } } }));
        it.patch(
            "services",
            0,
            json!({ "metadata": { "annotations": { "drainkeeper.io/accept": "single_replica" } } }),
        );
    });
    assert!(finding.contains("drainkeeper.io/accept=node-upgrade-fails,single-replica"), "{finding}");
}

#[test]
fn a_node_pool_must_outlast_the_pods_whole_grace_period() {
    let with_period = |period: Value| {
        found(|it| {
            it.patch("nodes", 0, json!({ "metadata": { "labels": { "karpenter.sh/nodepool": "it" } } }));
            it.add("nodepools", "", json!({ "template": { "spec": { "terminationGracePeriod": period } } }));
            // A pod keeps the grace period that it was made with.
            it.services[0].settings.insert("max-drain".into(), "5m".into());
        })
    };
    assert!(with_period("1h".into()).starts_with("Warning deleted-at-once NodePool it: "));
    assert_eq!([with_period("2h".into()), with_period(Value::Null)], ["", ""]);
}

/// The fix, for a pod that asks for 350m of CPU beside its sidecar, and 1Gi of memory while it starts.
fn quota_fix(spec: Value, hard: Value, used: Value, change: fn(&mut Survey)) -> String {
    let finding: String = found(|it| {
        let asks = |cpu: &str, memory: &str| json!({ "requests": { "cpu": cpu, "memory": memory } });
        let init = json!([{ "resources": asks("0.1", "1Gi") }, { "restartPolicy": "Always", "resources": asks("100m", "64Mi") }]);
        let containers = json!([{ "name": "istio-proxy", "resources": asks("250m", "128M") }]);
        let metadata = json!({ "ownerReferences": [{ "kind": "ReplicaSet", "name": "chat-abc" }] });
        it.patch(
            "pods",
            0,
            json!({ "metadata": metadata, "spec": { "initContainers": init, "containers": containers } }),
        );
        let quota: Value = object("shop", "team", json!({ "spec": spec, "status": { "hard": hard, "used": used } }));
        it.objects.insert("resourcequotas", vec![quota]);
        change(it);
    });
    finding.rsplit("Fix: in spec.hard, raise ").next().unwrap().into()
}

#[test]
fn a_quota_needs_room_for_a_second_set_of_pods() {
    let used = json!({ "pods": "1", "cpu": "350m", "requests.memory": "1Gi", "limits.cpu": "9", "secrets": "5" });
    let fix = |hard: Value| quota_fix(json!({}), hard, used.clone(), |_| {});
    assert_eq!(
        fix(json!({ "pods": "1", "cpu": "699m", "requests.memory": "2G" })),
        "cpu to 700m, pods to 2, requests.memory to 2048Mi"
    );
    assert_eq!(
        fix(json!({ "pods": "1k", "cpu": "0.7", "requests.memory": "2Gi", "limits.cpu": "1", "secrets": "5" })),
        ""
    );
}

#[test]
fn a_quota_is_judged_by_its_scopes_and_without_the_pods_that_are_leaving() {
    let full = json!({ "pods": "2" });
    let fix = |spec: Value, change: fn(&mut Survey)| quota_fix(spec, full.clone(), full.clone(), change);
    let by_class = |operator: &str| json!({ "scopeSelector": { "matchExpressions": [{ "scopeName": "PriorityClass", "operator": operator, "values": ["high"] }] } });
    for spec in [json!({ "scopes": ["NotTerminating", "NotBestEffort"] }), by_class("NotIn")] {
        assert_eq!(fix(spec, |_| {}), "pods to 3");
    }
    for spec in [json!({ "scopes": ["BestEffort"] }), by_class("In")] {
        assert_eq!(fix(spec, |_| {}), "");
    }
    let add_leaving_pod = |it: &mut Survey| {
        let pod: Value = object("shop", "old", json!({ "metadata": { "deletionTimestamp": "2027-01-15T08:00:00Z" } }));
        it.objects.entry("pods").or_default().push(pod);
    };
    assert_eq!(fix(json!({}), add_leaving_pod), "");
}

/// `chat` is older than its Canary. Flagger owns `chat-primary`, which has this metadata.
fn with_canary(service_spec: Value, mut metadata: Value, change: fn(&mut Survey)) -> String {
    found(|it| {
        it.add("canaries", "shop", json!({ "targetRef": { "name": "chat" }, "service": service_spec }));
        metadata["ownerReferences"] = json!([{ "kind": "Canary", "name": "it" }]);
        let primary = json!({ "metadata": metadata, "spec": { "selector": { "app": "chat-primary" } } });
        it.objects.entry("services").or_default().push(object("shop", "chat-primary", primary));
        change(it);
    })
}

#[test]
fn what_flagger_would_take_off_a_service_is_found() {
    let label = json!({ "drainkeeper.io/long-drain": "true" });
    let settings = json!({ "drainkeeper.io/max-drain": "2h" });
    let all = json!({
        "labels": { "drainkeeper.io/long-drain": "true", "istio.io/persistent-session": "drainkeeper" },
        "annotations": settings,
    });
    let findings: String = with_canary(json!({}), all.clone(), |_| {});
    assert_eq!(findings.lines().filter(|line| line.starts_with("Error flagger-resets Canary shop/it: ")).count(), 3);
    for field in ["primary.labels", "primary.annotations", "unmanagedMetadata.labels"] {
        assert!(findings.contains(&format!("spec.service.{field}")), "{findings}");
    }
    let sound = json!({
        "primary": { "labels": label, "annotations": settings },
        "unmanagedMetadata": { "labels": ["istio.io/persistent-session"] },
    });
    assert_eq!(with_canary(sound, all, |_| {}), "");
}

#[test]
fn a_label_that_flagger_has_taken_off_is_missed_only_where_it_was_meant() {
    assert!(with_canary(json!({}), json!({}), |_| {}).contains("off Service shop/chat-primary"));
    let unlabel = |it: &mut Survey| it.patch("services", 0, json!({ "metadata": { "labels": null } }));
    assert_eq!(with_canary(json!({}), json!({}), unlabel), "");
}

#[test]
fn a_next_version_that_the_webhook_cannot_know_is_found_and_its_fix_clears_it() {
    let with_selector = |selector: &Value, pod_labels: Value| {
        found(|it| {
            let metadata = json!({ "annotations": { "drainkeeper.io/max-drain": "2h" } });
            it.patch("services", 0, json!({ "metadata": metadata, "spec": { "selector": selector } }));
            it.patch("pods", 0, json!({ "metadata": { "labels": pod_labels } }));
        })
    };
    let hash = "rollouts-pod-template-hash";
    for (selector, severity) in [(json!({ "app": null, hash: "a" }), "Warning"), (json!({ "version": "v1" }), "Note")] {
        let finding: String = with_selector(&selector, json!({}));
        assert!(finding.starts_with(&format!("{severity} next-version-no-hook Service shop/chat: ")), "{finding}");
        assert!(finding.contains(r#"add drainkeeper.io/long-drain: "true" to spec.template.metadata.labels"#));
        assert!(finding.contains(r#"drainkeeper.io/max-drain: "2h""#), "{finding}");
        assert_eq!(with_selector(&selector, json!({ "drainkeeper.io/long-drain": "true" })), "");
    }
    assert_eq!(with_selector(&json!({ hash: "a" }), json!({})), "");
}

#[test]
fn the_autoscalers_limit_is_no_finding_once_evictions_are_lengthened_or_limited() {
    for (key, value, is_found) in
        [("outlast-evictions", "true", false), ("max-eviction-drain", "9m", false), ("max-eviction-drain", "11m", true)]
    {
        let findings = found(|survey| {
            survey.autoscaled = true;
            survey.services[0].settings.insert(key.into(), value.into());
        });
        assert_eq!(findings.contains("grace-cut-short"), is_found, "{key}: {findings}");
    }
}

#[test]
fn a_split_between_services_is_sound_only_within_a_group_that_agrees() {
    let split = |group: &str, session: &str, port: u16| {
        found(|survey| {
            survey.services[0].settings.insert("group".into(), "chat".into());
            let settings = [("group".into(), group.into()), ("session".into(), session.into())].into();
            survey.services.push(crate::server::proto::Service {
                name: "it".into(),
                settings,
                ..survey.services[0].clone()
            });
            survey.patch("services", 0, json!({ "spec": { "ports": [{ "port": 80 }] } }));
            survey.add("services", "shop", json!({ "selector": { "app": "next" }, "ports": [{ "port": port }] }));
            survey.add(
                "httproutes",
                "shop",
                json!({ "rules": [{ "backendRefs": [{ "name": "chat" }, { "name": "it" }] }] }),
            );
        })
    };
    assert_eq!(split("Chat", "cookie:sid", 80), "");
    assert!(split("none", "cookie:sid", 80).contains("annotate --overwrite service chat it drainkeeper.io/group=chat"));
    assert!(split("chat", "cookie:other", 80).contains("group-differs Service shop/it"));
    assert!(split("chat", "cookie:sid", 81).contains("whose ports differ"));
}

#[test]
fn a_group_whose_pods_can_have_no_entries_is_an_error() {
    let grouped = |change: fn(&mut Survey)| {
        found(|survey| {
            survey.services[0].settings.insert("group".into(), "chat".into());
            survey.services.push(crate::server::proto::Service { name: "next".into(), ..survey.services[0].clone() });
            change(survey);
        })
    };
    assert_eq!(grouped(|_| {}), "");
    let ztunnel = grouped(|survey| survey.patch("pods", 3, json!({ "metadata": { "labels": { "app": "ztunnel" } } })));
    assert!(ztunnel.contains("group-unreachable Service shop/chat: ztunnel"), "{ztunnel}");
    let headless = grouped(|survey| {
        let spec = json!({ "clusterIP": "None", "selector": { "app": "chat" }, "ports": [{ "targetPort": 7800 }] });
        survey.add("services", "shop", spec);
    });
    assert!(headless.contains("only a headless Service exposes"), "{headless}");
}
