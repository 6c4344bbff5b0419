//! The messages of FUSE 7.38 that a filesystem of one file needs.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const FSYNC: u32 = 20;
pub const INIT: u32 = 26;
pub const DESTROY: u32 = 38;
pub const BATCH_FORGET: u32 = 42;
pub const FALLOCATE: u32 = 43;

pub const ROOT: u64 = 1;
pub const FILE: u64 = 2;
pub const MAX_IO_BYTES: usize = 256 << 10;
/// How many requests the kernel may have outstanding without anyone waiting in it.
const MAX_BACKGROUND: u16 = 1024;

/// What comes before a write's data. Other requests are shorter, or their rest does not matter.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    pub len: u32,
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    _caller: [u32; 4],
    /// In an INIT: the kernel's major and minor version.
    _handle: u64,
    pub offset: u64,
    /// In a READ or a WRITE, only the half that comes first.
    length: [u8; 8],
    /// Of a FALLOCATE.
    pub mode: u32,
    _rest: [u32; 3],
}

impl Request {
    pub const BYTES: usize = size_of::<Self>();

    pub fn io_bytes(&self) -> usize {
        u32::read_from_prefix(&self.length).map_or(0, |(bytes, _)| bytes as usize)
    }

    pub fn range_bytes(&self) -> u64 {
        u64::from_ne_bytes(self.length)
    }

    pub fn payload_bytes(&self) -> usize {
        if self.opcode == WRITE { self.io_bytes().min(MAX_IO_BYTES) } else { 0 }
    }
}

/// Of a file that is the top of its mount. Otherwise all zeros.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Access {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// A SETATTR, whose rights the kernel has checked.
#[derive(FromBytes)]
#[repr(C)]
pub struct NewAttributes {
    _header: [u64; 5],
    valid: u32,
    _handle: [u32; 3],
    size: u64,
    _times: [u32; 11],
    mode: u32,
    _unused: u32,
    uid: u32,
    gid: u32,
    _rest: u32,
}

impl NewAttributes {
    /// `None` if it would change the size.
    pub fn apply(&self, old: Access, size_bytes: u64) -> Option<Access> {
        let pick = |bit: u32, new, old| if self.valid & 1 << bit != 0 { new } else { old };
        (self.valid & 1 << 3 == 0 || self.size == size_bytes).then(|| Access {
            mode: pick(0, self.mode & 0o777 | 0o100000, old.mode),
            uid: pick(1, self.uid, old.uid),
            gid: pick(2, self.gid, old.gid),
        })
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    pub len: u32,
    pub error: i32,
    pub unique: u64,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attributes {
    pub inode: u64,
    pub size: u64,
    pub blocks: u64,
    pub times: [u32; 9],
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    pub block_bytes: u32,
    pub flags: u32,
}

/// Attributes are never cached, so the kernel sees a new size as soon as it asks.
pub fn attributes(attributes: &Attributes) -> Vec<u8> {
    [&[0; 16], attributes.as_bytes()].concat()
}

pub fn entry(attributes: &Attributes) -> Vec<u8> {
    let (generation, name_valid_s) = (0, u64::from(u32::MAX));
    [[attributes.inode, generation, name_valid_s, 0, 0].as_bytes(), attributes.as_bytes()].concat()
}

pub fn init() -> Vec<u8> {
    const ASYNC_READ: u32 = 1;
    const BIG_WRITES: u32 = 1 << 5;
    const ASYNC_DIRECT_IO: u32 = 1 << 15;
    const MAX_PAGES: u32 = 1 << 22;
    let (bytes, flags) =
        (MAX_IO_BYTES as u32, ASYNC_READ | BIG_WRITES | ASYNC_DIRECT_IO | MAX_PAGES);
    let parts = [
        [7, 38, bytes, flags].as_bytes().to_vec(),
        [MAX_BACKGROUND, MAX_BACKGROUND].as_bytes().to_vec(),
        [bytes, 1].as_bytes().to_vec(),
        [(bytes / 4096) as u16, 0].as_bytes().to_vec(),
        vec![0; 32],
    ];
    parts.concat()
}

pub fn opened() -> Vec<u8> {
    const DIRECT_IO: u32 = 1;
    const NO_FLUSH_AT_CLOSE: u32 = 1 << 5;
    const PARALLEL_WRITES: u32 = 1 << 6;
    [0, 0, DIRECT_IO | NO_FLUSH_AT_CLOSE | PARALLEL_WRITES, 0].as_bytes().to_vec()
}

/// A loop device takes the block size as the granularity of its discards.
pub fn filesystem(size_bytes: u64) -> Vec<u8> {
    let counts = [size_bytes.div_ceil(4096), 0, 0, 1, 0];
    [counts.as_bytes(), [4096u32, 255, 4096, 0, 0, 0, 0, 0, 0, 0].as_bytes()].concat()
}
