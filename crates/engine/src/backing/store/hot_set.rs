//! A disk's hot set: what it has read lately. It is saved in the store, so that the disk is soon
//! warm on a node that has nothing cached and no peer to ask.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use mica_format::Id;
use mica_format::record::Contents;
use mica_format::segment::pages_of;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::local::{Access, LocalDisk};
use crate::profile::{Image, Reads};

/// A smaller disk is fetched in a few GETs anyway, so its attach need not look for a hot set.
const MIN_USED_BYTES: u64 = 16 << 20;
/// It is saved once reads have paused for this long, or have gone on for the longer time.
const SETTLED_AFTER: Duration = Duration::from_secs(5);
const LONGEST_RUN: Duration = Duration::from_secs(60);
/// The pause after an upload keeps the average below this rate.
const MAX_BYTES_PER_SECOND: u64 = 64 << 10;
const MIN_PAUSE: Duration = Duration::from_secs(60);
/// For this long after the lookup has begun, a miss waits to learn whether its data is coming.
const LOOKUP_WAIT: Duration = Duration::from_secs(1);
/// A detach waits this long for the upload, which then goes on in the background.
const DETACH_WAIT: Duration = Duration::from_secs(10);

pub struct HotSet {
    local: Arc<LocalDisk>,
    pub reads: Arc<Reads>,
    saved: Arc<Image>,
    is_enabled: AtomicBool,
    /// How many downloads [`Self::fetch`] starts. It is 0 unless the disk was attached cold.
    downloads: AtomicUsize,
    fetched_at: Mutex<Option<Instant>>,
    /// While this is set, the next read notifies `was_read`.
    awaits_read: AtomicBool,
    was_read: Notify,
}

/// A fork that has not changed has its image's boot profile instead.
fn may_have_hot_set(contents: &Contents) -> bool {
    contents.root.used_bytes() >= MIN_USED_BYTES && contents.root.image() != contents.image
}

impl HotSet {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        let (uuid, services) = (local.head().contents.uuid, &local.services);
        let (reads, saved) = (services.reads.open(uuid), services.profiles.hot_set(uuid));
        let (downloads, fetched_at, was_read) = Default::default();
        let (is_enabled, awaits_read) = (true.into(), true.into());
        Self { local, reads, saved, is_enabled, downloads, fetched_at, awaits_read, was_read }
    }

    /// With no `downloads`, the hot set is neither fetched nor saved.
    pub fn after_attach(&self, downloads: usize) {
        let contents = self.local.head().contents;
        let top = contents.root.layers.last();
        let is_cold = top.is_some_and(|it| !self.local.services.cache.contains(&it.top.id));
        let is_wanted =
            is_cold && may_have_hot_set(&contents) && self.local.settings.mode().keeps_misses();
        self.is_enabled.store(downloads > 0, Relaxed);
        self.downloads.store(if is_wanted { downloads } else { 0 }, Relaxed);
    }

    /// Starts to download the saved hot set, if the disk was attached cold. It does so only once.
    pub fn fetch(&self) {
        let downloads = self.downloads.swap(0, Relaxed);
        if downloads > 0 {
            *self.fetched_at.lock() = Some(Instant::now());
            self.saved.stream(downloads);
        }
    }

    pub fn is_streaming(&self) -> bool {
        self.saved.is_streaming()
    }

    pub async fn until_known(&self) {
        let fetched_at = *self.fetched_at.lock();
        if let Some(at) = fetched_at {
            let _ = timeout_at(at + LOOKUP_WAIT, self.saved.until_looked_up()).await;
        }
    }

    pub fn record_read(&self, bytes: &Range<u64>) {
        self.reads.record(pages_of(bytes.clone()));
        if self.awaits_read.load(Relaxed) && self.awaits_read.swap(false, Relaxed) {
            self.was_read.notify_one();
        }
    }

    /// Saves the hot set now and then, for a failover. Only a read starts that, so an idle disk
    /// makes no request.
    pub async fn run(&self) {
        loop {
            self.was_read.notified().await;
            let (deadline, mut count) = (Instant::now() + LONGEST_RUN, None);
            while Instant::now() < deadline && count != Some(self.reads.count()) {
                count = Some(self.reads.count());
                sleep(SETTLED_AFTER).await;
            }
            if self.local.lifecycle.check_running().is_ok() {
                sleep(self.save().await).await;
            }
            self.awaits_read.store(true, Relaxed);
        }
    }

    /// The disk's last commit must have been made.
    pub async fn save_for_detach(&self) {
        let _ = timeout(DETACH_WAIT, self.save()).await;
    }

    /// Returns how long to pause before the next save. A detach does not cancel the upload.
    async fn save(&self) -> Duration {
        let (local, contents) = (&self.local, self.local.head().contents);
        let is_wanted = self.is_enabled.load(Relaxed) && local.lifecycle.access() == Access::Writer;
        if !is_wanted || !may_have_hot_set(&contents) {
            return Duration::ZERO;
        }
        let image = Some(contents.image).filter(|&id| id != Id::default());
        let image = image.map(|id| local.services.profiles.image(id));
        let (saved, reads, name) = (self.saved.clone(), self.reads.ranges(), local.name.clone());
        let save = async move {
            match saved.save_hot_set(&contents.root, reads, image.as_deref()).await {
                Ok(0) => Duration::ZERO,
                Ok(bytes) => MIN_PAUSE.max(Duration::from_secs(bytes / MAX_BYTES_PER_SECOND)),
                Err(error) => {
                    tracing::warn!("the hot set of disk \"{name}\" was not saved: {error}");
                    MIN_PAUSE
                }
            }
        };
        tokio::spawn(save).await.unwrap_or(MIN_PAUSE)
    }
}
