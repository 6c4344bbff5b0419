//! Reading pages off the SSD, each checked against its CRC.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use mica_format::{FRAME_PAGES, PAGE, PAGE_BYTES, page_crcs};
use smallvec::SmallVec;

use crate::files::{File, Wait};

#[derive(Debug, thiserror::Error)]
pub enum ReadFault {
    #[error("the bytes are not in memory")]
    WouldBlock,
    #[error("the bytes on the SSD are damaged")]
    Damaged,
    #[error(transparent)]
    Io(io::Error),
}

/// Whole pages that follow each other in one file on the SSD.
pub struct Run {
    pub file: Arc<dyn File>,
    pub at: u64,
    /// There is one for each page.
    pub crcs: SmallVec<[u32; FRAME_PAGES]>,
}

impl Run {
    pub fn len(&self) -> u64 {
        self.crcs.len() as u64 * PAGE_BYTES
    }

    /// Where the pages are in the file.
    pub fn bytes(&self) -> Range<u64> {
        self.at..self.at + self.len()
    }

    pub fn is_followed_by(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.file, &next.file) && self.bytes().end == next.at
    }
}

/// Widens `bytes` to the pages that they touch.
pub fn whole_pages(bytes: &Range<u64>) -> Range<u64> {
    bytes.start - bytes.start % PAGE_BYTES..bytes.end.next_multiple_of(PAGE_BYTES)
}

/// Fills `buffer` from any position `at`. `crc` gives the CRC of the file's page with that number.
pub fn read_checked(
    file: &dyn File,
    mut at: u64,
    mut buffer: &mut [u8],
    wait: Wait,
    crc: impl Fn(u64) -> u32,
) -> Result<(), ReadFault> {
    if wait == Wait::Later {
        return file.read_at(buffer, at, wait).map_err(|_| ReadFault::WouldBlock);
    }
    let read_pages = |pages: &mut [u8], first: u64| {
        file.read_at(pages, first * PAGE_BYTES, wait).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => ReadFault::WouldBlock,
            io::ErrorKind::UnexpectedEof => ReadFault::Damaged,
            _ => ReadFault::Io(error),
        })?;
        let intact = page_crcs(pages).zip(first..).all(|(found, number)| found == crc(number));
        if intact { Ok(()) } else { Err(ReadFault::Damaged) }
    };
    while !buffer.is_empty() {
        let skip = (at % PAGE_BYTES) as usize;
        let len = if skip == 0 && buffer.len() >= PAGE {
            let len = buffer.len() / PAGE * PAGE;
            read_pages(&mut buffer[..len], at / PAGE_BYTES)?;
            len
        } else {
            let len = buffer.len().min(PAGE - skip);
            let mut page = [0; PAGE];
            read_pages(&mut page, at / PAGE_BYTES)?;
            buffer[..len].copy_from_slice(&page[skip..skip + len]);
            len
        };
        buffer = &mut buffer[len..];
        at += len as u64;
    }
    Ok(())
}

/// The slice of `buffer` that holds `bytes` of the disk, given that `buffer` starts at `offset`.
pub fn slice_of<'a>(buffer: &'a mut [u8], offset: u64, bytes: &Range<u64>) -> &'a mut [u8] {
    &mut buffer[(bytes.start - offset) as usize..(bytes.end - offset) as usize]
}

/// Returns a bit for each sector that `bytes` touch. They must lie within one page.
pub fn sector_mask(bytes: Range<u64>) -> u8 {
    let sector = |offset: u64| offset % PAGE_BYTES / mica_format::SECTOR_BYTES;
    (0xff << sector(bytes.start)) & (0xff >> (7 - sector(bytes.end - 1)))
}
