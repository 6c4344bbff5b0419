//! A fork's first minutes: its image's profile comes in, and what it reads goes into the next one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_format::Id;
use mica_format::node::Root;
use mica_format::segment::pages_of;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Disk;
use crate::profile::Image;

/// A boot has settled when it has read nothing for this long.
const SETTLED_AFTER: Duration = Duration::from_secs(10);
const LONGEST_BOOT: Duration = Duration::from_secs(180);
const MAX_READS: usize = 1 << 16;
/// For how long after the attach a miss waits to learn whether the profile is about to bring its data.
const INDEX_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Boot {
    image: Arc<Image>,
    /// The image's own root. A fork that had changed before it was attached records nothing, so no
    /// profile holds what a guest wrote.
    root: Option<Root>,
    is_recording: AtomicBool,
    /// Pages, in the order of the reads.
    reads: Mutex<Vec<Range<u64>>>,
    began: Notify,
    attached: Instant,
}

impl Disk {
    /// For a disk that was attached just now. `downloads` may be 0.
    pub(crate) fn begin_boot(&self, downloads: usize) {
        let contents = self.head().contents;
        if contents.image == Id::default() {
            return;
        }
        let image = self.node.profiles.image(contents.image);
        image.stream(downloads);
        let root = Some(contents.root).filter(|root| root.image() == contents.image);
        let (is_recording, reads, began) = (root.is_some().into(), Mutex::default(), Notify::new());
        let _ = self.boot.set(Boot {
            image,
            root,
            is_recording,
            reads,
            began,
            attached: Instant::now(),
        });
    }

    pub(super) fn record_read(&self, bytes: &Range<u64>) {
        let Some(boot) = self.boot.get().filter(|boot| boot.is_recording.load(Relaxed)) else {
            return;
        };
        let (pages, mut reads) = (pages_of(bytes.clone()), boot.reads.lock());
        match reads.last_mut() {
            Some(last) if (last.start..=last.end).contains(&pages.start) => {
                last.end = last.end.max(pages.end)
            }
            _ => reads.push(pages),
        }
        match reads.len() {
            1 => boot.began.notify_one(),
            MAX_READS.. => boot.is_recording.store(false, Relaxed),
            _ => {}
        }
    }

    pub(super) fn is_profile_streaming(&self) -> bool {
        self.boot.get().is_some_and(|boot| boot.image.is_streaming())
    }

    pub(super) async fn until_profile_is_known(&self) {
        if let Some(boot) = self.boot.get() {
            let _ = timeout_at(boot.attached + INDEX_PATIENCE, boot.image.until_looked_up()).await;
        }
    }

    /// Learns from each pause in the first minutes, since a slow boot has pauses too.
    pub(super) async fn keep_recording(&self) {
        let Some(boot) = self.boot.get() else { return };
        boot.began.notified().await;
        let progress = || boot.reads.lock().last().cloned();
        let (deadline, mut learned) = (Instant::now() + LONGEST_BOOT, None);
        while Instant::now() < deadline && boot.is_recording.load(Relaxed) {
            let before = progress();
            sleep(SETTLED_AFTER).await;
            if before == progress() && before != learned {
                let reads = boot.reads.lock().clone();
                boot.learn(reads).await;
                learned = before;
            }
        }
        boot.finish().await;
    }

    /// It goes on in the background once `patience` is over.
    pub(super) async fn end_boot(&self, patience: Duration) {
        if let Some(boot) = self.boot.get() {
            let _ = timeout(patience, boot.finish()).await;
        }
    }
}

impl Boot {
    async fn finish(&self) {
        self.is_recording.store(false, Relaxed);
        let reads = std::mem::take(&mut *self.reads.lock());
        self.learn(reads).await;
    }

    async fn learn(&self, reads: Vec<Range<u64>>) {
        if let Some(root) = self.root.clone().filter(|_| !reads.is_empty()) {
            let _ = tokio::spawn(self.image.clone().learn(root, reads)).await;
        }
    }
}
