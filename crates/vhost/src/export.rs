//! What the server of one disk shares with its session and its queues.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use mica_block::{Block, MemoryLimit};
use mica_queue::Queues;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

use crate::blk::{self, Serial};
use crate::handover::Handover;
use crate::memory::Memory;

/// How many of a disk's long reads of local data may be copied by other threads at once.
const MAX_OFFLOADED_READS: usize = 2;

/// Where both are held, the lock of `memory` is taken before that of `channel`.
pub struct Export {
    name: String,
    pub block: Arc<dyn Block>,
    pub queues: Arc<Queues>,
    pub serial: Serial,
    pub memory: RwLock<Arc<Memory>>,
    pub deferred_limit: MemoryLimit,
    pub offloaded_reads: Arc<Semaphore>,
    /// The socket on which the back end sends its own messages to the VMM.
    pub channel: Mutex<Option<OwnedFd>>,
    pub is_connected: AtomicBool,
    pub fault: Mutex<Option<String>>,
    /// The session, once it has been saved for the next daemon.
    pub handover: Mutex<Option<Handover>>,
}

impl Export {
    pub fn new(
        queues: &Arc<Queues>,
        name: &str,
        block: Arc<dyn Block>,
        is_connected: bool,
    ) -> Self {
        let (memory, deferred_limit, channel, fault, handover) = Default::default();
        Self {
            name: name.into(),
            block,
            queues: queues.clone(),
            serial: blk::serial(name),
            memory,
            deferred_limit,
            offloaded_reads: Arc::new(Semaphore::new(MAX_OFFLOADED_READS)),
            channel,
            is_connected: is_connected.into(),
            fault,
            handover,
        }
    }

    pub fn report(&self, fault: String) {
        if self.fault.lock().replace(fault.clone()).as_ref() != Some(&fault) {
            tracing::warn!("disk \"{}\": {fault}", self.name);
        }
    }
}
