//! Whether a TCP port answers, in a pod whose proxy accepts every connection itself.
//!
//! The proxy shares the pod's network namespace, so the hook can watch the proxy's onward connection to the target.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::http::connect;
use crate::cluster::plan::authority;

const POLL: Duration = Duration::from_millis(50);
/// How long the onward connection must stay open. The target's own proxy also accepts every connection, and closes it
/// within this time if the application behind it does not accept.
const SETTLE: Duration = Duration::from_secs(1);
/// If the proxy has opened no onward connection after this long, it is waiting for a request to route.
const IDLE: Duration = Duration::from_millis(1500);
/// Istio gives up connecting after 10 s, so a connection that is still open after this long has reached the target.
const LONGEST: Duration = Duration::from_secs(15);
/// A server that hangs up on our request does so within this time. ztunnel takes 10 s to give up connecting.
const HANGS_UP: Duration = Duration::from_secs(5);
/// Istio's tunnel, HBONE. It opens to a ztunnel or a waypoint whether or not the target answers.
const TUNNEL_PORT: u16 = 15008;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const LISTEN: u8 = 10;

/// How a try showed that the port is open.
#[derive(PartialEq)]
enum Sign {
    Sure,
    /// A proxy that was slow to refuse looks the same, as ztunnel is while it fetches the pod's certificate.
    HungUp,
}

pub async fn reach(host: &str, port: u16) -> anyhow::Result<()> {
    if try_once(host, port).await? == Sign::HungUp {
        try_once(host, port).await?;
    }
    Ok(())
}

async fn try_once(host: &str, port: u16) -> anyhow::Result<Sign> {
    let before = sockets();
    let mut stream = connect(host, port).await?;
    let (ours, target) = (stream.local_addr()?, stream.peer_addr()?);
    if !sockets().iter().any(|socket| socket.remote == ours && socket.local != target) {
        return Ok(Sign::Sure);
    }
    let (start, mut watch, mut reply) = (Instant::now(), Watch::default(), [0; 2048]);
    loop {
        match timeout(POLL, stream.read(&mut reply)).await {
            Ok(Ok(read @ 1..)) => return watch.replied(&String::from_utf8_lossy(&reply[..read])).map(|()| Sign::Sure),
            Ok(_) => return watch.closed(start.elapsed()).map(|()| Sign::HungUp),
            Err(_) => {}
        }
        match watch.step(onward(&before, &sockets(), ours), start.elapsed()) {
            Step::Wait => {}
            Step::Reached => return Ok(Sign::Sure),
            Step::Prod => {
                let request = format!("OPTIONS / HTTP/1.1\r\nhost: {}\r\n\r\n", authority(host, port));
                stream.write_all(request.as_bytes()).await?;
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Onward {
    #[default]
    None,
    Connecting,
    Open,
}

#[derive(Debug, PartialEq)]
enum Step {
    Wait,
    /// Send a request, so that the proxy opens its onward connection.
    Prod,
    Reached,
}

#[derive(Default)]
struct Watch {
    onward: Onward,
    since: Duration,
    /// When the request was sent.
    prodded: Option<Duration>,
}

impl Watch {
    fn step(&mut self, onward: Onward, now: Duration) -> Step {
        if onward != self.onward {
            (self.onward, self.since) = (onward, now);
        }
        match onward {
            _ if now >= LONGEST => Step::Reached,
            Onward::Open if now >= self.since + SETTLE => Step::Reached,
            Onward::None if now >= self.since + IDLE && self.prodded.is_none() => {
                self.prodded = Some(now);
                Step::Prod
            }
            _ => Step::Wait,
        }
    }

    /// Judges a closed connection. A server that does not speak HTTP may hang up on our request, which counts as an
    /// answer.
    fn closed(&self, now: Duration) -> anyhow::Result<()> {
        let is_answer = self.prodded.is_some_and(|at| now < at + HANGS_UP);
        ensure!(is_answer && self.onward != Onward::Connecting, "the proxy accepted the connection, and closed it");
        Ok(())
    }

    fn replied(&self, reply: &str) -> anyhow::Result<()> {
        let status = reply.strip_prefix("HTTP/1.1 ").and_then(|rest| rest.get(..3));
        // Envoy's words for a server that accepted the connection and does not speak HTTP.
        let connected = ["protocol error", "connection termination"].iter().any(|words| reply.contains(words));
        match status {
            Some(status @ ("502" | "503" | "504")) if self.prodded.is_some() && !connected => {
                bail!("the proxy accepted the connection, and answered {status}")
            }
            _ => Ok(()),
        }
    }
}

#[derive(Debug, PartialEq)]
struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    state: u8,
}

/// The state of the outgoing connections that the pod has opened since `before`, not counting `ours`.
fn onward(before: &[Socket], now: &[Socket], ours: SocketAddr) -> Onward {
    let is_new = |socket: &&Socket| !before.iter().any(|old| (old.local, old.remote) == (socket.local, socket.remote));
    let leaves = |socket: &&Socket| {
        let accepted = now.iter().any(|other| other.state == LISTEN && other.local.port() == socket.local.port());
        let is_open_tunnel = socket.remote.port() == TUNNEL_PORT && socket.state == ESTABLISHED;
        !accepted && !is_open_tunnel && socket.local != ours && !socket.local.ip().is_loopback()
    };
    let states: Vec<u8> = now.iter().filter(is_new).filter(leaves).map(|socket| socket.state).collect();
    if states.contains(&SYN_SENT) {
        Onward::Connecting
    } else if states.contains(&ESTABLISHED) {
        Onward::Open
    } else {
        Onward::None
    }
}

fn sockets() -> Vec<Socket> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(parse_socket).collect()
}

fn parse_socket(line: &str) -> Option<Socket> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote) = (parse_address(fields.next()?)?, parse_address(fields.next()?)?);
    Some(Socket { local, remote, state: u8::from_str_radix(fields.next()?, 16).ok()? })
}

/// The kernel prints an address as 32-bit words, each in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn socket(local: &str, remote: &str, state: u8) -> Socket {
        Socket { local: local.parse().unwrap(), remote: remote.parse().unwrap(), state }
    }

    fn steps(watch: &mut Watch, seen: &[(Onward, u64)]) -> Vec<Step> {
        seen.iter().map(|(onward, millis)| watch.step(*onward, Duration::from_millis(*millis))).collect()
    }

    #[tokio::test]
    async fn without_a_proxy_a_connection_is_enough() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        assert!(sockets().contains(&socket(&address.to_string(), "0.0.0.0:0", LISTEN)));
        reach("localhost", address.port()).await.unwrap();
        let mut sent = Vec::new();
        listener.accept().await.unwrap().0.read_to_end(&mut sent).await.unwrap();
        assert!(sent.is_empty());
    }

    #[test]
    fn only_new_connections_that_leave_the_pod_are_the_proxys() {
        let to_istiod = || socket("10.0.0.5:40000", "10.96.0.7:15012", ESTABLISHED);
        let mut now = vec![
            to_istiod(),
            socket("0.0.0.0:15021", "0.0.0.0:0", LISTEN),
            socket("10.0.0.5:15021", "10.0.0.1:50000", ESTABLISHED),
            socket("10.0.0.5:41000", "10.96.0.9:5432", ESTABLISHED),
            socket("127.0.0.1:15001", "10.0.0.5:41000", ESTABLISHED),
        ];
        let ours = now[3].local;
        assert_eq!(onward(&[to_istiod()], &now, ours), Onward::None);
        now.push(socket("10.0.0.5:42000", "10.0.1.9:5432", SYN_SENT));
        assert_eq!(onward(&[to_istiod()], &now, ours), Onward::Connecting);
        now[5].state = ESTABLISHED;
        assert_eq!(onward(&[to_istiod()], &now, ours), Onward::Open);
        now[5].remote.set_port(TUNNEL_PORT);
        assert_eq!(onward(&[to_istiod()], &now, ours), Onward::None);
    }

    #[test]
    fn a_port_is_reached_once_the_onward_connection_has_lasted() {
        let mut watch = Watch::default();
        let waiting = steps(&mut watch, &[(Onward::Connecting, 50), (Onward::Connecting, 9000), (Onward::Open, 9100)]);
        assert_eq!(waiting, [Step::Wait, Step::Wait, Step::Wait]);
        assert!(watch.closed(Duration::from_millis(9200)).is_err());
        assert_eq!(steps(&mut watch, &[(Onward::Open, 10_100)]), [Step::Reached]);
    }

    #[test]
    fn a_proxy_that_waits_for_a_request_gets_one_and_is_judged_by_its_reply() {
        let mut watch = Watch::default();
        let seen = [(Onward::None, 50), (Onward::None, 1500), (Onward::None, 1550)];
        assert_eq!(steps(&mut watch, &seen), [Step::Wait, Step::Prod, Step::Wait]);
        assert!(watch.closed(Duration::from_secs(2)).is_ok() && watch.closed(Duration::from_secs(10)).is_err());
        assert!(watch.replied("HTTP/1.1 503 Service Unavailable\r\n\r\nno healthy upstream").is_err());
        assert!(watch.replied("HTTP/1.1 502 Bad Gateway\r\n\r\nreset reason: protocol error").is_ok());
        assert!(watch.replied("HTTP/1.1 405 Method Not Allowed\r\n\r\n").is_ok());
    }
}
