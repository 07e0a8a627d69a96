//! Which DestinationRules a caller of a Service gets, and how they merge.
//!
//! This follows istiod's `setDestinationRules`, `mergeDestinationRule` and `destinationRule`, in Istio's
//! `pilot/pkg/model`, for a mesh with the default `defaultDestinationRuleExportTo`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Rule, Subset};
use crate::cluster::istio::full_host;
use crate::cluster::{Labels, selects};
use crate::drain::model::Name;

pub(super) const OWN_NAMESPACE: &str = ".";
const EVERY_NAMESPACE: &str = "*";
/// Stands for any namespace that no rule names.
const UNNAMED_NAMESPACE: &str = "";

/// The rules that name one Service.
pub(crate) struct Resolver<'a> {
    namespace: String,
    root_namespace: String,
    /// In the order in which they merge, each with how closely it names the Service.
    rules: Vec<(usize, &'a Rule)>,
}

/// Rules of one namespace and one host, merged into the first of them.
pub(super) struct Merged<'a> {
    first: &'a Rule,
    pub policy: &'a Value,
    pub subsets: Vec<&'a Subset>,
}

impl<'a> Resolver<'a> {
    /// Rules of the same age merge in the order given, which for istiod is that of their names.
    pub fn new(service: &Name, domain: &str, root_namespace: &str, rules: impl Iterator<Item = &'a Rule>) -> Self {
        let host = full_host(service, domain);
        let mut rules: Vec<_> = rules.filter_map(|rule| Some((rule.closeness(&host, domain)?, rule))).collect();
        rules.sort_by_key(|(_, rule)| (rule.selector.is_none(), rule.created));
        Self { namespace: service.namespace.clone(), root_namespace: root_namespace.into(), rules }
    }

    /// The merged rule for each of these callers, in order: those in the Service's namespace, those in other
    /// namespaces, and those that a rule in the Service's namespace picks out by `exportTo` or by `workloadSelector`.
    pub(super) fn for_usual_callers(&self) -> impl Iterator<Item = Merged<'a>> {
        let own = self.rules.iter().map(|(_, rule)| *rule).filter(|rule| rule.namespace == self.namespace);
        let is_other = |name: &&str| ![OWN_NAMESPACE, EVERY_NAMESPACE, &self.namespace].contains(name);
        let named: BTreeSet<&str> =
            own.clone().flat_map(|rule| &rule.export_to).map(String::as_str).filter(is_other).collect();
        let elsewhere = [UNNAMED_NAMESPACE].into_iter().chain(named).map(|namespace| self.exported_to(namespace));
        let unselected = [self.visible_in(&self.namespace)].into_iter().chain(elsewhere);
        let selected = own.filter(|rule| rule.selector.is_some()).filter_map(|rule| self.for_callers_under(rule));
        unselected.filter_map(|rules| choose(rules, &Labels::new())).chain(selected)
    }

    /// The merged rule for a caller in the namespace of `rule` that matches its selector. `None` if `rule` is for
    /// another host.
    pub(super) fn for_callers_under(&self, rule: &Rule) -> Option<Merged<'a>> {
        self.rules.iter().find(|(_, known)| std::ptr::eq(*known, rule))?;
        choose(self.visible_in(&rule.namespace), &rule.selector.clone().unwrap_or_default())
    }

    /// The rules that a caller in `namespace` sees. Those of its own namespace take precedence. In the root namespace
    /// only private rules do, so that a mesh-wide default does not hide the Service's own rule from a gateway there.
    fn visible_in(&self, namespace: &str) -> Vec<Merged<'a>> {
        let is_local = if namespace == self.root_namespace { Rule::is_private } else { Rule::applies_at_home };
        let local = self.closest(namespace, is_local);
        if local.is_empty() { self.exported_to(namespace) } else { local }
    }

    /// The rules exported to `caller` from the Service's namespace, or else from the root namespace.
    fn exported_to(&self, caller: &str) -> Vec<Merged<'a>> {
        let from = |namespace: &String| {
            let mut rules = self.closest(namespace, |rule| !rule.is_private());
            rules.retain(|merged| merged.first.is_exported_to(caller));
            Some(rules).filter(|rules| !rules.is_empty())
        };
        [&self.namespace, &self.root_namespace].into_iter().find_map(from).unwrap_or_default()
    }

    /// Of the rules of `namespace` that pass `filter`, those with the closest host, merged.
    fn closest(&self, namespace: &str, filter: fn(&Rule) -> bool) -> Vec<Merged<'a>> {
        let rules = self.rules.iter().filter(|(_, rule)| rule.namespace == namespace && filter(rule));
        let closest = rules.clone().map(|(closeness, _)| *closeness).max();
        let mut merged = Vec::new();
        rules.filter(|(closeness, _)| Some(*closeness) == closest).for_each(|(_, rule)| merge(&mut merged, rule));
        merged
    }
}

/// Merges `rule` into each earlier rule whose callers it also covers, filling in what that rule lacks. As in istiod,
/// the last earlier rule decides whether `rule` is also kept as a separate entry.
fn merge<'a>(earlier: &mut Vec<Merged<'a>>, rule: &'a Rule) {
    let mut stands_alone = true;
    for merged in earlier.iter_mut() {
        let first = merged.first;
        let same_export = rule.export_to == first.export_to;
        let wider_export = !first.export_to.is_empty() && rule.export_to.is_superset(&first.export_to);
        let other_selector = rule.selector.is_some() && first.selector.is_some() && rule.selector != first.selector;
        let merges = (same_export || wider_export) && !other_selector;
        stands_alone = !(merges && (same_export || rule.selector == first.selector));
        if merges {
            merged.fill_from(rule);
        }
    }
    if stands_alone {
        earlier.push(Merged { first: rule, policy: &rule.policy, subsets: rule.subsets.iter().collect() });
    }
}

/// The first rule that selects a caller with `labels`, or else the last one without a selector.
fn choose<'a>(mut rules: Vec<Merged<'a>>, labels: &Labels) -> Option<Merged<'a>> {
    let selecting =
        rules.iter().position(|it| it.first.selector.as_ref().is_some_and(|wanted| selects(wanted, labels)));
    let chosen = selecting.or_else(|| rules.iter().rposition(|it| it.first.selector.is_none()))?;
    Some(rules.swap_remove(chosen))
}

impl<'a> Merged<'a> {
    fn fill_from(&mut self, rule: &'a Rule) {
        if self.policy.is_null() {
            self.policy = &rule.policy;
        }
        let known: BTreeSet<&str> = self.subsets.iter().map(|subset| subset.name.as_str()).collect();
        self.subsets.extend(rule.subsets.iter().filter(|subset| !known.contains(subset.name.as_str())));
    }
}

impl Rule {
    /// How closely the rule's host matches `host`; higher is closer. Only a name without a dot is expanded to a full
    /// one.
    fn closeness(&self, host: &str, domain: &str) -> Option<usize> {
        let is_exact = match self.written_host.as_str() {
            wildcard if wildcard.starts_with('*') => return host.ends_with(&wildcard[1..]).then_some(wildcard.len()),
            full if full.contains('.') => full == host,
            short => full_host(&Name::new(&self.namespace, short), domain) == host,
        };
        is_exact.then_some(usize::MAX)
    }

    fn is_exported_to(&self, namespace: &str) -> bool {
        self.export_to.is_empty() || self.export_to.contains(EVERY_NAMESPACE) || self.export_to.contains(namespace)
    }

    fn applies_at_home(&self) -> bool {
        self.export_to.contains(OWN_NAMESPACE) || self.is_exported_to(&self.namespace)
    }

    fn is_private(&self) -> bool {
        self.export_to.len() == 1
            && (self.export_to.contains(OWN_NAMESPACE) || self.export_to.contains(&self.namespace))
    }
}
