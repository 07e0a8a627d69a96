//! Checks for traffic that reaches a service without passing a proxy that asks the coordinator, or that is routed by
//! rules that drainkeeper does not follow.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use serde_json::Value;

use super::Severity::{Error, Note, Warning};
use super::survey::{Survey, containers, items, name_of, parse_service, text};
use super::{Check, Findings, some_of};
use crate::cluster::Labels;
use crate::cluster::istio::proxyless::{self, Risk};
use crate::cluster::istio::rules::{Balancing, Resolver, Rule};
use crate::cluster::service::ServiceInfo;
use crate::drain::model::Name;
use crate::server::proto::Service;

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let name = Name::new(&service.namespace, &service.name);
    let object = format!("Service {name}");
    let is_called: bool = survey.proxies.values().flatten().any(|proxy| proxy.calls.contains_key(&name));
    if service.requests == 0 && service.sessions == 0 && !service.pods.is_empty() && !is_called {
        let fix = "if it has had HTTP traffic, its callers are outside the mesh: give them sidecars, or put a gateway in front";
        findings.add(Note, Check::NeverAsks, &object, "No proxy has asked about it since this replica started", fix);
    }
    let Some(found) = survey.find("services", &name) else { return };
    if let Some(info) = parse_service(found) {
        proxyless_callers(survey, &info, findings);
        callers_own_rules(survey, service, &info, findings);
    }
    let spec = &found["spec"];
    let through_gateway = "send that traffic through an Istio gateway, or have the balancer use the Service's mirror";
    if let kind @ ("LoadBalancer" | "NodePort") = text(&spec["type"]) {
        findings.add(
            Warning,
            Check::NeverAsks,
            &object,
            &format!("It is a {kind}, and callers from outside the cluster pass no proxy"),
            &format!("make it a ClusterIP Service, and {through_gateway}"),
        );
    }
    for ingress in
        survey.in_namespace("ingresses", &name.namespace).filter(|ingress| bypasses_mesh(ingress, &name.name))
    {
        let problem = format!("It leads to {name} through a controller that is not Istio's, which picks pods itself");
        findings.add(Warning, Check::NeverAsks, &format!("Ingress {}", name_of(ingress)), &problem, through_gateway);
    }
    if spec["clusterIP"] == "None" {
        findings.add(
            Warning,
            Check::IstioMode,
            &object,
            "It is headless, so its callers pick pods themselves and nothing is pinned",
            "label a Service that has a cluster IP",
        );
    }

    let blind = survey.all("sidecars").filter(|sidecar| !imports(sidecar, &name));
    let (near, far): (Vec<Name>, Vec<Name>) =
        blind.map(name_of).partition(|sidecar| sidecar.namespace == name.namespace);
    // Most namespaces never call a given Service, but its own very likely does.
    for (severity, sidecars) in [(Warning, near), (Note, far)].into_iter().filter(|(_, sidecars)| !sidecars.is_empty())
    {
        let problem = format!(
            "Proxies under the Sidecar {} do not know it, and pass requests to it through unpinned",
            some_of(sidecars)
        );
        let fix = format!(
            "where it is called, add {}/{}.{0}.svc.cluster.local to the Sidecar's egress hosts",
            name.namespace, name.name
        );
        findings.add(severity, Check::NeverAsks, &object, &problem, &fix);
    }
}

fn proxyless_callers(survey: &Survey, service: &ServiceInfo, findings: &mut Findings) {
    // Both of Istio's proxyless templates set this variable. Testing it first avoids parsing every pod for every
    // Service.
    let has_bootstrap = |container: &Value| items(&container["env"]).any(|it| it["name"] == "GRPC_XDS_BOOTSTRAP");
    let is_proxyless = |pod: &&Value| {
        containers(pod).any(has_bootstrap) && core::Pod::deserialize(*pod).is_ok_and(|pod| proxyless::is_running(&pod))
    };
    let pods: BTreeSet<Name> = survey.all("pods").filter(is_proxyless).map(name_of).collect();
    if let Some(risk) = Risk::of(service, &pods) {
        let severity = if risk.withholds_label() { Error } else { Warning };
        findings.add_explained(
            severity,
            Check::IstioMode,
            &format!("Service {}", service.name),
            &risk.explain(service, &pods),
        );
    }
}

fn destination_rules(survey: &Survey) -> Vec<(Name, Rule)> {
    let read = |object: &Value| {
        let (name, created) =
            (name_of(object), text(&object["metadata"]["creationTimestamp"]).parse::<jiff::Timestamp>());
        let rule = Rule::parse(&name.namespace, &object["spec"])?;
        Some((name, rule.created_at(created.unwrap_or_default().into())))
    };
    survey.all("destinationrules").filter_map(read).collect()
}

fn resolver<'a>(survey: &'a Survey, service: &'a Name, rules: &'a [(Name, Rule)]) -> Resolver<'a> {
    Resolver::new(service, survey.cluster_domain(), survey.root_namespace(), rules.iter().map(|(_, rule)| rule))
}

/// The labels of each of the Service's subsets, by name.
pub fn subsets(survey: &Survey, service: &Name) -> BTreeMap<String, Labels> {
    Balancing::of_service(&resolver(survey, service, &destination_rules(survey)), &[]).subsets
}

/// A caller's own DestinationRule changes how its proxy balances, but not the Service's key or subsets.
fn callers_own_rules(survey: &Survey, service: &Service, info: &ServiceInfo, findings: &mut Findings) {
    let rules: Vec<(Name, Rule)> = destination_rules(survey);
    let resolver = resolver(survey, &info.name, &rules);
    let ports: Vec<u16> = info.model_ports().iter().map(|port| port.number).collect();
    let ours = Balancing::of_service(&resolver, &ports);
    let session = service.settings.get("session").map_or("", String::as_str);
    for (name, rule) in &rules {
        let Some(theirs) = Balancing::of_callers_under(rule, &resolver, &ports) else { continue };
        let keys = theirs.keys.iter().filter(|key| !ours.keys.contains(key)).map(ToString::to_string);
        let keys = keys.filter(|key| !session.split(',').any(|known| known.trim().eq_ignore_ascii_case(key)));
        let subsets = theirs.subsets.iter().filter(|(subset, labels)| ours.subsets.get(*subset) != Some(labels));
        let unknown: Vec<String> = keys
            .map(|key| format!("the key {key}"))
            .chain(subsets.map(|(subset, _)| format!("the subset {subset}")))
            .collect();
        if !unknown.is_empty() {
            let problem = format!(
                "Its callers reach {} by {}, which drainkeeper does not follow, so their sessions may not be kept",
                info.name,
                some_of(unknown)
            );
            let fix = format!(
                "put the key and the subsets in one DestinationRule for all callers, in {}",
                info.name.namespace
            );
            // Another team's rule must not fail this team's check.
            let severity = if name.namespace == info.name.namespace { Warning } else { Note };
            findings.add(severity, Check::CallersRule, &format!("DestinationRule {name}"), &problem, &fix);
        }
    }
}

fn bypasses_mesh(ingress: &Value, service: &str) -> bool {
    let (spec, annotations) = (&ingress["spec"], &ingress["metadata"]["annotations"]);
    let paths = items(&spec["rules"]).flat_map(|rule| items(&rule["http"]["paths"])).map(|path| &path["backend"]);
    paths.chain([&spec["defaultBackend"]]).any(|backend| backend["service"]["name"] == service)
        && spec["ingressClassName"] != "istio"
        && annotations["kubernetes.io/ingress.class"] != "istio"
        // ingress-nginx then calls the Service's address, through its own sidecar.
        && annotations["nginx.ingress.kubernetes.io/service-upstream"] != "true"
}

/// Whether a Sidecar's proxies are told of `service`.
fn imports(sidecar: &Value, service: &Name) -> bool {
    let own = text(&sidecar["metadata"]["namespace"]);
    let full = format!("{}.{}.svc.", service.name, service.namespace);
    let fits = |entry: &Value| {
        let (namespace, host) = text(entry).split_once('/').unwrap_or_default();
        let in_namespace =
            namespace == "*" || namespace == service.namespace || (namespace == "." && own == service.namespace);
        // The cluster's domain is assumed to match.
        let by_wildcard =
            |end: &str| end.split_once(".svc.").is_none_or(|(start, _)| full.ends_with(&format!("{start}.svc.")));
        in_namespace && host.strip_prefix('*').map_or(host.starts_with(&full), by_wildcard)
    };
    let mut egress = items(&sidecar["spec"]["egress"]).peekable();
    egress.peek().is_none() || egress.flat_map(|listener| items(&listener["hosts"])).any(fits)
}
