//! Checks that try once whether a URL or a probe answers.

use std::net::IpAddr;

use anyhow::{Context, anyhow, ensure};
use http::Uri;
use tokio::process::Command;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::handler::{self, Call, host_or_pod};
use super::http::{any_server, connect, status};
use crate::cluster::plan::{Check, Probe, authority};
use crate::session::time::show_duration;

/// Sends a GET to `url`. As in a kubelet probe, any status from 200 to 399 passes, and no certificate is checked.
pub async fn url(url: &Uri, headers: &[(String, String)]) -> anyhow::Result<()> {
    let Call { host, port, https, request } = Call::new(url, headers, "kube-probe/drainkeeper")?;
    let status = status(connect(host, port).await?, https.then(|| (any_server(), host)), request).await?;
    ensure!(status.is_success() || status.is_redirection(), "it answered {status}");
    Ok(())
}

/// Runs a container's own readiness probe as the kubelet would.
pub async fn probe(probe: &Probe, command: &[&str], pod_ip: Option<IpAddr>) -> anyhow::Result<()> {
    let check = async {
        match &probe.check {
            Check::Exec => {
                let (program, args) = command.split_first().context("it has no command")?;
                let status = Command::new(program).args(args).kill_on_drop(true).status().await?;
                ensure!(status.success(), "it ended with {status}");
                Ok(())
            }
            Check::HttpGet(action) => url(&handler::url(action, pod_ip)?, &action.headers).await,
            Check::Tcp { host, port } => connect(&host_or_pod(host.as_deref(), pod_ip), *port).await.map(drop),
            Check::Grpc { port, service } => grpc(&authority(&host_or_pod(None, pod_ip), *port), service).await,
        }
    };
    let result = tokio::time::timeout(probe.timeout, check).await;
    let late = |_| Err(anyhow!("no answer in {}", show_duration(probe.timeout)));
    result.unwrap_or_else(late).context("the container's own readiness probe")
}

async fn grpc(authority: &str, service: &str) -> anyhow::Result<()> {
    let channel = tonic::transport::Endpoint::from_shared(format!("http://{authority}"))?.connect().await?;
    let answer = HealthClient::new(channel).check(HealthCheckRequest { service: service.into() }).await?;
    let status = answer.get_ref().status();
    ensure!(status == ServingStatus::Serving, "it answered {}", status.as_str_name());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use axum::body::Body;
    use axum::routing::get;
    use http::StatusCode;
    use tokio::net::TcpListener;

    use super::*;
    use crate::cluster::plan::HttpGet;

    #[tokio::test]
    async fn each_kind_of_probe_passes_and_fails_as_the_kubelets_would() {
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_service_status("down", tonic_health::ServingStatus::NotServing).await;
        let router = axum::Router::new()
            .route_service("/grpc.health.v1.Health/{method}", health)
            .route("/endless", get(async || Body::from_stream(futures::stream::pending::<Result<String, String>>())))
            .route("/busy", get(async || StatusCode::SERVICE_UNAVAILABLE));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(axum::serve(listener, router).into_future());
        let unheard = tokio::net::TcpSocket::new_v4().unwrap();
        unheard.bind(([127, 0, 0, 1], 0).into()).unwrap();

        let http =
            |path: &str| Check::HttpGet(HttpGet { https: false, host: None, port, path: path.into(), headers: vec![] });
        let cases: [(Check, &[&str], Option<&str>); 9] = [
            (http("/endless"), &[], None),
            (http("/busy"), &[], Some("503")),
            (Check::Tcp { host: None, port }, &[], None),
            (Check::Tcp { host: None, port: unheard.local_addr().unwrap().port() }, &[], Some("refused")),
            (Check::Grpc { port, service: String::new() }, &[], None),
            (Check::Grpc { port, service: "down".into() }, &[], Some("NOT_SERVING")),
            (Check::Exec, &["true"], None),
            (Check::Exec, &["false"], Some("exit status: 1")),
            (Check::Exec, &["sleep", "60"], Some("no answer in 2s")),
        ];
        for (check, command, failure) in cases {
            let own = Probe { check, timeout: Duration::from_secs(2) };
            match (probe(&own, command, None).await, failure) {
                (Ok(()), None) => {}
                (Err(error), Some(cause)) if format!("{error:#}").contains(cause) => {}
                (result, _) => panic!("{own:?} {command:?}: {result:?}"),
            }
        }
    }
}
