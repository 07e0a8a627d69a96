//! Reads what a proxy, and the coordinator and store behind it, have used so far.

use std::net::SocketAddr;
use std::ops::{AddAssign, Sub};

use comfy_table::{Table, presets};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[derive(Default)]
pub struct Meter {
    /// Process ids.
    pub proxy: Vec<u32>,
    pub behind: Vec<u32>,
    /// Where each replica serves its metrics.
    pub replicas: Vec<SocketAddr>,
}

/// CPU time is in microseconds.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub proxy_cpu: f64,
    pub cpu_behind: f64,
    pub asked: f64,
}

impl Meter {
    /// What is used while `work` runs. Reading the metrics is not counted.
    pub async fn measure<T>(&self, work: impl Future<Output = T>) -> (Usage, T) {
        let before = Usage { asked: self.metric("requests_total").await, ..self.cpu() };
        let result = work.await;
        let cpu = self.cpu();
        (Usage { asked: self.metric("requests_total").await, ..cpu } - before, result)
    }

    /// The sum of the samples of all replicas.
    pub async fn metric(&self, name: &str) -> f64 {
        let mut pages = String::new();
        for replica in &self.replicas {
            let mut socket = TcpStream::connect(replica).await.unwrap();
            socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
            socket.read_to_string(&mut pages).await.unwrap();
        }
        let samples = pages.lines().filter_map(|line| line.strip_prefix("drainkeeper_")?.strip_prefix(name));
        samples.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    fn cpu(&self) -> Usage {
        let of = |pid: &u32| -> f64 {
            let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
            let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
            stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1000.0).sum()
        };
        Usage { proxy_cpu: self.proxy.iter().map(of).sum(), cpu_behind: self.behind.iter().map(of).sum(), asked: 0.0 }
    }
}

impl Usage {
    pub fn cpu(&self) -> f64 {
        self.proxy_cpu + self.cpu_behind
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            proxy_cpu: self.proxy_cpu - earlier.proxy_cpu,
            cpu_behind: self.cpu_behind - earlier.cpu_behind,
            asked: self.asked - earlier.asked,
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.proxy_cpu += more.proxy_cpu;
        self.cpu_behind += more.cpu_behind;
        self.asked += more.asked;
    }
}

/// What one setup used for some requests, and how long the timed ones took.
#[derive(Default)]
pub struct Measured {
    pub usage: Usage,
    pub requests: usize,
    pub latencies: Vec<std::time::Duration>,
}

impl Measured {
    /// Microseconds.
    fn latency(&self, share: f64) -> f64 {
        let mut sorted = self.latencies.clone();
        sorted.sort();
        sorted[((sorted.len() - 1) as f64 * share).round() as usize].as_secs_f64() * 1e6
    }
}

/// Prints each row as a ratio to the first.
pub fn print(title: &str, names: impl IntoIterator<Item = &'static str>, rows: &[Measured]) {
    let names: Vec<&str> = names.into_iter().collect();
    let (name, peer) = (names[0], &rows[0]);
    let (cpu, p50, p99) = (peer.usage.cpu() / peer.requests as f64, peer.latency(0.5), peer.latency(0.99));
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(["", "CPU", "of it, coordinator", "asked", "p50", "p99"]);
    for (name, row) in names.into_iter().zip(rows) {
        let each = |total: f64| total / row.requests as f64;
        let ratios = [
            each(row.usage.cpu()) / cpu,
            each(row.usage.cpu_behind) / cpu,
            row.latency(0.5) / p50,
            row.latency(0.99) / p99,
        ];
        let [all, behind, p50, p99] = ratios.map(|ratio| format!("{ratio:.2}x"));
        table.add_row([name.into(), all, behind, format!("{:.1}%", each(row.usage.asked) * 100.0), p50, p99]);
    }
    println!("\n{title}. {name}: {cpu:.0} µs of CPU, p50 {p50:.0} µs, p99 {p99:.0} µs.\n\n{table}");
}
