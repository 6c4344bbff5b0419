//! Extended attributes. They go into the inode's spare room, and the rest into one block.

use mkext4::csum;
use mkext4::spec::{Inode, XATTR_MAGIC};

use super::geometry::BLOCK;
use super::volume::{Fault, Volume, put, seed};
use crate::acl;
use crate::tree::Xattrs;

/// What a 256-byte inode has left, after the magic number.
const INODE_ROOM: usize = 92;
const BLOCK_HEADER: usize = 32;
const ENTRY_HEADER: usize = 16;
/// A list of entries ends with this many zeros.
const END_MARKER: usize = 4;
/// ext4 stores a number in place of these prefixes. Linux could not show any other attribute.
const PREFIXES: [(&[u8], u8); 3] = [(b"user.", 1), (b"trusted.", 4), (b"security.", 6)];

struct Attribute<'a> {
    prefix: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

impl<'a> Attribute<'a> {
    fn new(name: &'a [u8], value: &[u8]) -> Option<Self> {
        match name {
            acl::ACCESS => Some(Self { prefix: 2, name: b"", value: stored_acl(value) }),
            acl::DEFAULT => Some(Self { prefix: 3, name: b"", value: stored_acl(value) }),
            _ => PREFIXES.iter().find_map(|&(text, prefix)| {
                Some(Self { prefix, name: name.strip_prefix(text)?, value: value.into() })
            }),
        }
    }

    fn entry_len(&self) -> usize {
        ENTRY_HEADER + self.name.len().next_multiple_of(4)
    }

    fn len(&self) -> usize {
        self.entry_len() + self.value.len().next_multiple_of(4)
    }

    fn hash(&self) -> u32 {
        csum::xattr_entry_hash(self.name, &self.value)
    }
}

pub fn store(xattrs: &Xattrs, inode: &mut Inode, volume: &mut Volume) -> Result<(), Fault> {
    let mut attributes: Vec<_> =
        xattrs.iter().filter_map(|(name, value)| Attribute::new(name, value)).collect();
    if attributes.iter().any(|it| it.name.len() > 255 || it.name.contains(&0)) {
        return Err(Fault::Refused("an attribute's name has over 255 bytes, or a zero byte"));
    }
    // The kernel searches a block in this order.
    attributes.sort_by_key(|it| (it.prefix, it.name.len(), it.name));
    let mut room = INODE_ROOM - END_MARKER;
    let (inside, outside): (Vec<_>, Vec<_>) = attributes
        .into_iter()
        .partition(|it| room.checked_sub(it.len()).inspect(|&left| room = left).is_some());
    if !inside.is_empty() {
        let mut area = [0; INODE_ROOM];
        encode(&mut area, 0, &inside);
        inode.ibody = [&XATTR_MAGIC.to_le_bytes()[..], &area].concat();
    }
    if outside.is_empty() {
        return Ok(());
    }
    if outside.iter().map(Attribute::len).sum::<usize>() > BLOCK - BLOCK_HEADER - END_MARKER {
        return Err(Fault::Refused("it has over 4 KiB of attributes"));
    }
    let (mut block, references, blocks) = ([0; BLOCK], 1, 1);
    let hash = csum::xattr_block_hash(outside.iter().map(Attribute::hash));
    let header = [XATTR_MAGIC, references, blocks, hash].map(u32::to_le_bytes).concat();
    put(&mut block, 0, &header);
    encode(&mut block, BLOCK_HEADER, &outside);
    inode.file_acl = volume.allocate_for(inode)?;
    let checksum = csum::xattr_block(seed(), inode.file_acl, &block);
    put(&mut block, header.len(), &checksum.to_le_bytes());
    volume.write(inode.file_acl, &block)
}

/// Entries go upwards from `at`, and their values downwards from the end.
fn encode(area: &mut [u8], mut at: usize, attributes: &[Attribute]) {
    let mut value_at = area.len();
    for attribute @ Attribute { prefix, name, value } in attributes {
        value_at -= value.len().next_multiple_of(4);
        put(area, value_at, value);
        put(area, at, &[name.len() as u8, *prefix]);
        put(area, at + 2, &(if value.is_empty() { 0 } else { value_at as u16 }).to_le_bytes());
        put(area, at + 8, &(value.len() as u32).to_le_bytes());
        put(area, at + 12, &attribute.hash().to_le_bytes());
        put(area, at + ENTRY_HEADER, name);
        at += attribute.entry_len();
    }
}

/// ext4 has a version of its own, and stores an id only for a named user or group.
fn stored_acl(value: &[u8]) -> Vec<u8> {
    const NAMED_TAGS: [u8; 2] = [0x02, 0x08];
    let entries = value.get(4..).unwrap_or_default().chunks_exact(8);
    let entries =
        entries.flat_map(|entry| if NAMED_TAGS.contains(&entry[0]) { entry } else { &entry[..4] });
    1u32.to_le_bytes().iter().chain(entries).copied().collect()
}
