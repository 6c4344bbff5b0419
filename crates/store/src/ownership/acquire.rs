//! Becoming the one writer of a name.
//!
//! Each side writes first and lists second, so of two rivals at least one sees the other.

use std::time::Duration;

use mica_format::envelope::Features;
use mica_format::mirror::Session;
use mica_format::record::{Coverage, Holder, RecordId, RecordKind};
use mica_format::{Id, WriterId};
use tokio::time::sleep;

use super::records::StoredRecord;
use crate::{Claim, Error, Head, Listing, Result, Store, Subject};

const ATTEMPTS: u32 = 12;
/// How many times a forced claim checks whether another takeover that is under way has succeeded.
const TAKEOVER_CHECKS: u32 = 5;
const TAKEOVER_PAUSE: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The name must be unused or deleted.
    Create,
    /// The name must exist, and nobody may hold it.
    Open,
    /// The name must exist. Whoever holds it now is replaced, but not one who wins it meanwhile.
    Force,
    /// As `Open`, but its newest commit may be damaged.
    Delete,
    /// As `Open`, for compaction. Any other claim replaces this one.
    Maintain,
}

pub struct Claimed {
    pub claim: Claim,
    /// The state to start from. `None` for a new name, or a damaged one that is deleted.
    pub head: Option<Head>,
}

struct Contender<'a> {
    store: &'a Store,
    subject: &'a Subject,
    holder: &'a Holder,
    purpose: Purpose,
    /// Whether any other claim replaces this one.
    yields: bool,
    /// The state must be this commit.
    expected: Option<&'a Head>,
    /// The writers that may be replaced.
    replaceable: Vec<WriterId>,
}

/// A claim that has won. If it replaces a writer, nothing is final until [`Self::commit`].
pub struct Takeover {
    pub claim: Claim,
    /// The newest commit in the listing that followed the claim.
    pub head: Option<Head>,
    /// The mirror that this commit names.
    pub session: Option<Session>,
    /// The node that this commit names as the holder.
    pub last_owner: Option<Id>,
    /// The kind of commit that voids what a replaced writer may still send.
    pub(super) fence: Option<RecordKind>,
}

impl Takeover {
    /// Whether another writer has held the name until now.
    pub fn replaces(&self) -> bool {
        self.fence.is_some()
    }

    /// Commits the state again, with [`Self::session`], if a writer is replaced.
    ///
    /// From here on the claim is never withdrawn: the old owner would go on, and a takeover that
    /// landed late would void what it committed.
    pub async fn commit(self, store: &Store) -> Result<Claimed> {
        let Self { mut claim, head, session, fence, .. } = self;
        let Some((contents, kind)) = head.as_ref().map(|it| it.contents.clone()).zip(fence) else {
            return Ok(Claimed { claim, head });
        };
        let (coverage, now) =
            (Coverage { maintenance: true, ..Coverage::default() }, store.host().wall_ms());
        let takeover = claim.prepare_mirrored(store, kind, Some(contents), coverage, now, session);
        let head = claim.commit(&store.patient(), &takeover).await?.head().clone();
        Ok(Claimed { claim, head: Some(head) })
    }
}

impl Store {
    /// Claims `subject` for `holder`. Unless it only maintains, the holder must not be using the
    /// name in any other way: a claim of its own that is still open counts as abandoned.
    pub async fn claim(
        &self,
        subject: &Subject,
        holder: &Holder,
        purpose: Purpose,
    ) -> Result<Claimed> {
        self.claim_at(subject, holder, purpose, None).await
    }

    /// As [`Self::claim`], but only if the state is `expected`.
    pub async fn claim_at(
        &self,
        subject: &Subject,
        holder: &Holder,
        purpose: Purpose,
        expected: Option<&Head>,
    ) -> Result<Claimed> {
        let won = self.begin_claim(subject, holder, purpose, expected).await?;
        Takeover { session: None, ..won }.commit(self).await
    }

    /// As [`Self::claim_at`], for a caller that recovers the log of the state's mirror before it
    /// commits the takeover. It may still abandon the claim instead.
    #[doc(hidden)]
    pub async fn begin_claim(
        &self,
        subject: &Subject,
        holder: &Holder,
        purpose: Purpose,
        expected: Option<&Head>,
    ) -> Result<Takeover> {
        loop {
            let contender =
                Contender { expected, ..Contender::new(self, subject, holder, purpose) };
            let won = contender.claim().await?;
            let is_renaming = |head: &&Head| mica_format::rename::is_unfinished(&head.contents);
            let marked = won.head.as_ref().filter(is_renaming).map(|head| head.id);
            let Some(marked) = marked.filter(|_| purpose != Purpose::Delete) else {
                return Ok(won);
            };
            // The name has the disk only once the old name has given it up.
            won.claim.withdraw(self).await?;
            let finished = Box::pin(self.finish_rename(subject, marked)).await?;
            finished.ok_or_else(|| Error::NotFound(subject.clone()))?;
        }
    }

    /// Claims a name that is at `state`, or else does not exist. As with [`Purpose::Maintain`], any
    /// other claim replaces this one, and voids what is sent under it afterwards.
    pub(crate) async fn claim_yielding(
        &self,
        subject: &Subject,
        holder: &Holder,
        state: Option<&Head>,
    ) -> Result<Claim> {
        let purpose = if state.is_some() { Purpose::Maintain } else { Purpose::Create };
        let contender = Contender::new(self, subject, holder, purpose);
        Ok(Contender { yields: true, expected: state, ..contender }.claim().await?.claim)
    }

    /// Frees a name that an operation of `holder` left held when it was cut short. The holder must
    /// not have the name attached, nor be using it in any other way.
    ///
    /// A withdrawal would not do, since the operation's last record may still land. This commits
    /// the name's state again, which voids that record.
    pub async fn release_abandoned(&self, subject: &Subject, holder: &Holder) -> Result<()> {
        let (listing, mut replaceable) = (self.listing(subject).await?, Vec::new());
        for hold in listing.holds().collect::<Vec<_>>() {
            let StoredRecord { record, session, .. } = self.stored_record(subject, &hold).await?;
            let is_unused = match hold.kind {
                // A release would drop the flushed writes that only the mirror has.
                _ if session.is_some() => false,
                RecordKind::Claim => !record.coverage.maintenance,
                // This matches the commit with which one claim replaces another, before any guest
                // has written.
                _ => record.coverage.maintenance && hold.sequence == 1,
            };
            replaceable
                .extend((is_unused && record.holder.node == holder.node).then_some(hold.writer));
        }
        if replaceable.is_empty() {
            return Ok(());
        }
        let purpose = if listing.live_state().is_some() { Purpose::Open } else { Purpose::Create };
        let contender = Contender { replaceable, ..Contender::new(self, subject, holder, purpose) };
        let Claimed { claim, head } = contender.claim().await?.commit(self).await?;
        let coverage = Coverage { maintenance: true, ..Coverage::default() };
        claim.finish(self, head.map(|head| head.contents), coverage).await.map(drop)
    }
}

impl<'a> Contender<'a> {
    fn new(store: &'a Store, subject: &'a Subject, holder: &'a Holder, purpose: Purpose) -> Self {
        let yields = purpose == Purpose::Maintain;
        Self { store, subject, holder, purpose, yields, expected: None, replaceable: Vec::new() }
    }

    async fn claim(mut self) -> Result<Takeover> {
        let Self { store, subject, holder, purpose, .. } = self;
        let (checked, first) = tokio::join!(biased; store.check_changeable(Features::check_write), store.listing(subject));
        let mut first = Some(checked.and(first)?);
        for attempt in 0..ATTEMPTS {
            let mut before = match first.take() {
                Some(listing) => listing,
                None => store.listing(subject).await?,
            };
            if purpose == Purpose::Force && attempt == 0 {
                before = self.choose_replaceable(before).await?;
            }
            match self.check_free(&before).await {
                Err(error) if error.is_collected() => continue,
                checked => checked?,
            }
            let claim = Claim::after(&before, subject, holder, store);
            match self.contend(&claim, before.live_state()).await {
                Ok(Some(won)) => return Ok(won),
                Ok(None) => claim.withdraw(store).await?,
                Err(error) => return Err(claim.abandon(store, error).await),
            }
            sleep(store.host().jitter(Duration::from_millis(20 << attempt.min(6)))).await;
        }
        Err(Error::Contended(subject.clone()))
    }

    /// A claim above the owner's is another node's takeover. If that succeeds, this one has lost
    /// the race.
    async fn choose_replaceable(&mut self, mut listing: Listing) -> Result<Listing> {
        let (first_state, is_contested) = (listing.state(), listing.holds().count() > 1);
        for check in 0..if is_contested { TAKEOVER_CHECKS } else { 0 } {
            sleep(TAKEOVER_PAUSE * (1 << check)).await;
            let now = self.store.listing(self.subject).await?;
            if now.state().map(|state| state.writer) != first_state.map(|state| state.writer) {
                return Ok(now);
            }
            listing.0.retain(|record| {
                record.kind != RecordKind::Claim || now.holds().any(|hold| hold == *record)
            });
        }
        self.replaceable.extend(listing.holds().map(|hold| hold.writer));
        if is_contested { self.store.listing(self.subject).await } else { Ok(listing) }
    }

    async fn check_free(&mut self, listing: &Listing) -> Result<()> {
        self.check_state(listing)?;
        for hold in listing.holds().collect::<Vec<_>>() {
            if self.replaceable.contains(&hold.writer) {
                continue;
            }
            let (record, _) = match self.store.record(self.subject, &hold).await {
                Err(error) if error.is_damage() && self.purpose == Purpose::Delete => {
                    self.replaceable.push(hold.writer);
                    continue;
                }
                read => read?,
            };
            let abandoned = record.holder.node == self.holder.node && !self.yields;
            if hold.kind != RecordKind::Claim || !(abandoned || record.coverage.maintenance) {
                return Err(Error::Held {
                    subject: self.subject.clone(),
                    holder: record.holder,
                    since_ms: record.claimed_ms,
                });
            }
            self.replaceable.push(hold.writer);
        }
        Ok(())
    }

    fn check_state(&self, listing: &Listing) -> Result<()> {
        match (self.purpose, listing.live_state()) {
            (Purpose::Create, Some(_)) => Err(Error::Exists(self.subject.clone())),
            (Purpose::Create, None) | (_, Some(_)) => Ok(()),
            (_, None) => Err(Error::NotFound(self.subject.clone())),
        }
    }

    /// Writes the claim and lists its rivals. Returns `None` if it has to give way.
    async fn contend(&self, claim: &Claim, likely: Option<RecordId>) -> Result<Option<Takeover>> {
        // Records never change, so the one that will most likely be the state is read meanwhile.
        let read_ahead = async { self.store.state_at(self.subject, likely?).await.ok() };
        let announce = async {
            let id = claim.announce(self.store, self.yields).await?;
            Ok::<_, Error>((id, self.store.listing(self.subject).await?))
        };
        let ((id, after), likely) =
            tokio::try_join!(biased; announce, async { Ok(read_ahead.await) })?;
        let rivals: Vec<_> = after.holds().filter(|hold| hold.writer != id.writer).collect();
        let outranks = |other: &RecordId| other.epoch >= id.epoch;
        if after.state().iter().chain(&rivals).any(outranks)
            || rivals.iter().any(|rival| !self.replaceable.contains(&rival.writer))
        {
            return Ok(None);
        }
        if !after.0.contains(&id) {
            return Err(Error::Inconsistent(self.store.url().into()));
        }
        self.check_state(&after)?;
        let found = match after.live_state() {
            Some(state) if likely.as_ref().is_some_and(|it| it.head.id == state) => likely,
            Some(state) => match self.store.state_at(self.subject, state).await {
                Err(error) if error.is_damage() && self.purpose == Purpose::Delete => None,
                found => Some(found?),
            },
            None => None,
        };
        // A copy from another store may have sent only part of a cut, under claims that give way.
        // Replacing one of them would leave this member behind the others.
        if !rivals.is_empty()
            && self.purpose != Purpose::Force
            && found.as_ref().is_some_and(|it| mica_format::group::is_member(&it.head.contents))
        {
            Box::pin(self.store.members(&self.subject.name)).await?;
            if self.store.listing(self.subject).await?.state() != after.state() {
                return Ok(None);
            }
        }
        // The next commit would hide the only record that leads to the rest of its cut.
        if let Some(cut) = found.as_ref().and_then(|it| it.cut.as_ref()) {
            Box::pin(self.store.finish_cut(cut, &[])).await?;
        }
        let (found, last_owner) = found.map(|it| ((it.head, it.session), it.holder)).unzip();
        let ((head, session), mut claim) = (found.unzip(), claim.clone());
        claim.start_from(after.state(), head.as_ref());
        // This node's abandoned claim may have become a takeover that landed late. Only a caller
        // that recovers the mirror's log may replace that.
        if session.flatten().is_some() && self.purpose != Purpose::Force {
            let (subject, holder) = (self.subject.clone(), self.holder.clone());
            return Err(Error::Held { subject, holder, since_ms: claim.claimed_ms() });
        }
        if let Some((head, expected)) = head.as_ref().zip(self.expected)
            && head.id != expected.id
        {
            return Err(Error::Moved { subject: self.subject.clone(), to: head.id.point() });
        }
        let fence = match self.purpose {
            _ if rivals.is_empty() => None,
            _ if self.yields => None,
            // Only an owner that was forced out has a log to rescue, and GC keeps a takeover for that.
            Purpose::Force => Some(RecordKind::Takeover),
            _ => Some(RecordKind::Commit),
        };
        Ok(Some(Takeover { claim, head, session: session.flatten(), last_owner, fence }))
    }
}
