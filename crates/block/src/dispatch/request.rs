//! A request, independent of the protocol that carried it.

use crate::{Block, Change, FlushDone};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    Write,
    Zero,
    Discard,
    Flush,
    /// Asks which parts of the range hold data.
    BlockStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    /// A request that changes the disk completes only after this flush, if there is one.
    pub flush: Option<FlushKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushKind {
    /// The client relies on all of its earlier writes, as with a flush request.
    Full,
    /// Force unit access: the client relies on only this write.
    Fua,
}

impl FlushKind {
    pub(super) fn start(self, block: &dyn Block, done: FlushDone) {
        match self {
            Self::Full => block.flush(done),
            Self::Fua => block.flush_for_fua(done),
        }
    }
}

impl Request {
    pub const FLUSH: Self = Self { op: Op::Flush, offset: 0, len: 0, flush: None };

    pub fn changes_disk(&self) -> bool {
        matches!(self.op, Op::Write | Op::Zero | Op::Discard)
    }

    /// Returns how many bytes move between the client and the disk.
    pub fn data_bytes(&self) -> usize {
        if matches!(self.op, Op::Read | Op::Write) { self.len as usize } else { 0 }
    }

    /// Returns the change that a zero or discard request makes.
    #[inline]
    pub(super) fn change_without_data(&self) -> Change<'static> {
        match self.op {
            Op::Discard => Change::discard(self.offset, self.len),
            _ => Change::zero(self.offset, self.len),
        }
    }
}
