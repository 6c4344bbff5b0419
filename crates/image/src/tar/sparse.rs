//! Where the data of a sparse file lies, in each of the four formats that GNU tar has for that.

use std::io::{self, Read, Take};
use std::ops::Range;

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{Records, decimal};
use crate::error::invalid;

pub const BLOCK_BYTES: u64 = 512;
/// This limit keeps a map within 256 MiB of memory.
const MAX_REGIONS: usize = 1 << 24;

/// The parts of a file that the archive stores. The rest is zeros.
#[derive(Default)]
pub struct Map {
    pub size_bytes: u64,
    pub regions: Vec<Range<u64>>,
}

impl Map {
    /// Returns the map of a file without holes.
    pub fn whole(size_bytes: u64) -> Self {
        Self { size_bytes, regions: std::iter::once(0..size_bytes).collect() }
    }

    /// In GNU's own format, the map starts in the header and goes on in blocks before the content.
    pub fn of_gnu(header: &Header, stream: &mut impl Read) -> io::Result<Self> {
        let header = header.as_gnu().ok_or(invalid("a sparse file has no GNU header"))?;
        let mut map = Self { size_bytes: header.real_size()?, ..Self::default() };
        map.extend(&header.sparse)?;
        let mut goes_on = header.is_extended();
        while goes_on {
            let mut block = GnuExtSparseHeader::new();
            stream.read_exact(block.as_mut_bytes())?;
            map.extend(block.sparse())?;
            goes_on = block.is_extended();
        }
        Ok(map)
    }

    /// Versions 0.0 and 0.1 have the map in the records, and 1.0 at the start of the content.
    /// Returns `None` if the file is not sparse.
    pub fn of_pax(records: &Records, content: &mut Take<impl Read>) -> io::Result<Option<Self>> {
        let record = |key: &str| records.get(format!("GNU.sparse.{key}").as_bytes());
        let Some(size) = record("realsize").or(record("size")) else {
            return match record("major").or(record("map")) {
                Some(_) => Err(invalid("a sparse file has no size")),
                None => Ok(None),
            };
        };
        let mut map = Self { size_bytes: decimal(size)?, ..Self::default() };
        match (record("major").map(Vec::as_slice), record("map")) {
            (Some(b"1"), _) => {
                let before = content.limit();
                for _ in 0..read_line(content)? {
                    map.push(read_line(content)?, read_line(content)?)?;
                }
                let padding = (before - content.limit()).wrapping_neg() % BLOCK_BYTES;
                content.read_exact(&mut vec![0; padding as usize])?;
            }
            (None | Some(b"0"), Some(list)) => {
                let mut numbers = list.split(|&byte| byte == b',').map(decimal);
                while let Some(offset) = numbers.next() {
                    map.push(offset?, numbers.next().unwrap_or(decimal(b""))?)?;
                }
            }
            (None | Some(b"0"), None) => {}
            _ => return Err(invalid("a sparse file has a format that mica does not know")),
        }
        Ok(Some(map))
    }

    pub fn stored_bytes(&self) -> u64 {
        self.regions.iter().map(|region| region.end - region.start).sum()
    }

    fn extend(&mut self, slots: &[GnuSparseHeader]) -> io::Result<()> {
        let mut used = slots.iter().filter(|slot| !slot.is_empty());
        used.try_for_each(|slot| self.push(slot.offset()?, slot.length()?))
    }

    fn push(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let is_in_order = self.regions.last().is_none_or(|last| last.end <= offset);
        let limit = self.size_bytes.min(i64::MAX as u64);
        match offset.checked_add(len).filter(|&end| is_in_order && end <= limit) {
            None => Err(invalid("the map of a sparse file is out of order, or too long for it")),
            _ if self.regions.len() >= MAX_REGIONS => {
                Err(invalid("a sparse file has over 16 million parts"))
            }
            Some(end) => {
                self.regions.push(offset..end);
                Ok(())
            }
        }
    }
}

/// Reads a number and the newline after it.
fn read_line(content: &mut impl Read) -> io::Result<u64> {
    let (mut digits, mut byte) = (Vec::new(), [0]);
    loop {
        content.read_exact(&mut byte)?;
        match byte {
            [b'\n'] => return decimal(&digits),
            _ if digits.len() > 20 => return Err(invalid("a sparse file's map does not parse")),
            [digit] => digits.push(digit),
        }
    }
}
