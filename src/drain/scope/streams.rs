//! Marks the sessions that have a long request open, since such a request may outlive the replica that follows it.
//!
//! A marked session is not idle. The replica that set the mark takes it off when the request ends. If that replica has
//! gone, the mark stays until a drain shows that the pod has nothing in flight.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use super::SessionScope;
use crate::drain::exchange::Exchange;
use crate::session::id::{PodUid, SessionKey};
use crate::session::table::{MarkKind, State};
use crate::session::time::Time;
use crate::timing::TRUST;

/// A shorter request is not worth two writes to the store.
const LONG_REQUEST: Duration = Duration::from_secs(1);
/// How long a mark outlives the last use if no replica knows the session's pod. No drain would ever take it off.
const UNKNOWN_POD_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Streams {
    /// The sessions with a request that may turn out long, such as a WebSocket that has just begun, and since when.
    young: VecDeque<(Time, SessionKey)>,
    /// The sessions whose mark this replica set.
    marked: HashSet<SessionKey>,
}

impl SessionScope<'_> {
    /// Nothing is in flight on `pod`, so the streams that nobody follows have closed, perhaps only just now.
    pub fn close_unfollowed_streams(&mut self, pod: &PodUid, now: Time, budget: &mut usize) {
        while *budget > 0
            && let Some(session) = self.table.oldest_in(pod, State::Streaming)
        {
            *budget -= 1;
            self.touch(session, session, now);
            self.set_mark(session, MarkKind::Ordinary, now);
        }
    }

    pub(super) fn unmark_if_pod_is_gone(&mut self, pod: &PodUid, now: Time, budget: &mut usize) {
        while *budget > 0
            && self.endpoints.pod(pod).is_none()
            && let Some(session) = self.table.oldest_in(pod, State::Streaming)
            && self.table.pin(session).is_some_and(|pin| self.expiry_time(now) >= pin.last_used + UNKNOWN_POD_PATIENCE)
        {
            *budget -= 1;
            self.set_mark(session, MarkKind::Ordinary, now);
        }
    }

    /// This replica is about to stop, and the streams that it follows will go on.
    pub fn mark_all_young_streams(&mut self, now: Time, budget: &mut usize) {
        self.mark_young_streams(Time(u64::MAX), now, budget);
    }

    /// The marks stay when this replica's calls are closed as it stops.
    pub fn give_up_marks(&mut self) {
        self.state.streams.marked.clear();
    }

    pub(super) fn note_stream_opened(&mut self, exchange: &Exchange, now: Time) {
        self.state.streams.young.extend(exchange.opened.iter().map(|(session, _)| (now, *session)));
    }

    pub(super) fn mark_lasting_streams(&mut self, now: Time, budget: &mut usize) {
        self.mark_young_streams(now - LONG_REQUEST, now, budget);
    }

    /// For an open session. With no request begun or ended lately, the one that is open is a long one. A lease hides
    /// that, so a session with one is looked at again in a moment.
    pub(super) fn mark_if_long(&mut self, session: SessionKey, now: Time) {
        match self.table.pin(session).map(|pin| pin.last_used) {
            Some(last_used) if now >= last_used + LONG_REQUEST => self.mark_streaming(session, now),
            Some(last_used) if last_used > now + TRUST => self.state.streams.young.push_back((now, session)),
            _ => {}
        }
    }

    pub(super) fn mark_streaming(&mut self, session: SessionKey, now: Time) {
        if self.table.state(session).is_some_and(|state| !matches!(state, State::Streaming | State::Dormant)) {
            self.set_mark(session, MarkKind::Streaming, now);
            self.state.streams.marked.insert(session);
        }
    }

    /// A request of the session is no longer followed. `is_over` unless it may be going on. `is_tied` if `ended-by` ends
    /// the session with it.
    pub(super) fn note_request_closed(&mut self, session: SessionKey, is_over: bool, is_tied: bool, now: Time) {
        if !is_over {
            self.state.streams.marked.remove(&session);
        }
        if !is_over || (!is_tied && self.state.streams.marked.is_empty()) || self.table.open_streams(session) > 0 {
            return;
        }
        let is_marked =
            self.state.streams.marked.remove(&session) && self.table.state(session) == Some(State::Streaming);
        match self.table.pin(session) {
            Some(pin) if is_tied => self.set_mark(session, MarkKind::Ending, pin.last_used.max(now)),
            Some(_) if is_marked => self.set_mark(session, MarkKind::Ordinary, now),
            _ => {}
        }
    }

    fn mark_young_streams(&mut self, opened_by: Time, now: Time, budget: &mut usize) {
        while *budget > 0
            && let Some(&(_, session)) = self.state.streams.young.front().filter(|(at, _)| *at <= opened_by)
        {
            *budget -= 1;
            self.state.streams.young.pop_front();
            if self.table.open_streams(session) > 0 {
                self.mark_streaming(session, now);
            }
        }
    }
}
