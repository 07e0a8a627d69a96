//! Bounds the calls that a caller can make us send to the API server: reviews of its token, and of its rights.
//!
//! A failed review costs the caller far more of its budget than a successful one. So callers with good tokens are only
//! queued and never refused, even when a thousand pods drain at once.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::sparingly::Sparingly;

const REVIEWS_AT_ONCE: usize = 16;
/// The time limit of a review, including its wait in the queue.
const PATIENCE: Duration = Duration::from_secs(10);
/// Both bursts are above [`REVIEWS_AT_ONCE`], since a review is charged as a failure until it has succeeded.
const EACH_CALLER: Rate = Rate { every: Duration::from_secs(1), burst: 30 };
const ALL_CALLERS: Rate = Rate { every: Duration::from_millis(50), burst: 100 };
const SUCCESSES_PER_FAILURE: u32 = 200;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("too many reviews of tokens or rights have failed lately; try again in a moment")]
    Throttled,
    #[error("the API server did not answer within {PATIENCE:?}")]
    TimedOut,
    #[error(transparent)]
    Api(#[from] kube::Error),
}

/// Makes the throttles, and holds their metric.
#[derive(Clone, Default)]
pub struct Throttles(Family<Vec<(&'static str, &'static str)>, Counter>);

impl Throttles {
    pub fn register(registry: &mut Registry) -> Self {
        let (throttles, help) = (Self::default(), "Reviews of tokens and rights that were not sent to the API server");
        registry.register("reviews_throttled", help, throttles.0.clone());
        throttles
    }

    /// A throttle with an overall budget besides each caller's, for callers who can take any number of names.
    pub fn shared(&self, queue: &'static str) -> Throttle {
        self.throttle(queue, Some(Debt::default()))
    }

    /// A throttle with only a budget for each caller, so that no caller can get another refused. Use it for callers who
    /// cannot take another's name or make up a new one.
    pub fn separate(&self, queue: &'static str) -> Throttle {
        self.throttle(queue, None)
    }

    fn throttle(&self, queue: &'static str, shared: Option<Debt>) -> Throttle {
        Throttle {
            queue,
            slots: Semaphore::new(REVIEWS_AT_ONCE),
            budgets: Mutex::new(Budgets { shared, ..Budgets::default() }),
            throttled: self.0.get_or_create(&vec![("queue", queue)]).clone(),
            log: Sparingly::default(),
        }
    }
}

pub struct Throttle {
    queue: &'static str,
    slots: Semaphore,
    budgets: Mutex<Budgets>,
    throttled: Counter,
    log: Sparingly,
}

impl Throttle {
    /// Runs `review` in its turn, unless `caller` has used up its budget. The caller's name is logged.
    pub async fn run<T>(
        &self,
        caller: impl Display,
        review: impl Future<Output = kube::Result<T>>,
        succeeded: impl FnOnce(&T) -> bool,
    ) -> Result<T, Error> {
        let caller = caller.to_string();
        let in_turn = async {
            let _slot = self.slots.acquire().await;
            if !self.budgets.lock().charge(&caller, Instant::now()) {
                let so_far = self.throttled.inc() + 1;
                self.log.run(|| tracing::warn!(queue = self.queue, caller, so_far, "{}", Error::Throttled));
                return Err(Error::Throttled);
            }
            Ok(review.await?)
        };
        let outcome = timeout(PATIENCE, in_turn).await.map_err(|_| Error::TimedOut)??;
        if succeeded(&outcome) {
            self.budgets.lock().refund(&caller);
        }
        Ok(outcome)
    }
}

/// Allows `burst` failures at once, and then one in each period of `every`.
#[derive(Clone, Copy)]
struct Rate {
    every: Duration,
    burst: u32,
}

/// A leaky bucket, kept as the moment at which it will be empty.
#[derive(Clone, Copy, Default)]
struct Debt(Option<Instant>);

impl Debt {
    /// `None` if one more failure would be too many.
    fn charged(self, rate: Rate, now: Instant) -> Option<Self> {
        let paid_at = self.0.map_or(now, |paid_at| paid_at.max(now)) + rate.every;
        (paid_at <= now + rate.every * rate.burst).then_some(Self(Some(paid_at)))
    }

    fn refund(&mut self, rate: Rate) {
        self.0 = self.0.and_then(|paid_at| paid_at.checked_sub(rate.every - rate.every / SUCCESSES_PER_FAILURE));
    }
}

#[derive(Default)]
struct Budgets {
    shared: Option<Debt>,
    callers: HashMap<String, Debt>,
    /// When `callers` reaches this size, those whose bucket is empty are removed.
    sweep_at: usize,
}

impl Budgets {
    /// Charges for one failure. If either budget has no room, it charges nothing and returns false.
    fn charge(&mut self, caller: &str, now: Instant) -> bool {
        let Some(own) = self.callers.get(caller).copied().unwrap_or_default().charged(EACH_CALLER, now) else {
            return false;
        };
        if let Some(shared) = &mut self.shared {
            let Some(charged) = shared.charged(ALL_CALLERS, now) else { return false };
            *shared = charged;
        }
        if self.callers.len() >= self.sweep_at {
            self.callers.retain(|_, debt| debt.0 > Some(now));
            self.sweep_at = self.callers.len() * 2 + 64;
        }
        self.callers.insert(caller.into(), own);
        true
    }

    /// Turns a charge for a failure into one for a success.
    fn refund(&mut self, caller: &str) {
        self.shared.iter_mut().for_each(|debt| debt.refund(ALL_CALLERS));
        self.callers.get_mut(caller).into_iter().for_each(|debt| debt.refund(EACH_CALLER));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared() -> Budgets {
        Budgets { shared: Some(Debt::default()), ..Budgets::default() }
    }

    #[test]
    fn a_caller_that_fails_gets_a_burst_and_then_one_a_second_at_no_cost_to_others() {
        let (mut budgets, start) = (shared(), Instant::now());
        let mut failures =
            |caller, second| (0..1000).filter(|_| budgets.charge(caller, start + Duration::from_secs(second))).count();
        assert_eq!([failures("a", 0), failures("b", 0), failures("a", 1), failures("a", 999)], [30, 30, 1, 30]);
    }

    #[test]
    fn many_names_share_one_budget_unless_they_are_separate() {
        let now = Instant::now();
        let admitted = |mut budgets: Budgets| (0..1000).filter(|n| budgets.charge(&n.to_string(), now)).count();
        assert_eq!([admitted(shared()), admitted(Budgets::default())], [100, 1000]);
    }

    #[test]
    fn successes_cost_little_but_are_not_free() {
        let (mut budgets, now) = (shared(), Instant::now());
        let successes = (0..100_000).filter(|_| budgets.charge("a", now).then(|| budgets.refund("a")).is_some());
        assert!((5000..6000).contains(&successes.count()));
    }

    #[test]
    fn callers_who_owe_nothing_are_forgotten() {
        let (mut budgets, start) = (shared(), Instant::now());
        assert!((0..10_000).all(|n| budgets.charge(&n.to_string(), start + Duration::from_secs(n))));
        assert!(budgets.callers.len() < 100);
    }
}
