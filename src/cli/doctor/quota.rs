//! Checks that a namespace's quotas have room for a rollout. A draining pod counts for quota until it has gone, so a
//! rollout can need a second whole set of pods.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Severity::Warning;
use super::survey::{Survey, items, name_of, text};
use super::{Check, Findings};
use crate::drain::state::plural;
use crate::server::proto::Service;

/// Sums of decimal fractions are not exact.
const ROUNDING: f64 = 1e-6;

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    // Only a ReplicaSet's pods are replaced while they drain.
    let mut replica_sets: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
    for pod in survey.pods_of(service) {
        if let Some(owner) = items(&pod["metadata"]["ownerReferences"]).find(|owner| owner["kind"] == "ReplicaSet") {
            replica_sets.entry(text(&owner["name"])).or_default().push(pod);
        }
    }
    let is_leaving = |pod: &&Value| {
        pod["metadata"]["deletionTimestamp"].is_string()
            && !["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
    };
    // Terminating pods are not counted, since their share of the quota will be freed anyway.
    let leaving: Vec<&Value> = survey.in_namespace("pods", &service.namespace).filter(is_leaving).collect();

    for quota in survey.in_namespace("resourcequotas", &service.namespace) {
        for (replica_set, pods) in &replica_sets {
            let short: Vec<String> = shortfalls(quota, pods, &leaving);
            if !short.is_empty() {
                let problem: String = format!(
                    "It has no room for a rollout of ReplicaSet {replica_set}, whose {} would drain beside the new \
                     ones. The rollout would stall until their sessions end",
                    plural(pods.len() as u64, "pod")
                );
                let fix: String = format!("in spec.hard, raise {}", short.join(", "));
                findings.add(
                    Warning,
                    Check::QuotaExhausted,
                    &format!("ResourceQuota {}", name_of(quota)),
                    &problem,
                    &fix,
                );
            }
        }
    }
}

/// Each limit that a second set of `pods` would exceed, with what it needs to be.
fn shortfalls(quota: &Value, pods: &[&Value], leaving: &[&Value]) -> Vec<String> {
    let limits = quota["status"]["hard"].as_object().into_iter().flatten();
    let short = limits.filter_map(|(resource, hard)| {
        let total = |pods: &[&Value]| -> f64 {
            pods.iter().filter(|pod| is_in_scope(quota, pod)).map(|pod| usage(pod, resource)).sum()
        };
        let needed: f64 = quantity(&quota["status"]["used"][resource])? - total(leaving) + total(pods);
        (total(pods) > 0.0 && needed > quantity(hard)? + ROUNDING)
            .then(|| format!("{resource} to {}", show(resource, needed)))
    });
    short.collect()
}

/// Whether the quota applies to `pod`. An unknown scope matches no pod.
fn is_in_scope(quota: &Value, pod: &Value) -> bool {
    let has = |scope: &str| match scope {
        "Terminating" => !pod["spec"]["activeDeadlineSeconds"].is_null(),
        "NotTerminating" => pod["spec"]["activeDeadlineSeconds"].is_null(),
        "BestEffort" => pod["status"]["qosClass"] == "BestEffort",
        "NotBestEffort" => pod["status"]["qosClass"] != "BestEffort",
        "PriorityClass" => pod["spec"]["priorityClassName"].is_string(),
        _ => false,
    };
    let is_listed = |rule: &Value| items(&rule["values"]).any(|class| *class == pod["spec"]["priorityClassName"]);
    let matches = |rule: &Value| match text(&rule["operator"]) {
        "In" => is_listed(rule),
        "NotIn" => !is_listed(rule),
        "DoesNotExist" => !has(text(&rule["scopeName"])),
        _ => has(text(&rule["scopeName"])),
    };
    items(&quota["spec"]["scopes"]).map(text).all(has)
        && items(&quota["spec"]["scopeSelector"]["matchExpressions"]).all(matches)
}

/// What a pod counts for under one of a quota's limits.
fn usage(pod: &Value, resource: &str) -> f64 {
    let (field, name): (&str, &str) = match resource.split_once('.') {
        _ if ["pods", "count/pods"].contains(&resource) => return 1.0,
        Some((field @ ("requests" | "limits"), name)) => (field, name),
        _ => ("requests", resource),
    };
    let (spec, of) = (&pod["spec"], |holder: &Value| quantity(&holder["resources"][field][name]));
    // Each init container runs beside the native sidecars that come before it.
    let (mut sidecars, mut peak): (f64, f64) = (0.0, 0.0);
    for container in items(&spec["initContainers"]) {
        let amount: f64 = of(container).unwrap_or(0.0);
        peak = peak.max(sidecars + amount);
        if container["restartPolicy"] == "Always" {
            sidecars += amount;
        }
    }
    let running: f64 = sidecars + items(&spec["containers"]).filter_map(of).sum::<f64>();
    of(spec).unwrap_or(running.max(peak)) + quantity(&spec["overhead"][name]).unwrap_or(0.0)
}

/// Reads a Kubernetes quantity, such as `250m`, `2Gi` or `1e3`.
fn quantity(value: &Value) -> Option<f64> {
    let written: &str = value.as_str()?;
    let number: &str = written.trim_end_matches(char::is_alphabetic);
    let power = |suffixes: &[&str]| suffixes.iter().position(|suffix| *suffix == &written[number.len()..]);
    let scale: f64 = match power(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some(index) => 1024_f64.powi(index as i32 + 1),
        None => 1000_f64.powi(power(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"])? as i32 - 3),
    };
    Some(number.parse::<f64>().ok()? * scale)
}

/// Rounded up, in the resource's usual unit.
fn show(resource: &str, amount: f64) -> String {
    let (unit, suffix): (f64, &str) = match resource.rsplit('.').next().unwrap_or_default() {
        "cpu" => (1e-3, "m"),
        "memory" | "ephemeral-storage" => (1024.0 * 1024.0, "Mi"),
        _ => (1.0, ""),
    };
    format!("{}{suffix}", (amount / unit - ROUNDING).ceil())
}
