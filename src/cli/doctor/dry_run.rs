//! Proves the webhook: the API server admits a pod of each Service in a dry run, which creates nothing.

use std::collections::BTreeMap;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::Severity::{Error, Note};
use super::survey::{Survey, map, name_of};
use super::{Check, Findings};
use crate::cluster::inject::{HOOK_ANNOTATION, can_take_hook};
use crate::cluster::service::is_labelled;
use crate::cluster::{LIFECYCLE, plain, probe};
use crate::drain::model::Name;
use crate::server::proto::Service;

const AT_ONCE: usize = 8;

#[derive(Debug, PartialEq)]
pub enum DryRun {
    Hook,
    NoHook,
    /// The API server refused the pod, for this reason.
    Refused(String),
}

pub async fn try_all(survey: &Survey, client: &Client) -> BTreeMap<Name, DryRun> {
    let names = survey.services.iter().map(|service| Name::new(&service.namespace, &service.name));
    let pods = names.filter_map(|name| Some((sample_pod(survey, &name)?, name)));
    let runs = pods.map(async |(pod, name)| (name.clone(), admit(client, &name.namespace, pod).await));
    futures::stream::iter(runs).buffer_unordered(AT_ONCE).collect().await
}

/// `None` if there are no modules, or the caller may not make the probe.
pub async fn probe_modules(survey: &Survey, client: &Client) -> Option<bool> {
    let namespace: String = name_of(survey.own_deployment(LIFECYCLE)?).namespace;
    Some(probe::ask(client, &namespace, LIFECYCLE).await.ok()?.is_some())
}

/// A pod from the template of one of the Service's workloads, which the namespace's policies accept if any is.
fn sample_pod(survey: &Survey, service: &Name) -> Option<Value> {
    let found: &Value = survey.find("services", service)?;
    if is_labelled(&map(&found["metadata"]["labels"])) != Ok(true) {
        return None;
    }
    let deployment: Option<&Value> = survey.workloads_of("deployments", service).next();
    let mut pod: Value = deployment.map(|it| it["spec"]["template"].clone()).unwrap_or_else(|| {
        let security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        let container = json!({ "name": "app", "image": "app:1", "securityContext": security });
        json!({ "metadata": { "labels": found["spec"]["selector"] }, "spec": { "containers": [container] } })
    });
    let metadata = json!({ "name": null, "generateName": "drainkeeper-doctor-", "namespace": service.namespace });
    json_patch::merge(&mut pod, &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata }));
    can_take_hook(&pod).then_some(pod)
}

async fn admit(client: &Client, namespace: &str, pod: Value) -> DryRun {
    let pods = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &ApiResource::erase::<Pod>(&()));
    let dry_run = PostParams { dry_run: true, field_manager: None };
    let admitted = async { pods.create(&dry_run, &serde_json::from_value(pod)?).await.map_err(plain) };
    match admitted.await {
        Ok(pod) if pod.annotations().contains_key(HOOK_ANNOTATION) => DryRun::Hook,
        Ok(_) => DryRun::NoHook,
        Err(error) => DryRun::Refused(format!("{error:#}")),
    }
}

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let name = Name::new(&service.namespace, &service.name);
    let object: String = format!("Service {name}");
    match survey.dry_runs.get(&name) {
        Some(DryRun::NoHook) => {
            let fix: String = format!(
                "take {} out of the chart's webhook.excludedNamespaces; if it is not there, let the API server reach the \
                 coordinator's port {}, or set webhook.port to one that it can reach",
                name.namespace,
                survey.webhook_port()
            );
            findings.add(
                Error,
                Check::WebhookFails,
                &object,
                "In a dry run, a new pod of it did not get the hook",
                &fix,
            );
        }
        Some(DryRun::Refused(cause)) => {
            let problem: String =
                format!("The webhook was not tried, since a dry run of a new pod was refused: {cause}");
            findings.add(Note, Check::NotChecked, &object, &problem, "run doctor as someone who may create that pod");
        }
        Some(DryRun::Hook) | None => {}
    }
}
