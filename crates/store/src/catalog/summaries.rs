//! Describing names: their newest commits, and who holds them.

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::Space;
use mica_format::record::{Holder, RecordKind};

use super::listed::ListedRecords;
use super::scan::Scan;
use crate::{Error, Head, Result, Store, Subject};

const NAMES_IN_FLIGHT: usize = 32;

/// A name's state, and who holds it.
#[derive(Clone, Debug)]
pub struct Summary {
    pub subject: Subject,
    pub head: Head,
    /// The holder, and when it claimed the name.
    pub held: Option<(Holder, u64)>,
}

/// A page of a list of names.
#[derive(Clone, Copy, Debug)]
pub struct NameRange<'a> {
    pub prefix: &'a str,
    /// The page starts with the first name that sorts after this.
    pub after: &'a str,
    pub limit: usize,
}

impl<'a> NameRange<'a> {
    pub fn all(prefix: &'a str) -> Self {
        Self { prefix, after: "", limit: usize::MAX }
    }
}

impl Store {
    /// This reads everything from the store.
    pub async fn summary(&self, subject: &Subject) -> Result<Summary> {
        // The commit that a listing shows may be superseded and collected before it is read.
        for _ in 1..Error::COLLECTION_ATTEMPTS {
            match self.summary_once(subject).await {
                Err(error) if error.is_collected() => {}
                outcome => return outcome,
            }
        }
        self.summary_once(subject).await
    }

    async fn summary_once(&self, subject: &Subject) -> Result<Summary> {
        let records = ListedRecords { listing: self.listing(subject).await?, stamps: Vec::new() };
        self.summary_of(subject, &records).await
    }

    async fn summary_of(&self, subject: &Subject, records: &ListedRecords) -> Result<Summary> {
        let read = |id| self.listed_record(subject.key(&id), records.stamp_of(id));
        let not_found = || Error::NotFound(subject.clone());
        let id = records.listing.live_state().ok_or_else(not_found)?;
        let (state, mut held) = (read(id).await?, None);
        for hold in records.listing.holds() {
            let stored = if hold == id { state.clone() } else { read(hold).await? };
            let (record, _) = &*stored;
            if hold.kind != RecordKind::Claim || !record.coverage.maintenance {
                held = Some((record.holder.clone(), record.claimed_ms));
                break;
            }
        }
        let head = Head::of(id, state.0.clone()).ok_or_else(not_found)?;
        Ok(Summary { subject: subject.clone(), head, held })
    }

    /// Describes the names in `space` that exist and start with `prefix`, in order.
    pub async fn summaries(&self, space: Space, prefix: &str) -> Result<Vec<Summary>> {
        self.summaries_in(space, NameRange::all(prefix), &|_| true).await
    }

    /// As [`Self::summaries`], for the names that are `wanted`. Only those count towards the limit.
    pub async fn summaries_in(
        &self,
        space: Space,
        range: NameRange<'_>,
        wanted: &(dyn Fn(&Summary) -> bool + Sync),
    ) -> Result<Vec<Summary>> {
        self.open().await?;
        let (mut scan, mut summaries) =
            (Scan::new(self, space, range.prefix, range.after), Vec::new());
        while summaries.len() < range.limit
            && let Some(batch) = scan.next().await?
        {
            let reads: Vec<_> = batch
                .into_iter()
                .map(|(name, records)| self.summary_in_list(Subject { space, name }, records))
                .collect();
            let mut reads = stream::iter(reads).buffered(NAMES_IN_FLIGHT);
            while summaries.len() < range.limit
                && let Some(found) = reads.try_next().await?
            {
                summaries.extend(found.filter(wanted));
            }
        }
        Ok(summaries)
    }

    /// As [`Self::summaries`] for all names, but one that cannot be read comes with its error.
    pub(crate) async fn summaries_or_errors(
        &self,
        space: Space,
    ) -> Result<Vec<(Subject, Result<Summary>)>> {
        self.open().await?;
        let (mut scan, mut summaries) = (Scan::new(self, space, "", ""), Vec::new());
        while let Some(batch) = scan.next().await? {
            let read = |(name, records)| async move {
                let subject = Subject { space, name };
                (subject.clone(), self.listed_summary(&subject, records).await)
            };
            let reads: Vec<_> = batch.into_iter().map(read).collect();
            summaries
                .extend(stream::iter(reads).buffered(NAMES_IN_FLIGHT).collect::<Vec<_>>().await);
        }
        Ok(summaries)
    }

    async fn listed_summary(
        &self,
        subject: &Subject,
        records: Option<ListedRecords>,
    ) -> Result<Summary> {
        let listed = match records {
            Some(records) => Some(self.summary_of(subject, &records).await),
            None => None,
        };
        // The boxes keep the future of the usual case small, and there is one for each name.
        match listed.filter(|it| !it.as_ref().is_err_and(Error::is_collected)) {
            Some(summary) => summary,
            None => Box::pin(self.summary(subject)).await,
        }
    }

    async fn summary_in_list(
        &self,
        subject: Subject,
        records: Option<ListedRecords>,
    ) -> Result<Option<Summary>> {
        match self.listed_summary(&subject, records).await {
            Err(Error::NotFound(_)) => Ok(None),
            // One damaged record must not hide all other names. `verify` reports it.
            Err(error) if error.is_damage() => {
                let history = Box::pin(self.history(&subject)).await.unwrap_or_default();
                Ok(history.into_iter().next().map(|head| Summary { subject, head, held: None }))
            }
            summary => summary.map(Some),
        }
    }
}
