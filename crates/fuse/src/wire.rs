//! The messages of FUSE 7.38 that a filesystem of one file needs.

use mica_block::{Block, Op};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const MAJOR_VERSION: u32 = 7;
const MINOR_VERSION: u32 = 38;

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

pub const DIRECTORY: u32 = 0o40000;
pub const REGULAR_FILE: u32 = 0o100000;

pub const ROOT: u64 = 1;
pub const FILE: u64 = 2;
pub const MAX_IO_BYTES: usize = 256 << 10;
/// How many asynchronous requests the kernel may have outstanding.
const MAX_BACKGROUND: u16 = 1024;

/// The headers that precede a write's data. Other requests are shorter, or their rest is unused.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    pub len: u32,
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    _caller: [u32; 4],
    /// The flags of an OPEN. In most requests, this and the next field are the file's handle.
    open_flags: u32,
    _handle: u32,
    pub offset: u64,
    /// A FALLOCATE has a 64-bit length here, and a READ or a WRITE a 32-bit one.
    length: [u8; 8],
    /// The flags of a FALLOCATE.
    pub mode: u32,
    _rest: [u32; 3],
}

impl Request {
    pub const BYTES: usize = size_of::<Self>();

    pub fn io_bytes(&self) -> usize {
        u32::read_from_prefix(&self.length).map_or(0, |(bytes, _)| bytes as usize)
    }

    /// Returns what the request asks of the disk. A read stops at the disk's end, as for any file.
    pub fn to_block_request(self, block: &dyn Block) -> Result<mica_block::Request, Errno> {
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        let (op, len) = match self.opcode {
            READ => {
                let to_end = block.size_bytes().saturating_sub(self.offset);
                (Op::Read, to_end.min(self.io_bytes().min(MAX_IO_BYTES) as u64))
            }
            WRITE => (Op::Write, self.payload_bytes() as u64),
            FALLOCATE if self.mode & zeroing.bits() != 0 => {
                (Op::Zero, u64::from_ne_bytes(self.length))
            }
            FSYNC => return Ok(mica_block::Request::FLUSH),
            _ => return Err(Errno::OPNOTSUPP),
        };
        Ok(mica_block::Request { op, offset: self.offset, len, flush: None })
    }

    pub fn opens_for_writing(&self) -> bool {
        self.opcode == OPEN && self.open_flags & rustix::fs::OFlags::RWMODE.bits() != 0
    }

    pub fn payload_bytes(&self) -> usize {
        if self.opcode == WRITE { self.io_bytes().min(MAX_IO_BYTES) } else { 0 }
    }
}

/// The mode and owner of a file that is the root of its mount. In a directory, they are all zeros.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Access {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// A SETATTR request. The kernel has already checked the caller's permissions.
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
    /// Returns `None` if the request would change the file's size. A truncation to its own size keeps
    /// the data, as in any file. One to 0 is refused, `O_TRUNC` included: whoever then writes only
    /// some pages may expect either zeros or the old data in the rest.
    pub fn apply(&self, old: Access, size_bytes: u64) -> Option<Access> {
        const MODE: u32 = 1;
        const UID: u32 = 1 << 1;
        const GID: u32 = 1 << 2;
        const SIZE: u32 = 1 << 3;
        let pick = |field: u32, new, old| if self.valid & field != 0 { new } else { old };
        (self.valid & SIZE == 0 || self.size == size_bytes).then(|| Access {
            mode: pick(MODE, self.mode & 0o777 | REGULAR_FILE, old.mode),
            uid: pick(UID, self.uid, old.uid),
            gid: pick(GID, self.gid, old.gid),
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

/// The notification that makes the kernel's own record of the file's size at least `size_bytes`.
/// FUSE has none for sizes alone, so this one stores the file's last byte in the page cache.
pub fn size_notification(size_bytes: u64) -> Vec<u8> {
    const NOTIFY_STORE: i32 = 4;
    let place = [FILE, size_bytes.saturating_sub(1)];
    let body = [place.as_bytes(), [1u32, 0].as_bytes(), &[0]].concat();
    let len = (size_of::<Reply>() + body.len()) as u32;
    [Reply { len, error: NOTIFY_STORE, unique: 0 }.as_bytes(), &body].concat()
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
        [MAJOR_VERSION, MINOR_VERSION, bytes, flags].as_bytes().to_vec(),
        [MAX_BACKGROUND, MAX_BACKGROUND].as_bytes().to_vec(),
        [bytes, 1].as_bytes().to_vec(),
        [(bytes / 4096) as u16, 0].as_bytes().to_vec(),
        vec![0; 32],
    ];
    parts.concat()
}

/// Without `KEEP_CACHE`, each open would drop the file's pages, even those that others have mapped.
pub fn opened(is_shared: bool) -> Vec<u8> {
    const DIRECT_IO: u32 = 1;
    const KEEP_CACHE: u32 = 1 << 1;
    const NO_FLUSH_AT_CLOSE: u32 = 1 << 5;
    const PARALLEL_WRITES: u32 = 1 << 6;
    let caching = if is_shared { KEEP_CACHE } else { DIRECT_IO | PARALLEL_WRITES };
    [0, 0, caching | NO_FLUSH_AT_CLOSE, 0].as_bytes().to_vec()
}

/// A loop device takes the block size as the granularity of its discards.
pub fn filesystem(size_bytes: u64) -> Vec<u8> {
    let counts = [size_bytes.div_ceil(4096), 0, 0, 1, 0];
    [counts.as_bytes(), [4096u32, 255, 4096, 0, 0, 0, 0, 0, 0, 0].as_bytes()].concat()
}
