//! Fetching what a guest is about to read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use mica_format::segment::pages_of;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::Disk;
use crate::base::window::{Window, depth_bytes};
use crate::cache::Place;
use crate::pattern::Pattern;

const MAX_QUEUED: usize = 64;
/// What is fetched ahead has to stay in the cache until it is read.
const CACHE_SHARE: u64 = 16;
/// While a profile streams, the neighbours that matter are in it.
const BESIDE_A_PROFILE: f64 = 0.1;

type Wanted = (Range<u64>, Place);

pub(super) struct Ahead {
    /// While it is false, a read costs no lock here.
    is_watching: AtomicBool,
    /// How far a stream may be fetched ahead.
    reach_bytes: AtomicU64,
    state: Mutex<(Pattern, VecDeque<Wanted>)>,
    queued: Notify,
}

impl Ahead {
    pub fn new() -> Self {
        let (is_watching, reach_bytes, queued) = Default::default();
        Self {
            is_watching,
            reach_bytes,
            state: Mutex::new((Pattern::new(), VecDeque::new())),
            queued,
        }
    }
}

impl Disk {
    /// For a read that has been served.
    pub(super) fn note_read(&self, read: Range<u64>, was_cold: bool) {
        let ahead = &self.ahead;
        if was_cold {
            self.measure_reach();
        } else if !ahead.is_watching.load(Relaxed) {
            return;
        }
        let (pattern, queue) = &mut *ahead.state.lock();
        if let Some(range) =
            pattern.note_read(read.clone(), was_cold, ahead.reach_bytes.load(Relaxed))
            && let Some(place) = self.place_ahead(&read)
        {
            if queue.len() == MAX_QUEUED {
                queue.pop_front();
            }
            queue.push_back((range, place));
            ahead.queued.notify_one();
        }
        ahead.is_watching.store(pattern.wants_reads(), Relaxed);
    }

    pub(super) fn window(&self) -> Window {
        let share = self.ahead.state.lock().0.window_share();
        let share = if self.is_profile_streaming() { share.min(BESIDE_A_PROFILE) } else { share };
        let (window, most) =
            (Window::new(self.store().pace(), share), self.node.cache.limit_bytes() / CACHE_SHARE);
        Window {
            behind_bytes: window.behind_bytes.min(most),
            ahead_bytes: window.ahead_bytes.min(most),
        }
    }

    /// Twice what may be on the link, so that the next GET is ready when there is room for it.
    fn measure_reach(&self) {
        let compression = {
            let root = &self.state.lock().head.contents.root;
            root.used_bytes().div_ceil(root.stored_bytes.max(1)).clamp(1, 8)
        };
        let reach = 2 * depth_bytes(self.store().pace()) * compression;
        self.ahead
            .reach_bytes
            .store(reach.min(self.node.cache.limit_bytes() / CACHE_SHARE), Relaxed);
    }

    pub(super) async fn keep_ahead(&self) {
        let (base, mut gets) = (&self.node.base, JoinSet::new());
        loop {
            let next = self.ahead.state.lock().1.pop_front();
            let Some((range, place)) = next else {
                self.ahead.queued.notified().await;
                continue;
            };
            // A guest that needs any of it will meet the error itself.
            while gets.try_join_next().is_some() {}
            let (root, before) = (self.head().contents.root, gets.len());
            if !self.is_profile_streaming()
                && let Ok(extents) = base.extents(&root, pages_of(range), usize::MAX).await
            {
                let frames: Vec<_> =
                    extents.iter().filter_map(|extent| Some(extent.data?.frame)).collect();
                base.fetcher.prefetch(&frames, place, &mut gets).await;
            }
            if gets.len() > before {
                self.ahead.state.lock().0.note_cold();
                self.measure_reach();
            }
        }
    }
}
