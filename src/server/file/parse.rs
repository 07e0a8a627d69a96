//! Reads the services file. Every error has a line, a column, the service, the field, the cause and the fix.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde_saphyr::Spanned;

use super::anchors::{MAX_NODES, TooLarge, fields_with_anchors};
use super::yaml::{Node, Value};
use crate::drain::model::{Health, Membership, Name, PodSpec, Port, Protocol, ServiceSpec};
use crate::session::id::PodUid;
use crate::session::settings::{ALL_KEYS, Settings, excerpt, suggest};

pub const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Services {
    pub services: Vec<ServiceSpec>,
    pub pods: BTreeMap<PodUid, PodSpec>,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}, column {column}: {problem}")]
pub struct BadFile {
    line: u64,
    column: u64,
    problem: String,
}

pub fn parse(bytes: &[u8]) -> Result<Services, BadFile> {
    let text = decode(bytes)?;
    let anchored = fields_with_anchors(&text).map_err(|TooLarge { line, column }| {
        let problem =
            format!("has more than {MAX_NODES} values with its aliases written out; list fewer, or split the file");
        BadFile { line, column, problem }
    })?;
    let root = read_yaml(&text)?;
    // An editor that empties the file before it writes must not drain every endpoint.
    let missing = || bad(&root, "services: is missing; list the services under it, or write `services: []` for none");
    if matches!(root.value, Value::Null) {
        return Err(missing());
    }
    let mut list = None;
    for (key, node) in map(&root, "the file")? {
        match normal(key).as_str() {
            "services" => list = Some(items(node, "services")?),
            // Such fields hold values that the services share. Compose files name them `x-...`.
            other if other.starts_with("x-") || anchored.contains(&key.value) => {}
            other => {
                return Err(bad(key, format!("{}: is not a field; {}", excerpt(other), suggest(other, &["services"]))));
            }
        }
    }
    let mut file = Services::default();
    for node in list.ok_or_else(missing)? {
        file.add(node)?;
    }
    Ok(file)
}

impl Services {
    fn add(&mut self, node: &Node) -> Result<(), BadFile> {
        let fields = map(node, "a service")?;
        let (name_node, name) = name_in(node, fields, "a service")?;
        let object = format!("service {name}");
        if self.services.iter().any(|other| other.name.name == name) {
            return Err(bad(name_node, format!("{object}: name: is used twice; give each service its own")));
        }
        let (mut settings, mut listen, mut endpoints) = (Settings::default(), None, None);
        for (key, value) in fields {
            match normal(key).as_str() {
                "name" => {}
                "listen" => listen = Some((value, address(value, &format!("{object}: listen"))?)),
                "endpoints" => endpoints = Some(items(value, &format!("{object}: endpoints"))?),
                known if ALL_KEYS.contains(&known) => {
                    let text = text_or_list(value, &format!("{object}: {known}"))?;
                    settings.set(known, &text).map_err(|error| bad(value, format!("{object}: {error}")))?;
                }
                other => {
                    let fix = suggest(other, &[&["name", "listen", "endpoints"], &ALL_KEYS[..]].concat());
                    return Err(bad(key, format!("{object}: {}: is not a field; {fix}", excerpt(other))));
                }
            }
        }
        let missing = |field: &str, fix: &str| bad(node, format!("{object}: {field}: is missing; {fix}"));
        let (listen_node, listen) =
            listen.ok_or_else(|| missing("listen", "give Envoy's address, such as 127.0.0.1:10000"))?;
        let endpoints =
            endpoints.ok_or_else(|| missing("endpoints", "list them, or write `endpoints: []` for none"))?;
        let clashes = |port: &Port| {
            let (a, b) = (port.listen.ip(), listen.ip());
            port.listen.port() == listen.port() && (a == b || a.is_unspecified() || b.is_unspecified())
        };
        if let Some(other) = self.services.iter().find(|other| other.ports.iter().any(clashes)) {
            return Err(bad(
                listen_node,
                format!("{object}: listen: {listen} is taken by service {}; use another port", other.name),
            ));
        }
        let name = Name::new("", name);
        self.add_endpoints(&name, &endpoints)?;
        self.services.push(ServiceSpec {
            name,
            hashed: settings.is_hashable().then_some((0, String::new())).into_iter().collect(),
            settings,
            ports: vec![Port { number: 0, protocol: Protocol::Auto, listen }],
            generated_cookie: None,
        });
        Ok(())
    }

    fn add_endpoints(&mut self, service: &Name, endpoints: &[&Node]) -> Result<(), BadFile> {
        let (mut names, mut addresses) = (BTreeSet::new(), BTreeSet::new());
        for node in endpoints {
            let unnamed = format!("service {service}: an endpoint");
            let fields = map(node, &unnamed)?;
            let (name_node, name) = name_in(node, fields, &unnamed)?;
            let object = format!("service {service}: endpoint {name}");
            let mut found = None;
            for (key, value) in fields {
                match normal(key).as_str() {
                    "name" => {}
                    "address" => found = Some((value, address(value, &format!("{object}: address"))?)),
                    other => {
                        let fix = suggest(other, &["name", "address"]);
                        return Err(bad(key, format!("{object}: {}: is not a field; {fix}", excerpt(other))));
                    }
                }
            }
            let missing = || bad(node, format!("{object}: address: is missing; write one such as 127.0.0.1:8001"));
            let (address_node, address) = found.ok_or_else(missing)?;
            if !names.insert(name.clone()) {
                return Err(bad(name_node, format!("{object}: name: is used twice; give each endpoint its own")));
            }
            if !addresses.insert(address) {
                return Err(bad(address_node, format!("{object}: address: {address} is listed twice; keep one")));
            }
            // A new name at an old address, or an old name at a new one, is another process.
            let uid = PodUid::from(format!("{name}@{address}").as_str());
            let pod = self.pods.entry(uid.clone()).or_insert_with(|| PodSpec {
                uid,
                name: Name::new("", name),
                health: Health::Ready,
                started: None,
                stateful: false,
                hook: None,
                deletion: None,
                services: BTreeMap::new(),
            });
            pod.services.insert(service.clone(), Membership { addresses: [(0, address)].into(), ..Default::default() });
        }
        Ok(())
    }
}

/// UTF-8, or the UTF-16 that Windows tools write.
fn decode(bytes: &[u8]) -> Result<String, BadFile> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => Ok(wide(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] => Ok(wide(rest, u16::from_be_bytes)),
        // Whatever is not UTF-8 is harmless in a comment, and is refused with its place anywhere else.
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Ok(String::from_utf8_lossy(rest).into_owned()),
    }
}

fn read_yaml(text: &str) -> Result<Node, BadFile> {
    // The size is already known to be within bounds. The defaults would refuse a file for merely using an anchor often.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            enforce_alias_anchor_ratio: false,
            max_aliases: MAX_NODES,
            max_anchors: MAX_NODES,
            max_merge_keys: MAX_NODES,
            max_nodes: MAX_NODES,
            max_events: 4 * MAX_NODES,
            max_recorded_anchor_events: 4 * MAX_NODES,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 2 * MAX_NODES },
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let (line, column) = error.location().map_or((1, 1), |at| (at.line().max(1), at.column().max(1)));
        let cause = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let cause: String =
            cause.split(" at line ").next().unwrap_or_default().chars().filter(|c| !c.is_control()).take(200).collect();
        let fix = "indent with spaces, write each field once, and quote a value that has { or : in it";
        BadFile { line, column, problem: format!("is not valid YAML ({cause}); {fix}") }
    })
}

fn bad<T>(at: &Spanned<T>, problem: impl Into<String>) -> BadFile {
    BadFile { line: at.referenced.line().max(1), column: at.referenced.column().max(1), problem: problem.into() }
}

fn normal(key: &Spanned<String>) -> String {
    key.value.trim().to_ascii_lowercase().replace('_', "-")
}

fn map<'a>(node: &'a Node, object: &str) -> Result<&'a [(Spanned<String>, Node)], BadFile> {
    let Value::Map(fields) = &node.value else {
        return Err(bad(node, format!("{object}: is not a map; write its fields as `field: value`")));
    };
    let mut seen = BTreeSet::new();
    match fields.iter().find(|(key, _)| !seen.insert(normal(key))) {
        Some((key, _)) => Err(bad(key, format!("{object}: {}: is given twice; keep one", excerpt(&key.value)))),
        None => Ok(fields),
    }
}

fn items<'a>(node: &'a Node, field: &str) -> Result<Vec<&'a Node>, BadFile> {
    match &node.value {
        Value::List(_) => Ok(flattened(node)),
        _ => Err(bad(node, format!("{field}: is not a list; start each item with `- `, or write [] for none"))),
    }
}

/// YAML cannot join lists, so a list in a list stands for its items: `[*shared, one-more]`.
fn flattened(node: &Node) -> Vec<&Node> {
    match &node.value {
        Value::List(items) => items.iter().flat_map(flattened).collect(),
        _ => vec![node],
    }
}

fn text<'a>(node: &'a Node, field: &str) -> Result<&'a str, BadFile> {
    match &node.value {
        Value::Text(text) => Ok(text.trim()),
        Value::Null => Err(bad(node, format!("{field}: is empty; give it a value"))),
        _ => Err(bad(node, format!("{field}: is not text; write one value, in quotes if it has [, {{ or : in it"))),
    }
}

fn text_or_list(node: &Node, field: &str) -> Result<String, BadFile> {
    let items = flattened(node).into_iter().map(|item| text(item, field)).collect::<Result<Vec<_>, _>>()?;
    Ok(if items.is_empty() { "none".into() } else { items.join(", ") })
}

fn name_in<'a>(
    node: &Node,
    fields: &'a [(Spanned<String>, Node)],
    object: &str,
) -> Result<(&'a Node, String), BadFile> {
    let Some((_, value)) = fields.iter().find(|(key, _)| normal(key) == "name") else {
        return Err(bad(node, format!("{object}: name: is missing; add one, such as `name: chat`")));
    };
    let name = text(value, &format!("{object}: name"))?;
    if name.is_empty() || name.len() > 253 || !name.chars().all(|c| c.is_alphanumeric() || "-_.@".contains(c)) {
        let fix = "write up to 253 letters, digits and -_.@";
        return Err(bad(value, format!("{object}: name: {} is not a name; {fix}", excerpt(name))));
    }
    Ok((value, name.into()))
}

fn address(node: &Node, field: &str) -> Result<SocketAddr, BadFile> {
    let text = text(node, field)?;
    let address = text.to_ascii_lowercase().replace("localhost:", "127.0.0.1:").parse::<SocketAddr>();
    address.ok().filter(|address| address.port() != 0).ok_or_else(|| {
        bad(
            node,
            format!("{field}: {} is not an IP address with a port; write one such as 127.0.0.1:8001", excerpt(text)),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "\
services:
  - name: chat
    listen: 127.0.0.1:10000
    session: header:x-session-id
    idle-timeout: 90
    endpoints:
      - { name: 007, address: 127.0.0.1:8001 }
      - { name: chat-1, address: 127.0.0.1:8002 }
";

    fn error(from: &str, to: &str) -> String {
        parse(FILE.replace(from, to).as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let expected = parse(FILE.as_bytes()).unwrap();
        assert_eq!(expected.services[0].settings.idle_timeout().as_secs(), 90);
        assert_eq!(expected.pods.values().next().unwrap().name.name, "007");
        let wide: Vec<u8> = format!("\u{feff}{FILE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            format!("\u{feff}{}", FILE.replace('\n', "  \r\n")).into_bytes(),
            FILE.replace("idle-timeout", "Idle_Timeout").replace("127.0.0.1:8002", "LocalHost:8002").into_bytes(),
            FILE.replace("header:x-session-id", "[header:x-session-id]").into_bytes(),
            [b"# caf\xe9\n", FILE.as_bytes()].concat(),
            wide,
        ] {
            assert_eq!(parse(&bytes).unwrap(), expected);
        }
    }

    /// `count` services, each with `fields` besides its name and listener.
    fn many(count: usize, fields: &str) -> String {
        let service = |n: usize| format!("  - {{ name: s{n}, listen: 127.0.0.1:{}, {fields} }}\n", 10_000 + n);
        format!("services:\n{}", (0..count).map(service).collect::<String>())
    }

    #[test]
    fn a_file_is_read_however_it_shares_its_values() {
        let (a, b) = ("{ name: 007, address: 127.0.0.1:8001 }", "{ name: b, address: 127.0.0.1:8002 }");
        let written_out = many(300, &format!("session: [header:a, cookie:b], idle-timeout: 90, endpoints: [{a}, {b}]"));
        let expected = parse(written_out.as_bytes()).unwrap();
        let common = format!("session: [header:a, cookie:b], endpoints: [{a}, {b}]");
        for (definitions, fields) in [
            (format!("defaults: &all {{ {common}, idle-timeout: 90 }}"), "<<: *all"),
            (format!("x-unused: 1\nx-all: &all {{ {common}, idle-timeout: 5 }}"), "idle-timeout: 90, <<: *all"),
            (format!("shared:\n  - &one {{ {common} }}\n  - &two {{ idle-timeout: 90 }}"), "<<: [*one, *two]"),
            (format!(".base: &base {{ {common} }}\n.all: &all {{ <<: *base, idle-timeout: 90 }}"), "<<: *all"),
            (
                format!("pools:\n  blue: &blue [{a}]\n  b: &b {b}\nidle: &idle 90\nids: &ids [header:a]"),
                "session: [*ids, cookie:b], idle-timeout: *idle, endpoints: [*blue, *b]",
            ),
        ] {
            let file = format!("{definitions}\n{}", many(300, fields));
            assert_eq!(parse(file.as_bytes()).unwrap(), expected, "{definitions}");
        }

        let copy =
            FILE.replace("- name: chat", "- &chat\n    name: chat") + "  - { <<: *chat, name: b, listen: 127.0.0.1:1 }";
        let file = parse(copy.as_bytes()).unwrap();
        assert!(file.services[0].settings == file.services[1].settings && file.services[1].name.name == "b");
        assert_eq!(file.pods.values().map(|pod| pod.services.len()).collect::<Vec<_>>(), [2, 2]);
    }

    #[test]
    fn hundreds_of_services_can_share_a_long_list_of_endpoints() {
        let pool: String = (1..=200).map(|n| format!("  - {{ name: e{n}, address: 10.0.0.{n}:80 }}\n")).collect();
        let file = parse(format!("pool: &pool\n{pool}{}", many(300, "endpoints: *pool")).as_bytes()).unwrap();
        assert!(file.pods.len() == 200 && file.pods.values().all(|pod| pod.services.len() == 300));
    }

    #[test]
    fn a_top_level_field_that_nothing_can_refer_to_is_a_mistake() {
        let error = error("services:", "pool: &pool []\ndefaults: { idle-timeout: 5 }\nservices: &all");
        assert!(error.starts_with("line 2, column 1: \"defaults\": is not a field"), "{error}");
    }

    #[test]
    fn an_alias_bomb_is_refused_before_it_is_expanded() {
        for (start, end) in [("[", "]"), ("{ <<: [", "] }")] {
            let level = |n: usize| format!("a{n}: &a{n} {start}{}{end}\n", vec![format!("*a{}", n - 1); 10].join(", "));
            let bomb = format!("a0: &a0 {{ k: v }}\n{}services: []\n", (1..30).map(level).collect::<String>());
            let error = parse(bomb.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with("line 7, ") && error.contains("more than 1000000 values"), "{error}");
        }
        assert!(parse(b"services: &loop [*loop]").is_err());
        let long_text = format!("a: &a {}\nx-b: [{}]\nservices: []\n", "x".repeat(1 << 20), ["*a"; 200].join(", "));
        assert!(parse(long_text.as_bytes()).is_err());
    }

    #[test]
    fn an_error_names_place_object_field_cause_and_fix() {
        let errors = [
            error("90", "soon"),
            error("idle-timeout", "idle-timout"),
            error("127.0.0.1:8002", "chat.example:8002"),
            error("127.0.0.1:8002", "127.0.0.1:8001"),
            error("    listen: 127.0.0.1:10000\n", ""),
            error("    session", "\tsession"),
            error("name: chat\n", "name: \"a|b\\e[2J\"\n"),
            error("    idle-timeout: 90\n", "    idle-timeout: 90\n    idle-timeout: 5\n"),
            error(FILE, "# nothing yet\n"),
            error("8002 }\n", "8002 }\n  - { name: shop, listen: 0.0.0.0:10000, endpoints: [] }\n"),
        ];
        insta::assert_snapshot!(errors.join("\n"));
    }
}
