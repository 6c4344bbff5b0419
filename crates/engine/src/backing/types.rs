//! What every backing takes and returns.

use std::sync::Arc;

use mica_format::Id;
use mica_store::When;

use super::store::Capture;
use crate::journal::Operation;
use crate::pins::PinShare;
use crate::state::State;

#[derive(Clone, Debug, Default)]
pub struct AttachOptions {
    pub read_only: bool,
    /// Takes the disk from whoever holds it.
    pub force: bool,
    /// Refuses a disk that was written after this point or time.
    pub expect: Option<When>,
    /// This is stored with the disk for the caller. See [`Disk::attachment`](crate::Disk::attachment).
    pub attachment: String,
    /// How many parallel downloads fetch a fork's boot profile and a disk's hot set. With 0,
    /// neither is fetched, and no hot set is saved.
    pub prefetch: usize,
}

/// A disk that its backing has handed to this node, but that has no folder here yet.
pub struct PendingAttach {
    pub state: State,
    /// Releases the claim if the attach is interrupted.
    pub operation: Option<Operation>,
    /// Keeps the pin until the disk has taken a share of its own.
    pub pin: Option<Arc<PinShare>>,
    /// Keeps what a fork of a capture starts from, until the disk does. Such an attach makes no request.
    pub capture: Option<Capture>,
    /// The node that had the disk before, and may still have its data cached.
    pub last_owner: Option<Id>,
}

impl From<State> for PendingAttach {
    fn from(state: State) -> Self {
        Self { state, operation: None, pin: None, capture: None, last_owner: None }
    }
}

/// Where the data of a write went.
#[derive(Clone, Copy)]
pub enum Written {
    /// The SSD has it, in the log or in the cache.
    Cached,
    PastCache,
}
