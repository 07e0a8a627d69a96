//! One pod of a site with two applications, a shop at `/` and its `/admin`, whose cookies have the same name.

use std::collections::BTreeSet;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

/// The attributes of the shop's cookie and of the admin's.
pub const SCOPES: [[&str; 2]; 4] = [
    ["Path=/", "Path=/admin"],
    ["Path=/", "Path=/; Domain=example.com"],
    ["Path=/; Secure", "Path=/; Secure; Partitioned"],
    ["Path=/; Domain=.Example.com", "Path=/admin/; Domain=example.com"],
];
const REMOVALS: [&str; 3] = ["sid=", "sid=deleted; Max-Age=0", "sid=x; Expires=Thu, 01 Jan 1970 00:00:01 GMT"];
const SHOP: usize = 0;
const ADMIN: usize = 1;

pub struct Server {
    pod: u8,
    scopes: [&'static str; 2],
    /// A cookie's value is one of these, a dot, and a signature.
    logins: BTreeSet<String>,
    serial: u64,
}

pub struct Response {
    pub status: &'static str,
    pub cookies: Vec<String>,
}

pub fn has_expiring_cookie(cookies: &str) -> bool {
    cookies.contains(&format!("sid={ADMIN}-"))
}

impl Server {
    pub fn new(pod: u8, scopes: [&'static str; 2]) -> Self {
        Self { pod, scopes, logins: BTreeSet::new(), serial: 0 }
    }

    pub fn handle(&mut self, path: &str, cookies: &str, rng: &mut StdRng) -> Response {
        let app = if path.starts_with("/admin/") { ADMIN } else { SHOP };
        let values = cookies.split("; ").filter_map(|pair| pair.strip_prefix("sid="));
        let mut sent = values.filter_map(|value| Some((value, value.split_once('.')?.0)));
        let own = sent.find(|(_, login)| login.starts_with(&app.to_string()) && self.logins.contains(*login));
        let cookies = match (path.rsplit('/').next().unwrap(), own) {
            ("login", _) => vec![self.log_in(app)],
            (_, None) => return Response { status: "401", cookies: Vec::new() },
            (action @ ("logout" | "leave"), Some((_, login))) => {
                self.logins.remove(login);
                let removal = |app: usize| format!("{}; {}", REMOVALS.choose(rng).unwrap(), self.scopes[app]);
                match action {
                    "logout" => (app..=ADMIN).map(removal).collect(),
                    // Only `ended-by` shows this logout. It may start an anonymous session.
                    _ => rng.random_bool(0.5).then(|| self.sign(SHOP, "anonymous")).into_iter().collect(),
                }
            }
            (_, Some((value, login))) => match rng.random_range(0..8) {
                0 => Vec::new(),
                1 => vec![self.set(app, value)],
                2 => vec![format!("{}; {}", REMOVALS[1], self.scopes[app]), self.sign(app, login)],
                _ => vec![self.sign(app, login)],
            },
        };
        Response { status: "200", cookies }
    }

    fn log_in(&mut self, app: usize) -> String {
        let login = format!("{app}-{}-{}", self.pod, self.serial);
        self.logins.insert(login.clone());
        self.sign(app, &login)
    }

    fn sign(&mut self, app: usize, login: &str) -> String {
        self.serial += 1;
        self.set(app, &format!("{login}.{}-{}", self.pod, self.serial))
    }

    /// The admin's cookie often expires in the jar.
    fn set(&self, app: usize, value: &str) -> String {
        format!("sid={value}; {}{}", self.scopes[app], if app == ADMIN { "; Max-Age=3" } else { "" })
    }
}
