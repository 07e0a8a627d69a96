//! Has the hook run a container's postStart, and makes the container's readiness depend on it.

use std::time::Duration;

use serde_json::{Value, json};

use crate::cluster::inject::handlers::{self, runs_hook};
use crate::cluster::inject::image::{argument, mount_hook};
use crate::cluster::inject::mesh::{Mesh, sidecar_proxy};
use crate::cluster::inject::raw::{all_containers_mut, list, name, port_number, text, texts};
use crate::cluster::plan::{Check, HOOK_BINARY, LONGEST_SILENCE, PostStart, Probe};

/// Extra time in the probe's timeout, for the hook to start on a busy node.
const SLACK: Duration = Duration::from_secs(30);

pub fn is_detached(container: &Value) -> bool {
    runs_hook(&container["lifecycle"]["postStart"])
}

/// Returns whether any container now needs the hook.
pub fn apply(pod: &mut Value, timeout: Duration) -> bool {
    // Leave a sidecar proxy's postStart alone: the mesh added it, and it is meant to block.
    let is_gateway = sidecar_proxy(pod).is_none() && list(&pod["spec"]["containers"]).len() == 1;
    let mut any = false;
    for container in all_containers_mut(pod).filter(|container| is_gateway || Mesh::of(container).is_none()) {
        any |= is_detached(container) || detach(container, timeout).is_some();
    }
    any
}

fn detach(container: &mut Value, timeout: Duration) -> Option<()> {
    let handler = handlers::read(container, &container["lifecycle"]["postStart"])?;
    let hook = argument(&PostStart { container: name(container).into(), handler, timeout });
    let mut command = vec![HOOK_BINARY.to_owned(), "post-start-probe".into(), hook.clone()];
    let mut patience = LONGEST_SILENCE + SLACK;
    // Prefer a startup probe: it delays the other probes, as the postStart did, and costs nothing once it has passed.
    // If the container has its own, use the readiness probe, since that startup probe must still be able to fail.
    let (field, mut probe) = match (&container["startupProbe"], &container["readinessProbe"]) {
        (Value::Null, _) => ("startupProbe", json!({ "periodSeconds": 1, "failureThreshold": i32::MAX })),
        (_, Value::Null) => ("readinessProbe", json!({})),
        (_, own) => {
            let timeout = Duration::from_secs(own["timeoutSeconds"].as_u64().unwrap_or(1));
            command.push(argument(&Probe { check: check(container, own)?, timeout }));
            command.extend(texts(&own["exec"]["command"]));
            patience += timeout;
            let mut timing = own.as_object()?.clone();
            timing.retain(|field, _| !["httpGet", "tcpSocket", "grpc"].contains(&field.as_str()));
            ("readinessProbe", timing.into())
        }
    };
    probe["exec"] = json!({ "command": command });
    probe["timeoutSeconds"] = patience.as_secs().min(i32::MAX as u64).into();
    container[field] = probe;
    container["lifecycle"]["postStart"] = json!({ "exec": { "command": [HOOK_BINARY, "post-start", hook] } });
    mount_hook(container);
    Some(())
}

fn check(container: &Value, probe: &Value) -> Option<Check> {
    if let Some(tcp) = probe.get("tcpSocket") {
        Some(Check::Tcp { host: handlers::host(tcp), port: handlers::port(container, tcp)? })
    } else if let Some(grpc) = probe.get("grpc") {
        Some(Check::Grpc { port: port_number(&grpc["port"])?, service: text(&grpc["service"]) })
    } else if probe.get("exec").is_some() {
        Some(Check::Exec)
    } else {
        handlers::http_get(container, probe).map(Check::HttpGet)
    }
}
