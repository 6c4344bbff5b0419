//! The store that is copied to, and what it knows of the origin of its names.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::copy::Provenance;
use mica_format::envelope::Enveloped;
use mica_format::record::{RecordId, RecordKind};
use mica_format::{Id, Space};

use super::outcome::Refusal;
use crate::store::Memo;
use crate::{Error, Head, Result, Store, Subject, Summary};

/// Below it, the provenance of a commit has the same key as the commit's record.
pub const FOLDER: &str = "copies/";
const REQUESTS_IN_FLIGHT: usize = 32;
const REMEMBERED_BYTES: usize = 64 << 20;

/// A store to copy to. If it is kept for the next run, that reads only the records which are new.
pub struct Destination {
    store: Store,
    provenances: Memo<String, Arc<Provenance>>,
}

/// A commit in the destination that is an untouched copy of one in the source.
#[derive(Clone)]
pub struct Copied {
    pub subject: Subject,
    pub head: Head,
    pub provenance: Arc<Provenance>,
}

/// The destination's names, each with the reason why it must be left alone, if there is one.
pub type Names = BTreeMap<Subject, Result<Copied, Refusal>>;

impl Destination {
    pub fn new(store: &Store) -> Self {
        Self { store: store.patient(), provenances: Memo::new(REMEMBERED_BYTES) }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Describes the names among `subjects` that exist, or else all of them.
    pub(super) async fn names(&self, source: Id, subjects: Option<&[Subject]>) -> Result<Names> {
        let reads: Vec<_> = summaries(&self.store, subjects)
            .await?
            .into_iter()
            .map(|summary| self.describe(source, summary))
            .collect();
        stream::iter(reads).buffered(REQUESTS_IN_FLIGHT).try_collect().await
    }

    async fn describe(
        &self,
        source: Id,
        summary: Summary,
    ) -> Result<(Subject, Result<Copied, Refusal>)> {
        let (Summary { subject, head, held }, provenance) = self.with_provenance(summary).await?;
        let state = match provenance {
            _ if held.is_some() => Err(Refusal::Held),
            Some(provenance) if provenance.source != source => Err(Refusal::Unrelated),
            Some(_) if self.was_attached(&subject, &head).await? => Err(Refusal::Changed),
            Some(provenance) => Ok(Copied { subject: subject.clone(), head, provenance }),
            None if self.notes(&subject).await?.is_empty() => Err(Refusal::Unrelated),
            None => Err(Refusal::Changed),
        };
        Ok((subject, state))
    }

    /// Another copy may replace the commit and delete its provenance, so the name is read again if
    /// that is missing.
    async fn with_provenance(
        &self,
        mut summary: Summary,
    ) -> Result<(Summary, Option<Arc<Provenance>>)> {
        loop {
            let Summary { subject, head, .. } = &summary;
            // Compaction keeps `same_since`, so a copy stays one when GC runs in the destination.
            let found = self.provenance(subject, &head.same_since).await?;
            if found.is_some() || summary.held.is_some() {
                return Ok((summary, found));
            }
            summary = match Box::pin(self.store.summary(subject)).await {
                Ok(newer) if newer.head.id.point() > head.id.point() => newer,
                Err(error) if error.is_transient() => return Err(error),
                _ => return Ok((summary, None)),
            };
        }
    }

    /// Whether a commit that changed no data was made by something else than compaction.
    async fn was_attached(&self, subject: &Subject, head: &Head) -> Result<bool> {
        if head.id == head.same_since {
            return Ok(false);
        }
        let claim = RecordId { sequence: 0, kind: RecordKind::Claim, ..head.id };
        match self.store.record(subject, &claim).await {
            Err(error) if !error.is_transient() => Ok(false),
            read => Ok(!read?.0.coverage.maintenance),
        }
    }

    async fn provenance(
        &self,
        subject: &Subject,
        id: &RecordId,
    ) -> Result<Option<Arc<Provenance>>> {
        if let Some(known) = self.provenances.get(&note_key(subject, id)) {
            return Ok(Some(known));
        }
        let found = self.read_note::<Provenance>(subject, id).await?;
        Ok(found.map(|provenance| self.remember(subject, id, provenance)))
    }

    pub(super) fn remember(
        &self,
        subject: &Subject,
        id: &RecordId,
        provenance: Provenance,
    ) -> Arc<Provenance> {
        let bytes = 512 + size_of_val(&provenance.root.layers[..]);
        let provenance = Arc::new(provenance);
        self.provenances.insert(note_key(subject, id), provenance.clone(), bytes);
        provenance
    }

    /// Lists the name's notes, newest first. A note is a provenance, or else a partial copy, whose
    /// id has the kind `Pending`.
    pub(super) async fn notes(&self, subject: &Subject) -> Result<Vec<RecordId>> {
        let folder = format!("{FOLDER}{}", subject.folder());
        let objects = self.store.client.list_objects(&folder).await?;
        let names = objects.iter().filter_map(|object| object.key.strip_prefix(&folder));
        Ok(names.filter_map(RecordId::from_file_name).collect())
    }

    /// Returns `None` if the note is missing or damaged.
    pub(super) async fn read_note<T: Enveloped>(
        &self,
        subject: &Subject,
        id: &RecordId,
    ) -> Result<Option<T>> {
        let key = note_key(subject, id);
        match self.store.get(&key, None).await {
            Err(Error::Missing(_)) => Ok(None),
            bytes => Ok(self.store.codec().open(&bytes?, &key).ok().map(|(note, _)| note)),
        }
    }

    pub(super) async fn write_note<T: Enveloped + Sync>(
        &self,
        subject: &Subject,
        id: &RecordId,
        note: &T,
    ) -> Result<()> {
        let key = note_key(subject, id);
        self.store.client.put(&key, self.store.codec().seal(note, &key).into()).await
    }

    /// Deletes notes or saved nodes. Leftovers do no harm, so a copy needs no right to delete.
    pub(super) async fn discard(&self, mut keys: Box<dyn Iterator<Item = String> + Send + '_>) {
        loop {
            let batch: Vec<_> = keys.by_ref().take(REQUESTS_IN_FLIGHT).collect();
            let removals: Vec<_> = batch.iter().map(|key| self.store.client.remove(key)).collect();
            match futures::future::try_join_all(removals).await {
                Ok(removed) if removed.is_empty() => return,
                Ok(_) => {}
                Err(error) => return tracing::info!("obsolete objects stay in {FOLDER}: {error}"),
            }
        }
    }
}

pub fn note_key(subject: &Subject, id: &RecordId) -> String {
    format!("{FOLDER}{}", subject.key(id))
}

/// Describes the names among `subjects` that exist in `store`, or else all of its names.
pub async fn summaries(store: &Store, subjects: Option<&[Subject]>) -> Result<Vec<Summary>> {
    let Some(subjects) = subjects else {
        let (disks, snapshots) =
            (store.summaries(Space::Disk, ""), store.summaries(Space::Snapshot, ""));
        let (disks, snapshots) = futures::future::try_join(disks, snapshots).await?;
        return Ok([disks, snapshots].concat());
    };
    let reads: Vec<_> = subjects.iter().map(|subject| store.summary(subject)).collect();
    let found: Vec<_> = stream::iter(reads).buffered(REQUESTS_IN_FLIGHT).collect().await;
    found.into_iter().filter(|it| !matches!(it, Err(Error::NotFound(_)))).collect()
}
