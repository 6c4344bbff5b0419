//! Fetching what a guest is about to read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use mica_format::segment::pages_of;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::cache::Placement;
use crate::fetch::{Pattern, Window, depth_bytes};
use crate::local::LocalDisk;

const MAX_QUEUED: usize = 64;
/// What is fetched ahead has to stay cached until it is read, so it is bounded to this fraction.
const CACHE_DIVISOR: u64 = 16;
/// While a boot profile streams in, it has the neighbours that matter, so the window is smaller.
const WINDOW_SHARE_BESIDE_A_PROFILE: f64 = 0.1;

pub struct ReadAhead {
    local: Arc<LocalDisk>,
    /// While this is false, a read takes no lock here.
    is_watching: AtomicBool,
    /// How far ahead of a stream data may be fetched.
    reach_bytes: AtomicU64,
    plan: Mutex<Plan>,
    queued: Notify,
}

struct Plan {
    pattern: Pattern,
    queue: VecDeque<(Range<u64>, Placement)>,
}

impl ReadAhead {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        let (is_watching, reach_bytes, queued) = Default::default();
        let plan = Mutex::new(Plan { pattern: Pattern::new(), queue: VecDeque::new() });
        Self { local, is_watching, reach_bytes, plan, queued }
    }

    pub fn after_read(&self, read: Range<u64>, was_cold: bool) {
        if was_cold {
            self.measure_reach();
        } else if !self.is_watching.load(Relaxed) {
            return;
        }
        let Plan { pattern, queue } = &mut *self.plan.lock();
        if let Some(range) =
            pattern.add_read(read.clone(), was_cold, self.reach_bytes.load(Relaxed))
            && let Some(place) = self.local.cache_policy.place_read_ahead(&read)
        {
            if queue.len() == MAX_QUEUED {
                queue.pop_front();
            }
            queue.push_back((range, place));
            self.queued.notify_one();
        }
        self.is_watching.store(pattern.wants_reads(), Relaxed);
    }

    /// How much to download around a miss.
    pub fn window(&self, is_profile_streaming: bool) -> Window {
        let most = if is_profile_streaming { WINDOW_SHARE_BESIDE_A_PROFILE } else { 1.0 };
        let share = self.plan.lock().pattern.window_share().min(most);
        let window = Window::new(self.local.services.store.pace(), share);
        Window {
            behind_bytes: window.behind_bytes.min(self.max_bytes()),
            ahead_bytes: window.ahead_bytes.min(self.max_bytes()),
        }
    }

    fn max_bytes(&self) -> u64 {
        self.local.services.cache.limit_bytes() / CACHE_DIVISOR
    }

    /// The reach is twice what may be in flight, so that the next GET is ready when the link is.
    fn measure_reach(&self) {
        let compression = {
            let root = &self.local.state.get().head.contents.root;
            root.used_bytes().div_ceil(root.stored_bytes.max(1)).clamp(1, 8)
        };
        let reach = 2 * depth_bytes(self.local.services.store.pace()) * compression;
        self.reach_bytes.store(reach.min(self.max_bytes()), Relaxed);
    }

    pub async fn run(&self, is_profile_streaming: impl Fn() -> bool) {
        let (reader, mut gets) = (&self.local.services.reader, JoinSet::new());
        loop {
            let next = self.plan.lock().queue.pop_front();
            let Some((range, place)) = next else {
                self.queued.notified().await;
                continue;
            };
            // Errors are dropped, because a guest that needs the data will meet them itself.
            while gets.try_join_next().is_some() {}
            let (root, before) = (self.local.head().contents.root, gets.len());
            if !is_profile_streaming()
                && let Ok(extents) = reader.extents(&root, pages_of(range), usize::MAX).await
            {
                let frames: Vec<_> =
                    extents.iter().filter_map(|extent| Some(extent.data?.frame)).collect();
                reader.fetcher.prefetch(&frames, place, &mut gets).await;
            }
            if gets.len() > before {
                self.plan.lock().pattern.mark_cold();
                self.measure_reach();
            }
        }
    }
}
