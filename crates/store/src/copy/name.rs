//! Copying one commit to its name in the destination.
//!
//! The name changes with one record, which releases it. Until then it is under a claim that gives
//! way to anyone, so a copy that is interrupted keeps nobody from using what was there before.

use mica_format::copy::{PartialCopy, Provenance, Span};
use mica_format::group::CutMember;
use mica_format::node::Root;
use mica_format::record::{Contents, Coverage, Holder, RecordId, RecordKind};

use super::END;
use super::bases::family_of;
use super::choose::{Options, describe};
use super::destination::{Copied, Destination, note_key};
use super::source_map::SourceMap;
use super::transfer::{Advance, Link, Transfer};
use crate::{Claim, Error, Head, Origin, PackNumbers, PreparedCommit, Result, Store, Subject};

pub struct CommitCopy<'a> {
    pub link: &'a Link,
    pub destination: &'a Destination,
    pub options: &'a Options,
    pub subject: &'a Subject,
    /// The commit in the source.
    pub head: &'a Head,
    /// The name's state in the destination, which the copy may replace.
    pub replaces: Option<&'a Head>,
    pub base: Option<&'a Copied>,
}

/// The claim under which a commit is copied.
struct Attempt {
    claim: Claim,
    /// Whether a partial copy may have been stored. The claim then keeps GC from
    /// deleting its objects, so it must not be withdrawn.
    is_relied_on: bool,
    /// The partial copy that this attempt has stored last.
    saved: Option<RecordId>,
}

/// A commit whose data is in the destination, and that lacks only its record.
pub struct Staged<'a> {
    copy: CommitCopy<'a>,
    attempt: Attempt,
    upload: Upload,
}

struct Upload {
    contents: Contents,
    provenance: Provenance,
    /// The notes that the commit makes obsolete.
    notes: Vec<RecordId>,
    map: SourceMap,
}

impl Attempt {
    async fn abandon(self, store: &Store, error: Error) -> Error {
        if self.is_relied_on { error } else { self.claim.abandon(store, error).await }
    }
}

impl<'a> CommitCopy<'a> {
    fn store(&self) -> &'a Store {
        self.destination.store()
    }

    /// Claims the name, and uploads all that the commit needs.
    pub async fn stage(self, holder: &Holder) -> Result<Staged<'a>> {
        let claim = self.store().claim_yielding(self.subject, holder, self.replaces).await?;
        let mut attempt = Attempt { claim, is_relied_on: false, saved: None };
        let uploaded = self.upload(&mut attempt).await;
        match uploaded {
            Ok(upload) => Ok(Staged { copy: self, attempt, upload }),
            Err(error) => Err(attempt.abandon(self.store(), error).await),
        }
    }

    async fn upload(&self, attempt: &mut Attempt) -> Result<Upload> {
        let mut notes = self.destination.notes(self.subject).await?;
        notes.retain(|note| note.epoch < attempt.claim.epoch());
        let start = match self.resume(&mut attempt.claim, &notes).await? {
            Some(partial) => partial,
            None => self.begin(&mut attempt.claim).await?,
        };
        let mut map =
            SourceMap::new(self.link.source_nodes.clone(), self.store().clone(), start.saved_map);
        let root = Box::pin(self.transfer(attempt, &start, &mut map)).await?;
        let Head { id: commit, time_ms, contents, .. } = self.head.clone();
        let PartialCopy { source, saved_map, .. } = start;
        let provenance = Provenance { source, commit, time_ms, root: contents.root, saved_map };
        notes.extend(attempt.saved);
        Ok(Upload { contents: self.contents(root), provenance, notes, map })
    }

    /// Whether later copies will start from this one in place of its base.
    fn supersedes_base(&self) -> bool {
        self.base.is_some_and(|base| {
            base.provenance.time_ms <= self.head.time_ms
                && family_of(&base.subject, &base.head.contents)
                    == family_of(self.subject, &self.head.contents)
        })
    }

    fn contents(&self, root: Root) -> Contents {
        describe(&self.head.contents, root, self.replaces, self.options)
    }

    /// Returns the newest partial copy, if GC has left its objects alone and will go on doing so.
    async fn resume(&self, claim: &mut Claim, notes: &[RecordId]) -> Result<Option<PartialCopy>> {
        let Some(id) = notes.iter().find(|id| id.kind == RecordKind::Pending) else {
            return Ok(None);
        };
        let source = self.link.source.open().await?.id;
        let found = self.destination.read_note::<PartialCopy>(self.subject, id).await?;
        let is_usable = |it: &PartialCopy| {
            it.source == source && it.spans.last().is_some_and(|span| span.end == END)
        };
        let Some(partial) = found.filter(is_usable) else { return Ok(None) };
        let contents = Some(self.contents(partial.root.clone()));
        let pending =
            claim.prepare(self.store(), RecordKind::Pending, contents, Coverage::default());
        claim.send(self.store(), &pending).await?;
        // GC spares all that an open claim's writer has stored, and from now on sees the record.
        let listing = self.store().listing(self.subject).await?;
        let is_intact = listing.open_claims().any(|open| open.writer == id.writer);
        Ok(is_intact.then_some(partial))
    }

    async fn begin(&self, claim: &mut Claim) -> Result<PartialCopy> {
        let source = self.link.source.open().await?.id;
        let Some(Copied { subject, head, provenance }) = self.base else {
            let spans = vec![Span { end: END, root: Root::default() }];
            let saved_map = self.store().host().new_id();
            return Ok(PartialCopy { source, root: Root::default(), spans, saved_map });
        };
        let root = head.contents.root.clone();
        if subject != self.subject {
            let origin = Origin { subject: subject.clone(), id: head.id };
            claim.protect_root(self.store(), &self.contents(root.clone()), &origin).await?;
        }
        let spans = vec![Span { end: END, root: provenance.root.clone() }];
        Ok(PartialCopy { source, root, spans, saved_map: provenance.saved_map })
    }

    async fn transfer(
        &self,
        attempt: &mut Attempt,
        start: &PartialCopy,
        map: &mut SourceMap,
    ) -> Result<Root> {
        let (epoch, writer) = (attempt.claim.epoch(), attempt.claim.writer());
        let mut transfer =
            Transfer::new(self.link, start, &self.head.contents.root, PackNumbers::new(writer, 0));
        loop {
            let (partial, failure) = match transfer.advance(map).await? {
                Advance::Done(root) => return Ok(root),
                Advance::Partial(partial, failure) => (partial, failure),
            };
            let sequence = attempt.saved.map_or(0, |id| id.sequence + 1);
            let id = RecordId { epoch, sequence, writer, kind: RecordKind::Pending };
            attempt.is_relied_on = true;
            self.destination.write_note(self.subject, &id, &partial).await?;
            let previous = attempt.saved.replace(id).map(|id| note_key(self.subject, &id));
            self.destination.discard(Box::new(previous.into_iter())).await;
            failure.map_or(Ok(()), Err)?;
            attempt.claim.confirm(self.store(), None).await?;
        }
    }
}

impl Staged<'_> {
    pub async fn abandon(self, error: Error) -> Error {
        self.attempt.abandon(self.copy.store(), error).await
    }

    /// Checks that the record which was sent counts, and deletes what it makes obsolete.
    async fn finish(self, release: PreparedCommit) -> Result<Copied> {
        let Self { copy, upload: Upload { contents, provenance, notes, map }, .. } = self;
        let (subject, id, time_ms) = (copy.subject, release.id, release.record.time_ms);
        check_counts(copy.store(), subject, id).await?;
        let notes: Vec<_> = notes.iter().map(|id| note_key(subject, id)).collect();
        let nodes = copy.supersedes_base().then(|| map.replaced()).into_iter().flatten();
        copy.destination.discard(Box::new(notes.into_iter().chain(nodes))).await;
        let provenance = copy.destination.remember(subject, &id, provenance);
        let head = Head { id, time_ms, contents, same_since: id };
        Ok(Copied { subject: subject.clone(), head, provenance })
    }
}

/// Commits one name, or the members of a consistency group as one cut. `unchanged` are the members
/// that need no new commit.
pub async fn commit(
    destination: &Destination,
    mut staged: Vec<Staged<'_>>,
    unchanged: Vec<CutMember>,
) -> Result<Vec<Copied>> {
    let (store, kind, coverage) = (destination.store(), RecordKind::Release, Coverage::default());
    let time_ms = staged.iter().map(|it| it.copy.head.time_ms).max().unwrap_or_default();
    let is_cut = staged.len() + unchanged.len() > 1;
    let (mut releases, mut records) = (Vec::new(), Vec::new());
    for Staged { attempt: Attempt { claim, .. }, upload, .. } in &staged {
        let contents = upload.contents.clone();
        if is_cut {
            records.push(claim.prepare_for_cut(store, kind, contents, coverage, time_ms, None));
        } else {
            releases.push(claim.prepare_mirrored(
                store,
                kind,
                Some(contents),
                coverage,
                time_ms,
                None,
            ));
        }
    }
    releases.extend(store.prepare_cut(records, unchanged));
    // Any record of a cut leads to the others, so all provenances come first.
    for (Staged { copy, upload, .. }, release) in staged.iter().zip(&releases) {
        destination.write_note(copy.subject, &release.id, &upload.provenance).await?;
    }
    // A member that someone has claimed meanwhile would stay behind the others.
    if is_cut {
        for one in &staged {
            one.attempt.claim.confirm(store, None).await?;
        }
    }
    for (one, release) in staged.iter_mut().zip(&releases) {
        one.attempt.claim.send(store, release).await?;
    }
    let mut copies = Vec::new();
    for (one, release) in staged.into_iter().zip(releases) {
        copies.push(one.finish(release).await?);
    }
    Ok(copies)
}

/// Fails if someone has claimed the name meanwhile, since that may void the commit `id`.
pub async fn check_counts(store: &Store, subject: &Subject, id: RecordId) -> Result<()> {
    let listing = store.listing(subject).await?;
    let counts = listing.state() == Some(id) && listing.open_claims().next().is_none();
    if counts { Ok(()) } else { Err(Error::Contended(subject.clone())) }
}
