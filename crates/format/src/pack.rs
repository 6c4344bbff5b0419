//! Packs: frames back to back, then a directory of them.

use minicbor::{Decode, Encode};

use crate::envelope::Enveloped;
use crate::frame::{Codec, Frame, FrameRef};
use crate::{Error, Fields, Hash, ObjectId, crc32c};

#[derive(Encode, Decode)]
struct Directory {
    /// The id, pages and length of each frame, in order.
    #[n(0)]
    frames: Vec<(Hash, u8, u32)>,
    /// Covers the bytes that no frame's hash does, such as a header's spare ones.
    #[n(1)]
    frames_crc: u32,
}

impl Enveloped for Directory {
    const MAGIC: [u8; 4] = *b"miPD";
}

pub struct PackBuilder {
    id: ObjectId,
    bytes: Vec<u8>,
    frames: Vec<(Hash, u8, u32)>,
}

impl PackBuilder {
    pub fn new(id: ObjectId) -> Self {
        Self { id, bytes: Vec::new(), frames: Vec::new() }
    }

    pub fn id(&self) -> ObjectId {
        self.id
    }

    /// Makes room for a pack of this size, so that it is not copied as it grows.
    pub fn reserve(&mut self, total_bytes: usize) {
        self.bytes.reserve_exact(total_bytes.saturating_sub(self.bytes.len()));
    }

    pub fn bytes_so_far(&self) -> usize {
        self.bytes.len()
    }

    pub fn push(&mut self, frame: &Frame) -> FrameRef {
        self.push_bytes(frame.id, frame.pages, &frame.bytes)
    }

    pub fn push_bytes(&mut self, id: Hash, pages: u8, bytes: &[u8]) -> FrameRef {
        let (offset, len) = (self.bytes.len() as u32, bytes.len() as u32);
        let placed = FrameRef { id, pages, object: self.id, offset, len };
        self.bytes.extend_from_slice(bytes);
        self.frames.push((placed.id, placed.pages, placed.len));
        placed
    }

    pub fn finish(mut self, codec: &Codec) -> Vec<u8> {
        let directory = Directory { frames: self.frames, frames_crc: crc32c(&self.bytes) };
        let sealed = codec.seal(&directory, &self.id.key());
        self.bytes.extend_from_slice(&sealed);
        self.bytes.extend((sealed.len() as u32).to_le_bytes());
        self.bytes
    }
}

/// Returns the frames of a whole pack, after checking that every byte of it is intact.
pub fn directory(codec: &Codec, object: ObjectId, pack: &[u8]) -> Result<Vec<FrameRef>, Error> {
    let short = || Error::Damaged("its directory is missing");
    let (rest, len) = pack.split_at(pack.len().checked_sub(4).ok_or_else(short)?);
    let start = rest.len().checked_sub(Fields(len).u32()? as usize).ok_or_else(short)?;
    let (frames, sealed) = rest.split_at(start);
    let (directory, _) = codec.open::<Directory>(sealed, &object.key())?;
    if crc32c(frames) != directory.frames_crc {
        return Err(Error::Damaged("its checksum is wrong"));
    }
    let mut end = 0u32;
    let place = |(id, pages, len)| {
        let offset = end;
        end = end.saturating_add(len);
        FrameRef { id, pages, object, offset, len }
    };
    Ok(directory.frames.into_iter().map(place).collect())
}
