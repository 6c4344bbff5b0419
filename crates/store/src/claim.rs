//! Becoming the one writer of a name, and committing as that writer.
//!
//! Each side writes first and looks second, so of two rivals at least one sees the other.

use std::time::Duration;

use mica_format::WriterId;
use mica_format::envelope;
use mica_format::record::{Contents, Coverage, Holder, Record, RecordId, RecordKind};
use minicbor::{Decode, Encode};
use tokio::time::sleep;

use crate::{Error, Head, Listing, Result, Store, Subject};

const CLAIM_ATTEMPTS: u32 = 10;
/// How often, and how long apart, a writer looks whether a rival's claim has been withdrawn.
const RIVAL_LOOKS: u32 = 8;
const RIVAL_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The name must be unused or deleted.
    Create,
    /// The name must exist, and nobody may hold it.
    Open,
    /// The name must exist. Whoever holds it is replaced.
    Force,
}

/// The right to commit under one name. A node keeps it on its SSD to resume it after a restart.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Claim {
    #[n(0)]
    subject: Subject,
    #[n(1)]
    holder: Holder,
    #[n(2)]
    claimed_ms: u64,
    /// This writer's newest record that is known to be in the store.
    #[n(3)]
    last: RecordId,
    /// The commit that the next one follows.
    #[n(4)]
    base: Option<RecordId>,
}

pub struct Claimed {
    pub claim: Claim,
    /// The state to start from. `None` for [`Purpose::Create`].
    pub head: Option<Head>,
}

/// A record whose bytes are settled. Kept on the SSD before it is sent, it can be finished after
/// a crash without its key ever having two contents.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Noted {
    #[n(0)]
    pub id: RecordId,
    #[n(1)]
    pub record: Record,
    #[cbor(n(2), with = "minicbor::bytes")]
    bytes: Vec<u8>,
}

/// Proof that a commit counts: no later owner can start from anything older.
#[derive(Debug)]
pub struct Commit {
    head: Head,
    log_sequence: u64,
}

impl Commit {
    pub fn head(&self) -> &Head {
        &self.head
    }

    pub fn log_sequence(&self) -> u64 {
        self.log_sequence
    }
}

impl Store {
    /// Claims `subject` for `holder`, which must not be using the name in any other way: a claim
    /// of its own that is still open counts as abandoned.
    pub async fn claim(
        &self,
        subject: &Subject,
        holder: &Holder,
        purpose: Purpose,
    ) -> Result<Claimed> {
        let (_, features) = self.verify().await?;
        features.check_write().map_err(Error::format(&format!("the store {}", self.url())))?;
        for attempt in 0..CLAIM_ATTEMPTS {
            let before = self.listing(subject).await?;
            self.check_free(subject, holder, purpose, &before).await?;
            let mut claim = Claim::after(&before, subject, holder, self);
            match claim.contend(self, purpose).await {
                Ok(Some(head)) => return Ok(Claimed { claim, head }),
                Ok(None) => claim.withdraw(self).await?,
                Err(error) => return Err(claim.abandon(self, error).await),
            }
            sleep(self.host().jitter(Duration::from_millis(20 << attempt.min(6)))).await;
        }
        Err(Error::Contended(subject.clone()))
    }

    async fn check_free(
        &self,
        subject: &Subject,
        holder: &Holder,
        purpose: Purpose,
        listing: &Listing,
    ) -> Result<()> {
        check_state(subject, purpose, listing)?;
        if purpose == Purpose::Force {
            return Ok(());
        }
        for hold in listing.holds() {
            match self.held_by(subject, &hold).await {
                Error::Held { holder: other, .. }
                    if other.node == holder.node && hold.kind == RecordKind::Claim =>
                {
                    self.withdraw(subject, hold).await?;
                }
                error => return Err(error),
            }
        }
        Ok(())
    }

    /// A withdrawal is empty, so that anyone who sends it again sends the same bytes.
    async fn withdraw(&self, subject: &Subject, claim: RecordId) -> Result<()> {
        let id = RecordId { sequence: u64::MAX, kind: RecordKind::Withdrawal, ..claim };
        self.put(&subject.key(&id), Default::default()).await
    }
}

fn check_state(subject: &Subject, purpose: Purpose, listing: &Listing) -> Result<()> {
    match (purpose, listing.live_state()) {
        (Purpose::Create, Some(_)) => Err(Error::Exists(subject.clone())),
        (Purpose::Open | Purpose::Force, None) => Err(Error::NotFound(subject.clone())),
        _ => Ok(()),
    }
}

impl Claim {
    fn after(listing: &Listing, subject: &Subject, holder: &Holder, store: &Store) -> Self {
        let writer = WriterId(store.host().random());
        Self {
            subject: subject.clone(),
            holder: holder.clone(),
            claimed_ms: store.host().wall_ms(),
            last: RecordId {
                epoch: listing.top_epoch() + 1,
                sequence: 0,
                writer,
                kind: RecordKind::Claim,
            },
            base: listing.state(),
        }
    }

    /// Announces this claim and looks for rivals. `None` if it has to give way.
    async fn contend(&mut self, store: &Store, purpose: Purpose) -> Result<Option<Option<Head>>> {
        let claim = self.seal(store, self.last, None, Coverage::default());
        store.put(&self.subject.key(&claim.id), claim.bytes.into()).await?;
        let after = store.listing(&self.subject).await?;
        let rivals: Vec<_> = after.holds().filter(|hold| hold.writer != self.writer()).collect();
        let outranked =
            after.state().iter().chain(&rivals).any(|other| other.epoch >= self.epoch());
        if outranked || (!rivals.is_empty() && purpose != Purpose::Force) {
            return Ok(None);
        }
        if !after.0.contains(&self.last) {
            return Err(Error::Inconsistent(store.url().into()));
        }
        check_state(&self.subject, purpose, &after)?;
        self.base = after.state();
        let Some(state) = after.live_state() else { return Ok(Some(None)) };
        let head = store.head_at(&self.subject, state).await?;
        if rivals.is_empty() {
            return Ok(Some(Some(head)));
        }
        let coverage = Coverage { maintenance: true, ..Coverage::default() };
        let takeover = self.note(store, RecordKind::Takeover, Some(head.contents), coverage);
        Ok(Some(Some(self.commit(store, &takeover).await?.head)))
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    pub fn claimed_ms(&self) -> u64 {
        self.claimed_ms
    }

    pub fn epoch(&self) -> u64 {
        self.last.epoch
    }

    pub fn writer(&self) -> WriterId {
        self.last.writer
    }

    /// Settles this writer's next record. It must be finished before another is noted.
    pub fn note(
        &self,
        store: &Store,
        kind: RecordKind,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> Noted {
        let id = RecordId { sequence: self.last.sequence + 1, kind, ..self.last };
        self.seal(store, id, contents, coverage)
    }

    fn seal(
        &self,
        store: &Store,
        id: RecordId,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> Noted {
        let record = Record {
            holder: self.holder.clone(),
            claimed_ms: self.claimed_ms,
            time_ms: store.host().wall_ms(),
            follows: self.base,
            contents,
            coverage,
        };
        Noted { id, bytes: envelope::seal(&record, &self.subject.key(&id)), record }
    }

    /// Sends a record without looking for rivals. That is enough where no data hangs on it.
    pub async fn send(&mut self, store: &Store, noted: &Noted) -> Result<()> {
        store.put(&self.subject.key(&noted.id), noted.bytes.clone().into()).await?;
        self.last = noted.id;
        if noted.id.kind.is_commit() {
            self.base = Some(noted.id);
        }
        Ok(())
    }

    /// Sends a commit that keeps the hold, and finds out whether it counts.
    pub async fn commit(&mut self, store: &Store, noted: &Noted) -> Result<Commit> {
        let contents =
            noted.record.contents.clone().expect("a commit that keeps the hold has a root");
        let mut next = self.clone();
        next.send(store, noted).await?;
        next.confirm(store, None).await?;
        *self = next;
        let head = Head { id: noted.id, time_ms: noted.record.time_ms, contents };
        Ok(Commit { head, log_sequence: noted.record.coverage.log_sequence })
    }

    /// Checks that this writer still holds the name. `noted` may have been sent or not.
    pub async fn confirm(&self, store: &Store, noted: Option<&Noted>) -> Result<()> {
        let is_ours = |record: &RecordId| {
            *record == self.last || noted.is_some_and(|noted| noted.id == *record)
        };
        for look in 0..RIVAL_LOOKS {
            let listing = store.listing(&self.subject).await?;
            // A newer record of this very writer means that this copy of the claim is a stale one.
            let newest = listing.0.iter().find(|record| record.writer == self.writer());
            if !newest.is_some_and(is_ours) {
                break;
            }
            if listing.open_claims().all(|claim| claim.epoch <= self.epoch()) {
                return Ok(());
            }
            sleep(RIVAL_PAUSE * (1 << look)).await;
        }
        Err(Error::Fenced(self.subject.clone()))
    }

    /// This writer's newest record, unless another writer has committed since.
    pub async fn newest_record(&self, store: &Store) -> Result<Option<RecordId>> {
        // One listing may miss both a record that is written and one that is deleted while it runs.
        for _ in 0..2 {
            let listing = store.listing(&self.subject).await?;
            if let Some(record) =
                listing.0.into_iter().find(|record| record.writer == self.writer())
            {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Whether this copy of the claim can have sent `record`. If not, it is a stale copy.
    pub fn accounts_for(&self, record: &RecordId, noted: Option<&Noted>) -> bool {
        record.sequence <= noted.map_or(self.last, |noted| noted.id).sequence
    }

    /// Commits `contents` and lets go of the name, or deletes it if there are none.
    pub async fn finish(
        mut self,
        store: &Store,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> Result<RecordId> {
        let kind = if contents.is_some() { RecordKind::Release } else { RecordKind::Tombstone };
        let noted = self.note(store, kind, contents, coverage);
        self.send(store, &noted).await?;
        Ok(noted.id)
    }

    /// Gives up a claim under which nothing was committed.
    pub async fn withdraw(self, store: &Store) -> Result<()> {
        store.withdraw(&self.subject, self.last).await
    }

    /// Withdraws because of `error`, which it returns. If the store is what failed, the claim
    /// stays until this node's next claim on the name clears it.
    pub async fn abandon<E>(self, store: &Store, error: E) -> E {
        let subject = self.subject.clone();
        let withdrawal = tokio::time::timeout(Duration::from_secs(3), self.withdraw(store)).await;
        if !matches!(withdrawal, Ok(Ok(()))) {
            tracing::warn!("could not withdraw the claim on {subject}");
        }
        error
    }
}
