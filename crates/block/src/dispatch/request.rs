//! A request, independent of the protocol that carried it.

use crate::Change;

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
    /// Force unit access: a request that changes the disk completes only after a flush.
    pub fua: bool,
}

impl Request {
    pub const FLUSH: Self = Self { op: Op::Flush, offset: 0, len: 0, fua: false };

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
