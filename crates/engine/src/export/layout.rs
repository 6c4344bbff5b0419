//! The metadata of a qcow2 file that is written from start to end, without a seek.
//!
//! The file has the header, the refcount table, the refcount blocks and the L1 table. Each L2 table
//! then follows, with its data clusters after it. So every cluster is used exactly once.

use std::iter::{once, repeat_n};

use crate::{Error, Result};

const CLUSTER_BITS: u32 = 16;
pub const CLUSTER_BYTES: u64 = 1 << CLUSTER_BITS;
/// A cluster of any table has this many entries.
pub const TABLE_ENTRIES: u64 = CLUSTER_BYTES / 8;
/// Refcounts have 16 bits, which the header gives as a power of two.
const REFCOUNT_ORDER: u32 = 4;
const REFCOUNTS_IN_BLOCK: u64 = CLUSTER_BYTES / 2;
const MAGIC: &[u8] = b"QFI\xfb";
const VERSION: u32 = 3;
const HEADER_BYTES: u32 = 104;
const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;
/// The backing file's name lies here in the first cluster, after the header's extensions.
const BACKING_NAME_AT: u64 = 512;
const MAX_BACKING_NAME_BYTES: usize = 1023;
/// In an L1 or L2 entry, this bit says that the cluster's refcount is 1.
const COPIED: u64 = 1 << 63;
/// This L2 entry reads as zeros, whatever the backing file has.
const ZEROS: u64 = 1;

/// The file that an overlay names for the clusters that it lacks.
#[derive(Clone, Debug)]
pub struct BackingFile {
    name: String,
    format: &'static str,
}

impl BackingFile {
    /// The file is raw unless it `is_qcow2`.
    pub fn new(name: String, is_qcow2: bool) -> Result<Self> {
        if name.is_empty() || name.len() > MAX_BACKING_NAME_BYTES || name.contains('\0') {
            return Err(Error::Invalid(format!(
                "the name of a backing file has 1 to {MAX_BACKING_NAME_BYTES} bytes, and none of them is zero. Give another."
            )));
        }
        Ok(Self { name, format: if is_qcow2 { "qcow2" } else { "raw" } })
    }
}

/// What the file has for one cluster of the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cluster {
    Unchanged,
    Zeros,
    Data,
}

/// An L2 table that the file has.
#[derive(Clone, Copy)]
pub struct Table {
    /// Its place in the L1 table.
    pub index: u64,
    pub data_clusters: u64,
}

/// Where everything lies in the file. All positions count clusters.
pub struct Layout {
    disk_bytes: u64,
    tables: Vec<Table>,
    refcount_blocks: u64,
    clusters: u64,
}

impl Layout {
    pub fn new(disk_bytes: u64, tables: Vec<Table>) -> Self {
        let content: u64 = tables.iter().map(|table| 1 + table.data_clusters).sum();
        let mut layout = Self { disk_bytes, tables, refcount_blocks: 0, clusters: 1 };
        // The refcount blocks count themselves and their table too.
        while layout.refcount_blocks * REFCOUNTS_IN_BLOCK < layout.clusters {
            layout.refcount_blocks = layout.clusters.div_ceil(REFCOUNTS_IN_BLOCK);
            layout.clusters = layout.first_table() + content;
        }
        layout
    }

    pub fn file_bytes(&self) -> u64 {
        self.clusters * CLUSTER_BYTES
    }

    fn first_refcount_block(&self) -> u64 {
        1 + self.refcount_blocks.div_ceil(TABLE_ENTRIES)
    }

    fn l1_table(&self) -> u64 {
        self.first_refcount_block() + self.refcount_blocks
    }

    fn l1_entries(&self) -> u64 {
        self.disk_bytes.div_ceil(TABLE_ENTRIES * CLUSTER_BYTES)
    }

    fn first_table(&self) -> u64 {
        self.l1_table() + self.l1_entries().div_ceil(TABLE_ENTRIES)
    }

    /// Returns each L2 table with its position.
    pub fn tables(&self) -> Vec<(Table, u64)> {
        let mut next = self.first_table();
        let place = |table: &Table| {
            let position = next;
            next += 1 + table.data_clusters;
            (*table, position)
        };
        self.tables.iter().map(place).collect()
    }

    /// Returns all that comes before the first L2 table, in parts of whole clusters.
    pub fn prologue(&self, backing: Option<&BackingFile>) -> impl Iterator<Item = Vec<u8>> + use<> {
        let blocks = self.first_refcount_block()..self.l1_table();
        let refcount_table = encode_table(blocks.map(|block| block * CLUSTER_BYTES));
        let clusters = self.clusters;
        let refcount_blocks = (0..self.refcount_blocks).map(move |block| {
            let used = clusters.saturating_sub(block * REFCOUNTS_IN_BLOCK).min(REFCOUNTS_IN_BLOCK);
            let mut bytes = 1u16.to_be_bytes().repeat(used as usize);
            bytes.resize(CLUSTER_BYTES as usize, 0);
            bytes
        });
        let mut l1 = vec![0; self.l1_entries() as usize];
        for (table, position) in self.tables() {
            l1[table.index as usize] = COPIED | (position * CLUSTER_BYTES);
        }
        [self.header(backing), refcount_table]
            .into_iter()
            .chain(refcount_blocks)
            .chain(once(encode_table(l1.into_iter())))
    }

    fn header(&self, backing: Option<&BackingFile>) -> Vec<u8> {
        let name = backing.map_or("", |file| &file.name);
        let (encryption, snapshots, snapshot_table, feature_masks) = (0u32, 0u32, 0u64, [0u8; 24]);
        let mut bytes = [
            MAGIC,
            &VERSION.to_be_bytes(),
            &backing.map_or(0, |_| BACKING_NAME_AT).to_be_bytes(),
            &(name.len() as u32).to_be_bytes(),
            &CLUSTER_BITS.to_be_bytes(),
            &self.disk_bytes.to_be_bytes(),
            &encryption.to_be_bytes(),
            &(self.l1_entries() as u32).to_be_bytes(),
            &(self.l1_table() * CLUSTER_BYTES).to_be_bytes(),
            // The refcount table follows the header's cluster.
            &CLUSTER_BYTES.to_be_bytes(),
            &(self.first_refcount_block() as u32 - 1).to_be_bytes(),
            &snapshots.to_be_bytes(),
            &snapshot_table.to_be_bytes(),
            &feature_masks,
            &REFCOUNT_ORDER.to_be_bytes(),
            &HEADER_BYTES.to_be_bytes(),
        ]
        .concat();
        if let Some(BackingFile { format, .. }) = backing {
            bytes.extend(BACKING_FORMAT_EXTENSION.to_be_bytes());
            bytes.extend((format.len() as u32).to_be_bytes());
            bytes.extend(format.as_bytes());
        }
        // The zeros pad the extension, and end the list of extensions.
        bytes.resize(BACKING_NAME_AT as usize, 0);
        bytes.extend(name.as_bytes());
        bytes.resize(CLUSTER_BYTES as usize, 0);
        bytes
    }
}

/// Encodes the L2 table that lies at `position`, before its data clusters.
pub fn encode_l2_table(clusters: &[Cluster], mut position: u64) -> Vec<u8> {
    encode_table(clusters.iter().map(|cluster| match cluster {
        Cluster::Unchanged => 0,
        Cluster::Zeros => ZEROS,
        Cluster::Data => {
            position += 1;
            COPIED | (position * CLUSTER_BYTES)
        }
    }))
}

fn encode_table(entries: impl Iterator<Item = u64>) -> Vec<u8> {
    let mut bytes: Vec<u8> = entries.flat_map(u64::to_be_bytes).collect();
    let padding = bytes.len().next_multiple_of(CLUSTER_BYTES as usize) - bytes.len();
    bytes.extend(repeat_n(0, padding));
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cluster_has_a_refcount_also_where_a_block_fills_up() {
        for data_clusters in (32_755..32_770).chain([0, 65_530]) {
            let layout = Layout::new(1 << 40, vec![Table { index: 3, data_clusters }]);
            let prologue = layout.prologue(None).collect::<Vec<_>>().concat();
            let at = |cluster: u64| (cluster * CLUSTER_BYTES) as usize;
            assert_eq!(prologue.len(), at(layout.tables()[0].1));
            assert_eq!(layout.clusters, layout.tables()[0].1 + 1 + data_clusters);
            let refcounts = &prologue[at(layout.first_refcount_block())..at(layout.l1_table())];
            assert_eq!(refcounts.iter().map(|&it| u64::from(it)).sum::<u64>(), layout.clusters);
        }
    }
}
