//! What DestinationRules and proxyless gRPC pods mean for each Service.

use super::Index;
use crate::cluster::Labels;
use crate::cluster::istio::proxyless::Risk;
use crate::cluster::istio::rules::{Balancing, Resolver, Rule};
use crate::cluster::istio::{APP_LABEL, DEFAULT_ROOT_NAMESPACE, Host, ISTIOD};
use crate::cluster::service::{EXTERNAL_NAME, ServiceInfo};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::session::time::Time;

/// How many ExternalName Services in a row are followed. They may form a circle.
const MAX_ALIASES: usize = 8;

impl Index {
    /// Sets Istio's root namespace, whose rules apply to the whole mesh.
    pub(crate) fn rooted_in(self, root_namespace: Option<String>) -> Self {
        Self { root_namespace, ..self }
    }

    /// Whether istiod can be asked to keep the Service's terminating pods.
    pub(crate) fn can_keep_draining(&self, service: &ServiceInfo) -> bool {
        !service.headless && !self.proxyless_risk(service).is_some_and(Risk::withholds_label)
    }

    pub(crate) fn has_istiod(&self) -> bool {
        self.pods.values().any(|pod| pod.labels.get(APP_LABEL).is_some_and(|app| app == ISTIOD))
    }

    /// `host`, and each host that it stands for as an ExternalName Service.
    pub(crate) fn with_aliased(&self, host: &Host) -> impl Iterator<Item = Host> {
        let target = |host: &Host| match host {
            Host::Service(name) => Some(Host::parse(self.service(name)?.annotations.get(EXTERNAL_NAME)?, "")),
            Host::Other(_) => None,
        };
        std::iter::successors(Some(host.clone()), target).take(MAX_ALIASES)
    }

    pub(super) fn proxyless_risk(&self, service: &ServiceInfo) -> Option<Risk> {
        Risk::of(service, &self.proxyless_pods)
    }

    pub(super) fn balancing(&self, service: &Name, ports: &[u16]) -> Balancing {
        let root = self.root_namespace();
        let from_root = self.rules_in(root).filter(|_| root != service.namespace);
        let rules = self.rules_in(&service.namespace).chain(from_root);
        Balancing::of_service(&Resolver::new(service, &self.domain, root, rules), ports)
    }

    /// The labels of each subset of a Service, which need not be labelled.
    pub(crate) fn subsets_of(&self, service: &ServiceInfo) -> Vec<Labels> {
        self.balancing(&service.name, &[]).subsets.into_values().collect()
    }

    pub(super) fn apply_rule(&mut self, name: Name, rule: Option<Rule>, fleet: &mut Fleet, now: Time) {
        let old = self.rules.remove(&name);
        self.rules.extend(rule.clone().map(|rule| (name.clone(), rule)));
        let is_mesh_wide = name.namespace == self.root_namespace();
        for rule in [&old, &rule].into_iter().flatten().filter(|_| old != rule) {
            let mut services = match &rule.host {
                Host::Service(service) => vec![service.clone()],
                Host::Other(_) => self.managed.keys().cloned().collect(),
            };
            services.retain(|service| is_mesh_wide || service.namespace == name.namespace);
            services.iter().for_each(|service| self.project_service(service, false, fleet, now));
        }
    }

    /// Records whether the pod is a running proxyless one, and applies each Service again whose `Risk` changes as a
    /// result.
    pub(super) fn follow_proxyless(&mut self, pod: &Name, fleet: &mut Fleet, now: Time) {
        let is_proxyless = self.pods.get(pod).is_some_and(|pod| pod.proxyless_grpc);
        if is_proxyless == self.proxyless_pods.contains(pod) {
            return;
        }
        let risk = |index: &Self, name: &Name| index.proxyless_risk(index.services.get(name)?);
        // A Service that is no longer labelled keeps Istio's label until its drains have finished.
        let services = fleet.services().map(|service| &service.spec.name);
        let before: Vec<_> = services.map(|name| (name.clone(), risk(self, name))).collect();
        if is_proxyless {
            self.proxyless_pods.insert(pod.clone());
        } else {
            self.proxyless_pods.remove(pod);
        }
        for (name, before) in before {
            if risk(self, &name) != before {
                self.project_service(&name, false, fleet, now);
            }
        }
    }

    pub(crate) fn root_namespace(&self) -> &str {
        self.root_namespace.as_deref().unwrap_or(DEFAULT_ROOT_NAMESPACE)
    }

    fn rules_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Rule> {
        let rules = self.rules.range(Name::new(namespace, "")..);
        rules.take_while(move |(name, _)| name.namespace == namespace).map(|(_, rule)| rule)
    }
}
