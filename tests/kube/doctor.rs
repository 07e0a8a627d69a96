//! Runs doctor on one namespace.

use std::collections::BTreeSet;

use serde_json::Value;
use tokio::process::Command;

use super::{metrics_pages, text};
use crate::support::{DRAINKEEPER, pause, until};

pub async fn findings(namespace: &str) -> Vec<Value> {
    let output = Command::new(DRAINKEEPER).args(["doctor", "-o", "json", "-n", namespace]).output().await.unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ok"], output.status.success());
    report["findings"].as_array().unwrap().clone()
}

/// Waits until the errors and warnings are of exactly these checks, and returns them.
pub async fn expect(namespace: &str, checks: &[&str]) -> Vec<Value> {
    let started = std::time::Instant::now();
    loop {
        let mut problems = findings(namespace).await;
        problems.retain(|finding| finding["severity"] != "note");
        let found: BTreeSet<String> = problems.iter().map(|finding| text(&finding["check"])).collect();
        if found == checks.iter().map(ToString::to_string).collect() {
            return problems;
        }
        assert!(started.elapsed().as_secs() < 90, "doctor should find {checks:?}, and finds {problems:#?}");
        pause(1.0).await;
    }
}

/// Waits until every replica has this sample in its metrics.
pub async fn expect_sample(sample: &str) {
    let has_it = |page: &String| page.lines().any(|line| line.strip_prefix("drainkeeper_") == Some(sample));
    let all_have_it = async || {
        let pages = metrics_pages("coordinator").await;
        (!pages.is_empty() && pages.iter().all(has_it)).then_some(())
    };
    until(sample, 60, all_have_it).await;
}
