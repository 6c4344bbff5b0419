//! Commits and records that no guest asked for: compaction, and a reader's pin.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mica_format::record::{Contents, RecordKind};
use tokio::time::sleep;

use super::Disk;
use super::checkpoint::Turn;
use crate::compact::{Compactor, Policy};
use crate::{Error, Result};

const PIN_RETRY_PAUSE: Duration = Duration::from_secs(60);

impl Disk {
    /// Commits one step of compaction if one pays, and says whether it did. It gives up as soon
    /// as anyone else wants the turn, so it never delays a checkpoint.
    pub(crate) async fn compact(&self, policy: Policy) -> Result<bool> {
        let turn = self.turn.lock().await;
        self.check_running()?;
        let mut wanted = pin!(self.turn_wanted.notified());
        wanted.as_mut().enable();
        if self.turn_waiters.load(SeqCst) > 0 {
            return Ok(false);
        }
        self.settle_if_failed(self.catch_up(&turn).await).await?;
        let staged = tokio::select! {
            biased;
            () = wanted => None,
            staged = self.stage_compaction(policy) => staged?,
        };
        let Some(contents) = staged else { return Ok(false) };
        self.settle_if_failed(self.commit_maintenance(&turn, contents).await).await.map(|()| true)
    }

    async fn stage_compaction(&self, policy: Policy) -> Result<Option<Contents>> {
        let (compactor, contents) = (
            Compactor { store: self.store(), base: &self.node.base, policy },
            self.head().contents,
        );
        let Some((step, packs)) = compactor.plan(&contents).await?.zip(self.packs.get().cloned())
        else {
            return Ok(None);
        };
        Ok(Some(Contents {
            root: compactor.stage(&step, &contents.root, packs).await?,
            ..contents
        }))
    }

    async fn commit_maintenance(&self, turn: &Turn<'_>, contents: Contents) -> Result<()> {
        self.check_last_record().await?;
        let noted = self.note(turn, RecordKind::Commit, contents, None).await?;
        self.log.release(&self.commit(turn, &noted).await?);
        Ok(())
    }

    /// Success here says nothing of the checkpoints, so it leaves their error in the status.
    async fn settle_if_failed(&self, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() { self.settle(outcome).await } else { outcome }
    }

    /// Looks for waste whenever checkpoints have added an eighth to the disk's objects.
    pub(super) async fn keep_compact(&self) {
        let mut stored_bytes = self.head().contents.root.stored_bytes;
        loop {
            self.saved.notified().await;
            let now = self.head().contents.root.stored_bytes;
            if now >= stored_bytes + Policy::BACKGROUND.min_gain_bytes.max(stored_bytes / 8) {
                while self.compact(Policy::BACKGROUND).await.unwrap_or(false) {}
                if self.turn_waiters.load(SeqCst) == 0 {
                    stored_bytes = self.head().contents.root.stored_bytes;
                }
            }
            stored_bytes = stored_bytes.min(now);
        }
    }

    /// The one request a day that an idle disk without a claim makes.
    pub(super) async fn keep_pinned(&self) {
        loop {
            let Some(share) = self.pin.lock().clone() else { return };
            let renew = async {
                let (pin, left) = share.secure().await?;
                if self.state.lock().pin.as_ref().is_some_and(|(_, noted)| *noted != pin) {
                    self.update(move |state| {
                        state.pin.iter_mut().for_each(|it| it.1 = pin.clone())
                    })
                    .await?;
                }
                Ok::<_, Error>(left)
            };
            // A share that was given up must not make its pin anew.
            let turn = self.turn.lock().await;
            if self.pin.lock().is_none() {
                return;
            }
            let renewed = renew.await;
            self.health.lock().save_error = renewed
                .as_ref()
                .err()
                .map(|error| format!("its pin could not be renewed: {error}"));
            drop(turn);
            // In steps, since a timer stands still while the machine is suspended.
            sleep(renewed.unwrap_or(PIN_RETRY_PAUSE).min(Duration::from_secs(3600))).await;
        }
    }

    pub(super) async fn give_up_pin(&self, _: &Turn<'_>) {
        let share = self.pin.lock().take();
        if let Some(share) = share {
            share.give_up().await;
        }
    }
}
