//! One try of a postStart handler, within a time limit, keeping only the end of its output.

use std::net::IpAddr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::plan::{Handler, PostStart};
use crate::hook::handler;
use crate::session::time::show_duration;

const TAIL_BYTES: usize = 400;
/// The pause between two reads of the output, so that a handler that prints endlessly does not use a whole core.
const PACE: Duration = Duration::from_millis(1);
const LAST_WORDS: Duration = Duration::from_secs(1);

/// The end of a try's output.
#[derive(Clone, Default)]
pub struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock()).trim().into()
    }

    fn push(&self, bytes: &[u8]) {
        let mut kept = self.0.lock();
        kept.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        let excess = kept.len().saturating_sub(TAIL_BYTES);
        kept.drain(..excess);
    }
}

/// The task that reads the output of any process that a successful handler left running. Without a reader, such a
/// process would die of SIGPIPE.
pub type Reader = AbortOnDropHandle<()>;

pub async fn attempt(hook: &PostStart, pod_ip: Option<IpAddr>, tail: &Tail) -> anyhow::Result<Option<Reader>> {
    match &hook.handler {
        Handler::Exec(command) => exec(command, hook.timeout, tail).await.map(Some),
        // A sleep always ends, so it gets no time limit. Under a limit shorter than the sleep, every try would fail.
        Handler::Sleep(seconds) => {
            sleep(Duration::from_secs(*seconds)).await;
            Ok(None)
        }
        Handler::HttpGet(action) => {
            let response =
                timeout(hook.timeout, handler::get(action, pod_ip)).await.map_err(|_| late(hook.timeout))??;
            tail.push(response.body());
            ensure!(!response.status().is_server_error(), "it answered {}", response.status());
            Ok(None)
        }
    }
}

async fn exec(command: &[String], limit: Duration, tail: &Tail) -> anyhow::Result<Reader> {
    let (program, args) = command.split_first().context("it has no command")?;
    let (output, input) = std::io::pipe()?;
    let output = Receiver::from_owned_fd(output.into())?;
    let mut child = Command::new(program)
        .args(args)
        .stdin(Stdio::null())
        .stdout(input.try_clone()?)
        .stderr(input)
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {program:?}"))?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let reader = AbortOnDropHandle::new(tokio::spawn(read(output, tail.clone())));
    let error = match timeout(limit, child.wait()).await {
        Ok(Ok(status)) if status.success() => return Ok(reader),
        Ok(status) => anyhow!("it ended with {}", status?),
        Err(_) => late(limit),
    };
    // Kill the processes that the failed try started, or they would pile up with each retry.
    if let Some(group) = group {
        let _ = kill_process_group(group, Signal::KILL);
    }
    let _ = timeout(LAST_WORDS, async { tokio::join!(reader, child.wait()) }).await;
    Err(error)
}

async fn read(mut output: Receiver, tail: Tail) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(read @ 1..) = output.read(&mut buffer).await {
        tail.push(&buffer[..read]);
        sleep(PACE).await;
    }
}

fn late(limit: Duration) -> anyhow::Error {
    anyhow!("it timed out after {}", show_duration(limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, seconds: u64) -> (anyhow::Result<Reader>, String) {
        let tail = Tail::default();
        let result = exec(&["sh", "-c", script].map(String::from), Duration::from_secs(seconds), &tail).await;
        (result, tail.text())
    }

    #[tokio::test]
    async fn a_failure_keeps_the_end_of_both_outputs() {
        let (result, tail) = shell("head -c 3000000 /dev/zero | tr '\\0' x; echo last >&2; exit 3", 60).await;
        assert_eq!(result.unwrap_err().to_string(), "it ended with exit status: 3");
        assert_eq!(tail, format!("{}last", "x".repeat(TAIL_BYTES - 5)));
    }

    #[tokio::test]
    async fn a_timeout_ends_the_hook_and_what_it_started() {
        let (result, child) = shell("sleep 600 & echo $!; wait", 2).await;
        assert_eq!(result.unwrap_err().to_string(), "it timed out after 2s");
        let program = std::fs::read_link(format!("/proc/{}/exe", child.parse::<u32>().unwrap()));
        assert!(program.is_err(), "{program:?} still runs");
    }

    #[tokio::test]
    async fn what_a_successful_hook_leaves_behind_lives_on_and_may_print() {
        let dir = tempfile::tempdir().unwrap();
        let (go, done) = (dir.path().join("go"), dir.path().join("done"));
        let script = format!("(until [ -e {go:?} ]; do sleep 0.05; done; echo later && : >{done:?}) &");
        let reader = shell(&script, 60).await.0.unwrap();
        std::fs::write(go, "").unwrap();
        reader.await.unwrap();
        assert!(done.exists());
    }
}
