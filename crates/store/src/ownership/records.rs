//! Reading the records of a name: its state, and who holds it.

use mica_format::envelope::{self, Features};
use mica_format::frame::Codec;
use mica_format::group::Cut;
use mica_format::mirror::{HandOver, Mirroring, Session};
use mica_format::record::{Contents, Record, RecordId, RecordKind};
use mica_format::{Id, WriterId};
use minicbor::{Decode, Encode};

use crate::bucket::ListRequest;
use crate::client::Paginator;
use crate::{Error, Result, Store, Subject};

/// The newest commit is nearly always among the first few keys, however long the history is.
const FIRST_PAGE_KEYS: usize = 16;
/// With this many older records, keys that a store picks at random are not consecutive by chance.
const MIN_OLDER_RECORDS: u64 = 8;

/// A name's records, newest first, at least down to its newest commit.
#[derive(Clone, Debug, Default)]
pub struct Listing(pub Vec<RecordId>);

impl Listing {
    /// Returns the newest commit, which may be a tombstone.
    pub fn state(&self) -> Option<RecordId> {
        self.0.iter().copied().find(|record| record.kind.is_commit())
    }

    /// Returns the newest commit, unless the name was never used or is deleted.
    pub fn live_state(&self) -> Option<RecordId> {
        self.state().filter(|state| state.kind != RecordKind::Tombstone)
    }

    /// Returns the claims above the state's epoch that are not withdrawn, newest first.
    pub(crate) fn open_claims(&self) -> impl Iterator<Item = RecordId> + '_ {
        let floor = self.state().map_or(0, |state| state.epoch);
        let claims = self.0.iter().copied().filter(|record| record.kind == RecordKind::Claim);
        claims.filter(move |claim| claim.epoch > floor && !self.is_withdrawn(claim.writer))
    }

    pub(crate) fn is_withdrawn(&self, writer: WriterId) -> bool {
        self.0.iter().any(|record| record.kind == RecordKind::Withdrawal && record.writer == writer)
    }

    /// Whether the writer of the pending `record` may still commit its root.
    pub(crate) fn is_pending(&self, record: &RecordId) -> bool {
        !self.is_withdrawn(record.writer)
            && self.state().is_none_or(|state| state.point() < record.point())
    }

    /// Returns the records that hold the name. The first one's writer is the most likely owner.
    pub fn holds(&self) -> impl Iterator<Item = RecordId> + '_ {
        self.state().filter(|state| state.kind.keeps_hold()).into_iter().chain(self.open_claims())
    }

    pub(crate) fn top_epoch(&self) -> u64 {
        self.0.first().map_or(0, |record| record.epoch)
    }

    /// Whether the records are consecutive, and far from the start of the name's history. A store
    /// that picks a page's keys in another order, and only then sorts them, sends no such page.
    fn is_unbroken_run(&self) -> bool {
        let follows = |newer: &RecordId, older: &RecordId| match newer.epoch == older.epoch {
            true => newer.sequence.abs_diff(older.sequence) <= 1,
            false => newer.sequence == 0 && newer.epoch.abs_diff(older.epoch) == 1,
        };
        let older_records = |id: &RecordId| id.sequence.saturating_add(id.epoch.saturating_sub(1));
        self.0.is_sorted_by(follows)
            && self.0.last().is_some_and(|oldest| older_records(oldest) >= MIN_OLDER_RECORDS)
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
    /// From this commit on, the disk was neither written nor taken over.
    #[n(3)]
    pub same_since: RecordId,
}

impl Head {
    /// Returns `None` if the record has no root.
    pub fn of(id: RecordId, record: Record) -> Option<Self> {
        Some(Self {
            id,
            time_ms: record.time_ms,
            contents: record.contents?,
            same_since: record.same_since.unwrap_or(id),
        })
    }
}

/// All that the object of a record holds.
pub(crate) struct StoredRecord {
    pub record: Record,
    pub features: Features,
    /// The mirror that has the flushed writes which the record's root lacks.
    pub session: Option<Session>,
    pub hand_over: Option<HandOver>,
    pub cut: Option<Cut>,
}

impl StoredRecord {
    pub fn decode(codec: &Codec, bytes: &[u8], key: &str) -> Result<Self> {
        let decode = || {
            let (record, features) = codec.open::<Record>(bytes, key)?;
            record.contents.iter().try_for_each(|contents| contents.root.check())?;
            let (mut rest, mut mirroring, mut cut) = (bytes, Mirroring::default(), None);
            if features.write & Features::MIRRORED != 0 {
                rest = envelope::after(rest);
                mirroring = codec.open(rest, &Mirroring::name(key))?.0;
            }
            if features.write & Features::CUT != 0 {
                cut = Some(codec.open(envelope::after(rest), &Cut::name(key))?.0);
            }
            let Mirroring { session, hand_over } = mirroring;
            Ok(Self { record, features, session, hand_over, cut })
        };
        decode().map_err(Error::format(key))
    }
}

/// A commit that this version may build on.
pub(super) struct State {
    pub head: Head,
    pub session: Option<Session>,
    pub holder: Id,
    pub cut: Option<Cut>,
}

impl Store {
    /// Lists the name's newest records. With at most one, it also checks that the bucket was not
    /// emptied.
    pub async fn listing(&self, subject: &Subject) -> Result<Listing> {
        Ok(self.listing_with_older(subject).await?.0)
    }

    /// As [`Self::listing`], and the records before the newest commit that came in the same pages.
    pub(crate) async fn listing_with_older(
        &self,
        subject: &Subject,
    ) -> Result<(Listing, Vec<RecordId>)> {
        self.open().await?;
        let prefix = subject.folder();
        let mut pages =
            Paginator::new(ListRequest { limit: FIRST_PAGE_KEYS, ..ListRequest::all(&prefix) });
        let (mut listing, mut pages_with_keys) = (Listing::default(), 0);
        while let Some(page) = pages.next(&self.client).await? {
            let names = page.objects.iter().filter_map(|object| object.key.strip_prefix(&prefix));
            listing.0.extend(names.filter_map(RecordId::from_file_name));
            pages_with_keys += usize::from(!page.objects.is_empty());
            // Stopping early relies on the store's order. A few keys, or one page that the store
            // has sorted by itself, may ascend although the listing as a whole does not.
            let is_order_shown = listing.0.len() >= FIRST_PAGE_KEYS
                && (pages_with_keys > 1 || listing.is_unbroken_run());
            match listing.state() {
                Some(_) if is_order_shown => break,
                Some(_) => {}
                None => pages.set_limit(ListRequest::PAGE_KEYS),
            }
        }
        if listing.0.len() <= 1 {
            self.check_present().await?;
        }
        let newest_commit = listing.0.iter().position(|record| record.kind.is_commit());
        let older = listing.0.split_off(newest_commit.map_or(listing.0.len(), |index| index + 1));
        Ok((listing, older))
    }

    pub(crate) async fn record(
        &self,
        subject: &Subject,
        id: &RecordId,
    ) -> Result<(Record, Features)> {
        self.record_at(&subject.key(id)).await
    }

    pub(crate) async fn record_at(&self, key: &str) -> Result<(Record, Features)> {
        self.stored_record_at(key).await.map(|stored| (stored.record, stored.features))
    }

    pub(crate) async fn stored_record(
        &self,
        subject: &Subject,
        id: &RecordId,
    ) -> Result<StoredRecord> {
        self.stored_record_at(&subject.key(id)).await
    }

    async fn stored_record_at(&self, key: &str) -> Result<StoredRecord> {
        let codec = &self.open().await?.codec;
        StoredRecord::decode(codec, &self.get(key, None).await?, key)
    }

    /// Reads the commit `id`, and checks that this version may build on it.
    pub async fn head_at(&self, subject: &Subject, id: RecordId) -> Result<Head> {
        Ok(self.head_and_session_at(subject, id).await?.0)
    }

    /// As [`Self::head_at`], with the session that the commit names.
    #[doc(hidden)]
    pub async fn head_and_session_at(
        &self,
        subject: &Subject,
        id: RecordId,
    ) -> Result<(Head, Option<Session>)> {
        self.state_at(subject, id).await.map(|state| (state.head, state.session))
    }

    pub(super) async fn state_at(&self, subject: &Subject, id: RecordId) -> Result<State> {
        let StoredRecord { record, features, session, cut, .. } =
            self.stored_record(subject, &id).await?;
        features.check_write().map_err(Error::format(&subject.to_string()))?;
        let holder = record.holder.node;
        let head = Head::of(id, record).ok_or_else(|| Error::NotFound(subject.clone()))?;
        Ok(State { head, session, holder, cut })
    }
}

#[cfg(test)]
mod tests {
    use RecordKind::{Claim, Commit, Release, Withdrawal};

    use super::*;

    /// Takes each record's epoch and kind, newest first, and returns the epochs that hold the name.
    fn holders(records: &[(u64, RecordKind)]) -> Vec<u64> {
        let id = |&(epoch, kind)| RecordId { epoch, sequence: 0, writer: WriterId(epoch), kind };
        Listing(records.iter().map(id).collect()).holds().map(|hold| hold.epoch).collect()
    }

    #[test]
    fn name_is_held_by_its_last_committer_and_by_later_open_claims() {
        assert_eq!(holders(&[(2, Claim), (1, Commit), (1, Claim)]), [1, 2]);
        assert_eq!(holders(&[(3, Withdrawal), (3, Claim), (2, Claim), (1, Release)]), [2]);
        assert!(holders(&[(2, Release), (1, Claim)]).is_empty());
    }
}
