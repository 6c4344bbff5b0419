//! A fork's first minutes: its image's boot profile streams in, and its reads go into the next one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_format::Id;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::segment::pages_of;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::profile::Image;
use crate::services::Services;

/// A boot has settled when it has read nothing for this long.
const SETTLED_AFTER: Duration = Duration::from_secs(10);
const LONGEST_BOOT: Duration = Duration::from_secs(180);
const MAX_READS: usize = 1 << 16;
/// For this long after the attach, a miss waits to learn whether the profile will bring its data.
const LOOKUP_WAIT: Duration = Duration::from_secs(1);
/// A detach waits this long for the new profile. The upload then goes on in the background.
const DETACH_WAIT: Duration = Duration::from_secs(30);

pub struct Boot {
    image: Arc<Image>,
    /// The image's own root. It is `None` for a fork that had changed before it was attached. Such
    /// a fork records nothing, so no profile holds what a guest wrote.
    root: Option<Root>,
    is_recording: AtomicBool,
    /// The pages that were read, in order.
    reads: Mutex<Vec<Range<u64>>>,
    first_read: Notify,
    attached_at: Instant,
}

impl Boot {
    /// Starts `downloads` parallel downloads of the profile. It is `None` for a disk of no image.
    pub fn begin(services: &Services, contents: Contents, downloads: usize) -> Option<Self> {
        let image =
            services.profiles.image(Some(contents.image).filter(|&id| id != Id::default())?);
        image.stream(downloads);
        let root = Some(contents.root).filter(|root| root.image() == contents.image);
        let (is_recording, (reads, first_read)) = (root.is_some().into(), Default::default());
        Some(Self { image, root, is_recording, reads, first_read, attached_at: Instant::now() })
    }

    pub fn record_read(&self, bytes: &Range<u64>) {
        if !self.is_recording.load(Relaxed) {
            return;
        }
        let (pages, mut reads) = (pages_of(bytes.clone()), self.reads.lock());
        match reads.last_mut() {
            Some(last) if (last.start..=last.end).contains(&pages.start) => {
                last.end = last.end.max(pages.end)
            }
            _ => reads.push(pages),
        }
        match reads.len() {
            1 => self.first_read.notify_one(),
            MAX_READS.. => self.is_recording.store(false, Relaxed),
            _ => {}
        }
    }

    /// Whether the disk began as its image just now, so that most of its misses are the image's.
    pub fn is_booting(&self) -> bool {
        self.root.is_some() && self.attached_at.elapsed() < LONGEST_BOOT
    }

    pub fn is_profile_streaming(&self) -> bool {
        self.image.is_streaming()
    }

    pub async fn until_profile_is_known(&self) {
        let _ = timeout_at(self.attached_at + LOOKUP_WAIT, self.image.until_looked_up()).await;
    }

    /// Saves a profile at each pause in the first minutes, since a slow boot has pauses too.
    pub async fn run(&self) {
        self.first_read.notified().await;
        let progress = || self.reads.lock().last().cloned();
        let (deadline, mut learned) = (Instant::now() + LONGEST_BOOT, None);
        while Instant::now() < deadline && self.is_recording.load(Relaxed) {
            let before = progress();
            sleep(SETTLED_AFTER).await;
            if before == progress() && before != learned {
                let reads = self.reads.lock().clone();
                self.learn(reads).await;
                learned = before;
            }
        }
        self.finish().await;
    }

    pub async fn finish_for_detach(&self) {
        let _ = timeout(DETACH_WAIT, self.finish()).await;
    }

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
