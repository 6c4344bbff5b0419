//! One checkpoint of all members of a group.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use mica_format::Name;
use mica_format::group::{self, CutMember, Membership};
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_store::unchanged;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::AttachedGroups;
use super::records::commit_together;
use crate::backing::store::caching::Adoption;
use crate::backing::store::checkpoint::{Checkpoint, page_bytes};
use crate::backing::store::committer::{Committer, FrozenAt};
use crate::backing::store::ownership::Ownership;
use crate::local::{LocalDisk, SaveGuard};
use crate::log::{Frozen, Log};
use crate::{Error, Result};

/// New members or shared settings. One cut gives them to all disks that they concern.
pub struct GroupChange {
    /// These are the members from then on.
    pub members: Vec<Name>,
    pub leaving: Vec<Name>,
    /// This has the shared settings.
    pub settings: Contents,
}

pub struct GroupCut<'a> {
    groups: &'a AttachedGroups,
    /// The member that has asked for the cut, and whose save lock is held.
    local: &'a LocalDisk,
    membership: Membership,
    change: Option<&'a GroupChange>,
    guard: &'a SaveGuard<'a>,
}

/// A member that gets a new commit.
struct Changed<'a> {
    checkpoint: &'a Checkpoint<'a>,
    frozen: Frozen<'a>,
    adoption: Option<Adoption>,
}

impl<'a> GroupCut<'a> {
    pub fn new(
        groups: &'a AttachedGroups,
        local: &'a LocalDisk,
        membership: Membership,
        guard: &'a SaveGuard<'a>,
    ) -> Self {
        Self { groups, local, membership, change: None, guard }
    }

    /// All disks that the change concerns must be attached, and share the save lock of `group`.
    pub fn for_change(
        groups: &'a AttachedGroups,
        local: &'a LocalDisk,
        group: &Name,
        change: &'a GroupChange,
        guard: &'a SaveGuard<'a>,
    ) -> Self {
        let mut members = [&change.members[..], &change.leaving].concat();
        members.sort();
        let membership = Membership { group: group.clone(), members };
        Self { groups, local, membership, change: Some(change), guard }
    }

    fn blocked_by(&self, member: &Name, cause: &str) -> Error {
        let group = &self.membership.group;
        Error::Invalid(format!(
            "group \"{group}\" cannot be saved, because its disk \"{member}\" {cause}"
        ))
    }

    /// Returns the members that are attached here, in the order of their names.
    fn attached(&self) -> Vec<Arc<Ownership>> {
        let is_member = |it: &Arc<Ownership>| {
            self.change.is_some()
                || it.local.state.get().group().as_ref() == Some(&self.membership.group)
        };
        let names = self.membership.members.iter();
        names.filter_map(|name| self.groups.writer(name)).filter(is_member).collect()
    }

    /// Finishes the last cut, and returns the members that are attached here.
    pub async fn catch_up(&self) -> Result<Vec<Arc<Ownership>>> {
        let members = self.attached();
        let is_apart =
            |it: &&Arc<Ownership>| !it.local.save_lock.is_shared_with(&self.local.save_lock);
        if let Some(member) = members.iter().find(is_apart) {
            return Err(self.blocked_by(&member.local.name, "is just arriving. Try again."));
        }
        let catch_up = async |member: &Ownership| {
            member.local.lifecycle.check_running()?;
            let caught_up = Committer::new(&member.local, member, self.guard).catch_up().await;
            member.record_failure(caught_up).await?;
            match member.local.log.is_rolled_back() {
                true => member.local.preemptible(member.check_base()).await,
                false => Ok(()),
            }
        };
        let catching_up: Vec<_> = members.iter().map(|it| catch_up(it)).collect();
        let outcomes = join_all(catching_up).await;
        self.check_running(&members)?;
        outcomes.into_iter().collect::<Result<()>>().map(|()| members)
    }

    fn check_running(&self, members: &[Arc<Ownership>]) -> Result<()> {
        self.local.lifecycle.check_running()?;
        members.iter().map(|it| &it.local).try_for_each(|local| {
            let stopped = |error| self.blocked_by(&local.name, &format!("is not running: {error}"));
            local.lifecycle.check_running().map_err(stopped)
        })
    }

    fn description(&self, local: &LocalDisk) -> Contents {
        let mut description = local.state.get().description.clone();
        match self.change {
            None => {}
            Some(change) if change.leaving.contains(&local.name) => group::leave(&mut description),
            Some(GroupChange { members, settings, .. }) => {
                group::copy_settings(settings, &mut description);
                let group = self.membership.group.clone();
                Membership { group, members: members.clone() }.apply(&mut description);
            }
        }
        description
    }

    /// `at_rest` is dropped as soon as the logs are frozen.
    pub async fn run<T>(&self, at_rest: T) -> Result<()> {
        loop {
            let members = self.catch_up().await?;
            let has_edits: Vec<_> =
                members.iter().map(|it| it.local.state.get().has_uncommitted_edits()).collect();
            let begin = |it| Checkpoint::begin(it, self.guard, self.description(&it.local));
            let checkpoints = members.iter().map(|it| begin(&**it)).collect::<Result<Vec<_>>>()?;
            let logs: Vec<_> = members.iter().map(|it| &*it.local.log).collect();
            let frozen = Log::freeze_together(&logs);
            // A member that was attached meanwhile may have writes on which the frozen ones depend.
            if self.attached().len() != members.len() {
                continue;
            }
            // A clock that was set back must not reorder the cuts, since restore points go by time.
            let now_ms = self.local.services.store.host().wall_ms();
            let time_ms = members.iter().map(|it| it.local.head().time_ms).fold(now_ms, u64::max);
            drop(at_rest);

            let (mut changed, mut others) = (Vec::new(), Vec::new());
            for ((checkpoint, frozen), has_edits) in checkpoints.iter().zip(frozen).zip(has_edits) {
                let local = &checkpoint.ownership.local;
                if frozen.is_empty() && !has_edits && self.change.is_none() {
                    others.push(unchanged(&local.name, &local.head()));
                } else {
                    changed.push(Changed {
                        adoption: Adoption::plan(local, &frozen),
                        checkpoint,
                        frozen,
                    });
                }
            }
            if changed.is_empty() {
                return Ok(());
            }
            others.extend(self.check_absent(&members).await?);
            let saved = self.save(&checkpoints, changed, others, time_ms).await;
            return self.check_running(&members).and(saved);
        }
    }

    /// Fails unless the store has all of each member that is not attached here.
    async fn check_absent(&self, attached: &[Arc<Ownership>]) -> Result<Vec<CutMember>> {
        let check = async |name: &Name| {
            if self.groups.is_unopened(name) {
                return Err(
                    self.blocked_by(name, "could not be opened. Repair or discard that one.")
                );
            }
            let found = self.local.preemptible(self.local.services.store.member(name)).await?;
            let is_member = |it: &mica_store::Member| {
                self.membership.is_confirmed_by(&it.head().contents, &self.local.name)
            };
            let Some(member) = found.filter(is_member) else { return Ok(None) };
            // A mere claim is of an attach that has yet to find this node's hold, or that came later.
            match member.holds.iter().find(|(record, ..)| record.kind.keeps_hold()) {
                Some((_, holder, _)) => Err(self.blocked_by(name, &format!(
                    "is held by node {} ({}), and is not attached here. Bring all members onto one node, with a move or a failover.",
                    holder.host, holder.node
                ))),
                None => Ok(Some(member.unchanged())),
            }
        };
        let is_absent = |name: &&Name| attached.iter().all(|it| it.local.name != **name);
        let checks: Vec<_> = self.membership.members.iter().filter(is_absent).map(check).collect();
        Ok(try_join_all(checks).await?.into_iter().flatten().collect())
    }

    async fn save(
        &self,
        all: &[Checkpoint<'_>],
        changed: Vec<Changed<'_>>,
        others: Vec<CutMember>,
        time_ms: u64,
    ) -> Result<()> {
        let _saving: Vec<_> = changed
            .iter()
            .map(|it| {
                it.checkpoint.ownership.local.appender.slowdown.begin_save(page_bytes(&it.frozen))
            })
            .collect();
        let roots = upload(all, &changed, time_ms).await?;

        let (mut records, mut cuts) = (Vec::new(), Vec::new());
        for (Changed { checkpoint, frozen, adoption }, root) in changed.into_iter().zip(roots) {
            let cut = FrozenAt { log_sequence: frozen.sequence(), time_ms, adoption };
            let contents = Contents { root, ..checkpoint.description.clone() };
            records.push(checkpoint.committer.prepare_for_cut(contents, &cut).await?);
            cuts.push((checkpoint, frozen, cut));
        }
        let prepared = self.local.services.store.prepare_cut(records, others);
        let members: Vec<_> = cuts.iter().map(|(checkpoint, ..)| checkpoint.ownership).collect();
        let (commits, mut outcome) =
            (commit_together(&members, &prepared, self.guard).await, Ok(()));
        for ((Checkpoint { ownership, committer, .. }, _frozen, cut), commit) in
            cuts.into_iter().zip(commits)
        {
            let counts = commit.is_ok();
            let mut released = committer.release_log(commit, Some(cut)).await;
            if counts {
                ownership.checkpointed.notify_one();
                released = ownership.record_outcome(released).await;
            }
            outcome = outcome.and(released);
        }
        outcome
    }
}

/// Uploads all members at once, and returns their new roots.
async fn upload(
    all: &[Checkpoint<'_>],
    changed: &[Changed<'_>],
    time_ms: u64,
) -> Result<Vec<Root>> {
    let (began, is_over) = (Instant::now(), SetOnce::new());
    let upload_one = async |Changed { checkpoint, frozen, adoption }: &Changed<'_>| {
        let ownership = checkpoint.ownership;
        let (uploading, checking) =
            (Box::pin(checkpoint.upload(frozen, adoption.as_ref())), ownership.check_last_record());
        match tokio::try_join!(biased; uploading, checking) {
            Ok((root, ())) => Ok(root),
            Err(error) => Err((ownership.local.name.clone(), error)),
        }
    };
    let uploads = async {
        let uploading: Vec<_> = changed.iter().map(upload_one).collect();
        let roots = try_join_all(uploading).await;
        let _ = is_over.set(());
        roots
    };
    // Even a member without changes may get writes meanwhile, and then needs its mirror.
    let keep_mirrored = async |it: &Checkpoint<'_>| {
        it.ownership.record_failure(it.keep_mirrored(&is_over, time_ms).await).await
    };
    let beside: Vec<_> = all.iter().map(keep_mirrored).collect();
    let (roots, beside) = tokio::join!(biased; uploads, join_all(beside));
    let roots = match roots {
        Ok(roots) => roots,
        Err((name, error)) => {
            let failed =
                all.iter().find(|it| it.ownership.local.name == name).expect("it is a member");
            return failed.ownership.record_failure(Err(error)).await.map(|()| Vec::new());
        }
    };
    beside.into_iter().collect::<Result<()>>()?;
    let finish = async |Changed { checkpoint, .. }: &Changed<'_>| {
        checkpoint.ownership.record_failure(checkpoint.finish_upload(began).await).await
    };
    let finishing: Vec<_> = changed.iter().map(finish).collect();
    join_all(finishing).await.into_iter().collect::<Result<()>>().map(|()| roots)
}
