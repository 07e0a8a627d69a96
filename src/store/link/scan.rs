//! Reads all of a shared store's records, a page at a time.

use crate::drain::record::Record;
use crate::store::records::Codec;
use crate::store::shared::{SharedStore, StoredRecord, Unreadable};

pub(super) struct Scan {
    /// `None` after the last page.
    cursor: Option<u64>,
}

impl Scan {
    pub fn start() -> Self {
        Self { cursor: Some(0) }
    }

    /// Those records of the next page whose key `is_wanted`. `None` when no page is left.
    pub async fn next(
        &mut self,
        store: &mut impl SharedStore,
        codec: &mut Codec,
        is_wanted: fn(&[u8]) -> bool,
    ) -> anyhow::Result<Option<Vec<Record>>> {
        let Some(cursor) = self.cursor else { return Ok(None) };
        let (next, mut page) = store.scan(cursor).await?;
        self.cursor = (next != 0).then_some(next);
        page.retain(|(key, ..)| is_wanted(key));
        Ok(Some(decode_all(codec, page)?))
    }
}

pub(super) fn decode_all(codec: &mut Codec, stored: Vec<StoredRecord>) -> Result<Vec<Record>, Unreadable> {
    let decoded = stored.iter().filter_map(|(key, value, detail)| codec.decode(key, value, detail, false).transpose());
    decoded.collect::<Result<_, _>>().map_err(Unreadable::damaged)
}
