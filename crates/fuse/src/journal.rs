//! The requests that were read from the kernel but not answered, in memory that outlives the daemon.
//!
//! The kernel hands out each request once, so it is read straight into that memory, the inbox. A
//! deferred request moves on to a numbered slot. A request is marked as done before it is answered,
//! because an answered write must never be repeated: a later one may have replaced it.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use memmap2::{MmapMut, MmapOptions};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::wire::{Access, MAX_IO_BYTES, NewAttributes, Request};

pub const SLOTS: usize = 1024;
const INBOX_BYTES: usize = MAX_IO_BYTES + 8192;
/// This offset puts a write's data on a page boundary.
const REQUEST_AT: usize = 4096 - Request::BYTES;
const ACCESS_AT: usize = 64;
const OPENS_AT: usize = 128;
const SHARED_AT: usize = 192;
const SLOT_BYTES: usize = 128;
const PAYLOADS_AT: usize = INBOX_BYTES + SLOTS * SLOT_BYTES;
const DONE: u32 = 1 << 31;

pub type Outcome = Result<(), Errno>;

pub struct Unanswered {
    /// This is `None` for the request in the inbox.
    pub slot: Option<usize>,
    pub request: Request,
    pub payload: Vec<u8>,
    /// This is set if the request is done. It may even have been answered.
    pub outcome: Option<Outcome>,
}

/// A deferred request. A slot is free if `request.len` is 0.
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Slot {
    request: Request,
    mark: u32,
    _padding: u32,
}

fn mark(outcome: Outcome) -> u32 {
    DONE | outcome.err().map_or(0, |errno| errno.raw_os_error() as u32)
}

fn decode_mark(mark: u32) -> Option<Outcome> {
    match mark {
        DONE => Some(Ok(())),
        _ if mark > DONE => Some(Err(Errno::from_raw_os_error((mark - DONE) as i32))),
        _ => None,
    }
}

/// Holds the current request. Its first word says whether that is done, and with what outcome.
pub struct Inbox(MmapMut);

impl Inbox {
    /// Reads the next request, and returns whether there was one.
    pub fn receive(&mut self, connection: BorrowedFd) -> Result<bool, Errno> {
        match rustix::io::read(connection, &mut self.0[REQUEST_AT..]) {
            Ok(_) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => Ok(false),
            Err(errno) => Err(errno),
        }
    }

    pub fn request(&self) -> Request {
        Request::read_from_prefix(&self.0[REQUEST_AT..]).map(|(it, _)| it).unwrap_or_default()
    }

    pub fn payload(&self) -> &[u8] {
        &self.0[REQUEST_AT + Request::BYTES..][..self.request().payload_bytes()]
    }

    pub fn new_attributes(&self) -> Option<NewAttributes> {
        NewAttributes::read_from_prefix(&self.0[REQUEST_AT..]).map(|(it, _)| it).ok()
    }

    /// The file's mode and owner are kept here because they must outlive the daemon too.
    pub fn access(&self) -> Access {
        Access::read_from_prefix(&self.0[ACCESS_AT..]).map(|(it, _)| it).unwrap_or_default()
    }

    pub fn set_access(&mut self, access: Access) {
        self.0[ACCESS_AT..][..size_of::<Access>()].copy_from_slice(access.as_bytes());
    }

    /// Whether the file never changes, and is read through the page cache.
    pub fn is_shared(&self) -> bool {
        self.0[SHARED_AT] != 0
    }

    pub fn set_shared(&mut self) {
        self.0[SHARED_AT] = 1;
    }

    /// Returns how many times the file is open, through any mount.
    pub fn opens(&self) -> u32 {
        self.counted()[0]
    }

    /// Returns the number of opens, and the id of the request that last changed it.
    fn counted(&self) -> [u32; 2] {
        <[u32; 2]>::read_from_prefix(&self.0[OPENS_AT..]).map(|(it, _)| it).unwrap_or_default()
    }

    /// Counts the current request only once, even if a second process serves it again.
    pub fn count_open(&mut self, change: i32) {
        let ([opens, last], request) = (self.counted(), self.request().unique as u32);
        if request != last {
            let both: u64 = zerocopy::transmute!([opens.saturating_add_signed(change), request]);
            self.0[OPENS_AT..][..8].copy_from_slice(&both.to_ne_bytes());
            compiler_fence(SeqCst);
        }
    }

    pub fn mark_done(&mut self, outcome: Outcome) {
        self.store(0, mark(outcome));
    }

    pub fn clear(&mut self) {
        self.store(REQUEST_AT, 0);
        self.store(0, 0);
    }

    /// Stores one word in program order. That is enough ordering to survive a killed process.
    fn store(&mut self, at: usize, word: u32) {
        compiler_fence(SeqCst);
        self.0[at..at + 4].copy_from_slice(&word.to_ne_bytes());
        compiler_fence(SeqCst);
    }
}

pub struct Journal(File);

impl Journal {
    pub fn open(file: File) -> io::Result<(Self, Inbox)> {
        file.set_len((PAYLOADS_AT + SLOTS * MAX_IO_BYTES) as u64)?;
        // SAFETY: the file is never made shorter, and only the daemon that holds the root uses it.
        #[expect(unsafe_code)]
        let map = unsafe { MmapOptions::new().len(INBOX_BYTES).populate().map_mut(&file)? };
        // The kernel fails a request if it needs a page fault to deliver it to a dying process.
        let _ = map.lock();
        Ok((Self(file), Inbox(map)))
    }

    /// Returns the requests that the previous process left unanswered.
    pub fn unanswered(&self, inbox: &Inbox) -> io::Result<Vec<Unanswered>> {
        let mut table = vec![0; SLOTS * SLOT_BYTES];
        self.0.read_exact_at(&mut table, INBOX_BYTES as u64)?;
        let mut found = Vec::new();
        for (number, bytes) in table.chunks(SLOT_BYTES).enumerate() {
            let Slot { request, mark, .. } =
                Slot::read_from_prefix(bytes).map(|(slot, _)| slot).unwrap_or_default();
            if request.len > 0 {
                let mut payload = vec![0; request.payload_bytes()];
                self.0.read_exact_at(&mut payload, payload_at(number))?;
                let outcome = decode_mark(mark);
                found.push(Unanswered { slot: Some(number), request, payload, outcome });
            }
        }
        let request = inbox.request();
        if request.len > 0 && found.iter().all(|other| other.request.unique != request.unique) {
            let outcome = decode_mark(u32::read_from_prefix(&inbox.0).map_or(0, |(mark, _)| mark));
            let payload = inbox.payload().into();
            found.push(Unanswered { slot: None, request, payload, outcome });
        }
        Ok(found)
    }

    pub fn save(&self, slot: usize, request: Request, payload: &[u8]) -> io::Result<()> {
        if !payload.is_empty() {
            self.0.write_all_at(payload, payload_at(slot))?;
        }
        self.write(slot, &Slot { request, ..Slot::default() })
    }

    pub fn mark_done(&self, slot: usize, request: Request, outcome: Outcome) -> io::Result<()> {
        self.write(slot, &Slot { request, mark: mark(outcome), _padding: 0 })
    }

    pub fn free(&self, slot: usize, request: Request) {
        let _ = self.write(slot, &Slot::default());
        if request.payload_bytes() > 0 {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.0, hole, payload_at(slot), MAX_IO_BYTES as u64);
        }
    }

    /// A slot lies within one page, so it is written whole or not at all.
    fn write(&self, number: usize, slot: &Slot) -> io::Result<()> {
        self.0.write_all_at(slot.as_bytes(), (INBOX_BYTES + number * SLOT_BYTES) as u64)
    }
}

fn payload_at(slot: usize) -> u64 {
    (PAYLOADS_AT + slot * MAX_IO_BYTES) as u64
}
