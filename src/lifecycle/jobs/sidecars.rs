//! Which of a pod's containers are sidecars, and how each is asked to quit.

use std::fmt;
use std::str::FromStr;

use http::Method;
use http::uri::PathAndQuery;
use serde_json::Value;

use crate::cluster::inject::mesh::{Mesh, istio_ports, linkerd_admin_port};
use crate::cluster::inject::raw::{all_containers, annotation, list, name, texts, variable};
use crate::session::settings::{excerpt, suggest};

pub const ANNOTATION: &str = "drainkeeper.io/sidecars";

const MAX_BYTES: usize = 4096;
/// The annotation may name these containers even if the pod lacks them, since they may not have been injected yet.
const INJECTED: [&str; 3] = ["istio-proxy", "linkerd-proxy", "vault-agent"];

#[derive(Clone, Debug, PartialEq)]
pub struct Sidecar {
    pub name: String,
    pub is_mesh_proxy: bool,
    pub quit: Option<Endpoint>,
    /// What the user can do if it cannot be stopped.
    pub fix: &'static str,
}

/// A request to the pod's loopback address.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub method: Method,
    pub port: u16,
    pub path: PathAndQuery,
}

/// Returns the regular containers that are sidecars, and any problems with the annotation. If every container would
/// count as a sidecar, none does.
pub fn find(pod: &Value) -> (Vec<Sidecar>, Vec<String>) {
    let (declared, mut problems) = declared(pod);
    let identify = |container: &Value| {
        let named = declared.iter().rfind(|(declared, _)| declared == name(container));
        let (quit, fix) = match (named, known(pod, container)) {
            (Some((_, Some(endpoint))), _) => (Some(endpoint.clone()), "check its endpoint in drainkeeper.io/sidecars"),
            (_, Some((endpoint, fix))) => (Some(endpoint), fix),
            (Some(_), None) => (None, "give it one in the annotation drainkeeper.io/sidecars, as NAME=PORT/PATH"),
            (None, None) => return None,
        };
        Some(Sidecar { name: name(container).into(), is_mesh_proxy: Mesh::of(container).is_some(), quit, fix })
    };
    let containers = list(&pod["spec"]["containers"]);
    let mut sidecars: Vec<Sidecar> = containers.iter().filter_map(identify).collect();
    if sidecars.len() == containers.len() {
        sidecars.clear();
        if !declared.is_empty() {
            problems.push("leaves the pod with no work; take out the container whose end is the pod's".into());
        }
    }
    (sidecars, problems.into_iter().map(|problem| format!("annotation {ANNOTATION}: {problem}")).collect())
}

fn declared(pod: &Value) -> (Vec<(String, Option<Endpoint>)>, Vec<String>) {
    let text = annotation(pod, ANNOTATION).unwrap_or_default();
    if text.len() > MAX_BYTES {
        return (Vec::new(), vec![format!("is longer than {MAX_BYTES} bytes; shorten it")]);
    }
    let (mut declared, mut problems) = (Vec::new(), Vec::new());
    let containers: Vec<&str> = all_containers(pod).map(name).collect();
    for item in text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty()) {
        let (container, endpoint) = item.split_once('=').map_or((item, None), |(name, rest)| (name, Some(rest)));
        let container = container.trim().to_ascii_lowercase();
        if !containers.contains(&container.as_str()) && !INJECTED.contains(&container.as_str()) {
            problems.push(format!(
                "{} is not a container of the pod; {}",
                excerpt(&container),
                suggest(&container, &containers)
            ));
            continue;
        }
        let endpoint = endpoint.map(str::parse).transpose();
        problems.extend(endpoint.as_ref().err().map(|cause| format!("{} {cause}", excerpt(item))));
        declared.push((container, endpoint.unwrap_or_default()));
    }
    (declared, problems)
}

fn known(pod: &Value, container: &Value) -> Option<(Endpoint, &'static str)> {
    let (port, path, fix) = match Mesh::of(container) {
        Some(Mesh::Istio) => (istio_ports(pod, container).status_port, "/quitquitquit", "see its log"),
        Some(Mesh::Linkerd) => (
            linkerd_admin_port(container),
            "/shutdown",
            "it needs the annotation config.linkerd.io/proxy-admin-shutdown: enabled",
        ),
        None if name(container) == "vault-agent" => {
            let port = annotation(pod, "vault.hashicorp.com/agent-cache-listener-port");
            let fix = "it needs the annotation vault.hashicorp.com/agent-enable-quit: \"true\"";
            (port.and_then(|port| port.parse().ok()).unwrap_or(8200), "/agent/v1/quit", fix)
        }
        None if is_cloud_sql_proxy(container) => {
            (cloud_sql_admin_port(container), "/quitquitquit", "it needs version 2 and the flag --quitquitquit")
        }
        None => return None,
    };
    Some((Endpoint { method: Method::POST, port, path: PathAndQuery::from_static(path) }, fix))
}

/// Recognises the Cloud SQL proxy by its name, or by its command or else its image, since users name it as they like.
/// The command takes precedence because a script that runs in the proxy's image may be the pod's work.
fn is_cloud_sql_proxy(container: &Value) -> bool {
    let is_proxy = |path: &str| {
        let name = path.rsplit('/').next().and_then(|file| file.split([':', '@']).next()).unwrap_or_default();
        ["cloud-sql-proxy", "cloudsql-proxy", "cloud_sql_proxy", "gce-proxy"].contains(&name)
    };
    let program = container["command"][0].as_str().or(container["image"].as_str());
    is_proxy(name(container)) || program.is_some_and(is_proxy)
}

fn cloud_sql_admin_port(container: &Value) -> u16 {
    let line = [texts(&container["command"]), texts(&container["args"])].concat().join(" ");
    let flag = line.split([' ', '=']).skip_while(|word| *word != "--admin-port").nth(1);
    flag.or(variable(container, "CSQL_PROXY_ADMIN_PORT")).and_then(|port| port.trim().parse().ok()).unwrap_or(9091)
}

/// `[METHOD ]PORT/PATH`, also as a URL on localhost.
impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (method, place) = text.trim().split_once(char::is_whitespace).unwrap_or(("POST", text));
            let method = [Method::POST, Method::GET, Method::PUT, Method::DELETE]
                .into_iter()
                .find(|known| known.as_str().eq_ignore_ascii_case(method))?;
            let mut place = place.trim();
            for prefix in ["http://", "localhost", "127.0.0.1", ":"] {
                let split =
                    place.split_at_checked(prefix.len()).filter(|(start, _)| start.eq_ignore_ascii_case(prefix));
                place = split.map_or(place, |(_, rest)| rest);
            }
            let (port, path) = place.split_at(place.find('/')?);
            Some(Self { method, port: port.parse().ok().filter(|port| *port > 0)?, path: path.parse().ok()? })
        };
        read()
            .ok_or("has no endpoint inside the pod; write NAME=PORT/PATH, such as logs=2020/quit or logs=GET 2020/quit")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} localhost:{}{}", self.method, self.port, self.path)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn found(annotations: Value, containers: Value) -> (Vec<String>, Vec<String>) {
        let (sidecars, problems) =
            find(&json!({ "metadata": { "annotations": annotations }, "spec": { "containers": containers } }));
        let show = |it: &Sidecar| format!("{} {}", it.name, it.quit.as_ref().map_or("-".into(), Endpoint::to_string));
        (sidecars.iter().map(show).collect(), problems)
    }

    fn declaring(text: &str) -> (Vec<String>, Vec<String>) {
        found(json!({ ANNOTATION: text }), json!([{ "name": "work" }, { "name": "logs" }, { "name": "cache" }]))
    }

    #[test]
    fn known_sidecars_are_asked_on_the_ports_that_they_were_given() {
        let sql = "gcr.io/cloud-sql-connectors/cloud-sql-proxy:2.14";
        let containers = json!([
            { "name": "dump", "image": sql, "command": ["sh", "-c", "cloud-sql-proxy & pg_dump"] },
            { "name": "istio-proxy", "env": [{ "name": "PROXY_CONFIG", "value": "{\"statusPort\":15025}" }] },
            { "name": "linkerd-proxy", "env": [{ "name": "LINKERD2_PROXY_ADMIN_LISTEN_ADDR", "value": "[::]:4192" }] },
            { "name": "vault-agent" },
            { "name": "orders-db", "image": sql, "args": ["--quitquitquit", "--admin-port", "9092"] },
            { "name": "users-db", "command": ["/cloud-sql-proxy", "--admin-port=9093"] },
            { "name": "cloudsql-proxy" },
        ]);
        let expected = [
            "istio-proxy POST localhost:15025/quitquitquit",
            "linkerd-proxy POST localhost:4192/shutdown",
            "vault-agent POST localhost:8201/agent/v1/quit",
            "orders-db POST localhost:9092/quitquitquit",
            "users-db POST localhost:9093/quitquitquit",
            "cloudsql-proxy POST localhost:9091/quitquitquit",
        ];
        assert_eq!(found(json!({ "vault.hashicorp.com/agent-cache-listener-port": "8201" }), containers).0, expected);
    }

    #[test]
    fn the_annotation_is_read_as_people_type_it() {
        for (text, endpoint) in [
            (" Logs ,\r\nistio-proxy,", "-"),
            ("logs=2020/quit", "POST localhost:2020/quit"),
            ("logs = :2020/Quit?now=1", "POST localhost:2020/Quit?now=1"),
            ("logs=get  HTTP://Localhost:2020/", "GET localhost:2020/"),
        ] {
            assert_eq!(declaring(text), (vec![format!("logs {endpoint}")], vec![]), "{text:?}");
        }
    }

    #[test]
    fn a_slip_is_named_and_never_makes_work_a_sidecar() {
        for (text, sidecars, cause) in [
            ("log, cache", &["cache -"][..], "\"log\" is not a container of the pod; did you mean logs?"),
            ("logs=http://example.com:80/quit", &["logs -"], "write NAME=PORT/PATH"),
            ("logs=70000/quit", &["logs -"], "write NAME=PORT/PATH"),
            ("logs=80/a\rhost: b", &["logs -"], "write NAME=PORT/PATH"),
            ("work,logs,cache", &[], "no work"),
            (&"logs,".repeat(1000), &[], "longer than 4096 bytes"),
        ] {
            let (found, problems) = declaring(text);
            assert_eq!(found, sidecars, "{text:?}");
            assert!(
                problems.len() == 1 && problems[0].contains(cause) && problems[0].contains(ANNOTATION),
                "{problems:?}"
            );
        }
    }
}
