//! What the SSD stores about a line: its frame's full id, its CRCs, and where its pages are.

use mica_format::{FRAME_PAGES, Fields, Hash, PAGE_BYTES, crc32c};

use crate::policy::MAX_CLASSES;

pub const FRAME_BYTES: u64 = FRAME_PAGES as u64 * PAGE_BYTES;
pub const RECORD_BYTES: usize = 128;
pub const ADOPTED_RECORD_BYTES: usize = 256;
/// The class of data that only passes through the cache, such as the read-ahead of a stream.
pub const TRANSIT: u8 = MAX_CLASSES as u8;

/// A record starts with its kind. Release 1 ignores all kinds but the first.
const OF_FRAME: u32 = 1;
const OF_DEVICE: u32 = 2;
const ADOPTED: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub id: Hash,
    /// The number of the line within its frame.
    pub part: u8,
    /// Tells this record from earlier ones in its slot, and orders lines by age after a restart.
    pub stamp: u64,
    pub crcs: [u32; FRAME_PAGES],
    /// A bit for each page that the line has.
    pub pages: u16,
    pub ends_frame: bool,
    pub class: u8,
    /// The disk that brought the line.
    pub owner: u64,
    pub is_of_device: bool,
    /// Without these, the pages are in the line's own slot.
    pub places: Option<Places>,
}

/// Where the pages of an adopted line are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Places {
    /// This is random, and the same for all segments that were adopted together.
    pub nonce: u64,
    /// The number of the oldest segment that has a page of the line.
    pub first_segment: u32,
    pub pages: [Place; FRAME_PAGES],
}

/// A page of a segment. The context says from where the segments are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub segment: u16,
    pub page: u16,
}

impl Record {
    /// Returns the record of a line that has no pages yet.
    pub fn new(id: Hash, part: u8, class: u8, owner: u64) -> Self {
        let (stamp, crcs, pages, ends_frame, is_of_device, places) = Default::default();
        Self { id, part, stamp, crcs, pages, ends_frame, class, owner, is_of_device, places }
    }

    /// Adds pages with these CRCs, from the line's page `first` on.
    pub fn add_pages(&mut self, first: usize, crcs: impl Iterator<Item = u32>) {
        for (page, crc) in (first..FRAME_PAGES).zip(crcs) {
            self.crcs[page] = crc;
            self.pages |= 1 << page;
        }
    }

    pub fn encode(&self, line_bytes: u64) -> Vec<u8> {
        let kind = match self.places {
            Some(_) => ADOPTED,
            None if self.is_of_device => OF_DEVICE,
            None => OF_FRAME,
        };
        let mut bytes = Vec::with_capacity(ADOPTED_RECORD_BYTES);
        bytes.extend(kind.to_le_bytes());
        bytes.extend(self.id.0);
        bytes.extend(self.stamp.to_le_bytes());
        bytes.extend(self.crcs.iter().flat_map(|crc| crc.to_le_bytes()));
        bytes.extend([
            (line_bytes / PAGE_BYTES) as u8,
            self.part,
            self.ends_frame.into(),
            self.class,
        ]);
        bytes.extend(self.owner.to_le_bytes());
        bytes.extend(u32::from(self.pages).to_le_bytes());
        if let Some(places) = &self.places {
            bytes.extend(places.nonce.to_le_bytes());
            bytes.extend(places.first_segment.to_le_bytes());
            let numbers = places.pages.iter().flat_map(|place| [place.segment, place.page]);
            bytes.extend(numbers.flat_map(u16::to_le_bytes));
            bytes.resize(ADOPTED_RECORD_BYTES - size_of::<u32>(), 0);
        }
        bytes.extend(crc32c(&bytes).to_le_bytes());
        bytes
    }

    /// Returns `None` if the record is damaged, or was written for lines of another size.
    pub fn decode(bytes: &[u8], line_bytes: u64) -> Option<Self> {
        let (body, crc) = bytes.split_last_chunk()?;
        let mut fields = Fields(body);
        let kind = fields.u32().ok()?;
        let is_known = matches!(
            (kind, bytes.len()),
            (OF_FRAME | OF_DEVICE, RECORD_BYTES) | (ADOPTED, ADOPTED_RECORD_BYTES)
        );
        if !is_known || u32::from_le_bytes(*crc) != crc32c(body) {
            return None;
        }
        let (id, stamp) = (Hash(fields.array().ok()?), fields.u64().ok()?);
        let crcs = std::array::from_fn(|_| fields.u32().unwrap_or(0));
        let [line_pages, part, ends_frame, class] = fields.array().ok()?;
        let (owner, pages) = (fields.u64().ok()?, fields.u32().ok()? as u16);
        let places = if kind == ADOPTED { Some(Places::decode(&mut fields)?) } else { None };
        let (ends_frame, is_of_device) = (ends_frame != 0, kind == OF_DEVICE);
        let is_valid = u64::from(line_pages) * PAGE_BYTES == line_bytes
            && class <= TRANSIT
            && usize::from(part) < FRAME_PAGES;
        let record =
            Self { id, part, stamp, crcs, pages, ends_frame, class, owner, is_of_device, places };
        is_valid.then_some(record)
    }
}

impl Places {
    fn decode(fields: &mut Fields) -> Option<Self> {
        let (nonce, first_segment) = (fields.u64().ok()?, fields.u32().ok()?);
        let mut number = || fields.array().map_or(0, u16::from_le_bytes);
        let pages = std::array::from_fn(|_| Place { segment: number(), page: number() });
        Some(Self { nonce, first_segment, pages })
    }
}

#[test]
fn record_decodes_only_if_it_is_whole_and_of_this_line_size() {
    let mut frame = Record { stamp: 9, ..Record::new(Hash([7; 32]), 3, 2, 77) };
    frame.add_pages(1, [5, 6].into_iter());
    let pages = std::array::from_fn(|page| Place { segment: 1, page: page as u16 });
    let places = Some(Places { nonce: 8, first_segment: 4, pages });
    for record in [frame, Record { is_of_device: true, ..frame }, Record { places, ..frame }] {
        let bytes = record.encode(16384);
        assert_eq!(Record::decode(&bytes, 16384), Some(record));
        assert_eq!(Record::decode(&bytes, 4096), None);
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert_eq!(Record::decode(&damaged, 16384), None);
        }
    }
}
