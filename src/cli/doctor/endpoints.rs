//! Checks for settings under which Istio's proxies do not have a Service's pods as drainkeeper needs them.

use serde_json::Value;

use super::Severity::Warning;
use super::survey::{Survey, items, name_of, text};
use super::{Check, Findings};
use crate::cluster::istio::Host;
use crate::drain::model::Name;
use crate::server::proto::Service;

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let name = Name::new(&service.namespace, &service.name);
    let Some(spec) = survey.find("services", &name).map(|found| &found["spec"]) else { return };
    if survey.istiods().next().is_none() || spec["clusterIP"] == "None" {
        return;
    }
    for (applies, problem, fix) in [
        (
            spec["publishNotReadyAddresses"] == true,
            "With publishNotReadyAddresses, proxies take a terminating pod for a ready one. New sessions may keep it \
             draining until its deadline",
            "set spec.publishNotReadyAddresses to false, and use a second Service for what needs it",
        ),
        (
            spec["internalTrafficPolicy"] == "Local",
            "With internalTrafficPolicy Local, a proxy has only the ready pods of its own node, so it misses a \
             session's pod on another node, or one that has turned unready",
            "set spec.internalTrafficPolicy to Cluster",
        ),
        (
            items(&spec["ipFamilies"]).count() > 1,
            "It is dual-stack. drainkeeper knows a pod only by its address in the first family, so a session that a \
             proxy sends to the other is not pinned",
            "set spec.ipFamilyPolicy to SingleStack",
        ),
    ] {
        if applies {
            findings.add(Warning, Check::EndpointsDiffer, &format!("Service {name}"), problem, fix);
        }
    }
    localities(survey, &name, findings);
}

/// Our WorkloadEntries are in a locality of their own, which `distribute` empties unless it names every region.
fn localities(survey: &Survey, service: &Name, findings: &mut Findings) {
    let is_for_service = |rule: &&Value| {
        Host::parse(text(&rule["spec"]["host"]), &name_of(rule).namespace) == Host::Service(service.clone())
    };
    let rules = survey.all("destinationrules").filter(is_for_service).filter_map(|rule| {
        let setting: &Value = rule["spec"]["trafficPolicy"]["loadBalancer"].get("localityLbSetting")?;
        Some((format!("DestinationRule {}", name_of(rule)), setting))
    });
    let mut settings: Vec<(String, &Value)> = rules.collect();
    if settings.is_empty() {
        settings.extend(survey.meshes().map(|(name, mesh)| (format!("ConfigMap {name}"), &mesh["localityLbSetting"])));
    }
    let has_any_region = |split: &Value| {
        split["to"].as_object().into_iter().flatten().any(|(to, _)| to.split('/').all(|part| part == "*"))
    };
    for (object, setting) in settings {
        if setting["enabled"] != false && !items(&setting["distribute"]).all(has_any_region) {
            let problem: String = format!(
                "Its localityLbSetting.distribute hides drainkeeper's WorkloadEntries, so sessions of {service} break \
                 when their pod turns unready or a route moves them to another subset or Service"
            );
            let fix: &str = "use failover in place of distribute, or make \"*\" the only key of each `to`";
            findings.add(Warning, Check::EndpointsDiffer, &object, &problem, fix);
        }
    }
}
