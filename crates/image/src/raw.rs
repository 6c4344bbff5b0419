//! Raw images, and fixed VHDs. Their holes are skipped.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::detect::{self, SECTOR_BYTES};
use crate::reader::{PIECE_BYTES, Piece, Reader};
use crate::stream::Stream;
use crate::{Error, Result};

/// What becomes of the last sector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Footer {
    /// It is part of the disk, whatever it looks like.
    Keep,
    /// It is left out if it is the footer of a VHD.
    Detect,
}

pub struct RawFile {
    path: PathBuf,
    file: File,
    size_bytes: u64,
    offset: u64,
}

impl RawFile {
    pub fn new(mut file: File, path: &Path, footer: Footer) -> Result<Self> {
        let mut size_bytes = file.seek(SeekFrom::End(0)).map_err(Error::reading(path))?;
        if footer == Footer::Detect {
            let mut tail = vec![0; SECTOR_BYTES.min(size_bytes) as usize];
            let at = size_bytes - tail.len() as u64;
            file.read_exact_at(&mut tail, at).map_err(Error::reading(path))?;
            size_bytes = detect::disk_bytes(&tail, size_bytes, path)?;
        }
        Ok(Self { path: path.into(), file, size_bytes, offset: 0 })
    }

    /// Skips a hole, and reads the data after it.
    fn read(&mut self) -> io::Result<Vec<u8>> {
        let (mut file, size) = (&self.file, self.size_bytes);
        self.offset = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(self.offset)) {
            Ok(data) => data.min(size),
            Err(Errno::NXIO) if file.seek(SeekFrom::End(0))? < size => {
                return Err(io::Error::other("it shrank while it was read"));
            }
            Err(Errno::NXIO) => size,
            // The filesystem cannot tell holes from data.
            Err(_) => self.offset,
        };
        let mut bytes = vec![0; PIECE_BYTES.min(size - self.offset) as usize];
        file.read_exact_at(&mut bytes, self.offset).map(|()| bytes)
    }
}

impl Reader for RawFile {
    fn next_piece(&mut self) -> Result<Option<Piece>> {
        let bytes = self.read().map_err(Error::reading(&self.path))?;
        Ok(piece_at(&mut self.offset, bytes))
    }

    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }
}

/// A pipe, or the output of a decompressor.
pub struct RawStream {
    path: PathBuf,
    /// This is `None` once the stream has ended.
    stream: Option<Stream<'static>>,
    footer: Footer,
    /// The last sector that was read. It is held back until it is known not to be a footer.
    tail: Vec<u8>,
    offset: u64,
}

impl RawStream {
    pub fn new(stream: Stream<'static>, path: &Path, footer: Footer) -> Self {
        Self { path: path.into(), stream: Some(stream), footer, tail: Vec::new(), offset: 0 }
    }
}

impl Reader for RawStream {
    fn next_piece(&mut self) -> Result<Option<Piece>> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        let (mut bytes, wanted) = (std::mem::take(&mut self.tail), PIECE_BYTES + SECTOR_BYTES);
        let missing = wanted - bytes.len() as u64;
        bytes.reserve_exact(missing as usize);
        stream.take(missing).read_to_end(&mut bytes).map_err(Error::decoding(&self.path))?;
        let tail_at = bytes.len().saturating_sub(SECTOR_BYTES as usize);
        if bytes.len() as u64 == wanted {
            self.tail = bytes.split_off(tail_at);
        } else {
            if self.footer == Footer::Detect {
                let len = self.offset + bytes.len() as u64;
                let disk_bytes = detect::disk_bytes(&bytes[tail_at..], len, &self.path)?;
                bytes.truncate((disk_bytes - self.offset) as usize);
            }
            self.stream = None;
        }
        Ok(piece_at(&mut self.offset, bytes))
    }

    fn size_bytes(&self) -> u64 {
        self.offset
    }
}

/// Advances `offset` past the bytes. No bytes mean the end of the image.
fn piece_at(offset: &mut u64, bytes: Vec<u8>) -> Option<Piece> {
    let start = *offset;
    *offset += bytes.len() as u64;
    (!bytes.is_empty()).then_some((start, bytes))
}
