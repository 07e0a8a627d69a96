//! The init containers that run drainkeeper's image, and the volumes that share the hook with the other containers.

use serde::Serialize;
use serde_json::{Value, json};

use super::INIT_CONTAINER;
use super::raw::{add_once, list, list_mut, name};
use crate::cluster::plan::{HOOK_DIR, Plan, STATE_DIR};

const HOOK_VOLUME: &str = "drainkeeper-hook";
const STATE_VOLUME: &str = "drainkeeper-state";

#[derive(Clone, Debug)]
pub struct HookImage {
    pub image: String,
    pub pull_policy: String,
}

impl HookImage {
    /// Adds the init container that copies the hook into the pod. Without a `plan`, an existing one is kept as it is.
    pub fn install(&self, pod: &mut Value, plan: Option<&Plan>) {
        let old = list(&pod["spec"]["initContainers"]).iter().find(|container| name(container) == INIT_CONTAINER);
        let installer = old.filter(|_| plan.is_none()).cloned().unwrap_or_else(|| {
            let args = ["install".into()].into_iter().chain(plan.map(argument));
            let mut installer = self.container(pod, INIT_CONTAINER, args);
            let address = json!({ "fieldRef": { "apiVersion": "v1", "fieldPath": "status.podIP" } });
            installer["env"] = json!([{ "name": "POD_IP", "valueFrom": address }]);
            installer["volumeMounts"] = json!([
                { "name": HOOK_VOLUME, "mountPath": HOOK_DIR },
                { "name": STATE_VOLUME, "mountPath": STATE_DIR },
            ]);
            installer
        });
        let inits = list_mut(&mut pod["spec"]["initContainers"]);
        inits.retain(|container| name(container) != INIT_CONTAINER);
        // First, so that the hook is there for a native sidecar's handlers.
        inits.insert(0, installer);
        // In memory, since cluster-autoscaler will not evict a pod with an emptyDir on disk.
        let volumes = &mut pod["spec"]["volumes"];
        add_once(volumes, json!({ "name": HOOK_VOLUME, "emptyDir": { "medium": "Memory" } }));
        add_once(volumes, json!({ "name": STATE_VOLUME, "emptyDir": { "medium": "Memory", "sizeLimit": "1Mi" } }));
    }

    /// An init container for `pod` that runs the hook with `args`.
    pub fn container(&self, pod: &Value, name: &str, args: impl IntoIterator<Item = String>) -> Value {
        let mut security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        // Otherwise the user is left to the image or the platform, as OpenShift requires.
        if pod["spec"]["securityContext"]["runAsUser"] == 0 {
            security["runAsUser"] = 65532.into();
        }
        // Copy the first container's resources. They satisfy the same quotas and limit ranges, keep the pod's QoS
        // class, and reserve nothing more, since an init container never runs beside the application.
        let mut resources = json!({});
        for kind in ["requests", "limits"] {
            let own = pod["spec"]["containers"][0]["resources"][kind].as_object().into_iter().flatten();
            for (name, amount) in
                own.filter(|(name, _)| ["cpu", "memory", "ephemeral-storage"].contains(&name.as_str()))
            {
                resources[kind][name] = amount.clone();
            }
        }
        let command: Vec<String> = ["/drainkeeper-hook".into()].into_iter().chain(args).collect();
        json!({
            "name": name,
            "image": self.image,
            "imagePullPolicy": self.pull_policy,
            "command": command,
            "resources": resources,
            "securityContext": security,
        })
    }
}

/// Lets the pod pull drainkeeper's image from a private registry, if its namespace has one of these Secrets.
pub(crate) fn add_pull_secrets(pod: &mut Value, names: &[String]) {
    names.iter().for_each(|name| add_once(&mut pod["spec"]["imagePullSecrets"], json!({ "name": name })));
}

/// Lets `container` run the hook that [`HookImage::install`] copies in.
pub fn mount_hook(container: &mut Value) {
    let mounts = &mut container["volumeMounts"];
    add_once(mounts, json!({ "name": HOOK_VOLUME, "mountPath": HOOK_DIR, "readOnly": true }));
    add_once(mounts, json!({ "name": STATE_VOLUME, "mountPath": STATE_DIR }));
}

/// JSON with no `$` in it, since the kubelet expands `$(NAME)` and `$$` in the commands of containers and probes.
pub fn argument(value: &impl Serialize) -> String {
    json!(value).to_string().replace('$', "\\u0024")
}
