//! The virtio block device: its features, its configuration space and its requests.

use mica_block::{Block, FlushKind, Op, Request};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::memory::Memory;
use crate::ring::{Chain, EVENT_INDEX, INDIRECT_DESCRIPTORS};

/// A message has one byte for a queue's number.
pub const MAX_QUEUES: usize = 256;

// The feature bits.
const SEG_MAX: u64 = 1 << 2;
const READ_ONLY: u64 = 1 << 5;
const BLK_SIZE: u64 = 1 << 6;
pub const FLUSH: u64 = 1 << 9;
const TOPOLOGY: u64 = 1 << 10;
const MULTIQUEUE: u64 = 1 << 12;
const DISCARD: u64 = 1 << 13;
const WRITE_ZEROES: u64 = 1 << 14;
const VERSION_1: u64 = 1 << 32;

// The request types.
const T_IN: u32 = 0;
const T_OUT: u32 = 1;
const T_FLUSH: u32 = 4;
const T_GET_ID: u32 = 8;
const T_DISCARD: u32 = 11;
const T_WRITE_ZEROES: u32 = 13;

const SECTOR_BYTES: u64 = 512;
/// With its header and its status, a request of this many segments fits a VMM's default ring.
const MAX_SEGMENTS: u32 = 126;
const MAX_DATA_BYTES: usize = 1 << 31;
const MAX_ZEROED_SECTORS: u32 = 1 << 21;
const MAY_UNMAP: u32 = 1;
pub const HEADER_BYTES: usize = size_of::<Header>();

pub type Serial = [u8; 20];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Done,
    Failed,
    Unsupported,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    _reserved: U32,
    sector: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Zeroed {
    sector: U64,
    sectors: U32,
    flags: U32,
}

pub enum Command {
    /// The range lies within the disk, and the buffers within the guest's memory.
    Io(Request),
    Serial,
}

pub fn features(block: &dyn Block) -> u64 {
    let geometry = SEG_MAX | BLK_SIZE | TOPOLOGY;
    let rings = VERSION_1 | MULTIQUEUE | INDIRECT_DESCRIPTORS | EVENT_INDEX;
    let access = if block.is_read_only() { READ_ONLY } else { 0 };
    geometry | rings | access | FLUSH | DISCARD | WRITE_ZEROES
}

/// Returns `struct virtio_blk_config`, up to the fields for write-zeroes.
pub fn config(block: &dyn Block) -> [u8; 60] {
    let mut config = [0; 60];
    let mut put = |at: usize, field: &[u8]| config[at..][..field.len()].copy_from_slice(field);
    put(0, &(block.size_bytes() / SECTOR_BYTES).to_le_bytes());
    put(12, &MAX_SEGMENTS.to_le_bytes());
    put(20, &block.sector_bytes().to_le_bytes());
    // The physical sector size and the minimum I/O size are both one page.
    let sectors_in_a_page = 4096 / block.sector_bytes();
    put(24, &[sectors_in_a_page.ilog2() as u8, 0, sectors_in_a_page as u8, 0]);
    // The device has a write cache.
    put(32, &[1]);
    put(34, &(MAX_QUEUES as u16).to_le_bytes());
    // A discard and a write-zeroes have one range each. A discard is best aligned to a page.
    for (at, value) in [
        (36, MAX_ZEROED_SECTORS),
        (40, 1),
        (44, 8),
        (48, MAX_ZEROED_SECTORS),
        (52, 1),
        (56, MAY_UNMAP),
    ] {
        put(at, &value.to_le_bytes());
    }
    config
}

/// Uses the name as the serial number. A long name is cut and ends in its hash, to stay unique.
pub fn serial(name: &str) -> Serial {
    let mut serial = Serial::default();
    let text = match name.len() <= serial.len() {
        true => name.into(),
        false => format!("{name:.11}-{:.8}", blake3::hash(name.as_bytes()).to_hex().as_str()),
    };
    serial.iter_mut().zip(text.bytes()).for_each(|(into, byte)| *into = byte);
    serial
}

impl Command {
    /// With `writes_through`, every change is flushed before it completes.
    pub fn parse(
        chain: &Chain,
        memory: &Memory,
        block: &dyn Block,
        writes_through: bool,
    ) -> Result<Self, Status> {
        let check = |holds: bool| if holds { Ok(()) } else { Err(Status::Failed) };
        let Chain { readable, writable, .. } = chain;
        check(
            readable.len().max(writable.len()) <= MAX_DATA_BYTES
                && readable.are_within(memory)
                && writable.are_within(memory),
        )?;
        let mut header = Header::new_zeroed();
        check(readable.read(memory, 0, header.as_mut_bytes()).is_ok())?;
        let (given, wanted) = (readable.len() - HEADER_BYTES, writable.len() - 1);
        let io = |op, sector: U64, len: u64| {
            let offset = sector.get().saturating_mul(SECTOR_BYTES);
            check(
                len.is_multiple_of(SECTOR_BYTES)
                    && offset.saturating_add(len) <= block.size_bytes(),
            )?;
            Ok(Self::Io(Request {
                op,
                offset,
                len,
                flush: writes_through.then_some(FlushKind::Full),
            }))
        };
        match header.kind.get() {
            T_IN => check(given == 0).and(io(Op::Read, header.sector, wanted as u64)),
            T_OUT => check(wanted == 0).and(io(Op::Write, header.sector, given as u64)),
            T_FLUSH => Ok(Self::Io(Request::FLUSH)),
            T_GET_ID => Ok(Self::Serial),
            kind @ (T_DISCARD | T_WRITE_ZEROES) => {
                let (op, known_flags) =
                    if kind == T_DISCARD { (Op::Discard, 0) } else { (Op::Zero, MAY_UNMAP) };
                let mut zeroed = Zeroed::new_zeroed();
                check(readable.read(memory, HEADER_BYTES, zeroed.as_mut_bytes()).is_ok())?;
                if given != size_of::<Zeroed>() || zeroed.flags.get() & !known_flags != 0 {
                    return Err(Status::Unsupported);
                }
                io(op, zeroed.sector, u64::from(zeroed.sectors.get()) * SECTOR_BYTES)
            }
            _ => Err(Status::Unsupported),
        }
    }
}
