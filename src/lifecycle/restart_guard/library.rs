//! Turns the annotation's text into a condition: one that the chart names, the built-in one, or its own CEL.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{anyhow, bail};
use parking_lot::Mutex;

use super::condition::Condition;
use crate::session::settings::{excerpt, suggest};

const SECURITY_DENIAL: &str = "security-denial";
const START_ERRORS: &str = "['CreateContainerError', 'RunContainerError', 'StartError', 'ContainerCannotRun']";
/// Matches the word "policy" on its own, and not as part of a path or a name.
const POLICY: &str = r"(?i)(^|[^a-z0-9_/.-])polic(y|ies)($|[^a-z0-9_/-])";
/// Matches words that say that something was blocked. "Denied" and "refused" count only with who refused or what was
/// refused, so "permission denied" and "connection refused" do not match.
const VERDICT: &str = concat!(
    r"(?i)(^|[^a-z0-9_-])(",
    r"(block(ed|s)|reject(ed|s)|denies|forbid(den|s)|prohibit(ed|s)|prevent(ed|s)|violat(ed|es|ion)|(not |dis)allowed)($|[^a-z0-9_/-])",
    r"|(denied|refused) (by|due|because|per|under|the|this|container|image|exec|creat|start)",
    r"|(policy|container|image|exec|execution|creation|start|operation|request):? (is |was )?(denied|refused))",
);
const MAX_COMPILED: usize = 256;

type Compiled = Result<Arc<Condition>, String>;

pub struct Library {
    named: BTreeMap<String, Arc<Condition>>,
    /// Compiled conditions by their text, which all pods of a template share.
    compiled: Mutex<HashMap<String, Arc<Condition>>>,
}

impl Library {
    /// Each of `conditions` is `NAME=CEL`.
    pub async fn new(conditions: &[String], denial_phrases: &[String]) -> anyhow::Result<Self> {
        let phrases: Vec<_> = denial_phrases.iter().map(|phrase| phrase.trim().to_ascii_lowercase()).collect();
        if phrases.iter().any(String::is_empty) {
            bail!("restartGuard.denialPhrases: an empty phrase would match every error; remove it");
        }
        let more = format!(" || {}.exists(p, message.lowerAscii().contains(p))", serde_json::json!(phrases));
        let more = if phrases.is_empty() { "" } else { &more };
        let denial =
            format!("reason in {START_ERRORS} && (message.matches('{POLICY}') && message.matches('{VERDICT}'){more})");
        let denial = Condition::compile(&denial).await;
        let denial =
            denial.map_err(|cause| anyhow!("restartGuard.denialPhrases: with them, {SECURITY_DENIAL} {cause}"))?;

        let mut named = BTreeMap::from([(SECURITY_DENIAL.to_owned(), Arc::new(denial))]);
        for entry in conditions {
            let (given, source) = entry.split_once('=').unwrap_or((entry, ""));
            let Some(name) = as_name(given) else {
                bail!("restartGuard.conditions: {} is not a name; use letters, digits and dashes", excerpt(given));
            };
            let condition = Condition::compile(source.trim()).await;
            let condition =
                condition.map_err(|cause| anyhow!("restartGuard.conditions.{name}: {} {cause}", excerpt(source)))?;
            named.insert(name, condition.into());
        }
        Ok(Self { named, compiled: Mutex::default() })
    }

    /// The error quotes `text`, and gives the cause and the fix.
    pub async fn find(&self, text: &str) -> Compiled {
        let found = match as_name(text).as_deref() {
            _ if text.trim().is_empty() => self.compile("false").await,
            Some(constant @ ("true" | "false")) => self.compile(constant).await,
            Some(name) => self.named.get(name).cloned().ok_or_else(|| {
                let names: Vec<_> = self.named.keys().map(String::as_str).collect();
                format!("is neither a comparison nor the name of a condition; {}", suggest(name, &names))
            }),
            None => self.compile(text.trim()).await,
        };
        found.map_err(|cause| format!("{} {cause}", excerpt(text.trim())))
    }

    async fn compile(&self, source: &str) -> Compiled {
        if let Some(known) = self.compiled.lock().get(source) {
            return Ok(known.clone());
        }
        let condition = Arc::new(Condition::compile(source).await?);
        let mut compiled = self.compiled.lock();
        if compiled.len() >= MAX_COMPILED {
            compiled.clear();
        }
        compiled.insert(source.into(), condition.clone());
        Ok(condition)
    }
}

fn as_name(text: &str) -> Option<String> {
    let name = text.trim().to_ascii_lowercase().replace('_', "-");
    (!name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')).then_some(name)
}
