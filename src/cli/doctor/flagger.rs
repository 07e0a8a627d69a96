//! Checks of Flagger's Canaries. At each interval, Flagger resets the labels and annotations of the Services that it
//! owns to those in the Canary, and spares only the keys in `unmanagedMetadata`.

use serde_json::Value;

use super::Severity::Error;
use super::survey::{Survey, items, map, name_of, text};
use super::{Check, Findings};
use crate::cluster::istio::PERSISTENT_SESSION_LABEL;
use crate::cluster::service::is_labelled;
use crate::cluster::{LABEL, PREFIX};
use crate::drain::model::Name;

/// A Canary's Services: the field of `spec.service` that describes each, and the end of its name.
const ROLES: [(&str, &str); 3] = [("apex", ""), ("primary", "-primary"), ("canary", "-canary")];

pub fn check(survey: &Survey, findings: &mut Findings) {
    let canaries = survey.all("canaries");
    for canary in canaries.filter(|canary| survey.namespace.is_empty() || name_of(canary).namespace == survey.namespace)
    {
        check_canary(survey, canary, findings);
    }
}

fn check_canary(survey: &Survey, canary: &Value, findings: &mut Findings) {
    let (name, spec): (Name, &Value) = (name_of(canary), &canary["spec"]["service"]);
    let target = Name::new(&name.namespace, text(&canary["spec"]["targetRef"]["name"]));
    let apex: &str = spec["name"].as_str().unwrap_or(&target.name);
    let services = ROLES.iter().filter_map(|(role, suffix)| {
        Some((*role, survey.find("services", &Name::new(&name.namespace, format!("{apex}{suffix}")))?))
    });
    let services: Vec<(&str, &Value)> = services.collect();

    // Flagger may have removed the label already, so look for it in the Canary and the pod template too.
    let template = survey.find("deployments", &target).map(|deployment| &deployment["spec"]["template"]["metadata"]);
    let mut places = services.iter().flat_map(|(role, service)| [&service["metadata"], &spec[role]]).chain(template);
    if !places.any(|metadata| is_labelled(&map(&metadata["labels"])) == Ok(true)) {
        return;
    }

    let object: String = format!("Canary {name}");
    let is_owned = |service: &Value| items(&service["metadata"]["ownerReferences"]).any(|it| it["kind"] == "Canary");
    for (role, service) in services.into_iter().filter(|(_, service)| is_owned(service)) {
        let is_reset = |field: &str, key: &str| {
            spec[role][field][key].is_null() && !items(&spec["unmanagedMetadata"][field]).any(|kept| kept == key)
        };
        let (service_name, metadata): (Name, &Value) = (name_of(service), &service["metadata"]);
        if is_reset("labels", LABEL) {
            let problem: String =
                format!("Flagger takes the label {LABEL} off Service {service_name}, so its sessions are not kept");
            let fix: String = format!("add {LABEL}: \"true\" to spec.service.{role}.labels");
            findings.add(Error, Check::FlaggerResets, &object, &problem, &fix);
        }
        let mut settings: Vec<String> = map(&metadata["annotations"]).into_keys().collect();
        settings.retain(|key| key.starts_with(PREFIX) && is_reset("annotations", key));
        if !settings.is_empty() {
            let problem: String = format!("Flagger takes {} off Service {service_name}", settings.join(", "));
            findings.add(
                Error,
                Check::FlaggerResets,
                &object,
                &problem,
                &format!("write them in spec.service.{role}.annotations"),
            );
        }
        if metadata["labels"][PERSISTENT_SESSION_LABEL].is_string() && is_reset("labels", PERSISTENT_SESSION_LABEL) {
            let problem: String = format!(
                "Flagger takes the label {PERSISTENT_SESSION_LABEL} off its Services. Until drainkeeper has put it \
                 back, Istio drops their terminating pods"
            );
            let fix: String = format!(
                "list {PERSISTENT_SESSION_LABEL} in spec.service.unmanagedMetadata.labels; before Flagger 1.42, write \
                 it beside {LABEL}, with the value that the Services have"
            );
            findings.add(Error, Check::FlaggerResets, &object, &problem, &fix);
        }
    }
}
