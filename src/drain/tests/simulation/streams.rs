//! For the oracle: whether anything could still tell that a session has a stream open.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Sim;
use super::excuses::{Excuse, pin_key};
use super::replica::Replica;
use super::requests::Request;

/// A stream is on record once a replica has followed it for this long.
const TIME_TO_RECORD: Duration = Duration::from_secs(3);

/// Who has had the chance to record that a stream is open.
#[derive(Default)]
pub struct StreamRecord {
    replicas: BTreeSet<u32>,
    is_stored: bool,
}

impl Sim {
    pub(super) fn note_stream_use(&mut self, request: &mut Request) {
        let Some((since, table)) = request.streaming_since().zip(request.table.clone()) else {
            return self.note_unseen_stream(request);
        };
        let is_in_step = |replica: &Replica| replica.is_in_step(self.now) && replica.table() == table;
        let is_in_step = |number: &u32| self.replicas.get(number).is_some_and(is_in_step);
        let is_followed = request.call.as_ref().is_some_and(|(replica, _)| is_in_step(replica));

        let record = &mut request.stream_record;
        if !is_followed && !self.is_load_known(request.proxy) {
            *record = StreamRecord::default();
        }
        record.replicas.retain(|number| self.replicas.contains_key(number));
        let is_told = (is_followed && self.now >= since + TIME_TO_RECORD) || record.replicas.iter().any(is_in_step);
        let key = request.message.id.as_ref().map(|id| pin_key(&table, id)).unwrap_or_default();
        record.is_stored |= is_told && self.store.lock().data.records.contains_key(&key);
        if is_told || record.is_stored {
            record.replicas.extend(self.replicas.keys().copied().filter(is_in_step));
        }

        let is_on_record = record.is_stored || !record.replicas.is_empty();
        match self.sessions.get_mut(&request.message.session) {
            Some(session)
                if (is_followed || is_on_record) && session.lost_by.is_none() && session.last_split < since =>
            {
                (session.last_used, session.last_observable_use) = (self.now, self.now);
            }
            _ => self.note_unseen_stream(request),
        }
    }

    fn note_unseen_stream(&mut self, request: &Request) {
        if let Some(session) = self.sessions.get_mut(&request.message.session) {
            (session.last_used, session.hidden_by) = (self.now, Excuse::StreamUnseen);
        }
    }
}
