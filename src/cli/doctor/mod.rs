//! `drainkeeper doctor`: finds what would silently leave sessions unprotected.
//!
//! `survey` reads the cluster once, with the help of `proxy_admin` and `dry_run`. The checks are pure functions of what it found.

mod accepted;
mod ambient;
mod callers;
mod check;
mod dry_run;
mod endpoints;
mod flagger;
mod groups;
mod install;
mod mesh;
mod network_policy;
mod next_version;
mod nodes;
mod pods;
mod proxies;
mod proxy_admin;
mod quota;
mod services;
mod survey;
#[cfg(test)]
mod tests;

use anyhow::ensure;
use serde::Serialize;
use serde_json::json;

pub(in crate::cli) use self::check::Check;
use self::survey::Survey;
use super::{Format, View, say};
use crate::drain::state::plural;
use crate::lifecycle::text::printable;

const MAX_TEXT_BYTES: usize = 2000;
const NAMES_SHOWN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// Sessions will break.
    Error,
    /// Sessions may break, or a rollout will stall.
    Warning,
    /// It may well be as intended, and does not fail the command.
    Note,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Finding {
    severity: Severity,
    check: Check,
    object: String,
    problem: String,
    fix: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, severity: Severity, check: Check, object: &str, problem: &str, fix: &str) {
        let [object, problem, fix] = [object, problem, fix].map(|text| printable(text, MAX_TEXT_BYTES));
        self.0.push(Finding { severity, check, object, problem, fix });
    }

    /// For a sentence of the form `PROBLEM; FIX`.
    fn add_explained(&mut self, severity: Severity, check: Check, object: &str, explained: &str) {
        let (problem, fix) = explained.rsplit_once("; ").unwrap_or((explained, "correct it"));
        self.add(severity, check, object, problem, fix);
    }
}

pub async fn run(view: View) -> anyhow::Result<()> {
    let survey = Survey::take(&view.connection, view.namespace()).await?;
    let findings = examine(&survey);
    let problems = findings.iter().filter(|finding| finding.severity != Severity::Note).count() as u64;
    if view.output == Format::Json {
        say(format_args!("{:#}", json!({ "ok": problems == 0, "findings": findings })))?;
    } else {
        for Finding { severity, check, object, problem, fix } in &findings {
            say(format_args!("{severity:?} [{check}] {object}\n  {problem}\n  Fix: {fix}\n"))?;
        }
        if problems == 0 {
            say(format_args!("No problem found in {}.", plural(survey.services.len() as u64, "service")))?;
        }
    }
    ensure!(problems == 0, "found {}", plural(problems, "problem"));
    Ok(())
}

/// The worst first.
fn examine(survey: &Survey) -> Vec<Finding> {
    let mut findings = Findings::default();
    install::check(survey, &mut findings);
    mesh::check(survey, &mut findings);
    network_policy::check(survey, &mut findings);
    flagger::check(survey, &mut findings);
    for service in &survey.services {
        ambient::check(survey, service, &mut findings);
        dry_run::check(survey, service, &mut findings);
        endpoints::check(survey, service, &mut findings);
        groups::check(survey, service, &mut findings);
        next_version::check(survey, service, &mut findings);
        nodes::check(survey, service, &mut findings);
        pods::check(survey, service, &mut findings);
        proxies::check(survey, service, &mut findings);
        quota::check(survey, service, &mut findings);
        services::check(survey, service, &mut findings);
        callers::check(survey, service, &mut findings);
    }
    accepted::apply(survey, &mut findings);
    findings.0.sort();
    findings.0.dedup();
    findings.0
}

/// `a, b, c and 4 more`.
fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    let (shown, rest) = names.split_at(names.len().min(NAMES_SHOWN));
    shown.join(", ") + &if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) }
}
