//! Reading the records of a name: its state, and who holds it.

use std::fmt;

use mica_format::envelope::{self, Features};
use mica_format::record::{Contents, Record, RecordId, RecordKind};
use mica_format::{Name, Space};
use minicbor::{Decode, Encode};

use crate::bucket::ListRequest;
use crate::{Error, Result, Store};

/// The newest commit is nearly always among the first few keys, however long the history is.
const FIRST_PAGE_KEYS: usize = 16;

/// A disk or a snapshot, by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Subject {
    #[n(0)]
    pub space: Space,
    #[n(1)]
    pub name: Name,
}

impl Subject {
    pub fn disk(name: &Name) -> Self {
        Self { space: Space::Disk, name: name.clone() }
    }

    pub fn snapshot(name: &Name) -> Self {
        Self { space: Space::Snapshot, name: name.clone() }
    }

    pub(crate) fn folder(&self) -> String {
        format!("{}{}/", self.space.folder(), self.name)
    }

    pub fn key(&self, record: &RecordId) -> String {
        self.folder() + &record.file_name()
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} \"{}\"", self.space, self.name)
    }
}

/// A name's records from the newest down to its newest commit.
#[derive(Clone, Debug, Default)]
pub struct Listing(pub Vec<RecordId>);

impl Listing {
    /// The newest commit, which may be a tombstone.
    pub fn state(&self) -> Option<RecordId> {
        self.0.iter().copied().find(|record| record.kind.is_commit())
    }

    /// The newest commit, unless the name was never used or is deleted.
    pub fn live_state(&self) -> Option<RecordId> {
        self.state().filter(|state| state.kind != RecordKind::Tombstone)
    }

    /// The claims above the state's epoch that are not withdrawn, newest first.
    pub fn open_claims(&self) -> impl Iterator<Item = RecordId> + '_ {
        let floor = self.state().map_or(0, |state| state.epoch);
        let withdrawn = |claim: &RecordId| {
            let ends = |other: &RecordId| {
                other.kind == RecordKind::Withdrawal && other.writer == claim.writer
            };
            self.0.iter().any(ends)
        };
        let claims = self.0.iter().copied().filter(|record| record.kind == RecordKind::Claim);
        claims.filter(move |claim| claim.epoch > floor && !withdrawn(claim))
    }

    /// The records by which the name is held. The first one's writer is the likeliest owner.
    pub fn holds(&self) -> impl Iterator<Item = RecordId> + '_ {
        self.state().filter(|state| state.kind.keeps_hold()).into_iter().chain(self.open_claims())
    }

    pub fn top_epoch(&self) -> u64 {
        self.0.first().map_or(0, |record| record.epoch)
    }
}

/// A commit that has a root.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Head {
    #[n(0)]
    pub id: RecordId,
    #[n(1)]
    pub time_ms: u64,
    #[n(2)]
    pub contents: Contents,
}

impl Store {
    pub async fn listing(&self, subject: &Subject) -> Result<Listing> {
        self.verify().await?;
        let prefix = subject.folder();
        let mut request = ListRequest { prefix, limit: FIRST_PAGE_KEYS, ..Default::default() };
        let mut listing = Listing::default();
        loop {
            for object in self.list_page(&mut request).await?.objects {
                let name = object.key.strip_prefix(&request.prefix);
                let Some(record) = name.and_then(RecordId::from_file_name) else { continue };
                listing.0.push(record);
                if record.kind.is_commit() {
                    return Ok(listing);
                }
            }
            if request.token.is_none() {
                return Ok(listing);
            }
        }
    }

    pub async fn record(&self, subject: &Subject, id: &RecordId) -> Result<(Record, Features)> {
        let key = subject.key(id);
        let decode = |bytes: &[u8]| {
            let (record, features) = envelope::open::<Record>(bytes, &key)?;
            record.contents.iter().try_for_each(|contents| contents.root.check())?;
            Ok((record, features))
        };
        decode(&self.get(&key, None).await?).map_err(Error::format(&key))
    }

    /// The commit `id`, for a caller that may build on it.
    pub async fn head_at(&self, subject: &Subject, id: RecordId) -> Result<Head> {
        let (record, features) = self.record(subject, &id).await?;
        features.check_write().map_err(Error::format(&subject.to_string()))?;
        let contents = record.contents.ok_or_else(|| Error::NotFound(subject.clone()))?;
        Ok(Head { id, time_ms: record.time_ms, contents })
    }

    /// The error that says who holds `subject` by the record `hold`.
    pub async fn held_by(&self, subject: &Subject, hold: &RecordId) -> Error {
        match self.record(subject, hold).await {
            Ok((Record { holder, claimed_ms, .. }, _)) => {
                Error::Held { subject: subject.clone(), holder, since_ms: claimed_ms }
            }
            Err(error) => error,
        }
    }
}
