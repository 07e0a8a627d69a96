//! The hook's few HTTP calls, one connection each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme, WantsVerifier};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::protocol::{Answer, PATH, Question};
use crate::cluster::authority::provider;
use crate::cluster::plan::{Coordinator, TOKEN_DIR};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The hook's memory counts against the container's limit, so only this much of a body is kept.
const MAX_BODY_BYTES: usize = 1 << 20;

pub async fn ask(coordinator: &Coordinator, question: Question) -> anyhow::Result<Answer> {
    let token = std::fs::read_to_string(format!("{TOKEN_DIR}/token")).context("the pod's token")?;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(coordinator.authority.as_bytes())?)?;
    let tls = builder().with_root_certificates(roots).with_no_client_auth();
    let request = Request::post(PATH)
        .header(HOST, &coordinator.server_name)
        .header(CONTENT_TYPE, "application/json")
        .header(AUTHORIZATION, format!("Bearer {}", token.trim()))
        .body(serde_json::to_string(&question)?)?;
    let call = timeout(CALL_TIMEOUT, send(coordinator.address, Some((tls, &coordinator.server_name)), request));
    let response =
        call.await.unwrap_or_else(|late| Err(late.into())).with_context(|| coordinator.address.to_string())?;
    ensure!(response.status().is_success(), "{}: {}", response.status(), String::from_utf8_lossy(response.body()));
    Ok(serde_json::from_slice(response.body())?)
}

/// A call to the pod's own proxy.
pub async fn local(method: &str, port: u16, path: &str) -> anyhow::Result<()> {
    local_with(method, port, path, |_| {}).await
}

/// Like `local`, but passes the body to `read` as it arrives.
pub async fn local_with(method: &str, port: u16, path: &str, read: impl FnMut(&[u8])) -> anyhow::Result<()> {
    let call = async {
        let loopbacks = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), SocketAddr::from((Ipv6Addr::LOCALHOST, port))];
        let request = Request::builder().method(method).uri(path).header(HOST, "localhost").body(String::new())?;
        let status = exchange(TcpStream::connect(&loopbacks[..]).await?, request, Some(read)).await?.status();
        ensure!(status.is_success(), "{path}: {status}");
        Ok(())
    };
    timeout(CALL_TIMEOUT, call).await?
}

pub async fn send(
    address: SocketAddr,
    tls: Option<(ClientConfig, &str)>,
    request: Request<String>,
) -> anyhow::Result<Response<Vec<u8>>> {
    let mut body = Vec::new();
    let keep = |chunk: &[u8]| body.extend(chunk.iter().take(MAX_BODY_BYTES.saturating_sub(body.len())));
    let response = call(connect_to(address).await?, tls, request, Some(keep)).await?;
    Ok(response.map(|()| body))
}

/// Sends the request and returns the status without reading the body, which may never end.
pub async fn status(
    stream: TcpStream,
    tls: Option<(ClientConfig, &str)>,
    request: Request<String>,
) -> anyhow::Result<StatusCode> {
    Ok(call(stream, tls, request, None::<fn(&[u8])>).await?.status())
}

/// Connects to the first of the host's addresses that accepts. If none does, returns the first error.
pub async fn connect(host: &str, port: u16) -> anyhow::Result<TcpStream> {
    let mut first_error = None;
    for ip in resolve(host).await? {
        match connect_to((ip, port).into()).await {
            Ok(stream) => return Ok(stream),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    Err(first_error.unwrap_or_else(|| anyhow!("{host} has no address")))
}

async fn connect_to(address: SocketAddr) -> anyhow::Result<TcpStream> {
    let connecting = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let stream = connecting.map_err(|_| anyhow!("connecting timed out"))??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn call(
    stream: TcpStream,
    tls: Option<(ClientConfig, &str)>,
    request: Request<String>,
    read: Option<impl FnMut(&[u8])>,
) -> anyhow::Result<Response<()>> {
    let Some((config, name)) = tls else { return exchange(stream, request, read).await };
    let secured = TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(name.to_owned())?, stream).await?;
    exchange(secured, request, read).await
}

async fn exchange<S>(
    stream: S,
    request: Request<String>,
    mut read: Option<impl FnMut(&[u8])>,
) -> anyhow::Result<Response<()>>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, mut body) = sender.send_request(request).await?.into_parts();
    while let Some(read) = &mut read
        && let Some(frame) = body.frame().await
    {
        if let Some(chunk) = frame?.data_ref() {
            read(chunk);
        }
    }
    Ok(Response::from_parts(head, ()))
}

/// Resolves `host` without glibc, whose name service would load libraries from the application's image into this static
/// program.
pub async fn resolve(host: &str) -> anyhow::Result<Vec<IpAddr>> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![ip]);
    }
    if host == "localhost" {
        return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    let found: Vec<IpAddr> = match hickory_resolver::Resolver::builder_tokio()?.build()?.lookup_ip(host).await {
        Err(error) if error.is_no_records_found() => Vec::new(),
        other => other.with_context(|| format!("looking up {host}"))?.iter().collect(),
    };
    ensure!(!found.is_empty(), "{host} has no address");
    Ok(found)
}

/// For the application's own HTTPS preStop, whose certificate the kubelet does not check either.
pub fn any_server() -> ClientConfig {
    builder().dangerous().with_custom_certificate_verifier(Arc::new(AnyServer)).with_no_client_auth()
}

fn builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().expect("ring supports them")
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
