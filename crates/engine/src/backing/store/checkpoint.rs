//! The steps of one disk's checkpoint, from freezing its log until its new root is in the store.

use std::time::Duration;

use mica_format::PAGE_BYTES;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::segment::pages_of;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::caching::Adoption;
use super::committer::{Committer, FrozenAt};
use super::gate::Step;
use super::ownership::Ownership;
use super::upload::upload;
use crate::Result;
use crate::local::SaveGuard;
use crate::log::Frozen;

/// After an upload that took this long, the check that ran beside it is made again.
const LONG_UPLOAD: Duration = Duration::from_secs(1);

pub struct Checkpoint<'a> {
    pub ownership: &'a Ownership,
    pub committer: Committer<'a>,
    /// The settings and labels that the commit gets.
    pub description: Contents,
    may_change_mirror: bool,
    /// The upload takes its pack numbers from here on.
    first_pack: u64,
}

impl<'a> Checkpoint<'a> {
    /// The caller has caught up, and freezes the log next.
    pub fn begin(
        ownership: &'a Ownership,
        guard: &'a SaveGuard<'_>,
        description: Contents,
    ) -> Result<Self> {
        let first_pack = ownership.packs()?.next_unused();
        let may_change_mirror = ownership.gate.before_freeze(&description);
        let committer = Committer::new(&ownership.local, ownership, guard);
        Ok(Self { ownership, committer, description, may_change_mirror, first_pack })
    }

    /// Uploads the frozen writes, and returns the root that has them.
    pub async fn upload(&self, frozen: &Frozen<'_>, adoption: Option<&Adoption>) -> Result<Root> {
        let (local, packs) = (&self.ownership.local, self.ownership.packs()?);
        let (base, size_bytes) = {
            let state = local.state.get();
            // The size is read after the freeze, so that it covers every frozen write.
            (state.base().contents.root.clone(), state.description.root.size_bytes)
        };
        local.preemptible(upload(local, frozen.index(), adoption, base, packs, size_bytes)).await
    }

    /// Commits each change of mirror until the upload `is_over`. Flushes wait for that commit, and an
    /// upload may take minutes. The log was frozen at `time_ms`.
    pub async fn keep_mirrored(&self, is_over: &SetOnce<()>, time_ms: u64) -> Result<()> {
        let gate = &self.ownership.gate;
        loop {
            tokio::select! {
                biased;
                _ = is_over.wait() => return Ok(()),
                () = gate.until(|gate| gate.next_step() == Some(Step::NameMirror)), if self.may_change_mirror => {}
            }
            // The old root must not stand for a time after the new one's.
            self.committer.change_mirror(self.first_pack, time_ms.saturating_sub(1)).await?;
        }
    }

    /// Comes between the upload that `began` then, and the commit.
    pub async fn finish_upload(&self, began: Instant) -> Result<()> {
        if began.elapsed() > LONG_UPLOAD {
            self.ownership.check_last_record().await?;
        }
        // A commit that is finished after a power cut must not be ahead of the log on top of it.
        self.ownership.local.sync_log().await
    }

    /// Saves a disk that is in no group. `at_rest` is dropped as soon as the log is frozen.
    pub async fn run_alone<T>(self, at_rest: T) -> Result<()> {
        let (ownership, local) = (self.ownership, &self.ownership.local);
        let frozen = local.log.freeze();
        let time_ms = local.services.store.host().wall_ms();
        drop(at_rest);
        let _saving = local.appender.slowdown.begin_save(page_bytes(&frozen));
        let (adoption, began, is_over) =
            (Adoption::plan(local, &frozen), Instant::now(), SetOnce::new());
        // A failed upload must not cancel a commit halfway, so its error is returned last.
        let upload = async {
            let root = self.upload(&frozen, adoption.as_ref()).await;
            let _ = is_over.set(());
            Result::<_>::Ok(root)
        };
        let beside = async {
            ownership.check_last_record().await?;
            self.keep_mirrored(&is_over, time_ms).await
        };
        let root = tokio::try_join!(biased; upload, beside)?.0?;
        self.finish_upload(began).await?;
        let cut = FrozenAt { log_sequence: frozen.sequence(), time_ms, adoption };
        self.committer.commit(Contents { root, ..self.description }, Some(cut)).await?;
        ownership.checkpointed.notify_one();
        Ok(())
    }
}

/// The size of the pages that the frozen writes have data for. A checkpoint uploads whole pages.
pub fn page_bytes(frozen: &Frozen) -> u64 {
    let (mut from, mut next_page, mut count) = (0, 0, 0);
    loop {
        // This goes in steps, because writers wait while the index is read.
        let extents = frozen.extents(from, 4096);
        let Some((offset, last)) = extents.last() else { return count * PAGE_BYTES };
        from = offset + last.len;
        for (offset, extent) in extents.iter().filter(|(_, extent)| !extent.is_zeros()) {
            let pages = pages_of(*offset..offset + extent.len);
            count += pages.end - pages.start.max(next_page);
            next_page = pages.end;
        }
    }
}
