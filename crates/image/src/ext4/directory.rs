//! The blocks of a directory. One that needs more than a block gets a hash tree as its index.

use mkext4::csum;
use mkext4::dirhash::{Signedness, half_md4, seed_from_uuid};
use mkext4::spec::dirent::rec_len_for;
use mkext4::spec::file_type;
use mkext4::spec::htree::{NODE_COUNT_OFFSET, ROOT_COUNT_OFFSET, node_limit, root_limit};

use super::geometry::BLOCK;
use super::volume::{Fault, UUID, inode_seed, put};

pub const HALF_MD4: u8 = 1;
/// The rest of a block is a record that holds its checksum.
const ROOM: usize = BLOCK - 12;
const CHECKSUM_RECORD: u8 = 0xde;

pub type Block = [u8; BLOCK];

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u32,
    pub file_type: u8,
}

/// An entry of the index: the lowest hash in a block, and that block's number in the directory.
struct Pointer {
    hash: u32,
    block: u32,
}

/// The directory is indexed if there are several blocks.
pub fn blocks(inode: u32, parent: u32, entries: &[Entry]) -> Result<Vec<Block>, Fault> {
    let seed = inode_seed(inode);
    let dots = [(&b"."[..], inode), (b"..", parent)].map(|(name, inode)| Entry {
        name,
        inode,
        file_type: file_type::DIR,
    });
    if dots.iter().chain(entries).map(Entry::len).sum::<usize>() <= ROOM {
        return Ok(vec![leaf(seed, &[&dots, entries].concat())]);
    }

    let mut root = [0; BLOCK];
    encode(&mut root, &dots);
    let mut blocks = vec![root];
    let mut pointers = add_leaves(seed, entries, &mut blocks);
    let has_nodes = pointers.len() > root_limit(BLOCK).into();
    if has_nodes {
        for children in std::mem::take(&mut pointers).chunks(node_limit(BLOCK).into()) {
            // To a reader that ignores the index, a node is one empty record.
            let mut node = [0; BLOCK];
            put(&mut node, 4, &(BLOCK as u16).to_le_bytes());
            encode_index(seed, &mut node, NODE_COUNT_OFFSET, node_limit(BLOCK), children);
            pointers.push(Pointer { hash: children[0].hash, block: blocks.len() as u32 });
            blocks.push(node);
        }
    }
    if pointers.len() > root_limit(BLOCK).into() {
        return Err(Fault::Refused("the folder has too many entries"));
    }
    put(&mut blocks[0], ROOT_COUNT_OFFSET - 4, &[HALF_MD4, 8, has_nodes.into()]);
    encode_index(seed, &mut blocks[0], ROOT_COUNT_OFFSET, root_limit(BLOCK), &pointers);
    Ok(blocks)
}

/// Packs the entries into blocks in the order of their hashes.
fn add_leaves(seed: u32, entries: &[Entry], blocks: &mut Vec<Block>) -> Vec<Pointer> {
    let hash = |entry: &Entry| half_md4(&seed_from_uuid(&UUID), Signedness::Signed, entry.name).0;
    let mut sorted = entries.to_vec();
    sorted.sort_by_cached_key(hash);
    let (mut rest, mut pointers, mut last_hash) = (&sorted[..], Vec::new(), None);
    while let Some(first_hash) = rest.first().map(hash) {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += entry.len();
            used <= ROOM
        });
        let (now, later) = rest.split_at(fitting.count());
        // The lowest bit says that names with this hash begin in the block before.
        let continues = u32::from(last_hash == Some(first_hash));
        pointers.push(Pointer { hash: first_hash | continues, block: blocks.len() as u32 });
        blocks.push(leaf(seed, now));
        (rest, last_hash) = (later, now.last().map(hash));
    }
    pointers
}

impl Entry<'_> {
    fn len(&self) -> usize {
        rec_len_for(self.name.len())
    }
}

/// The last record takes up what is left of `room`.
fn encode(room: &mut [u8], entries: &[Entry]) {
    let mut at = 0;
    for (index, entry) in entries.iter().enumerate() {
        let len = if index + 1 == entries.len() { room.len() - at } else { entry.len() };
        put(room, at, &entry.inode.to_le_bytes());
        put(room, at + 4, &(len as u16).to_le_bytes());
        put(room, at + 6, &[entry.name.len() as u8, entry.file_type]);
        put(room, at + 8, entry.name);
        at += len;
    }
}

fn leaf(seed: u32, entries: &[Entry]) -> Block {
    let mut block = [0; BLOCK];
    encode(&mut block[..ROOM], entries);
    encode(&mut block[ROOM..], &[Entry { name: b"", inode: 0, file_type: CHECKSUM_RECORD }]);
    let checksum = csum::dirent_block(seed, &block);
    put(&mut block, BLOCK - 4, &checksum.to_le_bytes());
    block
}

fn encode_index(seed: u32, block: &mut Block, at: usize, limit: u16, pointers: &[Pointer]) {
    for (index, pointer) in pointers.iter().enumerate() {
        put(block, at + 8 * index, &pointer.hash.to_le_bytes());
        put(block, at + 8 * index + 4, &pointer.block.to_le_bytes());
    }
    // The limit and the count take the place of the first hash.
    let count = pointers.len() as u16;
    put(block, at, &limit.to_le_bytes());
    put(block, at + 2, &count.to_le_bytes());
    let checksum = csum::dx_block(seed, block, at, count, limit);
    put(block, at + 8 * usize::from(limit) + 4, &checksum.to_le_bytes());
}
