//! The trait through which a disk is read and written.

use async_trait::async_trait;
use mica_format::SECTOR_BYTES;

use crate::change::Change;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the request reaches past the end of the disk")]
    OutOfRange,
    #[error("the disk is read-only")]
    ReadOnly,
    /// The range is unreadable, or the disk has stopped. The disk's status says which.
    #[error("input/output error")]
    Failed,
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

    /// Whether it filled `buffer`.
    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.try_read_in_steps(offset, buffer.len(), buffer, &mut |_| ())
    }

    /// As [`Self::try_read`], for a caller that copies the bytes on while they are in the processor's
    /// cache. They pass through `step`, each checked before `deliver` gets it. It may decline midway.
    fn try_read_in_steps(
        &self,
        offset: u64,
        len: usize,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool;

    /// How many of `changes`, from the first on, it has done.
    fn try_write(&self, changes: &[Change]) -> usize;

    /// Whether it has flushed. It does so only if that is one short wait for the SSD, so it suits
    /// a thread that has nothing else to do.
    fn try_flush(&self) -> bool;

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError>;

    /// Once its future is dropped, nothing of it lands on top of a later write.
    async fn write(&self, change: Change<'_>) -> Result<(), IoError>;

    /// Calls `done`, on any thread, once every write that had returned would survive a power cut.
    fn flush(&self, done: FlushDone);

    /// Describes the start of the range: at least one byte of it, and at most all.
    async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError>;
}

impl dyn Block {
    /// Tells this disk from all others that are attached.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// [`Block::flush`], for async callers.
    pub async fn flushed(&self) -> Result<(), IoError> {
        let (done, result) = tokio::sync::oneshot::channel();
        self.flush(Box::new(move |outcome| _ = done.send(outcome)));
        result.await.unwrap_or(Err(IoError::Failed))
    }
}
