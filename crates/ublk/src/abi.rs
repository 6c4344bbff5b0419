//! The kernel's interface, from `linux/ublk_cmd.h`.

use mica_block::{FlushKind, Op};
use rustix::ioctl::opcode::{read, read_write};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const GET_INFO: u32 = read::<Control>(b'u', 0x02);
pub const ADD: u32 = read_write::<Control>(b'u', 0x04);
pub const DELETE: u32 = read_write::<Control>(b'u', 0x05);
pub const START: u32 = read_write::<Control>(b'u', 0x06);
pub const STOP: u32 = read_write::<Control>(b'u', 0x07);
pub const SET_PARAMETERS: u32 = read_write::<Control>(b'u', 0x08);
pub const START_RECOVERY: u32 = read_write::<Control>(b'u', 0x10);
pub const END_RECOVERY: u32 = read_write::<Control>(b'u', 0x11);
pub const GET_FEATURES: u32 = read::<Control>(b'u', 0x13);
pub const DELETE_WITHOUT_WAITING: u32 = read::<Control>(b'u', 0x14);
pub const UPDATE_SIZE: u32 = read_write::<Control>(b'u', 0x15);
pub const FETCH: u32 = read_write::<IoCommand>(b'u', 0x20);
pub const COMMIT_AND_FETCH: u32 = read_write::<IoCommand>(b'u', 0x21);

const USER_RECOVERY: u64 = 1 << 3;
const USER_RECOVERY_REISSUE: u64 = 1 << 4;
const CMD_IOCTL_ENCODE: u64 = 1 << 6;
const USER_COPY: u64 = 1 << 7;
pub const FEATURES: u64 = USER_RECOVERY | USER_RECOVERY_REISSUE | CMD_IOCTL_ENCODE | USER_COPY;
/// The driver knows [`UPDATE_SIZE`]. Before Linux 6.16 it clears this flag in a new device.
pub const RESIZING: u64 = 1 << 10;
pub const STATE_DEAD: u16 = 0;
/// The descriptors of each queue are mapped as if it had this depth.
pub const MAX_DEPTH: usize = 4096;

const READ: u8 = 0;
const WRITE: u8 = 1;
const FLUSH: u8 = 2;
const DISCARD: u8 = 3;
const WRITE_ZEROES: u8 = 5;
const FUA: u32 = 1 << 13;

/// Returns the offset of a request's data in the character device.
pub fn data_at(queue_id: u16, tag: u16) -> u64 {
    const IO_BUFFER_OFFSET: u64 = 0x8000_0000;
    const QUEUE_SHIFT: u32 = 41;
    const TAG_SHIFT: u32 = 25;
    IO_BUFFER_OFFSET + (u64::from(queue_id) << QUEUE_SHIFT | u64::from(tag) << TAG_SHIFT)
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    pub device: u32,
    pub queue_id: u16,
    pub len: u16,
    pub address: u64,
    pub data: u64,
    pub _unused: u64,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Info {
    pub queues: u16,
    pub depth: u16,
    pub state: u16,
    pub _padding: u16,
    pub max_io_bytes: u32,
    pub id: u32,
    pub _server: [u32; 2],
    pub features: u64,
    /// The kernel stores this value without interpreting it.
    pub owner: u64,
    pub _rest: [u64; 3],
}

/// The basic parameters, and those of discards.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Parameters {
    len: u32,
    kinds: u32,
    attributes: u32,
    /// The base-2 logarithms of the logical and physical sector sizes, and of the optimal and
    /// minimal request sizes.
    shifts: [u8; 4],
    max_sectors: u32,
    chunk_sectors: u32,
    sectors: u64,
    boundary_mask: u64,
    discard_alignment: u32,
    discard_granularity: u32,
    max_discard_sectors: u32,
    max_zero_sectors: u32,
    max_discard_segments: u16,
    _padding: [u16; 3],
}

impl Parameters {
    pub fn new(size_bytes: u64, sector_bytes: u32, read_only: bool, max_io_bytes: u32) -> Self {
        const VOLATILE_CACHE_AND_FUA: u32 = 4 | 8;
        const BASIC_AND_DISCARD: u32 = 1 | 2;
        const GIB_SECTORS: u32 = 1 << 21;
        Self {
            len: size_of::<Self>() as u32,
            kinds: BASIC_AND_DISCARD,
            attributes: VOLATILE_CACHE_AND_FUA | u32::from(read_only),
            shifts: [sector_bytes.ilog2() as u8, 12, 12, 12],
            max_sectors: max_io_bytes / 512,
            chunk_sectors: 0,
            sectors: size_bytes / 512,
            boundary_mask: 0,
            discard_alignment: 0,
            discard_granularity: 4096,
            max_discard_sectors: GIB_SECTORS,
            max_zero_sectors: GIB_SECTORS,
            max_discard_segments: 1,
            _padding: [0; 3],
        }
    }
}

/// Completes the request that has `tag`, and fetches the next one.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct IoCommand {
    pub queue_id: u16,
    pub tag: u16,
    pub result: i32,
    pub buffer: u64,
}

#[derive(Clone, Copy, FromBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Request {
    operation: u32,
    sectors: u32,
    first_sector: u64,
    _buffer: u64,
}

impl Request {
    fn kind(&self) -> u8 {
        self.operation as u8
    }

    fn len(&self) -> u64 {
        u64::from(self.sectors) * 512
    }

    /// Returns `None` for an operation that mica does not support.
    pub fn to_block_request(self) -> Option<mica_block::Request> {
        let op = match self.kind() {
            READ => Op::Read,
            WRITE => Op::Write,
            FLUSH => return Some(mica_block::Request::FLUSH),
            DISCARD => Op::Discard,
            WRITE_ZEROES => Op::Zero,
            _ => return None,
        };
        let flush = (self.operation & FUA != 0).then_some(FlushKind::Fua);
        Some(mica_block::Request { op, offset: self.first_sector * 512, len: self.len(), flush })
    }

    pub fn data_bytes(&self) -> usize {
        if matches!(self.kind(), READ | WRITE) { self.len() as usize } else { 0 }
    }
}
