//! Checks that istiod has drainkeeper's EnvoyFilters, reads them, and gives them to the whole mesh.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Severity::{Error, Warning};
use super::network_policy::matches;
use super::survey::{Survey, containers, items, name_of};
use super::{Check, Findings, some_of};
use crate::cluster::istio::{DEFAULT_ROOT_NAMESPACE, filters};
use crate::drain::model::Name;
use crate::session::settings::parse_bool;

const SESSION_FILTER: &str = "PILOT_ENABLE_PERSISTENT_SESSION_FILTER";

pub fn check(survey: &Survey, findings: &mut Findings) {
    if !survey.uses_istio() || survey.istiods().next().is_none() {
        return;
    }
    let (limited_to, homes) = (survey.limited_to(), survey.filter_namespaces());
    for (name, mesh) in survey.meshes() {
        let (object, root) = (format!("ConfigMap {name}"), mesh["rootNamespace"].as_str());
        let root: &str = root.unwrap_or(DEFAULT_ROOT_NAMESPACE);
        if root != survey.root_namespace() {
            let effect: &str = match limited_to[..] {
                [] => "its EnvoyFilters reach only that namespace, and nothing else is pinned",
                _ => "it misses the mesh's own DestinationRules",
            };
            let problem: String = format!(
                "Its rootNamespace is {root}, but drainkeeper was given {}, so {effect}",
                survey.root_namespace()
            );
            findings.add(
                Error,
                Check::NoFilters,
                &object,
                &problem,
                &format!("set the chart's istio.rootNamespace={root}"),
            );
        }
        let is_hidden = |home: &&&str| {
            let namespace: Option<&Value> = survey.find("namespaces", &Name::new("", **home));
            let selectors = items(&mesh["discoverySelectors"]);
            selectors.clone().next().is_some()
                && namespace.is_some_and(|it| !selectors.clone().any(|by| matches(by, it)))
        };
        for home in homes.iter().filter(is_hidden) {
            let problem: String = format!(
                "Its discoverySelectors leave out {home}, so istiod does not read drainkeeper's EnvoyFilters there"
            );
            let fix: String = format!(
                "label the namespace {home} so that they select it, or set the chart's istio.namespaces to the callers' namespaces"
            );
            findings.add(Error, Check::NoFilters, &object, &problem, &fix);
        }
    }
    existence(survey, &homes, findings);
    survey.istiods().for_each(|istiod| session_filter(istiod, findings));
}

fn existence(survey: &Survey, homes: &[&str], findings: &mut Findings) {
    let existing: BTreeSet<Name> = survey.all("envoyfilters").map(name_of).collect();
    let missing: Vec<Name> = filters::missing(homes, &existing).collect();
    if !missing.is_empty() && !survey.unread.contains_key("envoyfilters") {
        let problem: String = format!("The EnvoyFilters {} do not exist, so nothing is pinned", some_of(missing));
        let fix: &str = "the coordinator makes them once it has the mesh's roots; if it has, correct what its log says under \"cannot write\"";
        findings.add(Error, Check::NoFilters, "drainkeeper", &problem, fix);
    }
}

/// With Istio's own filter on, the label that keeps terminating pods also names a cookie.
fn session_filter(istiod: &Value, findings: &mut Findings) {
    let is_on = |it: &Value| it["name"] == SESSION_FILTER && it["value"].as_str().map(parse_bool) == Some(Ok(true));
    if containers(istiod).flat_map(|container| items(&container["env"])).any(is_on) {
        let problem: String = format!(
            "It has {SESSION_FILTER}, so labelled Services hand out a cookie by which a client picks a pod, and \
             sends new sessions to one that is draining"
        );
        let object: String = format!("istiod in {}", name_of(istiod).namespace);
        findings.add(
            Warning,
            Check::IstioMode,
            &object,
            &problem,
            &format!("remove {SESSION_FILTER} from istiod's env"),
        );
    }
}
