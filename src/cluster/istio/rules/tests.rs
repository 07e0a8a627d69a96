//! The Service is `shop/chat`, and the root namespace is `istio-system`.

use serde_json::json;

use super::*;

const FULL: &str = "chat.shop.svc.cluster.local";
const ROOT: &str = DEFAULT_ROOT_NAMESPACE;

fn balancing(rules: &[Rule]) -> Balancing {
    Balancing::of(&"shop/chat".into(), &[80, 81], "cluster.local", rules.iter())
}

fn hash(key: Value) -> Value {
    json!({ "loadBalancer": { "consistentHash": key } })
}

/// It hashes the header `name` and has a subset of that name, so that each shows where it came from.
fn rule(namespace: &str, host: &str, name: &str, more: Value) -> Rule {
    let policy = hash(json!({ "httpHeaderName": name }));
    let mut spec = json!({ "host": host, "trafficPolicy": policy, "subsets": [{ "name": name }] });
    json_patch::merge(&mut spec, &more);
    Rule::parse(namespace, &spec).unwrap()
}

fn plain(namespace: &str, host: &str, name: &str) -> Rule {
    rule(namespace, host, name, json!({}))
}

fn exported(namespace: &str, name: &str, to: &[&str]) -> Rule {
    rule(namespace, FULL, name, json!({ "exportTo": to }))
}

fn selecting(namespace: &str, name: &str) -> Rule {
    rule(namespace, FULL, name, json!({ "workloadSelector": { "matchLabels": { "app": name } } }))
}

/// `KEYS / SUBSETS`.
fn summary(found: &Balancing) -> String {
    let keys: Vec<String> = found.keys.iter().map(|key| key.to_string().replace("header:", "")).collect();
    format!("{} / {}", keys.join(" "), found.subsets.keys().cloned().collect::<Vec<_>>().join(" "))
}

fn outcome(rules: &[Rule]) -> String {
    summary(&balancing(rules))
}

#[test]
fn a_rule_in_another_namespace_changes_nothing() {
    let theirs = [
        plain("other", FULL, "theirs"),
        plain("other", "*.shop.svc.cluster.local", "theirs"),
        exported("other", "theirs", &["shop"]),
        exported("other", "theirs", &["."]),
        selecting("other", "theirs"),
        rule("other", FULL, "theirs", json!({ "trafficPolicy": null })),
    ];
    let ours = [
        vec![],
        vec![plain("shop", "chat", "own")],
        vec![plain("shop", "*.local", "own")],
        vec![rule("shop", "chat", "own", json!({ "trafficPolicy": null }))],
        vec![exported("shop", "own", &["other"])],
        vec![plain(ROOT, "*", "root")],
    ];
    for (theirs, ours) in theirs.iter().flat_map(|theirs| ours.iter().map(move |ours| (theirs, ours))) {
        assert_eq!(balancing(&[std::slice::from_ref(theirs), ours].concat()), balancing(ours), "{theirs:?}");
    }
}

#[test]
fn the_services_namespace_comes_before_the_root_namespace() {
    let root = plain(ROOT, FULL, "root");
    assert_eq!(outcome(std::slice::from_ref(&root)), "root / root");
    assert_eq!(outcome(&[root.clone(), plain("shop", "*.local", "own")]), "own / own");
    assert_eq!(outcome(&[root, rule("shop", "chat", "own", json!({ "trafficPolicy": null }))]), " / own");
}

#[test]
fn the_closest_host_of_a_namespace_wins() {
    let mut rules = Vec::new();
    for (host, name) in [("*", "any"), ("*.local", "far"), ("*.shop.svc.cluster.local", "near"), ("chat", "exact")] {
        rules.push(plain("shop", host, name));
        assert_eq!(outcome(&rules), format!("{name} / {name}"));
    }
}

#[test]
fn only_a_name_without_a_dot_is_completed_and_with_the_rules_own_namespace() {
    for host in ["chat.shop", "chat.shop.svc", "chat.shop.svc.example.com", "*.other.svc.cluster.local", "cart"] {
        assert_eq!(outcome(&[plain("shop", host, "own")]), " / ", "{host}");
    }
    assert_eq!(outcome(&[plain(ROOT, "chat", "root")]), " / ");
}

#[test]
fn a_root_rule_counts_only_if_it_is_exported_to_the_service() {
    for to in [&["*"][..], &["shop"], &[".", "shop"]] {
        assert_eq!(outcome(&[exported(ROOT, "root", to)]), "root / root", "{to:?}");
    }
    for private in [exported(ROOT, "root", &["."]), exported(ROOT, "root", &["other"]), selecting(ROOT, "root")] {
        assert_eq!(outcome(&[private]), " / ");
    }
}

#[test]
fn the_services_own_rules_count_whoever_they_are_for() {
    for own in [exported("shop", "own", &["."]), exported("shop", "own", &["gateway"]), selecting("shop", "own")] {
        assert_eq!(outcome(&[own]), "own / own");
    }
}

#[test]
fn the_key_is_that_of_the_usual_callers_and_the_subsets_are_everyones() {
    let usual = plain("shop", "chat", "usual").created_at(Time(9));
    assert_eq!(outcome(&[selecting("shop", "few"), usual.clone()]), "usual / few usual");
    // Of two rules that reach a caller and do not merge, istiod gives it the newer.
    let for_gateway = |created| exported("shop", "few", &["gateway"]).created_at(Time(created));
    assert_eq!(outcome(&[for_gateway(10), usual.clone()]), "usual / few usual");
    assert_eq!(outcome(&[for_gateway(8), usual]), "usual / usual");
    // A private rule hides the root namespace's only from callers in its own namespace.
    let private = rule("shop", "chat", "own", json!({ "exportTo": ["."], "trafficPolicy": null }));
    assert_eq!(outcome(&[private, plain(ROOT, "*", "root")]), "root / own root");
}

#[test]
fn rules_for_one_host_merge_by_age() {
    let subset = |version: &str| json!({ "subsets": [{ "name": "shared", "labels": { "version": version } }] });
    let new = rule("shop", "chat", "new", subset("new")).created_at(Time(2));
    let old = rule("shop", FULL, "old", subset("old")).created_at(Time(1));
    let oldest = rule("shop", "chat", "oldest", json!({ "trafficPolicy": null }));
    let found = balancing(&[new, old, oldest]);
    assert_eq!(summary(&found), "old / oldest shared");
    assert_eq!(found.subsets["shared"]["version"], "old");
}

#[test]
fn rules_merge_only_into_one_that_is_exported_no_further() {
    let no_key = |to: &[&str]| rule("shop", FULL, "old", json!({ "exportTo": to, "trafficPolicy": null }));
    let at_home = |rules: &[Rule]| {
        let resolver = Resolver::new(&"shop/chat".into(), "cluster.local", ROOT, rules.iter());
        summary(&Balancing::of_callers_under(&rules[0], &resolver, &[80]).unwrap())
    };
    assert_eq!(at_home(&[no_key(&["."]), exported("shop", "new", &[".", "gateway"])]), "new / new old");
    assert_eq!(at_home(&[no_key(&[".", "gateway"]), exported("shop", "new", &["."])]), "new / new");
}

#[test]
fn ports_and_subsets_override_the_policy() {
    let mut policy = hash(json!({ "httpCookie": { "name": "lb", "ttl": "0s" } }));
    policy["portLevelSettings"] = json!([{ "port": { "number": 81 } }]);
    let subsets =
        json!([{ "name": "v1" }, { "name": "v2", "trafficPolicy": { "loadBalancer": { "simple": "RANDOM" } } }]);
    let spec = json!({ "host": "chat", "trafficPolicy": policy, "subsets": subsets });
    let found = balancing(&[Rule::parse("shop", &spec).unwrap()]);
    assert_eq!(found.hashed, [(80, "".into()), (80, "v1".into())].into());
    assert_eq!(found.generated_cookie.unwrap().name, "lb");
}
