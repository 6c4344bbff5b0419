//! Fetching what a guest is about to read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use mica_format::PAGE_BYTES;
use mica_format::frame::FrameRef;
use mica_format::node::Root;
use mica_format::segment::pages_of;
use mica_store::map;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::cache::Placement;
use crate::fetch::{Lookahead, Pattern, RootReader, Window, depth_bytes, is_scattered};
use crate::local::LocalDisk;

const MAX_QUEUED: usize = 64;
/// What is fetched ahead has to stay cached until it is read, so it is bounded to this fraction.
const CACHE_DIVISOR: u64 = 16;
/// While a boot profile streams in, it has the neighbours that matter, so the window is smaller.
const WINDOW_SHARE_BESIDE_A_PROFILE: f64 = 0.1;
/// In scattered data, a GET takes along what the stream needs within this many times its length so
/// far, and this many times the reach.
const WIDTH_IN_RUNS: u64 = 8;
const WIDTH_IN_REACHES: u64 = 32;
/// This bounds the memory and the time that it takes to list those frames.
const MAX_WIDTH_BYTES: u64 = 512 << 20;
/// Those lists are kept for this many streams, and until read-ahead has been idle for this long.
const LOOKAHEADS: usize = 4;
const LOOKAHEAD_LIFE: Duration = Duration::from_secs(10);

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
    queue: VecDeque<Request>,
}

/// A range that a stream is about to read.
struct Request {
    bytes: Range<u64>,
    /// How far the stream has run.
    run_bytes: u64,
    place: Placement,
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
            queue.push_back(Request { bytes: range, run_bytes: pattern.run_bytes(), place });
            self.queued.notify_one();
        }
        self.is_watching.store(pattern.wants_reads(), Relaxed);
    }

    /// How much to download around a miss.
    pub fn window(&self, is_profile_streaming: bool) -> Window {
        let most = if is_profile_streaming { WINDOW_SHARE_BESIDE_A_PROFILE } else { 1.0 };
        let share = self.plan.lock().pattern.window_share().min(most);
        let window = Window::new(self.local.services.reader.fetcher.pace(), share);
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
        let reach = 2 * depth_bytes(self.local.services.reader.fetcher.pace()) * compression;
        self.reach_bytes.store(reach.min(self.max_bytes()), Relaxed);
    }

    pub async fn run(
        &self,
        reader: impl Fn() -> RootReader,
        is_profile_streaming: impl Fn() -> bool,
    ) {
        let (mut gets, mut lookaheads) = (JoinSet::new(), VecDeque::new());
        loop {
            let next = self.plan.lock().queue.pop_front();
            let Some(request) = next else {
                if lookaheads.is_empty() {
                    self.queued.notified().await;
                } else if timeout(LOOKAHEAD_LIFE, self.queued.notified()).await.is_err() {
                    lookaheads.clear();
                }
                continue;
            };
            // Errors are dropped, because a guest that needs the data will meet them itself.
            while gets.try_join_next().is_some() {}
            let before = gets.len();
            if !is_profile_streaming() {
                let _ = self.fetch(&reader(), request, &mut lookaheads, &mut gets).await;
            }
            if gets.len() > before {
                self.plan.lock().pattern.mark_cold();
                self.measure_reach();
            }
        }
    }

    async fn fetch(
        &self,
        reader: &RootReader,
        request: Request,
        lookaheads: &mut VecDeque<Lookahead>,
        gets: &mut JoinSet<mica_store::Result<()>>,
    ) -> mica_store::Result<()> {
        let root = self.local.head().contents.root;
        let pages = pages_of(request.bytes);
        let extents = reader.extents(&root, pages.clone(), usize::MAX).await?;
        let frames: Vec<_> = extents.iter().filter_map(|extent| Some(extent.data?.frame)).collect();
        let width_bytes = (WIDTH_IN_RUNS * request.run_bytes)
            .min(WIDTH_IN_REACHES * self.reach_bytes.load(Relaxed))
            .min(self.local.services.cache.limit_bytes() / 4)
            .min(MAX_WIDTH_BYTES);
        let wide = pages.start..pages.end + width_bytes / PAGE_BYTES;
        let lookahead = match is_scattered(&frames) {
            true => Self::lookahead(reader, root, &wide, lookaheads).await,
            false => None,
        };
        let following =
            |frame: &FrameRef| lookahead.map_or(Vec::new(), |it| it.following(frame, &wide));
        reader.fetcher.prefetch(&frames, following, request.place, reader.route, gets).await;
        Ok(())
    }

    /// Returns a list of frames that covers `pages`. A new one covers twice as much, so that it
    /// serves the stream's next requests too.
    async fn lookahead<'a>(
        reader: &RootReader,
        root: Root,
        pages: &Range<u64>,
        kept: &'a mut VecDeque<Lookahead>,
    ) -> Option<&'a Lookahead> {
        let found = kept.iter().position(|it| it.covers(&root, pages));
        let lookahead = match found.and_then(|index| kept.remove(index)) {
            Some(lookahead) => lookahead,
            None => {
                let pages = pages.start..2 * pages.end - pages.start;
                map::load_range(reader, &root.layers, pages.clone()).await.ok()?;
                let extents = reader.extents(&root, pages.clone(), usize::MAX).await.ok()?;
                Lookahead::new(root, pages, &extents)
            }
        };
        kept.truncate(LOOKAHEADS - 1);
        kept.push_front(lookahead);
        kept.front()
    }
}
