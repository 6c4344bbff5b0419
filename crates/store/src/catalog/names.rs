//! Listing, creating, changing and deleting names that are not attached.

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::record::{Contents, Coverage, Holder, RecordKind};
use mica_format::{Name, Space};

use crate::{Claim, Claimed, Error, Head, Origin, Purpose, Result, Store, Subject};

const LISTINGS_IN_FLIGHT: usize = 32;

/// A name's state, and who holds it.
#[derive(Clone, Debug)]
pub struct Summary {
    pub subject: Subject,
    pub head: Head,
    /// The holder, and when it claimed the name.
    pub held: Option<(Holder, u64)>,
}

impl Store {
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
        let listing = self.listing(subject).await?;
        let not_found = || Error::NotFound(subject.clone());
        let id = listing.live_state().ok_or_else(not_found)?;
        let (state, _) = self.record(subject, &id).await?;
        let mut held = None;
        for hold in listing.holds() {
            let record =
                if hold == id { state.clone() } else { self.record(subject, &hold).await?.0 };
            if hold.kind != RecordKind::Claim || !record.coverage.maintenance {
                held = Some((record.holder, record.claimed_ms));
                break;
            }
        }
        Ok(Summary {
            subject: subject.clone(),
            head: Head::of(id, state).ok_or_else(not_found)?,
            held,
        })
    }

    /// Lists every name in `space` that has a record.
    pub async fn subjects(&self, space: Space) -> Result<Vec<Subject>> {
        self.open().await?;
        let folders = self.client.list_folders(space.folder()).await?;
        let mut names: Vec<Name> = folders.iter().filter_map(|name| name.parse().ok()).collect();
        names.sort();
        Ok(names.into_iter().map(|name| Subject { space, name }).collect())
    }

    pub async fn all_subjects(&self) -> Result<Vec<Subject>> {
        Ok([self.subjects(Space::Disk).await?, self.subjects(Space::Snapshot).await?].concat())
    }

    /// Describes the names in `space` that exist and start with `prefix`, in order.
    pub async fn summaries(&self, space: Space, prefix: &str) -> Result<Vec<Summary>> {
        let mut subjects = self.subjects(space).await?;
        subjects.retain(|subject| subject.name.as_str().starts_with(prefix));
        let summaries = stream::iter(subjects).map(|subject| async move {
            match self.summary(&subject).await {
                Err(Error::NotFound(_)) => Ok(None),
                // One damaged record must not hide all other names. `verify` reports it.
                Err(error) if error.is_damage() => {
                    let head = self
                        .history(&subject)
                        .await
                        .ok()
                        .and_then(|history| history.into_iter().next());
                    Ok(head.map(|head| Summary { subject, head, held: None }))
                }
                summary => summary.map(Some),
            }
        });
        summaries
            .buffered(LISTINGS_IN_FLIGHT)
            .try_filter_map(async |found| Ok(found))
            .try_collect()
            .await
    }

    /// Creates `subject` with `contents`, whose root is empty or came from `origin`.
    pub async fn create(
        &self,
        subject: &Subject,
        holder: &Holder,
        contents: Contents,
        origin: Option<&Origin>,
    ) -> Result<Head> {
        let claim = self.claim(subject, holder, Purpose::Create).await?.claim;
        self.release_from_origin(claim, contents, origin).await
    }

    /// Commits a change to a name that nobody holds. If it sets another root, `origin` is its
    /// source.
    pub async fn amend<E: From<Error>>(
        &self,
        subject: &Subject,
        holder: &Holder,
        origin: Option<&Origin>,
        change: impl FnOnce(&mut Contents) -> Result<(), E>,
    ) -> Result<Head, E> {
        let (claim, mut head) = self.claim_existing(subject, holder, Purpose::Open).await?;
        if let Err(error) = change(&mut head.contents) {
            return Err(claim.abandon(self, error).await);
        }
        Ok(self.release_from_origin(claim, head.contents, origin).await?)
    }

    /// Deletes a name that nobody holds, if `allow` lets it.
    pub async fn delete<E: From<Error>>(
        &self,
        subject: &Subject,
        holder: &Holder,
        allow: impl FnOnce(&Contents) -> Result<(), E>,
    ) -> Result<(), E> {
        let Claimed { claim, head } = self.claim(subject, holder, Purpose::Delete).await?;
        if let Some(Err(error)) = head.map(|head| allow(&head.contents)) {
            return Err(claim.abandon(self, error).await);
        }
        Ok(claim.finish(&self.patient(), None, Coverage::default()).await.map(drop)?)
    }

    pub async fn claim_existing(
        &self,
        subject: &Subject,
        holder: &Holder,
        purpose: Purpose,
    ) -> Result<(Claim, Head)> {
        let Claimed { claim, head } = self.claim(subject, holder, purpose).await?;
        Ok((claim, head.ok_or_else(|| Error::NotFound(subject.clone()))?))
    }

    async fn release_from_origin(
        &self,
        mut claim: Claim,
        contents: Contents,
        origin: Option<&Origin>,
    ) -> Result<Head> {
        if let Some(origin) = origin
            && let Err(error) = claim.protect_root(self, &contents, origin).await
        {
            return Err(claim.abandon(self, error).await);
        }
        self.release(claim, contents, Coverage::default()).await
    }

    /// Commits `contents` and releases `claim`.
    pub async fn release(
        &self,
        claim: Claim,
        contents: Contents,
        coverage: Coverage,
    ) -> Result<Head> {
        Ok(claim
            .finish(&self.patient(), Some(contents), coverage)
            .await?
            .expect("a release has a root"))
    }
}
