//! What a filesystem has besides its files: the journal, the resize inode, the bitmaps, the group
//! descriptors and the superblock.

use mkext4::dirhash::seed_from_uuid;
use mkext4::spec::{
    FIRST_INO, GroupDesc, Inode, JBD2_MAGIC, JOURNAL_INO, SB_MAGIC, Superblock, bg_flags, compat,
    incompat, ro_compat,
};
use mkext4::{Meta, csum};
use rustix::fs::FileType;

use super::directory::HALF_MD4;
use super::geometry::{
    BLOCK, BLOCK_BYTES, DESCRIPTOR_BYTES, GROUP_BLOCKS, Geometry, INODE_BYTES, POINTERS,
};
use super::volume::{EXTRA_INODE_BYTES, Fault, UUID, Volume, new_inode, put, seed};
use crate::tree::EPOCH;

const RESIZE_INO: u32 = 7;
const COMPAT_RESIZE_INODE: u32 = 0x10;
/// An inode without extents has this many direct pointers, then an indirect and a doubly indirect one.
const DIRECT_POINTERS: u64 = 12;
const SUPERBLOCK_OFFSET: u64 = 1024;

fn system_file() -> Inode {
    new_inode(FileType::RegularFile, Meta::new(0o600, 0, 0, (EPOCH, 0)), 1)
}

/// Writes an empty journal, and returns its inode.
pub fn write_journal(volume: &mut Volume) -> Result<Inode, Fault> {
    let (blocks, mut header) = (volume.geometry.journal_blocks(), [0; BLOCK]);
    let (version_2, first_block, sequence, users) = (4, 1, 1, 1u32);
    let fields = [JBD2_MAGIC, version_2, 0, BLOCK as u32, blocks as u32, first_block, sequence];
    put(&mut header, 0, &fields.map(u32::to_be_bytes).concat());
    put(&mut header, 0x30, &UUID);
    put(&mut header, 0x40, &users.to_be_bytes());
    let (mut inode, mut extents) = (Inode { size: blocks * BLOCK_BYTES, ..system_file() }, vec![]);
    volume.append(&mut extents, 0..blocks, &header)?;
    volume.map(JOURNAL_INO, &mut inode, &extents)?;
    volume.write_inode(JOURNAL_INO, inode.clone())?;
    Ok(inode)
}

/// The resize inode's doubly indirect block lists the reserved blocks, and each of those its
/// backups.
pub fn write_resize_inode(volume: &mut Volume) -> Result<(), Fault> {
    let size = (DIRECT_POINTERS + POINTERS + POINTERS * POINTERS) * BLOCK_BYTES;
    let (mut inode, mut list) = (Inode { size, ..system_file() }, [0; BLOCK]);
    let list_block = volume.allocate_for(&mut inode)?;
    put(&mut inode.block, (DIRECT_POINTERS as usize + 1) * 4, &(list_block as u32).to_le_bytes());
    let Geometry { descriptor_blocks, reserved_blocks, .. } = volume.geometry;
    let groups: Vec<_> = volume.geometry.superblock_groups().collect();
    for index in descriptor_blocks..descriptor_blocks + reserved_blocks {
        let in_group = |group: &u64| ((group * GROUP_BLOCKS + 1 + index) as u32).to_le_bytes();
        put(&mut list, (index % POINTERS) as usize * 4, &in_group(&0));
        volume.write(1 + index, &groups[1..].iter().flat_map(in_group).collect::<Vec<_>>())?;
        inode.blocks += groups.len() as u64 * BLOCK_BYTES / 512;
    }
    volume.write(list_block, &list)?;
    volume.write_inode(RESIZE_INO, inode)
}

/// Writes what describes the groups, once all blocks are allocated. The inodes up to `last_inode`
/// are in use, and `folders` has the numbers of those that are folders.
pub fn finish(
    volume: &Volume,
    journal: &Inode,
    last_inode: u32,
    folders: impl Iterator<Item = u32>,
) -> Result<(), Fault> {
    let Geometry { groups, inodes_per_group, .. } = volume.geometry;
    let mut folders_in = vec![0; groups as usize];
    folders.for_each(|number| folders_in[(number - 1) as usize / inodes_per_group as usize] += 1);
    let mut table = Vec::new();
    for (group, folders) in (0..groups).zip(folders_in) {
        let inodes = u64::from(last_inode).saturating_sub(group * inodes_per_group);
        table.extend(describe_group(volume, group, inodes.min(inodes_per_group), folders)?);
    }
    let mut superblock = superblock(volume, journal, last_inode);
    for group in volume.geometry.superblock_groups() {
        let mut bytes = [0; Superblock::LEN];
        superblock.block_group_nr = group as u16;
        superblock.encode(&mut bytes);
        superblock.checksum = csum::superblock(&bytes);
        superblock.encode(&mut bytes);
        let start = group * GROUP_BLOCKS;
        volume.write_at((start * BLOCK_BYTES).max(SUPERBLOCK_OFFSET), &bytes)?;
        volume.write(start + 1, &table)?;
    }
    Ok(())
}

/// Writes the group's bitmaps if the kernel cannot work them out, and returns its descriptor.
fn describe_group(
    volume: &Volume,
    group: u64,
    inodes: u64,
    folders: u32,
) -> Result<[u8; DESCRIPTOR_BYTES as usize], Fault> {
    let (geometry, free, start) = (&volume.geometry, volume.free(group), group * GROUP_BLOCKS);
    let free_inodes = (geometry.inodes_per_group - inodes) as u32;
    let mut descriptor = GroupDesc {
        block_bitmap: geometry.block_bitmap(group),
        inode_bitmap: geometry.inode_bitmap(group),
        inode_table: geometry.inode_table(group),
        free_blocks_count: (free.end - free.start) as u32,
        free_inodes_count: free_inodes,
        itable_unused: free_inodes,
        used_dirs_count: folders,
        flags: bg_flags::INODE_ZEROED,
        ..GroupDesc::default()
    };
    if inodes == 0 {
        descriptor.flags |= bg_flags::INODE_UNINIT;
    } else {
        let bitmap = bitmap(inodes..geometry.inodes_per_group);
        let covered = &bitmap[..geometry.inodes_per_group as usize / 8];
        descriptor.inode_bitmap_csum = csum::crc32c_raw(seed(), covered);
        volume.write(descriptor.inode_bitmap, &bitmap)?;
    }
    // ext4 requires a real bitmap in the last group.
    if inodes == 0 && free == geometry.data(group) && group + 1 < geometry.groups {
        descriptor.flags |= bg_flags::BLOCK_UNINIT;
    } else {
        let bitmap = bitmap(free.start - start..free.end - start);
        descriptor.block_bitmap_csum = csum::crc32c_raw(seed(), &bitmap);
        volume.write(descriptor.block_bitmap, &bitmap)?;
    }
    // Below 16 TiB, only the checksums have bits in the descriptor's second half.
    let mut bytes = [0; DESCRIPTOR_BYTES as usize];
    descriptor.encode32(&mut bytes);
    put(&mut bytes, 0x38, &descriptor.block_bitmap_csum.to_le_bytes()[2..]);
    put(&mut bytes, 0x3a, &descriptor.inode_bitmap_csum.to_le_bytes()[2..]);
    let group_seed = csum::crc32c_raw(seed(), &(group as u32).to_le_bytes());
    let checksum = csum::crc32c_raw(group_seed, &bytes) as u16;
    put(&mut bytes, 0x1e, &checksum.to_le_bytes());
    Ok(bytes)
}

fn bitmap(free: std::ops::Range<u64>) -> [u8; BLOCK] {
    let mut bitmap = [0xff; BLOCK];
    free.for_each(|bit| bitmap[bit as usize / 8] &= !(1 << (bit % 8)));
    bitmap
}

fn superblock(volume: &Volume, journal: &Inode, last_inode: u32) -> Superblock {
    let (geometry, time) = (&volume.geometry, EPOCH as u32);
    let inodes_count = (geometry.groups * geometry.inodes_per_group) as u32;
    let free = (0..geometry.groups).map(|group| volume.free(group));
    let mut blank = [0; Superblock::LEN];
    put(&mut blank, 0x38, &SB_MAGIC.to_le_bytes());
    // The superblock keeps a copy of the journal's extents and size, for e2fsck.
    let mut jnl_blocks = [0; 17];
    for (word, bytes) in jnl_blocks.iter_mut().zip(journal.block.as_chunks().0) {
        *word = u32::from_le_bytes(*bytes);
    }
    jnl_blocks[16] = journal.size as u32;
    let (clean, continue_on_errors, signed_hashes, xattrs_and_acls, crc32c) = (1, 1, 1, 0xc, 1);
    Superblock {
        inodes_count,
        blocks_count: geometry.blocks,
        r_blocks_count: geometry.blocks / 100,
        free_blocks_count: free.map(|free| free.end - free.start).sum(),
        free_inodes_count: inodes_count - last_inode,
        log_block_size: (BLOCK / 1024).ilog2(),
        log_cluster_size: (BLOCK / 1024).ilog2(),
        blocks_per_group: GROUP_BLOCKS as u32,
        clusters_per_group: GROUP_BLOCKS as u32,
        inodes_per_group: geometry.inodes_per_group as u32,
        wtime: time,
        lastcheck: time,
        mkfs_time: time,
        max_mnt_count: u16::MAX,
        state: clean,
        errors: continue_on_errors,
        rev_level: 1,
        first_ino: FIRST_INO,
        inode_size: INODE_BYTES as u16,
        feature_compat: compat::WRITER | COMPAT_RESIZE_INODE,
        feature_incompat: incompat::WRITER | incompat::BIT64,
        feature_ro_compat: ro_compat::WRITER,
        uuid: UUID,
        reserved_gdt_blocks: geometry.reserved_blocks as u16,
        journal_inum: JOURNAL_INO,
        jnl_backup_type: 1,
        jnl_blocks,
        hash_seed: seed_from_uuid(&UUID),
        def_hash_version: HALF_MD4,
        flags: signed_hashes,
        desc_size: DESCRIPTOR_BYTES as u16,
        default_mount_opts: xattrs_and_acls,
        min_extra_isize: EXTRA_INODE_BYTES,
        want_extra_isize: EXTRA_INODE_BYTES,
        log_groups_per_flex: 4,
        checksum_type: crc32c,
        ..Superblock::decode(&blank).expect("decoding checks only the magic number")
    }
}
