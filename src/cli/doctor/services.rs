//! Checks of one service: its pods, its key, its routes, its rollouts and its nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use super::Severity::{Error, Warning};
use super::nodes::GKE_NODE_POOL;
use super::survey::{Survey, flag, items, name_of, settings_of, text};
use super::{Check, Findings, groups, some_of};
use crate::cluster::istio::Host;
use crate::drain::model::Name;
use crate::drain::state::plural;
use crate::server::proto::Service;
use crate::session::settings::Settings;
use crate::session::time::{parse_duration, show_duration};

/// How many requests without an id show that the `session` setting is wrong. Fewer might all have been probes.
const ENOUGH_REQUESTS: u64 = 10;
/// A StatefulSet whose pods drain for no longer than this rolls at a bearable pace.
const SHORT_DRAIN: Duration = Duration::from_secs(300);
const AUTOSCALER_DEFAULT: Duration = Duration::from_secs(600);
/// The longest notice that any cloud in `SPOT_LABELS` gives before it reclaims a spot node.
const SPOT_NOTICE: Duration = Duration::from_secs(120);
const SPOT_LABELS: [(&str, &str); 5] = [
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
];

struct Patient<'a> {
    survey: &'a Survey,
    service: &'a Service,
    name: Name,
    object: String,
    settings: Settings,
}

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let name = Name::new(&service.namespace, &service.name);
    let settings: Settings = settings_of(service);
    let patient = Patient { survey, service, object: format!("Service {name}"), name, settings };
    patient.hooks(findings);
    patient.key(findings);
    patient.collisions(findings);
    patient.weights(findings);
    patient.rollouts(findings);
    patient.nodes(findings);
}

impl Patient<'_> {
    fn annotate(&self, setting: &str) -> String {
        self.survey.how_to_set(&self.name, setting)
    }

    fn workloads(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.survey.workloads_of(kind, &self.name)
    }

    fn hooks(&self, findings: &mut Findings) {
        let bare: Vec<&str> =
            self.service.pods.iter().filter(|pod| pod.unprotected && !pod.draining).map(|pod| &*pod.name).collect();
        if !bare.is_empty() {
            let namespace = &self.name.namespace;
            let protected = |it| format!("drainkeeper restart -n {namespace} deployment/{}", name_of(it).name);
            let unprotected = |it| {
                format!("at a quiet time: kubectl -n {namespace} rollout restart statefulset/{}", name_of(it).name)
            };
            let fixes =
                self.workloads("deployments").map(protected).chain(self.workloads("statefulsets").map(unprotected));
            let fix = match fixes.collect::<Vec<_>>().join("; ") {
                fixes if fixes.is_empty() => "make the pods again, at a quiet time".into(),
                fixes => fixes,
            };
            findings.add(
                Error,
                Check::NoHook,
                &self.object,
                &format!("Made without the hook, so a delete breaks their sessions: {}", some_of(bare)),
                &fix,
            );
        }
    }

    fn key(&self, findings: &mut Findings) {
        let Service { requests, requests_with_id, sessions, .. } = *self.service;
        let fix =
            format!("name the cookie, header, query or path that has the id: {}", self.annotate("session=cookie:NAME"));
        match self.service.settings.get("session") {
            None if self.hashes_on_source_ip() => findings.add(
                Warning,
                Check::SessionKey,
                &self.object,
                "Its DestinationRule hashes on the caller's address, which is no session key unless you ask for that",
                &self.annotate("session=source-ip"),
            ),
            None => findings.add(
                Warning,
                Check::SessionKey,
                &self.object,
                "It has no session key, so only what is in flight holds its pods. Write session=none if that is meant",
                &fix,
            ),
            Some(key)
                if !self.settings.carriers.is_empty()
                    && requests >= ENOUGH_REQUESTS
                    && requests_with_id == 0
                    && sessions == 0 =>
            {
                findings.add(
                    Error,
                    Check::SessionKey,
                    &self.object,
                    &format!("None of its {requests} requests had an id in {key}"),
                    &fix,
                );
            }
            Some(_) => {}
        }
    }

    fn hashes_on_source_ip(&self) -> bool {
        self.survey.in_namespace("destinationrules", &self.name.namespace).any(|rule| {
            Host::parse(text(&rule["spec"]["host"]), &self.name.namespace) == Host::Service(self.name.clone())
                && rule["spec"]["trafficPolicy"]["loadBalancer"]["consistentHash"]["useSourceIp"] == true
        })
    }

    fn collisions(&self, findings: &mut Findings) {
        let count = self.service.id_collisions;
        if count > 0 && self.settings.sticky_cookie().is_none() {
            let problem = format!(
                "Two of its pods minted the same session id {}, so a client was routed to the wrong pod",
                plural(count, "time")
            );
            let key = self.service.settings.get("session").map_or("", String::as_str).split_whitespace();
            let value = ["sticky-cookie,"].into_iter().chain(key).collect::<Vec<_>>().join(" ").replace('\'', r"'\''");
            findings.add(
                Error,
                Check::IdCollision,
                &self.object,
                &problem,
                &self.annotate(&format!("session='{value}'")),
            );
        }
    }

    fn weights(&self, findings: &mut Findings) {
        let ours = Host::Service(self.name.clone());
        let group = groups::group_of(self.survey, self.service);
        let group: Vec<Host> = group.map(|it| Host::Service(Name::new(&it.namespace, &it.name))).collect();
        for (kind, resource, rules, targets) in [
            ("VirtualService", "virtualservices", "http", "route"),
            ("HTTPRoute", "httproutes", "rules", "backendRefs"),
        ] {
            for route in self.survey.all(resource).filter(|_| !self.settings.carriers.is_empty()) {
                let name = name_of(route);
                for rule in items(&route["spec"][rules]) {
                    let targets: BTreeSet<(Host, &str)> =
                        items(&rule[targets]).map(|target| destination(target, &name.namespace)).collect();
                    let (to_us, object) =
                        (targets.iter().filter(|(host, _)| *host == ours).count(), format!("{kind} {name}"));
                    if to_us > 1 && !self.settings.across_subsets {
                        let problem = format!(
                            "It splits requests over subsets of {} by weight, which moves sessions between them",
                            self.name
                        );
                        findings.add(
                            Error,
                            Check::WeightedRoute,
                            &object,
                            &problem,
                            &self.annotate("across-subsets=true"),
                        );
                    }
                    let outsider = targets.iter().map(|(host, _)| host).find(|host| !group.contains(host));
                    if let Some(outsider) = outsider.filter(|_| to_us > 0) {
                        let problem = format!(
                            "It splits requests between {} and a Service that does not share its sessions",
                            self.name
                        );
                        findings.add(Warning, Check::WeightedRoute, &object, &problem, &self.how_to_group(outsider));
                    }
                }
            }
        }
    }

    fn how_to_group(&self, other: &Host) -> String {
        let Name { namespace, name } = &self.name;
        let other = match other {
            Host::Service(other) if other.namespace == *namespace => &other.name,
            _ => return "only Services of one namespace can share sessions; split between two of those".into(),
        };
        // Both Services get this finding, with one fix between them.
        let (first, second) = (name.min(other), name.max(other));
        let group = self.settings.group().unwrap_or(first);
        format!(
            "give both drainkeeper's label and the same settings, and then: kubectl -n {namespace} annotate --overwrite \
             service {first} {second} drainkeeper.io/group={group}"
        )
    }

    /// The longest that one of these pods may drain, as its grace period was set.
    fn longest_drain<'a>(&self, pods: impl Iterator<Item = &'a Value>) -> Duration {
        let longest = |pod: &Value| {
            let hook: Option<crate::drain::model::Hook> =
                serde_json::from_str(text(&pod["metadata"]["annotations"][crate::cluster::inject::HOOK_ANNOTATION]))
                    .ok();
            let own = hook.map(|hook| hook.own_grace()).unwrap_or_default();
            let granted = hook
                .and(pod["spec"]["terminationGracePeriodSeconds"].as_u64())
                .map(|grace| Duration::from_secs(grace).saturating_sub(own));
            self.settings.longest_drain(own, granted.unwrap_or(Duration::MAX))
        };
        pods.map(longest).max().unwrap_or_else(|| self.settings.longest_drain(Duration::ZERO, Duration::MAX))
    }

    fn rollouts(&self, findings: &mut Findings) {
        let longest: Duration = self.longest_drain(self.survey.pods_of(self.service));
        let is_long: bool = longest > SHORT_DRAIN;
        let stalls = |set: &&Value| is_long && set["spec"]["updateStrategy"]["type"] != "OnDelete";
        let longest: String = show_duration(longest);
        for set in self.workloads("statefulsets").filter(stalls) {
            let problem = format!(
                "It replaces one pod at a time, and each only once it has gone, so a rollout may take {longest} for each"
            );
            let fix = format!(
                "use a Deployment, or updateStrategy OnDelete, or wait less: {}",
                self.annotate(&format!("max-drain={}", show_duration(SHORT_DRAIN)))
            );
            findings.add(Warning, Check::RolloutStalls, &format!("StatefulSet {}", name_of(set)), &problem, &fix);
        }
        for deployment in self.workloads("deployments").filter(|it| it["spec"]["strategy"]["type"] == "Recreate") {
            let problem = format!(
                "With the strategy Recreate no new pod starts until every old one has drained, which may take {longest}"
            );
            findings.add(
                Warning,
                Check::RolloutStalls,
                &format!("Deployment {}", name_of(deployment)),
                &problem,
                "set spec.strategy.type to RollingUpdate",
            );
        }
    }

    fn nodes(&self, findings: &mut Findings) {
        let pods = self.survey.pods_of(self.service);
        let longest = self.longest_drain(pods.clone());
        let mut cut = |longest: Duration, allowed: Duration, by: &str, fix: &str| {
            if allowed < longest {
                let (allowed, longest) = (show_duration(allowed), show_duration(longest));
                let fix = format!("{fix}, or accept that: {}", self.annotate(&format!("max-drain={allowed}")));
                findings.add(
                    Warning,
                    Check::GraceCutShort,
                    &self.object,
                    &format!("Its drains may take {longest}, but {by} allows {allowed}"),
                    &fix,
                );
            }
        };
        let runs_autoscaler =
            |pod: &&Value| super::survey::containers(pod).any(|it| text(&it["image"]).contains("cluster-autoscaler"));
        let autoscaler = self.survey.all("pods").find(runs_autoscaler);
        let when_evicted = longest.min(self.settings.max_eviction_drain().unwrap_or(Duration::MAX));
        // GKE's autoscaler deletes the node when its own time is up, whatever grace period the pod got.
        let gke_node = self.survey.all("nodes").find(|node| node["metadata"]["labels"][GKE_NODE_POOL].is_string());
        let is_gke: bool = gke_node.is_some();
        if (autoscaler.is_some() || self.survey.autoscaled) && (is_gke || !self.settings.outlast_evictions()) {
            let allowed =
                autoscaler.and_then(|pod| parse_duration(flag(pod, "max-graceful-termination-sec").last()?).ok());
            let fix: String = if is_gke {
                "run the cluster without its autoscaler".into()
            } else {
                let outlast: String = self.annotate("outlast-evictions=true");
                format!("give it --max-graceful-termination-sec={}, or {outlast}", when_evicted.as_secs() + 60)
            };
            cut(
                when_evicted,
                allowed.unwrap_or(gke_node.map_or(AUTOSCALER_DEFAULT, gke_autoscaler_limit)),
                if allowed.is_some() { "cluster-autoscaler" } else { "cluster-autoscaler, by default," },
                &fix,
            );
        }
        for node in pods.filter_map(|pod| self.survey.find("nodes", &Name::new("", text(&pod["spec"]["nodeName"])))) {
            let labels = &node["metadata"]["labels"];
            if SPOT_LABELS.iter().any(|(label, value)| labels[label] == *value) {
                cut(longest, SPOT_NOTICE, "the reclaim of a spot node at best", "keep its pods off spot nodes");
            }
            let pool = text(&labels["karpenter.sh/nodepool"]);
            let limit = self
                .survey
                .find("nodepools", &Name::new("", pool))
                .map(|pool| text(&pool["spec"]["template"]["spec"]["terminationGracePeriod"]));
            if let Some(Ok(allowed)) = limit.map(parse_duration) {
                cut(when_evicted, allowed, &format!("Karpenter's NodePool {pool}"), "raise its terminationGracePeriod");
            }
        }
    }
}

/// It waits longer from a late patch of 1.32 on.
fn gke_autoscaler_limit(node: &Value) -> Duration {
    let minor = text(&node["status"]["nodeInfo"]["kubeletVersion"]).split('.').nth(1).and_then(|it| it.parse().ok());
    if minor >= Some(33_u32) { Duration::from_secs(3600) } else { AUTOSCALER_DEFAULT }
}

/// The host and the subset of a VirtualService's destination or an HTTPRoute's backend.
fn destination<'a>(target: &'a Value, namespace: &str) -> (Host, &'a str) {
    match target.get("destination") {
        Some(to) => (Host::parse(text(&to["host"]), namespace), text(&to["subset"])),
        None => {
            (Host::Service(Name::new(target["namespace"].as_str().unwrap_or(namespace), text(&target["name"]))), "")
        }
    }
}
