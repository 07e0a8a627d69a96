//! The proxies that are compared, each in front of the same backends.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use drainkeeper::cli::envoy_binary;
use drainkeeper::envoy::bootstrap::bootstrap;
use drainkeeper::envoy::chain::{self, Crowd, typed};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::load::Connection;
use crate::meter::Meter;

const DRAINKEEPER: &str = env!("CARGO_BIN_EXE_drainkeeper");
const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    RingHash,
    Cookie,
    HaProxy,
    Cached,
    Uncached,
    /// As `Cached`, with the id in a cookie.
    ByCookie,
    /// As `Cached`, with the program that `BENCH_PEER` names.
    OtherBuild,
    /// As in a sidecar or a gateway, where the slots are off for its virtual host.
    Unlabelled,
    /// Behind a virtual host that also leads to a labelled Service.
    UnlabelledBeside,
}

pub const ALL: [Kind; 7] = [
    Kind::RingHash,
    Kind::Cookie,
    Kind::HaProxy,
    Kind::Cached,
    Kind::Uncached,
    Kind::Unlabelled,
    Kind::UnlabelledBeside,
];

pub struct Setup {
    kind: Kind,
    pub listen: SocketAddr,
    pub server: SocketAddr,
    pub meter: Meter,
    dir: TempDir,
    backends: Vec<SocketAddr>,
    /// The proxy, and then the coordinator and its Valkey.
    processes: Vec<Child>,
}

impl Setup {
    /// With another build of drainkeeper at the end, if there is one.
    pub async fn start_all(kinds: &[Kind], workers: usize, backends: &[SocketAddr]) -> Vec<Self> {
        let (mut setups, is_compared) = (Vec::new(), kinds.contains(&Kind::Cached) && other_build().is_some());
        for kind in kinds.iter().chain(is_compared.then_some(&Kind::OtherBuild)) {
            setups.push(Self::start(*kind, workers, backends).await);
        }
        setups
    }

    /// Returns once the proxy serves.
    pub async fn start(kind: Kind, workers: usize, backends: &[SocketAddr]) -> Self {
        let (listen, server, dir) = (free_address(), free_address(), TempDir::new().unwrap());
        let (meter, processes) = Default::default();
        let mut setup = Self { kind, listen, server, meter, dir, backends: backends.into(), processes };
        match kind {
            Kind::HaProxy => setup.start_haproxy(),
            Kind::Cached | Kind::Uncached | Kind::ByCookie | Kind::OtherBuild => {
                setup.start_envoy(&bootstrap(&[(server.ip().to_string(), server.port())], None), workers).await;
                setup.start_coordinator().await;
                setup.meter.replicas.push(server);
            }
            _ => {
                setup.write_endpoints("HEALTHY");
                setup.start_envoy(&setup.static_config(), workers).await;
            }
        }
        setup.meter.proxy = setup.processes.iter().map(|process| process.id().unwrap()).collect();
        setup.meter.behind = setup.meter.proxy.split_off(1);
        Connection::open(listen, "chat").await;
        // For the proxy's health check to find the coordinator, and for the pods to count as settled.
        tokio::time::sleep(Duration::from_millis(if setup.meter.behind.is_empty() { 0 } else { 1500 })).await;
        setup
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::RingHash => "Envoy, ring hash",
            Kind::Cookie => "Envoy, cookie session",
            Kind::HaProxy => "HAProxy, stick table",
            Kind::Cached | Kind::ByCookie => "drainkeeper",
            Kind::OtherBuild => "drainkeeper, BENCH_PEER",
            Kind::Uncached => "drainkeeper, no cache",
            Kind::Unlabelled => "no label, slots off",
            Kind::UnlabelledBeside => "no label, slots on",
        }
    }

    /// Takes the first backend out of the balancer, in the gentlest way that this proxy has.
    pub async fn drain(&self) {
        match self.kind {
            Kind::HaProxy => {
                let mut socket = UnixStream::connect(self.dir.path().join("admin")).await.unwrap();
                socket.write_all(b"set server chat/chat-0 state drain\n").await.unwrap();
            }
            Kind::Cached | Kind::Uncached | Kind::OtherBuild => {
                let drain =
                    Command::new(DRAINKEEPER).args(["drain", "chat-0", "--server", &self.server.to_string()]).output();
                assert!(drain.await.unwrap().status.success());
            }
            _ => self.write_endpoints("DRAINING"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }

    fn spawn(&mut self, program: impl AsRef<Path>, args: &str) {
        let mut command = Command::new(program.as_ref());
        command.args(args.split_whitespace()).current_dir(&self.dir).env("RUST_LOG", "error").stdout(Stdio::null());
        self.processes.push(command.kill_on_drop(true).spawn().unwrap());
    }

    fn write(&self, name: &str, text: impl ToString) {
        std::fs::write(self.dir.path().join("draft"), text.to_string()).unwrap();
        std::fs::rename(self.dir.path().join("draft"), self.dir.path().join(name)).unwrap();
    }

    async fn start_envoy(&mut self, config: &Value, workers: usize) {
        self.write("envoy.json", config);
        self.spawn(
            envoy_binary::find().await.unwrap(),
            &format!("-c envoy.json --concurrency {workers} --disable-hot-restart -l error"),
        );
    }

    async fn start_coordinator(&mut self) {
        let endpoint = |(n, address)| json!({ "name": format!("chat-{n}"), "address": address });
        let endpoints: Vec<Value> = self.backends.iter().enumerate().map(endpoint).collect();
        let session = if self.kind == Kind::ByCookie { "cookie:sid" } else { "header:x-session-id" };
        let service = json!({ "name": "chat", "listen": self.listen, "session": session, "ended-by": "DELETE /close", "endpoints": endpoints });
        self.write("services.yaml", json!({ "services": [service] }));
        let (store, cache) = (free_address(), if self.kind == Kind::Uncached { "--no-cache" } else { "" });
        self.spawn(
            other_build().filter(|_| self.kind == Kind::OtherBuild).unwrap_or(DRAINKEEPER.into()),
            &format!("serve --file services.yaml --listen {} --store redis://{store} {cache}", self.server),
        );
        let found = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/conda-tool"))
            .arg("valkey-server")
            .output()
            .await
            .unwrap();
        let valkey = str::from_utf8(&found.stdout).unwrap().trim();
        self.write("valkey.conf", format!("bind 127.0.0.1\nport {}\nsave \"\"\n", store.port()));
        self.spawn(valkey, "valkey.conf");
    }

    fn start_haproxy(&mut self) {
        let servers: String =
            self.backends.iter().enumerate().map(|(n, at)| format!("  server chat-{n} {at}\n")).collect();
        let (admin, listen) = (self.dir.path().join("admin"), self.listen);
        let global = format!("global\n  nbthread 1\n  maxconn 200\n  stats socket {} level admin\n", admin.display());
        let defaults = "defaults\n  mode http\n  http-reuse always\n  timeout connect 1s\n  timeout client 1h\n  timeout server 1h\n";
        let sticky = "  stick-table type string len 32 size 1m expire 30m\n  stick on req.hdr(x-session-id)\n";
        self.write("haproxy.cfg", format!("{global}{defaults}listen chat\n  bind {listen}\n{sticky}{servers}"));
        self.spawn("haproxy", "-q -f haproxy.cfg");
    }

    fn write_endpoints(&self, first: &str) {
        let host = |(n, at): (usize, &SocketAddr)| json!({ "endpoint": { "address": socket(*at) }, "health_status": if n == 0 { first } else { "HEALTHY" } });
        let hosts: Vec<Value> = self.backends.iter().enumerate().map(host).collect();
        let assignment = json!({ "cluster_name": "chat", "endpoints": [{ "lb_endpoints": hosts }] });
        self.write(
            "endpoints.json",
            json!({ "resources": [typed("envoy.config.endpoint.v3.ClusterLoadAssignment", assignment)] }),
        );
    }

    /// The listener and the route that drainkeeper serves, but for the filters.
    fn static_config(&self) -> Value {
        let filter =
            |name: &str, config: Value, off: bool| json!({ "name": name, "typed_config": config, "disabled": off });
        let mut filters: Vec<Value> = match self.kind {
            Kind::Cookie => {
                let state = "envoy.extensions.http.stateful_session.cookie.v3.CookieBasedSessionState";
                let state = json!({ "name": "envoy.http.stateful_session.cookie", "typed_config": typed(state, json!({ "cookie": { "name": "pod" } })) });
                let session = typed(
                    "envoy.extensions.filters.http.stateful_session.v3.StatefulSession",
                    json!({ "session_state": state }),
                );
                vec![filter("session", session, false)]
            }
            Kind::Unlabelled | Kind::UnlabelledBeside => chain::bodies([], true)
                .into_iter()
                .map(|(name, body)| filter(name, body, self.kind == Kind::Unlabelled))
                .collect(),
            _ => Vec::new(),
        };
        filters.push(filter(
            "router",
            typed("envoy.extensions.filters.http.router.v3.Router", json!({ "suppress_envoy_headers": true })),
            false,
        ));
        let route = json!({
            "cluster": "chat",
            "timeout": "0s",
            "hash_policy": [{ "header": { "header_name": "x-session-id" } }],
            "retry_policy": { "retry_on": "connect-failure,refused-stream", "num_retries": 2 },
        });
        let ours: &[&str] = if self.kind == Kind::UnlabelledBeside { &chain::OWN_HEADERS } else { &[] };
        let manager = json!({
            "stat_prefix": "bench",
            "stream_idle_timeout": "0s",
            "server_header_transformation": "PASS_THROUGH",
            "route_config": { "virtual_hosts": [{ "name": "chat", "domains": ["*"], "request_headers_to_remove": ours, "routes": [{ "match": { "prefix": "/" }, "route": route }] }] },
            "http_filters": filters,
        });
        let manager =
            typed("envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
        let cluster = json!({
            "name": "chat",
            "type": "EDS",
            "lb_policy": "RING_HASH",
            "typed_extension_protocol_options": { HTTP_OPTIONS: typed(HTTP_OPTIONS, json!({ "use_downstream_protocol_config": { "http2_protocol_options": {} } })) },
            "eds_cluster_config": { "eds_config": { "path_config_source": { "path": self.dir.path().join("endpoints.json") } } },
            "common_lb_config": { "override_host_status": { "statuses": chain::PINNABLE } },
        });
        // The filters name it, and nothing may call it.
        let mut coordinator = chain::coordinator_cluster(&[Vec::new()], Crowd::Few);
        coordinator["health_checks"] = json!([]);
        let listener = json!({ "address": socket(self.listen), "filter_chains": [{ "filters": [{ "name": "http", "typed_config": manager }] }] });
        json!({ "node": { "id": "bench", "cluster": "bench" }, "static_resources": { "listeners": [listener], "clusters": [cluster, coordinator] } })
    }
}

fn other_build() -> Option<PathBuf> {
    std::env::var_os("BENCH_PEER").map(|path| std::fs::canonicalize(path).expect("BENCH_PEER"))
}

fn socket(at: SocketAddr) -> Value {
    json!({ "socket_address": { "address": at.ip(), "port_value": at.port() } })
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}
