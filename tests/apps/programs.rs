//! Starts the real servers and clients, and ends them with all that they started.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStdout, Command};
use tokio_util::task::AbortOnDropHandle;

use crate::envoy::rig::Rig;
use crate::support::until;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/apps");
const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/apps/.venv/bin/python");
const TOMCAT: &str = "/usr/share/tomcat10";

#[derive(Clone, Copy)]
pub enum Server {
    Tomcat,
    Chromedriver,
    Flask,
    Streamlit,
    Gradio,
    /// A file in `servers/`.
    Node(&'static str),
}

/// The leader of a process group of its own, since chromedriver's browsers would outlive it.
pub struct Process {
    child: Child,
    relay: Option<AbortOnDropHandle<()>>,
}

impl Process {
    fn spawn(command: &mut Command) -> Self {
        let child = command.process_group(0).kill_on_drop(true).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("{command:?}: {error}; run tests/apps/install")),
            relay: None,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(leader) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

impl Server {
    /// Returns once the pod `chat-n` accepts connections.
    pub async fn start(self, rig: &Rig, n: usize) -> Process {
        let (pod, address) = (format!("chat-{n}"), rig.backend(n));
        let (host, port, home) = (address.ip().to_string(), address.port().to_string(), rig.path(&pod));
        fs::create_dir(&home).unwrap();
        let log = fs::File::create(home.join("log")).unwrap();
        let mut command = Command::new(match self {
            Self::Tomcat => "java",
            Self::Chromedriver => "chromedriver",
            Self::Node(_) => "node",
            Self::Flask | Self::Streamlit | Self::Gradio => PYTHON,
        });
        command.env("POD", &pod).env("TMPDIR", &home);
        match self {
            Self::Tomcat => command
                .args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m", "-cp"])
                .arg(format!("{TOMCAT}/bin/bootstrap.jar:{TOMCAT}/bin/tomcat-juli.jar"))
                .args([format!("-Dcatalina.home={TOMCAT}"), format!("-Dcatalina.base={}", home.display())])
                .args([format!("-Dpod.name={pod}"), format!("-Dpod.host={host}"), format!("-Dpod.port={port}")])
                .args([&format!("-Dpod.files={HERE}/tomcat"), "org.apache.catalina.startup.Bootstrap"])
                .args(["-config", &format!("{HERE}/tomcat/conf/server.xml"), "start"]),
            Self::Chromedriver => command.arg("--port=0").env("HOME", &home),
            Self::Node(file) => command.args([format!("{HERE}/servers/{file}.js"), pod, host, port]),
            Self::Flask => command
                .args(["-m", "flask", "--app", &format!("{HERE}/servers/flask_app.py"), "run"])
                .args(["--host", &host, "--port", &port]),
            // Without its two addresses, Streamlit would ask a public service for the machine's own.
            Self::Streamlit => command
                .args(["-m", "streamlit", "run", &format!("{HERE}/servers/streamlit_app.py")])
                .args(["--server.address", &host, "--browser.serverAddress", &host, "--server.port", &port])
                .args(["--server.headless=true", "--server.fileWatcherType=none", "--browser.gatherUsageStats=false"])
                .env("HOME", &home),
            Self::Gradio => command
                .arg(format!("{HERE}/servers/gradio_app.py"))
                .envs([("GRADIO_SERVER_NAME", &host), ("GRADIO_SERVER_PORT", &port)])
                .envs([("GRADIO_ANALYTICS_ENABLED", "False"), ("HF_HUB_OFFLINE", "1")])
                .env("HOME", &home),
        };
        let mut process = Process::spawn(command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log));
        until("a server to listen", 90, async || {
            let log = fs::read_to_string(home.join("log")).unwrap();
            assert!(process.child.try_wait().unwrap().is_none(), "a server exited; run tests/apps/install\n{log}");
            if let (Self::Chromedriver, None) = (self, &process.relay) {
                let port = log.split_once("successfully on port ")?.1.split_once('.')?.0.parse().unwrap();
                process.relay = Some(relay(address, (Ipv4Addr::LOCALHOST, port).into()).await);
            }
            TcpStream::connect(address).await.ok()
        })
        .await;
        process
    }
}

/// chromedriver listens either on 127.0.0.1 or on every interface, and the rig has an address of its own.
async fn relay(from: SocketAddr, to: SocketAddr) -> AbortOnDropHandle<()> {
    let listener = TcpListener::bind(from).await.unwrap();
    AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(to).await?).await },
            );
        }
    }))
}

/// `driver.js`, running a file in `clients/`.
pub struct Clients {
    process: Process,
    answers: Lines<BufReader<ChildStdout>>,
}

#[derive(Debug, Deserialize)]
pub struct Tally {
    /// The pod of each session that is open and has not broken.
    pub pods: Vec<String>,
    /// One for each session that has broken so far.
    pub errors: Vec<String>,
}

impl Clients {
    /// Browsers keep their profiles in `scratch`.
    pub fn start(client: &str, url: &str, scratch: &Path) -> Self {
        let mut command = Command::new("node");
        command.env("TMPDIR", scratch).env("HOME", scratch);
        command.args([&format!("{HERE}/driver.js"), client, url]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn(&mut command);
        Self { answers: BufReader::new(process.child.stdout.take().unwrap()).lines(), process }
    }

    pub async fn run(&mut self, command: &str) -> Tally {
        self.process.child.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await.unwrap();
        self.next_tally().await
    }

    pub async fn next_tally(&mut self) -> Tally {
        let line = tokio::time::timeout(Duration::from_secs(120), self.answers.next_line()).await;
        serde_json::from_str(&line.expect("the clients hung").unwrap().expect("the clients exited")).unwrap()
    }
}

impl Tally {
    pub fn on(&self, pod: &str) -> usize {
        self.pods.iter().filter(|name| *name == pod).count()
    }
}
