//! Real Valkey servers on a rig's address.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::Child;

use super::rig::Rig;
use crate::support::{output, tool, until};

pub struct Valkey {
    ip: Ipv4Addr,
    servers: HashMap<u16, (Child, TempDir)>,
}

impl Valkey {
    pub fn on(ip: Ipv4Addr) -> Self {
        Self { ip, servers: HashMap::new() }
    }

    /// Starts empty. `config` is lines of its file.
    pub async fn start(&mut self, port: u16, config: &str) {
        let (dir, ip) = (TempDir::new().unwrap(), self.ip);
        let file = format!("bind {ip}\nbind-source-addr {ip}\nport {port}\nsave \"\"\nprotected-mode no\n{config}\n");
        std::fs::write(dir.path().join("valkey.conf"), file).unwrap();
        let mut command = tool("valkey-server", "valkey-server").await;
        command.arg("valkey.conf").args(config.contains("sentinel ").then_some("--sentinel"));
        let child = command.current_dir(&dir).stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        self.servers.insert(port, (child, dir));
        until("Valkey", 20, async || TcpStream::connect((ip, port)).await.ok()).await;
    }

    pub async fn kill(&mut self, port: u16) {
        self.servers.remove(&port).unwrap().0.kill().await.unwrap();
    }

    pub async fn cli(&self, port: u16, line: &str) -> String {
        let mut command = tool("valkey-server", "valkey-cli").await;
        command.args(["-h", &self.ip.to_string(), "-p", &port.to_string()]).args(line.split(' '));
        output(&mut command).await.unwrap().trim().into()
    }
}

impl Rig {
    /// Starts a Valkey, and makes it the store of the replicas that start from now on.
    pub async fn use_valkey(&mut self) -> Valkey {
        let mut valkey = Valkey::on(self.ip);
        valkey.start(6379, "").await;
        self.flags = vec![format!("--store=redis://{}", self.ip)];
        valkey
    }
}
