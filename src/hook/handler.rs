//! Runs a container's own lifecycle handler as the kubelet would.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::header::{HOST, LOCATION, USER_AGENT};
use http::{HeaderName, Request, Response, Uri};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::process::Command;

use super::http::{any_server, resolve, send};
use crate::cluster::plan::{Handler, HttpGet, authority};

const MAX_REDIRECTS: usize = 10;
const NOT_IN_A_URL: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub async fn run(handler: Option<Handler>, pod_ip: Option<IpAddr>) -> anyhow::Result<()> {
    match handler {
        None => {}
        Some(Handler::Sleep(seconds)) => tokio::time::sleep(Duration::from_secs(seconds)).await,
        Some(Handler::Exec(command)) => {
            let (program, args) = command.split_first().context("the container's own preStop has no command")?;
            let status = Command::new(program).args(args).kill_on_drop(true).status().await;
            let status = status.with_context(|| format!("the container's own preStop: {program:?}"))?;
            ensure!(status.success(), "the container's own preStop ended with {status}");
        }
        Some(Handler::HttpGet(action)) => _ = get(&action, pod_ip).await.context("the container's own preStop")?,
    }
    Ok(())
}

/// Returns `host`, or else the pod's own address, which is the kubelet's default.
pub fn host_or_pod(host: Option<&str>, pod_ip: Option<IpAddr>) -> String {
    host.map_or_else(|| pod_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string(), str::to_owned)
}

pub fn url(action: &HttpGet, pod_ip: Option<IpAddr>) -> anyhow::Result<Uri> {
    let authority = authority(&host_or_pod(action.host.as_deref(), pod_ip), action.port);
    let path = utf8_percent_encode(action.path.trim_start_matches('/'), NOT_IN_A_URL);
    Ok(format!("{}://{authority}/{path}", if action.https { "https" } else { "http" }).parse()?)
}

/// A GET, and where to send it.
pub struct Call<'a> {
    pub host: &'a str,
    pub port: u16,
    pub https: bool,
    pub request: Request<String>,
}

impl<'a> Call<'a> {
    pub fn new(url: &'a Uri, headers: &[(String, String)], agent: &str) -> anyhow::Result<Self> {
        let (https, authority) = (url.scheme_str() == Some("https"), url.authority().context("the URL has no host")?);
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut request = Request::get(format!("{}{query}", url.path())).body(String::new())?;
        for (name, value) in headers {
            request.headers_mut().append(name.parse::<HeaderName>()?, value.parse()?);
        }
        request.headers_mut().entry(HOST).or_insert(authority.as_str().parse()?);
        request.headers_mut().entry(USER_AGENT).or_insert(agent.parse()?);
        let port = authority.port_u16().unwrap_or(if https { 443 } else { 80 });
        Ok(Self { host: authority.host().trim_matches(['[', ']']), port, https, request })
    }
}

/// Sends the GET as the kubelet would: any status is an answer, redirects are followed, and no certificate is checked.
pub async fn get(action: &HttpGet, pod_ip: Option<IpAddr>) -> anyhow::Result<Response<Vec<u8>>> {
    let mut url = url(action, pod_ip)?;
    for _ in 0..=MAX_REDIRECTS {
        let Call { host, port, https, request } = Call::new(&url, &action.headers, "kube-lifecycle/drainkeeper")?;
        let response =
            send((resolve(host).await?[0], port).into(), https.then(|| (any_server(), host)), request).await?;
        let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
        url = match location.map(|location| location.to_str()).transpose()? {
            None => return Ok(response),
            Some(absolute) if absolute.contains("://") => absolute.parse()?,
            Some(path) => {
                let base = if path.starts_with('/') { "" } else { &url.path()[..=url.path().rfind('/').unwrap_or(0)] };
                let authority = url.authority().map_or("", |authority| authority.as_str());
                format!("{}://{authority}{base}{path}", url.scheme_str().unwrap_or("http")).parse()?
            }
        };
    }
    bail!("more than {MAX_REDIRECTS} redirects")
}
