//! DestinationRules: a Service's hash key and its subsets.

mod resolve;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use self::resolve::Merged;
pub(crate) use self::resolve::Resolver;
use super::{DEFAULT_ROOT_NAMESPACE, Host};
use crate::cluster::Labels;
use crate::drain::model::{GeneratedCookie, Name};
use crate::session::carrier::Carrier;
use crate::session::time::{Time, parse_duration};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub host: Host,
    written_host: String,
    namespace: String,
    created: Time,
    /// Namespaces, `.` or `*`. Empty means every namespace.
    export_to: BTreeSet<String>,
    /// The `workloadSelector`, which limits the rule to some callers.
    selector: Option<Labels>,
    policy: Value,
    subsets: Vec<Subset>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Subset {
    name: String,
    labels: Labels,
    traffic_policy: Value,
}

/// How proxies balance one Service.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Balancing {
    pub keys: Vec<Carrier>,
    pub hashed: BTreeSet<(u16, String)>,
    pub generated_cookie: Option<GeneratedCookie>,
    pub subsets: BTreeMap<String, Labels>,
}

impl Rule {
    pub fn parse(namespace: &str, spec: &Value) -> Option<Self> {
        let host = spec["host"].as_str()?;
        let selector = spec.get("workloadSelector").filter(|selector| selector.is_object());
        let selector = selector.map(|selector| Labels::deserialize(&selector["matchLabels"]).unwrap_or_default());
        let export_to = match selector {
            Some(_) => [resolve::OWN_NAMESPACE.into()].into(),
            None => BTreeSet::deserialize(&spec["exportTo"]).unwrap_or_default(),
        };
        Some(Self {
            host: Host::parse(host, namespace),
            written_host: host.into(),
            namespace: namespace.into(),
            created: Time::default(),
            export_to,
            selector,
            policy: spec["trafficPolicy"].clone(),
            subsets: Vec::deserialize(&spec["subsets"]).unwrap_or_default(),
        })
    }

    /// Where rules for one host disagree, the oldest wins.
    pub(crate) fn created_at(self, created: Time) -> Self {
        Self { created, ..self }
    }
}

impl Balancing {
    /// Like `of_service`, for a mesh whose root namespace is `istio-system`.
    pub fn of<'a>(service: &Name, ports: &[u16], domain: &str, rules: impl Iterator<Item = &'a Rule>) -> Self {
        Self::of_service(&Resolver::new(service, domain, DEFAULT_ROOT_NAMESPACE, rules), ports)
    }

    /// The balancing that the rules of the Service's namespace and of the root namespace give. Other namespaces' rules
    /// are ignored.
    ///
    /// Those rules may differ from caller to caller, but a Service has one set of carriers. Those come from the first
    /// caller that has any, and the subsets from all callers.
    pub(crate) fn of_service(resolver: &Resolver<'_>, ports: &[u16]) -> Self {
        let callers: Vec<Self> = resolver.for_usual_callers().map(|rule| Self::of_rule(&rule, ports)).collect();
        let chosen = callers.iter().find(|caller| !caller.keys.is_empty()).or(callers.first());
        let mut balancing = chosen.cloned().unwrap_or_default();
        for caller in callers {
            if caller.keys == balancing.keys {
                balancing.hashed.extend(caller.hashed);
            }
            for (name, labels) in caller.subsets {
                balancing.subsets.entry(name).or_insert(labels);
            }
        }
        balancing
    }

    /// How the proxies that `rule` is meant for balance the Service. `None` if it is for another host.
    pub(crate) fn of_callers_under(rule: &Rule, resolver: &Resolver<'_>, ports: &[u16]) -> Option<Self> {
        Some(Self::of_rule(&resolver.for_callers_under(rule)?, ports))
    }

    fn of_rule(rule: &Merged<'_>, ports: &[u16]) -> Self {
        let subsets = rule.subsets.iter().map(|subset| (subset.name.clone(), subset.labels.clone())).collect();
        let mut balancing = Self { subsets, ..Self::default() };
        for &port in ports {
            let common = balancer(rule.policy, port);
            balancing.add(port, "", common);
            for subset in &rule.subsets {
                balancing.add(port, &subset.name, balancer(&subset.traffic_policy, port).or(common));
            }
        }
        balancing
    }

    fn add(&mut self, port: u16, subset: &str, balancer: Option<&Value>) {
        let Some(hash) = balancer.and_then(|balancer| balancer.get("consistentHash")) else { return };
        self.hashed.insert((port, subset.into()));
        let cookie = &hash["httpCookie"];
        let keys = [
            ("header", &hash["httpHeaderName"]),
            ("cookie", &cookie["name"]),
            ("query", &hash["httpQueryParameterName"]),
        ];
        for key in keys.into_iter().filter_map(|(kind, name)| format!("{kind}:{}", name.as_str()?).parse().ok()) {
            if !self.keys.contains(&key) {
                self.keys.push(key);
            }
        }
        self.generated_cookie = self.generated_cookie.take().or_else(|| generated_cookie(cookie));
    }
}

/// The load balancer for `port`. Port-level settings replace the whole policy, and are not merged with it.
fn balancer(policy: &Value, port: u16) -> Option<&Value> {
    let own = policy["portLevelSettings"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|settings| settings["port"]["number"] == port);
    own.unwrap_or(policy).get("loadBalancer")
}

/// Envoy makes the cookie itself only if it has a `ttl`.
fn generated_cookie(cookie: &Value) -> Option<GeneratedCookie> {
    let text = |value: &Value| value.as_str().unwrap_or_default().replace(|c: char| c.is_control() || c == ';', "");
    let attributes = cookie["attributes"].as_array().into_iter().flatten();
    Some(GeneratedCookie {
        ttl_seconds: parse_duration(cookie["ttl"].as_str()?).unwrap_or(crate::session::time::LONGEST).as_secs(),
        name: text(&cookie["name"]),
        path: text(&cookie["path"]),
        attributes: attributes.map(|attribute| (text(&attribute["name"]), text(&attribute["value"]))).collect(),
    })
}
