//! Backends, a coordinator and Envoy, on a loopback address of their own.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::runtime::Runtime;

use super::site;
use crate::app::App;
use crate::support::client::Client;
use crate::support::{DRAINKEEPER, envoy, output, pause, until};

/// Seconds to wait for what is certain to come, however busy the machine is.
pub const PATIENCE: u64 = 60;

pub struct Rig {
    pub client: Client,
    pub dir: TempDir,
    pub ip: Ipv4Addr,
    pub server: String,
    /// A runtime each, so that stopping one cuts its connections as a dying process would.
    backends: Vec<Option<Runtime>>,
    /// The backends are the web site, and not the test application.
    is_site: bool,
    replicas: [Option<Child>; 2],
    /// The `drainkeeper` that is run from now on, and the name of its services file.
    pub program: PathBuf,
    pub services_file: &'static str,
    /// For `drainkeeper serve`, and its environment.
    pub flags: Vec<String>,
    pub cache: bool,
    pub env: Vec<(&'static str, String)>,
    envoy: Option<Child>,
}

impl Rig {
    /// `settings` are lines of the service `chat`. Its endpoints are `chat-0` and up.
    pub async fn start(settings: &str, pods: usize) -> Self {
        Self::start_with(settings, pods, |_| {}).await
    }

    pub async fn start_with(settings: &str, pods: usize, prepare: impl FnOnce(&mut Self)) -> Self {
        let mut rig = Self::with_backends(pods).await;
        prepare(&mut rig);
        rig.launch(settings, pods).await;
        rig.wait_until_served().await;
        rig
    }

    /// The control: Envoy alone, with a ring hash on the same key.
    pub async fn control(hash: Value, pods: usize) -> Self {
        let mut rig = Self::with_backends(pods).await;
        rig.launch_control(hash, pods).await;
        rig.wait_until_served().await;
        rig
    }

    /// Nothing runs yet. Backend `n` belongs at `backend(n)`.
    pub fn bare() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let [high, low] = (std::process::id() as u16).to_be_bytes();
        let ip = Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed));
        let client = Client::new(None, format!("{ip}:10000"), &format!("{ip}:10000"));
        Self {
            client,
            dir: TempDir::new().unwrap(),
            ip,
            server: format!("{ip}:7070"),
            backends: vec![],
            is_site: false,
            replicas: [None, None],
            program: DRAINKEEPER.into(),
            services_file: "services.yaml",
            flags: vec![],
            cache: true,
            env: vec![],
            envoy: None,
        }
    }

    pub async fn with_backends(count: usize) -> Self {
        let mut rig = Self::bare();
        for _ in 0..count {
            rig.add_backend().await;
        }
        rig
    }

    pub async fn with_site(count: usize) -> Self {
        let mut rig = Self::bare();
        rig.is_site = true;
        for _ in 0..count {
            rig.add_backend().await;
        }
        rig
    }

    pub async fn launch(&mut self, settings: &str, pods: usize) {
        self.write_services(settings, 0..pods);
        self.start_coordinator().await;
        let mut args = vec!["envoy-bootstrap".to_owned(), format!("--admin={}", self.admin().host)];
        if self.flags.iter().any(|flag| flag.starts_with("--store")) {
            self.start_replica(1).await;
            args.push(format!("--server={}", self.replica(1)));
        }
        let bootstrap = self.cli(&args.iter().map(String::as_str).collect::<Vec<_>>()).await;
        self.start_envoy(&bootstrap).await;
    }

    pub async fn launch_control(&mut self, hash: Value, pods: usize) {
        self.write_ring(0..pods);
        let bootstrap = include_str!("ring-hash.yaml")
            .replace("$IP", &self.ip.to_string())
            .replace("$HASH", &hash.to_string())
            .replace("$ENDPOINTS", self.path("ring.json").to_str().unwrap());
        self.start_envoy(&bootstrap).await;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn backend(&self, n: usize) -> SocketAddr {
        (self.ip, 8000 + n as u16).into()
    }

    pub async fn add_backend(&mut self) {
        self.backends.push(None);
        self.restart_backend(self.backends.len() - 1).await;
    }

    pub async fn restart_backend(&mut self, n: usize) {
        self.stop_backend(n).await;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.spawn(TcpListener::bind(self.backend(n))).await.unwrap().unwrap();
        if self.is_site {
            runtime.spawn(site::serve(format!("chat-{n}"), listener));
        } else {
            runtime.spawn(App::new(&format!("chat-{n}")).serve(listener));
        }
        self.backends[n] = Some(runtime);
    }

    pub async fn stop_backend(&mut self, n: usize) {
        let runtime = self.backends[n].take();
        tokio::task::spawn_blocking(|| drop(runtime)).await.unwrap();
    }

    pub fn write_services(&self, settings: &str, pods: impl IntoIterator<Item = usize>) {
        let endpoints: Vec<Value> =
            pods.into_iter().map(|n| json!({ "name": format!("chat-{n}"), "address": self.backend(n) })).collect();
        let settings = settings.replace('\n', "\n    ");
        let text = format!(
            "services:\n  - name: chat\n    listen: {}:10000\n    {settings}\n    endpoints: {}\n",
            self.ip,
            json!(endpoints)
        );
        fs::write(self.path(self.services_file), text).unwrap();
    }

    /// Rewrites the file, and waits until Envoy has it.
    pub async fn change_services(&self, settings: &str, pods: impl IntoIterator<Item = usize>) {
        let loads = self.log().matches(": loaded").count();
        self.write_services(settings, pods);
        until("the file to be loaded", 10, async || (self.log().matches(": loaded").count() > loads).then_some(()))
            .await;
        pause(0.8).await;
    }

    fn write_ring(&self, pods: impl IntoIterator<Item = usize>) {
        let host = |n| json!({ "endpoint": { "address": { "socket_address": { "address": self.ip, "port_value": self.backend(n).port() } } } });
        let hosts: Vec<Value> = pods.into_iter().map(host).collect();
        let kind = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";
        let ring = json!({ "resources": [{ "@type": kind, "cluster_name": "chat", "endpoints": [{ "lb_endpoints": hosts }] }] });
        fs::write(self.path("ring.new"), ring.to_string()).unwrap();
        fs::rename(self.path("ring.new"), self.path("ring.json")).unwrap();
    }

    pub async fn change_ring(&self, pods: impl IntoIterator<Item = usize>) {
        self.write_ring(pods);
        pause(0.8).await;
    }

    pub async fn start_coordinator(&mut self) {
        self.start_replica(0).await;
    }

    pub fn replica(&self, n: usize) -> String {
        format!("{}:{}", self.ip, 7070 + n)
    }

    pub fn serve_command(&self, n: usize) -> Command {
        // A write past a limit on file size then fails, as on a full disk, and does not kill the process.
        let mut command = Command::new("sh");
        command.args(["-c", "trap '' XFSZ; exec \"$@\"", "sh"]).arg(&self.program);
        command.args(["serve", "--file", self.services_file, "--state-dir", "state", "--listen", &self.replica(n)]);
        let cache_off = std::env::var("TEST_CACHE").is_ok_and(|setting| setting == "off");
        command.args((cache_off || !self.cache).then_some("--no-cache"));
        command.args(&self.flags).envs(self.env.iter().cloned()).current_dir(&self.dir).kill_on_drop(true);
        command
    }

    pub async fn start_replica(&mut self, n: usize) {
        self.spawn_replica(n);
        until("the coordinator", 20, async || self.metric(n, "services").await).await;
    }

    pub fn spawn_replica(&mut self, n: usize) {
        let log = File::options().create(true).append(true).open(self.path("coordinator.log")).unwrap();
        self.replicas[n] =
            Some(self.serve_command(n).env("RUST_LOG", "info,drainkeeper=trace").stderr(log).spawn().unwrap());
    }

    pub async fn kill_coordinator(&mut self) {
        self.stop_replica(0, Signal::KILL).await;
    }

    pub async fn stop_replica(&mut self, n: usize, signal: Signal) {
        kill_process(self.pid(n), signal).unwrap();
        let status = self.replicas[n].take().unwrap().wait().await.unwrap();
        assert!(status.success() || signal == Signal::KILL, "{status}");
    }

    pub fn pid(&self, n: usize) -> Pid {
        Pid::from_raw(self.replicas[n].as_ref().unwrap().id().unwrap() as i32).unwrap()
    }

    pub fn signal_coordinator(&self, signal: Signal) {
        kill_process(self.pid(0), signal).unwrap();
    }

    /// The sum of a replica's samples whose names, after `drainkeeper_`, start with `name`.
    pub async fn metric(&self, n: usize, name: &str) -> Option<u64> {
        let page = Client::new(None, self.replica(n), "drainkeeper").get("/metrics").await.body;
        let samples = page.lines().filter_map(|line| line.strip_prefix("drainkeeper_")?.strip_prefix(name));
        samples.map(|rest| rest.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).reduce(|a, b| a + b)
    }

    /// The bootstrap of an Envoy that asks these servers, with its admin interface at [`Self::admin`].
    pub async fn bootstrap(&self, servers: &[String]) -> Value {
        let mut command = Command::new(&self.program);
        command.args(["envoy-bootstrap", "--admin", &self.admin().host]);
        command.args(servers.iter().map(|server| format!("--server={server}")));
        serde_json::from_str(&output(&mut command).await.unwrap()).unwrap()
    }

    pub fn admin(&self) -> Client {
        let address = format!("{}:9901", self.ip);
        Client::new(None, &address, &address)
    }

    /// It takes the place of the one that runs, if any.
    pub async fn start_envoy(&mut self, bootstrap: &str) {
        if let Some(mut running) = self.envoy.take() {
            running.kill().await.unwrap();
        }
        fs::write(self.path("envoy.yaml"), bootstrap).unwrap();
        let mut command = Command::new(envoy().await);
        // With no drain time, a listener that changes cuts its streams at once, where a test can see it.
        command.args([
            "-c",
            "envoy.yaml",
            "--disable-hot-restart",
            "--concurrency",
            "2",
            "--drain-time-s",
            "0",
            "-l",
            "warn",
        ]);
        command.current_dir(&self.dir).stderr(File::create(self.path("envoy.log")).unwrap()).kill_on_drop(true);
        self.envoy = Some(command.spawn().unwrap());
        until("Envoy", 30, async || TcpStream::connect((self.ip, 10000)).await.ok()).await;
    }

    pub async fn wait_until_served(&self) {
        until("an answer through Envoy", 30, async || (self.client.get("/").await.status == 200).then_some(())).await;
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("coordinator.log")).unwrap_or_default()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args).args(["--server", &self.server]).stdout(Stdio::piped()).kill_on_drop(true);
        command
    }

    pub async fn try_cli(&self, args: &[&str]) -> Result<String, String> {
        output(&mut self.command(args)).await
    }

    pub async fn cli(&self, args: &[&str]) -> String {
        self.try_cli(args).await.unwrap()
    }

    pub async fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.cli(&[args, &["-o", "json"]].concat()).await).unwrap()
    }

    /// The pod's entry in `status -o json`, or null.
    pub async fn drain_of(&self, pod: &str) -> Value {
        let status = self.json(&["status"]).await;
        status["drains"].as_array().unwrap().iter().rfind(|drain| drain["pod"] == pod).cloned().unwrap_or_default()
    }

    pub async fn released(&self, pod: &str) -> Value {
        let check = async || Some(self.drain_of(pod).await).filter(|drain| drain["releaseReason"].is_string());
        until(&format!("the release of {pod}"), 20, check).await
    }

    /// The pod's drain, once every proxy has heard of it. Fails if the pod has been released.
    pub async fn held(&self, pod: &str) -> Value {
        let is_settled = |drain: &Value| drain.is_object() && !has_hold(drain, "ROUTING_CHANGE");
        let drain =
            until("the drain to settle", PATIENCE, async || Some(self.drain_of(pod).await).filter(is_settled)).await;
        assert_eq!(drain["phase"], "DRAINING", "{drain}");
        drain
    }

    /// Returns once the pod has been released with no session lost. If a busy machine has stalled the coordinator, the
    /// pod rightly waits out `idle-timeout`, and then it is enough that it has no session.
    pub async fn emptied(&self, pod: &str) {
        let check = async || {
            let drain = self.drain_of(pod).await;
            let is_excused = drain["sessions"] == 0 && self.log().contains("fault=\"stalled\"");
            (is_excused || drain["releaseReason"] == "SESSIONS_ENDED").then_some(drain)
        };
        assert_eq!(until(&format!("{pod} to be empty"), PATIENCE, check).await["sessionsLost"], 0);
    }

    /// Returns once replica `n` has the fault in its metrics, its status and the log, or has it no more.
    pub async fn wait_for_fault(&self, n: usize, kind: &str, is_present: bool) {
        let (sample, label) = (format!("fault{{kind=\"{kind}\"}}"), format!("fault=\"{kind}\""));
        let check = async || {
            let is_news = |line: &str| line.contains(&label) && line.contains("is over") != is_present;
            if self.metric(n, &sample).await != Some(is_present.into()) || !self.log().lines().any(is_news) {
                return None;
            }
            let mut command = Command::new(&self.program);
            let status = output(command.args(["status", "-o", "json", "--server", &self.replica(n)])).await.ok()?;
            let status: Value = serde_json::from_str(&status).unwrap();
            (status["faults"].as_array().unwrap().iter().any(|fault| fault["kind"] == kind) == is_present).then_some(())
        };
        // A brief fault is shown for a minute.
        let (change, seconds) = if is_present { ("show", PATIENCE) } else { ("clear", 60 + PATIENCE) };
        until(&format!("replica {n} to {change} {kind}"), seconds, check).await;
    }

    pub async fn sessions(&self) -> u64 {
        self.json(&["services"]).await["services"][0]["sessions"].as_u64().unwrap()
    }

    /// Returns once Envoy is asking the coordinator.
    pub async fn wait_until_asked(&self) {
        self.wait_until_replica_asked(0).await;
    }

    pub async fn wait_until_replica_asked(&self, n: usize) {
        let asked = async || self.metric(n, "requests_total").await;
        let before = asked().await;
        until("Envoy to ask", 20, async || {
            self.client.get("/").await;
            (asked().await != before).then_some(())
        })
        .await;
        pause(0.6).await;
    }
}

pub fn has_hold(drain: &Value, kind: &str) -> bool {
    drain["holds"].as_array().unwrap().iter().any(|hold| hold["kind"] == kind)
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.backends.drain(..).flatten().for_each(Runtime::shutdown_background);
        if std::thread::panicking() {
            let envoy = fs::read_to_string(self.path("envoy.log")).unwrap_or_default();
            eprintln!("{}{}", self.log(), envoy.lines().take(10).collect::<Vec<_>>().join("\n"));
        }
    }
}
