//! `drainkeeper demo`: one drain behind real Envoy, with ring hash alone and then with drainkeeper.

mod backend;
mod proxy;
mod traffic;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde_json::json;

use self::backend::{Backend, SESSION_HEADER};
use self::proxy::Proxy;
use self::traffic::{Tally, Traffic};
use super::progress::Progress;
use super::{envoy_binary, render, say};
use crate::drain::fleet::Policy;
use crate::envoy::bootstrap::bootstrap;
use crate::server::proto::PodRequest;
use crate::server::proto::drain::Phase;
use crate::server::proto::drains_client::DrainsClient;
use crate::server::tasks::interrupted;
use crate::server::{Store, standalone};
use crate::store::keeper::now;

const BACKENDS: usize = 4;
const SESSIONS: usize = 200;

pub async fn run() -> anyhow::Result<()> {
    let stop = interrupted()?;
    let dir = tempfile::Builder::new().prefix("drainkeeper-demo-").tempdir()?;
    // No other cleanup is needed: dropping the demo's future ends Envoy, and everything else runs in this process.
    tokio::select! {
        biased;
        () = stop => bail!("interrupted"),
        result = compare(dir.path()) => result,
    }
}

async fn compare(dir: &Path) -> anyhow::Result<()> {
    let envoy = envoy_binary::find().await?;
    say(format_args!(
        "{SESSIONS} sessions on {BACKENDS} backends, each of which knows only its own. chat-0 is drained under traffic."
    ))?;
    say("\n1. Envoy with ring hash")?;
    let plain = with_ring_hash(&envoy, dir).await?;
    say("\n2. The same Envoy with drainkeeper")?;
    let kept = with_drainkeeper(&envoy, dir).await?;
    let row = |name: &str, tally: &Tally| {
        [
            name.into(),
            format!("{} of {SESSIONS}", tally.broken),
            format!("{} of {}", tally.late_on_drained, tally.late),
            tally.requests.to_string(),
        ]
    };
    let rows = [row("ring hash", &plain), row("drainkeeper", &kept)];
    say(format_args!("\n{}", render::table(["", "SESSIONS BROKEN", "NEW SESSIONS ON chat-0", "REQUESTS"], rows)))?;
    ensure!(kept.broken == 0 && kept.late_on_drained == 0, "drainkeeper did not keep its promise; please report this");
    Ok(())
}

async fn with_ring_hash(envoy: &Path, dir: &Path) -> anyhow::Result<Tally> {
    let (backends, listen) = (Backend::start(BACKENDS).await?, proxy::free_address()?);
    let endpoints = dir.join("endpoints.json");
    proxy::write_endpoints(&endpoints, &backends)?;
    let _proxy = Proxy::start(envoy, dir, &proxy::ring_hash(listen, &endpoints), listen).await?;
    let traffic = Traffic::start(listen, SESSIONS).await?;
    proxy::write_endpoints(&endpoints, &backends[1..])?;
    say(format_args!(
        "chat-0 leaves the ring with {} sessions on it, as a terminating pod does",
        backends[0].sessions()
    ))?;
    tokio::time::sleep(Duration::from_millis(750)).await;
    traffic.finish().await
}

async fn with_drainkeeper(envoy: &Path, dir: &Path) -> anyhow::Result<Tally> {
    let (backends, listen) = (Backend::start(BACKENDS).await?, proxy::free_address()?);
    let endpoints: Vec<_> =
        backends.iter().map(|backend| json!({ "name": backend.name, "address": backend.address })).collect();
    let session = format!("header:{SESSION_HEADER}");
    let service = json!({ "name": "chat", "listen": listen, "session": session, "ended-by": "DELETE /session", "endpoints": endpoints });
    let file = dir.join("services.yaml");
    std::fs::write(&file, json!({ "services": [service] }).to_string())?;
    let server = standalone::start(
        &file,
        ([127, 0, 0, 1], 0).into(),
        Store::Memory,
        Policy { cache: true, ..Policy::default() },
    )
    .await?;
    let coordinator = [(server.address.ip().to_string(), server.address.port())];
    let _proxy = Proxy::start(envoy, dir, &bootstrap(&coordinator, None), listen).await?;

    let traffic = Traffic::start(listen, SESSIONS).await?;
    let mut api = DrainsClient::connect(format!("http://{}", server.address)).await?;
    let pod = PodRequest { pod: backends[0].name.clone(), ..Default::default() };
    api.start_drain(pod.clone()).await?;
    let follow = async {
        let (mut progress, started) = (Progress::new(), Instant::now());
        loop {
            let drain = api.get_drain(pod.clone()).await?.into_inner();
            progress.show(std::slice::from_ref(&drain), now())?;
            if drain.phase() != Phase::Draining {
                backends[0].stop();
                return Ok(());
            }
            ensure!(started.elapsed() < Duration::from_secs(60), "chat-0 was not released");
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let (tally, ()) = tokio::try_join!(traffic.finish(), follow).context("the drain")?;
    Ok(tally)
}
