//! What each port allows its callers, before it knows who they are.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::quota::Limit;
use crate::cluster::admission::MAX_REVIEW_BYTES;

/// The limit on a request's target plus the names and values of its header fields.
pub const MAX_HEADER_BYTES: usize = 16 << 10;
/// This much of each body is outside [`Limits::bodies`], so that large requests cannot crowd out small ones.
pub const SMALL_BODY_BYTES: usize = 4 << 10;
/// Open files that no listener may take: for the store, the API server and probes of endpoints.
const OWN_FILES: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The value of the label `port` in metrics.
    pub name: &'static str,
    pub connections: Limit,
    /// The percentage of the process's limit on open files that `connections` may take.
    pub percent_of_files: u64,
    /// Connections that have not finished their TLS handshake.
    pub handshakes: Limit,
    /// HTTP/2 streams on one connection. Clients are told the limit, and wait or open another connection.
    pub streams: u32,
    /// Open requests. A call to ext_proc counts only until its first answer; `--max-streams` bounds it from then on.
    pub requests: Limit,
    pub body_bytes: usize,
    /// The bytes of all the bodies of open requests.
    pub bodies: Limit,
    /// The time for each of: the TLS handshake, a connection's first request line and headers, and a request's body.
    pub deadline: Duration,
    /// How long an HTTP/1 connection may go without another request.
    pub idle: Duration,
}

impl Limits {
    /// Sidecars and gateways. Each has a connection for every worker, and one for its health check.
    pub const MESH: Self = Self {
        name: "mesh",
        connections: Limit { total: 65_536, per_peer: 2048 },
        percent_of_files: 50,
        handshakes: Limit { total: 4096, per_peer: 256 },
        streams: 16_384,
        requests: Limit { total: 65_536, per_peer: 16_384 },
        body_bytes: 2 << 20,
        bodies: Limit { total: 64 << 20, per_peer: 16 << 20 },
        deadline: Duration::from_secs(10),
        idle: Duration::from_secs(30),
    };

    pub const PLAIN_ENVOY: Self = Self { name: "xds", percent_of_files: 25, ..Self::MESH };

    /// The one port of `serve --file`, whose callers often all have the loopback address.
    pub const STANDALONE: Self =
        Self { name: "all", connections: Limit { total: 65_536, per_peer: 8192 }, percent_of_files: 80, ..Self::MESH };

    /// Any pod may call. A hook has one connection at a time, and an API server one for each review in progress.
    pub const WEBHOOK: Self = Self {
        name: "webhook",
        connections: Limit { total: 8192, per_peer: 512 },
        percent_of_files: 20,
        handshakes: Limit { total: 4096, per_peer: 512 },
        streams: 100,
        requests: Limit { total: 8192, per_peer: 512 },
        body_bytes: MAX_REVIEW_BYTES,
        bodies: Limit { total: 64 << 20, per_peer: 3 * MAX_REVIEW_BYTES },
        // Longer than the 90 s after which the API server closes an idle connection. If we closed it first, we could
        // lose a review that is on its way, and that pod would be made without the hook.
        idle: Duration::from_secs(100),
        ..Self::MESH
    };

    /// The commands, by port-forward. They all have the loopback address.
    pub const API: Self = Self {
        name: "api",
        connections: Limit { total: 512, per_peer: 512 },
        percent_of_files: 2,
        requests: Limit { total: 1024, per_peer: 1024 },
        body_bytes: 128 << 10,
        bodies: Limit { total: 16 << 20, per_peer: 16 << 20 },
        ..Self::WEBHOOK
    };

    /// The kubelet's probes and Prometheus. By default any pod may call.
    pub const HEALTH: Self = Self {
        name: "metrics",
        connections: Limit { total: 1024, per_peer: 32 },
        percent_of_files: 3,
        streams: 8,
        requests: Limit { total: 1024, per_peer: 32 },
        body_bytes: SMALL_BODY_BYTES,
        ..Self::MESH
    };

    /// Scales the connections down to this port's part of `open_files`, so that one full port stops no other.
    pub fn within(mut self, open_files: u64) -> Self {
        let files = (open_files.saturating_sub(OWN_FILES).saturating_mul(self.percent_of_files) / 100).max(8);
        if let Some(total) = usize::try_from(files).ok().filter(|files| *files < self.connections.total) {
            self.connections = Limit { total, per_peer: self.connections.per_peer.min(total / 2) };
        }
        // Unfinished handshakes, whose callers are still unverified, may take at most half of the connections.
        self.handshakes.total = self.handshakes.total.min(self.connections.total / 2);
        self.handshakes.per_peer = self.handshakes.per_peer.min(self.handshakes.total / 2);
        self
    }
}

/// Raises the process's limit on open files as far as it may, and returns it. Container runtimes often start at 1,024.
pub fn raise_open_files() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IN_A_CLUSTER: [Limits; 5] = [Limits::MESH, Limits::PLAIN_ENVOY, Limits::WEBHOOK, Limits::API, Limits::HEALTH];

    #[test]
    fn every_port_can_be_full_at_once_and_files_remain() {
        for files in [1024, 4096, 65_536, 1 << 20] {
            let connections: usize = IN_A_CLUSTER.iter().map(|port| port.within(files).connections.total).sum();
            assert!(connections as u64 + OWN_FILES <= files, "{connections} of {files}");
        }
    }

    #[test]
    fn the_usual_limits_on_open_files_take_nothing_away() {
        for port in IN_A_CLUSTER.into_iter().chain([Limits::STANDALONE]) {
            for files in [524_288, u64::MAX] {
                assert_eq!(port.within(files).connections, port.connections, "{}", port.name);
            }
        }
    }
}
