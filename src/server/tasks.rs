//! Long-lived tasks, each with a name. If one ends, the process exits.

use std::collections::HashMap;

use anyhow::{Context, anyhow};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{Id, JoinSet};

/// Dropping it stops its tasks.
#[derive(Default)]
pub struct Tasks {
    running: JoinSet<anyhow::Result<()>>,
    names: HashMap<Id, &'static str>,
}

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        self.names.insert(self.running.spawn(task).id(), name);
    }

    /// Runs `work`, unless a task ends first.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        let (id, error) = tokio::select! {
            result = work => return Ok(result),
            Some(ended) = self.running.join_next_with_id() => match ended {
                Ok((id, result)) => (id, result.err().unwrap_or_else(|| anyhow!("it returned"))),
                Err(panic) => (panic.id(), panic.into()),
            },
        };
        Err(error).with_context(|| format!("the {} task stopped", self.names[&id]))
    }
}

/// Catches SIGINT, SIGTERM and SIGHUP from now on, and resolves at the first.
pub fn interrupted() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
