//! Drains as they change: a bar for each pod on a terminal, and plain lines anywhere else.

use std::collections::HashMap;
use std::io::IsTerminal;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{render, say};
use crate::server::proto::Drain;
use crate::server::proto::drain::Phase;
use crate::session::time::Time;

const IDLE: &str = "No pod is draining. Watching.";

pub struct Progress {
    terminal: Option<MultiProgress>,
    /// By pod UID.
    shown: HashMap<String, (Drain, Option<ProgressBar>)>,
    has_spoken: bool,
    /// The line that is shown while no pod is draining.
    idle: Option<ProgressBar>,
}

impl Progress {
    pub fn new() -> Self {
        let target = ProgressDrawTarget::stdout();
        let draws = std::io::stdout().is_terminal() && !target.is_hidden();
        Self {
            terminal: draws.then(|| MultiProgress::with_draw_target(target)),
            shown: HashMap::new(),
            has_spoken: false,
            idle: None,
        }
    }

    pub fn show(&mut self, drains: &[Drain], now: Time) -> anyhow::Result<()> {
        match (&self.terminal, drains.is_empty()) {
            (_, false) => self.idle.take().iter().for_each(ProgressBar::finish_and_clear),
            (Some(terminal), true) => self.idle.get_or_insert_with(|| terminal.add(new_line())).set_message(IDLE),
            (None, true) if !self.has_spoken => say(IDLE)?,
            (None, true) => {}
        }
        self.has_spoken = true;
        for (_, (drain, bar)) in self.shown.extract_if(|uid, _| !drains.iter().any(|drain| drain.pod_uid == *uid)) {
            match bar {
                Some(bar) => bar.finish_and_clear(),
                None if drain.phase() != Phase::Exited => {
                    say(format_args!("{} is back in service", render::pod_name(&drain)))?
                }
                None => {}
            }
        }
        for drain in drains {
            let (before, bar) = self.shown.remove(&drain.pod_uid).unzip();
            let bar = bar.flatten().or_else(|| self.terminal.as_ref().map(|terminal| terminal.add(new_bar())));
            if bar.is_none() && before.is_none_or(|before| gist(&before) != gist(drain)) {
                say(render::line(drain, now))?;
            }
            self.shown.insert(drain.pod_uid.clone(), (drain.clone(), bar));
        }
        self.refresh(now);
        Ok(())
    }

    /// Prints a permanent line above the bars.
    pub fn note(&self, line: &str) -> anyhow::Result<()> {
        match &self.terminal {
            Some(terminal) => terminal.suspend(|| say(line)),
            None => say(line),
        }
    }

    /// Redraws the bars, whose times count down.
    pub fn refresh(&self, now: Time) {
        let width = self.shown.values().map(|(drain, _)| render::pod_name(drain).len()).max().unwrap_or(0);
        for (drain, bar) in self.shown.values().filter_map(|(drain, bar)| Some((drain, bar.as_ref()?))) {
            let total = u64::from(drain.sessions_at_start.max(drain.sessions).max(1));
            bar.set_length(total);
            bar.set_position(total - u64::from(drain.sessions));
            bar.set_prefix(format!("{:width$} {:8}", render::pod_name(drain), drain.phase().as_str_name()));
            bar.set_message(format!(
                "{} sessions left\n  {}",
                render::sessions_left(drain),
                render::outlook(drain, now)
            ));
        }
    }
}

/// Leaves the last state on the screen.
impl Drop for Progress {
    fn drop(&mut self) {
        self.shown.values().filter_map(|(_, bar)| bar.as_ref()).for_each(ProgressBar::abandon);
    }
}

fn new_line() -> ProgressBar {
    ProgressBar::new(1).with_style(ProgressStyle::with_template("{msg}").expect("the template is fixed"))
}

fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:.bold} [{bar:24.green}] {msg}").expect("the template is fixed");
    ProgressBar::new(1).with_style(style.progress_chars("=> "))
}

/// The parts of a drain whose change is worth a new line. The expected end is left out, and so are the requests in
/// flight while there are sessions, since both change constantly under traffic.
fn gist(drain: &Drain) -> (Phase, u32, u32, Vec<i32>) {
    use crate::server::proto::hold::Kind;
    let lasting = drain.holds.iter().filter(|hold| hold.kind() != Kind::InFlight).map(|hold| hold.kind);
    (drain.phase(), drain.sessions, if drain.sessions == 0 { drain.in_flight } else { 0 }, lasting.collect())
}
