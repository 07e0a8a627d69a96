//! Which hosts lead to which Services, by VirtualServices, the Gateway API's routes and Ingresses.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Host;
use crate::drain::model::Name;

/// Among `at_gateways`, a host that we cannot name.
pub const ANY_HOST: &str = "*";

/// The name that this crate uses for [`Leads`].
pub(crate) use self::Leads as RouteTargets;

/// The hosts that one route object matches, and the hosts that it sends their traffic to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leads {
    /// The hosts that the route matches in sidecars.
    pub from: BTreeSet<Host>,
    pub at_gateways: BTreeSet<String>,
    pub to: BTreeSet<Host>,
}

impl RouteTargets {
    pub fn of_virtual_service(namespace: &str, spec: &Value) -> Self {
        let in_matches =
            items(&spec["http"]).flat_map(|route| items(&route["match"])).flat_map(|m| items(&m["gateways"]));
        let gateways: Vec<&Value> = items(&spec["gateways"]).chain(in_matches).collect();
        let host = |value: &Value| Some(Host::parse(value.as_str()?, namespace));
        let destinations = items(&spec["http"]).flat_map(|route| items(&route["route"]));
        let mut leads = Self {
            to: destinations.filter_map(|weighted| host(&weighted["destination"]["host"])).collect(),
            ..Self::default()
        };
        // A delegate's hosts and gateways are those of whichever root names it.
        let is_delegate = items(&spec["hosts"]).next().is_none();
        if items(&spec["gateways"]).next().is_none() || gateways.iter().any(|gateway| *gateway == "mesh") {
            leads.from =
                items(&spec["hosts"]).filter_map(host).chain(is_delegate.then(|| Host::Other("*".into()))).collect();
        }
        if is_delegate || gateways.iter().any(|gateway| *gateway != "mesh") {
            leads.at_gateways = domains(items(&spec["hosts"]));
        }
        leads
    }

    /// An HTTPRoute or a GRPCRoute.
    pub fn of_gateway_route(namespace: &str, spec: &Value) -> Self {
        let host = |reference: &Value| {
            let name = reference["name"].as_str()?;
            Some(match reference["kind"].as_str() {
                None | Some("Service") => {
                    Host::Service(Name::new(reference["namespace"].as_str().unwrap_or(namespace), name))
                }
                Some("Hostname") => Host::parse(name, namespace),
                Some(_) => Host::Other(name.into()),
            })
        };
        let (in_mesh, gateways): (Vec<_>, Vec<_>) = items(&spec["parentRefs"])
            .partition(|parent| parent["kind"] == "Service" || parent["kind"] == "ServiceEntry");
        let backends = items(&spec["rules"]).flat_map(|rule| items(&rule["backendRefs"]));
        Self {
            from: in_mesh.into_iter().filter_map(host).collect(),
            at_gateways: if gateways.is_empty() { BTreeSet::new() } else { domains(items(&spec["hostnames"])) },
            to: backends.filter_map(host).collect(),
        }
    }

    pub fn of_ingress(namespace: &str, spec: &Value) -> Self {
        let paths = items(&spec["rules"]).flat_map(|rule| items(&rule["http"]["paths"])).map(|path| &path["backend"]);
        let services =
            paths.chain(spec.get("defaultBackend")).filter_map(|backend| backend["service"]["name"].as_str());
        let hosts =
            items(&spec["rules"]).map(|rule| &rule["host"]).chain(spec.get("defaultBackend").map(|_| &Value::Null));
        Self {
            from: BTreeSet::new(),
            at_gateways: domains(hosts),
            to: services.map(|name| Host::Service(Name::new(namespace, name))).collect(),
        }
    }
}

/// The domains of a route at a gateway. A wildcard or a short name becomes `ANY_HOST`, since Istio narrows the first to
/// the gateway's own hosts and completes the second. So does an empty list, which matches every host.
fn domains<'a>(hosts: impl Iterator<Item = &'a Value>) -> BTreeSet<String> {
    let is_final = |host: &&str| host.contains('.') && !host.contains(|c: char| c == '*' || c.is_ascii_uppercase());
    let domains: BTreeSet<String> =
        hosts.map(|host| host.as_str().filter(is_final).unwrap_or(ANY_HOST).into()).collect();
    if domains.is_empty() { [ANY_HOST.into()].into() } else { domains }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn to_chat() -> RouteTargets {
        RouteTargets { to: [Host::Service("talk/chat".into())].into(), ..RouteTargets::default() }
    }

    fn classic(hosts: Value, gateways: Value) -> RouteTargets {
        let http = json!([{ "route": [{ "destination": { "host": "chat.talk.svc.cluster.local" } }] }]);
        RouteTargets::of_virtual_service("shop", &json!({ "hosts": hosts, "gateways": gateways, "http": http }))
    }

    fn modern(parent: Value, hostnames: Value) -> RouteTargets {
        let rules = json!([{ "backendRefs": [{ "name": "chat", "namespace": "talk" }] }]);
        RouteTargets::of_gateway_route(
            "shop",
            &json!({ "parentRefs": [parent], "hostnames": hostnames, "rules": rules }),
        )
    }

    #[test]
    fn both_kinds_of_mesh_route_say_the_same() {
        let expected = RouteTargets { from: [Host::Service("shop/front".into())].into(), ..to_chat() };
        assert_eq!(classic(json!(["front"]), json!([])), expected);
        assert_eq!(modern(json!({ "kind": "Service", "name": "front" }), json!([])), expected);
    }

    #[test]
    fn a_gateways_host_is_named_only_where_istio_keeps_it_as_written() {
        for (host, domain) in [("chat.example", "chat.example"), ("*.example", ANY_HOST), ("chat", ANY_HOST)] {
            let expected = RouteTargets { at_gateways: [domain.into()].into(), ..to_chat() };
            let paths = json!([{ "backend": { "service": { "name": "chat" } } }]);
            assert_eq!(classic(json!([host]), json!(["ingress"])), expected);
            assert_eq!(modern(json!({ "name": "ingress" }), json!([host])), expected);
            assert_eq!(
                RouteTargets::of_ingress("talk", &json!({ "rules": [{ "host": host, "http": { "paths": paths } }] })),
                expected
            );
        }
        for unnamed in [classic(json!([]), json!([])), modern(json!({ "name": "ingress" }), json!([]))] {
            assert_eq!(unnamed.at_gateways, [ANY_HOST.to_owned()].into());
        }
    }
}
