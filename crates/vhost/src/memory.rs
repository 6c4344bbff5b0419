//! The guest's memory, as the VMM shares it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use smallvec::SmallVec;
use vm_memory::{AtomicAccess, Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::fault::{Fault, require};
use crate::wire::Region;

pub const MAX_REGIONS: usize = 509;

/// A part of a shared file, which stays mapped for as long as this lives.
#[derive(Clone)]
pub struct Mapping {
    map: Arc<MmapRegion>,
    file: Arc<File>,
    bytes: Range<usize>,
}

impl Mapping {
    pub fn map(file: OwnedFd, offset: u64, len: u64) -> Result<Self, Fault> {
        let file = Arc::new(File::from(file));
        let (found, end) = (file.metadata()?, offset.saturating_add(len));
        // Touching a page past the end of the file would kill the process.
        require(end <= found.len() || !found.is_file(), "a region is longer than its file")?;
        let map = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), end as usize);
        Ok(Self {
            map: Arc::new(map.map_err(std::io::Error::other)?),
            file,
            bytes: offset as usize..end as usize,
        })
    }

    pub fn part(&self, at: usize, len: usize) -> Result<Self, Fault> {
        self.slice()?.subslice(at, len)?;
        let start = self.bytes.start + at;
        Ok(Self { bytes: start..start + len, ..self.clone() })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn slice(&self) -> Result<VolatileSlice<'_>, Fault> {
        Ok(self.map.get_slice(self.bytes.start, self.bytes.len())?)
    }

    pub fn load<T: AtomicAccess>(&self, at: usize) -> Result<T, Fault> {
        Ok(self.slice()?.load(at, Acquire)?)
    }

    pub fn store<T: AtomicAccess>(&self, at: usize, value: T) -> Result<(), Fault> {
        Ok(self.slice()?.store(value, at, Release)?)
    }
}

#[derive(Clone, Default)]
pub struct Memory(Vec<(Region, Mapping)>);

impl Memory {
    pub fn add(&mut self, region: Region, file: OwnedFd) -> Result<(), Fault> {
        require(self.0.len() < MAX_REGIONS, "there are too many regions of memory")?;
        self.0.push((region, Mapping::map(file, region.file_offset, region.len)?));
        Ok(())
    }

    pub fn regions(&self) -> impl Iterator<Item = (Region, &File)> {
        self.0.iter().map(|(region, mapping)| (*region, mapping.file()))
    }

    pub fn remove(&mut self, region: Region) {
        self.0.retain(|(it, _)| (it.guest_address, it.len) != (region.guest_address, region.len));
    }

    /// Returns the mapping that contains `address`, and the offset within it.
    fn find(&self, address: u64, start_of: fn(&Region) -> u64) -> Result<(&Mapping, usize), Fault> {
        let found = self.0.iter().find_map(|(region, mapping)| {
            let at = address.checked_sub(start_of(region)).filter(|at| *at < region.len)?;
            Some((mapping, at as usize))
        });
        found.ok_or(Fault::Invalid("an address lies outside of the guest's memory"))
    }

    pub fn at_vmm_address(&self, address: u64, len: usize) -> Result<Mapping, Fault> {
        let (mapping, at) = self.find(address, |region| region.vmm_address)?;
        mapping.part(at, len)
    }

    /// Splits a range of guest memory at region boundaries, and visits each part with its offsets
    /// within the range.
    fn visit(
        &self,
        address: u64,
        len: usize,
        mut visit: impl FnMut(VolatileSlice, Range<usize>),
    ) -> Result<(), Fault> {
        require(address.checked_add(len as u64).is_some(), "a buffer wraps around")?;
        let mut done = 0;
        while done < len {
            let (mapping, at) = self.find(address + done as u64, |region| region.guest_address)?;
            let run = (len - done).min(mapping.bytes.len() - at);
            visit(mapping.slice()?.subslice(at, run)?, done..done + run);
            done += run;
        }
        Ok(())
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.visit(address, into.len(), |slice, among| _ = slice.copy_to(&mut into[among]))
    }
}

/// A scatter-gather list of guest addresses and lengths, treated as one run of bytes.
#[derive(Default)]
pub struct Buffers {
    list: SmallVec<[(u64, u32); 2]>,
    len: usize,
}

impl Buffers {
    pub fn push(&mut self, address: u64, len: u32) {
        self.list.push((address, len));
        self.len += len as usize;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the addresses and lengths of the bytes from `at` on.
    pub fn ranges_from(&self, mut at: usize) -> impl Iterator<Item = (u64, u64)> {
        self.list.iter().map(move |&(address, len)| {
            let skipped = at.min(len as usize);
            at -= skipped;
            (address.saturating_add(skipped as u64), u64::from(len) - skipped as u64)
        })
    }

    /// As [`Memory::visit`], for `len` of the bytes from `at` on.
    fn visit(
        &self,
        memory: &Memory,
        at: usize,
        len: usize,
        mut visit: impl FnMut(VolatileSlice, Range<usize>),
    ) -> Result<(), Fault> {
        require(at + len <= self.len, "a request is too short")?;
        let mut start = 0;
        for &(address, bytes) in &self.list {
            let (from, to) = (at.max(start), (at + len).min(start + bytes as usize));
            if from < to {
                memory.visit(
                    address.saturating_add((from - start) as u64),
                    to - from,
                    |slice, among| visit(slice, from - at + among.start..from - at + among.end),
                )?;
            }
            start += bytes as usize;
        }
        Ok(())
    }

    pub fn are_within(&self, memory: &Memory) -> bool {
        self.visit(memory, 0, self.len, |_, _| ()).is_ok()
    }

    pub fn read(&self, memory: &Memory, at: usize, into: &mut [u8]) -> Result<(), Fault> {
        self.visit(memory, at, into.len(), |slice, among| _ = slice.copy_to(&mut into[among]))
    }

    pub fn write(&self, memory: &Memory, at: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.visit(memory, at, bytes.len(), |slice, among| slice.copy_from(&bytes[among]))
    }
}
