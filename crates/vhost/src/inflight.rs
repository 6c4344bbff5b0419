//! Which requests were taken from a ring and not answered. The VMM keeps this memory, and hands it
//! to the next daemon. The layout is the one that the vhost-user specification gives for split rings.

use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use crate::fault::{Fault, require};
use crate::memory::Mapping;
use crate::wire::InflightLayout;

const VERSION_AT: usize = 8;
const SIZE_AT: usize = 10;
const LAST_ANSWERED_AT: usize = 12;
const USED_INDEX_AT: usize = 14;

/// An entry starts with a byte that is 1 while its request is in flight.
fn entry_at(head: u16) -> usize {
    16 + 16 * usize::from(head)
}

fn order_at(head: u16) -> usize {
    entry_at(head) + 8
}

fn queue_bytes(queue_size: u16) -> usize {
    entry_at(queue_size).next_multiple_of(64)
}

/// The in-flight tables of all queues.
pub struct Inflight {
    mapping: Mapping,
    layout: InflightLayout,
}

impl Inflight {
    /// Creates empty tables, and returns their file with `layout` filled in.
    pub fn create(layout: InflightLayout) -> Result<(OwnedFd, InflightLayout), Fault> {
        let len = (usize::from(layout.queues) * queue_bytes(layout.queue_size)) as u64;
        let create = || {
            let file =
                memfd_create("mica-inflight", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, len)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).map(|()| file)
        };
        Ok((
            create().map_err(std::io::Error::from)?,
            InflightLayout { len, file_offset: 0, ..layout },
        ))
    }

    pub fn open(file: OwnedFd, layout: InflightLayout) -> Result<Self, Fault> {
        Ok(Self { mapping: Mapping::map(file, layout.file_offset, layout.len)?, layout })
    }

    /// Returns the arguments of [`Self::open`], for a handover.
    pub fn source(&self) -> (&File, InflightLayout) {
        (self.mapping.file(), self.layout)
    }

    pub fn of_queue(&self, index: usize, size: u16) -> Result<Tracker, Fault> {
        require(size <= self.layout.queue_size, "a ring is longer than its in-flight table")?;
        let bytes = queue_bytes(self.layout.queue_size);
        Ok(Tracker { mapping: self.mapping.part(index * bytes, bytes)?, size, next_order: 0 })
    }
}

/// The in-flight table of one queue.
pub struct Tracker {
    mapping: Mapping,
    size: u16,
    next_order: u64,
}

impl Tracker {
    /// Returns the requests that an earlier daemon left unanswered, oldest first.
    pub fn recover(&mut self, used_index: u16) -> Result<Vec<u16>, Fault> {
        if self.mapping.load::<u16>(VERSION_AT)? == 0 {
            self.mapping.store(SIZE_AT, self.size)?;
            self.mapping.store(USED_INDEX_AT, used_index)?;
            self.mapping.store(VERSION_AT, 1u16)?;
        }
        if self.mapping.load::<u16>(USED_INDEX_AT)? != used_index {
            // The daemon died between showing an answer to the guest and recording that here.
            self.mark_answered(self.mapping.load(LAST_ANSWERED_AT)?, used_index)?;
        }
        let mut left = Vec::new();
        for head in 0..self.size {
            if self.mapping.load::<u8>(entry_at(head))? != 0 {
                left.push((self.mapping.load::<u64>(order_at(head))?, head));
            }
        }
        left.sort_unstable();
        self.next_order = left.last().map_or(0, |(order, _)| order.wrapping_add(1));
        Ok(left.into_iter().map(|(_, head)| head).collect())
    }

    pub fn mark_taken(&mut self, head: u16) -> Result<(), Fault> {
        self.mapping.store(order_at(head), self.next_order)?;
        self.next_order = self.next_order.wrapping_add(1);
        self.mapping.store(entry_at(head), 1u8)
    }

    /// This must be called before the guest can see the answer.
    pub fn mark_answering(&self, head: u16) -> Result<(), Fault> {
        self.mapping.store(LAST_ANSWERED_AT, head)
    }

    pub fn mark_answered(&self, head: u16, used_index: u16) -> Result<(), Fault> {
        self.mapping.store(entry_at(head), 0u8)?;
        self.mapping.store(USED_INDEX_AT, used_index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answer_that_the_guest_has_seen_is_not_given_again() {
        for (guest_has_seen, expected) in [(0, &[5, 2, 7][..]), (1, &[5, 7])] {
            let layout = InflightLayout { len: 0, file_offset: 0, queues: 2, queue_size: 8 };
            let (file, layout) = Inflight::create(layout).unwrap();
            let inflight = Inflight::open(file, layout).unwrap();
            let mut dying = inflight.of_queue(1, 8).unwrap();
            dying.recover(0).unwrap();
            [5, 2, 7].into_iter().try_for_each(|head| dying.mark_taken(head)).unwrap();
            dying.mark_answering(2).unwrap();
            assert_eq!(inflight.of_queue(1, 8).unwrap().recover(guest_has_seen).unwrap(), expected);
        }
    }
}
