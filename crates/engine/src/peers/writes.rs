//! Turning the extents of a log into a message, and a message into changes to another log.

use mica_block::Change;
use mica_format::peer::{Write, Writes};

use crate::files::Wait;
use crate::log::LogExtent;
use crate::pages::ReadFault;

/// An extent has at most 1 MiB, so a batch that stops at these bounds fits into a message.
const FULL_BYTES: u64 = 256 << 10;
const MAX_EXTENTS: usize = 1024;

/// The extents for one message, each with its offset on the disk.
#[derive(Default)]
pub struct Batch {
    extents: Vec<(u64, LogExtent)>,
    data_bytes: u64,
}

impl Batch {
    /// The batch must not be full.
    pub fn push(&mut self, offset: u64, extent: LogExtent) {
        self.data_bytes += data_bytes(&extent);
        self.extents.push((offset, extent));
    }

    pub fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.data_bytes >= FULL_BYTES || self.extents.len() >= MAX_EXTENTS
    }

    /// Reads and checks the data. `size_bytes` is the disk's.
    pub fn read(&self, size_bytes: u64, wait: Wait) -> Result<Writes, ReadFault> {
        let read = |(offset, extent): &(u64, LogExtent)| {
            let mut data = (!extent.is_zeros()).then(|| vec![0; extent.len as usize]);
            data.as_mut().map_or(Ok(()), |data| extent.read(data, wait))?;
            Ok(Write { offset: *offset, len: extent.len, data: data.map(Into::into) })
        };
        Ok(Writes { size_bytes, writes: self.extents.iter().map(read).collect::<Result<_, _>>()? })
    }
}

pub fn data_bytes(extent: &LogExtent) -> u64 {
    if extent.is_zeros() { 0 } else { extent.len }
}

pub fn changes(writes: &Writes) -> Vec<Change<'_>> {
    let changes = writes.writes.iter().map(|write| match &write.data {
        Some(data) => Change::write(write.offset, data),
        None => Change::zero(write.offset, write.len),
    });
    changes.collect()
}
