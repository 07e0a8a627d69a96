//! Answers a proxy's questions about each request. One gRPC stream follows one request to its end.

mod call;
mod messages;
mod passing_on;
mod waypoint;

use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http::{Request, StatusCode};
use hyper::body::Incoming;

use self::call::Call;
pub(super) use self::messages::text;
use super::chain::STAMP_HEADER;
use super::framing;
use super::waypoint::CLUSTER_FIELD;
use crate::drain::faults::FaultKind;
use crate::session::time::Time;
use crate::store::keeper::Keeper;
use crate::timing::{LAG_PROBE, STALL};

pub const METHOD: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";

/// Who calls on a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proxies {
    /// Their bootstrap has them report their load.
    Plain,
    Mesh,
}

#[derive(Clone)]
pub struct Processor {
    pub keeper: Keeper,
    pub proxies: Proxies,
}

impl Processor {
    /// Takes one call to [`METHOD`].
    pub async fn process(self, body: Incoming) -> Response {
        self.process_request(Request::new(body)).await
    }

    /// Records a gap whenever the thread that runs this is so far behind that proxies may have given up on its calls.
    /// The keeper cannot see that, since other threads keep it busy.
    pub(crate) async fn watch_for_lag(self) {
        loop {
            let since = self.keeper.now();
            tokio::time::sleep(LAG_PROBE).await;
            if self.keeper.now() > since + LAG_PROBE + STALL {
                note_stall(&self.keeper, since);
            }
        }
    }

    pub(crate) async fn process_request(self, request: Request<Incoming>) -> Response {
        let stamp = request.headers().get(STAMP_HEADER).and_then(|field| field.to_str().ok()?.parse().ok());
        let cluster = request.headers().get(CLUSTER_FIELD).map(|field| text(field.as_bytes().into()));
        let mut call = Call::new(self.keeper, self.proxies, stamp, cluster, request.into_body());
        // Our headers wait for the first answer, since Envoy tries another replica only until it has them.
        let first = call.next_answer().await;
        if call.is_passed_on() {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        let rest = stream::unfold((first.is_some() && call.goes_on()).then(|| Box::new(call)), |call| async move {
            let mut call = call?;
            Some((call.next_answer().await?, call.goes_on().then_some(call)))
        });
        framing::respond(stream::iter(first).chain(rest))
    }
}

/// Proxies may have given up on this replica from `since` until now.
fn note_stall(keeper: &Keeper, since: Time) {
    keeper.update(|fleet, now| {
        fleet.note_gap(since, now.rounded_up_to_second());
        fleet.note_fault(FaultKind::Stalled, now);
    });
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::drain::fleet::Policy;

    #[tokio::test]
    async fn a_thread_that_falls_behind_while_the_others_run_is_a_gap() {
        let keeper = Keeper::in_memory(Policy::default());
        tokio::spawn(Processor { keeper: keeper.clone(), proxies: Proxies::Mesh }.watch_for_lag());
        tokio::task::yield_now().await;
        let gaps = || keeper.read(|fleet, _| fleet.counters().gaps);
        for _ in 0..20 {
            std::thread::sleep(Duration::from_millis(100));
            keeper.tick();
        }
        let before = gaps();
        tokio::time::sleep(LAG_PROBE).await;
        assert!(gaps() > before);
    }
}
