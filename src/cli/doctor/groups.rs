//! Checks that the Services of a group agree, and that each can reach the others' pods.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Severity::Error;
use super::survey::{Survey, containers, has_proxy, items, map, settings_of};
use super::{Check, Findings};
use crate::cluster::selects;
use crate::drain::model::Name;
use crate::server::proto::Service;
use crate::session::settings::Settings;

/// The Services that share the sessions of this one, and itself.
pub fn group_of<'a>(survey: &'a Survey, service: &'a Service) -> impl Iterator<Item = &'a Service> {
    let ours: Settings = settings_of(service);
    let is_sibling = move |other: &Service| ours.group().is_some() && settings_of(other).group() == ours.group();
    let in_namespace = survey.services.iter().filter(|other| other.namespace == service.namespace);
    in_namespace.filter(move |other| other.name == service.name || is_sibling(other))
}

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    if group_of(survey, service).count() > 1 {
        check_reach(survey, service, findings);
        check_agreement(survey, service, findings);
    }
}

/// On Istio a pod is within reach of the group's other Services only by WorkloadEntries, which a headless port rules out.
/// `ambient.rs` checks what ztunnel does to them.
fn check_reach(survey: &Survey, service: &Service, findings: &mut Findings) {
    let object: String = format!("Service {}", Name::new(&service.namespace, &service.name));
    let lost: &str = "so a session breaks when a route sends it to another Service of its group";
    let has_headless_port = |pod: &Value| {
        let selecting = survey.in_namespace("services", &service.namespace).filter(|it| {
            let selector = map(&it["spec"]["selector"]);
            !selector.is_empty() && selects(&selector, &map(&pod["metadata"]["labels"]))
        });
        let (headless, others): (Vec<&Value>, Vec<&Value>) =
            selecting.partition(|it| it["spec"]["clusterIP"] == "None");
        !target_ports(&headless, pod).is_subset(&target_ports(&others, pod))
    };
    if survey.pods_of(service).any(|pod| has_proxy(pod) && has_headless_port(pod)) {
        let problem: String =
            format!("Its pods have a port that only a headless Service exposes, and get no WorkloadEntries, {lost}");
        findings.add(
            Error,
            Check::GroupUnreachable,
            &object,
            &problem,
            "also expose that port by a Service that has a cluster IP",
        );
    }
}

fn target_ports(services: &[&Value], pod: &Value) -> BTreeSet<u64> {
    let named = |name: &Value| containers(pod).flat_map(|it| items(&it["ports"])).find(|port| port["name"] == *name);
    let ports = services.iter().flat_map(|service| items(&service["spec"]["ports"])).map(|port| &port["targetPort"]);
    ports.filter_map(|target| target.as_u64().or_else(|| named(target)?["containerPort"].as_u64())).collect()
}

fn check_agreement(survey: &Survey, service: &Service, findings: &mut Findings) {
    let Some(first) = group_of(survey, service).next().filter(|first| first.name != service.name) else { return };
    let object: String = format!("Service {}", Name::new(&service.namespace, &service.name));
    if settings_of(first).schemes() != settings_of(service).schemes() {
        let problem: String = format!(
            "It shares its sessions with {}, whose session, minted-in or ended-by differs, so a request that a route \
             sends to one of them can miss its session",
            first.name
        );
        findings.add(Error, Check::GroupDiffers, &object, &problem, "give both Services the same three settings");
    }
    let ports = |service: &Service| -> Option<BTreeSet<String>> {
        let ports = items(&survey.find("services", &Name::new(&service.namespace, &service.name))?["spec"]["ports"]);
        Some(ports.map(|port| format!("{}:{}", port["port"], port["targetPort"])).collect())
    };
    if ports(first).zip(ports(service)).is_some_and(|(theirs, ours)| theirs != ours) {
        let problem: String = format!(
            "It shares its sessions with {}, whose ports differ. A session is kept only on a port that both have",
            first.name
        );
        findings.add(Error, Check::GroupDiffers, &object, &problem, "give both Services the same port and targetPort");
    }
}
