//! The clients, and the application that answers them. This is the truth about each session.

use std::time::Duration;

use rand::RngExt;

use super::Sim;
use super::excuses::Excuse;
use super::plan::{IDLE, Ids};
use crate::session::message::Headers;
use crate::session::time::Time;

pub struct Session {
    /// `None` until its first request has reached one.
    pub pod: Option<u32>,
    pub began: Time,
    /// What the client sends.
    pub id: Option<String>,
    /// Whether the client has had an answer.
    pub is_established: bool,
    /// Whether a replica that follows the log has seen the client come back.
    pub is_returned: bool,
    pub last_used: Time,
    /// The last use that a replica which follows the log could know of, or could know that it has missed.
    pub last_observable_use: Time,
    /// Why a later use was not.
    pub hidden_by: Excuse,
    /// Why the replicas may have lost it for good.
    pub lost_by: Option<Excuse>,
    pub has_stream: bool,
    /// When a replica that lacked its id last took the next one for the start of another session.
    pub last_split: Time,
    /// Its ids that no replica has heard of.
    pub unreported: Vec<String>,
    /// The replica that routed its first request.
    pub first_router: Option<u32>,
    /// The proxy that its client mostly uses.
    proxy: usize,
    next_request: Time,
    /// After this, the client ends it or walks away.
    done_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    Stream,
    End,
}

/// A request and, once a pod has it, its response.
#[derive(Clone, Debug)]
pub struct Message {
    pub session: u32,
    pub kind: Kind,
    pub id: Option<String>,
    pub pod: Option<u32>,
    pub is_accepted: bool,
    pub minted: Option<String>,
}

impl Message {
    pub fn request(&self, ids: Ids) -> Headers {
        let method = (":method", if self.kind == Kind::End { "DELETE" } else { "GET" }.to_owned());
        let id = |id: &String| if ids == Ids::Rotating { ("cookie", format!("sid={id}")) } else { ("sid", id.clone()) };
        let target = [(":authority", "chat".into()), (":path", "/".into())];
        [method].into_iter().chain(target).chain(self.id.as_ref().map(id)).collect()
    }

    pub fn response(&self, ids: Ids) -> Headers {
        let status = (":status", if self.is_accepted { "200" } else { "404" }.to_owned());
        let stream =
            (self.is_accepted && self.kind == Kind::Stream).then(|| ("content-type", "text/event-stream".into()));
        let id =
            |id: &String| if ids == Ids::Rotating { ("set-cookie", format!("sid={id}")) } else { ("sid", id.clone()) };
        [status].into_iter().chain(stream).chain(self.minted.as_ref().map(id)).collect()
    }
}

impl Sim {
    pub(super) fn send_requests(&mut self) {
        if self.random.random_bool(0.05) {
            self.open_session();
        }
        let due = self.sessions.iter().filter(|(_, session)| self.now >= session.next_request);
        due.map(|(number, _)| *number).collect::<Vec<_>>().into_iter().for_each(|number| self.use_session(number));
    }

    /// The pod takes the request. Returns how long its answer takes.
    pub(super) fn serve(&mut self, message: &mut Message, pod: u32) -> Duration {
        message.pod = Some(pod);
        let session = self.sessions.get_mut(&message.session);
        message.is_accepted = session.is_some() || self.plan.ids == Ids::Chosen;
        if let Some(session) = session {
            (session.pod, session.last_used) = (Some(pod), self.now);
            let rotates = self.plan.ids == Ids::Rotating && message.kind == Kind::Plain && self.random.random_bool(0.5);
            message.minted = (message.id.is_none() || rotates).then(|| format!("{}-{}", message.session, self.now.0));
        }
        if message.kind == Kind::End {
            self.sessions.remove(&message.session);
        }
        let is_first = self.sessions.get(&message.session).is_some_and(|session| !session.is_established);
        Duration::from_millis(if self.random.random_bool(if is_first { 0.5 } else { 0.15 }) {
            self.random.random_range(0..2000)
        } else {
            0
        })
    }

    /// The client has the response's headers.
    pub(super) fn deliver(&mut self, message: &Message) {
        if let Some(session) = self.sessions.get_mut(&message.session) {
            session.id = message.minted.clone().or(session.id.take());
            session.is_established = true;
        }
    }

    fn open_session(&mut self) {
        let (number, now) = (self.next_number(), self.now);
        let session = Session {
            pod: None,
            began: now,
            id: (self.plan.ids == Ids::Chosen).then(|| number.to_string()),
            is_established: false,
            is_returned: false,
            last_used: now,
            last_observable_use: Time(0),
            hidden_by: Excuse::UsedInPartition,
            lost_by: None,
            has_stream: false,
            last_split: Time(0),
            unreported: Vec::new(),
            first_router: None,
            proxy: self.random.random_range(0..self.proxies.len()),
            next_request: now,
            done_at: now + Duration::from_secs(self.random.random_range(0..200)),
        };
        self.sessions.insert(number, session);
    }

    fn use_session(&mut self, number: u32) {
        let (session, random) = (self.sessions.get_mut(&number).unwrap(), &mut self.random);
        let longest_pause = if random.random_bool(0.6) { Duration::from_secs(4) } else { IDLE * 9 / 10 };
        session.next_request = self.now + longest_pause.mul_f64(random.random());
        let is_waiting =
            self.requests.iter().any(|request| request.message.session == number && !request.is_streaming());
        // A client that chooses its id need not wait for the first answer.
        if is_waiting && (session.id.is_none() || session.is_established) {
            return;
        }
        let is_done = self.now >= session.done_at && session.is_established;
        let kind = match random.random_range(0..100) {
            0..50 if is_done && !session.has_stream => Kind::End,
            _ if is_done => return session.next_request = Time(u64::MAX),
            0..6 if session.is_established && !session.has_stream => Kind::Stream,
            // The stream alone keeps the session alive for a while.
            0..60 if session.has_stream => return,
            _ => Kind::Plain,
        };
        session.has_stream |= kind == Kind::Stream;
        let roams = session.is_established && random.random_bool(0.3);
        let proxy = if roams { random.random_range(0..self.proxies.len()) } else { session.proxy };
        let id = session.id.clone();
        self.send(proxy, Message { session: number, kind, id, pod: None, is_accepted: false, minted: None });
    }
}
