//! Gives a pod the hook. It works on raw JSON, so that fields newer than our types stay where they were.

pub mod handlers;
pub mod image;
pub mod mesh;
pub mod native;
pub mod raw;

use std::time::Duration;

use serde_json::{Value, json};

use self::handlers::{own_pre_stop, wrap_pre_stop};
use self::image::{HookImage, mount_hook};
use self::raw::{add_once, all_containers, is_native, list, list_mut, named_port, text};
use super::US;
use super::plan::{App, Coordinator, Plan, PodPort, Proxy, TOKEN_DIR};
use super::service::{ServiceInfo, protocol, target_port};
use crate::drain::model::Hook;
use crate::session::settings::{DrainUntil, Settings};

pub const HOOK_ANNOTATION: &str = "drainkeeper.io/hook";
pub const INIT_CONTAINER: &str = "drainkeeper-init";
pub const PROXY: &str = "istio-proxy";

const DEFAULT_GRACE_SECONDS: u64 = 30;
const TOKEN_VOLUME: &str = "drainkeeper-token";
/// The kubelet renews a token when it is this old, or when one of so many parts of its life is left. It renews none in a
/// terminating pod.
const TOKEN_RENEWED_AFTER: Duration = Duration::from_secs(24 * 3600);
const TOKEN_RENEWAL_PARTS: u32 = 5;

#[derive(Clone, Debug)]
pub struct Injector {
    pub image: String,
    pub pull_policy: String,
    pub coordinator: Coordinator,
    pub max_drain_ceiling: Duration,
}

/// One reason for the pod to have the hook: a labelled Service that selects it, or its own label.
pub struct Purpose<'a> {
    pub settings: Settings,
    pub service: Option<&'a ServiceInfo>,
}

impl Injector {
    /// Returns `pod` with the hook. It is safe to call again on its own result, even after a sidecar has been added.
    pub fn inject(&self, pod: &Value, purposes: &[Purpose<'_>]) -> Value {
        let mut pod = pod.clone();
        let own_grace = own_grace(&pod);
        let longest = |purpose: &Purpose<'_>| {
            purpose.settings.longest_drain(Duration::from_secs(own_grace), self.max_drain_ceiling)
        };
        let max_drain = purposes.iter().map(longest).max().unwrap_or_default().as_secs_f64().ceil() as u64;
        let grace = max_drain.saturating_add(own_grace);

        let proxy = proxy(&pod);
        let is_app = |container: &&Value| proxy.is_none() || container["name"] != PROXY;
        let app =
            |container: &Value| App { name: text(&container["name"]), own_pre_stop: own_pre_stop(container).is_some() };
        let plan = Plan {
            coordinator: self.coordinator.clone(),
            own_grace_seconds: own_grace,
            apps: list(&pod["spec"]["containers"]).iter().filter(is_app).map(app).collect(),
            proxy,
            max_drain_seconds: max_drain,
            idle_seconds: purposes
                .iter()
                .map(|purpose| purpose.settings.idle_timeout().as_secs())
                .max()
                .unwrap_or_default(),
            by_app_hook: purposes.iter().any(|purpose| purpose.settings.drain_until == DrainUntil::AppHookReturns),
            ports: ports(&pod, purposes),
            pod_ip: None,
        };
        let hook = Hook {
            own_grace_seconds: own_grace,
            sidecar: plan.proxy.is_some(),
            own_pre_stop: plan.apps.iter().any(|app| app.own_pre_stop),
        };
        pod["metadata"]["annotations"][HOOK_ANNOTATION] = json!(hook).to_string().into();

        HookImage { image: self.image.clone(), pull_policy: self.pull_policy.clone() }.install(&mut pod, Some(&plan));
        let spec = &mut pod["spec"];
        spec["terminationGracePeriodSeconds"] = grace.into();
        list_mut(&mut spec["containers"]).iter_mut().for_each(|container| wrap(container, own_grace));
        let sidecars = list_mut(&mut spec["initContainers"]).iter_mut().filter(|container| is_native(container));
        sidecars.for_each(|sidecar| wrap(sidecar, own_grace));
        add_token(list_mut(&mut spec["volumes"]), grace);
        pod
    }
}

/// Whether the hook can run in this pod at all.
pub fn can_take_hook(pod: &Value) -> bool {
    let windows =
        pod["spec"]["os"]["name"] == "windows" || pod["spec"]["nodeSelector"]["kubernetes.io/os"] == "windows";
    let is_static = pod["metadata"]["annotations"].get("kubernetes.io/config.mirror").is_some();
    !windows && !is_static && !list(&pod["spec"]["containers"]).is_empty()
}

fn own_grace(pod: &Value) -> u64 {
    let seen_before = list(&pod["spec"]["initContainers"]).iter().any(|container| container["name"] == INIT_CONTAINER);
    let noted = pod["metadata"]["annotations"][HOOK_ANNOTATION]
        .as_str()
        .and_then(|json| serde_json::from_str::<Hook>(json).ok());
    let written = pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(DEFAULT_GRACE_SECONDS);
    noted.filter(|_| seen_before).map_or(written, |hook| hook.own_grace_seconds)
}

/// The pod's Istio sidecar, if it has one. A gateway's proxy is its only container, and so counts as the application.
fn proxy(pod: &Value) -> Option<Proxy> {
    let container = all_containers(pod).find(|container| container["name"] == PROXY)?;
    list(&pod["spec"]["containers"]).iter().find(|container| container["name"] != PROXY)?;
    Some(mesh::istio_ports(pod, container))
}

fn ports(pod: &Value, purposes: &[Purpose<'_>]) -> Vec<PodPort> {
    let named = |name: &str| all_containers(pod).find_map(|container| named_port(container, name));
    let served = purposes.iter().filter_map(|purpose| purpose.service).flat_map(|service| &service.ports);
    served.filter_map(|port| Some(PodPort { port: target_port(port, named)?, protocol: protocol(port) })).collect()
}

fn wrap(container: &mut Value, own_grace: u64) {
    wrap_pre_stop(container, own_pre_stop(container));
    // Give the probes the pod's own grace period. Otherwise a hung container that fails one would get the whole drain
    // to stop in.
    for probe in ["livenessProbe", "startupProbe"] {
        if let Some(probe) = container.get_mut(probe).and_then(Value::as_object_mut) {
            probe.entry("terminationGracePeriodSeconds").or_insert(own_grace.max(1).into());
        }
    }
    mount_hook(container);
    add_once(&mut container["volumeMounts"], json!({ "name": TOKEN_VOLUME, "mountPath": TOKEN_DIR, "readOnly": true }));
}

/// The life, in seconds, with which a token outlasts `grace` even when it is due for renewal.
pub(crate) fn token_lifetime(grace: u64) -> u64 {
    let needed = grace.saturating_add(600);
    let by_age = needed.saturating_add(TOKEN_RENEWED_AFTER.as_secs());
    needed.saturating_mul(TOKEN_RENEWAL_PARTS.into()).min(by_age).min(u32::MAX.into())
}

/// What is left of a token with this life when it is due for renewal.
pub(crate) fn token_life_at_renewal(life: Duration) -> Duration {
    (life / TOKEN_RENEWAL_PARTS).max(life.saturating_sub(TOKEN_RENEWED_AFTER))
}

fn add_token(volumes: &mut Vec<Value>, grace: u64) {
    let lifetime: u64 = token_lifetime(grace);
    for volume in volumes.iter_mut().filter(|volume| volume["name"] == "istio-token") {
        let sources = volume.pointer_mut("/projected/sources").and_then(Value::as_array_mut).into_iter().flatten();
        for token in sources.filter_map(|source| source.get_mut("serviceAccountToken")) {
            token["expirationSeconds"] = token["expirationSeconds"].as_u64().unwrap_or(0).max(lifetime).into();
        }
    }
    let token = json!({ "serviceAccountToken": { "audience": US, "expirationSeconds": lifetime, "path": "token" } });
    let volume = json!({ "name": TOKEN_VOLUME, "projected": { "defaultMode": 0o644, "sources": [token] } });
    match volumes.iter_mut().find(|volume| volume["name"] == TOKEN_VOLUME) {
        Some(old) => *old = volume,
        None => volumes.push(volume),
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::session::settings::settings;

    pub fn inject(pod: &Value) -> Value {
        let coordinator = Coordinator {
            address: ([10, 96, 0, 9], 443).into(),
            server_name: "drainkeeper.dk.svc".into(),
            authority: "PEM".into(),
        };
        let injector = Injector {
            image: "drainkeeper:dev".into(),
            pull_policy: "Never".into(),
            coordinator,
            max_drain_ceiling: Duration::MAX,
        };
        injector.inject(pod, &[Purpose { settings: settings(&[("max-drain", "10h")]), service: None }])
    }

    fn pod() -> Value {
        json!({
            "metadata": { "generateName": "chat-" },
            "spec": {
                "terminationGracePeriodSeconds": 45,
                "initContainers": [{ "name": "migrate", "fieldFromTheFuture": true }],
                "containers": [
                    {
                        "name": "app",
                        "ports": [{ "name": "web", "containerPort": 8080 }],
                        "resources": { "limits": { "memory": "1Gi", "nvidia.com/gpu": 1 } },
                        "livenessProbe": { "tcpSocket": { "port": 8080 } },
                        "lifecycle": { "preStop": { "httpGet": { "port": "web", "path": "/stop?now=$(x)" } } },
                    },
                    { "name": "logs", "lifecycle": { "preStop": { "exec": { "command": ["sh", "-c", "echo \"a b\""] } } } },
                ],
            },
        })
    }

    #[test]
    fn the_patched_pod() {
        insta::assert_snapshot!(serde_json::to_string_pretty(&inject(&pod())).unwrap());
    }

    #[test]
    fn a_second_pass_changes_nothing() {
        let once = inject(&pod());
        assert_eq!(inject(&once), once);
    }

    #[test]
    fn the_order_of_our_webhook_and_istios_does_not_matter() {
        let with_sidecar = |mut pod: Value| {
            let drain = json!({ "preStop": { "exec": { "command": ["pilot-agent", "request", "POST", "drain"] } } });
            list_mut(&mut pod["spec"]["initContainers"])
                .insert(0, json!({ "name": PROXY, "restartPolicy": "Always", "lifecycle": drain }));
            let token = json!({ "sources": [{ "serviceAccountToken": { "expirationSeconds": 43200 } }] });
            list_mut(&mut pod["spec"]["volumes"]).insert(0, json!({ "name": "istio-token", "projected": token }));
            pod
        };
        let pod = inject(&with_sidecar(inject(&pod())));
        assert_eq!(pod, inject(&with_sidecar(self::pod())));
        assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 36_045);
        let lifetime = pod["spec"]["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]["expirationSeconds"]
            .as_u64()
            .unwrap();
        assert!(lifetime - 24 * 3600 > 36_045, "a token that is due for renewal must still outlast the drain");
    }
}
