//! Gives a pod the init containers that wait for its network.

use serde_json::Value;

use super::settings::{Settings, WAIT_FOR};
use crate::cluster::inject::INIT_CONTAINER;
use crate::cluster::inject::handlers::http_get;
use crate::cluster::inject::image::{HookImage, argument, mount_hook};
use crate::cluster::inject::mesh::{Mesh, linkerd_admin_port, sidecar_proxy};
use crate::cluster::inject::native::{self, WAIT_CONTAINER, WAIT_PROXY_CONTAINER};
use crate::cluster::inject::raw::{all_containers_mut, is_native, list, list_mut, name, texts};
use crate::cluster::plan::{Target, Wait};

pub fn is_wait(container: &Value) -> bool {
    [WAIT_CONTAINER, WAIT_PROXY_CONTAINER].contains(&name(container))
}

/// Adds the init containers that wait. [`native::arrange`] puts them in order afterwards.
pub fn apply(pod: &mut Value, settings: &Settings, image: &HookImage, native_sidecars: bool) -> Result<(), String> {
    if let Some(inits) = pod["spec"].get_mut("initContainers").and_then(Value::as_array_mut) {
        inits.retain(|container| !is_wait(container));
    }
    let mut waits = [(WAIT_PROXY_CONTAINER, Vec::new()), (WAIT_CONTAINER, settings.targets.clone())];
    if let Some((mesh, proxy)) = sidecar_proxy(pod) {
        // The other targets are reached through the proxy, so it is awaited also when it is not named.
        let (ready, proxy) = (Target::Proxy(ready_url(mesh, proxy)), name(proxy).to_owned());
        if list(&pod["spec"]["containers"]).iter().any(|container| name(container) == proxy) {
            if !native_sidecars {
                return Err(format!(
                    "annotation {WAIT_FOR} is ignored: {proxy} would start only after the wait, and this cluster is not \
                     known to have native sidecars; if it has, set the chart's value startup.nativeSidecars to true"
                ));
            }
            native::convert(pod, std::slice::from_ref(&proxy));
        }
        all_containers_mut(pod).filter(|container| name(container) == proxy).for_each(unblock);
        // If native sidecars follow the proxy, wait for the proxy in a separate container before them. They relied on
        // the probe that `unblock` removed, and the main wait must come after them, since they may be its targets.
        native::arrange(pod);
        let mut later = list(&pod["spec"]["initContainers"]).iter().skip_while(|it| name(it) != proxy).skip(1);
        waits[usize::from(!later.any(is_native))].1.insert(0, ready);
    }
    let has_hook = list(&pod["spec"]["initContainers"]).iter().any(|container| name(container) == INIT_CONTAINER);
    for (name, targets) in waits.into_iter().filter(|(_, targets)| !targets.is_empty()) {
        let mut wait =
            image.container(pod, name, ["wait".into(), argument(&Wait { targets, timeout: settings.timeout })]);
        if has_hook {
            mount_hook(&mut wait);
        }
        list_mut(&mut pod["spec"]["initContainers"]).push(wait);
    }
    Ok(())
}

fn ready_url(mesh: Mesh, proxy: &Value) -> String {
    let (port, path) = match (http_get(proxy, &proxy["readinessProbe"]), mesh) {
        (Some(probe), _) => (probe.port, probe.path),
        (None, Mesh::Istio) => (15021, "/healthz/ready".into()),
        (None, Mesh::Linkerd) => (linkerd_admin_port(proxy), "/ready".into()),
    };
    format!("http://localhost:{port}/{}", path.trim_start_matches('/'))
}

/// Removes the mesh's own waits for its proxy: the postStart and the startup probe. They would keep our wait from
/// starting, so it could neither report the cause nor time out. They also kill the proxy when they give up.
fn unblock(proxy: &mut Value) {
    let command = texts(&proxy["lifecycle"]["postStart"]["exec"]["command"]);
    let waits = match command.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [program, "wait", ..] => program.ends_with("pilot-agent"),
        [program, ..] => program.ends_with("linkerd-await"),
        [] => false,
    };
    if let Some(lifecycle) = proxy.get_mut("lifecycle").and_then(Value::as_object_mut).filter(|_| waits) {
        lifecycle.remove("postStart");
    }
    if let Some(fields) = proxy.as_object_mut() {
        fields.remove("startupProbe");
    }
}
