//! A service of two pods, and its exchanges written as text.

use super::{Exchange, Route, World, pinned, service};

pub const JSON: &str = "200\ncontent-type: application/json";
pub const TEXT: &str = "200\ncontent-type: text/plain; charset=UTF-8";
pub const EVENTS: &str = "200\ncontent-type: text/event-stream";

/// A request or a response is its first line and then its fields, one on each line. Pod 1 answers, unless another is named.
pub struct App(pub World);

fn fields<'a>(message: &'a str, first_line: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    let mut lines = message.lines();
    let pseudo = first_line.iter().copied().zip(lines.next().unwrap().split(' '));
    pseudo.chain(lines.map(|line| line.split_once(": ").unwrap())).collect()
}

impl App {
    pub fn new(session: &str) -> Self {
        Self::with(&[("session", session)])
    }

    pub fn with(settings: &[(&str, &str)]) -> Self {
        Self(World::of(service(settings), 2))
    }

    pub fn begin(&mut self, request: &str) -> Exchange {
        self.0.begin(&fields(request, &[":method", ":path"]))
    }

    /// Returns the cookie that drainkeeper adds, as the client will send it.
    pub fn answer(&mut self, exchange: &mut Exchange, pod: u8, response: &str) -> Option<String> {
        let field = self.0.answer(exchange, pod, &fields(response, &[":status"]))?;
        field.split(';').next().map(String::from)
    }

    pub fn feed(&mut self, exchange: &mut Exchange, body: &str) {
        if let Some(found) = exchange.body.as_mut().and_then(|reader| reader.feed(body.as_bytes(), false)) {
            self.0.fleet.minted_in_body(exchange, &found, self.0.now);
        }
    }

    pub fn open(&mut self, request: &str, response: &str, body: &str) -> Exchange {
        let mut exchange = self.begin(request);
        self.answer(&mut exchange, 1, response);
        self.feed(&mut exchange, body);
        exchange
    }

    /// Answers a request that has begun, and closes it. Returns what [`Self::answer`] does.
    pub fn complete(&mut self, mut exchange: Exchange, pod: u8, response: &str) -> Option<String> {
        let cookie = self.answer(&mut exchange, pod, response);
        self.close(exchange);
        cookie
    }

    pub fn call_on(&mut self, pod: u8, request: &str, response: &str) -> Option<String> {
        let exchange = self.begin(request);
        self.complete(exchange, pod, response)
    }

    pub fn close(&mut self, mut exchange: Exchange) {
        self.0.fleet.finish(&mut exchange, self.0.now);
    }

    /// Returns whether the body was asked for.
    pub fn call(&mut self, request: &str, response: &str, body: &str) -> bool {
        let exchange = self.open(request, response, body);
        let read = exchange.body.is_some();
        self.close(exchange);
        read
    }

    pub fn route(&mut self, request: &str) -> Route {
        self.0.route(&fields(request, &[":method", ":path"]))
    }

    pub fn sessions_after(&mut self, seconds: u64) -> usize {
        self.0.wait(seconds);
        self.0.sessions(1)
    }

    #[track_caller]
    pub fn assert_one_session(&mut self, requests: &[&str]) {
        assert_eq!(self.0.sessions(1), 1);
        for request in requests {
            assert_eq!(self.route(request), pinned(1), "{request}");
        }
    }
}
