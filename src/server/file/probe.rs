//! Probes the endpoints of the services file, so that no session stays pinned to one that has stopped. There is no
//! kubelet to report that.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use tokio::net::TcpStream;

use crate::drain::model::Health;
use crate::session::id::PodUid;
use crate::store::keeper::Keeper;

const EVERY: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 256;

pub async fn run(keeper: Keeper) -> anyhow::Result<()> {
    // A refused connection counts only if the endpoint once accepted one, since this host's loopback may not be
    // Envoy's.
    let mut reached: HashSet<PodUid> = HashSet::new();
    loop {
        let targets: Vec<(PodUid, SocketAddr)> = keeper.read(|fleet, _| {
            reached.retain(|uid| fleet.pod(uid).is_some());
            let specs = fleet.pods().map(|pod| pod.spec());
            specs
                .filter_map(|spec| Some((spec.uid.clone(), *spec.services.values().next()?.addresses.get(&0)?)))
                .collect()
        });
        let probe =
            |(uid, address)| async move { (uid, tokio::time::timeout(EVERY, TcpStream::connect(address)).await) };
        let mut results = futures::stream::iter(targets).map(probe).buffer_unordered(AT_ONCE);
        while let Some((uid, result)) = results.next().await {
            let health = match result {
                Ok(Ok(_)) => Health::Ready,
                Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused && reached.contains(&uid) => {
                    Health::Down
                }
                _ => continue,
            };
            keeper.update(|fleet, now| fleet.set_health(&uid, health, now));
            reached.insert(uid);
        }
        tokio::time::sleep(EVERY).await;
    }
}
