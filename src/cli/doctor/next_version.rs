//! Checks that the pods of a Service's next version will get the hook, even if they are created before the Service
//! selects them.

use serde_json::Value;

use super::Severity::{Note, Warning};
use super::survey::{Survey, map};
use super::{Check, Findings};
use crate::cluster::index::versions::is_version_hash;
use crate::cluster::service::is_labelled;
use crate::cluster::{LABEL, Labels, PREFIX};
use crate::drain::model::Name;
use crate::server::proto::Service;

/// Keys by which people usually switch a Service between versions. The webhook cannot guess their next value.
const VERSION_KEYS: [&str; 6] = ["version", "app.kubernetes.io/version", "color", "colour", "slot", "track"];

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let name = Name::new(&service.namespace, &service.name);
    let Some(object) = survey.find("services", &name) else { return };
    let selector: Labels = map(&object["spec"]["selector"]);
    let has_own_label = |pod: &Value| is_labelled(&map(&pod["metadata"]["labels"])) == Ok(true);
    if survey.pods_of(service).all(has_own_label) {
        return;
    }
    let (severity, by): (_, String) = match selector.keys().find(|key| VERSION_KEYS.contains(&key.as_str())) {
        // This is only a note, since the Service may never be switched to another version.
        Some(key) => (Note, key.clone()),
        None => match selector.keys().next() {
            Some(key) if selector.keys().all(|key| is_version_hash(key)) => (Warning, format!("{key} alone")),
            _ => return,
        },
    };
    let problem: String =
        format!("It selects by {by}, so pods that are made before it switches to their version do not get the hook");
    let max_drain: Option<&str> = object["metadata"]["annotations"][format!("{PREFIX}max-drain")].as_str();
    let fix: String = format!(
        "in each version's workload, add {LABEL}: \"true\" to spec.template.metadata.labels{}",
        max_drain.map(|limit| format!(", and {PREFIX}max-drain: \"{limit}\" to its annotations")).unwrap_or_default()
    );
    findings.add(severity, Check::NextVersionNoHook, &format!("Service {name}"), &problem, &fix);
}
