//! A split virtqueue, from the device's side.

use std::collections::VecDeque;
use std::num::Wrapping;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use vm_memory::Bytes;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::dirty_log::RingLog;
use crate::fault::{Fault, require};
use crate::handover::Position;
use crate::inflight::Tracker;
use crate::memory::{Buffers, Mapping, Memory};
use crate::wire::RingAddresses;

pub const INDIRECT_DESCRIPTORS: u64 = 1 << 28;
pub const EVENT_INDEX: u64 = 1 << 29;
const MAX_SIZE: u16 = 4096;
/// This limit also ends a chain that loops.
const MAX_CHAIN: usize = 1026;

const HAS_NEXT: u16 = 1;
const IS_WRITABLE: u16 = 2;
const IS_TABLE: u16 = 4;
const WANTS_NO_INTERRUPT: u16 = 1;

// Both rings have 16 bits of flags, a 16-bit index, their entries, and a 16-bit event index.
const INDEX_AT: usize = 2;

fn available_entry_at(slot: usize) -> usize {
    4 + 2 * slot
}

fn used_entry_at(slot: usize) -> usize {
    4 + 8 * slot
}

pub fn used_bytes(size: u16) -> usize {
    used_entry_at(size.into()) + 2
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    address: U64,
    len: U32,
    flags: U16,
    next: U16,
}

/// The buffers of one request.
#[derive(Default)]
pub struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

pub struct Ring {
    size: u16,
    descriptors: Mapping,
    available: Mapping,
    used: Mapping,
    has_event_index: bool,
    next_available: Wrapping<u16>,
    next_used: Wrapping<u16>,
    /// Whether each head is in flight. Without it, a guest could repeat a head without bound.
    is_taken: Vec<bool>,
    tracker: Option<Tracker>,
    /// The requests that an earlier daemon took and did not answer. They are served first.
    inherited: VecDeque<u16>,
    log: RingLog,
}

impl Ring {
    /// `position` is used only if there is no `tracker`, which is also right after a crash.
    pub fn new(
        memory: &Memory,
        at: RingAddresses,
        size: u16,
        position: Position,
        features: u64,
        mut tracker: Option<Tracker>,
    ) -> Result<Self, Fault> {
        require(
            size.is_power_of_two() && size <= MAX_SIZE,
            "a ring's size is not a power of two up to 4096",
        )?;
        let count = usize::from(size);
        let used = memory.at_vmm_address(at.used, used_bytes(size))?;
        let next_used = Wrapping(u16::from_le(used.load(INDEX_AT)?));
        let Position { next_available, unanswered } = match &mut tracker {
            Some(tracker) => {
                let unanswered = tracker.recover(next_used.0)?;
                let next_available = next_used.0.wrapping_add(unanswered.len() as u16);
                Position { next_available, unanswered }
            }
            None => position,
        };
        Ok(Self {
            size,
            descriptors: memory.at_vmm_address(at.descriptors, size_of::<Descriptor>() * count)?,
            available: memory.at_vmm_address(at.available, available_entry_at(count) + 2)?,
            used,
            has_event_index: features & EVENT_INDEX != 0,
            next_available: Wrapping(next_available),
            next_used,
            is_taken: vec![false; count],
            tracker,
            inherited: unanswered.into(),
            log: RingLog::default(),
        })
    }

    pub fn set_log(&mut self, log: RingLog) {
        // An earlier daemon may have died between a write to the used ring and its mark.
        log.mark_used(0, used_bytes(self.size));
        self.log = log;
    }

    pub fn position(&self) -> Position {
        let taken = (0..self.size).filter(|head| self.is_taken[usize::from(*head)]);
        Position {
            next_available: self.next_available.0,
            unanswered: taken.chain(self.inherited.iter().copied()).collect(),
        }
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    fn slot(&self, index: Wrapping<u16>) -> usize {
        usize::from(index.0 % self.size)
    }

    fn available_at(&self, at: usize) -> Result<u16, Fault> {
        self.available.load(at).map(u16::from_le)
    }

    fn store_used(&self, at: usize, index: u16) -> Result<(), Fault> {
        self.used.store(at, index.to_le()).inspect(|()| self.log.mark_used(at, size_of::<u16>()))
    }

    pub fn has_request(&self) -> Result<bool, Fault> {
        let waiting = Wrapping(self.available_at(INDEX_AT)?) - self.next_available;
        require(waiting.0 <= self.size, "more requests wait than the ring holds")?;
        Ok(waiting.0 > 0 || !self.inherited.is_empty())
    }

    /// Asks the guest to kick at its next request. Returns whether one has already arrived.
    pub fn ask_for_kick(&self) -> Result<bool, Fault> {
        if self.has_event_index {
            self.store_used(used_entry_at(self.size.into()), self.next_available.0)?;
            fence(SeqCst);
        }
        self.has_request()
    }

    pub fn take(&mut self, memory: &Memory) -> Result<Option<Chain>, Fault> {
        if !self.has_request()? {
            return Ok(None);
        }
        let chain = match self.inherited.front() {
            Some(&head) => self.chain(memory, head).inspect(|_| _ = self.inherited.pop_front())?,
            None => {
                let chain = self.chain(
                    memory,
                    self.available_at(available_entry_at(self.slot(self.next_available)))?,
                )?;
                self.tracker.as_mut().map_or(Ok(()), |it| it.mark_taken(chain.head))?;
                self.next_available += 1;
                chain
            }
        };
        self.is_taken[usize::from(chain.head)] = true;
        Ok(Some(chain))
    }

    fn chain(&self, memory: &Memory, head: u16) -> Result<Chain, Fault> {
        require(
            self.is_taken.get(usize::from(head)) == Some(&false),
            "a request's first descriptor is in use, or not in the ring",
        )?;
        let (mut chain, mut index) = (Chain { head, ..Chain::default() }, head);
        // This is the address and the length of the indirect table, once the chain has entered one.
        let mut table: Option<(u64, u32)> = None;
        for _ in 0..=MAX_CHAIN {
            let (mut descriptor, at) =
                (Descriptor::new_zeroed(), size_of::<Descriptor>() * usize::from(index));
            match table {
                Some((address, len)) => {
                    require(
                        at + size_of::<Descriptor>() <= len as usize,
                        "a descriptor is not in its table",
                    )?;
                    memory.read(address.saturating_add(at as u64), descriptor.as_mut_bytes())?;
                }
                None => self.descriptors.slice()?.read_slice(descriptor.as_mut_bytes(), at)?,
            }
            let (address, len, flags) =
                (descriptor.address.get(), descriptor.len.get(), descriptor.flags.get());
            if flags & IS_TABLE != 0 {
                require(
                    table.replace((address, len)).is_none(),
                    "a table of descriptors holds another",
                )?;
                index = 0;
                continue;
            }
            if flags & IS_WRITABLE == 0 { &mut chain.readable } else { &mut chain.writable }
                .push(address, len);
            if flags & HAS_NEXT == 0 {
                return require(chain.writable.len() > 0, "a request has no room for its status")
                    .map(|()| chain);
            }
            index = descriptor.next.get();
        }
        Err(Fault::Invalid("a chain of descriptors does not end"))
    }

    /// Puts the request on the used ring, and returns whether the guest wants an interrupt. Its
    /// writable buffers may have changed from their byte `dirty_from` on.
    ///
    /// Every request ends here, so no other place has to log those buffers. One that is never
    /// answered is served again.
    pub fn answer(
        &mut self,
        chain: &Chain,
        dirty_from: usize,
        written_bytes: u32,
    ) -> Result<bool, Fault> {
        self.log.mark_buffers(&chain.writable, dirty_from);
        let (head, index) = (chain.head, self.next_used);
        let (element, at) =
            ([u32::from(head).to_le(), written_bytes.to_le()], used_entry_at(self.slot(index)));
        self.used.slice()?.write_slice(element.as_bytes(), at)?;
        self.log.mark_used(at, size_of_val(&element));
        self.tracker.as_ref().map_or(Ok(()), |it| it.mark_answering(head))?;
        self.next_used += 1;
        self.store_used(INDEX_AT, self.next_used.0)?;
        self.tracker.as_ref().map_or(Ok(()), |it| it.mark_answered(head, self.next_used.0))?;
        self.is_taken[usize::from(head)] = false;
        fence(SeqCst);
        Ok(match self.has_event_index {
            true => self.available_at(available_entry_at(self.size.into()))? == index.0,
            false => self.available_at(0)? & WANTS_NO_INTERRUPT == 0,
        })
    }
}
