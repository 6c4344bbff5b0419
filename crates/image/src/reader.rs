//! Reading a disk image from start to end.

use crate::Result;

/// About how much is read at once.
pub const PIECE_BYTES: u64 = 1 << 20;

/// Where it starts on the disk, and its bytes.
pub type Piece = (u64, Vec<u8>);

pub trait Reader: Send {
    /// Pieces come in order. What they leave out is zeros.
    fn next_piece(&mut self) -> Result<Option<Piece>>;
    /// That of a pipe or of a compressed file is known only at its end.
    fn size_bytes(&self) -> u64;

    fn take_warning(&mut self) -> Option<String> {
        None
    }
}
