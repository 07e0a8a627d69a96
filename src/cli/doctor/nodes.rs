//! Checks of what removes a service's nodes: managed node upgrades, and Karpenter.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use super::Severity::{Note, Warning};
use super::survey::{Survey, settings_of, text};
use super::{Check, Findings, accepted};
use crate::cluster::inject::HOOK_ANNOTATION;
use crate::cluster::service::ACCEPTED_FINDINGS;
use crate::drain::model::{Hook, Name};
use crate::server::proto::Service;
use crate::session::settings::Settings;
use crate::session::time::{parse_duration, show_duration};

pub const AKS_NODE_POOL: &str = "kubernetes.azure.com/agentpool";
pub const GKE_NODE_POOL: &str = "cloud.google.com/gke-nodepool";

/// Extra time for the evictions themselves, and for the kubelet to report that the pod has gone.
const MARGIN: Duration = Duration::from_secs(60);

/// A cloud's managed node upgrade, which waits no longer than `timeout` for an evicted pod.
struct Upgrade {
    /// The node label that names the group or pool.
    label: &'static str,
    name: &'static str,
    timeout: Duration,
    /// What the upgrade does then.
    outcome: &'static str,
    /// How users raise the timeout, if they can. The cluster does not show whether they have.
    raise: Option<&'static str>,
}

const UPGRADES: [Upgrade; 3] = [
    Upgrade {
        label: "eks.amazonaws.com/nodegroup",
        name: "the EKS node group",
        timeout: Duration::from_secs(15 * 60),
        outcome: "fails",
        raise: None,
    },
    Upgrade {
        label: AKS_NODE_POOL,
        name: "the AKS node pool",
        timeout: Duration::from_secs(30 * 60),
        outcome: "fails",
        raise: Some("az aks nodepool update --drain-timeout"),
    },
    Upgrade {
        label: GKE_NODE_POOL,
        name: "the GKE node pool",
        timeout: Duration::from_secs(60 * 60),
        outcome: "kills it, with no time to shut down,",
        raise: None,
    },
];

/// A pod that has the hook.
struct HeldPod<'a> {
    service: Name,
    settings: &'a Settings,
    node_labels: &'a Value,
    own_grace: Duration,
    /// The pod's own grace period plus the longest drain.
    whole_grace: Duration,
}

pub fn check(survey: &Survey, service: &Service, findings: &mut Findings) {
    let settings: Settings = settings_of(service);
    let pods = survey.pods_of(service).filter_map(|pod| {
        let hook: Hook = serde_json::from_str(text(&pod["metadata"]["annotations"][HOOK_ANNOTATION])).ok()?;
        Some(HeldPod {
            service: Name::new(&service.namespace, &service.name),
            settings: &settings,
            node_labels: &survey.find("nodes", &Name::new("", text(&pod["spec"]["nodeName"])))?["metadata"]["labels"],
            own_grace: hook.own_grace(),
            whole_grace: Duration::from_secs(pod["spec"]["terminationGracePeriodSeconds"].as_u64()?),
        })
    });
    for pod in pods {
        UPGRADES.iter().for_each(|upgrade| pod.check_upgrade(survey, upgrade, findings));
        pod.check_karpenter(survey, findings);
    }
}

impl HeldPod<'_> {
    fn check_upgrade(&self, survey: &Survey, upgrade: &Upgrade, findings: &mut Findings) {
        let limit: Option<Duration> = self.settings.max_eviction_drain();
        let drain: Duration = self.settings.longest_drain(self.own_grace, limit.unwrap_or(Duration::MAX));
        let stay: Duration = (drain + self.own_grace).min(self.whole_grace);
        let pool: &str = text(&self.node_labels[upgrade.label]);
        if pool.is_empty() || stay < upgrade.timeout {
            return;
        }
        let annotate = |setting: &str| survey.how_to_set(&self.service, setting);
        let shorten: String = match upgrade.timeout.checked_sub(self.own_grace + MARGIN) {
            Some(fits) => annotate(&format!("max-eviction-drain={}", show_duration(fits))),
            None => "lower the pods' own terminationGracePeriodSeconds".into(),
        };
        let fix: String = match upgrade.raise {
            Some(command) => {
                let minutes: u64 = (self.whole_grace + MARGIN).as_secs().div_ceil(60);
                // The cluster does not show the timeout, so only the annotation can clear the finding.
                let written: &str =
                    accepted::annotation(survey, &format!("Service {}", self.service)).unwrap_or_default();
                let known = accepted::checks_in(written).flatten();
                let checks: BTreeSet<Check> = known.chain([Check::NodeUpgradeFails]).collect();
                let checks: Vec<String> = checks.iter().map(Check::to_string).collect();
                let accept: String = annotate(&format!("{ACCEPTED_FINDINGS}={}", checks.join(",")));
                format!(
                    "raise that with `{command} {minutes}` and then {accept}; or end evicted pods sooner: {shorten}"
                )
            }
            None => shorten,
        };
        let problem: String = format!(
            "An evicted pod may stay for {}, but an upgrade of {} {pool} {} after {}{}",
            show_duration(stay),
            upgrade.name,
            upgrade.outcome,
            show_duration(upgrade.timeout),
            if upgrade.raise.is_some() { " by default" } else { "" }
        );
        // Whoever has chosen a longer limit has probably raised the timeout to match.
        let severity = if limit.is_some() && upgrade.raise.is_some() { Note } else { Warning };
        findings.add(severity, Check::NodeUpgradeFails, &format!("Service {}", self.service), &problem, &fix);
    }

    /// Karpenter deletes each pod one grace period before its node's deadline, past any disruption budget.
    fn check_karpenter(&self, survey: &Survey, findings: &mut Findings) {
        let name: &str = text(&self.node_labels["karpenter.sh/nodepool"]);
        let Some(pool) = survey.find("nodepools", &Name::new("", name)) else { return };
        let Ok(period) = parse_duration(text(&pool["spec"]["template"]["spec"]["terminationGracePeriod"])) else {
            return;
        };
        if period <= self.whole_grace {
            let problem: String = format!(
                "Its terminationGracePeriod is {}, and the pods of {} have a grace period of {}. So Karpenter deletes \
                 all of them on a node at once, whatever their disruption budget says",
                show_duration(period),
                self.service,
                show_duration(self.whole_grace)
            );
            let fix: String = format!(
                "raise spec.template.spec.terminationGracePeriod well above that, such as to {}, or lower the \
                 Service's max-drain and restart its pods",
                show_duration(self.whole_grace * 2)
            );
            findings.add(Warning, Check::DeletedAtOnce, &format!("NodePool {name}"), &problem, &fix);
        }
    }
}
