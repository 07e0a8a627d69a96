//! The docs list the metrics that the coordinator and the lifecycle modules serve, and no other.

use std::collections::BTreeSet;

use crate::kube::metrics_pages;
use crate::kube::workload::Spec;

/// A page names a metric in full, or in the first column of a table whose header has the prefix.
fn metrics_on(page: &str) -> Vec<String> {
    let page = std::fs::read_to_string(format!("{}/docs/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let spans = |text: &str| -> Vec<String> {
        text.split('`').skip(1).step_by(2).map(|span| span.split('{').next().unwrap().into()).collect()
    };
    let (mut names, mut prefix) = (Vec::new(), None);
    for line in page.lines() {
        let first_cell = line.strip_prefix('|').map(|row| spans(row.split('|').next().unwrap()));
        match (first_cell, &prefix) {
            (Some(cell), Some(prefix)) => names.extend(cell.iter().map(|name| format!("{prefix}{name}"))),
            (Some(cell), None) => prefix = cell.first().and_then(|span| span.strip_suffix('…')).map(String::from),
            (None, _) => prefix = None,
        }
        names.extend(spans(line).into_iter().filter(|span| !span.ends_with('…')));
    }
    names.retain(|name| name.starts_with("drainkeeper_"));
    names
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_docs_list_the_real_metrics() {
    let _has_metrics_by_service = Spec::new("metrics").replicas(0).create().await;
    let page = [metrics_pages("coordinator").await, metrics_pages("lifecycle").await].concat().concat();
    let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let served: BTreeSet<String> =
        types.map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" })).collect();
    let listed: BTreeSet<String> =
        ["api", "jobs", "startup", "node-gate", "restart-guard"].into_iter().flat_map(metrics_on).collect();
    assert!(served == listed, "undocumented: {:?}; only documented: {:?}", &served - &listed, &listed - &served);
}
