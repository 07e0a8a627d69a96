//! The sessions that ended lately, so that a replayed record does not bring one back.

use std::collections::VecDeque;
use std::time::Duration;

use super::key_map::KeyMap;
use crate::session::id::SessionKey;
use crate::session::time::Time;

const KEPT_FOR: Duration = Duration::from_secs(3600);
const MAX_ENDS: usize = 50_000;

#[derive(Default)]
pub(super) struct Ends {
    by_session: KeyMap<Time>,
    oldest_first: VecDeque<(Time, SessionKey)>,
}

impl Ends {
    pub fn of(&self, session: SessionKey) -> Option<Time> {
        self.by_session.get(session).copied()
    }

    pub fn note(&mut self, session: SessionKey, at: Time) {
        if self.of(session) < Some(at) {
            self.by_session.insert(session, at);
            self.oldest_first.push_back((at, session));
        }
        if self.oldest_first.len() > MAX_ENDS {
            self.forget_oldest();
        }
    }

    pub fn forget_old(&mut self, now: Time, budget: &mut usize) {
        while *budget > 0 && self.oldest_first.front().is_some_and(|(at, _)| *at + KEPT_FOR <= now) {
            *budget -= 1;
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((at, session)) = self.oldest_first.pop_front()
            && self.of(session) == Some(at)
        {
            self.by_session.remove(session);
        }
    }
}
