//! The file that becomes the filesystem, and the allocation of its blocks.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use mkext4::spec::{Extent, ExtentHeader, ExtentIdx, Inode, iflags};
use mkext4::{Meta, csum};
use rustix::fs::FileType;

use super::geometry::{BLOCK, BLOCK_BYTES, GROUP_BLOCKS, Geometry, INODE_BYTES};
use crate::Error;
use crate::tree::Refusal;

/// Every filesystem gets this UUID, so that the metadata checksums of equal trees are equal.
pub const UUID: [u8; 16] = 0x6d696361_726f_4f74_a673_5f6578743401_u128.to_be_bytes();
/// The fields of an inode beyond its first 128 bytes.
pub const EXTRA_INODE_BYTES: u16 = 32;
const EXTENTS_IN_INODE: usize = 4;
const SECTORS_PER_BLOCK: u64 = BLOCK_BYTES / 512;

/// Why the filesystem cannot be written.
pub enum Fault {
    Full,
    /// ext4 cannot hold the file that is being written.
    Refused(Refusal),
    Other(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Blocks are handed out in rising order and never freed, so the used part of a group is its start.
pub struct Volume {
    pub file: File,
    pub geometry: Geometry,
    /// No block from here on has been allocated.
    next_block: u64,
}

/// The seed of all checksums.
pub fn seed() -> u32 {
    csum::fs_seed(&UUID)
}

/// The seed of the checksums of the blocks that belong to an inode.
pub fn inode_seed(number: u32) -> u32 {
    csum::inode_seed(seed(), number, 0)
}

/// All of the inode's timestamps are set to the time of modification.
pub fn new_inode(file_type: FileType, meta: Meta, links: u32) -> Inode {
    let seconds = meta.mtime.0.clamp(i32::MIN.into(), 3 << 32);
    let (time, extra) = Inode::encode_timestamp(seconds, meta.mtime.1);
    Inode {
        mode: file_type.as_raw_mode() as u16 | meta.mode,
        uid: meta.uid,
        gid: meta.gid,
        links_count: links as u16,
        extra_isize: EXTRA_INODE_BYTES,
        atime: time,
        atime_extra: extra,
        ctime: time,
        ctime_extra: extra,
        mtime: time,
        mtime_extra: extra,
        crtime: time,
        crtime_extra: extra,
        ..Default::default()
    }
}

/// Overwrites the bytes from `at` on.
pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..][..value.len()].copy_from_slice(value);
}

impl Volume {
    /// `file` holds only zeros.
    pub fn new(file: File, geometry: Geometry) -> Self {
        Self { file, geometry, next_block: 0 }
    }

    /// The blocks of the group that have not been allocated.
    pub fn free(&self, group: u64) -> Range<u64> {
        let data = self.geometry.data(group);
        self.next_block.clamp(data.start, data.end)..data.end
    }

    /// Allocates up to `wanted` adjacent blocks, and at least one.
    fn allocate(&mut self, wanted: u64) -> Result<Range<u64>, Fault> {
        let groups = self.next_block / GROUP_BLOCKS..self.geometry.groups;
        let free = groups.map(|group| self.free(group)).find(|free| !free.is_empty());
        let free = free.ok_or(Fault::Full)?;
        self.next_block = free.end.min(free.start + wanted);
        Ok(free.start..self.next_block)
    }

    /// Allocates a block that the inode owns besides its content.
    pub fn allocate_for(&mut self, inode: &mut Inode) -> Result<u64, Fault> {
        inode.blocks += SECTORS_PER_BLOCK;
        Ok(self.allocate(1)?.start)
    }

    pub fn write(&self, block: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.write_at(block * BLOCK_BYTES, bytes)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), Fault> {
        Ok(self.file.write_all_at(bytes, offset).map_err(Error::spooling)?)
    }

    pub fn write_inode(&self, number: u32, mut inode: Inode) -> Result<(), Fault> {
        let mut bytes = [0; INODE_BYTES as usize];
        inode.encode(&mut bytes);
        inode.checksum = csum::inode(seed(), number, 0, &bytes);
        inode.encode(&mut bytes);
        self.write_at(self.geometry.inode_offset(number), &bytes)
    }

    /// Allocates a file's `blocks` and adds them to its `extents`. They start with `bytes`.
    pub fn append(
        &mut self,
        extents: &mut Vec<Extent>,
        mut blocks: Range<u64>,
        mut bytes: &[u8],
    ) -> Result<(), Fault> {
        while !blocks.is_empty() {
            let Range { start, end } = self.allocate(blocks.end - blocks.start)?;
            let (now, later) = bytes.split_at(bytes.len().min((end - start) as usize * BLOCK));
            self.write(start, now)?;
            // No extent outgrows its length field, since the next group's metadata ends it.
            let (logical, raw_len) = (blocks.start as u32, (end - start) as u16);
            match extents.last_mut() {
                Some(last)
                    if last.logical + last.len() == logical
                        && last.start + u64::from(last.len()) == start =>
                {
                    last.raw_len += raw_len
                }
                _ => extents.push(Extent { logical, raw_len, start }),
            }
            (blocks.start, bytes) = (blocks.start + end - start, later);
        }
        Ok(())
    }

    /// Gives the inode `bytes` as its whole content.
    pub fn store(&mut self, number: u32, inode: &mut Inode, bytes: &[u8]) -> Result<(), Fault> {
        let mut extents = Vec::new();
        inode.size = bytes.len() as u64;
        self.append(&mut extents, 0..inode.size.div_ceil(BLOCK_BYTES), bytes)?;
        self.map(number, inode, &extents)
    }

    /// Gives the inode its extent tree, which is built from the leaves up.
    pub fn map(&mut self, number: u32, inode: &mut Inode, extents: &[Extent]) -> Result<(), Fault> {
        let (mut level, mut depth) = (Vec::new(), 0);
        for extent in extents {
            inode.blocks += u64::from(extent.len()) * SECTORS_PER_BLOCK;
            level.push(TreeEntry::new(extent.logical, |bytes| extent.encode(bytes)));
        }
        while level.len() > EXTENTS_IN_INODE {
            for children in std::mem::take(&mut level).chunks(ExtentIdx::node_capacity(BLOCK)) {
                let (leaf, mut node) = (self.allocate_for(inode)?, [0; BLOCK]);
                encode_node(&mut node, depth, children);
                let checksum = csum::extent_block(inode_seed(number), &node);
                put(&mut node, BLOCK - 4, &checksum.to_le_bytes());
                self.write(leaf, &node)?;
                let index = ExtentIdx { logical: children[0].logical, leaf };
                level.push(TreeEntry::new(index.logical, |bytes| index.encode(bytes)));
            }
            depth += 1;
        }
        inode.flags |= iflags::EXTENTS;
        encode_node(&mut inode.block, depth, &level);
        Ok(())
    }
}

/// An encoded extent, or an encoded pointer to a node of the level below.
struct TreeEntry {
    /// The first block of the file that it covers.
    logical: u32,
    bytes: [u8; ExtentHeader::ENTRY_LEN],
}

impl TreeEntry {
    fn new(logical: u32, encode: impl FnOnce(&mut [u8])) -> Self {
        let mut bytes = [0; ExtentHeader::ENTRY_LEN];
        encode(&mut bytes);
        Self { logical, bytes }
    }
}

fn encode_node(node: &mut [u8], depth: u16, entries: &[TreeEntry]) {
    let max = ((node.len() - ExtentHeader::LEN) / ExtentHeader::ENTRY_LEN) as u16;
    ExtentHeader { entries: entries.len() as u16, max, depth, generation: 0 }.encode(node);
    for (index, entry) in entries.iter().enumerate() {
        put(node, ExtentHeader::LEN + index * ExtentHeader::ENTRY_LEN, &entry.bytes);
    }
}
