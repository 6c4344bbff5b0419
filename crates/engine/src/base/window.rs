//! Which GETs to make for a miss.

use std::ops::Range;

use mica_format::ObjectId;
use mica_format::frame::FrameRef;

/// How far around a wanted frame its neighbours are taken along: a round trip costs about as much.
pub const WINDOW_BYTES: u64 = 256 << 10;
/// Bytes between two frames that are downloaded for nothing rather than making two GETs.
const MAX_GAP_BYTES: u64 = 16 << 10;
/// Longer ranges are split, so that they download side by side.
const MAX_GET_BYTES: u64 = 2 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Get {
    pub object: ObjectId,
    pub range: Range<u64>,
    pub frames: Vec<FrameRef>,
}

/// Covers every `wanted` frame, and the `nearby` ones that come at no further request.
pub fn plan(wanted: &[FrameRef], nearby: &[FrameRef]) -> Vec<Get> {
    let close = |frame: &&FrameRef| {
        wanted.iter().any(|other| {
            other.object == frame.object
                && u64::from(other.offset.abs_diff(frame.offset)) < WINDOW_BYTES
        })
    };
    let extra = nearby.iter().filter(close).map(|frame| (*frame, false));
    let mut frames: Vec<_> = wanted.iter().map(|frame| (*frame, true)).chain(extra).collect();
    frames.sort_by_key(|(frame, _)| (frame.object, frame.offset));
    frames.dedup_by_key(|(frame, _)| *frame);

    let mut gets: Vec<(Get, bool)> = Vec::new();
    for (frame, is_wanted) in frames {
        let range = frame.range();
        match gets.last_mut() {
            Some((get, any_wanted))
                if get.object == frame.object
                    && range.start <= get.range.end + MAX_GAP_BYTES
                    && range.end <= get.range.start + MAX_GET_BYTES =>
            {
                get.range.end = get.range.end.max(range.end);
                get.frames.push(frame);
                *any_wanted |= is_wanted;
            }
            _ => gets.push((Get { object: frame.object, range, frames: vec![frame] }, is_wanted)),
        }
    }
    gets.into_iter().filter_map(|(get, any_wanted)| any_wanted.then_some(get)).collect()
}
