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
/// Each request also passes ztunnel twice, on the same cores.
const SESSIONS_AT_A_WAYPOINT: usize = 1500;
const LABEL: &str = "drainkeeper.io/long-drain: \"true\"";

/// A row's name, its namespace, and its Service's labels. The last of a table has drainkeeper's.
type Side = (&'static str, &'static str, &'static str);

pub async fn from_a_sidecar() {
    let sides = [("Without the label", "bench-plain", ""), ("With the label", "bench-held", LABEL)];
    sides.iter().for_each(|side| deploy(side, "istio-injection: enabled"));
    let meters = meters(&sides, "app=caller").await;
    at_a_persons_pace("From a sidecar", &sides, &meters, SESSIONS).await;

    let mut clients = Vec::new();
    for ((_, namespace, _), meter) in sides.iter().zip(&meters) {
        let mut connections = connect(namespace, crate::load::CONNECTIONS).await;
        let sessions = open_sessions(&mut connections, 100).await;
        clients.push(Clients::new(meter, connections, sessions));
    }
    let measured = take_turns(&mut clients, async |connection, session| connection.call("/use", session).await).await;
    print("From a sidecar, busy sessions", sides.map(|(name, ..)| name), &measured);
}

/// Every Service of a waypoint passes our filters, so the first row's waypoint is left out of `istio.namespaces`.
pub async fn at_a_waypoint() {
    let sides = [
        ("Without drainkeeper", "bench-bare", ""),
        ("Without the label", "bench-plain", ""),
        ("With the label", "bench-held", LABEL),
    ];
    for side in &sides {
        deploy(side, "istio.io/dataplane-mode: ambient, istio.io/use-waypoint: waypoint");
        run(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/minimesh"), &format!("waypoint {}", side.1));
    }
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/drainkeeper");
    let flags = "--reuse-values --force-conflicts --wait --set istio.namespaces={bench-plain,bench-held}";
    run("helm", &format!("upgrade drainkeeper {chart} -n drainkeeper {flags}"));
    // For the old replicas to go.
    tokio::time::sleep(Duration::from_secs(15)).await;
    let meters = meters(&sides, "gateway.istio.io/managed").await;
    at_a_persons_pace("At a waypoint", &sides, &meters, SESSIONS_AT_A_WAYPOINT).await;
}

fn deploy((_, namespace, labels): &Side, mode: &str) {
    let manifest = tempfile::NamedTempFile::new().unwrap();
    let text = include_str!("mesh.yaml").replace("$NAMESPACE", namespace).replace("$LABELS", labels);
    std::fs::write(&manifest, text.replace("$MODE", mode)).unwrap();
    kubectl(&format!("apply -f {}", manifest.path().display()));
    kubectl(&format!("rollout status -n {namespace} deployment --timeout 3m"));
}

/// The CPU of a side is that of the Envoy in its pod `proxy` and, with the label, of the replicas and Valkey.
async fn meters(sides: &[Side], proxy: &str) -> Vec<Meter> {
    let meter = |(_, namespace, _): &Side| Meter { proxy: processes(namespace, proxy, "envoy"), ..Meter::default() };
    let (mut meters, held): (Vec<Meter>, usize) = (sides.iter().map(meter).collect(), sides.len() - 1);
    for (component, program) in [("coordinator", "drainkeeper"), ("valkey", "valkey-server")] {
        meters[held].behind.extend(processes(
            "drainkeeper",
            &format!("app.kubernetes.io/component={component}"),
            program,
        ));
    }
    meters[held].replicas = addresses("drainkeeper", "app.kubernetes.io/component=coordinator", 9090);
    // For istiod to push the filters.
    tokio::time::sleep(Duration::from_secs(15)).await;
    meters
}

async fn at_a_persons_pace(title: &str, sides: &[Side], meters: &[Meter], sessions: usize) {
    let run = async |((_, namespace, _), meter): (&Side, &Meter)| {
        pace::measure(meter, &mut connect(namespace, pace::CONNECTIONS).await, sessions).await
    };
    let measured = join_all(sides.iter().zip(meters).map(run)).await;
    let live = meters[meters.len() - 1].metric("sessions_live").await;
    assert!(live >= sessions as f64, "the labelled Service was not pinned");
    print(&format!("{title}, at a person's pace"), sides.iter().map(|(name, ..)| *name), &measured);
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
    run("kubectl", line)
}

fn run(program: &str, line: &str) -> String {
    let output = Command::new(program).args(line.split(' ')).output().expect("the lab's tools; run scripts/bench mesh");
    assert!(output.status.success(), "{program} {line}: {}", String::from_utf8_lossy(&output.stderr));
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
