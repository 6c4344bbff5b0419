//! The contents of files, which stay on disk until the filesystem is written.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::{PAGE_BYTES, is_zero};
use rustix::fs::{Mode, OFlags};

use crate::error::temporary_folder;
use crate::reader::{PIECE_BYTES, Piece};
use crate::{Error, Result};

/// A run of this many zeros in a file becomes a hole.
const HOLE_BYTES: u64 = 64 << 10;

pub struct Content {
    pub origin: Origin,
    pub size_bytes: u64,
    /// The ranges that are not holes, in order. They are page-aligned, except at the end of the
    /// file.
    pub data: Vec<Range<u64>>,
}

pub enum Origin {
    /// A file on this machine, with the device and inode numbers that it had when it was scanned.
    Path(PathBuf, (u64, u64)),
    /// The ranges of data follow each other from this offset on, without the holes.
    Spool(Arc<File>, u64),
}

impl Content {
    pub fn data_bytes(&self) -> u64 {
        self.data.iter().map(|range| range.end - range.start).sum()
    }

    /// Reads the data in order. Each piece starts at a whole page.
    pub fn pieces(&self) -> Result<impl Iterator<Item = Result<Piece>>> {
        let (file, mut spooled_at) = match &self.origin {
            Origin::Spool(file, start) => (Some(file.clone()), Some(*start)),
            Origin::Path(..) if self.data.is_empty() => (None, None),
            Origin::Path(path, identity) => {
                (Some(self.reopen(path, *identity).map_err(Error::reading(path))?.into()), None)
            }
        };
        let ranges = self.data.iter().flat_map(|range| {
            let starts = range.clone().step_by(PIECE_BYTES as usize);
            starts.map(|start| (start, PIECE_BYTES.min(range.end - start)))
        });
        Ok(ranges.map_while(move |(start, len)| {
            let mut bytes = vec![0; len as usize];
            let read = file.as_ref()?.read_exact_at(&mut bytes, spooled_at.unwrap_or(start));
            spooled_at = spooled_at.map(|at| at + len);
            Some(read.map(|()| (start, bytes)).map_err(|cause| match &self.origin {
                Origin::Path(path, _) => Error::reading(path)(cause),
                Origin::Spool(..) => Error::spooling(cause),
            }))
        }))
    }

    fn reopen(&self, path: &Path, identity: (u64, u64)) -> io::Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let now = file.metadata()?;
        let is_same = (now.dev(), now.ino()) == identity && now.len() >= self.size_bytes;
        is_same.then_some(file).ok_or(io::Error::other("it changed during the import"))
    }

    /// Reads the first `len` bytes, or all of a shorter file.
    pub fn head(&self, len: u64) -> Result<Vec<u8>> {
        let mut head = vec![0; len.min(self.size_bytes) as usize];
        for piece in self.pieces()? {
            let (offset, bytes) = piece?;
            let Some(rest) = head.get_mut(offset as usize..) else { break };
            let len = rest.len().min(bytes.len());
            rest[..len].copy_from_slice(&bytes[..len]);
        }
        Ok(head)
    }

    /// Makes a sparse copy in a temporary file.
    pub fn to_file(&self) -> Result<File> {
        let file = temporary_file()?;
        file.set_len(self.size_bytes).map_err(Error::spooling)?;
        for piece in self.pieces()? {
            let (offset, bytes) = piece?;
            file.write_all_at(&bytes, offset).map_err(Error::spooling)?;
        }
        Ok(file)
    }
}

/// The file has no name, so nothing is left of it however the process ends.
pub fn temporary_file() -> Result<File> {
    tempfile::tempfile_in(temporary_folder()).map_err(Error::spooling)
}

/// A temporary file that holds the contents of the files of tar streams.
pub struct Spool {
    file: Arc<File>,
    end: u64,
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new() -> Result<Self> {
        let buffer = vec![0; HOLE_BYTES as usize];
        Ok(Self { file: temporary_file()?.into(), end: 0, buffer })
    }

    /// Stores a file. `stream` has the bytes of its `regions`, which are in order, and the rest of
    /// it is zeros. `explain` describes an error of the stream.
    pub fn add(
        &mut self,
        stream: &mut impl Read,
        regions: &[Range<u64>],
        size_bytes: u64,
        explain: impl Fn(io::Error) -> Error,
    ) -> Result<Content> {
        let (start, mut data, mut written) = (self.end, Vec::<Range<u64>>::new(), self.end);
        for region in regions {
            for at in region.clone().step_by(HOLE_BYTES as usize) {
                let bytes = &mut self.buffer[..HOLE_BYTES.min(region.end - at) as usize];
                stream.read_exact(bytes).map_err(&explain)?;
                let len = bytes.len() as u64;
                if len == HOLE_BYTES && is_zero(bytes) {
                    continue;
                }
                let first_page = at / PAGE_BYTES * PAGE_BYTES;
                let end = (at + len).next_multiple_of(PAGE_BYTES).min(size_bytes);
                let joined = data.pop_if(|last| last.end >= first_page);
                let joined = joined.unwrap_or(first_page..first_page);
                data.push(joined.start..end);
                self.end += end - joined.end;
                let position = self.end - (end - at);
                self.file.write_all_at(bytes, position).map_err(Error::spooling)?;
                written = position + len;
            }
        }
        if written < self.end {
            self.file.set_len(self.end).map_err(Error::spooling)?;
        }
        Ok(Content { origin: Origin::Spool(self.file.clone(), start), size_bytes, data })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_that_share_pages_read_back_in_place() {
        let regions = [512..1024, 2048..70_144, 300_032..300_544];
        let (mut spool, mut expected) = (Spool::new().unwrap(), vec![0; 400_000]);
        regions.iter().for_each(|it| expected[it.start as usize..it.end as usize].fill(7));
        for _ in 0..2 {
            let content =
                spool.add(&mut io::repeat(7), &regions, 400_000, Error::spooling).unwrap();
            assert_eq!(content.data, [0..73_728, 299_008..303_104]);
            assert!(content.head(u64::MAX).unwrap() == expected);
        }
    }
}
