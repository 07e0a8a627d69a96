//! Looks for the failures in which the coordinator does nothing and seems well, and reports them as faults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::Client;
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::http::HandshakeResults;
use super::in_cluster::IstioOptions;
use crate::cluster::index::SharedIndex;
use crate::cluster::istio::filters;
use crate::cluster::{US, probe};
use crate::drain::faults::FaultKind;
use crate::drain::model::Name;
use crate::store::keeper::{Keeper, now};

const CHECK_EVERY: Duration = Duration::from_secs(10);
/// While a check fails, so that a fault ends soon after its cause.
const RECHECK_EVERY: Duration = Duration::from_secs(2);
/// An install or an upgrade fails some checks for less than this.
const TOLERATED_FOR: Duration = Duration::from_secs(15);
const API_TIMEOUT: Duration = Duration::from_secs(10);

pub struct SelfCheck {
    pub client: Client,
    pub index: SharedIndex,
    pub keeper: Keeper,
    pub istio: Option<IstioOptions>,
    pub has_roots: watch::Receiver<bool>,
    /// Of the port for the mesh's proxies.
    pub handshakes: HandshakeResults,
}

/// The proxies that should have our filters. Each that does checks this replica's health, and so stays connected.
#[derive(Default)]
struct Proxies {
    connected: usize,
    unconnected: Vec<Name>,
    is_any_refused: bool,
}

impl SelfCheck {
    pub async fn run(self, registry: Arc<Mutex<Registry>>) -> anyhow::Result<()> {
        let gauges = Family::<[(&str, &str); 1], Gauge>::default();
        let help: &str =
            "The mesh's proxies that should have drainkeeper's filters, by whether they reach this replica";
        registry.lock().register("proxies", help, gauges.clone());
        let (mut failing_since, mut named) = (BTreeMap::<FaultKind, Instant>::new(), None);
        let started = Instant::now();
        loop {
            let proxies: Proxies = self.proxies();
            gauges.get_or_create(&[("connected", "true")]).set(proxies.connected as i64);
            gauges.get_or_create(&[("connected", "false")]).set(proxies.unconnected.len() as i64);
            let first: Option<Name> =
                proxies.unconnected.first().filter(|_| started.elapsed() > TOLERATED_FOR).cloned();
            if let Some(pod) = first.as_ref().filter(|_| first != named) {
                tracing::warn!(%pod, all = proxies.unconnected.len(), "a proxy is not connected, and so pins nothing");
            }
            named = first;

            for (kind, fails) in self.check(&proxies).await {
                match fails {
                    Some(true) => drop(failing_since.entry(kind).or_insert_with(Instant::now)),
                    Some(false) => drop(failing_since.remove(&kind)),
                    None => continue,
                }
                let is_present: bool = failing_since.get(&kind).is_some_and(|at| at.elapsed() >= TOLERATED_FOR);
                self.keeper.update(|fleet, _| fleet.set_fault(kind, is_present));
            }
            sleep(if failing_since.is_empty() { CHECK_EVERY } else { RECHECK_EVERY }).await;
        }
    }

    /// Whether each check fails. `None` where the API server did not say.
    async fn check(&self, proxies: &Proxies) -> [(FaultKind, Option<bool>); 4] {
        let has_roots: bool = *self.has_roots.borrow();
        let has_mesh: bool = self.istio.is_some() && self.index.read().has_istiod();
        let lacks_filters = async {
            let Some(istio) = self.istio.as_ref().filter(|_| has_roots) else { return Some(false) };
            let existing = timeout(API_TIMEOUT, filters::existing(&self.client)).await.ok()?.ok()?;
            Some(filters::missing(istio.filter_namespaces(), &existing).next().is_some())
        };
        let answer = timeout(API_TIMEOUT, probe::ask(&self.client, self.client.default_namespace(), US))
            .await
            .ok()
            .and_then(Result::ok);
        [
            (FaultKind::WebhookUnreachable, answer.map(|served| served.is_none())),
            (FaultKind::NoMeshRoots, Some(has_mesh && !has_roots)),
            (FaultKind::NoFilters, lacks_filters.await),
            (FaultKind::HandshakesRefused, Some(proxies.is_any_refused)),
        ]
    }

    fn proxies(&self) -> Proxies {
        let Some(istio) = &self.istio else { return Proxies::default() };
        let (connected, refused) = (self.handshakes.connected(), self.handshakes.failed_lately());
        let (index, settled_by, mut proxies) = (self.index.read(), now() - TOLERATED_FOR, Proxies::default());
        let meshed = index.pods().filter(|pod| pod.has_proxy && pod.ready && pod.deletion.is_none());
        for pod in meshed.filter(|pod| istio.namespaces.is_empty() || istio.namespaces.contains(&pod.name.namespace)) {
            if pod.ips.iter().any(|ip| connected.contains(ip)) {
                proxies.connected += 1;
            } else if pod.started.is_some_and(|started| started < settled_by) {
                proxies.unconnected.push(pod.name.clone());
                proxies.is_any_refused |= pod.ips.iter().any(|ip| refused.contains(ip));
            }
        }
        proxies
    }
}
