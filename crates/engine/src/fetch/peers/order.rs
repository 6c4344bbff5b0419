//! The frames that peers are asked for, and which of them have come.

use std::collections::HashSet;

use mica_format::Hash;
use mica_format::frame::FrameRef;
use parking_lot::Mutex;

use crate::cache::Placement;
use crate::fetch::gate::Permit;

pub struct Order<'a> {
    frames: &'a [FrameRef],
    arrived: Mutex<HashSet<Hash>>,
    pub(super) place: Placement,
    permit: Option<&'a Permit>,
}

impl<'a> Order<'a> {
    pub fn new(frames: &'a [FrameRef], place: Placement, permit: Option<&'a Permit>) -> Self {
        Self { frames, arrived: Mutex::default(), place, permit }
    }

    /// Returns the frames that no peer has supplied so far, in their order.
    pub fn missing(&self) -> Vec<FrameRef> {
        let arrived = self.arrived.lock();
        self.frames.iter().copied().filter(|frame| !arrived.contains(&frame.id)).collect()
    }

    pub fn has(&self, id: &Hash) -> bool {
        self.arrived.lock().contains(id)
    }

    pub fn arrived_frames(&self) -> usize {
        self.arrived.lock().len()
    }

    pub(super) fn add(&self, frames: &[FrameRef]) {
        self.arrived.lock().extend(frames.iter().map(|frame| frame.id));
        self.permit.inspect(|permit| permit.count_arrival(stored_bytes(frames)));
    }
}

pub fn stored_bytes(frames: &[FrameRef]) -> u64 {
    frames.iter().map(|frame| u64::from(frame.len)).sum()
}
