//! Users, a proxy and pods around one fleet, a tenth of a second at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IteratorRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::jar::Jar;
use super::server::{Response, SCOPES, Server, has_expiring_cookie};
use crate::drain::exchange::Exchange;
use crate::drain::placement::Route;
use crate::drain::tests::{World, address, pod, service, uid};

pub const USERS: usize = 5;
const HOST: &str = "shop.example.com";
const TICK: Duration = Duration::from_millis(100);

pub struct Site {
    world: World,
    rng: StdRng,
    scopes: [&'static str; 2],
    servers: BTreeMap<u8, Server>,
    draining: BTreeSet<u8>,
    users: [User; USERS],
    requests: Vec<Request>,
    pub findings: Findings,
}

#[derive(Debug, Default)]
pub struct Findings {
    pub pages: usize,
    pub releases: usize,
    pub off_their_pod: usize,
    pub early_releases: usize,
    /// The most sessions that were counted at once, apart from unreturned ones.
    pub most_sessions: usize,
}

#[derive(Default)]
struct User {
    jar: Jar,
    /// The pod that has its login to the shop.
    home: Option<u8>,
    is_admin: bool,
}

struct Request {
    user: usize,
    path: &'static str,
    pod: u8,
    response: Response,
    /// `None` once the response has passed the proxy.
    exchange: Option<Exchange>,
    /// Until the response reaches the proxy, and then the browser.
    ticks_left: u32,
    can_be_lost: bool,
}

impl Site {
    /// No session becomes idle and no drain reaches its deadline, so only a logout frees a pod.
    pub fn new(seed: u64, session: &str) -> Self {
        let timeouts = [("idle-timeout", "10h"), ("max-drain", "10h"), ("unreturned-timeout", "20s")];
        let settings = [&[("session", session), ("ended-by", "/leave")], &timeouts[..]].concat();
        let scopes = SCOPES[seed as usize % SCOPES.len()];
        Self {
            world: World::of(service(&settings), 3),
            rng: StdRng::seed_from_u64(seed),
            scopes,
            servers: (1..=3).map(|n| (n, Server::new(n, scopes))).collect(),
            draining: BTreeSet::new(),
            users: Default::default(),
            requests: Vec::new(),
            findings: Findings::default(),
        }
    }

    /// One user, chosen at random, does the next thing.
    pub fn browse(&mut self) {
        let user = self.rng.random_range(0..USERS);
        let User { home, is_admin, .. } = self.users[user];
        match self.rng.random_range(0..60) {
            // An answer from before the logout would overwrite the new cookie, with or without drainkeeper.
            _ if home.is_none() && self.requests.iter().any(|request| request.user == user) => {}
            _ if home.is_none() => self.send(user, "/login"),
            0 | 1 => self.log_out(user),
            2..8 => self.send(user, if is_admin { "/admin/logout" } else { "/admin/login" }),
            dice => {
                let path = if is_admin && dice < 25 { "/admin/orders" } else { "/cart/items" };
                (0..self.rng.random_range(1..=6)).for_each(|_| self.send(user, path));
                self.findings.pages += 1;
            }
        }
    }

    pub fn replace_a_pod(&mut self) {
        let (old, new) = (self.any_ready_pod(), self.servers.keys().max().unwrap() + 1);
        self.world.apply(pod(new));
        self.servers.insert(new, Server::new(new, self.scopes));
        self.drain(old);
    }

    /// Everybody logs out and every pod drains. Returns the pods that are still held two minutes later.
    pub fn close(&mut self) -> BTreeSet<u8> {
        while !self.requests.is_empty() || self.users.iter().any(|user| user.home.is_none()) {
            for user in 0..USERS {
                if self.users[user].home.is_none() && self.requests.iter().all(|request| request.user != user) {
                    self.send(user, "/login");
                }
            }
            self.tick();
        }
        (0..USERS).for_each(|user| self.log_out(user));
        self.servers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|n| self.drain(n));
        (0..1200).for_each(|_| self.tick());
        self.draining.clone()
    }

    pub fn tick(&mut self) {
        self.world.now = self.world.now + TICK;
        let mut due: Vec<Request> = self.requests.extract_if(.., |request| request.ticks_left == 0).collect();
        self.requests.iter_mut().for_each(|request| request.ticks_left -= 1);
        due.shuffle(&mut self.rng);
        for mut request in due {
            match request.exchange.take() {
                Some(exchange) => self.pass_proxy(request, exchange),
                None if request.can_be_lost && self.rng.random_bool(0.1) => {}
                None => self.deliver(request),
            }
        }
        self.world.fleet.advance(self.world.now);
        self.world.fleet.take_outbox();
        self.stop_released_pods();
        let returned = |n: &u8| self.world.sessions(*n) - self.world.fleet.unreturned_on(&uid(*n)) as usize;
        self.findings.most_sessions = self.findings.most_sessions.max(self.servers.keys().map(returned).sum());
    }

    fn log_out(&mut self, user: usize) {
        let path = if self.rng.random_bool(0.5) { "/logout" } else { "/leave" };
        self.send(user, path);
        (self.users[user].home, self.users[user].is_admin) = (None, false);
    }

    fn send(&mut self, user: usize, path: &'static str) {
        let cookies = self.users[user].jar.field(HOST, path, self.world.now);
        let exchange = self.world.begin(&[(":authority", HOST), (":path", path), ("cookie", &cookies)]);
        let pod = match exchange.route {
            Route::Pinned(_, at) | Route::Placed(_, at) => *self.servers.keys().find(|n| address(**n) == at).unwrap(),
            _ => self.any_ready_pod(),
        };
        self.findings.off_their_pod += usize::from(self.users[user].home.is_some_and(|home| home != pod));
        let response = self.servers.get_mut(&pod).unwrap().handle(path, &cookies, &mut self.rng);
        // A long poll outlasts more new cookies than a session keeps.
        let is_long_poll = path == "/cart/items" && self.rng.random_bool(0.005);
        let ticks_left = self.rng.random_range(if is_long_poll { 200..400 } else { 0..8 });
        // If the cookie of a lost login then expired, nobody could ever log that session out.
        let can_be_lost = path != "/login" || !has_expiring_cookie(&cookies);
        self.requests.push(Request { user, path, pod, response, exchange: Some(exchange), ticks_left, can_be_lost });
    }

    fn pass_proxy(&mut self, request: Request, mut exchange: Exchange) {
        let cookies = request.response.cookies.iter().map(|field| ("set-cookie", field.as_str()));
        let fields: Vec<_> = cookies.chain([(":status", request.response.status)]).collect();
        self.world.answer(&mut exchange, request.pod, &fields);
        self.world.fleet.finish(&mut exchange, self.world.now);
        self.requests.push(Request { ticks_left: self.rng.random_range(0..3), ..request });
    }

    fn deliver(&mut self, Request { user, path, pod, response, .. }: Request) {
        let user = &mut self.users[user];
        response.cookies.iter().for_each(|field| user.jar.store(field, HOST, path, self.world.now));
        match (path, response.status) {
            ("/login", _) => user.home = Some(pod),
            ("/admin/login", _) => user.is_admin = true,
            ("/admin/logout", _) | ("/admin/orders", "401") => user.is_admin = false,
            _ => {}
        }
    }

    fn any_ready_pod(&mut self) -> u8 {
        *self.servers.keys().filter(|n| !self.draining.contains(n)).choose(&mut self.rng).unwrap()
    }

    fn drain(&mut self, n: u8) {
        self.world.fleet.start_drain(&uid(n), self.world.now);
        self.draining.insert(n);
    }

    fn stop_released_pods(&mut self) {
        for n in self.draining.extract_if(.., |n| self.world.released(*n).is_some()).collect::<Vec<_>>() {
            self.findings.releases += 1;
            self.findings.early_releases += usize::from(self.users.iter().any(|user| user.home == Some(n)));
            self.world.fleet.remove_pod(&uid(n), self.world.now);
            self.servers.remove(&n);
        }
    }
}
