//! What a write request asks of a disk.

use mica_format::{CRC_GROUP_PAGES, PAGE, PAGE_BYTES, page_crcs};

/// A write, a range of zeros, or a discard. Only a write has `data`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    pub offset: u64,
    pub len: u64,
    pub data: Option<&'a [u8]>,
    /// The checksums of the data's first pages, if they are known and the write is page-aligned.
    pub crcs: &'a [u32],
    pub is_discard: bool,
}

impl<'a> Change<'a> {
    pub fn write(offset: u64, data: &'a [u8]) -> Self {
        Self { offset, len: data.len() as u64, data: Some(data), crcs: &[], is_discard: false }
    }

    pub fn zero(offset: u64, len: u64) -> Self {
        Self { offset, len, data: None, crcs: &[], is_discard: false }
    }

    /// A discard writes zeros, unless the backing is a device that can discard. Then the range
    /// reads as that device leaves it.
    pub fn discard(offset: u64, len: u64) -> Self {
        Self { is_discard: true, ..Self::zero(offset, len) }
    }

    pub fn data_bytes(&self) -> u64 {
        self.data.map_or(0, |_| self.len)
    }

    pub fn bytes(&self) -> std::ops::Range<u64> {
        self.offset..self.offset + self.len
    }

    /// Splits the change into its first `len` bytes and the rest.
    pub fn split_at(self, len: u64) -> (Self, Self) {
        let (first, rest) = self.data.map(|data| data.split_at(len as usize)).unzip();
        let (first_crcs, rest_crcs) =
            self.crcs.split_at(self.crcs.len().min((len / PAGE_BYTES) as usize));
        let rest_crcs = if len.is_multiple_of(PAGE_BYTES) { rest_crcs } else { &[] };
        (
            Self { len, data: first, crcs: first_crcs, ..self },
            Self {
                offset: self.offset + len,
                len: self.len - len,
                data: rest,
                crcs: rest_crcs,
                ..self
            },
        )
    }
}

/// The checksums of a long write, taken while its data arrives and is in the processor's cache.
#[derive(Default)]
pub struct Checksums(Vec<u32>);

impl Checksums {
    /// Catches up with `data`, all that has arrived so far. It must only grow until
    /// [`Self::clear`].
    pub fn update(&mut self, data: &[u8]) {
        let whole = &data[..data.len() - data.len() % (CRC_GROUP_PAGES * PAGE)];
        self.0.extend(page_crcs(&whole[self.0.len() * PAGE..]));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds the checksums to `change`, which must carry the data given to [`Self::update`].
    pub fn attach_to<'a>(&'a self, change: Change<'a>) -> Change<'a> {
        if change.offset.is_multiple_of(PAGE_BYTES) {
            Change { crcs: &self.0, ..change }
        } else {
            change
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_stay_only_with_parts_that_start_on_a_page() {
        let data: Vec<u8> = (0..(CRC_GROUP_PAGES + 1) * PAGE).map(|at| (at / 7) as u8).collect();
        let mut checksums = Checksums::default();
        [PAGE, data.len() - 1, data.len()].iter().for_each(|len| checksums.update(&data[..*len]));
        let change = checksums.attach_to(Change::write(0, &data));
        assert!(change.crcs.iter().copied().eq(page_crcs(&data).take(CRC_GROUP_PAGES)));
        assert_eq!(change.split_at(PAGE_BYTES).1.crcs, &change.crcs[1..]);
        assert!(change.split_at(PAGE_BYTES + 512).1.crcs.is_empty());
        assert!(checksums.attach_to(Change::write(512, &data)).crcs.is_empty());
    }
}
