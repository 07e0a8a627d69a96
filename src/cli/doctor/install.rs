//! Checks of drainkeeper's own pods, and of the Istio beside them.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::Severity::{Error, Note, Warning};
use super::dry_run::DryRun;
use super::survey::{Survey, containers, has_proxy, is_ready, items, map, name_of, text};
use super::{Check, Findings, some_of};
use crate::cluster::service::{is_labelled, read_settings};
use crate::cluster::{LIFECYCLE, PREFIX};
use crate::drain::faults::{Fault, FaultKind};
use crate::drain::model::Name;

/// Istio 1.N has Envoy 1.(N+8). An older one lacks what the filters use, and a newer one has not been tried.
const ISTIO_MINORS: RangeInclusive<u32> = 28..=31;

pub fn check(survey: &Survey, findings: &mut Findings) {
    if let Some(cause) = &survey.no_coordinator {
        let fix = "until it answers, no session is protected and most checks cannot run; see `kubectl get pods -A -l app.kubernetes.io/name=drainkeeper`";
        findings.add(Error, Check::NoCoordinator, "drainkeeper", cause, fix);
    } else if survey.services.is_empty() {
        findings.add(
            Note,
            Check::NoServices,
            "drainkeeper",
            "It looks after no service",
            "kubectl label service NAME drainkeeper.io/long-drain=true",
        );
    }
    if let Some(cause) = survey.unread.values().next() {
        let problem =
            format!("Checks that need {} of the whole cluster were left out: {cause}", some_of(survey.unread.keys()));
        findings.add(Note, Check::NotChecked, "drainkeeper", &problem, "run doctor as someone who may list them");
    }
    let unasked: Vec<(&Name, &String)> =
        survey.proxies.iter().filter_map(|(pod, state)| Some((pod, state.as_ref().err()?))).collect();
    if let Some((_, cause)) = unasked.first() {
        let pods: String = some_of(unasked.iter().map(|(pod, _)| pod));
        let problem: String = format!("The proxies of {pods} could not be asked what they call: {cause}");
        findings.add(
            Note,
            Check::NotChecked,
            "drainkeeper",
            &problem,
            "run doctor as someone who may port-forward to them",
        );
    }
    faults(survey, findings);
    replicas(survey, findings);
    modules(survey, findings);
    istio(survey, findings);
    labels(survey, findings);
}

/// What only the coordinator can know, and what doctor could not check by itself.
fn faults(survey: &Survey, findings: &mut Findings) {
    let has_failed_dry_run: bool = survey.dry_runs.values().any(|run| *run == DryRun::NoHook);
    for (kind, check, is_news) in [
        (FaultKind::NoMeshRoots, Check::NoMeshRoots, true),
        (FaultKind::HandshakesRefused, Check::HandshakesRefused, true),
        (FaultKind::ConfigRejected, Check::ConfigRejected, true),
        (FaultKind::NoFilters, Check::NoFilters, survey.unread.contains_key("envoyfilters")),
        (FaultKind::WebhookUnreachable, Check::WebhookFails, !has_failed_dry_run),
    ] {
        if is_news && survey.has_fault(kind) {
            findings.add_explained(
                Error,
                check,
                "drainkeeper",
                &format!("The coordinator says that {}", Fault::from(kind)),
            );
        }
    }
}

fn replicas(survey: &Survey, findings: &mut Findings) {
    let ready: Vec<&Value> = survey.coordinators().filter(|pod| is_ready(pod)).collect();
    let nodes: BTreeSet<&str> = ready.iter().map(|pod| text(&pod["spec"]["nodeName"])).collect();
    let Some((first, node)) = ready.first().zip(nodes.first()).filter(|_| nodes.len() == 1) else { return };
    let namespace = name_of(first).namespace;
    let (problem, fix) = if ready.len() == 1 {
        (
            format!("Only one replica is ready, so draining {node} stops the pinning of sessions"),
            "set ha.enabled=true and ha.replicas=2, or see why the other is not ready".into(),
        )
    } else {
        (
            format!("Every replica is on {node}, so losing it stops the pinning of sessions"),
            format!("once another node has room: kubectl -n {namespace} rollout restart deployment drainkeeper"),
        )
    };
    findings.add(
        if ready.len() == 1 { Warning } else { Note },
        Check::SingleReplica,
        &format!("Deployment {namespace}/drainkeeper"),
        &problem,
        &fix,
    );
}

/// The modules' webhooks fail open too.
fn modules(survey: &Survey, findings: &mut Findings) {
    let Some(deployment) = survey.own_deployment(LIFECYCLE) else { return };
    let (object, home) = (format!("Deployment {}", name_of(deployment)), name_of(deployment).namespace);
    if deployment["status"]["readyReplicas"].as_u64().unwrap_or(0) == 0 {
        let fix: String =
            format!("correct what keeps its pods from running: kubectl -n {home} logs deployment/{LIFECYCLE}");
        findings.add(
            Error,
            Check::WebhookFails,
            &object,
            "It has no ready pod, so the lifecycle modules do nothing",
            &fix,
        );
    } else if survey.reaches_modules == Some(false) {
        let problem: &str =
            "The API server gets no answer from its webhooks, so new pods and nodes miss the lifecycle modules";
        findings.add(Error, Check::WebhookFails, &object, problem, "let the API server reach its pods' webhook.port");
    }
}

fn istio(survey: &Survey, findings: &mut Findings) {
    let istiods: Vec<&Value> = survey.istiods().collect();
    for pod in &istiods {
        let tag =
            containers(pod).filter_map(|container| text(&container["image"]).split('@').next()?.rsplit(':').next());
        let told = survey.istiod_versions.get(&name_of(pod)).map(String::as_str);
        let mut versions =
            told.into_iter().chain(tag).chain([text(&pod["metadata"]["labels"]["app.kubernetes.io/version"])]);
        let minor = versions.find_map(|version| {
            version.trim_start_matches('v').strip_prefix("1.")?.split(['.', '-']).next()?.parse::<u32>().ok()
        });
        let (object, supported) = (
            format!("istiod in {}", name_of(pod).namespace),
            format!("1.{} to 1.{}", ISTIO_MINORS.start(), ISTIO_MINORS.end()),
        );
        // Charts that are used from Istio's source tree say 1.0.0.
        match minor.filter(|minor| *minor > 0) {
            Some(minor) if minor < *ISTIO_MINORS.start() => {
                findings.add(
                    Error,
                    Check::IstioVersion,
                    &object,
                    &format!("Istio 1.{minor} is too old for drainkeeper's filters"),
                    &format!("upgrade to Istio {supported}"),
                );
            }
            Some(minor) if minor > *ISTIO_MINORS.end() => {
                let fix = format!("try a drain before you rely on it, or use Istio {supported}");
                findings.add(
                    Warning,
                    Check::IstioVersion,
                    &object,
                    &format!("Istio 1.{minor} is newer than this drainkeeper knows"),
                    &fix,
                );
            }
            Some(_) => {}
            None => findings.add(
                Note,
                Check::IstioVersion,
                &object,
                "It did not say its version, and its image does not show it",
                &format!("check that it is {supported}"),
            ),
        }
    }

    let words: Vec<&str> =
        survey.coordinators().flat_map(containers).flat_map(|container| items(&container["args"])).map(text).collect();
    if !words.is_empty() && !words.contains(&"--plain-envoy") && (istiods.is_empty() || words.contains(&"--no-istio")) {
        let problem = "It has no proxy to work with, so pods are held only for what is in flight";
        findings.add(
            Warning,
            Check::IstioMode,
            "drainkeeper",
            problem,
            "install Istio with sidecars and set istio.enabled=true, or set plainEnvoy.enabled=true",
        );
    }
    let reached: BTreeSet<&str> = survey.limited_to().into_iter().collect();
    // A proxy that could be inspected is named with the Services that it calls.
    let is_unknown = |pod: &&Value| has_proxy(pod) && survey.proxies.get(&name_of(pod)).is_none_or(Result::is_err);
    let meshed = survey.all("pods").filter(is_unknown).map(|pod| text(&pod["metadata"]["namespace"]));
    let left_out: BTreeSet<&str> =
        meshed.filter(|namespace| !reached.is_empty() && !reached.contains(namespace)).collect();
    if !left_out.is_empty() {
        let problem = format!("Proxies in {} never ask, so sessions through them are not kept", some_of(left_out));
        findings.add(
            Note,
            Check::NeverAsks,
            "drainkeeper",
            &problem,
            "add those that call a labelled Service to istio.namespaces",
        );
    }
}

fn labels(survey: &Survey, findings: &mut Findings) {
    for service in survey
        .all("services")
        .filter(|service| survey.namespace.is_empty() || name_of(service).namespace == survey.namespace)
    {
        let (object, metadata) = (format!("Service {}", name_of(service)), &service["metadata"]);
        let errors = match is_labelled(&map(&metadata["labels"])) {
            Ok(false) => continue,
            Ok(true) => read_settings(&map(&metadata["annotations"]))
                .1
                .iter()
                .map(|error| format!("annotation {PREFIX}{error}"))
                .collect(),
            Err(error) => vec![error],
        };
        for error in errors {
            findings.add_explained(Error, Check::BadSetting, &object, &error);
        }
        if map(&service["spec"]["selector"]).is_empty() {
            findings.add(
                Error,
                Check::BadSetting,
                &object,
                "It has no selector, and so no pods to hold",
                "label a Service that has one",
            );
        }
    }
}
