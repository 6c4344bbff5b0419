//! What a disk and a ring tell each other about a read.

use std::ops::Range;
use std::os::fd::RawFd;

/// One read of a file on the SSD. Its position and its length are whole pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The plan keeps this open.
    pub descriptor: RawFd,
    pub at: u64,
    /// Where in the plan's buffer the bytes go.
    pub into: Range<usize>,
}

/// A read whose data is all on the SSD. It may be dropped at any time.
pub trait PlannedRead: Send {
    fn buffer_bytes(&self) -> usize;

    /// They may run in any order. The buffer must be aligned to a page, since they may be direct I/O.
    fn transfers(&self) -> &[Transfer];

    /// Verifies the buffer after every transfer has succeeded, and returns where in it the requested
    /// bytes are. `None` means that nobody may see the buffer, and that the read has to be repeated
    /// with [`Block::read`](crate::Block::read).
    fn finish(self: Box<Self>, buffer: &mut [u8]) -> Option<Range<usize>>;
}
