//! Writes all that a replica has to the store again, a page at a time, so that no request waits for it.

use crate::drain::model::Name;
use crate::drain::record::{Record, Removal, RemovalCause};
use crate::session::id::SessionKey;
use crate::store::keeper::Keeper;

const RECORDS_PER_STEP: usize = 1000;
/// A session may have over a hundred ids.
const SESSIONS_PER_LOCK: usize = 25;

pub(super) struct Republish {
    /// Whether other replicas may lack the records too, and so must hear of them through the log.
    pub is_logged: bool,
    /// The services whose own records are still to be written. Those come before any session.
    services: Vec<Name>,
    tables: Vec<Name>,
    /// The next page of the last of `tables`.
    page: u8,
    /// The sessions of the page before that are still to be written, and their service.
    sessions: (Name, Vec<SessionKey>),
}

impl Republish {
    pub fn begin(keeper: &Keeper, is_logged: bool) -> Self {
        let tables: Vec<Name> =
            keeper.read(|fleet, _| fleet.services().map(|service| service.spec.name.clone()).collect());
        Self { is_logged, services: tables.clone(), tables, page: 0, sessions: Default::default() }
    }

    /// Only the services and their pods.
    pub fn of_pods(keeper: &Keeper) -> Self {
        Self { tables: Vec::new(), ..Self::begin(keeper, true) }
    }

    /// Empty when all has been written.
    pub fn next(&mut self, keeper: &Keeper) -> Vec<Record> {
        let mut records = Vec::new();
        while records.len() < RECORDS_PER_STEP {
            if let Some(name) = self.services.pop() {
                records.extend(keeper.read(|fleet, _| fleet.service_records(&name)));
            } else if let (name, sessions @ [_, ..]) = (&self.sessions.0, &self.sessions.1[..]) {
                let (rest, batch) = sessions.split_at(sessions.len().saturating_sub(SESSIONS_PER_LOCK));
                records.extend(keeper.read(|fleet, _| fleet.session_records(name, batch)));
                self.sessions.1.truncate(rest.len());
            } else if let Some(name) = self.tables.last() {
                self.sessions = (name.clone(), keeper.read(|fleet, _| fleet.sessions_in_page(name, self.page)));
                self.page = self.page.wrapping_add(1);
                self.tables.pop_if(|_| self.page == 0);
            } else {
                break;
            }
        }
        records
    }
}

/// A removal for each id among `written` that has left its table since.
pub(super) fn removals_of_gone(keeper: &Keeper, written: &[Record]) -> Vec<Record> {
    keeper.read(|fleet, _| {
        let removal = |record: &Record| {
            let Record::Id(name, record) = record else { return None };
            let is_gone = fleet.service(name)?.table.session_of(record.id.key).is_none();
            let cause = RemovalCause::Expired(record.pin.last_used);
            is_gone.then(|| Record::Removal(name.clone(), Removal::of(record, cause)))
        };
        written.iter().filter_map(removal).collect()
    })
}
