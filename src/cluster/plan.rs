//! What the webhook tells the hook. Both sides come from one image, so this format may change freely.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::drain::model::Protocol;

/// The hook and its plan. Read-only, so that no container can change what runs in another.
pub const HOOK_DIR: &str = "/.drainkeeper/hook";
pub const HOOK_BINARY: &str = "/.drainkeeper/hook/drainkeeper-hook";
pub const STATE_DIR: &str = "/.drainkeeper/state";
/// The files through which the hooks of one pod share their state. They are not in the volume's root, whose sticky bit
/// would keep one container's user from replacing another's file.
pub const MARKER_DIR: &str = "/.drainkeeper/state/markers";
pub const TOKEN_DIR: &str = "/.drainkeeper/token";

/// The longest that the probe of a detached postStart blocks before it reports progress.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(120);
/// Starts the line of a container's termination message in which the hook says why it let the pod go by itself.
pub(crate) const GAVE_UP: &str = "drainkeeper-hook gave up: ";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub coordinator: Coordinator,
    pub own_grace_seconds: u64,
    /// The mesh proxy's container.
    pub proxy: Option<Proxy>,
    /// The regular containers but for the proxy.
    pub apps: Vec<App>,
    /// This field and the next three are the settings at admission. The hook uses them when no coordinator answers.
    pub max_drain_seconds: u64,
    pub idle_seconds: u64,
    pub by_app_hook: bool,
    pub ports: Vec<PodPort>,
    /// Filled in by the hook, from what the init container noted.
    #[serde(skip)]
    pub pod_ip: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Coordinator {
    /// The Service's cluster IP. A name would not do, since the cluster's DNS may run on the node that is being
    /// drained.
    pub address: SocketAddr,
    pub server_name: String,
    /// In PEM.
    pub authority: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Proxy {
    pub name: String,
    pub admin_port: u16,
    pub status_port: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct App {
    pub name: String,
    pub own_pre_stop: bool,
}

/// A port of the pod that a labelled Service leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodPort {
    pub port: u16,
    pub protocol: Protocol,
}

/// A container's own lifecycle handler, which the hook runs in the kubelet's stead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Handler {
    Exec(Vec<String>),
    HttpGet(HttpGet),
    Sleep(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HttpGet {
    pub https: bool,
    /// `None` for the pod's own address.
    pub host: Option<String>,
    pub port: u16,
    pub path: String,
    pub headers: Vec<(String, String)>,
}

/// What must answer before the application starts, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub targets: Vec<Target>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    /// The mesh proxy, with the URL of its readiness endpoint.
    Proxy(String),
    Dns(String),
    Tcp(String, u16),
    Url(String),
}

/// As the user writes it.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxy(_) => f.write_str("proxy"),
            Self::Dns(name) => write!(f, "dns:{name}"),
            Self::Tcp(host, port) => write!(f, "tcp:{}", authority(host, *port)),
            Self::Url(url) => f.write_str(url),
        }
    }
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// A container's own postStart, to be run while the kubelet goes on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PostStart {
    pub container: String,
    pub handler: Handler,
    /// For each try.
    pub timeout: Duration,
}

/// A container's own readiness probe, which the hook runs once the postStart has succeeded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub check: Check,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Check {
    /// The command is passed to the hook as separate arguments, so that the kubelet still expands variables in it.
    Exec,
    HttpGet(HttpGet),
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Grpc {
        port: u16,
        service: String,
    },
}
