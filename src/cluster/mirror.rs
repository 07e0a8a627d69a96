//! The companion Service `<name>-drain`, whose EndpointSlices keep draining pods listed as ready.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde_json::{Value, json};

use super::US;
use super::index::Index;
use super::objects::{Kind, Object};
use super::service::ServiceInfo;
use crate::drain::fleet::{Fleet, Pod, Service};
use crate::drain::model::{Health, Name};
use crate::drain::state::Phase;
use crate::session::id::PodUid;

/// The API's limit.
const ENDPOINTS_PER_SLICE: usize = 1000;

pub fn name_for(service: &Name) -> Name {
    Name::new(&service.namespace, format!("{}-drain", service.name))
}

/// A pod that the mirror lists, copied out of the fleet so that the objects can be built without its lock.
pub struct Endpoint {
    pod: Name,
    uid: PodUid,
    /// By the Service's port.
    addresses: BTreeMap<u16, SocketAddr>,
    draining: bool,
}

pub fn endpoints(fleet: &Fleet, service: &Service) -> Vec<Endpoint> {
    let name = &service.spec.name;
    let endpoint = |pod: &Pod| {
        let draining = pod.is_leaving(name)
            && pod.spec().health != Health::Down
            && pod.phase().is_none_or(|phase| phase == Phase::Draining);
        let addresses = pod.membership(name).filter(|_| draining || pod.takes_new_sessions(name))?.addresses.clone();
        Some(Endpoint { pod: pod.spec().name.clone(), uid: pod.spec().uid.clone(), addresses, draining })
    };
    fleet.members(service).filter(|pod| !pod.is_guest(name)).filter_map(endpoint).collect()
}

pub fn objects(index: &Index, endpoints: &[Endpoint], info: &ServiceInfo) -> Vec<Object> {
    let (name, family) = (name_for(&info.name), if info.ipv6 { "IPv6" } else { "IPv4" });
    // A named target port may have another number in each pod, and a slice has one list of ports.
    let mut by_ports: BTreeMap<Vec<(u16, u16)>, Vec<Value>> = BTreeMap::new();
    for Endpoint { pod, uid, addresses, draining } in endpoints {
        let Some(address) = addresses.values().next() else { continue };
        by_ports.entry(addresses.iter().map(|(port, at)| (*port, at.port())).collect()).or_default().push(json!({
            "addresses": [address.ip()],
            "conditions": { "ready": true, "serving": true, "terminating": draining },
            "nodeName": index.pod(pod).and_then(|pod| pod.node.as_ref()),
            // A mesh takes the endpoint's mTLS identity from this.
            "targetRef": { "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": uid },
        }));
    }
    let ports = |number: &dyn Fn(u16) -> Option<u16>| -> Vec<Value> {
        let numbered = info.ports.iter().filter_map(|port| Some((port, number(port.port as u16)?)));
        numbered.map(|(port, number)| json!({ "name": port.name.clone().unwrap_or_default(), "port": number, "protocol": "TCP", "appProtocol": port.app_protocol })).collect()
    };
    let mut spec = json!({ "ports": ports(&Some), "ipFamilies": [family], "ipFamilyPolicy": "SingleStack" });
    if info.headless {
        spec["clusterIP"] = "None".into();
    }
    let mut objects = vec![Object::new(Kind::Service, name.clone(), json!({ "spec": spec }))];
    for (targets, endpoints) in &by_ports {
        for endpoints in endpoints.chunks(ENDPOINTS_PER_SLICE) {
            let labels =
                json!({ "kubernetes.io/service-name": name.name, "endpointslice.kubernetes.io/managed-by": US });
            let ports = ports(&|port| targets.iter().find(|(from, _)| *from == port).map(|(_, to)| *to));
            let slice = json!({ "metadata": { "labels": labels }, "addressType": family, "ports": ports, "endpoints": endpoints });
            objects.push(Object::new(
                Kind::EndpointSlice,
                Name::new(&name.namespace, format!("{}-{}", name.name, objects.len())),
                slice,
            ));
        }
    }
    objects.into_iter().map(|object| object.owned_by("Service", &info.name.name, &info.uid)).collect()
}
