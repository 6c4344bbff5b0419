//! The dirty log, which tells a migrating VMM which pages of the guest it has to copy again.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use vm_memory::VolatileMemory;

use crate::fault::{Fault, require};
use crate::memory::{Buffers, Mapping, Memory};
use crate::wire::{self, LogLayout, RingAddresses};

const PAGE_BYTES: u64 = 4096;

/// A bitmap that is shared with the VMM, with one bit for each page from the guest's address 0 on.
#[derive(Clone)]
pub struct DirtyLog {
    bitmap: Mapping,
    layout: LogLayout,
}

impl DirtyLog {
    pub fn open(file: OwnedFd, layout: LogLayout) -> Result<Self, Fault> {
        require(layout.len > 0, "its dirty log is empty")?;
        Ok(Self { bitmap: Mapping::map(file, layout.file_offset, layout.len)?, layout })
    }

    /// Returns the arguments of [`Self::open`], for a handover.
    pub fn source(&self) -> (&File, LogLayout) {
        (self.bitmap.file(), self.layout)
    }

    /// Returns the first address that has no bit.
    fn end(&self) -> u64 {
        self.layout.len.saturating_mul(8 * PAGE_BYTES)
    }

    fn covers(&self, address: u64, len: u64) -> bool {
        address.checked_add(len).is_some_and(|end| end <= self.end())
    }

    pub fn mark_all(&self, memory: &Memory) {
        memory.regions().for_each(|(region, _)| self.mark(region.guest_address, region.len));
    }

    /// This must follow the write, since the VMM clears a bit before it copies the page. The log
    /// covers all memory, so an address beyond it is one that was never written.
    fn mark(&self, address: u64, len: u64) {
        let end = address.saturating_add(len).min(self.end());
        let Some(bitmap) = self.bitmap.slice().ok().filter(|_| address < end) else { return };
        let (first, last) = (address / PAGE_BYTES, (end - 1) / PAGE_BYTES);
        for byte in first / 8..=last / 8 {
            let (low, high) = (first.max(byte * 8) % 8, last.min(byte * 8 + 7) % 8);
            if let Ok(bits) = bitmap.get_atomic_ref::<AtomicU8>(byte as usize) {
                bits.fetch_or((u8::MAX << low) & (u8::MAX >> (7 - high)), SeqCst);
            }
        }
    }
}

/// Which writes of one ring are logged. By default, none is.
#[derive(Default)]
pub struct RingLog {
    buffers: Option<DirtyLog>,
    /// The address is the one under which the used ring's first byte is logged.
    used: Option<(DirtyLog, u64)>,
}

impl RingLog {
    /// Fails unless `log` has a bit for each page that the VMM wants logged.
    pub fn new(
        log: Option<&DirtyLog>,
        features: u64,
        memory: &Memory,
        at: RingAddresses,
        used_bytes: usize,
    ) -> Result<Self, Fault> {
        let buffers = log.filter(|_| features & wire::LOG_ALL != 0);
        let used = log.filter(|_| at.flags & wire::LOG_USED_RING != 0);
        let covers_memory =
            |log: &DirtyLog| memory.regions().all(|(it, _)| log.covers(it.guest_address, it.len));
        require(
            buffers.is_none_or(covers_memory),
            "its dirty log is too small for the guest's memory",
        )?;
        require(
            used.is_none_or(|log| log.covers(at.used_in_log, used_bytes as u64)),
            "a used ring lies outside of its dirty log",
        )?;
        Ok(Self { buffers: buffers.cloned(), used: used.map(|log| (log.clone(), at.used_in_log)) })
    }

    /// Marks the buffers from their byte `from` on.
    #[inline]
    pub fn mark_buffers(&self, buffers: &Buffers, from: usize) {
        if let Some(log) = &self.buffers {
            buffers.ranges_from(from).for_each(|(address, len)| log.mark(address, len));
        }
    }

    #[inline]
    pub fn mark_used(&self, at: usize, len: usize) {
        if let Some((log, address)) = &self.used {
            log.mark(address + at as u64, len as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn marks_the_touched_pages_and_nothing_around_the_log() {
        for (address, len, expected) in [
            (0, 1, 1u32),
            (4095, 2, 0b11),
            (4096, 4096, 0b10),
            (5000, 0, 0),
            (6 * 4096, 11 * 4096, 0x01_ffc0),
            (23 * 4096, u64::MAX, 0x80_0000),
            (24 * 4096, 1, 0),
            (u64::MAX, 2, 0),
        ] {
            let file = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(8).unwrap();
            let layout = LogLayout { len: 3, file_offset: 1 };
            DirtyLog::open(file.try_clone().unwrap().into(), layout).unwrap().mark(address, len);
            let mut found = [0; 8];
            file.read_exact_at(&mut found, 0).unwrap();
            assert_eq!(u64::from_le_bytes(found), u64::from(expected) << 8, "{address} {len}");
        }
    }
}
