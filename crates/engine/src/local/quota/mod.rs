//! The quota: the most that a disk may hold beyond its source.
//!
//! While a disk has a quota, the pages with its own data are a set in memory. The set is counted
//! from the log and the map once, and then follows the writes. A checkpoint moves pages from the
//! one to the other, and so does not change it.

mod pages;
mod saved;

use std::future::pending;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_block::{Change, IoError};
use mica_format::PAGE_BYTES;
use mica_format::record::Contents;
use mica_format::segment::pages_of;
use mica_store::Subject;
use pages::PageSet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::lifecycle::{Access, Lifecycle};
use crate::log::{LayerSegment, Log, Part};
use crate::services::Services;
use crate::settings::quota_of;
use crate::state::StateFile;
use crate::watch;

/// Writes wait this long for the count, which may need the store. After that, only the log counts
/// until the store has answered.
const COUNT_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// The disk has no setting, so the node's default applies if it is ephemeral.
const UNSET: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaStatus {
    pub limit_bytes: u64,
    /// This is `None` until it has been counted.
    pub used_bytes: Option<u64>,
}

pub struct Quota {
    services: Arc<Services>,
    log: Arc<Log>,
    lifecycle: Arc<Lifecycle>,
    /// The limit in bytes, 0 for none, or [`UNSET`].
    setting: AtomicU64,
    tally: Mutex<Tally>,
    /// Whether writes may be judged by the tally.
    is_ready: watch::Sender<bool>,
    restart: Notify,
}

#[derive(Default)]
struct Tally {
    own: PageSet,
    /// Until the pages of the root are added, this has those of them that are zeros by now.
    zeroed: Option<PageSet>,
}

impl Tally {
    fn of_log(log: &Log, source: &[LayerSegment]) -> Self {
        let mut tally = Self { zeroed: Some(PageSet::default()), ..Self::default() };
        log.parts_beyond(source).for_each(|Part { bytes, extent }| match extent {
            Some(extent) if !extent.is_zeros() => tally.own.insert(pages_of(bytes)),
            _ => tally.zero(bytes),
        });
        tally
    }

    /// A page that is zeroed only in part still holds data.
    fn zero(&mut self, bytes: Range<u64>) {
        let pages = bytes.start.div_ceil(PAGE_BYTES)..bytes.end / PAGE_BYTES;
        self.own.remove(pages.clone());
        self.zeroed.iter_mut().for_each(|zeroed| zeroed.insert(pages.clone()));
    }

    /// Counts the change and returns true, unless it would add pages past the limit.
    fn admit(&mut self, change: &Change, limit_bytes: u64) -> bool {
        if change.data.is_none() || change.len == 0 {
            self.zero(change.bytes());
            return true;
        }
        let added = self.own.count_absent(pages_of(change.bytes()));
        let fits = (self.own.count() + added) * PAGE_BYTES <= limit_bytes;
        if added > 0 && fits {
            self.own.insert(pages_of(change.bytes()));
        }
        added == 0 || fits
    }

    fn add_saved(&mut self, mut saved: PageSet) {
        self.zeroed.take().iter().flat_map(PageSet::runs).for_each(|run| saved.remove(run));
        self.own.runs().for_each(|run| saved.insert(run));
        self.own = saved;
    }
}

fn setting_of(description: &Contents) -> u64 {
    quota_of(description).map_or(UNSET, |bytes| bytes.min(UNSET - 1))
}

impl Quota {
    pub fn new(
        services: Arc<Services>,
        log: Arc<Log>,
        lifecycle: Arc<Lifecycle>,
        description: &Contents,
    ) -> Self {
        let (tally, is_ready, restart) = Default::default();
        let setting = setting_of(description).into();
        Self { services, log, lifecycle, setting, tally, is_ready, restart }
    }

    fn limit_bytes(&self) -> Option<u64> {
        let bytes = match (self.setting.load(Relaxed), self.lifecycle.access()) {
            (UNSET, Access::Ephemeral) => self.services.ephemeral_quota_bytes.load(Relaxed),
            (UNSET, _) | (_, Access::Reader | Access::Incoming) => 0,
            (bytes, _) => bytes,
        };
        Some(bytes).filter(|&bytes| bytes > 0)
    }

    pub fn status(&self) -> Option<QuotaStatus> {
        let (limit_bytes, is_ready) = (self.limit_bytes()?, *self.is_ready.borrow());
        let tally = self.tally.lock();
        let is_counted = is_ready && tally.zeroed.is_none();
        let used_bytes = is_counted.then(|| tally.own.count() * PAGE_BYTES);
        Some(QuotaStatus { limit_bytes, used_bytes })
    }

    /// Makes the setting in `description` take effect.
    pub fn apply(&self, description: &Contents) {
        let had_limit = self.limit_bytes().is_some();
        if !had_limit {
            // No write was counted so far.
            self.is_ready.send_replace(false);
        }
        self.setting.store(setting_of(description), Relaxed);
        if !had_limit || self.limit_bytes().is_none() {
            self.recount();
        }
    }

    /// Has the pages counted afresh, because the disk has changed other than by its writes.
    pub fn recount(&self) {
        self.is_ready.send_replace(false);
        self.restart.notify_one();
    }

    /// Counts the change and returns true, unless it has to wait or to be refused.
    pub fn try_admit(&self, change: &Change) -> bool {
        self.limit_bytes().is_none_or(|limit_bytes| {
            let is_ready = *self.is_ready.borrow();
            is_ready && self.tally.lock().admit(change, limit_bytes)
        })
    }

    /// Counts the change, or refuses all of it.
    pub async fn admit(&self, change: &Change<'_>) -> Result<(), IoError> {
        if self.try_admit(change) {
            return Ok(());
        }
        Box::pin(self.until_ready()).await;
        self.lifecycle.admit_write(change)?;
        let fits = self.limit_bytes().is_none_or(|limit| self.tally.lock().admit(change, limit));
        if fits { Ok(()) } else { Err(IoError::NO_SPACE) }
    }

    pub async fn until_ready(&self) {
        let mut is_ready = self.is_ready.subscribe();
        tokio::select! {
            biased;
            _ = is_ready.wait_for(|is_ready| *is_ready || self.limit_bytes().is_none()) => {}
            () = self.lifecycle.until_detached() => {}
        }
    }

    /// Counts the pages whenever that is needed. It never ends.
    pub async fn run(&self, disk: Subject, state: &StateFile) {
        loop {
            let count = async {
                self.is_ready.send_replace(false);
                *self.tally.lock() = Tally::default();
                if self.limit_bytes().is_some() {
                    Box::pin(self.count(&disk, state)).await;
                }
                pending::<()>().await
            };
            tokio::select! {
                biased;
                () = self.restart.notified() => {}
                () = count => {}
            }
        }
    }

    /// The log is read before the root, so a checkpoint in between hides no page.
    async fn count(&self, disk: &Subject, state: &StateFile) {
        let (log, source) =
            (self.log.clone(), state.get().source_layer.clone().unwrap_or_default());
        let tally = self.services.blocking(move || Tally::of_log(&log, &source)).await;
        *self.tally.lock() = tally;
        let mut counting = pin!(self.saved_pages(disk, state));
        let saved = match timeout(COUNT_PATIENCE, &mut counting).await {
            Ok(saved) => saved,
            Err(_) => {
                self.is_ready.send_replace(true);
                counting.await
            }
        };
        self.tally.lock().add_saved(saved);
        self.is_ready.send_replace(true);
    }

    async fn saved_pages(&self, disk: &Subject, state: &StateFile) -> PageSet {
        // The root of an ephemeral disk is that of its source.
        while !self.lifecycle.is_ephemeral() {
            let (description, (_, root)) =
                (state.get().description.clone(), self.log.plan(0..0, 0));
            match saved::own_pages(&self.services, disk, &description, &root).await {
                Ok(pages) => return pages,
                Err(error) => {
                    tracing::warn!("only unsaved writes count against the quota of {disk}: {error}")
                }
            }
            self.is_ready.send_replace(true);
            self.services.back_off(RETRY_PAUSE).await;
        }
        PageSet::default()
    }
}
