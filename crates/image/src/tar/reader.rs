//! The entries of a tar stream. The `tar` crate's own reader ends an extended attribute at a byte
//! that looks like a newline, and a capability or an ACL may well hold one.

use std::io::{self, Read, Take};

use mica_format::is_zero;
use tar::{EntryType, Header};

use super::pax::{Records, decimal, parse_records};
use super::sparse::{BLOCK_BYTES, Map};
use crate::error::invalid;

const MAX_EXTENSION_BYTES: u64 = 1 << 20;
/// Every entry gets a copy of the global records.
const MAX_GLOBAL_BYTES: usize = 16 << 10;

pub struct Reader<R> {
    /// The stream, limited to what is left of the current entry's content.
    pub content: Take<R>,
    padding_bytes: u64,
    /// These records apply to all entries that follow.
    global: Records,
    /// Whether the block that ends an archive has come.
    pub has_ended: bool,
}

pub struct Entry {
    pub header: Header,
    /// The entry's pax records, including any long names.
    pub records: Records,
    /// The parts of the file that the entry's content holds.
    pub map: Map,
}

impl Entry {
    /// A record with an empty value counts as absent.
    pub fn record(&self, key: &str) -> Option<&[u8]> {
        self.records.get(key.as_bytes()).map(Vec::as_slice).filter(|value| !value.is_empty())
    }

    pub fn path(&self) -> Vec<u8> {
        let long = self.record("GNU.sparse.name").or(self.record("path"));
        long.map_or_else(|| self.header.path_bytes().into(), Vec::from)
    }

    pub fn target(&self) -> Vec<u8> {
        let short = || self.header.link_name_bytes().unwrap_or_default().into();
        self.record("linkpath").map_or_else(short, Vec::from)
    }

    /// Returns the record `key`, or else the header's `field` as `parse` reads it. A blank field is
    /// 0.
    fn number(
        &self,
        key: &str,
        field: &[u8],
        parse: fn(&Header) -> io::Result<u64>,
    ) -> io::Result<u64> {
        match self.record(key) {
            Some(text) => decimal(text),
            None if field.iter().all(|byte| b"\0 ".contains(byte)) => Ok(0),
            None => parse(&self.header),
        }
    }

    /// Returns the uid and the gid, if both are 32-bit numbers.
    pub fn owner(&self) -> Option<(u32, u32)> {
        let id = |key, field, parse| u32::try_from(self.number(key, field, parse).ok()?).ok();
        let fields = self.header.as_old();
        id("uid", &fields.uid, Header::uid).zip(id("gid", &fields.gid, Header::gid))
    }

    /// Returns the time of modification in seconds and nanoseconds, if it parses.
    pub fn time(&self) -> Option<(i64, u32)> {
        let Some(text) = self.record("mtime") else {
            let seconds = self.number("mtime", &self.header.as_old().mtime, Header::mtime);
            return Some((seconds.ok()? as i64, 0));
        };
        let text = std::str::from_utf8(text).ok()?;
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        let (seconds, nanoseconds): (i64, u32) =
            (seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
        Some(match text.starts_with('-') && nanoseconds > 0 {
            true => (seconds.saturating_sub(1), 1_000_000_000 - nanoseconds),
            false => (seconds, nanoseconds),
        })
    }
}

impl<R: Read> Reader<R> {
    pub fn new(stream: R) -> Self {
        Self { content: stream.take(0), padding_bytes: 0, global: Records::new(), has_ended: false }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        // A later header of one kind replaces an earlier one, which bounds the memory.
        let (mut long_names, mut local) = (Records::new(), Records::new());
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type().as_byte();
            if !b"xXgLKV".contains(&kind) {
                let records = self.global.clone().into_iter().chain(long_names).chain(local);
                return self.begin_entry(header, records.collect()).map(Some);
            }
            // A volume label has a blank size.
            let size =
                if kind == b'V' { header.entry_size().or(Ok(0)) } else { header.entry_size() }?;
            if size > MAX_EXTENSION_BYTES {
                return Err(invalid("an entry has over 1 MiB of attributes"));
            }
            self.expect(size);
            let mut bytes = vec![0; size as usize];
            self.content.read_exact(&mut bytes)?;
            let name = || bytes.split(|&byte| byte == 0).next().unwrap_or_default().to_vec();
            let records = || parse_records(&bytes).ok_or(invalid("its records do not parse"));
            match kind {
                b'L' => long_names.extend([("path".into(), name())]),
                b'K' => long_names.extend([("linkpath".into(), name())]),
                b'x' | b'X' => local = records()?,
                b'g' => self.add_global(records()?)?,
                _ => {}
            }
        }
        match long_names.is_empty() && local.is_empty() {
            true => Ok(None),
            false => Err(invalid("it ends between an entry's attributes and its header")),
        }
    }

    fn add_global(&mut self, records: Records) -> io::Result<()> {
        self.global.extend(records);
        let bytes: usize = self.global.iter().map(|(key, value)| key.len() + value.len()).sum();
        if bytes > MAX_GLOBAL_BYTES {
            return Err(invalid("it has over 16 KiB of global attributes"));
        }
        Ok(())
    }

    fn begin_entry(&mut self, header: Header, records: Records) -> io::Result<Entry> {
        let mut entry = Entry { header, records, map: Map::default() };
        let (header, kind) = (&entry.header, entry.header.entry_type());
        if matches!(kind.as_byte(), b'1'..=b'6') {
            self.expect(0);
            return Ok(entry);
        }
        let size = entry.number("size", &header.as_old().size, Header::entry_size)?;
        self.expect(size);
        entry.map = match kind {
            EntryType::GNUSparse => Map::of_gnu(header, self.content.get_mut())?,
            _ => Map::of_pax(&entry.records, &mut self.content)?.unwrap_or(Map::whole(size)),
        };
        if entry.map.stored_bytes() != self.content.limit() {
            return Err(invalid("the map of a sparse file does not match its data"));
        }
        Ok(entry)
    }

    fn expect(&mut self, size: u64) {
        self.content.set_limit(size);
        self.padding_bytes = size.wrapping_neg() % BLOCK_BYTES;
    }

    /// Some programs end the stream right after the last content.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(&mut self.content, &mut io::sink())?;
        if self.content.limit() > 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut bytes = Vec::new();
        self.content.set_limit(self.padding_bytes + BLOCK_BYTES);
        self.content.read_to_end(&mut bytes)?;
        let block = bytes.get(self.padding_bytes as usize..).unwrap_or_default();
        if is_zero(block) {
            self.has_ended = block.len() as u64 == BLOCK_BYTES;
            return Ok(None);
        }
        header_of(block).map(Some).ok_or(invalid("the header of an entry is not whole"))
    }
}

/// Returns the header if `block` is one and its checksum is right.
pub fn header_of(block: &[u8]) -> Option<Header> {
    let mut header = Header::new_old();
    *header.as_mut_bytes() = block.try_into().ok()?;
    let stated = header.cksum().ok()?;
    header.set_cksum();
    (header.cksum().ok() == Some(stated)).then_some(header)
}
