//! Which pods are reached through Istio's tunnel. Each replica has this from its own watch, and none stores it.

use std::collections::HashMap;

use super::topology::Service;
use crate::session::id::PodUid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tunnel {
    /// No waypoint reaches the pod.
    #[default]
    Refused,
    /// It has a sidecar. Waypoints use the tunnel, and other proxies do not.
    Accepted,
    /// It is in ambient mode.
    Required,
}

#[derive(Default)]
pub(super) struct Tunnels(HashMap<PodUid, Tunnel>);

impl Tunnels {
    pub fn set(&mut self, pod: &PodUid, tunnel: Tunnel) {
        self.0.insert(pod.clone(), tunnel);
    }

    pub fn forget(&mut self, pod: &PodUid) {
        self.0.remove(pod);
    }

    pub fn is_ambient(&self, pod: &PodUid) -> bool {
        self.0.get(pod) == Some(&Tunnel::Required)
    }

    /// A pod that only another replica has seen is taken to be like the service's others.
    pub fn to(&self, pod: &PodUid, service: &Service) -> Tunnel {
        let known = std::iter::once(pod).chain(&service.members).find_map(|uid| self.0.get(uid));
        known.copied().unwrap_or_default()
    }
}
