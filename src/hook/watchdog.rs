//! The watchdog: a detached process in each application container. It dies with the container, which tells the other
//! hooks that the container has exited.
//!
//! It also kills the container when the pod's own grace period is over. Otherwise an application that ignores SIGTERM
//! would get all that is left of the lengthened grace period.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::markers::{Markers, Sign, now};
use crate::cluster::plan::{HOOK_BINARY, Plan};

const POLL: Duration = Duration::from_millis(200);
/// What the kubelet leaves between a preStop that ran out of time and SIGKILL.
const LAST_CHANCE: Duration = Duration::from_secs(2);

pub fn spawn(markers: &Markers, container: &str) -> anyhow::Result<()> {
    // The watchdog holds the lock as its standard input. It must not inherit our output, or the kubelet would count the
    // hook as still running.
    let alive = markers.show(Sign::Alive(container))?;
    let mut command = Command::new(HOOK_BINARY);
    command.args(["watch", container]).stdin(alive).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().context("starting the watchdog")?;
    Ok(markers.set_watched(container)?)
}

pub async fn watch(plan: &Plan, markers: &Markers, container: &str) -> anyhow::Result<()> {
    rustix::process::setsid()?;
    // Ignore these signals: some init systems forward SIGTERM to every process while the application is still running.
    let _ignored = [signal(SignalKind::terminate())?, signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?];
    loop {
        let grace_ends = markers.released().map(|at| at + Duration::from_secs(plan.own_grace_seconds));
        if grace_ends
            .zip(markers.done(container))
            .is_some_and(|(grace_ends, done)| now() >= grace_ends.max(done + LAST_CHANCE))
        {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    kill_container();
    std::future::pending().await
}

/// Kills the container's processes. The kernel protects PID 1, but a shell or an init there exits when its child does.
fn kill_container() {
    // Tell this container's processes by their mount namespace. The process namespace may be shared with the pod's
    // other containers or with the node.
    let Ok(ours) = fs::read_link("/proc/self/ns/mnt") else { return };
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok()).and_then(Pid::from_raw);
        let in_container = fs::read_link(entry.path().join("ns/mnt")).is_ok_and(|mounts| mounts == ours);
        // Spare the hook's processes. After a kubelet restart there are two watchdogs, and one must survive to show
        // whether the container has exited.
        let is_hook = fs::read_link(entry.path().join("exe")).is_ok_and(|program| program.as_os_str() == HOOK_BINARY);
        if let Some(pid) = pid.filter(|_| in_container && !is_hook) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}
