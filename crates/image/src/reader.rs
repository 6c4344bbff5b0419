//! Reading a disk image from start to end.

use crate::Result;

/// Roughly this much is read at once.
pub const PIECE_BYTES: u64 = 1 << 20;

/// An offset on the disk, and the bytes that start there.
pub type Piece = (u64, Vec<u8>);

pub trait Reader: Send {
    /// Pieces come in order, and the gaps between them are zeros.
    fn next_piece(&mut self) -> Result<Option<Piece>>;
    /// The size of a pipe or of a compressed file is known only at its end.
    fn size_bytes(&self) -> u64;

    fn take_warning(&mut self) -> Option<String> {
        None
    }
}
