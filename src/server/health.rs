//! `/healthz`, `/readyz` and `/metrics`.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tokio::sync::oneshot;

use super::http::{Limits, Port, PortMetrics, raise_open_files};
use super::metrics;
use crate::store::keeper::Keeper;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// After a scrape, the next one waits this many times as long as that scrape took. Scrapes then use at most a fifth of
/// a core, and hold the fleet's lock at most a fifth of the time, however many callers there are.
const REST_AFTER_SCRAPE: u32 = 4;
/// Caps that wait, since a scrape may have been slow only because the process was paused.
const LONGEST_REST: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Health {
    /// What the process is still waiting for. The readiness probe names them.
    pending: Arc<Mutex<BTreeSet<&'static str>>>,
    keeper: Arc<OnceLock<Keeper>>,
    /// False for a process that will never have a keeper.
    has_store: bool,
    /// The metrics that are not read off the fleet, such as those of the lifecycle modules.
    pub modules: Arc<Mutex<Registry>>,
    ports: PortMetrics,
    scrape_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Default for Health {
    fn default() -> Self {
        let mut registry = Registry::with_prefix(metrics::PREFIX);
        let (ports, modules) = (PortMetrics::register(&mut registry), Arc::new(Mutex::new(registry)));
        let (pending, keeper, scrape_turn) = Default::default();
        Self { pending, keeper, has_store: true, modules, ports, scrape_turn }
    }
}

impl Health {
    pub fn without_store() -> Self {
        Self { has_store: false, ..Self::default() }
    }

    pub fn wait_for(&self, what: &'static str) {
        self.pending.lock().insert(what);
    }

    pub fn done(&self, what: &'static str) {
        self.pending.lock().remove(what);
    }

    pub fn watch(&self, keeper: Keeper) {
        let _ = self.keeper.set(keeper);
    }

    /// A port whose connections and refusals show in the metrics.
    pub fn port(&self, limits: Limits) -> Port {
        self.ports.port(limits.within(raise_open_files()))
    }

    /// Renders the metrics, one scrape at a time, and not on the threads that answer the probes.
    async fn scrape(self) -> Option<String> {
        let (turn, (sender, page)) = (self.scrape_turn.clone().lock_owned().await, oneshot::channel());
        tokio::task::spawn_blocking(move || {
            let started = Instant::now();
            let _ = sender.send(if self.has_store {
                metrics::render(self.keeper.get(), &self.modules.lock())
            } else {
                metrics::render_only(&self.modules.lock())
            });
            std::thread::sleep(LONGEST_REST.min(started.elapsed() * REST_AFTER_SCRAPE));
            drop(turn);
        });
        page.await.ok()
    }
}

pub fn router(health: Health) -> Router {
    // Takes the lock, so that a coordinator that is stuck on it gets restarted.
    let alive = async |State(health): State<Health>| {
        health.keeper.get().map_or("starting\n", |keeper| keeper.read(|_, _| "alive\n"))
    };
    let ready =
        async |State(health): State<Health>| match Vec::from_iter(health.pending.lock().iter().copied()).join(", ") {
            pending if pending.is_empty() => (StatusCode::OK, "ready\n".into()),
            pending => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for: {pending}\n")),
        };
    let metrics = async |State(health): State<Health>| {
        health.scrape().await.map(|page| ([(CONTENT_TYPE, OPEN_METRICS)], page)).ok_or(StatusCode::SERVICE_UNAVAILABLE)
    };
    Router::new()
        .route("/healthz", get(alive))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(health)
}
