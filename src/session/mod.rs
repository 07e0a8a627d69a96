//! What a session is: its settings, where its id travels, and the table of who owns it. No I/O.

pub mod body;
pub mod carrier;
pub(crate) mod claim;
mod cookie_date;
mod cookies;
pub mod ending;
mod entry;
pub mod id;
pub mod message;
pub mod pattern;
pub mod preset;
pub(crate) mod reading;
pub(crate) mod request_body;
pub mod scheme;
pub mod settings;
pub(crate) mod slot;
pub mod source;
#[cfg(test)]
mod spellings;
pub mod table;
pub mod time;
pub mod verdict;
