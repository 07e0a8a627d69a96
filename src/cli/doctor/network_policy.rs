//! Checks that NetworkPolicies let each proxy and each hook reach the coordinator.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

use super::Severity::Error;
use super::survey::{Survey, has_proxy, items, map, name_of, text};
use super::{Check, Findings, some_of};
use crate::cluster::inject::HOOK_ANNOTATION;
use crate::drain::model::Name;

/// A port of the coordinator, by number and by name, and what calls it.
struct Port(u64, &'static str, &'static str);

const MESH: Port = Port(7443, "mesh", "proxies never ask");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Egress,
    Ingress,
}

pub fn check(survey: &Survey, findings: &mut Findings) {
    let Some(coordinator) = survey.coordinators().next() else { return };
    let home = name_of(coordinator).namespace;
    let hook = Port(survey.webhook_port(), "webhook", "hooks hear of no session");
    let mut blocked: BTreeMap<_, Vec<String>> = BTreeMap::new();
    // NetworkPolicies do not apply to a pod on the host network.
    for pod in
        survey.all("pods").filter(|pod| pod["spec"]["hostNetwork"] != true && pod["status"]["phase"] == "Running")
    {
        let has_hook = pod["metadata"]["annotations"].get(HOOK_ANNOTATION).is_some();
        let name = name_of(pod);
        let ports = [has_proxy(pod).then_some(&MESH), has_hook.then_some(&hook)];
        for port in
            ports.into_iter().flatten().filter(|_| survey.namespace.is_empty() || name.namespace == survey.namespace)
        {
            for (direction, subject, peer) in
                [(Direction::Egress, pod, coordinator), (Direction::Ingress, coordinator, pod)]
            {
                if let Some(policy) = refusing(survey, direction, subject, peer, port) {
                    blocked.entry((policy, direction, port.0, port.2)).or_default().push(name.to_string());
                }
            }
        }
    }
    for ((policy, direction, port, effect), pods) in blocked {
        let problem = format!("It keeps {} from the coordinator's port {port}, so their {effect}", some_of(pods));
        let fix = match direction {
            Direction::Egress => format!(
                "add the egress rule {{to: [{{namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {home}}}}}}}], \
                 ports: [{{port: 7443}}, {{port: {}}}]}}",
                hook.0
            ),
            Direction::Ingress => "set the chart's networkPolicy.enabled=true, which opens those ports".into(),
        };
        findings.add(Error, Check::NeverAsks, &format!("NetworkPolicy {policy}"), &problem, &fix);
    }
}

/// One of the policies that isolate `subject`, if none of them lets it talk to `peer`.
fn refusing(survey: &Survey, direction: Direction, subject: &Value, peer: &Value, port: &Port) -> Option<Name> {
    let (kind, rules, peers) =
        if direction == Direction::Egress { ("Egress", "egress", "to") } else { ("Ingress", "ingress", "from") };
    let namespace = text(&subject["metadata"]["namespace"]);
    let mut isolating = survey.in_namespace("networkpolicies", namespace).filter(|policy| {
        items(&policy["spec"]["policyTypes"]).any(|listed| listed == kind)
            && matches(&policy["spec"]["podSelector"], subject)
    });
    let allows = |rule: &Value| {
        any_or_none(&rule["ports"], |entry| names_port(entry, port))
            && any_or_none(&rule[peers], |entry| names_peer(survey, entry, namespace, peer))
    };
    let allowed = isolating.clone().any(|policy| items(&policy["spec"][rules]).any(allows));
    isolating.next().filter(|_| !allowed).map(name_of)
}

fn any_or_none(list: &Value, fits: impl FnMut(&Value) -> bool) -> bool {
    items(list).next().is_none() || items(list).any(fits)
}

fn names_port(entry: &Value, Port(number, name, _): &Port) -> bool {
    let in_range = entry["port"]
        .as_u64()
        .is_some_and(|first| (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(number));
    entry["protocol"].as_str().is_none_or(|protocol| protocol == "TCP")
        && (entry["port"].is_null() || entry["port"] == *name || in_range)
}

fn names_peer(survey: &Survey, entry: &Value, own_namespace: &str, peer: &Value) -> bool {
    if let Some(block) = entry.get("ipBlock") {
        let has_peer = |range: &Value| contains(text(range), text(&peer["status"]["podIP"])) == Some(true);
        return has_peer(&block["cidr"]) && !items(&block["except"]).any(has_peer);
    }
    let namespace = text(&peer["metadata"]["namespace"]);
    let in_namespace = match entry.get("namespaceSelector") {
        Some(selector) => {
            survey.find("namespaces", &Name::new("", namespace)).is_none_or(|object| matches(selector, object))
        }
        None => namespace == own_namespace,
    };
    in_namespace && matches(&entry["podSelector"], peer)
}

/// Whether a label selector selects the object.
pub fn matches(selector: &Value, object: &Value) -> bool {
    let selector: LabelSelector = serde_json::from_value(selector.clone()).unwrap_or_default();
    Selector::try_from(selector).is_ok_and(|selector| selector.matches(&map(&object["metadata"]["labels"])))
}

fn contains(range: &str, address: &str) -> Option<bool> {
    let (network, length) = range.split_once('/')?;
    let difference = match (network.parse().ok()?, address.parse().ok()?) {
        (IpAddr::V4(network), IpAddr::V4(address)) => (network.to_bits() ^ address.to_bits()).leading_zeros(),
        (IpAddr::V6(network), IpAddr::V6(address)) => (network.to_bits() ^ address.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(difference >= length.parse().ok()?)
}
