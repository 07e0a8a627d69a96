//! A pod's startup annotations.

use std::net::Ipv6Addr;
use std::time::Duration;

use http::Uri;
use serde_json::Value;

use crate::cluster::inject::raw::annotation;
use crate::cluster::plan::Target;
use crate::session::settings::excerpt;
use crate::session::time::parse_duration;

pub const WAIT_FOR: &str = "drainkeeper.io/wait-for";
pub const POST_START: &str = "drainkeeper.io/post-start";
const WAIT_TIMEOUT: &str = "drainkeeper.io/wait-timeout";

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_BYTES: usize = 4096;

#[derive(Debug, PartialEq)]
pub struct Settings {
    pub proxy: bool,
    /// Every target except the proxy, whose address is known only once it has been injected.
    pub targets: Vec<Target>,
    pub timeout: Duration,
    pub detach: bool,
}

impl Settings {
    /// Reads the annotations. An invalid value is skipped, and returned as a message with its cause and fix.
    pub fn read(pod: &Value) -> (Self, Vec<String>) {
        let mut settings = Self { proxy: false, targets: Vec::new(), timeout: DEFAULT_TIMEOUT, detach: false };
        let mut problems = Vec::new();
        for key in [WAIT_FOR, WAIT_TIMEOUT, POST_START] {
            let Some(value) = annotation(pod, key) else { continue };
            let mut note = |text: &str, result: Result<(), String>| {
                problems.extend(result.err().map(|cause| format!("annotation {key}: {} {cause}", excerpt(text))));
            };
            match key {
                _ if value.len() > MAX_BYTES => {
                    note(value, Err(format!("is longer than {MAX_BYTES} bytes; shorten it")))
                }
                WAIT_TIMEOUT => note(value, timeout(value).map(|timeout| settings.timeout = timeout)),
                POST_START => note(value, detaches(value).map(|detach| settings.detach = detach)),
                _ => {
                    let items = value.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
                    items.for_each(|item| note(item, settings.add(item).map_err(Into::into)));
                }
            }
        }
        (settings, problems)
    }

    pub fn waits(&self) -> bool {
        self.proxy || !self.targets.is_empty()
    }

    fn add(&mut self, item: &str) -> Result<(), &'static str> {
        let lower = item.to_ascii_lowercase();
        let (kind, rest) = lower.split_once(':').unwrap_or((&lower, ""));
        let rest = rest.trim().trim_start_matches("//");
        let target = match kind.trim() {
            "proxy" if rest.is_empty() => {
                self.proxy = true;
                return Ok(());
            }
            "dns" if is_name(rest) => Target::Dns(rest.into()),
            "dns" => return Err("has no valid name; write dns:NAME, such as dns:db.shop.svc"),
            "tcp" => tcp(rest).ok_or("has no valid host and port; write tcp:HOST:PORT, such as tcp:db:5432")?,
            "http" | "https" => {
                url(item).ok_or("is not a URL without a user; write one such as http://api:8080/ready")?
            }
            _ => return Err("is not a target; write proxy, dns:NAME, tcp:HOST:PORT or http://URL, parted by commas"),
        };
        if !self.targets.contains(&target) {
            self.targets.push(target);
        }
        Ok(())
    }
}

fn timeout(value: &str) -> Result<Duration, String> {
    let timeout = Some(parse_duration(value)?).filter(|timeout| timeout.as_secs() > 0);
    timeout.ok_or_else(|| "leaves no time to wait; write 1s or more".into())
}

fn detaches(value: &str) -> Result<bool, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "detach" => Ok(true),
        "block" => Ok(false),
        _ => Err("is not a way to run a postStart; write detach, or block for the kubelet's own".into()),
    }
}

fn tcp(text: &str) -> Option<Target> {
    let (host, port) = text.rsplit_once(':')?;
    Some(Target::Tcp(self::host(host.trim())?.into(), port.trim().parse().ok().filter(|port| *port > 0)?))
}

fn url(text: &str) -> Option<Target> {
    let url: Uri = text.parse().ok()?;
    let (authority, host) = (url.authority()?.as_str(), url.host()?);
    // `Uri` treats a non-numeric port as no port, so compare the whole authority.
    let plain =
        authority == host || url.port_u16().is_some_and(|port| port > 0 && authority == format!("{host}:{port}"));
    self::host(host).filter(|_| plain && url.scheme().is_some()).map(|_| Target::Url(url.to_string()))
}

/// A name, an IPv4 address, or an IPv6 address in brackets.
fn host(text: &str) -> Option<&str> {
    match text.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').filter(|ip| ip.parse::<Ipv6Addr>().is_ok()),
        None => is_name(text).then_some(text),
    }
}

fn is_name(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    text.len() <= 254 && text.strip_suffix('.').unwrap_or(text).split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(annotations: Value) -> (Settings, Vec<String>) {
        Settings::read(&json!({ "metadata": { "annotations": annotations } }))
    }

    #[test]
    fn annotations_are_read_as_people_type_them() {
        let wait_for = " Proxy, DNS: DB.shop.svc.\r\ntcp://db:5432 ,tcp:db:5432,tcp:[::1]:80\nHTTP://api/Ready?a=$(B),";
        let (settings, problems) = read(json!({ WAIT_FOR: wait_for, WAIT_TIMEOUT: "90", POST_START: "Detach\r\n" }));
        assert_eq!(problems, [""; 0]);
        assert_eq!((settings.proxy, settings.timeout.as_secs(), settings.detach), (true, 90, true));
        let targets: Vec<String> = settings.targets.iter().map(Target::to_string).collect();
        assert_eq!(targets, ["dns:db.shop.svc.", "tcp:db:5432", "tcp:[::1]:80", "http://api/Ready?a=$(B)"]);
    }

    #[test]
    fn a_slip_is_named_and_the_rest_still_counts() {
        for (key, value, fix) in [
            (WAIT_FOR, "proxy, db:5432", "write proxy, dns:NAME"),
            (WAIT_FOR, "proxy, proxy dns:db", "parted by commas"),
            (WAIT_FOR, "proxy, dns:a..b", "write dns:NAME"),
            (WAIT_FOR, "proxy, tcp:db", "write tcp:HOST:PORT"),
            (WAIT_FOR, "proxy, tcp:db:65536", "write tcp:HOST:PORT"),
            (WAIT_FOR, "proxy, http://api:port/", "is not a URL"),
            (WAIT_FOR, "proxy, http://me:secret@api/", "without a user"),
            (WAIT_FOR, "proxy, http://api/\u{1b}[2J", "\\u{1b}[2J\" is not a URL"),
            (WAIT_TIMEOUT, "soon", "is not a duration"),
            (WAIT_TIMEOUT, "0", "write 1s or more"),
            (POST_START, "async", "write detach"),
            (POST_START, &"x".repeat(5000), "longer than 4096 bytes"),
        ] {
            let mut annotations = json!({ WAIT_FOR: "proxy" });
            annotations[key] = value.into();
            let (settings, problems) = read(annotations);
            assert_eq!(settings, Settings { proxy: true, targets: vec![], timeout: DEFAULT_TIMEOUT, detach: false });
            assert!(problems.len() == 1 && problems[0].contains(key) && problems[0].contains(fix), "{problems:?}");
        }
    }
}
