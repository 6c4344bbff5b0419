//! Listing, creating, changing and deleting names that are not attached.

use std::sync::Arc;

use mica_format::envelope::Features;
use mica_format::mirror::is_mirrored;
use mica_format::record::{Contents, Coverage, Holder};
use mica_format::{Id, Name, Space};

use crate::store::KnownRecord;
use crate::{Claim, Claimed, Error, Head, Origin, Purpose, Result, Store, Subject};

/// How often a name may be created or deleted by others while it is being claimed.
const PUBLISH_ATTEMPTS: u32 = 4;

impl Store {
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

    /// Creates `subject` with `contents`, whose root is empty or came from `origin`.
    pub async fn create(
        &self,
        subject: &Subject,
        holder: &Holder,
        contents: Contents,
        origin: Option<&Origin>,
    ) -> Result<Head> {
        self.publish(subject, holder, contents, origin, false).await
    }

    /// As [`Self::create`]. With `replace` the name may exist, and one record then moves it from
    /// the old contents to the new. The error is then [`Error::Exists`] only if the name is that of
    /// another snapshot, which is protected.
    pub async fn publish(
        &self,
        subject: &Subject,
        holder: &Holder,
        contents: Contents,
        origin: Option<&Origin>,
        replace: bool,
    ) -> Result<Head> {
        let claim = self.claim_for(Some(contents.uuid), subject, holder, replace).await?;
        self.release_from_origin(claim, contents, origin).await
    }

    /// The first half of [`Self::publish`], for a caller that uploads under the claim. It ends
    /// with [`Self::release`], and until then the name keeps what it has.
    pub async fn claim_to_publish(
        &self,
        subject: &Subject,
        holder: &Holder,
        replace: bool,
    ) -> Result<Claim> {
        self.claim_for(None, subject, holder, replace).await
    }

    /// A snapshot's protection does not keep it from being replaced by one with its own `uuid`.
    async fn claim_for(
        &self,
        uuid: Option<Id>,
        subject: &Subject,
        holder: &Holder,
        replace: bool,
    ) -> Result<Claim> {
        let is_protected = |Head { contents, .. }: &Head| {
            subject.space == Space::Snapshot
                && contents.is_protected()
                && Some(contents.uuid) != uuid
        };
        let mut purpose = if replace { Purpose::Open } else { Purpose::Create };
        for _ in 0..PUBLISH_ATTEMPTS {
            purpose = match self.claim(subject, holder, purpose).await {
                Err(Error::NotFound(_)) if replace => Purpose::Create,
                Err(Error::Exists(_)) if replace => Purpose::Open,
                Ok(Claimed { claim, head: Some(head) }) if is_protected(&head) => {
                    return Err(claim.abandon(self, Error::Exists(subject.clone())).await);
                }
                claimed => return Ok(claimed?.claim),
            };
        }
        Err(Error::Contended(subject.clone()))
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
        let allow = |contents: Option<&Contents>| contents.map_or(Ok(()), allow);
        self.remove(subject, holder, false, allow).await
    }

    /// As [`Self::delete`]. `allow` gets `None` if the newest commit is damaged, or if a name that
    /// is deleted already is purged.
    ///
    /// With `purge` the tombstone follows no commit. That voids all commits before it, so any
    /// collector deletes them, whatever their retention.
    pub async fn remove<E: From<Error>>(
        &self,
        subject: &Subject,
        holder: &Holder,
        purge: bool,
        allow: impl FnOnce(Option<&Contents>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Claimed { mut claim, head } = match self.claim(subject, holder, Purpose::Delete).await {
            Err(Error::NotFound(_)) if purge && self.listing(subject).await?.state().is_some() => {
                self.claim(subject, holder, Purpose::Create).await?
            }
            claimed => claimed?,
        };
        if let Err(error) = allow(head.as_ref().map(|head| &head.contents)) {
            return Err(claim.abandon(self, error).await);
        }
        if purge {
            claim.void_history();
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

    /// Commits `contents` and releases `claim`, which no attached disk has used.
    pub async fn release(
        &self,
        claim: Claim,
        contents: Contents,
        coverage: Coverage,
    ) -> Result<Head> {
        let subject = claim.subject().clone();
        let is_plain = !is_mirrored(&contents) && !mica_format::group::is_member(&contents);
        let sent = claim.send_last(&self.patient(), Some(contents), coverage).await?;
        // Only a claim that was saved on an SSD can have a second copy, which might write other
        // bytes to the same key. This one was not, so the store has exactly this record.
        if is_plain {
            let record = Arc::new((sent.record.clone(), Features::default()));
            let known = KnownRecord { record, bytes: sent.size_bytes(), modified_ms: None };
            self.remember_record(subject.key(&sent.id), known);
        }
        Ok(Head::of(sent.id, sent.record).expect("a release has a root"))
    }
}
