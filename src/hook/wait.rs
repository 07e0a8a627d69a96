//! The init container that holds the application until its network works.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout_at};

use super::{checks, http, relayed};
use crate::cluster::plan::{MARKER_DIR, Target, Wait};
use crate::session::time::show_duration;

const RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// The time limit of one try. It exceeds the time for which `relayed` watches a connection.
const LONGEST_TRY: Duration = Duration::from_secs(20);
/// How often an error that has not changed is logged again.
const REMINDER: Duration = Duration::from_secs(30);

pub async fn run(wait: &Wait) -> anyhow::Result<()> {
    // PID 1 ignores signals that it has no handler for. Without this one, a delete would take the whole grace period.
    let mut terminate = signal(SignalKind::terminate())?;
    // The write fails in a pod without the hook's volumes, which does not need the marker.
    let _ = std::fs::write(marker(), "");
    let result = tokio::select! {
        result = until_answered(wait, check, |line| println!("{line}")) => result,
        _ = terminate.recv() => Err(anyhow!("the pod is being stopped")),
    };
    let _ = match &result {
        Ok(()) => std::fs::remove_file(marker()),
        // The kubelet copies this into the pod's status.
        Err(error) => std::fs::write("/dev/termination-log", format!("{error:#}")),
    };
    result
}

/// Whether a wait has begun and not succeeded, so that the application has not started.
pub fn is_pending() -> bool {
    marker().exists()
}

fn marker() -> PathBuf {
    Path::new(MARKER_DIR).join("waiting")
}

async fn check(target: &Target) -> anyhow::Result<()> {
    match target {
        Target::Proxy(url) | Target::Url(url) => checks::url(&url.parse()?, &[]).await,
        Target::Dns(name) => http::resolve(name).await.map(drop),
        Target::Tcp(host, port) => relayed::reach(host, *port).await,
    }
}

async fn until_answered(
    wait: &Wait,
    mut check: impl AsyncFnMut(&Target) -> anyhow::Result<()>,
    mut log: impl FnMut(String),
) -> anyhow::Result<()> {
    let (start, limit) = (Instant::now(), show_duration(wait.timeout));
    let deadline = start + wait.timeout;
    let all: Vec<String> = wait.targets.iter().map(Target::to_string).collect();
    log(format!("waiting up to {limit} for {}", all.join(", ")));
    for target in &wait.targets {
        let (mut last, mut pause) = (None::<(String, Instant)>, RETRY);
        loop {
            let error = match timeout_at(deadline.min(Instant::now() + LONGEST_TRY), check(target)).await {
                Ok(Ok(())) => break,
                Ok(Err(error)) => format!("{error:#}"),
                // If the deadline cut this try short, report the previous try's error, which says more.
                Err(_) => last.clone().filter(|_| Instant::now() >= deadline).map_or("no answer".into(), |last| last.0),
            };
            if Instant::now() >= deadline {
                bail!("gave up on {target} after {limit}: {error}");
            }
            if last.as_ref().is_none_or(|(said, at)| *said != error || at.elapsed() >= REMINDER) {
                log(format!("waiting for {target}: {error}"));
                last = Some((error, Instant::now()));
            }
            sleep(pause.min(deadline - Instant::now())).await;
            pause = pause.mul_f32(1.2).min(LONGEST_RETRY);
        }
        log(format!("{target} answered after {:.1}s", start.elapsed().as_secs_f64()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(millis: u64) -> Wait {
        let targets = vec![Target::Dns("db".into()), Target::Tcp("::1".into(), 5432)];
        Wait { targets, timeout: Duration::from_millis(millis) }
    }

    #[tokio::test]
    async fn the_log_says_what_is_awaited_and_repeats_no_error() {
        let (mut tries, mut log) = (0, Vec::new());
        let check = async |_: &Target| {
            tries += 1;
            if (2..=3).contains(&tries) { Err(anyhow!("refused")) } else { Ok(()) }
        };
        until_answered(&wait(90_000), check, |line| log.push(line)).await.unwrap();
        let log: Vec<&str> = log.iter().map(|line| line.split(" after ").next().unwrap()).collect();
        let port = "tcp:[::1]:5432";
        let expected = [
            &format!("waiting up to 1m30s for dns:db, {port}"),
            "dns:db answered",
            &format!("waiting for {port}: refused"),
            &format!("{port} answered"),
        ];
        assert_eq!(log, expected);
    }

    #[tokio::test]
    async fn a_timeout_names_the_target_and_its_last_error_although_a_try_hangs() {
        let mut tries = 0;
        let check = async |_: &Target| {
            tries += 1;
            if tries == 1 { Err(anyhow!("db has no address")) } else { std::future::pending().await }
        };
        let error = until_answered(&wait(1000), check, drop).await.unwrap_err();
        assert_eq!(error.to_string(), "gave up on dns:db after 1s: db has no address");
    }
}
