//! Where ztunnel runs: which of a Service's callers are pinned, and what its waypoint and its pods lack.

use serde_json::Value;

use super::Severity::{Error, Note, Warning};
use super::callers::subsets;
use super::groups::group_of;
use super::survey::{Survey, containers, has_proxy, items, map, name_of, parse_service, settings_of, stays};
use super::{Check, Findings, some_of};
use crate::cluster::istio::ambient::{AMBIENT_ANNOTATION, TUNNEL_LABEL};
use crate::cluster::istio::waypoints::{DEFAULT_NAME, STUB};
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, selects};
use crate::drain::model::Name;
use crate::server::proto::Service;
use crate::session::settings::parse_bool;

const SEVERAL_NETWORKS: &str = "AMBIENT_ENABLE_MULTI_NETWORK";
const PREFERS_TUNNEL: &str = "PILOT_PREFER_SENDING_HBONE";

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let has_ambient_pods: bool = survey.pods_of(service).any(is_ambient);
    let Some(info) = info_of(survey, service).filter(|it| !it.headless && (has_ambient_pods || survey.has_ztunnel()))
    else {
        return;
    };
    let object: String = format!("Service {}", info.name);
    let accepts_tunnel = |pod: &Value| pod["metadata"]["labels"][TUNNEL_LABEL.0] == TUNNEL_LABEL.1;
    let has_open_sidecars: bool = survey.pods_of(service).any(|pod| has_proxy(pod) && accepts_tunnel(pod));
    let pinned: &str = if has_open_sidecars && is_on_in_istiod(survey, PREFERS_TUNNEL) {
        let problem: String = format!(
            "istiod has {PREFERS_TUNNEL}, so gateways and sidecars pin no session to a sidecar that accepts HBONE"
        );
        let fix: String = format!("remove {PREFERS_TUNNEL} from istiod's env");
        findings.add(Error, Check::IstioMode, &object, &problem, &fix);
        "are pinned, except to sidecars that accept HBONE"
    } else {
        "are pinned"
    };
    match info.waypoint() {
        Some(waypoint) => with_waypoint(survey, &info, &waypoint, pinned, findings),
        None => without_waypoint(survey, service, pinned, findings),
    }
    let is_closed = |pod: &&Value| has_proxy(pod) && !accepts_tunnel(pod);
    let closed: Vec<String> = survey.pods_of(service).filter(is_closed).map(|pod| name_of(pod).name).collect();
    if !closed.is_empty() {
        let severity = match (info.has_waypoint(), has_ambient_pods) {
            (true, _) => Error,
            (false, true) => Warning,
            (false, false) => Note,
        };
        let problem: String = format!(
            "The sidecars of {} do not accept HBONE, so a waypoint cannot reach them or their sessions",
            some_of(closed)
        );
        let fix: &str = "set ISTIO_META_ENABLE_HBONE=true in the mesh's proxyMetadata, as Istio's ambient profile does, and \
                         restart those pods before the Service gets a waypoint";
        findings.add(severity, Check::NoTunnel, &object, &problem, fix);
    }
    standing_entries(survey, service, findings);
    if info.has_waypoint() {
        lone_subsets(survey, service, &info.name, findings);
        lone_shared_pod(survey, service, &info, findings);
    }
}

/// The only pod gets no stand-in of its own while another Service that selects it has other pods.
fn lone_shared_pod(survey: &Survey, service: &Service, info: &ServiceInfo, findings: &mut Findings) {
    let labels_of = |pod: &Value| -> Labels { map(&pod["metadata"]["labels"]) };
    let [only] = &survey.pods_of(service).map(labels_of).collect::<Vec<Labels>>()[..] else { return };
    let is_running = |pod: &&Value| stays(pod) && pod["status"]["phase"] == "Running";
    let neighbours: Vec<Labels> =
        survey.in_namespace("pods", &service.namespace).filter(is_running).map(labels_of).collect();
    let mut groups_pods = group_of(survey, service).flat_map(|member| survey.pods_of(member));
    let has_lender: bool = groups_pods.any(|pod| is_ambient(pod) && !selects(&info.selector, &labels_of(pod)));
    let is_in_the_way = |other: &ServiceInfo| {
        let has_other_pods: bool =
            neighbours.iter().any(|labels| selects(&other.selector, labels) && !selects(&info.selector, labels));
        let shares_the_pod: bool = !other.selector.is_empty() && selects(&other.selector, only);
        shares_the_pod && has_other_pods && !(has_lender && other.has_waypoint())
    };
    let mut others = survey.in_namespace("services", &service.namespace).filter_map(parse_service);
    if let Some(ServiceInfo { name: Name { name, .. }, .. }) = others.find(is_in_the_way) {
        let problem: String = format!(
            "It has one pod, which the Service {name} selects along with other pods. If that pod is evicted, the waypoint \
             can answer its sessions with 503 until another is ready"
        );
        let fix: String = format!("run a second pod, or narrow the selector of {name}");
        findings.add(Warning, Check::LoneSubset, &format!("Service {}", info.name), &problem, &fix);
    }
}

/// While the Service has other ready pods, a subset can only borrow a stand-in, from an ambient pod.
fn lone_subsets(survey: &Survey, service: &Service, name: &Name, findings: &mut Findings) {
    let pods: Vec<Labels> = survey.pods_of(service).map(|pod| map(&pod["metadata"]["labels"])).collect();
    let mut lone = subsets(survey, name);
    lone.retain(|_, subset| pods.iter().filter(|labels| selects(subset, labels)).count() == 1);
    let has_lender: bool = survey.pods_of(service).any(is_ambient);
    if !lone.is_empty() && pods.len() > 1 && !(has_lender && settings_of(service).lets_sessions_cross()) {
        let problem: String = format!(
            "Only one pod is in the subset {}. If that pod is evicted, the waypoint can answer its sessions with 503 until \
             another is ready",
            some_of(lone.keys())
        );
        let mut fix: String = "run a second pod in each such subset".into();
        if has_lender {
            fix += &format!(", or {}", survey.how_to_set(name, "across-subsets=true"));
        }
        findings.add(Warning, Check::LoneSubset, &format!("Service {name}"), &problem, &fix);
    }
}

/// `pinned` is what to say of the callers that pick a pod themselves.
fn without_waypoint(survey: &Survey, service: &Service, pinned: &str, findings: &mut Findings) {
    // A Service is most likely called from its own namespace.
    let is_at_risk: bool =
        survey.in_namespace("pods", &service.namespace).any(is_ambient) && !settings_of(service).carriers.is_empty();
    let problem: String = format!(
        "Callers with a sidecar, and gateways, {pinned}. Callers in ambient mode are not pinned, and only their open \
         connections hold a pod. The Service has no waypoint, so ztunnel picks a pod for each connection"
    );
    let fix: String = format!(
        "before callers move to ambient mode, run: {}",
        add_waypoint(&Name::new(&service.namespace, &service.name))
    );
    let object: String = format!("Service {}", Name::new(&service.namespace, &service.name));
    findings.add(if is_at_risk { Warning } else { Note }, Check::NoWaypoint, &object, &problem, &fix);
}

fn with_waypoint(survey: &Survey, service: &ServiceInfo, waypoint: &Name, pinned: &str, findings: &mut Findings) {
    let object: String = format!("Service {}", service.name);
    let through: &str = if service.ingress_uses_waypoint() { "Gateways and callers" } else { "Callers" };
    let direct: &str = if service.ingress_uses_waypoint() {
        "Callers with a sidecar"
    } else {
        "Callers with a sidecar, and gateways,"
    };
    match why_unpinned(survey, waypoint) {
        Some((check, why, fix)) => {
            let problem: String =
                format!("{direct} {pinned}. {through} in ambient mode are not pinned: the waypoint {waypoint} {why}");
            findings.add(Error, check, &object, &problem, &fix);
        }
        None => {
            let account: String =
                format!("{direct} {pinned}. {through} in ambient mode are pinned by the waypoint {waypoint}");
            findings.add(Note, Check::IstioMode, &object, &account, "none is needed");
        }
    }
}

/// The check, the cause and the fix.
fn why_unpinned(survey: &Survey, waypoint: &Name) -> Option<(Check, &'static str, String)> {
    let homes: Vec<&str> = survey.filter_namespaces();
    let Some(home) = [survey.root_namespace(), &waypoint.namespace].into_iter().find(|it| homes.contains(it)) else {
        let fix: String = format!("add {} to the chart's istio.namespaces", waypoint.namespace);
        return Some((Check::NeverAsks, "is outside istio.namespaces", fix));
    };
    let stub: Option<&Value> = survey.find("envoyfilters", &Name::new(home, STUB));
    let leaves_it_out = |stub: &Value| items(&stub["spec"]["targetRefs"]).all(|it| it["name"] != *waypoint.name);
    if stub.is_none() && !survey.unread.contains_key("envoyfilters") {
        let fix: &str = "set the chart's istio.ambient=true, which cuts the long streams through waypoints once";
        Some((Check::NoFilters, "lacks drainkeeper's filters, which an upgrade does not add", fix.into()))
    } else if home != survey.root_namespace() && stub.is_some_and(leaves_it_out) {
        let fix: String =
            format!("use the waypoint named {DEFAULT_NAME} or an older one, or empty the chart's istio.namespaces");
        Some((Check::NoFilters, "lacks drainkeeper's filters, since its namespace has too many waypoints", fix))
    } else if is_on_in_istiod(survey, SEVERAL_NETWORKS) {
        let fix: String =
            format!("call it through a gateway or a sidecar, or remove {SEVERAL_NETWORKS} from istiod's env");
        Some((Check::IstioMode, "cannot be redirected in a mesh of several networks", fix))
    } else {
        None
    }
}

fn is_on_in_istiod(survey: &Survey, variable: &str) -> bool {
    let mut env = survey.istiods().flat_map(containers).flat_map(|it| items(&it["env"]));
    env.any(|it| it["name"] == variable && it["value"].as_str().map(parse_bool) == Some(Ok(true)))
}

/// Sidecars and gateways follow a session to another subset or Service only by entries that are always there.
fn standing_entries(survey: &Survey, service: &Service, findings: &mut Findings) {
    let group: Vec<&Service> = group_of(survey, service).collect();
    if group.len() < 2 && !settings_of(service).across_subsets {
        return;
    }
    let pods: Vec<Labels> =
        group.iter().flat_map(|member| survey.pods_of(member)).map(|pod| map(&pod["metadata"]["labels"])).collect();
    let shares_pods = |other: &ServiceInfo| {
        group.iter().any(|member| member.name == other.name.name)
            || (!other.selector.is_empty() && pods.iter().any(|labels| selects(&other.selector, labels)))
    };
    let others = survey.in_namespace("services", &service.namespace).filter_map(parse_service);
    let lacking: Option<ServiceInfo> =
        others.filter(|other| shares_pods(other) && !other.has_waypoint()).min_by_key(|other| other.headless);
    let (why, fix): (String, String) = match lacking {
        _ if group.len() > 1 && survey.pods_of(service).any(has_proxy) => (
            "its pods have sidecars".into(),
            "release with a rolling update, or move its pods to ambient mode behind a waypoint".into(),
        ),
        Some(ServiceInfo { name, headless: true, .. }) => (
            format!("the headless Service {} selects its pods", name.name),
            format!(
                "delete {} if nothing needs it; or send all callers through a waypoint, and annotate this Service with \
                 drainkeeper.io/accept=group-unreachable",
                name.name
            ),
        ),
        Some(ServiceInfo { name, .. }) => (format!("{} has no waypoint", name.name), add_waypoint(&name)),
        None => return,
    };
    let problem: String = format!(
        "ztunnel runs in this cluster and {why}, so its pods get no WorkloadEntries. A session breaks when a sidecar's or a \
         gateway's route sends it to another subset, or another Service of its group"
    );
    let object: String = format!("Service {}", Name::new(&service.namespace, &service.name));
    findings.add(Error, Check::GroupUnreachable, &object, &problem, &fix);
}

fn add_waypoint(Name { namespace, name }: &Name) -> String {
    format!(
        "istioctl waypoint apply -n {namespace} --wait && kubectl -n {namespace} label service {name} \
         istio.io/use-waypoint={DEFAULT_NAME}"
    )
}

pub fn info_of(survey: &Survey, service: &Service) -> Option<ServiceInfo> {
    parse_service(survey.find("services", &Name::new(&service.namespace, &service.name))?)
}

fn is_ambient(pod: &Value) -> bool {
    pod["metadata"]["annotations"][AMBIENT_ANNOTATION] == "enabled"
}
