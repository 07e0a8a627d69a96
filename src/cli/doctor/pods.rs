//! Checks of a Service's pods: that they can pull the hook, and that their tokens outlast a drain.

use std::time::Duration;

use serde_json::Value;

use super::Severity::{Error, Warning};
use super::nodes::AKS_NODE_POOL;
use super::survey::{Survey, items, map, name_of, settings_of, stays, text};
use super::{Check, Findings, some_of};
use crate::cluster::inject::{HOOK_ANNOTATION, INIT_CONTAINER, token_life_at_renewal, token_lifetime};
use crate::cluster::selects;
use crate::drain::model::Name;
use crate::server::proto::Service;
use crate::session::time::show_duration;

/// The longest life that AKS was seen to give a token, and the longest that the clouds' annotations take.
const LONGEST_TOKEN: Duration = Duration::from_secs(24 * 3600);
/// The clouds' token volumes, and the annotation of the pod that sets each one's life in seconds.
const CLOUD_TOKENS: [(&str, &str); 2] = [
    ("azure-identity-token", "azure.workload.identity/service-account-token-expiration"),
    ("aws-iam-token", "eks.amazonaws.com/token-expiration"),
];

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let (name, settings) = (Name::new(&service.namespace, &service.name), settings_of(service));
    image(survey, &name, findings);
    for pod in survey.pods_of(service).filter(|pod| pod["metadata"]["annotations"][HOOK_ANNOTATION].is_string()) {
        let grace = Duration::from_secs(pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or_default());
        let drain: Duration = settings.longest_drain(Duration::ZERO, grace);
        tokens(survey, &name, pod, drain, findings);
    }
}

fn image(survey: &Survey, service: &Name, findings: &mut Findings) {
    let Some(selector) = survey.find("services", service).map(|it| map(&it["spec"]["selector"])) else { return };
    let cannot_pull = |status: &Value| {
        status["name"] == INIT_CONTAINER && text(&status["state"]["waiting"]["reason"]).contains("Image")
    };
    let pods = survey.in_namespace("pods", &service.namespace).filter(|pod| {
        stays(pod)
            && selects(&selector, &map(&pod["metadata"]["labels"]))
            && items(&pod["status"]["initContainerStatuses"]).any(cannot_pull)
    });
    let stuck: Vec<String> = pods.map(|pod| name_of(pod).name).collect();
    if !stuck.is_empty() {
        let problem: String =
            format!("These pods cannot pull drainkeeper's image, and never start: {}", some_of(stuck));
        let fix: String = format!(
            "put a pull secret in {}, name it in the chart's webhook.imagePullSecrets, and delete those pods",
            service.namespace
        );
        findings.add(Error, Check::HookImage, &format!("Service {service}"), &problem, &fix);
    }
}

/// The kubelet renews no token of a terminating pod.
fn tokens(survey: &Survey, service: &Name, pod: &Value, drain: Duration, findings: &mut Findings) {
    let node: Option<&Value> = survey.find("nodes", &Name::new("", text(&pod["spec"]["nodeName"])));
    let is_aks: bool = node.is_some_and(|node| node["metadata"]["labels"][AKS_NODE_POOL].is_string());
    // The API server stretches the life of the token that it mounts itself.
    let volumes = items(&pod["spec"]["volumes"]).filter(|it| !text(&it["name"]).starts_with("kube-api-access"));
    for volume in volumes {
        let lives =
            items(&volume["projected"]["sources"]).map(|source| &source["serviceAccountToken"]["expirationSeconds"]);
        let Some(asked) = lives.filter_map(Value::as_u64).min().map(Duration::from_secs) else { continue };
        let life: Duration = if is_aks { asked.min(LONGEST_TOKEN) } else { asked };
        let left: Duration = token_life_at_renewal(life);
        if left >= drain {
            continue;
        }
        let (volume, needed) = (text(&volume["name"]), token_lifetime(drain.as_secs()));
        let shorten: String = survey.how_to_set(service, &format!("max-drain={}", show_duration(left)));
        let is_possible: bool = needed <= LONGEST_TOKEN.as_secs();
        let fix: String = match CLOUD_TOKENS.iter().find(|(name, _)| *name == volume) {
            Some((_, key)) if is_possible => {
                format!("annotate the pods' template with {key}: \"{needed}\", or {shorten}")
            }
            None if is_possible || !is_aks => format!("raise its expirationSeconds to {needed}, or {shorten}"),
            _ => shorten,
        };
        let problem: String = format!(
            "Its drains may take {}, but the token in its pods' volume {volume} may expire after {}",
            show_duration(drain),
            show_duration(left)
        );
        findings.add(Warning, Check::TokenExpires, &format!("Service {service}"), &problem, &fix);
    }
}
