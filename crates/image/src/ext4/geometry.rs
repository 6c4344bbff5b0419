//! Where the fixed structures of an ext4 filesystem lie.
//!
//! Each block group starts with its own metadata: in some groups a copy of the superblock and of the
//! group descriptors, then two bitmaps and the inode table. The kernel can work out the bitmap of
//! such a group, so nothing is written for a group that holds no files.

use std::ops::Range;

pub const BLOCK: usize = 4096;
pub const BLOCK_BYTES: u64 = BLOCK as u64;
pub const GROUP_BLOCKS: u64 = 8 * BLOCK_BYTES;
pub const INODE_BYTES: u64 = 256;
/// The size of a group descriptor with the `64bit` feature.
pub const DESCRIPTOR_BYTES: u64 = 64;
/// How many block numbers an indirect block holds.
pub const POINTERS: u64 = BLOCK_BYTES / 4;
const MIN_BLOCKS: u64 = 4096;
/// `mke2fs` leaves room for the descriptors of a filesystem that is this many times as large.
const GROWTH: u64 = 1024;

pub struct Geometry {
    pub blocks: u64,
    pub groups: u64,
    pub inodes_per_group: u64,
    pub descriptor_blocks: u64,
    /// The blocks after the descriptors that are kept for growing. The resize inode owns them.
    pub reserved_blocks: u64,
}

impl Geometry {
    /// Returns `None` if the size is too small for a filesystem with that many inodes.
    pub fn new(size_bytes: u64, inodes: u64) -> Option<Self> {
        let blocks = Some(size_bytes / BLOCK_BYTES).filter(|&blocks| blocks >= MIN_BLOCKS)?;
        let groups = blocks.div_ceil(GROUP_BLOCKS);
        let descriptor_blocks_for =
            |blocks: u64| (blocks.div_ceil(GROUP_BLOCKS) * DESCRIPTOR_BYTES).div_ceil(BLOCK_BYTES);
        let descriptor_blocks = descriptor_blocks_for(blocks);
        let grown = descriptor_blocks_for((blocks * GROWTH).min(u32::MAX.into()));
        let geometry = Self {
            blocks,
            groups,
            inodes_per_group: inodes.div_ceil(groups).next_multiple_of(BLOCK_BYTES / INODE_BYTES),
            descriptor_blocks,
            reserved_blocks: (grown - descriptor_blocks).min(POINTERS),
        };
        if geometry.data(groups - 1).is_empty() {
            // The last group could not hold its own metadata, so it stays unused.
            return Self::new((groups - 1) * GROUP_BLOCKS * BLOCK_BYTES, inodes);
        }
        (geometry.inodes_per_group <= GROUP_BLOCKS).then_some(geometry)
    }

    /// The groups that start with a superblock. The first has the primary one.
    pub fn superblock_groups(&self) -> impl Iterator<Item = u64> + use<> {
        (0..self.groups).filter(|&group| has_superblock(group))
    }

    /// The inode bitmap and the inode table follow this block.
    pub fn block_bitmap(&self, group: u64) -> u64 {
        let copies = 1 + self.descriptor_blocks + self.reserved_blocks;
        group * GROUP_BLOCKS + if has_superblock(group) { copies } else { 0 }
    }

    pub fn inode_bitmap(&self, group: u64) -> u64 {
        self.block_bitmap(group) + 1
    }

    pub fn inode_table(&self, group: u64) -> u64 {
        self.block_bitmap(group) + 2
    }

    /// The blocks of the group that files can use.
    pub fn data(&self, group: u64) -> Range<u64> {
        let start = self.inode_table(group) + self.inodes_per_group * INODE_BYTES / BLOCK_BYTES;
        start..((group + 1) * GROUP_BLOCKS).min(self.blocks)
    }

    /// Returns the inode's offset in bytes. Inodes are numbered from 1.
    pub fn inode_offset(&self, number: u32) -> u64 {
        let index = u64::from(number - 1);
        self.inode_table(index / self.inodes_per_group) * BLOCK_BYTES
            + index % self.inodes_per_group * INODE_BYTES
    }

    /// The size of the journal, as `mke2fs` chooses it.
    pub fn journal_blocks(&self) -> u64 {
        match (self.blocks * BLOCK_BYTES) >> 20 {
            ..128 => 1024,
            128..1024 => 4096,
            1024..2048 => 8192,
            2048..16384 => 16384,
            _ => (1 << (self.blocks / 128).ilog2()).min(262_144),
        }
    }
}

/// With `sparse_super`, these are group 0 and the powers of 3, 5 and 7.
fn has_superblock(group: u64) -> bool {
    group == 0 || [3u64, 5, 7].iter().any(|&base| base.pow(group.ilog(base)) == group)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_group_is_dropped_only_if_its_metadata_does_not_fit() {
        let blocks = |mib: u64| Geometry::new(mib << 20, mib * 64).map(|it| it.blocks / 256);
        assert_eq!([15, 16, 129, 140].map(blocks), [None, Some(16), Some(128), Some(140)]);
        assert!(Geometry::new(128 << 20, 32769).is_none());
    }

    #[test]
    fn backups_are_in_the_powers_of_3_5_and_7() {
        let groups: Vec<_> = Geometry::new(8 << 30, 1).unwrap().superblock_groups().collect();
        assert_eq!(groups, [0, 1, 3, 5, 7, 9, 25, 27, 49]);
    }
}
