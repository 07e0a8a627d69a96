//! Services and pods as a source (the services file, or Kubernetes) describes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::session::id::PodUid;
use crate::session::settings::Settings;
use crate::session::time::Time;

/// A service or a pod. The namespace is empty for what comes from a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let (namespace, name) = text.split_once('/').unwrap_or(("", text));
        Self::new(namespace, name)
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceSpec {
    pub name: Name,
    pub settings: Settings,
    pub ports: Vec<Port>,
    /// The ports and subsets (empty for none) that the proxy balances by a consistent hash.
    pub hashed: BTreeSet<(u16, String)>,
    pub generated_cookie: Option<GeneratedCookie>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// The Service's port. A service from a file has the one port 0.
    pub number: u16,
    pub protocol: Protocol,
    /// Where a plain Envoy listens for it.
    pub listen: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// HTTP of the version that the client speaks.
    Auto,
    Http1,
    Http2,
    Tcp,
}

/// A hash cookie that Envoy makes for a client that has none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GeneratedCookie {
    pub name: String,
    pub ttl_seconds: u64,
    pub path: String,
    pub attributes: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodSpec {
    pub uid: PodUid,
    pub name: Name,
    pub health: Health,
    pub started: Option<Time>,
    /// A StatefulSet's pod is replaced only after it has gone, so nobody takes over while it drains.
    pub stateful: bool,
    pub hook: Option<Hook>,
    pub deletion: Option<Deletion>,
    pub services: BTreeMap<Name, Membership>,
}

impl PodSpec {
    /// Whether a mesh proxy in the pod shows every request to its hook.
    pub(crate) fn has_sidecar_hook(&self) -> bool {
        self.hook.is_some_and(|hook| hook.sidecar)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ready,
    Unready,
    /// The application is not running.
    Down,
}

/// What the webhook gave the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    /// The grace period that the pod had before it was lengthened.
    pub own_grace_seconds: u64,
    /// The pod has a mesh proxy, through which the hook sees every request.
    pub sidecar: bool,
    /// An application container has a preStop of its own.
    pub own_pre_stop: bool,
}

impl Hook {
    pub fn own_grace(&self) -> Duration {
        Duration::from_secs(self.own_grace_seconds)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    /// The end of the grace that was really granted.
    pub kill_at: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// By the Service's port.
    pub addresses: BTreeMap<u16, SocketAddr>,
    pub subsets: BTreeSet<String>,
}

/// What a pod's hook sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub in_flight: u32,
    /// Nothing listens on the service's ports. Kubernetes does not report an exit in a terminating pod.
    pub app_exited: bool,
    pub app_hook_returned: bool,
}
