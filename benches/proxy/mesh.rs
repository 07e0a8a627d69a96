//! In the lab's Istio mesh, with mTLS: a labelled Service against the same one without the label.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use futures::future::join_all;

use crate::load::{Connection, open_sessions};
use crate::meter::{Meter, print};
use crate::pace;
use crate::turns::{Clients, take_turns};

const SESSIONS: usize = 5000;
const SIDES: [(&str, &str, &str); 2] =
    [("Without the label", "bench-plain", ""), ("With the label", "bench-held", "drainkeeper.io/long-drain: \"true\"")];

/// The CPU of a side is that of its caller's sidecar and, with the label, of the replicas and Valkey.
pub async fn from_a_sidecar() {
    let mut meters = Vec::new();
    for (_, namespace, labels) in SIDES {
        let manifest = tempfile::NamedTempFile::new().unwrap();
        let text = include_str!("mesh.yaml").replace("$NAMESPACE", namespace).replace("$LABELS", labels);
        std::fs::write(&manifest, text).unwrap();
        kubectl(&format!("apply -f {}", manifest.path().display()));
        kubectl(&format!("rollout status -n {namespace} deployment --timeout 3m"));
        meters.push(Meter { proxy: processes(namespace, "app=caller", "envoy"), ..Meter::default() });
    }
    for (component, program) in [("coordinator", "drainkeeper"), ("valkey", "valkey-server")] {
        meters[1].behind.extend(processes("drainkeeper", &format!("app.kubernetes.io/component={component}"), program));
    }
    meters[1].replicas = addresses("drainkeeper", "app.kubernetes.io/component=coordinator", 9090);
    // For istiod to push the filters.
    tokio::time::sleep(Duration::from_secs(15)).await;

    let (names, sides) = (SIDES.map(|(name, ..)| name), SIDES.iter().zip(&meters));
    let at_a_pace = async |((_, namespace, _), meter): (&(&str, &str, &str), &Meter)| {
        pace::measure(meter, &mut connect(namespace, pace::CONNECTIONS).await, SESSIONS).await
    };
    let measured = join_all(sides.clone().map(at_a_pace)).await;
    assert!(meters[1].metric("sessions_live").await >= SESSIONS as f64, "the labelled Service was not pinned");
    print("In the mesh, at a person's pace", names, &measured);

    let mut clients = Vec::new();
    for ((_, namespace, _), meter) in sides {
        let mut connections = connect(namespace, crate::load::CONNECTIONS).await;
        let sessions = open_sessions(&mut connections, 100).await;
        clients.push(Clients::new(meter, connections, sessions));
    }
    let measured = take_turns(&mut clients, async |connection, session| connection.call("/use", session).await).await;
    print("In the mesh, busy sessions", names, &measured);
}

/// Through the caller's relay, which connects to the address on its first line.
async fn connect(namespace: &str, count: usize) -> Vec<Connection> {
    let (relay, host) = (addresses(namespace, "app=caller", 7000)[0], format!("chat.{namespace}.svc.cluster.local"));
    let mut connections = join_all((0..count).map(|_| Connection::open(relay, &host))).await;
    for connection in &mut connections {
        connection.write(&format!("{host}:80\n")).await;
    }
    connections
}

fn kubectl(line: &str) -> String {
    let output = Command::new("kubectl").args(line.split(' ')).output().expect("kubectl; run scripts/bench mesh");
    assert!(output.status.success(), "kubectl {line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn pod_fields(namespace: &str, selector: &str, field: &str) -> Vec<String> {
    let fields = kubectl(&format!("get pods -n {namespace} -l {selector} -o jsonpath={{.items[*].{field}}}"));
    fields.split_whitespace().map(String::from).collect()
}

fn addresses(namespace: &str, selector: &str, port: u16) -> Vec<SocketAddr> {
    let ips = pod_fields(namespace, selector, "status.podIP");
    ips.iter().map(|ip| (ip.parse::<IpAddr>().unwrap(), port).into()).collect()
}

/// The ids on this machine of the processes that run `program` in those pods.
fn processes(namespace: &str, selector: &str, program: &str) -> Vec<u32> {
    let uids = pod_fields(namespace, selector, "metadata.uid");
    let is_meant = |pid: &u32| {
        let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("comm").trim() == program && uids.iter().any(|uid| read("cgroup").contains(uid))
    };
    let all =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let found: Vec<u32> = all.filter(is_meant).collect();
    assert!(!found.is_empty(), "no {program} runs in the pods {selector} of {namespace}");
    found
}
