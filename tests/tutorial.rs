//! Runs the commands of `docs/tutorial.md` as they are written, on Istio with no drainkeeper installed.

use std::collections::HashMap;
use std::path::Path;

use tokio::process::Command;

use crate::support::DRAINKEEPER;

const PAGE: &str = include_str!("../docs/tutorial.md");

fn blocks(language: &str) -> impl Iterator<Item = &str> {
    PAGE.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// Whether the line has the expected line's parts between its ellipses, in order.
fn fits(expected: &str, line: &str) -> bool {
    expected.split('…').try_fold(line, |rest, part| Some(rest.split_once(part.trim())?.1)).is_some()
}

#[tokio::test]
#[ignore = "needs Istio, and no drainkeeper; `make test` runs it"]
async fn its_commands_print_what_it_says() {
    let watch = tempfile::NamedTempFile::new().unwrap();
    // The first block builds and pushes the image. The lab has no registry, and has loaded the image already.
    let mut script = String::from("IMAGE=drainkeeper\n");
    for block in blocks("sh").skip(1) {
        script += &if block.contains("--watch") {
            format!("{} >{} &\ntrap \"kill $!\" EXIT\n", block.trim(), watch.path().display())
        } else {
            block.into()
        };
    }
    let path = format!("{}:{}", Path::new(DRAINKEEPER).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    let output = bash.args(["-ec", &script]).env("PATH", path).current_dir(env!("CARGO_MANIFEST_DIR")).output();
    let output = output.await.unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    println!("{printed}");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let (mut lines, mut pods) = (printed.lines(), HashMap::<&str, &str>::new());
    for expected in blocks("text").flat_map(str::lines) {
        let role = ["chat-OLD", "chat-NEW"].into_iter().find(|role| expected.contains(role));
        let pattern = role.map_or(expected.into(), |role| expected.replace(role, pods.get(role).unwrap_or(&"chat-…")));
        let line = lines.find(|line| fits(&pattern, line)).unwrap_or_else(|| panic!("no line like {pattern:?}"));
        if let Some(role) = role {
            pods.entry(role).or_insert(line.split(' ').next().unwrap());
        }
    }
    assert_ne!(pods["chat-OLD"], pods["chat-NEW"]);
    let watched = std::fs::read_to_string(watch.path()).unwrap();
    for phase in ["DRAINING", "RELEASED"] {
        assert!(watched.contains(&format!("{} {phase}", pods["chat-OLD"])), "{watched}");
    }
}
