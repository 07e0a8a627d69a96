//! The reference pages list what the code has, and nothing else. `tests/cluster/reference.rs` covers the metrics.

use std::collections::BTreeSet;
use std::fs::{read_dir, read_to_string};
use std::path::Path;

use clap::{CommandFactory, ValueEnum};
use serde_json::Value;

use super::Cli;
use super::doctor::Check;
use crate::cluster::istio::proxyless;
use crate::cluster::service::ACCEPTED_FINDINGS;
use crate::drain::faults::FaultKind;
use crate::session::settings::ALL_KEYS;

const CHART: &str = "deploy/helm/drainkeeper";

fn read(path: impl AsRef<Path>) -> String {
    read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// The code spans in one column of the page's table whose header row starts with `header`.
fn column(page: &str, header: &str, index: usize) -> Vec<String> {
    let page = read(format!("docs/{page}.md"));
    let rows = page.lines().skip_while(|line| !line.starts_with(header)).skip(2);
    let cells = rows.take_while(|line| line.starts_with('|')).map(|row| row.split('|').nth(index + 1).unwrap());
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect()
}

#[track_caller]
fn assert_same(code: impl IntoIterator<Item = impl ToString>, docs: impl IntoIterator<Item = impl ToString>) {
    let code: BTreeSet<String> = code.into_iter().map(|name| name.to_string()).collect();
    let docs: BTreeSet<String> = docs.into_iter().map(|name| name.to_string()).collect();
    assert!(code == docs, "undocumented: {:?}; only documented: {:?}", &code - &docs, &docs - &code);
}

#[test]
fn settings() {
    assert_same(
        ALL_KEYS.into_iter().chain([proxyless::CALLERS, ACCEPTED_FINDINGS]),
        column("settings", "| Setting | Default", 0),
    );
}

#[test]
fn commands_and_the_flags_that_are_named() {
    let (cli, usages) = (Cli::command(), column("api", "| Command | Job", 0));
    let commands: Vec<_> = cli.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    assert_same(commands.iter().map(|it| it.get_name()), usages.iter().filter_map(|usage| usage.split(' ').next()));
    for usage in &usages {
        let mut words = usage.split([' ', '[', ']']);
        let command = cli.find_subcommand(words.next().unwrap()).unwrap();
        let spellings = command.get_arguments().flat_map(|flag| {
            [flag.get_long().map(|it| format!("--{it}")), flag.get_short().map(|it| format!("-{it}"))]
        });
        let spellings: Vec<String> = spellings.flatten().collect();
        assert!(
            words.filter(|word| word.starts_with('-')).all(|flag| spellings.iter().any(|it| it == flag)),
            "{usage}"
        );
    }
    for command in commands {
        command.get_arguments().for_each(|flag| assert!(flag.get_help().is_some(), "{command} {}", flag.get_id()));
    }
}

#[test]
fn doctors_checks() {
    assert_same(Check::value_variants(), column("api", "| Check | Finds", 0));
}

#[test]
fn events() {
    let tables = [
        ("api", "| On | Reason", 1),
        ("jobs", "| Event on the pod", 0),
        ("startup", "| Event on the pod", 0),
        ("node-gate", "| On | Reason", 1),
        ("restart-guard", "| Reason | When", 0),
    ];
    let documented = tables.into_iter().flat_map(|(page, header, index)| column(page, header, index));
    assert_same(read("src/cluster/reasons.rs").split('"').skip(1).step_by(2), documented);
}

#[test]
fn faults() {
    let (api, operations) = (read("docs/api.md"), read("docs/operations.md"));
    let kinds =
        api.lines().find_map(|line| line.strip_prefix("| `fault{kind}`")).unwrap().split('`').skip(1).step_by(2);
    assert_same(FaultKind::ALL.map(FaultKind::name), kinds);
    for kind in FaultKind::ALL.map(FaultKind::name) {
        assert!(operations.contains(&format!("`{kind}`")), "docs/operations.md lacks {kind}");
    }
}

/// `values.yaml` is the reference for the chart.
#[test]
fn helm_values() {
    /// The paths that the schema names, below `prefix`.
    fn paths(schema: &Value, root: &Value, prefix: &str) -> Vec<String> {
        let schema = schema["$ref"].as_str().map_or(schema, |target| root.pointer(&target[1..]).unwrap());
        let Some(properties) = schema["properties"].as_object() else { return vec![prefix.into()] };
        properties.iter().flat_map(|(name, schema)| paths(schema, root, &format!("{prefix}/{name}"))).collect()
    }
    let schema: Value = serde_json::from_str(&read(format!("{CHART}/values.schema.json"))).unwrap();
    let values: Value = serde_saphyr::from_str(&read(format!("{CHART}/values.yaml"))).unwrap();
    let mut accepted = paths(&schema, &schema, "");
    // Helm passes these to a chart that is another's dependency.
    accepted.retain(|path| !["/global", "/enabled"].contains(&path.as_str()));
    assert_same(&accepted, accepted.iter().filter(|path| values.pointer(path).is_some()));

    let directory = read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(CHART).join("templates")).unwrap();
    let templates: String = directory.map(|file| read(file.unwrap().path())).collect();
    for path in accepted {
        let (first, last) = (path.split('/').nth(1).unwrap(), path.rsplit('/').next().unwrap());
        let is_used = templates.contains(&format!(".Values.{first}")) && templates.contains(&format!(".{last}"));
        assert!(is_used, "no template reads {path}");
    }
}
