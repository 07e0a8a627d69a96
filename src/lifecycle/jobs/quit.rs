//! Calls a sidecar's endpoint through a port-forward, since these endpoints answer on the pod's loopback address only.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use http::Request;
use http::header::{CONTENT_LENGTH, HOST};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::Portforwarder;
use tokio::io::DuplexStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::sidecars::Endpoint;
use crate::cluster::plain;

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long the kubelet gets to say why a connection ended.
const EXPLANATION: Duration = Duration::from_secs(1);

/// Closes the port-forward when dropped, which `Portforwarder` does not do itself.
struct Forward(Portforwarder);

impl Drop for Forward {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub async fn ask(pods: &Api<Pod>, pod: &str, endpoint: &Endpoint) -> anyhow::Result<()> {
    let ask = async {
        let mut forward =
            Forward(pods.portforward(pod, &[endpoint.port]).await.map_err(plain).context("port-forward")?);
        let stream = forward.0.take_stream(endpoint.port).context("the port-forward has no stream")?;
        let complaint = forward.0.take_error(endpoint.port).context("the port-forward has no error channel")?;
        let mut call = std::pin::pin!(call(stream, endpoint));
        let mut complaint = std::pin::pin!(complaint);
        let (status, complaint) = tokio::select! {
            biased;
            status = &mut call => match status {
                Ok(status) => (Ok(status), None),
                Err(error) => (Err(error), timeout(EXPLANATION, complaint).await.ok().flatten()),
            },
            // A sidecar that exits as it answers may reset the connection right after the answer, so still read it.
            complaint = &mut complaint => (timeout(EXPLANATION, call).await.unwrap_or_else(|late| Err(late.into())), complaint),
        };
        let status = status.map_err(|error| match complaint {
            Some(text) if text.contains("refused") => anyhow!("nothing listens there"),
            Some(text) => anyhow!(text),
            None => error,
        })?;
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    };
    timeout(TIMEOUT, ask).await.context("no answer")?
}

async fn call(stream: DuplexStream, endpoint: &Endpoint) -> anyhow::Result<http::StatusCode> {
    let request = Request::builder().method(&endpoint.method).uri(endpoint.path.clone());
    let request = request.header(HOST, format!("localhost:{}", endpoint.port)).header(CONTENT_LENGTH, 0);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request.body(String::new())?).await?.status())
}
