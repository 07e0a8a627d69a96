//! A pod's address as a proxy spells it.

use std::fmt;
use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::chain::OWNER_HEADER;
use super::ext_proc::Proxies;
use crate::drain::tunnels::Tunnel;
use crate::session::message::Headers;

/// Starts the address of a host that Istio reaches through its tunnel. A pin to the bare address would be ignored.
const TUNNEL: &str = "envoy://connect_originate/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Host {
    pub address: SocketAddr,
    pub is_tunnelled: bool,
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        let inner = text.strip_prefix(TUNNEL);
        Some(Self { address: inner.unwrap_or(text).parse().ok()?, is_tunnelled: inner.is_some() })
    }

    /// A pod's address as such a proxy has it. `None` if the proxy cannot reach the pod.
    pub fn for_proxy(address: SocketAddr, tunnel: Tunnel, proxies: Proxies, is_waypoint: bool) -> Option<Self> {
        let is_tunnelled = is_waypoint || (proxies == Proxies::Mesh && tunnel == Tunnel::Required);
        (!is_waypoint || tunnel != Tunnel::Refused).then_some(Self { address, is_tunnelled })
    }

    /// The owner that a request's [`OWNER_HEADER`] names.
    pub fn named_in(request: &Headers) -> Option<Self> {
        Self::parse(str::from_utf8(&BASE64_STANDARD.decode(request.first(OWNER_HEADER)?).ok()?).ok()?)
    }

    /// As Envoy's stateful_session filter spells it.
    pub fn field(self) -> String {
        BASE64_STANDARD.encode(self.to_string())
    }
}

impl From<SocketAddr> for Host {
    fn from(address: SocketAddr) -> Self {
        Self { address, is_tunnelled: false }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_tunnelled { TUNNEL } else { "" }, self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_istios_proxies_name_a_pod_by_its_tunnel() {
        let tunnelled = |proxies, is_waypoint| {
            let host = |tunnel| Host::for_proxy(([10, 0, 0, 1], 80).into(), tunnel, proxies, is_waypoint);
            [Tunnel::Refused, Tunnel::Accepted, Tunnel::Required].map(|tunnel| Some(host(tunnel)?.is_tunnelled))
        };
        assert_eq!(tunnelled(Proxies::Plain, false), [Some(false); 3]);
        assert_eq!(tunnelled(Proxies::Mesh, false), [Some(false), Some(false), Some(true)]);
        assert_eq!(tunnelled(Proxies::Mesh, true), [None, Some(true), Some(true)]);
    }

    #[test]
    fn a_host_is_named_as_the_proxy_spelt_it() {
        for text in ["10.0.0.1:80", "envoy://connect_originate/10.0.0.1:80", "envoy://connect_originate/[fd00::1]:80"] {
            let request: Headers =
                [(OWNER_HEADER.to_owned(), Host::parse(text).unwrap().field())].into_iter().collect();
            assert_eq!(Host::named_in(&request).unwrap().to_string(), text);
        }
        assert_eq!(Host::parse("envoy://main_internal/10.0.0.1:80"), None);
    }
}
