//! Translates the times at which another replica says that sessions were used, if its clock is far from ours.

use std::collections::HashMap;

use crate::drain::output::Change;
use crate::drain::record::{Record, Removal, RemovalCause};
use crate::session::time::Time;

/// A smaller difference cannot be told from the store's delay.
const LEAST_SKEW_MS: i64 = 2000;
/// Replicas come and go, and an offset is soon measured again.
const MAX_WRITERS: usize = 1000;

/// For each writer, the least by which our clock was ahead of its log entries when they were read.
#[derive(Default)]
pub(super) struct Skew(HashMap<String, i64>);

impl Skew {
    pub fn correct(&mut self, writer: &str, written: Time, now: Time, records: &mut [Record]) {
        if self.0.len() > MAX_WRITERS {
            self.0.clear();
        }
        let ahead = now.0 as i64 - written.0 as i64;
        let offset = *self.0.entry(writer.into()).and_modify(|least| *least = ahead.min(*least)).or_insert(ahead);
        let shift = |time: &mut Time| time.0 = time.0.saturating_add_signed(offset);
        for record in records.iter_mut().filter(|_| offset.abs() >= LEAST_SKEW_MS) {
            match record {
                Record::Id(_, record) => shift(&mut record.pin.last_used),
                Record::Removal(_, Removal { cause: RemovalCause::Expired(last_used), .. }) => shift(last_used),
                Record::Change(Change::Uses(_, uses)) => uses.iter_mut().for_each(|(_, at)| shift(at)),
                Record::Change(Change::Pod(_, Some(pod))) => {
                    if let Some(until) = &mut pod.unseen_until {
                        shift(until);
                        *until = now.rounded_up_to_second().min(*until);
                    }
                }
                _ => {}
            }
        }
    }
}
