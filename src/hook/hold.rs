//! One container's preStop. It waits for the pod's release, and then runs the container's own preStop.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::markers::{Hold, Markers, Sign, now};
use super::protocol::{Answer, Question};
use super::traffic::{Sample, Traffic};
use super::{handler, http, leave_last_words, watchdog};
use crate::cluster::plan::{Handler, Plan};
use crate::session::time::{Time, show_duration};

const POLL: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(500);
/// How long to wait for another container's hook to start. On a deletion, the kubelet starts the hooks of all running
/// containers together, well within this time.
const SIBLING_LAG: Duration = Duration::from_secs(5);
/// Replaces `SIBLING_LAG` while the application is listening. A node that is starved of CPU may start a hook late, and
/// giving up too soon would cut off an application that is serving.
const LONGEST_LAG: Duration = Duration::from_secs(60);
/// While no coordinator answers, the hook releases a pod that has had no request for this long.
const QUIET: Duration = Duration::from_secs(120);
/// How long the proxy gets to hand over the application's last responses.
const FLUSH: Duration = Duration::from_secs(2);

pub struct Hook {
    plan: Plan,
    markers: Markers,
    container: String,
    own: Option<Handler>,
    started: Instant,
    traffic: Traffic,
    own_task: Option<AbortOnDropHandle<anyhow::Result<()>>>,
    watching: bool,
    speaker: Option<File>,
    /// The error of the last call to the coordinator, if that call failed.
    outage: Option<anyhow::Error>,
    answered: Option<Instant>,
    _running: File,
}

enum Outcome {
    NotDeleted,
    Released(Time),
}

impl Hook {
    pub fn start(plan: Plan, markers: Markers, container: &str, own: Option<Handler>) -> anyhow::Result<Self> {
        let mut containers = plan.apps.iter().map(|app| &app.name).chain(plan.proxy.iter().map(|proxy| &proxy.name));
        let under_way =
            containers.any(|name| markers.is_shown(Sign::Hook(name)) || markers.is_shown(Sign::Alive(name)));
        if !under_way {
            markers.reset();
        }
        Ok(Self {
            _running: markers.show(Sign::Hook(container)).context("the pod's state volume")?,
            traffic: Traffic::new(&plan),
            container: container.into(),
            started: Instant::now(),
            own_task: None,
            watching: false,
            speaker: None,
            outage: None,
            answered: None,
            plan,
            markers,
            own,
        })
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let held = self.hold().await;
        let Ok(Outcome::Released(at)) = held else {
            let own = match self.own_task.take() {
                Some(task) => task.await?,
                None => handler::run(self.own.take(), self.plan.pod_ip).await,
            };
            return held.and(own);
        };
        let grace_ends = at + Duration::from_secs(self.plan.own_grace_seconds);
        let own = match self.own_task.take() {
            // The container's own preStop has had the whole drain to finish, so it is abandoned. The rest of the grace
            // period is for the shutdown.
            Some(task) if !task.is_finished() => self.markers.set_done(&self.container, now()).map_err(Into::into),
            Some(task) => task.await?,
            None if self.is_proxy() => self.stop_proxy(grace_ends).await,
            None => self.run_own(grace_ends).await,
        };
        match self.outage {
            Some(cause) => own.and(Err(cause.context("let the pod go with no word from the coordinator"))),
            None => own,
        }
    }

    async fn hold(&mut self) -> anyhow::Result<Outcome> {
        let mut has_answer = false;
        loop {
            let (hold, released) = (self.markers.hold(), self.markers.released());
            if (hold.is_some() || released.is_some())
                && !self.is_proxy()
                && !std::mem::replace(&mut self.watching, true)
            {
                watchdog::spawn(&self.markers, &self.container)?;
            }
            if let Some(at) = released {
                return Ok(Outcome::Released(at));
            }
            if hold.is_some_and(|hold| hold.by_app_hook) {
                self.start_own();
            }
            if !self.may_speak() {
                sleep(POLL).await;
                continue;
            }
            let sample = self.traffic.sample().await;
            let question = Question {
                in_flight: sample.in_flight,
                app_exited: !self.traffic.listens() && (sample.has_listened || self.apps_have_exited()),
                app_hook_returned: self.app_hooks_have_returned(),
                wait: has_answer,
            };
            let answer = tokio::select! {
                answer = http::ask(&self.plan.coordinator, question) => answer,
                () = until(|| self.app_hooks_have_returned() != question.app_hook_returned || self.markers.released().is_some()) => continue,
            };
            has_answer = answer.is_ok();
            self.answered = has_answer.then(Instant::now).or(self.answered);
            self.outage = None;
            match answer {
                Ok(Answer::NotDeleted) => {
                    self.markers.reset();
                    return Ok(Outcome::NotDeleted);
                }
                Ok(Answer::Released) => {
                    self.markers.set_hold(Hold { confirmed: true, by_app_hook: false, deadline: now() })?;
                    self.markers.release(now())?;
                }
                Ok(Answer::Held { millis_left, by_app_hook, ports, proxies }) => {
                    self.traffic.look_at(ports, proxies);
                    self.markers.set_hold(Hold {
                        confirmed: true,
                        by_app_hook,
                        deadline: now() + Duration::from_millis(millis_left),
                    })?;
                }
                Err(cause) => {
                    self.outage = Some(cause);
                    if self.decide_alone(&sample, question)? {
                        return Ok(Outcome::NotDeleted);
                    }
                    let _ = tokio::time::timeout(RETRY, until(|| self.markers.released().is_some())).await;
                }
            }
        }
    }

    /// Decides whether to hold or release the pod while no coordinator answers. Returns true if the pod is not being
    /// deleted, and only this container is restarting.
    fn decide_alone(&self, sample: &Sample, question: Question) -> anyhow::Result<bool> {
        let Some(hold) = self.markers.hold() else {
            // A deletion runs every container's hook, and a restart runs only one. A pod without a proxy may have a
            // single container, where the two look alike, so it is always held.
            if self.plan.proxy.is_none() || self.sibling_hook_runs() {
                let by_app_hook = self.plan.by_app_hook && self.plan.apps.iter().any(|app| app.own_pre_stop);
                let deadline =
                    now() + Duration::from_secs(self.plan.max_drain_seconds).saturating_sub(self.started.elapsed());
                self.markers.set_hold(Hold { confirmed: false, by_app_hook, deadline })?;
            }
            let patience = if self.is_proxy() { self.lag() } else { SIBLING_LAG };
            return Ok(self.markers.hold().is_none() && self.started.elapsed() > patience);
        };
        let quiet = QUIET.min(Duration::from_secs(self.plan.idle_seconds));
        // Count the quiet time from the last answer at the earliest. A single failed call, to a replica that has just
        // died, must not release a pod whose sessions are only idle.
        let quiet_for = self.answered.map_or(sample.quiet_for, |at| at.elapsed().min(sample.quiet_for));
        let finished = if hold.by_app_hook {
            question.app_hook_returned
        } else {
            sample.in_flight == 0 && (question.app_exited || quiet_for >= quiet)
        };
        let why: String = match finished {
            true if hold.by_app_hook => "the application's own preStop has returned".into(),
            true if question.app_exited => "the application has exited".into(),
            true => format!("the pod has had no request for {}", show_duration(quiet)),
            false if now() >= hold.deadline => "the deadline has passed".into(),
            false => return Ok(false),
        };
        let cause: String = self.outage.as_ref().map(|cause| format!("{cause:#}")).unwrap_or_default();
        leave_last_words(&format!("{why}, and no coordinator answers ({cause})"));
        self.markers.release(now())?;
        Ok(false)
    }

    /// Whether this hook is the one that calls the coordinator. The proxy's hook is preferred, since the mesh does not
    /// capture its traffic. If that hook is not running, one of the others takes the role.
    fn may_speak(&mut self) -> bool {
        if self.is_proxy() {
            return true;
        }
        if self.plan.proxy.as_ref().is_some_and(|proxy| self.markers.is_shown(Sign::Hook(&proxy.name))) {
            (self.speaker, self.outage) = (None, None);
            return false;
        }
        self.speaker = self.speaker.take().or_else(|| self.markers.claim(Sign::Speaker));
        self.speaker.is_some()
    }

    fn start_own(&mut self) {
        let is_app = self.plan.apps.iter().any(|app| app.name == self.container);
        if is_app && self.own_task.is_none() && self.own.is_some() && self.markers.done(&self.container).is_none() {
            let (own, ip, markers, container) =
                (self.own.clone(), self.plan.pod_ip, self.markers.clone(), self.container.clone());
            self.own_task = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                let result = handler::run(own, ip).await;
                markers.set_done(&container, now())?;
                result
            })));
        }
    }

    /// Runs the container's own preStop, unless it ran before the kubelet restarted.
    async fn run_own(&self, limit: Time) -> anyhow::Result<()> {
        if self.markers.done(&self.container).is_some() {
            return Ok(());
        }
        let own = handler::run(self.own.clone(), self.plan.pod_ip);
        let result = tokio::time::timeout(limit.since(now()).max(Duration::from_secs(1)), own).await;
        self.markers.set_done(&self.container, now())?;
        result.unwrap_or_else(|_| Err(anyhow!("the container's own preStop outlasted the pod's grace period")))
    }

    /// Stops the proxy once the applications have exited and their last responses have been sent.
    async fn stop_proxy(&mut self, grace_ends: Time) -> anyhow::Result<()> {
        // This wait has no time limit, so an application that will not exit keeps its network until the kubelet kills
        // it and the proxy.
        while !self.apps_have_exited() {
            self.traffic.look_at_sockets();
            sleep(POLL).await;
        }
        let flushed = Instant::now() + FLUSH;
        while self.traffic.sample().await.in_flight > 0 && Instant::now() < flushed {
            sleep(POLL * 2).await;
        }
        let own = self.run_own(grace_ends).await;
        let Some(proxy) = &self.plan.proxy else { return own };
        // Once drained, Istio's agent exits at once on SIGTERM instead of lingering. The kubelet sends SIGTERM when
        // this hook returns, or, to a native sidecar, after the sidecars that follow it have stopped.
        if http::local("POST", proxy.status_port, "/drain").await.is_err() {
            http::local("POST", proxy.status_port, "/quitquitquit").await.context("quitting the proxy")?;
        }
        own
    }

    fn is_proxy(&self) -> bool {
        self.plan.proxy.as_ref().is_some_and(|proxy| proxy.name == self.container)
    }

    fn sibling_hook_runs(&self) -> bool {
        let others = self.plan.apps.iter().map(|app| &app.name).chain(self.plan.proxy.iter().map(|proxy| &proxy.name));
        others.filter(|name| **name != self.container).any(|name| self.markers.is_shown(Sign::Hook(name)))
    }

    fn lag(&self) -> Duration {
        if self.traffic.listens() { LONGEST_LAG } else { SIBLING_LAG }
    }

    /// Whether the container has exited. One whose hook did not start in time is taken not to have been running.
    fn has_exited(&self, container: &str) -> bool {
        let would_have_shown = self.markers.is_watched(container) || self.started.elapsed() > self.lag();
        would_have_shown
            && !self.markers.is_shown(Sign::Hook(container))
            && !self.markers.is_shown(Sign::Alive(container))
    }

    fn apps_have_exited(&self) -> bool {
        self.plan.apps.iter().all(|app| self.has_exited(&app.name))
    }

    fn app_hooks_have_returned(&self) -> bool {
        let mut deciding = self.plan.apps.iter().filter(|app| app.own_pre_stop);
        deciding.all(|app| self.markers.done(&app.name).is_some() || self.has_exited(&app.name))
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(POLL).await;
    }
}
