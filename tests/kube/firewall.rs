//! A rule in the lab's own network, which lasts as long as its value.

use super::minicluster;

pub struct Firewall {
    /// Where `minicluster exec` runs iptables.
    place: String,
    rule: String,
}

impl Firewall {
    /// Nothing that the API server answers reaches these addresses. Its own calls to them still do.
    pub async fn drop_api_answers(addresses: &[String]) -> Self {
        Self::add(String::new(), format!("OUTPUT -p tcp --sport 6443 -d {} -j DROP", addresses.join(","))).await
    }

    /// Refuses what `node` would pass on from `source` to a pod's `port`.
    pub async fn refuse(node: &str, source: &str, port: u16) -> Self {
        let rule = format!("FORWARD -s {source} -p tcp --dport {port} -j REJECT --reject-with tcp-reset");
        Self::add(format!("--node {node}"), rule).await
    }

    async fn add(place: String, rule: String) -> Self {
        minicluster(&format!("exec {place} iptables -w -I {rule}")).await;
        Self { place, rule }
    }
}

impl Drop for Firewall {
    fn drop(&mut self) {
        let line = format!("exec {} iptables -w -D {}", self.place, self.rule);
        let mut command = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/minicluster"));
        command.args(line.split_whitespace()).status().unwrap();
    }
}
