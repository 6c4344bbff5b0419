//! The trait through which a disk is read and written.

use async_trait::async_trait;
use mica_format::SECTOR_BYTES;

use crate::change::Change;
use crate::ssd::PlannedRead;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the request reaches past the end of the disk, or past its quota")]
    OutOfRange,
    #[error("the disk is read-only")]
    ReadOnly,
    /// The range is unreadable, or the disk has stopped. The disk's status says which.
    #[error("input/output error")]
    Failed,
}

impl IoError {
    /// The disk has reached its quota. This is no variant of its own, because programs match on all
    /// of them. A write past the end has always meant "no space" to a client.
    pub const NO_SPACE: Self = Self::OutOfRange;
}

/// A run of bytes that may hold data, or is known to be zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub len: u64,
    pub has_data: bool,
}

pub type FlushDone = Box<dyn FnOnce(Result<(), IoError>) + Send>;

/// A disk. The `try_` calls finish on the caller's thread or decline, and never wait for the
/// store; what they decline goes to the async call of the same name.
#[async_trait]
pub trait Block: Send + Sync + 'static {
    fn size_bytes(&self) -> u64;

    /// The logical sector size to show a guest. Requests need not be aligned to it.
    fn sector_bytes(&self) -> u32 {
        SECTOR_BYTES as u32
    }

    fn is_read_only(&self) -> bool;

    /// Fills `buffer`, or returns false to decline.
    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.try_read_in_steps(offset, buffer.len(), buffer, &mut |_| ())
    }

    /// Like [`Self::try_read`], for a caller that copies the data onwards while it is in the
    /// processor's cache. Each part is read into `step` and verified before `deliver` gets it. It
    /// may decline midway.
    fn try_read_in_steps(
        &self,
        offset: u64,
        len: usize,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool;

    /// Says where on the SSD the data of a declined read is, if it is all there.
    fn plan_read(&self, _offset: u64, _len: usize) -> Option<Box<dyn PlannedRead>> {
        None
    }

    /// Applies `changes` in order until it declines one, and returns how many it applied.
    fn try_write(&self, changes: &[Change]) -> usize;

    /// Flushes if that takes only one short wait for the SSD, and returns whether it did. It
    /// blocks, so it suits a thread that has nothing else to do.
    fn try_flush(&self) -> bool;

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError>;

    /// Once the future is dropped, no part of this write can land on top of a later one.
    async fn write(&self, change: Change<'_>) -> Result<(), IoError>;

    /// Calls `done`, on any thread, once every write that had returned would survive a power cut.
    fn flush(&self, done: FlushDone);

    /// Flushes on behalf of a FUA write. If the guest's next flush is owed an error for earlier writes
    /// that were lost, this must leave that error for it.
    fn flush_for_fua(&self, done: FlushDone) {
        self.flush(done);
    }

    /// Says that a flush's error did not reach the guest, so the next flush has to report it again.
    fn repeat_flush_error(&self) {}

    /// Describes a prefix of the range that is at least one byte long.
    async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError>;
}

impl dyn Block {
    /// Returns a number that no other attached disk has.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Calls [`Block::flush`] and waits for its outcome.
    pub async fn flushed(&self) -> Result<(), IoError> {
        wait_for_flush(|done| self.flush(done)).await
    }
}

pub async fn wait_for_flush(start: impl FnOnce(FlushDone)) -> Result<(), IoError> {
    let (done, result) = tokio::sync::oneshot::channel();
    start(Box::new(move |outcome| _ = done.send(outcome)));
    result.await.unwrap_or(Err(IoError::Failed))
}
