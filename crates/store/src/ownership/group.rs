//! The records of a consistency group. `docs/design/groups.md` states the protocol.
//!
//! Each record of a cut holds the others. So whoever finds one can send those that are missing, with
//! the very bytes that their writer has saved. To the store, that is only a request that came late.

use futures::future::try_join_all;
use mica_format::Name;
use mica_format::group::{Cut, CutMember, Membership};
use mica_format::record::{Coverage, Holder, RecordId, RecordKind};

use super::claim::CutRecord;
use super::records::{State, StoredRecord};
use crate::{Claimed, Error, Head, Listing, PreparedCommit, Result, Store, Subject, Takeover};

/// How often a group is read again, if its owner commits or a cut is finished meanwhile.
const ATTEMPTS: u32 = 8;

/// A member of a group, as the store has it.
pub struct Member {
    pub name: Name,
    /// The records that hold it, each with its holder and the time of the claim. A claim that is only
    /// for compaction is left out.
    pub holds: Vec<(RecordId, Holder, u64)>,
    listing: Listing,
    state: State,
}

impl Member {
    pub fn head(&self) -> &Head {
        &self.state.head
    }

    /// The mirror that its newest commit names.
    pub fn session(&self) -> Option<mica_format::mirror::Session> {
        self.state.session
    }

    /// Describes it for a cut in which it has no new record.
    pub fn unchanged(&self) -> CutMember {
        unchanged(&self.name, self.head())
    }
}

/// Describes a member for a cut in which it has no new record.
pub fn unchanged(disk: &Name, head: &Head) -> CutMember {
    CutMember { disk: disk.clone(), commit: head.id, same_since: head.same_since, record: None }
}

/// Whether `record` is missing, and would be its disk's state if it arrived now.
fn is_awaited(listing: &Listing, record: RecordId) -> bool {
    listing.holds().any(|hold| hold.writer == record.writer)
        && listing.state().is_none_or(|state| state.point() < record.point())
}

impl Store {
    /// Joins `records` into one cut. The caller saves all of the results before it sends any.
    #[doc(hidden)]
    pub fn prepare_cut(
        &self,
        records: Vec<CutRecord>,
        unchanged: Vec<CutMember>,
    ) -> Vec<PreparedCommit> {
        let cut =
            Cut { members: records.iter().map(CutRecord::describe).chain(unchanged).collect() };
        records.into_iter().map(|record| record.complete(self, &cut)).collect()
    }

    /// Sends whatever the store lacks of the cut that `prepared` is part of.
    #[doc(hidden)]
    pub async fn finish_cut_of(&self, disk: &Subject, prepared: &PreparedCommit) -> Result<()> {
        let (codec, key) = (&self.open().await?.codec, disk.key(&prepared.id));
        let Some(cut) = StoredRecord::decode(codec, prepared.bytes(), &key)?.cut else {
            return Ok(());
        };
        self.finish_cut(&cut, &[]).await.map(drop)
    }

    /// Sends the records that the store lacks of `cut`. It returns false if `known` shows that it has
    /// all of them, or has gone past them.
    pub(super) async fn finish_cut(&self, cut: &Cut, known: &[Member]) -> Result<bool> {
        let finish = async |member: &CutMember| {
            let (subject, seen) =
                (Subject::disk(&member.disk), known.iter().find(|it| it.name == member.disk));
            if member.record.is_none()
                || seen.is_some_and(|it| !is_awaited(&it.listing, member.commit))
            {
                return Ok(false);
            }
            let is_missing = is_awaited(&self.listing(&subject).await?, member.commit);
            if is_missing {
                let key = subject.key(&member.commit);
                self.client.put(&key, self.object_of(cut, member).into()).await?;
            }
            Ok::<_, Error>(is_missing || seen.is_some())
        };
        let finishing: Vec<_> = cut.members.iter().map(finish).collect();
        Ok(try_join_all(finishing).await?.contains(&true))
    }

    fn object_of(&self, cut: &Cut, member: &CutMember) -> Vec<u8> {
        let name = Cut::name(&Subject::disk(&member.disk).key(&member.commit));
        [member.record.clone().unwrap_or_default(), self.codec().seal(cut, &name)].concat()
    }

    /// Returns `None` if there is no such disk.
    #[doc(hidden)]
    pub async fn member(&self, name: &Name) -> Result<Option<Member>> {
        for _ in 1..Error::COLLECTION_ATTEMPTS {
            match self.member_once(name).await {
                Err(error) if error.is_collected() => {}
                outcome => return outcome,
            }
        }
        self.member_once(name).await
    }

    async fn member_once(&self, name: &Name) -> Result<Option<Member>> {
        let subject = Subject::disk(name);
        let listing = self.listing(&subject).await?;
        let Some(id) = listing.live_state() else { return Ok(None) };
        let (state, mut holds) = (self.state_at(&subject, id).await?, Vec::new());
        for hold in listing.holds().collect::<Vec<_>>() {
            let (record, _) = self.record(&subject, &hold).await?;
            if hold.kind != RecordKind::Claim || !record.coverage.maintenance {
                holds.push((hold, record.holder, record.claimed_ms));
            }
        }
        Ok(Some(Member { name: name.clone(), holds, listing, state }))
    }

    /// Reads the disk, and all that it names as members of its group.
    async fn named_members(&self, disk: &Name) -> Result<Vec<Member>> {
        let own = self.member(disk).await?.ok_or_else(|| Error::NotFound(Subject::disk(disk)))?;
        let names = Membership::of(&own.head().contents).map(|it| it.members).unwrap_or_default();
        let reads: Vec<_> =
            names.iter().filter(|it| *it != disk).map(|it| self.member(it)).collect();
        Ok([own].into_iter().chain(try_join_all(reads).await?.into_iter().flatten()).collect())
    }

    /// Returns the members of the disk's group in the order of their names, or the disk alone. First it
    /// finishes their cuts. Unless the owner has stopped, they need not be at one instant even so.
    #[doc(hidden)]
    pub async fn members(&self, disk: &Name) -> Result<Vec<Member>> {
        Ok(Box::pin(self.members_after_finishing(disk)).await?.0)
    }

    /// Also returns whether no cut has been left unfinished.
    async fn members_after_finishing(&self, disk: &Name) -> Result<(Vec<Member>, bool)> {
        let mut attempts_left = ATTEMPTS;
        loop {
            let (named, mut is_stale) = (self.named_members(disk).await?, false);
            for cut in named.iter().filter_map(|it| it.state.cut.as_ref()) {
                is_stale |= self.finish_cut(cut, &named).await?;
            }
            attempts_left -= 1;
            if !is_stale || attempts_left == 0 {
                return Ok((confirmed(named), !is_stale));
            }
        }
    }

    /// Returns the newest commits of the members of the disk's group that are at one instant. It writes
    /// nothing, so some of them may be records that the store has only inside another.
    #[doc(hidden)]
    pub async fn newest_instant(&self, disk: &Name) -> Result<Vec<(Name, Head)>> {
        let mut last = Vec::new();
        for _ in 0..ATTEMPTS {
            let members = confirmed(self.named_members(disk).await?);
            let cuts = members.iter().filter_map(|it| Some((it.head(), it.state.cut.as_ref()?)));
            let newest = cuts.max_by_key(|(head, _)| (head.time_ms, head.id.point()));
            let (mut heads, mut is_exact) = (Vec::new(), true);
            for member in &members {
                let named = newest.and_then(|(_, cut)| Some((cut, cut.member(&member.name)?)));
                let head = match named {
                    Some((cut, named)) if member.head().id.point() < named.commit.point() => {
                        self.head_in(cut, named).await?
                    }
                    _ => member.head().clone(),
                };
                is_exact &= named.is_some_and(|(_, it)| it.same_since == head.same_since);
                heads.push((member.name.clone(), head));
            }
            // Two readings that agree show the members as they were in between.
            if is_exact || heads.len() == 1 || heads == last {
                return Ok(heads);
            }
            last = heads;
        }
        Err(Error::Contended(Subject::disk(disk)))
    }

    async fn head_in(&self, cut: &Cut, member: &CutMember) -> Result<Head> {
        let subject = Subject::disk(&member.disk);
        if member.record.is_none() {
            return self.head_at(&subject, member.commit).await;
        }
        let (bytes, key) = (self.object_of(cut, member), subject.key(&member.commit));
        let stored = StoredRecord::decode(self.codec(), &bytes, &key)?;
        Head::of(member.commit, stored.record).ok_or(Error::NotFound(subject))
    }

    /// The second listing of a group's takeover, which follows the claims on all members. It moves each
    /// of the `takeovers` to its disk's state, and returns the members. If a rival has come, or a cut
    /// is still under way, it returns `None`, and the claims have to be withdrawn.
    #[doc(hidden)]
    pub async fn confirm_takeovers(
        &self,
        disk: &Name,
        takeovers: &mut [Takeover],
    ) -> Result<Option<Vec<Member>>> {
        let (members, is_finished) = Box::pin(self.members_after_finishing(disk)).await?;
        for takeover in takeovers {
            let (claim, name) = (&takeover.claim, &takeover.claim.subject().name);
            let Some(Member { listing, state, .. }) = members.iter().find(|it| it.name == *name)
            else {
                return Ok(None);
            };
            let rivals: Vec<_> = listing.holds().filter(|it| it.writer != claim.writer()).collect();
            if rivals.iter().chain([&state.head.id]).any(|other| other.epoch >= claim.epoch()) {
                return Ok(None);
            }
            takeover.claim.start_from(Some(state.head.id), Some(&state.head));
            (takeover.head, takeover.session) = (Some(state.head.clone()), state.session);
            takeover.fence = (!rivals.is_empty()).then_some(RecordKind::Takeover);
        }
        Ok(is_finished.then_some(members))
    }

    /// As [`Takeover::commit`], for a group. The takeovers are one cut, since the old owner's next cut
    /// may still arrive. If only some members were safe from it, they would not fit the others.
    #[doc(hidden)]
    pub async fn commit_takeovers(
        &self,
        takeovers: Vec<Takeover>,
        members: &[Member],
    ) -> Result<Vec<Claimed>> {
        let coverage = Coverage { maintenance: true, ..Coverage::default() };
        let times = members.iter().map(|it| it.head().time_ms);
        let time_ms = times.fold(self.host().wall_ms(), u64::max);
        let prepare = |it: &Takeover| {
            let (kind, contents) = (it.fence?, it.head.clone()?.contents);
            Some(it.claim.prepare_for_cut(self, kind, contents, coverage, time_ms, it.session))
        };
        let is_replaced = |name: &Name| {
            takeovers.iter().any(|it| it.replaces() && it.claim.subject().name == *name)
        };
        let others = members.iter().filter(|it| !is_replaced(&it.name)).map(Member::unchanged);
        let records = takeovers.iter().filter_map(prepare).collect();
        let (mut prepared, store) =
            (self.prepare_cut(records, others.collect()).into_iter(), &self.patient());
        let commit = |takeover: Takeover| {
            let record = takeover.replaces().then(|| prepared.next()).flatten();
            let Takeover { mut claim, mut head, .. } = takeover;
            async move {
                if let Some(record) = record {
                    head = Some(claim.commit(store, &record).await?.head().clone());
                }
                Ok(Claimed { claim, head })
            }
        };
        let commits: Vec<_> = takeovers.into_iter().map(commit).collect();
        try_join_all(commits).await
    }
}

/// Keeps the first of the disks, and those that agree that they are in its group.
fn confirmed(mut named: Vec<Member>) -> Vec<Member> {
    let (disk, membership) = (named[0].name.clone(), Membership::of(&named[0].head().contents));
    named.retain(|it| {
        it.name == disk
            || membership
                .as_ref()
                .is_some_and(|own| own.is_confirmed_by(&it.head().contents, &disk))
    });
    named.sort_by(|a, b| a.name.cmp(&b.name));
    named
}
