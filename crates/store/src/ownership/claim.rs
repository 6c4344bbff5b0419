//! Committing as the one writer of a name.

use std::time::Duration;

use mica_format::envelope::Features;
use mica_format::group::{Cut, CutMember, is_member};
use mica_format::mirror::{HandOver, Mirroring, Session, is_mirrored};
use mica_format::record::{Contents, Coverage, Holder, Point, Record, RecordId, RecordKind};
use mica_format::{Name, WriterId};
use minicbor::{Decode, Encode};
use tokio::time::sleep;

use super::origin::{Origin, check_origin, has_lost};
use crate::gc_lists::WEEK;
use crate::{Error, Head, Listing, Result, Store, Subject};

/// How many times an ownership check is repeated, in case a rival withdraws its claim.
const OWNERSHIP_CHECKS: u32 = 8;
const FIRST_CHECK_PAUSE: Duration = Duration::from_millis(50);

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
    /// The [`Head::same_since`] of the `base` commit.
    #[n(5)]
    same_since: Option<RecordId>,
    /// The session that the `base` commit names.
    #[n(6)]
    session: Option<Session>,
}

/// A record whose bytes are fixed. It is saved on the SSD before it is sent, so that it can be sent
/// again after a crash without its key ever having two contents.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct PreparedCommit {
    #[n(0)]
    pub id: RecordId,
    #[n(1)]
    pub record: Record,
    #[cbor(n(2), with = "minicbor::bytes")]
    bytes: Vec<u8>,
    #[n(3)]
    session: Option<Session>,
    #[cbor(n(4), default)]
    is_hand_over: bool,
    /// If it is part of a group's cut, these are all the new records of that cut.
    #[cbor(n(5), default)]
    cut: Vec<(Name, RecordId)>,
}

impl PreparedCommit {
    pub(crate) fn size_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Whether it passes the claim to the record's holder.
    #[doc(hidden)]
    pub fn is_hand_over(&self) -> bool {
        self.is_hand_over
    }

    #[doc(hidden)]
    pub fn session(&self) -> Option<Session> {
        self.session
    }

    /// The records that count only together with this one, and this one. Most commits have none.
    #[doc(hidden)]
    pub fn cut(&self) -> &[(Name, RecordId)] {
        &self.cut
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// A member's record that is still without its cut, and so cannot be sent.
pub struct CutRecord {
    disk: Name,
    prepared: PreparedCommit,
}

impl CutRecord {
    pub(super) fn describe(&self) -> CutMember {
        let PreparedCommit { id, record, bytes, .. } = &self.prepared;
        let (same_since, record) = (record.same_since.unwrap_or(*id), Some(bytes.clone()));
        CutMember { disk: self.disk.clone(), commit: *id, same_since, record }
    }

    pub(super) fn complete(self, store: &Store, cut: &Cut) -> PreparedCommit {
        let Self { disk, mut prepared } = self;
        let key = Subject::disk(&disk).key(&prepared.id);
        prepared.bytes.extend(store.codec().seal(cut, &Cut::name(&key)));
        let new = cut.members.iter().filter(|it| it.record.is_some());
        PreparedCommit { cut: new.map(|it| (it.disk.clone(), it.commit)).collect(), ..prepared }
    }
}

/// What follows a record in its object.
#[derive(Default)]
struct Trailer {
    mirroring: Mirroring,
    has_cut: bool,
}

impl From<Mirroring> for Trailer {
    fn from(mirroring: Mirroring) -> Self {
        Self { mirroring, has_cut: false }
    }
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

impl Claim {
    pub(super) fn after(
        listing: &Listing,
        subject: &Subject,
        holder: &Holder,
        store: &Store,
    ) -> Self {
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
            same_since: None,
            session: None,
        }
    }

    /// The claim of the node to which the record `id` has handed the name over.
    pub(super) fn handed_over(subject: &Subject, id: RecordId, holder: &Holder) -> Self {
        let (subject, holder) = (subject.clone(), holder.clone());
        let (base, same_since, session) = (Some(id), None, None);
        Self { subject, holder, claimed_ms: 0, last: id, base, same_since, session }
    }

    /// Completes [`Self::handed_over`] with what that record says.
    pub(super) fn continue_from(&mut self, head: &Head, session: Option<Session>) {
        (self.claimed_ms, self.same_since) = (head.time_ms, Some(head.same_since));
        self.session = session;
    }

    pub(super) async fn announce(&self, store: &Store, maintenance: bool) -> Result<RecordId> {
        let coverage = Coverage { maintenance, ..Coverage::default() };
        let now = store.host().wall_ms();
        let claim = self.seal(store, self.last, None, coverage, now, Trailer::default());
        store.count_hold();
        store.client.put(&self.subject.key(&claim.id), claim.bytes.into()).await.map(|()| claim.id)
    }

    pub(super) fn start_from(&mut self, state: Option<RecordId>, head: Option<&Head>) {
        (self.base, self.same_since) = (state, head.map(|head| head.same_since));
    }

    /// The mirror that this writer's last commit names.
    #[doc(hidden)]
    pub fn session(&self) -> Option<Session> {
        self.session
    }

    /// The sequence number of the next record.
    #[doc(hidden)]
    pub fn next_sequence(&self) -> u64 {
        self.last.sequence + 1
    }

    pub(crate) fn subject(&self) -> &Subject {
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

    /// Prepares this writer's next record. It must be finished before another is prepared.
    pub fn prepare(
        &self,
        store: &Store,
        kind: RecordKind,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> PreparedCommit {
        self.prepare_mirrored(store, kind, contents, coverage, store.host().wall_ms(), None)
    }

    /// As [`Self::prepare`], for contents that are the disk as it was at `time_ms`. `session` must
    /// have every flushed write that they lack.
    #[doc(hidden)]
    pub fn prepare_mirrored(
        &self,
        store: &Store,
        kind: RecordKind,
        contents: Option<Contents>,
        coverage: Coverage,
        time_ms: u64,
        session: Option<Session>,
    ) -> PreparedCommit {
        let id = RecordId { sequence: self.next_sequence(), kind, ..self.last };
        let mirroring = Mirroring { session, hand_over: None };
        self.seal(store, id, contents, coverage, time_ms, mirroring.into())
    }

    /// As [`Self::prepare_mirrored`], for a member of a group. [`Store::prepare_cut`] completes it.
    #[doc(hidden)]
    pub fn prepare_for_cut(
        &self,
        store: &Store,
        kind: RecordKind,
        contents: Contents,
        coverage: Coverage,
        time_ms: u64,
        session: Option<Session>,
    ) -> CutRecord {
        let id = RecordId { sequence: self.next_sequence(), kind, ..self.last };
        let trailer = Trailer { mirroring: Mirroring { session, hand_over: None }, has_cut: true };
        let prepared = self.seal(store, id, Some(contents), coverage, time_ms, trailer);
        CutRecord { disk: self.subject.name.clone(), prepared }
    }

    /// Prepares the last record of this copy of the claim. The node `to` continues the claim after it.
    #[doc(hidden)]
    pub fn prepare_hand_over(
        &self,
        store: &Store,
        contents: Contents,
        coverage: Coverage,
        (to, hand_over): (Holder, HandOver),
        session: Session,
    ) -> PreparedCommit {
        let id = RecordId { sequence: self.next_sequence(), kind: RecordKind::Commit, ..self.last };
        let (now, session, hand_over) = (store.host().wall_ms(), Some(session), Some(hand_over));
        let theirs = Self { holder: to, claimed_ms: now, ..self.clone() };
        theirs.seal(
            store,
            id,
            Some(contents),
            coverage,
            now,
            Mirroring { session, hand_over }.into(),
        )
    }

    fn seal(
        &self,
        store: &Store,
        id: RecordId,
        contents: Option<Contents>,
        coverage: Coverage,
        time_ms: u64,
        Trailer { mirroring, has_cut }: Trailer,
    ) -> PreparedCommit {
        let (session, is_hand_over) = (mirroring.session, mirroring.hand_over.is_some());
        let needs_mirrors = session.is_some() || contents.as_ref().is_some_and(is_mirrored);
        let is_grouped = contents.as_ref().is_some_and(is_member);
        let record = Record {
            holder: self.holder.clone(),
            claimed_ms: self.claimed_ms,
            time_ms,
            follows: self.base,
            contents,
            coverage,
            same_since: self
                .same_since
                .filter(|_| coverage.maintenance && id.kind != RecordKind::Takeover),
        };
        let (codec, key) = (store.codec(), self.subject.key(&id));
        let is_renaming = record.contents.as_ref().is_some_and(mica_format::rename::is_unfinished);
        let bit = |is_set: bool, feature: u32| if is_set { feature } else { 0 };
        let write = bit(needs_mirrors, Features::MIRRORED)
            | bit(is_grouped, Features::GROUPED)
            | bit(has_cut, Features::CUT)
            | bit(is_renaming, Features::RENAMING);
        let mut bytes = codec.seal_with(&record, &key, Features { write, ..Features::default() });
        if needs_mirrors {
            bytes.extend(codec.seal(&mirroring, &Mirroring::name(&key)));
        }
        PreparedCommit { id, record, bytes, session, is_hand_over, cut: Vec::new() }
    }

    /// Sends a record without an ownership check. That is enough if no data depends on the record.
    pub async fn send(&mut self, store: &Store, prepared: &PreparedCommit) -> Result<()> {
        store.client.put(&self.subject.key(&prepared.id), prepared.bytes.clone().into()).await?;
        self.last = prepared.id;
        if prepared.id.kind.is_commit() {
            (self.base, self.same_since) =
                (Some(prepared.id), prepared.record.same_since.or(Some(prepared.id)));
            self.session = prepared.session;
        }
        Ok(())
    }

    /// Makes it safe to commit a root that belongs to another commit, or to build on it.
    pub async fn protect_root(
        &mut self,
        store: &Store,
        contents: &Contents,
        origin: &Origin,
    ) -> Result<()> {
        let pending =
            self.prepare(store, RecordKind::Pending, Some(contents.clone()), Coverage::default());
        self.send(store, &pending).await?;
        check_origin(store, origin).await
    }

    /// Sends a commit that keeps the hold, and finds out whether it counts.
    pub async fn commit(&mut self, store: &Store, prepared: &PreparedCommit) -> Result<Commit> {
        let head = Head::of(prepared.id, prepared.record.clone())
            .expect("a commit that keeps the hold has a root");
        let mut next = self.clone();
        next.send(store, prepared).await?;
        let older = next.confirm_and_list_older(store, None).await?;
        // A collector's list of dropped commits lasts a week, so only a recent commit can tell
        // whether the store has lost the one that it follows.
        let age = Duration::from_millis(store.host().wall_ms().saturating_sub(head.time_ms));
        if let Some(base) = self.base.filter(|base| base.writer == self.writer() && age < WEEK / 2)
            && !older.contains(&base)
            && has_lost(store, &self.subject, &base).await?
        {
            return Err(Error::Moved { subject: self.subject.clone(), to: prepared.id.point() });
        }
        *self = next;
        Ok(Commit { head, log_sequence: prepared.record.coverage.log_sequence })
    }

    /// The ownership check: this writer must still hold the name. `prepared` may or may not be
    /// sent.
    ///
    /// The error is [`Error::Fenced`] if another writer has come, and [`Error::Moved`] if the store
    /// has lost this writer's last record.
    pub async fn confirm(&self, store: &Store, prepared: Option<&PreparedCommit>) -> Result<()> {
        self.confirm_and_list_older(store, prepared).await.map(drop)
    }

    /// As [`Self::confirm`]. It returns the older records that its listing happened to show.
    async fn confirm_and_list_older(
        &self,
        store: &Store,
        prepared: Option<&PreparedCommit>,
    ) -> Result<Vec<RecordId>> {
        let is_ours = |record: &RecordId| {
            *record == self.last || prepared.is_some_and(|prepared| prepared.id == *record)
        };
        for check in 0..OWNERSHIP_CHECKS {
            let (listing, older) = store.listing_with_older(&self.subject).await?;
            // A newer record of this very writer means that this copy of the claim is a stale one.
            let newest = listing.0.iter().find(|record| record.writer == self.writer());
            if !newest.is_some_and(is_ours) {
                self.check_not_rolled_back(store, &listing).await?;
                break;
            }
            if listing.open_claims().all(|claim| claim.epoch <= self.epoch()) {
                return Ok(older);
            }
            sleep(FIRST_CHECK_PAUSE * (1 << check)).await;
        }
        Err(Error::Fenced(self.subject.clone()))
    }

    /// Checks with one cheap request that the store still has this writer's last record.
    pub async fn check_last_record(&self, store: &Store) -> Result<()> {
        match store.client.size_of(&self.subject.key(&self.last)).await? {
            Some(_) => Ok(()),
            None => self.confirm(store, None).await,
        }
    }

    /// Fails if the store has lost this writer's last record or commit, which happens when the
    /// bucket is restored from an older copy.
    async fn check_not_rolled_back(&self, store: &Store, listing: &Listing) -> Result<()> {
        let is_current =
            |it: &RecordId| it.writer == self.writer() && it.sequence >= self.last.sequence;
        let is_rolled_back = if listing.0.iter().any(is_current) {
            false
        } else if listing.0.iter().any(|record| self.is_replaced_by(record)) {
            self.was_replaced_from_an_older_commit(store).await?
        } else {
            has_lost(store, &self.subject, &self.last).await?
        };
        if !is_rolled_back {
            return Ok(());
        }
        let to = listing.state().map_or(Point { epoch: 0, sequence: 0 }, |state| state.point());
        Err(Error::Moved { subject: self.subject.clone(), to })
    }

    fn is_replaced_by(&self, record: &RecordId) -> bool {
        record.writer != self.writer() && record.kind.is_commit() && record.epoch >= self.epoch()
    }

    /// Lists the commits of the writers that have replaced this one, newest first.
    pub(super) async fn later_commits(&self, store: &Store) -> Result<Vec<RecordId>> {
        let folder = self.subject.folder();
        let objects = store.client.list_objects(&folder).await?;
        let names = objects.iter().filter_map(|it| it.key.strip_prefix(&folder));
        Ok(names
            .filter_map(RecordId::from_file_name)
            .filter(|id| self.is_replaced_by(id))
            .collect())
    }

    /// A new owner starts from this writer's last commit or a later one. If it started from an
    /// earlier one, and that last commit is gone, it took over a restored copy of the bucket.
    async fn was_replaced_from_an_older_commit(&self, store: &Store) -> Result<bool> {
        let Some(base) = self.base else { return Ok(false) };
        if !has_lost(store, &self.subject, &base).await? {
            return Ok(false);
        }
        for id in self.later_commits(store).await?.into_iter().rev() {
            match store.record(&self.subject, &id).await {
                Err(error) if !error.is_transient() => {}
                found => return Ok(found?.0.follows.is_some_and(|it| it.point() < base.point())),
            }
        }
        Ok(false)
    }

    /// Returns this writer's newest record, unless another writer has committed since.
    pub async fn newest_record(&self, store: &Store) -> Result<Option<RecordId>> {
        // One listing may miss both a record that is written and one that is deleted while it runs.
        for _ in 0..2 {
            let listing = store.listing(&self.subject).await?;
            self.check_not_rolled_back(store, &listing).await?;
            if let Some(record) =
                listing.0.into_iter().find(|record| record.writer == self.writer())
            {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Whether this copy of the claim can have sent `record`. If not, it is a stale copy.
    pub fn accounts_for(&self, record: &RecordId, prepared: Option<&PreparedCommit>) -> bool {
        record.sequence <= prepared.map_or(self.last, |prepared| prepared.id).sequence
    }

    /// Commits `contents` and releases the name, or deletes it if there are none.
    pub async fn finish(
        self,
        store: &Store,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> Result<Option<Head>> {
        let sent = self.send_last(store, contents, coverage).await?;
        Ok(Head::of(sent.id, sent.record))
    }

    /// As [`Self::finish`], and returns the record.
    pub(crate) async fn send_last(
        mut self,
        store: &Store,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> Result<PreparedCommit> {
        let kind = if contents.is_some() { RecordKind::Release } else { RecordKind::Tombstone };
        let prepared = self.prepare(store, kind, contents, coverage);
        self.send(store, &prepared).await?;
        store.count_release();
        Ok(prepared)
    }

    /// Makes the next commit follow none, so that it voids every commit of the name before it.
    pub(crate) fn void_history(&mut self) {
        self.start_from(None, None);
    }

    /// Makes the next commit follow `base`, so that it voids every commit between the two.
    pub(crate) fn follow(&mut self, base: Option<RecordId>, same_since: Option<RecordId>) {
        (self.base, self.same_since) = (base, same_since);
    }

    /// Writes a record that is not the next of any claim. The caller must know that no other record
    /// gets this `id`.
    pub(crate) async fn put_record(
        store: &Store,
        subject: &Subject,
        id: RecordId,
        record: Record,
    ) -> Result<()> {
        let Record { holder, claimed_ms, time_ms, follows, contents, coverage, same_since } =
            record;
        let mut writer = Self { claimed_ms, ..Self::handed_over(subject, id, &holder) };
        writer.follow(follows, same_since);
        let prepared = writer.seal(store, id, contents, coverage, time_ms, Trailer::default());
        writer.send(store, &prepared).await
    }

    /// Gives up the claim. No commit may have been sent under it, except a takeover that counts.
    ///
    /// If that names a session, the name stays held. A release would drop the session's writes.
    pub async fn withdraw(self, store: &Store) -> Result<()> {
        if self.session.is_some() {
            store.count_release();
            return Ok(());
        }
        if let Some(takeover) = self.base.filter(|base| base.writer == self.writer()) {
            let contents = store.head_at(&self.subject, takeover).await?.contents;
            return self
                .finish(
                    store,
                    Some(contents),
                    Coverage { maintenance: true, ..Coverage::default() },
                )
                .await
                .map(drop);
        }
        let id = RecordId { sequence: u64::MAX, kind: RecordKind::Withdrawal, ..self.last };
        store.client.put(&self.subject.key(&id), Default::default()).await?;
        store.count_release();
        Ok(())
    }

    /// Withdraws because of `error`, which it returns. If the store is what failed, the claim
    /// stays until [`Store::release_abandoned`] or this node's next claim on the name replaces it.
    pub async fn abandon<E>(self, store: &Store, error: E) -> E {
        let subject = self.subject.clone();
        let withdrawal = tokio::time::timeout(Duration::from_secs(3), self.withdraw(store)).await;
        if !matches!(withdrawal, Ok(Ok(()))) {
            tracing::warn!("could not withdraw the claim on {subject}");
        }
        error
    }
}
