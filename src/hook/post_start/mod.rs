//! `post-start: detach`. The postStart starts a runner and returns; a probe tells the kubelet how the runner is doing.
//!
//! Nothing here needs the coordinator.

mod attempt;
mod progress;

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use self::attempt::{Tail, attempt};
use self::progress::{Progress, Told, quote};
use crate::cluster::plan::{HOOK_BINARY, MARKER_DIR, PostStart};
use crate::store::keeper::now;

const POLL: Duration = Duration::from_millis(100);
/// How often the output of a running try is saved to the progress file.
const REFRESH: Duration = Duration::from_secs(1);

/// Runs as the container's postStart: starts the runner and returns.
pub async fn detach(hook: &PostStart, pod_ip: Option<IpAddr>) -> anyhow::Result<()> {
    let notes = Notes::of(hook);
    // Clear what an earlier run of this container left.
    let _ = fs::remove_dir_all(&notes.0);
    if notes.keep_running(hook).is_err() {
        // The runner could not be started, so run the handler here and block, as the kubelet would have.
        attempt(hook, pod_ip, &Tail::default()).await.context("the container's own postStart")?;
        let _ = notes.write("progress", &Progress { succeeded: true, ..Progress::default() });
    }
    Ok(())
}

/// The runner: a detached process that tries the container's own postStart until it succeeds.
pub async fn run(hook: &PostStart, pod_ip: Option<IpAddr>) -> anyhow::Result<()> {
    rustix::process::setsid()?;
    let notes = Notes::of(hook);
    let mut progress = notes.progress();
    loop {
        let (tail, began) = (Tail::default(), now());
        let mut running = std::pin::pin!(attempt(hook, pod_ip, &tail));
        let result = loop {
            progress.running = Some((began, tail.text()));
            let _ = notes.write("progress", &progress);
            if let Ok(result) = tokio::time::timeout(REFRESH, &mut running).await {
                break result;
            }
        };
        progress.running = None;
        progress.succeeded = result.is_ok();
        if let Err(cause) = &result {
            progress.failures += 1;
            progress.failure = Some(format!("{cause:#}{}", quote(&tail.text())));
        }
        // Keep trying to save the result, because a handler whose success was not recorded would be run again.
        while notes.write("progress", &progress).is_err() {
            sleep(REFRESH).await;
        }
        match result {
            Ok(Some(reader)) => return Ok(reader.await?),
            Ok(None) => return Ok(()),
            Err(_) => sleep(progress.backoff()).await,
        }
    }
}

/// Succeeds as soon as the handler has succeeded. Until then it blocks, and fails when there is progress to report.
pub async fn probe(hook: &PostStart) -> anyhow::Result<()> {
    let notes = Notes::of(hook);
    if notes.progress().succeeded {
        return Ok(());
    }
    // The runner may have been killed, or the kubelet restarted before the postStart.
    match notes.keep_running(hook) {
        // The state volume cannot be written, so `detach` has already run the handler itself.
        Err(_) if !notes.0.exists() => return Ok(()),
        started => started.context("starting the container's own postStart")?,
    }
    let told = notes.read("told").unwrap_or(Told { began: now(), at: now(), failures: 0 });
    loop {
        let progress = notes.progress();
        if progress.succeeded {
            return Ok(());
        }
        if progress.is_news(told, now()) {
            let _ = notes.write("told", &Told { at: now(), failures: progress.failures, ..told });
            bail!(progress.describe(&hook.container, now()));
        }
        sleep(POLL).await;
    }
}

/// One container's directory in the pod's state volume.
struct Notes(PathBuf);

impl Notes {
    fn of(hook: &PostStart) -> Self {
        Self(Path::new(MARKER_DIR).join(format!("post-start-{}", hook.container)))
    }

    /// Starts the runner, unless one is running or has succeeded.
    fn keep_running(&self, hook: &PostStart) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let lock = File::create(self.0.join("lock"))?;
        if lock.try_lock().is_ok() && !self.progress().succeeded {
            // The runner holds the lock as its standard input. It must not inherit our output, or the kubelet would
            // wait for it to exit.
            let mut runner = Command::new(HOOK_BINARY);
            runner.arg("post-start-run").arg(serde_json::to_string(hook)?);
            runner.stdin(lock).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        self.read("progress").unwrap_or_default()
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.join(name)).ok()?).ok()
    }

    /// Replaces the file atomically. The draft's name can be fixed, since each file has only one writer.
    fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, self.0.join(name))
    }
}
