//! `drainkeeper-hook`: what runs inside a pod. It needs no shell, no libraries and no access to Kubernetes.

mod checks;
mod handler;
mod hold;
mod http;
mod markers;
mod post_start;
pub mod protocol;
mod relayed;
mod sockets;
mod traffic;
mod wait;
mod watchdog;

use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use futures::TryFutureExt;

use self::markers::Markers;
use crate::cluster::plan::{GAVE_UP, HOOK_BINARY, HOOK_DIR, Handler, MARKER_DIR, Plan};

const USAGE: &str = "\
drainkeeper-hook runs inside the pods that drainkeeper's webhook has changed.

  install [PLAN]                copy this program and PLAN into the pod's volume
  pre-stop CONTAINER [HANDLER]  hold a deleted pod until it is released, then run the container's own preStop
  watch CONTAINER               show that the container lives, and end it when its own grace period is over
  wait TARGETS                  return when every target has answered
  post-start HOOK               start the container's own postStart, and return
  post-start-run HOOK           run it until it succeeds
  post-start-probe HOOK [PROBE [COMMAND...]]
                                succeed once it has, and the container's own PROBE does; otherwise say why not";

const BAD_USAGE: u8 = 2;
/// The default of a container's `terminationMessagePath`.
const TERMINATION_LOG: &str = "/dev/termination-log";

pub fn main() -> ExitCode {
    let args: Vec<String> = std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let run = async {
        match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["install"] => Some(install(None)),
            ["install", plan] => Some(install(Some(plan))),
            ["pre-stop", container] => Some(pre_stop(container, None).await),
            ["pre-stop", container, handler] => Some(pre_stop(container, Some(parse(handler)?)).await),
            ["watch", container] => Some(watch(container).await),
            ["wait", targets] => Some(wait::run(&parse(targets)?).await),
            ["post-start", hook] => Some(post_start::detach(&parse(hook)?, pod_ip()).await),
            ["post-start-run", hook] => Some(post_start::run(&parse(hook)?, pod_ip()).await),
            ["post-start-probe", hook] => Some(post_start::probe(&parse(hook)?).await),
            ["post-start-probe", hook, own, ref command @ ..] => {
                let (hook, own) = (parse(hook)?, parse(own)?);
                Some(post_start::probe(&hook).and_then(|()| checks::probe(&own, command, pod_ip())).await)
            }
            _ => None,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map(|runtime| runtime.block_on(run)).unwrap_or_else(|error| Some(Err(error.into()))) {
        Some(Ok(())) => ExitCode::SUCCESS,
        // For a preStop or a probe, the kubelet puts this message in an Event.
        Some(Err(error)) => {
            eprintln!("drainkeeper-hook: {error:#}");
            ExitCode::FAILURE
        }
        None => {
            eprintln!("{USAGE}");
            ExitCode::from(BAD_USAGE)
        }
    }
}

fn parse<T: serde::de::DeserializeOwned>(argument: &str) -> Option<T> {
    serde_json::from_str(argument).ok()
}

fn install(plan: Option<&str>) -> anyhow::Result<()> {
    std::fs::create_dir_all(MARKER_DIR).context(MARKER_DIR)?;
    std::fs::set_permissions(MARKER_DIR, std::fs::Permissions::from_mode(0o777))?;
    // Copy and then rename, because init containers may run again while the old binary is in use.
    let draft = Path::new(HOOK_DIR).join("draft");
    std::fs::copy(std::env::current_exe()?, &draft).context(HOOK_DIR)?;
    std::fs::rename(&draft, HOOK_BINARY)?;
    std::fs::write(Path::new(HOOK_DIR).join("pod-ip"), std::env::var("POD_IP").unwrap_or_default())?;
    Ok(plan.map_or(Ok(()), |plan| std::fs::write(Path::new(HOOK_DIR).join("plan.json"), plan))?)
}

fn pod_ip() -> Option<IpAddr> {
    std::fs::read_to_string(Path::new(HOOK_DIR).join("pod-ip")).ok()?.parse().ok()
}

fn read_plan() -> anyhow::Result<Plan> {
    let plan = serde_json::from_slice(&std::fs::read(Path::new(HOOK_DIR).join("plan.json")).context("the plan")?)?;
    Ok(Plan { pod_ip: pod_ip(), ..plan })
}

async fn pre_stop(container: &str, own: Option<Handler>) -> anyhow::Result<()> {
    // The application has not started, so there is nothing to drain, and the proxy's hook would wait for it in vain.
    if wait::is_pending() {
        return handler::run(own, pod_ip()).await;
    }
    match read_plan().and_then(|plan| hold::Hook::start(plan, Markers::new(MARKER_DIR.into()), container, own.clone()))
    {
        Ok(hook) => hook.run().await,
        // The container's own preStop runs even if the hook cannot start.
        Err(error) => {
            leave_last_words(&format!("it cannot start ({error:#})"));
            handler::run(own, None).await.and(Err(error))
        }
    }
}

/// Adds a line to the container's termination message, from which the coordinator makes an Event. The kubelet keeps a
/// preStop's output out of its own.
fn leave_last_words(words: &str) {
    let log = std::fs::File::options().append(true).open(TERMINATION_LOG);
    let _ = log.and_then(|mut log| writeln!(log, "{GAVE_UP}{}", words.replace('\n', " ")));
}

async fn watch(container: &str) -> anyhow::Result<()> {
    watchdog::watch(&read_plan()?, &Markers::new(MARKER_DIR.into()), container).await
}
