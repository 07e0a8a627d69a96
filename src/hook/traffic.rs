//! What is in flight in this pod: from its proxy if it has one, and otherwise from its sockets.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::http;
use super::sockets::{self, Socket};
use crate::cluster::plan::{Plan, PodPort};
use crate::drain::model::Protocol;

/// An HTTP connection that carried data within this time counts as in flight. At the socket level, only recent data
/// tells a stream from an idle pooled connection.
const TALKING: Duration = Duration::from_secs(5);
const ISTIO_PORTS: RangeInclusive<u16> = 15000..=15099;

pub struct Traffic {
    admin_port: Option<u16>,
    pod_ip: Option<IpAddr>,
    ports: Vec<PodPort>,
    proxies: Vec<IpAddr>,
    requests: Option<u64>,
    last_request: Instant,
    has_listened: bool,
    listens: bool,
}

#[derive(Debug)]
pub struct Sample {
    pub in_flight: u32,
    /// The time since the hook last saw a request arrive, or else since the hook began.
    pub quiet_for: Duration,
    /// Whether anything has been seen listening on the service's ports. That may never happen, since a sidecar can be
    /// set up to forward them elsewhere.
    pub has_listened: bool,
}

impl Traffic {
    pub fn new(plan: &Plan) -> Self {
        Self {
            admin_port: plan.proxy.as_ref().map(|proxy| proxy.admin_port),
            pod_ip: plan.pod_ip,
            ports: plan.ports.clone(),
            proxies: Vec::new(),
            requests: None,
            last_request: Instant::now(),
            has_listened: false,
            listens: true,
        }
    }

    pub fn look_at(&mut self, ports: Vec<PodPort>, proxies: Vec<IpAddr>) {
        self.has_listened &= ports == self.ports;
        (self.ports, self.proxies) = (ports, proxies);
    }

    pub async fn sample(&mut self) -> Sample {
        let sockets = self.look_at_sockets();
        let in_flight = match self.admin_port {
            Some(port) => self.ask_proxy(port).await,
            None => self.count(&sockets),
        };
        Sample { in_flight, quiet_for: self.last_request.elapsed(), has_listened: self.has_listened }
    }

    /// Whether anything listened on the service's ports at the last check. True if the sockets could not be listed.
    pub fn listens(&self) -> bool {
        self.listens
    }

    pub fn look_at_sockets(&mut self) -> Vec<(Socket, Protocol)> {
        let listed = sockets::list();
        let ours = listed.iter().flatten().filter_map(|socket| Some((*socket, self.protocol_on(socket.port)?)));
        let sockets: Vec<(Socket, Protocol)> = ours.collect();
        let seen = sockets.iter().any(|(socket, _)| socket.peer.is_none());
        self.listens = seen || listed.is_err();
        self.has_listened |= seen;
        sockets
    }

    /// The protocol of `port`, or `None` if its traffic does not count. Until a Service is known, a pod with a proxy
    /// counts every port but the proxy's own.
    fn protocol_on(&self, port: u16) -> Option<Protocol> {
        if self.ports.is_empty() {
            return self
                .admin_port
                .filter(|admin| *admin != port && !ISTIO_PORTS.contains(&port))
                .map(|_| Protocol::Auto);
        }
        self.ports.iter().find(|ours| ours.port == port).map(|ours| ours.protocol)
    }

    /// Counts the proxy's active inbound requests. `/stats` has no such gauge, but `/clusters` has one for each host.
    async fn ask_proxy(&mut self, port: u16) -> u32 {
        let (mut active, mut total, mut line) = (0, 0, Vec::new());
        // Parse a line at a time: an older Envoy ignores the filter, and in a large mesh the reply is many megabytes.
        let read = |chunk: &[u8]| {
            for part in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(part);
                if line.ends_with(b"\n") {
                    match inbound_stat(&String::from_utf8_lossy(&line))
                        .filter(|(port, ..)| self.protocol_on(*port).is_some())
                    {
                        Some((_, "rq_active", value)) => active += value,
                        Some((_, "rq_total", value)) => total += value,
                        _ => {}
                    }
                    line.clear();
                }
            }
        };
        if let Err(error) = http::local_with("GET", port, "/clusters?filter=inbound", read).await {
            // A proxy that has exited has nothing in flight. A slow one may have, so report one request for it.
            let refused = error.downcast_ref::<std::io::Error>().is_some();
            return u32::from(!refused);
        }
        if self.requests.replace(total).is_some_and(|before| before != total) {
            self.last_request = Instant::now();
        }
        active.try_into().unwrap_or(u32::MAX)
    }

    fn count(&mut self, sockets: &[(Socket, Protocol)]) -> u32 {
        let mut in_flight = 0;
        for (socket, protocol) in sockets {
            // Another container of this pod, such as an exporter, may keep a connection for ever.
            let Some(peer) = socket.peer.filter(|peer| !peer.is_loopback() && Some(*peer) != self.pod_ip) else {
                continue;
            };
            let idle = socket.since_sent.min(socket.since_received);
            self.last_request =
                Instant::now().checked_sub(idle).map_or(self.last_request, |used| used.max(self.last_request));
            // An idle HTTP/2 connection may have received last, but it has sent something.
            let unanswered = socket.since_sent == Duration::MAX
                || (*protocol == Protocol::Http1 && socket.since_received < socket.since_sent);
            in_flight += u32::from(
                *protocol == Protocol::Tcp || (!self.proxies.contains(&peer) && (idle < TALKING || unanswered)),
            );
        }
        in_flight
    }
}

/// The port, the name and the value in `inbound|8080||::10.0.0.1:8080::rq_active::3`.
fn inbound_stat(line: &str) -> Option<(u16, &str, u64)> {
    let port = line.strip_prefix("inbound|")?.split('|').next()?.parse().ok()?;
    let (rest, value) = line.trim_end().rsplit_once("::")?;
    Some((port, rest.rsplit_once("::")?.1, value.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_inbound_hosts_are_read() {
        assert_eq!(inbound_stat("inbound|8080||::[fd00::1]:8080::rq_active::3\n"), Some((8080, "rq_active", 3)));
        assert_eq!(inbound_stat("outbound|80||inbound.shop.svc::10.0.0.1:80::rq_active::3\n"), None);
    }

    #[test]
    fn without_a_proxy_idle_pools_and_neighbours_hold_nothing() {
        const NEVER: u64 = u64::MAX;
        let (proxy, client, own) =
            (IpAddr::from([10, 0, 0, 1]), IpAddr::from([10, 0, 0, 2]), IpAddr::from([10, 0, 0, 9]));
        let holds = |peer, protocol, sent: u64, received: u64| {
            let (ports, proxies, last_request) = (vec![], vec![proxy], Instant::now());
            let mut traffic = Traffic {
                admin_port: None,
                pod_ip: Some(own),
                ports,
                proxies,
                requests: None,
                last_request,
                has_listened: true,
                listens: true,
            };
            let socket = Socket {
                port: 80,
                peer: Some(peer),
                since_sent: if sent == NEVER { Duration::MAX } else { Duration::from_secs(sent) },
                since_received: Duration::from_secs(received),
            };
            traffic.count(&[(socket, protocol)]) == 1
        };
        assert!(
            holds(proxy, Protocol::Tcp, 900, 900)
                && holds(client, Protocol::Auto, 1, 900)
                && holds(client, Protocol::Http1, 900, 60)
                && holds(client, Protocol::Auto, NEVER, 60)
        );
        assert!(
            !holds(own, Protocol::Tcp, 0, 0)
                && !holds(proxy, Protocol::Http1, 0, 0)
                && !holds(client, Protocol::Http1, 9, 10)
        );
    }
}
