//! Moving the log into the store.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mica_format::record::{Contents, Coverage, RecordKind};
use mica_store::host::Work;
use mica_store::{Claim, Commit, Head, Noted, Store};
use tokio::time::{Instant, timeout};

use super::Disk;
use crate::{Error, Event, Result};

/// After this long without a look, the records that would show a takeover may have been collected.
const TRUST_CLAIM_FOR: Duration = Duration::from_secs(24 * 3600);

/// Coming to rest may take writes that wait for a checkpoint, which after this long is let through.
const STILLNESS_WAIT: Duration = Duration::from_secs(2);

/// If that one is still uploading then, the guest goes on, and is brought to rest again.
const STILLNESS_ATTEMPTS: u32 = 4;

/// After an upload that took this long, the check that ran beside it is made again.
const LONG_UPLOAD: Duration = Duration::from_secs(1);

/// The instant at which a checkpoint froze the log.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    log_sequence: u64,
    time_ms: u64,
}

/// Proof of holding the disk's turn to send records.
pub(super) type Turn<'a> = tokio::sync::MutexGuard<'a, ()>;

impl Disk {
    /// Returns the commit that holds every write which was acknowledged before the call.
    pub async fn sync(&self) -> Result<Head> {
        let head = self.save_all().await?;
        self.check_no_lost_writes().map(|()| head)
    }

    /// As [`Self::sync`], whatever an earlier flush of a device may have lost.
    pub(super) async fn save_all(&self) -> Result<Head> {
        self.check_lasting()?;
        let turn = self.take_turn().await;
        if !self.has_unsaved() {
            // With nothing to commit, only a look shows that the last commit is still the disk.
            self.look().await?;
        }
        self.save(&turn).await?;
        Ok(self.head())
    }

    /// As [`Self::sync`], but the commit's instant falls while a value of `stillness` lives. That
    /// is dropped before any upload.
    pub async fn sync_at<F: Future>(&self, stillness: impl Fn() -> F) -> Result<Head> {
        self.check_lasting()?;
        if self.device.is_some() {
            return Err(Error::OnDevice(self.name.clone()));
        }
        for attempts_left in (0..STILLNESS_ATTEMPTS).rev() {
            let turn = self.take_turn().await;
            self.check_running()?;
            self.look().await?;
            self.settle(self.catch_up(&turn).await).await?;
            let mut coming = std::pin::pin!(stillness());
            let (turn, still) = match timeout(STILLNESS_WAIT, &mut coming).await {
                Ok(still) => (turn, still),
                Err(_) => {
                    drop(turn);
                    let still = coming.await;
                    let patience = if attempts_left > 0 { STILLNESS_WAIT } else { Duration::MAX };
                    let Ok(turn) = timeout(patience, self.take_turn()).await else { continue };
                    (turn, still)
                }
            };
            self.save_at(&turn, still).await?;
            break;
        }
        Ok(self.head())
    }

    /// Takes the turn from compaction, or waits for anyone else.
    pub(super) async fn take_turn(&self) -> Turn<'_> {
        struct Waiting<'a>(&'a AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.turn_waiters.fetch_add(1, SeqCst);
        let _waiting = Waiting(&self.turn_waiters);
        self.turn_wanted.notify_waiters();
        self.turn.lock().await
    }

    /// Makes the disk quick to open for the next daemon. Writes may go on.
    pub async fn prepare_for_restart(&self) {
        self.sample_once_more().await;
        let log = self.log.clone();
        self.store().host().run(Work::Blocking, move || log.seal_head()).await;
        if self.log.is_retired() {
            // Writes have passed the fingerprint by. If the SSD still fails, the next daemon asks.
            let _ = self.update_identity(|it| it.fingerprints.clear()).await;
        }
    }

    /// Leaves the log as safe as it can be, for a daemon that is about to exit.
    pub async fn shut_down(&self) -> Result<()> {
        self.prepare_for_restart().await;
        if let Some(device) = &self.device {
            // The next process syncs it too.
            let _ = self.flush_device(device).await;
        }
        self.sync_log().await
    }

    /// Makes every write so far survive a power cut of this node.
    pub async fn sync_log(&self) -> Result<()> {
        let log = self.log.clone();
        let synced = self.node.store.host().run(Work::Blocking, move || log.sync()).await;
        synced.or_else(|_| self.check_running())
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        let state = self.state.lock();
        !state.ephemeral
            && (self.log.unsaved().since.is_some()
                || state.noted.is_some()
                || state.has_unsaved_edits())
    }

    pub(super) async fn save(&self, turn: &Turn<'_>) -> Result<()> {
        self.save_at(turn, ()).await
    }

    async fn save_at<T>(&self, turn: &Turn<'_>, still: T) -> Result<()> {
        self.check_running()?;
        let outcome = match &self.device {
            Some(device) => self.clean(device, turn, None).await,
            None if self.has_unsaved() => self.checkpoint(turn, still).await,
            None => Ok(()),
        };
        self.settle(outcome).await
    }

    async fn checkpoint<T>(&self, turn: &Turn<'_>, still: T) -> Result<()> {
        self.catch_up(turn).await?;
        if !self.has_unsaved() {
            return Ok(());
        }
        let (frozen, time_ms) = (self.log.freeze(), self.store().host().wall_ms());
        drop(still);
        // Taken after the freeze, so that the size covers every frozen write.
        let description = self.description();
        let packs = self.packs.get().cloned().ok_or_else(|| Error::ReadOnly(self.name.clone()))?;
        let (base, began) = (self.head().contents.root, Instant::now());
        let staging = self.stage(&frozen, base, packs, description.root.size_bytes);
        let (root, ()) = tokio::try_join!(biased; staging, self.check_last_record())?;
        if began.elapsed() > LONG_UPLOAD {
            self.check_last_record().await?;
        }
        // A commit that is finished after a power cut must not be ahead of the log that lies on it.
        self.sync_log().await?;
        let cut = Cut { log_sequence: frozen.sequence(), time_ms };
        let noted = self
            .note(turn, RecordKind::Commit, Contents { root, ..description }, Some(cut))
            .await?;
        let commit = self.commit(turn, &noted).await?;
        self.log.release(&commit);
        self.saved.notify_one();
        Ok(())
    }

    /// A commit on top of one that the store has lost would replace a whole older disk with one
    /// that lacks objects.
    pub(super) async fn check_last_record(&self) -> Result<()> {
        Ok(self.claim()?.check_last_record(&self.store().patient()).await?)
    }

    /// After a restart or a failure, looks before it writes, and finishes a commit that was noted.
    /// So while the store is down, nothing is frozen and nothing is encoded in vain.
    pub(super) async fn catch_up(&self, turn: &Turn<'_>) -> Result<()> {
        let noted = self.state.lock().noted.clone();
        let trusted = self.health.lock().confirmed.is_some_and(|at| at.elapsed() < TRUST_CLAIM_FOR);
        if !trusted {
            self.claim()?.confirm(&self.node.store, noted.as_ref()).await?;
            self.confirmed();
        }
        if let Some(noted) = noted.filter(|noted| noted.id.kind.keeps_hold()) {
            self.log.release(&self.commit(turn, &noted).await?);
        }
        Ok(())
    }

    /// Without a `cut` it is maintenance, which covers no more of the log than before.
    pub(super) async fn note(
        &self,
        _: &Turn<'_>,
        kind: RecordKind,
        contents: Contents,
        cut: Option<Cut>,
    ) -> Result<Noted> {
        let next_pack = self.packs.get().map_or(0, |packs| packs.next_unused());
        let Cut { log_sequence, time_ms } = cut.unwrap_or_else(|| Cut {
            log_sequence: self.state.lock().covered,
            time_ms: self.store().host().wall_ms(),
        });
        let coverage = Coverage { log_sequence, next_pack, maintenance: cut.is_none() };
        self.store().open().await?;
        let noted = self.claim()?.note_as_of(self.store(), kind, Some(contents), coverage, time_ms);
        let kept = noted.clone();
        self.update(move |state| state.noted = Some(kept)).await?;
        Ok(noted)
    }

    pub(super) async fn commit(&self, _: &Turn<'_>, noted: &Noted) -> Result<Commit> {
        let mut claim = self.claim()?;
        let commit = claim.commit(&self.store().patient(), noted).await?;
        self.confirmed();
        let (head, covered) = (commit.head().clone(), commit.log_sequence());
        self.update(move |state| {
            (state.claim, state.head, state.covered, state.noted) =
                (Some(claim), head, covered, None)
        })
        .await?;
        self.node.announce(&self.name, Event::Committed(Some(commit.head().id.point())));
        Ok(commit)
    }

    /// Notes how a dealing with the store ended. It stops the disk if that was taken over, or if
    /// the store has lost its last commit.
    pub(super) async fn settle(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(Error::Store(mica_store::Error::Fenced(_))) => self.fence().await,
            Err(Error::Store(mica_store::Error::Moved { .. })) => self.stop_after_rollback().await,
            _ => return self.note_outcome(outcome),
        }
        self.health.lock().save_error = None;
        self.check_running()
    }

    /// It is not noted in the state, so a restart goes on once the store has the commit again.
    pub(super) async fn stop_after_rollback(&self) {
        let _ = self.sync_log().await;
        self.health.lock().confirmed = None;
        self.log.fail(format!(
            "the store has lost its last commit, {}, as when an older copy of the bucket is put back. Only this node's cache has that commit's data",
            self.head().id.point()
        ));
    }

    fn note_outcome(&self, outcome: Result<()>) -> Result<()> {
        let mut health = self.health.lock();
        let error =
            outcome.as_ref().err().map(|error| format!("the last checkpoint failed: {error}"));
        match (&health.save_error, &error) {
            (None, Some(error)) => {
                tracing::warn!("disk \"{}\": {error}", self.name);
                self.log.dirtied.notify_one();
            }
            (Some(_), None) => tracing::info!("disk \"{}\": checkpoints work again", self.name),
            _ => {}
        }
        health.confirmed = health.confirmed.filter(|_| error.is_none());
        (health.save_error, health.staged_bytes) = (error, 0);
        outcome
    }

    pub(crate) fn confirmed(&self) {
        self.health.lock().confirmed = Some(Instant::now());
    }

    pub(super) fn claim(&self) -> Result<Claim> {
        self.state.lock().claim.clone().ok_or_else(|| Error::ReadOnly(self.name.clone()))
    }

    pub(super) fn store(&self) -> &Store {
        &self.node.store
    }
}
