//! Turns regular containers into native sidecars, and keeps the init containers in an order that works.

use std::str::FromStr;
use std::time::Duration;

use kube::Client;
use serde_json::{Value, json};

use super::handlers::{own_pre_stop, runs_hook, wrap_pre_stop};
use super::mesh::{Mesh, istio_ports, sidecar_proxy};
use super::raw::{annotation, is_native, list, list_mut, name};
use crate::cluster::plan::Handler;
use crate::session::settings::parse_bool;

/// Waits for the targets of `wait-for`.
pub const WAIT_CONTAINER: &str = "drainkeeper-wait";
/// Waits only for the proxy. It is used when other sidecars start between the proxy and `WAIT_CONTAINER`.
pub const WAIT_PROXY_CONTAINER: &str = "drainkeeper-wait-proxy";

/// The annotation that lists the converted sidecars other than the mesh proxy, so that a later pass can move them
/// behind containers that were injected since.
const CONVERTED: &str = "drainkeeper.io/converted";
/// The first Kubernetes version in which native sidecars cannot be turned off, and in which the oldest kubelet that may
/// join has them on.
const FIRST_SURE_VERSION: (u32, u32) = (1, 33);

/// The operator's setting for whether the cluster has native sidecars. `None` means that the API server's version
/// decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Support(Option<bool>);

impl FromStr for Support {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self(None));
        }
        parse_bool(text).map(|known| Self(Some(known))).map_err(|_| "write auto, true or false")
    }
}

impl Support {
    pub async fn settle(self, client: &Client) -> bool {
        if let Some(known) = self.0 {
            return known;
        }
        loop {
            match client.apiserver_version().await {
                Ok(version) => return is_sure(&version.major, &version.minor),
                Err(error) => tracing::warn!("cannot read the cluster's version, and will try again: {error}"),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

/// Managed clusters write their minor version as `33+`.
fn is_sure(major: &str, minor: &str) -> bool {
    let number = |text: &str| text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    number(major).zip(number(minor)).is_some_and(|version| version >= FIRST_SURE_VERSION)
}

/// Makes the regular containers of these `names` native. They start after the pod's init containers, as they did.
pub fn convert(pod: &mut Value, names: &[String]) {
    let containers = list(&pod["spec"]["containers"]).iter().cloned();
    let (moved, kept): (Vec<_>, Vec<_>) = containers.partition(|old| names.iter().any(|wanted| wanted == name(old)));
    pod["spec"]["containers"] = kept.into();
    for mut sidecar in moved {
        match Mesh::of(&sidecar) {
            Some(Mesh::Istio) => {
                skip_drain_time(istio_ports(pod, &sidecar).status_port, &mut sidecar);
                // Should Istio's injector see the pod again, it would otherwise add a second proxy.
                pod["metadata"]["annotations"]["sidecar.istio.io/nativeSidecar"] = "true".into();
            }
            Some(Mesh::Linkerd) => {}
            None => {
                let all: Vec<&str> = annotation(pod, CONVERTED).into_iter().chain([name(&sidecar)]).collect();
                pod["metadata"]["annotations"][CONVERTED] = all.join(",").into();
            }
        }
        sidecar["restartPolicy"] = "Always".into();
        if let Some(fields) = sidecar.as_object_mut() {
            fields.remove("restartPolicyRules");
        }
        list_mut(&mut pod["spec"]["initContainers"]).push(sidecar);
    }
    arrange(pod);
}

/// Makes a converted proxy exit promptly. It gets SIGTERM only after the application has exited, so it has nothing to
/// wait for.
fn skip_drain_time(status_port: u16, proxy: &mut Value) {
    // This is the preStop that Istio gives its own native proxy. Once drained, the agent exits at once, whatever its
    // settings.
    let drain = ["pilot-agent", "request", &format!("--debug-port={status_port}"), "POST", "drain"].map(String::from);
    match own_pre_stop(proxy) {
        None if runs_hook(&proxy["lifecycle"]["preStop"]) => wrap_pre_stop(proxy, Some(Handler::Exec(drain.into()))),
        None => proxy["lifecycle"]["preStop"] = json!({ "exec": { "command": drain } }),
        Some(_) => {
            let variables = proxy.get_mut("env").and_then(Value::as_array_mut).into_iter().flatten();
            for variable in variables.filter(|variable| variable["name"] == "PROXY_CONFIG") {
                if let Ok(Value::Object(mut config)) = serde_json::from_str(variable["value"].as_str().unwrap_or("")) {
                    config.insert("terminationDrainDuration".into(), "0s".into());
                    variable["value"] = Value::Object(config).to_string().into();
                }
            }
        }
    }
}

/// Orders the init containers. Converted sidecars go last, so that they start after the mesh proxy and stop before it,
/// and each wait goes as early as it can succeed. Every webhook that changes the order ends by calling this, so the
/// webhooks may run in any order.
pub fn arrange(pod: &mut Value) {
    let converted = annotation(pod, CONVERTED).unwrap_or_default().to_owned();
    let proxy = sidecar_proxy(pod).map(|(_, proxy)| name(proxy).to_owned());
    let Some(inits) = pod["spec"].get_mut("initContainers").and_then(Value::as_array_mut) else { return };
    inits.sort_by_key(|container| is_native(container) && converted.split(',').any(|moved| moved == name(container)));

    let mut take = |wanted: &str| Some(inits.remove(inits.iter().position(|container| name(container) == wanted)?));
    let (for_proxy, for_rest) = (take(WAIT_PROXY_CONTAINER), take(WAIT_CONTAINER));
    let after_proxy = inits.iter().position(|container| Some(name(container)) == proxy.as_deref()).map(|at| at + 1);
    let comes_before = |container: &Value| is_native(container) || name(container) == super::INIT_CONTAINER;
    let after_sidecars = inits.iter().rposition(comes_before).map_or(0, |at| at + 1);
    let at = after_proxy.filter(|_| for_proxy.is_none()).unwrap_or(after_sidecars);
    inits.splice(at..at, for_rest);
    let at = after_proxy.unwrap_or(after_sidecars);
    inits.splice(at..at, for_proxy);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn native_sidecars_are_sure_from_1_33() {
        assert!(is_sure("1", "33") && is_sure("1", "34+") && is_sure("2", "0"));
        assert!(!is_sure("1", "32+") && !is_sure("1", "9") && !is_sure("", ""));
        assert_eq!([" Auto", "FALSE"].map(str::parse), [Ok(Support(None)), Ok(Support(Some(false)))]);
    }

    #[test]
    fn a_proxy_keeps_its_own_pre_stop_and_loses_only_its_drain_time() {
        let lifecycle = json!({ "preStop": { "sleep": { "seconds": 2 } } });
        let config = json!([{ "name": "PROXY_CONFIG", "value": "{\"concurrency\":2}\n" }]);
        let mut proxy = json!({ "name": "istio-proxy", "lifecycle": lifecycle, "env": config });
        skip_drain_time(15020, &mut proxy);
        assert_eq!(proxy["lifecycle"], lifecycle);
        assert_eq!(proxy["env"][0]["value"], r#"{"concurrency":2,"terminationDrainDuration":"0s"}"#);
    }
}
