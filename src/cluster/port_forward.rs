//! HTTP calls through a port-forward, for endpoints that answer only on a pod's loopback address.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, HOST};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::Portforwarder;
use tokio::io::DuplexStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::plain;

/// How long the kubelet gets to say why a connection ended.
const EXPLANATION: Duration = Duration::from_secs(1);

/// Closes the port-forward when dropped, which `Portforwarder` does not do itself.
struct Forward(Portforwarder);

impl Drop for Forward {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct Call<'a> {
    pub method: Method,
    pub port: u16,
    pub path: &'a str,
    /// `None` leaves the body unread.
    pub max_body_bytes: Option<usize>,
    pub timeout: Duration,
}

/// Returns the body, if the answer is a success.
pub async fn send(pods: &Api<Pod>, pod: &str, endpoint: &Call<'_>) -> anyhow::Result<Bytes> {
    let ask = async {
        let mut forward =
            Forward(pods.portforward(pod, &[endpoint.port]).await.map_err(plain).context("port-forward")?);
        let stream = forward.0.take_stream(endpoint.port).context("the port-forward has no stream")?;
        let complaint = forward.0.take_error(endpoint.port).context("the port-forward has no error channel")?;
        let mut call = std::pin::pin!(call(stream, endpoint));
        let mut complaint = std::pin::pin!(complaint);
        let (response, complaint) = tokio::select! {
            biased;
            response = &mut call => match response {
                Ok(response) => (Ok(response), None),
                Err(error) => (Err(error), timeout(EXPLANATION, complaint).await.ok().flatten()),
            },
            // A sidecar that exits as it answers may reset the connection right after the answer, so still read it.
            complaint = &mut complaint => (timeout(EXPLANATION, call).await.unwrap_or_else(|late| Err(late.into())), complaint),
        };
        let response = response.map_err(|error| match complaint {
            Some(text) if text.contains("refused") => anyhow!("nothing listens there"),
            Some(text) => anyhow!(text),
            None => error,
        })?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(response.into_body())
    };
    timeout(endpoint.timeout, ask).await.context("no answer")?
}

async fn call(stream: DuplexStream, endpoint: &Call<'_>) -> anyhow::Result<Response<Bytes>> {
    let request = Request::builder().method(&endpoint.method).uri(endpoint.path);
    let request = request.header(HOST, format!("localhost:{}", endpoint.port)).header(CONTENT_LENGTH, 0);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = sender.send_request(request.body(String::new())?).await?.into_parts();
    let body: Bytes = match endpoint.max_body_bytes {
        Some(limit) => Limited::new(body, limit).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes(),
        None => Bytes::new(),
    };
    Ok(Response::from_parts(head, body))
}
