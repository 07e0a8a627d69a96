//! A `restart-unless` condition, which is compiled within limits and evaluated against a failure.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use cel::{Context, Env, IdedExpr, Program, Value};
use tokio::sync::{Semaphore, oneshot};

use super::check::check;
use super::failure::Failure;
use crate::lifecycle::text::printable;
use crate::session::settings::excerpt;
use crate::session::time::Time;

pub const MAX_BYTES: usize = 2048;
const MAX_DEPTH: u16 = 24;
/// The parser and the interpreter recurse, with large frames.
const STACK_BYTES: usize = 32 << 20;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings).expect("the string functions are not among the standard ones");
    Arc::new(env)
});
static DURATION: LazyLock<Program> = LazyLock::new(|| ENV.compile("duration(text)").expect("it is valid"));
static MATCH: LazyLock<Program> = LazyLock::new(|| ENV.compile("''.matches(text)").expect("it is valid"));

#[derive(Debug)]
pub struct Condition {
    expression: IdedExpr,
    pub reads_failures: bool,
}

impl Condition {
    /// The error gives the cause and the fix.
    pub async fn compile(source: &str) -> Result<Self, String> {
        if source.len() > MAX_BYTES {
            return Err(format!("is longer than the limit of {MAX_BYTES} bytes; shorten it"));
        }
        let source = source.to_owned();
        apart(move || Self::parse(&source)).await
    }

    /// Returns the first of `failures` that matches. `history` has those and the earlier failures of all containers.
    pub async fn first_match(
        self: Arc<Self>,
        failures: Vec<Failure>,
        history: Vec<Failure>,
        now: Time,
    ) -> Result<Option<Failure>, String> {
        apart(move || {
            let mut result = Ok(None);
            for failure in failures {
                match self.holds(&failure, &history, now) {
                    Ok(true) => return Ok(Some(failure)),
                    Ok(false) => {}
                    Err(error) => {
                        result = Err(format!("failed when it was run: {}", printable(&error.to_string(), 200)))
                    }
                }
            }
            result
        })
        .await
    }

    fn parse(source: &str) -> Result<Self, String> {
        let parsed = ENV.parser().max_recursion_depth(MAX_DEPTH).error_recovery_limit(1).parse(source);
        let expression = parsed.map_err(|errors| {
            if errors.to_string().to_ascii_lowercase().contains("recursion") {
                return format!("is nested deeper than the limit of {MAX_DEPTH}; flatten it");
            }
            let first = errors.errors.iter().find(|error| error.pos.0 > 0).or(errors.errors.first());
            let place =
                first.map(|it| format!(" at line {}, column {}: {}", it.pos.0, it.pos.1, printable(&it.msg, 100)));
            format!("is not CEL{}; write a condition such as reason == 'OOMKilled'", place.unwrap_or_default())
        })?;
        let checked = check(&expression)?;
        if let Some(bad) = checked.patterns.iter().find(|pattern| apply(&MATCH, pattern).is_err()) {
            return Err(format!(
                "has the pattern {}, which is not a regular expression; use RE2's syntax",
                excerpt(bad)
            ));
        }
        if let Some(bad) = checked.durations.iter().find(|duration| apply(&DURATION, duration).is_err()) {
            return Err(format!(
                "has {}, which is not a CEL duration; write one such as '90s' or '1h30m'",
                excerpt(bad)
            ));
        }
        Ok(Self { reads_failures: checked.reads_failures, expression })
    }

    fn holds(&self, failure: &Failure, history: &[Failure], now: Time) -> Result<bool, cel::ExecutionError> {
        let mut context = Context::with_env(ENV.clone());
        let mut recent = Vec::new();
        for earlier in history.iter().filter(|earlier| self.reads_failures && earlier.container == failure.container) {
            let age = apply(&DURATION, &format!("{}s", now.since(earlier.time.unwrap_or(now)).as_secs()))?;
            recent.push(Value::from(fields(earlier).into_iter().chain([("age", age)]).collect::<HashMap<_, _>>()));
            if earlier.id == failure.id {
                break;
            }
        }
        context.add_variable_from_value("failures", recent);
        fields(failure).into_iter().for_each(|(name, value)| context.add_variable_from_value(name, value));
        Ok(context.resolve(&self.expression)? == Value::Bool(true))
    }
}

fn fields(failure: &Failure) -> [(&'static str, Value); 6] {
    [
        ("container", failure.container.as_str().into()),
        ("reason", failure.reason.as_str().into()),
        ("message", failure.message.as_str().into()),
        ("exitCode", Value::Int(failure.exit_code.into())),
        ("signal", Value::Int(failure.signal.into())),
        ("restartCount", Value::Int(failure.restart_count.into())),
    ]
}

fn apply(program: &Program, text: &str) -> cel::ResolveResult {
    let mut context = Context::with_env(ENV.clone());
    context.add_variable_from_value("text", text);
    program.execute(&context)
}

/// Runs `work` on its own thread, so that a user's condition cannot delay a request, and a panic affects nothing else.
async fn apart<T: Send + 'static>(work: impl FnOnce() -> Result<T, String> + Send + 'static) -> Result<T, String> {
    static TURNS: Semaphore = Semaphore::const_new(4);
    let (turn, (sender, result)) = (TURNS.acquire().await, oneshot::channel());
    let thread = std::thread::Builder::new().name("condition".into()).stack_size(STACK_BYTES).spawn(move || {
        let _turn = turn;
        let _ = sender.send(work());
    });
    thread.map_err(|error| format!("could not be run: {error}; try again"))?;
    result.await.unwrap_or_else(|_| Err("made the CEL interpreter fail; write it more simply".into()))
}
