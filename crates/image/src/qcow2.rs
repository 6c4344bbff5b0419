//! Reading qcow2 images of versions 2 and 3. Files that an image refers to are never opened.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::detect::{CONVERT, command};
use crate::error::invalid;
use crate::reader::{PIECE_BYTES, Piece, Reader};
use crate::{Error, Result};

/// QEMU has the same limit.
const MAX_L1_BYTES: u64 = 32 << 20;
const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const READS_AS_ZEROS: u64 = 1;
const SUBCLUSTERS: usize = 32;

/// The bits of the header's incompatible features.
mod feature {
    pub const CORRUPT: u64 = 1 << 1;
    pub const DATA_FILE: u64 = 1 << 2;
    pub const EXTENDED_L2: u64 = 1 << 4;
    /// Besides the above, mica knows the compression type, and the dirty bit, which concerns only
    /// reference counts.
    pub const KNOWN: u64 = 0b11111;
}

pub struct Qcow2 {
    path: PathBuf,
    file: File,
    file_bytes: u64,
    /// How many bytes of the last cluster lay beyond the end of the file.
    missing_bytes: Cell<u64>,
    size_bytes: u64,
    cluster_bits: u32,
    /// The 64-bit words in an L2 entry: 2 if clusters have subclusters, and otherwise 1.
    entry_words: usize,
    is_zstd: bool,
    l1: Vec<u64>,
    /// The L2 table that covers `offset`, and its index in the L1 table.
    l2: (Vec<u64>, Option<usize>),
    offset: u64,
}

impl Qcow2 {
    pub fn open(mut file: File, path: &Path) -> Result<Self> {
        let mut header = [0; 105];
        file.read_exact_at(&mut header, 0).map_err(Error::decoding(path))?;
        let field = |at: usize, len| {
            header[at..][..len].iter().fold(0, |it, &byte| it << 8 | u64::from(byte))
        };
        let (version, cluster_bits) = (field(4, 4), field(20, 4) as u32);
        let features = if version >= 3 { field(72, 8) } else { 0 };
        let compression = if version >= 3 && field(100, 4) > 104 { field(104, 1) } else { 0 };
        let obstacles = [
            (
                field(8, 8) != 0,
                "has a backing file, which mica does not follow. If you trust it, merge the two",
            ),
            (
                features & feature::DATA_FILE != 0,
                "keeps its data in another file, which mica does not open. If you trust it, convert it",
            ),
            (field(32, 4) != 0, "is encrypted. Decrypt it"),
            (
                features & feature::CORRUPT != 0,
                "is marked as corrupt. Repair it with `qemu-img check -r all`, and convert it",
            ),
            (
                !(2..=3).contains(&version) || features & !feature::KNOWN != 0 || compression > 1,
                "has a qcow2 feature that mica does not know. Convert it",
            ),
        ];
        if let Some((_, obstacle)) = obstacles.iter().find(|(is_there, _)| *is_there) {
            return Err(Error::usage(
                path,
                format!("{obstacle} first, with `{}`.", command(CONVERT, path)),
            ));
        }
        let mut image = Self {
            path: path.into(),
            file_bytes: file.seek(SeekFrom::End(0)).map_err(Error::reading(path))?,
            file,
            missing_bytes: Cell::new(0),
            size_bytes: field(24, 8),
            cluster_bits,
            entry_words: if features & feature::EXTENDED_L2 != 0 { 2 } else { 1 },
            is_zstd: compression == 1,
            l1: Vec::new(),
            l2: Default::default(),
            offset: 0,
        };
        image.read_l1(field(40, 8), field(36, 4)).map_err(Error::decoding(path))?;
        Ok(image)
    }

    fn read_l1(&mut self, at: u64, entries: u64) -> io::Result<()> {
        if !(9..=21).contains(&self.cluster_bits) {
            return Err(invalid("its clusters have an impossible size"));
        }
        let needed = self.size_bytes.div_ceil(self.table_span_bytes());
        if needed > entries || needed * 8 > MAX_L1_BYTES {
            return Err(invalid("its first table does not fit its size"));
        }
        self.l1 = self.read_table(at, needed as usize)?;
        Ok(())
    }

    fn cluster_bytes(&self) -> u64 {
        1 << self.cluster_bits
    }

    /// Returns how much of the disk one L2 table covers.
    fn table_span_bytes(&self) -> u64 {
        self.cluster_bytes() / 8 / self.entry_words as u64 * self.cluster_bytes()
    }

    /// Reads from `skip` bytes into the cluster at `at`.
    fn read_at(&self, into: &mut [u8], at: u64, skip: usize) -> io::Result<()> {
        if at == 0 || at > OFFSET_MASK || !at.is_multiple_of(self.cluster_bytes()) {
            return Err(invalid("it points to where no cluster starts"));
        }
        self.file.read_exact_at(into, at + skip as u64)
    }

    /// As [`Self::read_at`], but the file may end within the cluster. QEMU reads the rest as zeros.
    fn read_data(&self, into: &mut [u8], at: u64, skip: usize) -> io::Result<()> {
        if at >= self.file_bytes {
            return Err(invalid("a cluster lies beyond its end"));
        }
        let len = (self.file_bytes - at).saturating_sub(skip as u64).min(into.len() as u64);
        self.missing_bytes.update(|missing| missing + into.len() as u64 - len);
        self.read_at(&mut into[..len as usize], at, skip)
    }

    fn read_table(&self, at: u64, words: usize) -> io::Result<Vec<u64>> {
        let mut bytes = vec![0; words * 8];
        self.read_at(&mut bytes, at, 0)?;
        Ok(bytes.as_chunks().0.iter().map(|word| u64::from_be_bytes(*word)).collect())
    }

    fn read_piece(&mut self) -> io::Result<Option<Piece>> {
        let (span, cluster) = (self.table_span_bytes(), self.cluster_bytes());
        while self.offset < self.size_bytes {
            let (start, number) = (self.offset, (self.offset / span) as usize);
            let (table, table_end) = (self.l1[number] & OFFSET_MASK, (number as u64 + 1) * span);
            if table == 0 {
                self.offset = table_end;
                continue;
            }
            if self.l2.1 != Some(number) {
                self.l2 = (self.read_table(table, cluster as usize / 8)?, Some(number));
            }
            self.offset = (start + PIECE_BYTES.max(cluster)).min(table_end).min(self.size_bytes);
            let len = (self.offset - start) as usize;
            let entries =
                self.l2.0.chunks(self.entry_words).skip((start % span / cluster) as usize);
            let entries = entries.take(len.div_ceil(cluster as usize));
            if entries.clone().any(|entry| entry[0] > READS_AS_ZEROS) {
                let mut bytes = vec![0; len];
                for (entry, into) in entries.zip(bytes.chunks_mut(cluster as usize)) {
                    self.read_cluster(entry, into)?;
                }
                return Ok(Some((start, bytes)));
            }
        }
        Ok(None)
    }

    /// `into` must be filled with zeros.
    fn read_cluster(&self, entry: &[u64], into: &mut [u8]) -> io::Result<()> {
        let at = entry[0] & OFFSET_MASK;
        match *entry {
            [word, ..] if word & COMPRESSED != 0 => self.inflate(word, into),
            [_, allocated] => {
                let bytes = self.cluster_bytes() as usize / SUBCLUSTERS;
                let parts = into.chunks_mut(bytes).enumerate();
                parts
                    .filter(|(number, _)| allocated >> number & 1 != 0)
                    .try_for_each(|(number, part)| self.read_data(part, at, number * bytes))
            }
            [word] if at != 0 && word & READS_AS_ZEROS == 0 => self.read_data(into, at, 0),
            _ => Ok(()),
        }
    }

    fn inflate(&self, word: u64, into: &mut [u8]) -> io::Result<()> {
        let offset_bits = 62 - (self.cluster_bits - 8);
        let at = word & ((1 << offset_bits) - 1);
        let sectors = ((word & (COMPRESSED - 1)) >> offset_bits) + 1;
        // The file may end within the last sector.
        let left = self.file_bytes.saturating_sub(at);
        let mut packed = vec![0; (sectors * 512 - at % 512).min(left.max(1)) as usize];
        self.file.read_exact_at(&mut packed, at)?;
        match self.is_zstd {
            true => zstd::Decoder::with_buffer(&packed[..])?.read_exact(into),
            false => flate2::bufread::DeflateDecoder::new(&packed[..]).read_exact(into),
        }
    }
}

impl Reader for Qcow2 {
    fn next_piece(&mut self) -> Result<Option<Piece>> {
        self.read_piece().map_err(Error::decoding(&self.path))
    }

    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn take_warning(&mut self) -> Option<String> {
        let missing = self.missing_bytes.take();
        (missing > 0).then(|| format!(
            "{} ends {missing} bytes before the end of its last cluster. They are zeros, as in QEMU. If it is a download, check that it is whole.",
            self.path.display()
        ))
    }
}
