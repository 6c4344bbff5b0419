//! Planning the GETs for some frames, given the link's latency and bandwidth.

use std::ops::Range;
use std::time::Duration;

use mica_format::frame::FrameRef;
use mica_format::{CHUNK_BYTES, ObjectId};
use mica_store::Pace;

/// A gap of up to this size between two frames of a pack is downloaded too, which saves a GET.
const MAX_GAP_BYTES: u64 = 16 << 10;

/// How many stored bytes around a wanted frame are taken along.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub behind_bytes: u64,
    pub ahead_bytes: u64,
}

impl Window {
    /// At a `share` of 1, the window costs about as much as the round trips that it is likely to
    /// save.
    pub fn new(pace: Pace, share: f64) -> Self {
        let bytes = pace.bytes_in(pace.latency).min(CHUNK_BYTES) as f64 * share;
        Self { behind_bytes: (bytes * 0.5) as u64, ahead_bytes: (bytes * 1.5) as u64 }
    }

    fn covers(self, wanted: &FrameRef, other: &FrameRef) -> bool {
        let (wanted_range, range) = (wanted.range(), other.range());
        wanted.object == other.object
            && range.start + self.behind_bytes >= wanted_range.start
            && range.end <= wanted_range.end + self.ahead_bytes
    }
}

/// Returns how much prefetch may be in flight. That is enough to fill the link and to find out
/// whether it can carry more, but little enough that a guest's miss does not wait long behind it.
pub fn depth_bytes(pace: Pace) -> u64 {
    pace.bytes_in(3 * pace.latency + Duration::from_millis(30)).clamp(256 << 10, 64 << 20)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Get {
    pub key: String,
    pub range: Range<u64>,
    /// These are in the order of their offsets.
    pub frames: Vec<FrameRef>,
}

impl Get {
    /// Returns the GET for `frames` of the object `key`, which are in the order of their offsets.
    pub fn of(key: &str, frames: Vec<FrameRef>) -> Option<Self> {
        let end = frames.iter().map(|frame| frame.range().end).max()?;
        Some(Self { key: key.into(), range: frames[0].range().start..end, frames })
    }
}

/// Returns how many GETs it takes to download just these frames from their objects.
pub fn count_gets(frames: &[FrameRef]) -> usize {
    plan(frames, &[], Window::default(), CHUNK_BYTES).len()
}

/// Covers every `wanted` frame, and the `nearby` ones within the window that need no further GET.
pub fn plan(wanted: &[FrameRef], nearby: &[FrameRef], window: Window, max_bytes: u64) -> Vec<Get> {
    let extra = nearby.iter().filter(|frame| wanted.iter().any(|it| window.covers(it, frame)));
    let mut frames: Vec<_> = (wanted.iter().enumerate().map(|(rank, frame)| (*frame, rank)))
        .chain(extra.map(|frame| (*frame, usize::MAX)))
        .collect();
    frames.sort_by_key(|(frame, _)| (frame.object, frame.offset));

    // Each GET comes with the rank of the first wanted frame in it.
    let mut gets: Vec<(Get, usize)> = Vec::new();
    for (frame, rank) in frames {
        let range = frame.range();
        let gap = if matches!(frame.object, ObjectId::Pack { .. }) { MAX_GAP_BYTES } else { 0 };
        match gets.last_mut() {
            Some((get, first))
                if get.frames[0].object == frame.object
                    && range.start <= get.range.end + gap
                    && range.end <= get.range.start + max_bytes =>
            {
                get.range.end = get.range.end.max(range.end);
                get.frames.push(frame);
                *first = rank.min(*first);
            }
            _ => gets.push((Get { key: frame.object.key(), range, frames: vec![frame] }, rank)),
        }
    }
    gets.retain(|(_, first)| *first < usize::MAX);
    gets.sort_by_key(|(_, first)| *first);
    gets.into_iter().map(|(get, _)| get).collect()
}
