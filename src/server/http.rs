//! Serves HTTP/1.1 and HTTP/2 on one port, with or without TLS, and within the port's limits.

mod handshakes;
mod limits;
mod port;
mod quota;
mod requests;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::available_parallelism;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use futures::FutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, LocalPoolHandle};

pub use self::handshakes::HandshakeResults;
use self::limits::MAX_HEADER_BYTES;
pub use self::limits::{Limits, raise_open_files};
use self::port::Refusal;
pub use self::port::{Port, PortMetrics};
use self::quota::{Excess, Permit};
pub use self::requests::peer_address;
use self::requests::{Connection, Handler};
use super::sparingly::Sparingly;
use crate::envoy::ext_proc::Processor;

/// The most threads that serve proxies. More would only wait for the fleet's lock.
const MAX_THREADS: usize = 8;
/// hyper stops reading a request's headers here. It is above our own limit so that we see, and count, most refusals.
const HEADER_BUFFER_BYTES: usize = 2 * MAX_HEADER_BYTES;
/// What an HTTP/2 caller that is not a proxy can make us buffer: on each connection, and for each response.
const HTTP2_BUFFER_BYTES: u32 = 64 << 10;

/// The TLS settings of the moment. While there are none, connections are closed.
pub type Tls = watch::Receiver<Option<Arc<ServerConfig>>>;

pub async fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}; stop what is using it, or give another {flag}"))
}

/// What a port serves.
#[derive(Clone)]
pub struct Site {
    pub router: Router,
    /// The ext_proc service, on a port for proxies. It bypasses the router, since it is called for each of their
    /// requests.
    pub processor: Option<Processor>,
}

impl From<Router> for Site {
    fn from(router: Router) -> Self {
        Self { router, processor: None }
    }
}

impl Site {
    /// Records a gap if the whole port is full, since a refused proxy routes without the coordinator. A peer that only
    /// exceeds its own share causes no gap, or any one pod could hold every drain.
    fn note_excess(&self, port: &Port, excess: Excess) {
        if let (Excess::Total, Some(processor)) = (excess, &self.processor) {
            port.gaps.run(|| processor.keeper.update(|fleet, now| fleet.note_gap(now, now)));
        }
    }
}

/// Serves `site`. Once `closing` is cancelled, it takes no new connection or request, and finishes the open ones.
pub async fn serve(
    listener: TcpListener,
    port: Port,
    tls: Option<Tls>,
    site: Site,
    closing: CancellationToken,
) -> anyhow::Result<()> {
    // A proxy's connection stays on one thread with all its streams. Their answers then share a write and wake no other
    // thread, which halves the CPU cost of an ext_proc call.
    let threads = available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let threads = site.processor.is_some().then(|| LocalPoolHandle::new(threads));
    let mut lag_probes = Vec::new();
    if let Some((threads, processor)) = threads.as_ref().zip(site.processor.as_ref()) {
        for (index, processor) in std::iter::repeat_n(processor.clone(), threads.num_threads()).enumerate() {
            lag_probes.push(AbortOnDropHandle::new(threads.spawn_pinned_by_idx(|| processor.watch_for_lag(), index)));
        }
    }
    let (port, mut connections) = (Arc::new(port), JoinSet::new());
    let errors = Sparingly::default();
    while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
        let (stream, peer) = match accepted.and_then(|(stream, peer)| Ok((stream.into_std()?, peer.ip()))) {
            Ok((stream, peer)) => (stream, peer.to_canonical()),
            Err(error) => {
                errors.run(|| tracing::warn!(port = port.limits.name, "cannot accept a connection: {error}"));
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        while connections.try_join_next().is_some() {}
        let config = tls.as_ref().and_then(|tls| tls.borrow().clone());
        if tls.is_some() && config.is_none() {
            continue;
        }
        let (permit, handshake_to_do) = match admit(&port, peer, config) {
            Ok(admitted) => admitted,
            Err((refusal, excess)) => {
                port.record(peer, refusal);
                site.note_excess(&port, excess);
                continue;
            }
        };
        let connection = Connection { port: port.clone(), site: site.clone(), peer, has_sent_a_request: false.into() };
        let (open, closing) = (port.open.clone(), closing.clone());
        let work = async move {
            open.inc();
            handshake(stream, handshake_to_do, connection.into(), closing).await;
            drop(permit);
            open.dec();
        };
        match &threads {
            Some(threads) => connections.spawn(AbortOnDropHandle::new(threads.spawn_pinned(|| work)).map(drop)),
            None => connections.spawn(work),
        };
    }
    drop(listener);
    std::future::pending().await
}

/// A TLS handshake that may go ahead.
type Handshake = (Arc<ServerConfig>, Permit);

/// Takes a new connection's part of the port's quotas.
fn admit(
    port: &Port,
    peer: IpAddr,
    tls: Option<Arc<ServerConfig>>,
) -> Result<(Permit, Option<Handshake>), (Refusal, Excess)> {
    let permit = port.connections.take_one(peer).map_err(|excess| match excess {
        Excess::Total => (Refusal::Connections, excess),
        Excess::Peer => (Refusal::PeerConnections, excess),
    })?;
    let handshake = tls.map(|config| port.handshakes.take_one(peer).map(|permit| (config, permit)));
    Ok((permit, handshake.transpose().map_err(|excess| (Refusal::Handshakes, excess))?))
}

/// Does the TLS handshake, if there is one, and then serves. The socket joins the runtime that this runs on.
async fn handshake(
    stream: std::net::TcpStream,
    tls: Option<Handshake>,
    connection: Arc<Connection>,
    closing: CancellationToken,
) {
    let Ok(stream) = TcpStream::from_std(stream) else { return };
    let _ = stream.set_nodelay(true);
    let Some((config, permit)) = tls else { return serve_connection(stream, connection, closing).await };
    let secured = timeout(connection.port.limits.deadline, TlsAcceptor::from(config).accept(stream)).await;
    drop(permit);
    match secured {
        Ok(Ok(stream)) => {
            let _secured = connection.port.results.note_success(connection.peer);
            serve_connection(stream, connection, closing).await;
        }
        // Any other error is a connection that ended, as that of a TCP probe does.
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
            tracing::debug!("TLS handshake failed: {error}");
            connection.port.results.note_failure(connection.peer);
            connection.refuse(Refusal::FailedHandshake);
        }
        Ok(Err(error)) => tracing::debug!("TLS handshake was cut: {error}"),
        Err(_) => _ = connection.refuse(Refusal::SlowHandshake),
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connection: Arc<Connection>,
    closing: CancellationToken,
) {
    let builder = builder(&connection.port.limits, connection.site.processor.is_some());
    let mut serving = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), Handler(connection.clone())));
    // hyper has no deadline for the first bytes, by which it tells the protocols apart, or for HTTP/2's first request.
    let stayed_silent = async {
        sleep(connection.port.limits.deadline).await;
        if connection.has_sent_a_request.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    };
    let ended = tokio::select! {
        biased;
        ended = serving.as_mut() => ended,
        () = closing.cancelled() => {
            serving.as_mut().graceful_shutdown();
            serving.await
        }
        () = stayed_silent => Err(connection.refuse(Refusal::SlowRequest).into()),
    };
    if let Err(error) = ended {
        if error.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_parse_too_large) {
            connection.refuse(Refusal::LargeHeaders);
        }
        tracing::debug!("a connection ended: {error}");
    }
}

fn builder(limits: &Limits, is_for_proxies: bool) -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(limits.idle).max_buf_size(HEADER_BUFFER_BYTES);
    let mut http2 = builder.http2();
    http2
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .max_concurrent_streams(limits.streams)
        .max_header_list_size(HEADER_BUFFER_BYTES as u32)
        // Pings find a proxy that has vanished, whose streams must not hold a pod, and a caller that stops in
        // mid-frame.
        .keep_alive_interval(crate::timing::PING_INTERVAL)
        .keep_alive_timeout(crate::timing::PING_TIMEOUT);
    if is_for_proxies {
        // After a pause Envoy resets its timed-out streams in a burst. Closing the connection for that, as the
        // default does, would lose track of all the others.
        http2.max_pending_accept_reset_streams(100_000).max_local_error_reset_streams(None);
    } else {
        http2.initial_connection_window_size(HTTP2_BUFFER_BYTES).max_send_buf_size(HTTP2_BUFFER_BYTES as usize);
    }
    builder
}
