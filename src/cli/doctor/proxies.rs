//! Checks that each proxy which calls a Service has accepted our configuration, and asks the coordinator.

use std::collections::BTreeMap;

use super::Severity::Error;
use super::proxy_admin::{CalledService, ProxyState};
use super::survey::{Survey, containers, items, text};
use super::{Check, Findings, ambient, some_of};
use crate::cluster::inject::PROXY;
use crate::cluster::istio::filters::OPT_IN;
use crate::cluster::istio::full_host;
use crate::drain::model::Name;
use crate::envoy::chain::COORDINATOR;
use crate::server::proto::Service;

/// Why a proxy's requests to a Service are not pinned.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cause<'a> {
    LeftOut(&'a str),
    NoFilters,
    OldSettings,
    BareHost(&'a str),
    CutOff,
}

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let name = Name::new(&service.namespace, &service.name);
    let mut callers: BTreeMap<Cause<'_>, Vec<&Name>> = BTreeMap::new();
    let skips_gateways: bool = ambient::info_of(survey, service).is_some_and(|info| info.ingress_uses_waypoint());
    let proxies = survey.proxies.iter().filter_map(|(pod, state)| Some((pod, state.as_ref().ok()?)));
    for (pod, proxy) in proxies.filter(|(pod, _)| !(skips_gateways && is_gateway(survey, pod))) {
        let cause = proxy.calls.get(&name).and_then(|called| cause(survey, &name, pod, proxy, called));
        cause.into_iter().for_each(|cause| callers.entry(cause).or_default().push(pod));
    }
    for (cause, pods) in callers {
        let see_log: String = format!(
            "correct the EnvoyFilter that the proxy rejects, or that undoes drainkeeper's; a rejection shows in: kubectl \
             -n {} logs {} -c istio-proxy",
            pods[0].namespace, pods[0].name
        );
        let (check, why, fix): (Check, String, String) = match cause {
            Cause::LeftOut(namespace) => (
                Check::NeverAsks,
                "their namespace is not in istio.namespaces".into(),
                format!("add {namespace} to the chart's istio.namespaces"),
            ),
            Cause::NoFilters => (Check::ConfigRejected, "they have not accepted drainkeeper's filters".into(), see_log),
            Cause::OldSettings => (Check::ConfigRejected, "they have not accepted its settings".into(), see_log),
            Cause::BareHost(host) => (
                Check::NeverAsks,
                format!("their virtual host {host} has drainkeeper's filters off"),
                format!("lead to the Service by a VirtualService or an HTTPRoute; if one does, {see_log}"),
            ),
            Cause::CutOff => (
                Check::NeverAsks,
                "they cannot reach the coordinator".into(),
                "let them reach the coordinator's port 7443, and name their certificates' roots under istio.roots"
                    .into(),
            ),
        };
        let problem: String =
            format!("The proxies of {} call it, and their sessions are not kept: {why}", some_of(pods));
        findings.add(Error, check, &format!("Service {name}"), &problem, &fix);
    }
}

fn is_gateway(survey: &Survey, pod: &Name) -> bool {
    survey.find("pods", pod).into_iter().flat_map(containers).any(|it| it["name"] == PROXY && it["args"][1] == "router")
}

fn cause<'a>(
    survey: &Survey,
    service: &Name,
    pod: &'a Name,
    proxy: &ProxyState,
    called: &'a CalledService,
) -> Option<Cause<'a>> {
    let limited_to: Vec<&str> = survey.limited_to();
    let is_current =
        |settings: &String| published_settings(survey, service).map_or(!settings.is_empty(), |it| it == settings);
    if !limited_to.is_empty() && !limited_to.contains(&pod.namespace.as_str()) {
        Some(Cause::LeftOut(&pod.namespace))
    } else if !proxy.has_filters || called.has_bare_listener {
        Some(Cause::NoFilters)
    } else if !called.settings.iter().all(is_current) {
        Some(Cause::OldSettings)
    } else if let Some(host) = called.bare_hosts.first() {
        Some(Cause::BareHost(host))
    } else {
        (!proxy.reaches_coordinator).then_some(Cause::CutOff)
    }
}

/// The metadata that our EnvoyFilter gives the Service's clusters.
fn published_settings<'a>(survey: &'a Survey, service: &Name) -> Option<&'a str> {
    let host: String = full_host(service, survey.cluster_domain());
    let home: &str = survey.filter_namespaces()[0];
    let filter = survey.find("envoyfilters", &Name::new(home, OPT_IN))?;
    let patch = items(&filter["spec"]["configPatches"]).find(|it| it["match"]["cluster"]["service"] == *host)?;
    Some(text(&patch["patch"]["value"]["metadata"]["filter_metadata"][COORDINATOR]["service"]))
}
