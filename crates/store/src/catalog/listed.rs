//! A name's records as a listing has shown them, and reading each of them only once.
//!
//! The listing alone says which records exist. Memory only stands in for the download of one that
//! is listed with the same size and time as before, so one that was restored or replaced is read
//! again. Claims, ownership checks and `verify` never read from here.

use std::collections::BTreeMap;
use std::sync::Arc;

use mica_format::envelope::Features;
use mica_format::record::{Point, Record, RecordId};

use crate::bucket::Listed;
use crate::store::KnownRecord;
use crate::{Listing, Result, Store, Subject};

/// What a listing says of an object, besides its key.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    bytes: u64,
    modified_ms: u64,
}

impl From<&Listed> for Stamp {
    fn from(object: &Listed) -> Self {
        Self { bytes: object.bytes, modified_ms: object.modified_ms }
    }
}

#[derive(Default)]
pub struct ListedRecords {
    pub listing: Listing,
    /// There is one for each record of the listing, in the same order.
    pub stamps: Vec<Stamp>,
}

impl ListedRecords {
    pub fn push(&mut self, id: RecordId, stamp: Stamp) {
        self.listing.0.push(id);
        self.stamps.push(stamp);
    }

    pub fn iter(&self) -> impl Iterator<Item = (RecordId, Stamp)> {
        self.listing.0.iter().copied().zip(self.stamps.iter().copied())
    }

    pub fn stamp_of(&self, id: RecordId) -> Option<Stamp> {
        self.iter().find(|(other, _)| *other == id).map(|(_, stamp)| stamp)
    }

    /// Returns the time at which the store received each point.
    pub fn received_ms(&self) -> BTreeMap<Point, u64> {
        let mut received = BTreeMap::new();
        for (id, stamp) in self.iter() {
            let newest = received.entry(id.point()).or_insert(0);
            *newest = stamp.modified_ms.max(*newest);
        }
        received
    }
}

impl Store {
    /// Lists every record of the name, newest first.
    pub(crate) async fn all_records(&self, subject: &Subject) -> Result<ListedRecords> {
        let (folder, mut records) = (subject.folder(), ListedRecords::default());
        for object in self.client.list_objects(&folder).await? {
            if let Some(id) = object.key.strip_prefix(&folder).and_then(RecordId::from_file_name) {
                records.push(id, (&object).into());
            }
        }
        Ok(records)
    }

    /// Reads the record at `key`. Without a stamp, it always asks the store.
    pub(crate) async fn listed_record(
        &self,
        key: String,
        stamp: Option<Stamp>,
    ) -> Result<Arc<(Record, Features)>> {
        let Some(Stamp { bytes, modified_ms }) = stamp else {
            return self.record_at(&key).await.map(Arc::new);
        };
        let is_same = |known: &KnownRecord| {
            known.bytes == bytes && known.modified_ms.is_none_or(|it| it == modified_ms)
        };
        let record = match self.memos().records.get(&key).filter(is_same) {
            Some(KnownRecord { record, modified_ms: Some(_), .. }) => return Ok(record),
            Some(written) => written.record,
            None => Arc::new(self.record_at(&key).await?),
        };
        let known = KnownRecord { record: record.clone(), bytes, modified_ms: Some(modified_ms) };
        self.remember_record(key, known);
        Ok(record)
    }

    pub(crate) fn remember_record(&self, key: String, known: KnownRecord) {
        // The key, the maps of labels and settings, and the entry itself come on top.
        let memory_bytes = 1024 + 2 * known.bytes as usize;
        self.memos().records.insert(key, known, memory_bytes);
    }
}
