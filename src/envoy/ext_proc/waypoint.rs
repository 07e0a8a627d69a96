//! What differs when a waypoint asks. Nothing that it says comes from a header of ours, and no answer sets one.

use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingRequest;
use envoy_types::pb::google::protobuf::Struct;
use envoy_types::pb::google::protobuf::value::Kind;
use serde_json::json;

use super::messages::{address, attribute};
use crate::drain::model::Name;
use crate::drain::placement::Target;
use crate::envoy::host::Host;
use crate::envoy::typed::to_struct;
use crate::envoy::waypoint::{OWNER_METADATA, REDIRECT_ATTRIBUTE, TAKEN_ATTRIBUTE};

/// What the request is for, by the name of its cluster. `None` also if the waypoint could not follow a pin.
pub(super) fn target(cluster: &str, question: &ProcessingRequest) -> Option<Target> {
    let [direction, port, subset, host] = cluster.split('|').collect::<Vec<_>>()[..] else { return None };
    let subset = match direction {
        "inbound-vip" if subset == "http" => "",
        "inbound-vip" => subset.strip_prefix("http/")?,
        // A route's destination that is not bound to this waypoint.
        "outbound" => subset,
        _ => return None,
    };
    let [name, namespace, "svc", _, ..] = host.split('.').collect::<Vec<_>>()[..] else { return None };
    let target = Target { service: Name::new(namespace, name), port: port.parse().ok()?, subset: subset.into() };
    Some(target).filter(|_| attribute(question, TAKEN_ATTRIBUTE) != Some(&Kind::BoolValue(true)))
}

/// The metadata that names the owner. With none, it takes back an earlier answer.
pub(super) fn naming(owner: Option<Host>) -> Struct {
    let address = owner.map(|owner| owner.address.to_string()).unwrap_or_default();
    to_struct(&json!({ OWNER_METADATA.0: { OWNER_METADATA.1: address } }))
}

/// The host that served a request, for which the balancer had picked `picked`. Only a tunnel can be redirected.
pub(super) fn host_that_served(picked: Host, question: &ProcessingRequest) -> Host {
    let redirect = address(question, REDIRECT_ATTRIBUTE).filter(|_| picked.is_tunnelled);
    Host { address: redirect.unwrap_or(picked.address), ..picked }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn question(attributes: Value) -> ProcessingRequest {
        ProcessingRequest { attributes: [("ext_proc".into(), to_struct(&attributes))].into(), ..Default::default() }
    }

    #[test]
    fn each_form_of_a_clusters_name_is_read() {
        let subset = |start: &str, is_taken: bool| {
            let question = question(json!({ TAKEN_ATTRIBUTE: is_taken }));
            let target = target(&format!("{start}|chat.shop.svc.cluster.local"), &question)?;
            assert_eq!((target.service, target.port), ("shop/chat".into(), 80));
            Some(target.subset)
        };
        let known = ["inbound-vip|80|http", "inbound-vip|80|http/v1", "outbound|80|", "outbound|80|http"];
        assert_eq!(known.map(|start| subset(start, false).unwrap()), ["", "v1", "", "http"]);
        assert_eq!(
            [subset("inbound-vip|80|tcp", false), subset("encap", false), subset(known[0], true)],
            [None, None, None]
        );
    }

    #[test]
    fn the_owner_served_only_if_a_tunnel_was_redirected_to_it() {
        let served = |picked: &str, attributes: Value| {
            host_that_served(Host::parse(picked).unwrap(), &question(attributes)).address.to_string()
        };
        let (tunnel, redirect) =
            ("envoy://connect_originate/10.0.0.1:80", json!({ REDIRECT_ATTRIBUTE: "10.0.0.2:80" }));
        assert_eq!(served(tunnel, redirect.clone()), "10.0.0.2:80");
        assert_eq!([served(tunnel, json!({})), served("10.0.0.1:80", redirect)], ["10.0.0.1:80"; 2]);
    }
}
