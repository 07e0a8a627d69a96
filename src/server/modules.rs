//! Runs the lifecycle modules, so that the failure of one ends neither the process nor another module.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use axum::Router;
use futures::FutureExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use super::tasks::Tasks;
use crate::cluster::lease::Leadership;
use crate::lifecycle::{self, Work};

const RESTART_AFTER: Duration = Duration::from_secs(5);

/// Starts the modules that are enabled, and returns their webhooks and their names.
pub async fn start(
    options: &lifecycle::Options,
    context: &lifecycle::Context,
    leadership: &Leadership,
    tasks: &mut Tasks,
) -> anyhow::Result<(Router, Vec<&'static str>)> {
    let failures = Family::<Vec<(&str, &str)>, Counter>::default();
    context.metrics.lock().register("module_failures", "Tasks of a lifecycle module that failed", failures.clone());
    let (mut webhooks, mut names) = (Router::new(), Vec::new());
    for module in tasks.during(lifecycle::start(options, context)).await?? {
        names.push(module.name);
        webhooks = webhooks.merge(module.webhooks);
        let failures = failures.get_or_create(&vec![("module", module.name)]).clone();
        let supervisor = Supervisor { module: module.name, failures, restart_after: RESTART_AFTER };
        if let Some(watches) = module.watches {
            tasks.spawn(module.name, supervisor.clone().run_watches(watches));
        }
        if let Some(controller) = module.controller.map(Controller::from) {
            let term = move || supervisor.clone().run_controller(controller.clone());
            tasks.spawn(module.name, leadership.clone().run(term));
        }
    }
    Ok((webhooks, names))
}

type Controller = Arc<dyn Fn() -> Work + Send + Sync>;

#[derive(Clone)]
struct Supervisor {
    module: &'static str,
    failures: Counter,
    restart_after: Duration,
}

impl Supervisor {
    async fn run_controller(self, controller: Controller) -> anyhow::Result<()> {
        loop {
            let error = self.failure_of(controller()).await;
            tracing::error!(module = self.module, "the controller failed, and is started again: {error:#}");
            tokio::time::sleep(self.restart_after).await;
        }
    }

    /// Logs the failure of a module's watches. They retry by themselves, so only a bug ends them, and they cannot be
    /// restarted.
    async fn run_watches(self, watches: Work) -> anyhow::Result<()> {
        let error = self.failure_of(watches).await;
        tracing::error!(module = self.module, "the webhook's data is out of date until this pod restarts: {error:#}");
        std::future::pending().await
    }

    async fn failure_of(&self, work: Work) -> anyhow::Error {
        let ended = AssertUnwindSafe(work).catch_unwind().await;
        self.failures.inc();
        match ended {
            Ok(result) => result.err().unwrap_or_else(|| anyhow!("it returned")),
            Err(_) => anyhow!("it panicked"),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Notify;

    use super::*;

    #[tokio::test]
    async fn a_module_that_fails_or_panics_is_counted_and_ends_no_other_task() {
        let supervisor = Supervisor { module: "it", failures: Counter::default(), restart_after: Duration::ZERO };
        let (failures, recovered, mut tasks) = (supervisor.failures.clone(), Arc::new(Notify::new()), Tasks::default());
        let (starts, signal) = (Counter::<u64>::default(), recovered.clone());
        let controller = move || {
            let (start, signal) = (starts.inc(), signal.clone());
            let work = async move {
                match start {
                    0 => return Err(anyhow!("refused")),
                    1 => panic!("a bug"),
                    _ => signal.notify_one(),
                }
                std::future::pending().await
            };
            work.boxed()
        };
        tasks.spawn("watches", supervisor.clone().run_watches(async { panic!("a bug") }.boxed()));
        tasks.spawn("controller", supervisor.run_controller(Arc::new(controller)));
        tasks.during(recovered.notified()).await.unwrap();
        assert_eq!(failures.get(), 3);
    }
}
