//! Writing a tree as an ext4 filesystem. Equal trees give equal bytes.
//!
//! The `mkext4` crate supplies the structures, checksums and hashes. Its own builder is not used: it
//! has neither `64bit` nor `resize_inode`, takes only UTF-8 names, and visits every free block.

mod directory;
mod geometry;
mod metadata;
mod volume;
mod xattr;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;

use geometry::{BLOCK, BLOCK_BYTES, Geometry};
use mkext4::SpecialKind;
use mkext4::spec::{self, FIRST_INO, LINK_MAX, ROOT_INO, file_type, iflags};
use rustix::fs::FileType;
use volume::{Fault, Volume, new_inode, put};

use crate::content::Content;
use crate::tree::{Id, Inode, Kind, Refusal, Tree};
use crate::{Error, ErrorKind, Result};

const GIB: u64 = 1 << 30;
const MAX_BYTES: u64 = 4 << 40;
const MAX_FILE_BYTES: u64 = u32::MAX as u64 * BLOCK_BYTES;
const BYTES_PER_INODE: u64 = 16 << 10;
/// A kernel or an init needs these mount points, and container images often lack them.
const MOUNT_POINTS: [(&str, u16); 5] =
    [("dev", 0o755), ("proc", 0o555), ("sys", 0o555), ("run", 0o755), ("tmp", 0o1777)];
const LOST_AND_FOUND: &[u8] = b"lost+found";

/// An inode of the tree that is reachable from its top.
struct NumberedInode<'a> {
    id: Id,
    number: u32,
    /// The number of the folder that it was first found in, and its name there.
    parent: u32,
    name: &'a [u8],
    /// How many names it has.
    names: u32,
}

struct Writer<'a> {
    tree: &'a Tree,
    volume: Volume,
    /// Each folder comes right before what it holds, so that related files lie together.
    inodes: &'a [NumberedInode<'a>],
    /// Where each inode of the tree is in `inodes`.
    positions: HashMap<Id, usize>,
}

/// Without a size, the filesystem gets at least as much free space as it has data.
pub fn build(mut tree: Tree, size_bytes: Option<u64>) -> Result<File> {
    let lost_and_found = add_standard_folders(&mut tree)
        .map_err(|why| ErrorKind::Failed.error(format!("no filesystem can be made: {why}.")))?;
    let (inodes, positions) = number_inodes(&tree, lost_and_found);
    let data_bytes = |it: &NumberedInode| tree.content(it.id).map_or(0, Content::data_bytes);
    let used_bytes: u64 = inodes.iter().map(|it| BLOCK_BYTES + data_bytes(it)).sum();
    let size_bytes = size_bytes.unwrap_or((2 * used_bytes + GIB / 4).next_multiple_of(GIB));
    if size_bytes > MAX_BYTES {
        return Err(ErrorKind::Usage.error(
            "a new filesystem has at most 4 TiB. Choose a smaller --size, and grow it later.",
        ));
    }
    let too_small = || {
        ErrorKind::Usage.error(format!(
            "no filesystem of {size_bytes} bytes can be made for {used_bytes} bytes of files. Choose a --size with 16 MiB and a tenth more, or leave it out."
        ))
    };
    let inode_count = (size_bytes / BYTES_PER_INODE).max(inodes.len() as u64 * 3 / 2 + 32);
    let geometry = Geometry::new(size_bytes, inode_count).ok_or_else(too_small)?;
    let file = crate::content::temporary_file()?;
    file.set_len(size_bytes).map_err(Error::spooling)?;
    let volume = Volume::new(file, geometry);
    let mut writer = Writer { tree: &tree, volume, inodes: &inodes, positions };
    writer.write().map(|()| writer.volume.file).map_err(|fault| match fault {
        Fault::Full => too_small(),
        Fault::Refused(why) => ErrorKind::Failed.error(why),
        Fault::Other(error) => error,
    })
}

/// Returns the new `lost+found`. One that the tree had is renamed, unless it is an empty folder.
fn add_standard_folders(tree: &mut Tree) -> Result<Id, Refusal> {
    for (name, mode) in MOUNT_POINTS {
        if tree.find(Tree::TOP, name.as_bytes()).is_none() {
            tree.add(Tree::TOP, name.as_bytes(), Inode::folder(mode))?;
        }
    }
    if let Some(old) = tree.remove(Tree::TOP, LOST_AND_FOUND)
        && (!tree.is_folder(old) || tree.entries(old).next().is_some())
    {
        let mut name = [LOST_AND_FOUND, b".imported"].concat();
        while tree.find(Tree::TOP, &name).is_some() {
            name.extend(b".imported");
        }
        tree.link(Tree::TOP, &name, old)?;
    }
    tree.add(Tree::TOP, LOST_AND_FOUND, Inode::folder(0o700))
}

fn number_inodes(tree: &Tree, lost_and_found: Id) -> (Vec<NumberedInode<'_>>, HashMap<Id, usize>) {
    let (mut inodes, mut positions) = (Vec::<NumberedInode>::new(), HashMap::<Id, usize>::new());
    let (mut waiting, mut last) = (vec![(ROOT_INO, &b"/"[..], Tree::TOP)], FIRST_INO);
    while let Some((parent, name, id)) = waiting.pop() {
        match positions.entry(id) {
            Entry::Occupied(known) => inodes[*known.get()].names += 1,
            Entry::Vacant(new) => {
                let number = match id {
                    Tree::TOP => ROOT_INO,
                    _ if id == lost_and_found => FIRST_INO,
                    _ => {
                        last += 1;
                        last
                    }
                };
                new.insert(inodes.len());
                inodes.push(NumberedInode { id, number, parent, name, names: 1 });
                waiting.extend(tree.entries(id).rev().map(|(name, id)| (number, name, id)));
            }
        }
    }
    (inodes, positions)
}

impl Writer<'_> {
    fn write(&mut self) -> Result<(), Fault> {
        let (tree, inodes) = (self.tree, self.inodes);
        for number in 1..FIRST_INO {
            self.volume
                .write_inode(number, spec::Inode { extra_isize: 0, ..Default::default() })?;
        }
        let journal = metadata::write_journal(&mut self.volume)?;
        metadata::write_resize_inode(&mut self.volume)?;
        // Folders come before all files, so that a cold boot finds them in few downloads.
        let (files, others): (Vec<_>, Vec<_>) =
            inodes.iter().partition(|it| tree.content(it.id).is_some());
        for numbered in others.into_iter().chain(files) {
            self.write_inode(numbered).map_err(|fault| match fault {
                Fault::Refused(why) => Fault::Other(ErrorKind::Failed.error(format!(
                    "ext4 cannot hold the file {:?}: {why}. Import it without that file.",
                    String::from_utf8_lossy(numbered.name)
                ))),
                other => other,
            })?;
        }
        let last = inodes.iter().map(|it| it.number).fold(FIRST_INO, u32::max);
        let folders = inodes.iter().filter(|it| tree.is_folder(it.id)).map(|it| it.number);
        metadata::finish(&self.volume, &journal, last, folders)
    }

    fn write_inode(&mut self, numbered: &NumberedInode) -> Result<(), Fault> {
        let (Inode { meta, xattrs, kind }, number) =
            (self.tree.inode(numbered.id), numbered.number);
        if numbered.names > LINK_MAX {
            return Err(Fault::Refused("it has over 65,000 hard links"));
        }
        let mut inode = new_inode(types(kind).0, *meta, numbered.names);
        xattr::store(xattrs, &mut inode, &mut self.volume)?;
        match kind {
            Kind::Folder(_) => self.write_folder(numbered, &mut inode)?,
            Kind::File(content) => self.write_file(number, content, &mut inode)?,
            Kind::Link(target) if !(1..BLOCK).contains(&target.len()) || target.contains(&0) => {
                return Err(Fault::Refused("its target is empty, too long, or has a zero byte"));
            }
            Kind::Link(target) if target.len() < inode.block.len() => {
                inode.size = target.len() as u64;
                put(&mut inode.block, 0, target);
            }
            Kind::Link(target) => self.volume.store(number, &mut inode, target)?,
            Kind::Special(
                SpecialKind::Char { major, minor } | SpecialKind::Block { major, minor },
            ) => encode_device(*major, *minor, &mut inode)?,
            Kind::Special(_) => {}
        }
        self.volume.write_inode(number, inode)
    }

    fn write_folder(
        &mut self,
        numbered: &NumberedInode,
        inode: &mut spec::Inode,
    ) -> Result<(), Fault> {
        let entry = |(name, id)| directory::Entry {
            name,
            inode: self.inodes[self.positions[&id]].number,
            file_type: types(&self.tree.inode(id).kind).1,
        };
        let entries: Vec<_> = self.tree.entries(numbered.id).map(entry).collect();
        let links = 2 + entries.iter().filter(|it| it.file_type == file_type::DIR).count();
        // With `dir_nlink`, 1 stands for more links than can be counted.
        inode.links_count = if links > LINK_MAX as usize { 1 } else { links as u16 };
        let blocks = directory::blocks(numbered.number, numbered.parent, &entries)?;
        inode.flags |= if blocks.len() > 1 { iflags::INDEX } else { 0 };
        self.volume.store(numbered.number, inode, blocks.as_flattened())
    }

    fn write_file(
        &mut self,
        number: u32,
        content: &Content,
        inode: &mut spec::Inode,
    ) -> Result<(), Fault> {
        if content.size_bytes > MAX_FILE_BYTES {
            return Err(Fault::Refused("it has 16 TiB or more"));
        }
        let mut extents = Vec::new();
        for piece in content.pieces()? {
            let (offset, bytes) = piece?;
            let blocks = offset / BLOCK_BYTES..(offset + bytes.len() as u64).div_ceil(BLOCK_BYTES);
            self.volume.append(&mut extents, blocks, &bytes)?;
        }
        inode.size = content.size_bytes;
        self.volume.map(number, inode, &extents)
    }
}

/// Returns the file type as it is encoded in an inode's mode, and in a directory entry.
fn types(kind: &Kind) -> (FileType, u8) {
    match kind {
        Kind::Folder(_) => (FileType::Directory, file_type::DIR),
        Kind::File(_) => (FileType::RegularFile, file_type::REG),
        Kind::Link(_) => (FileType::Symlink, file_type::SYMLINK),
        Kind::Special(SpecialKind::Char { .. }) => (FileType::CharacterDevice, file_type::CHR),
        Kind::Special(SpecialKind::Block { .. }) => (FileType::BlockDevice, file_type::BLK),
        Kind::Special(SpecialKind::Fifo) => (FileType::Fifo, file_type::FIFO),
        Kind::Special(SpecialKind::Socket) => (FileType::Socket, file_type::SOCK),
    }
}

/// Linux keeps a 16-bit device number in the first word, and a wider one in the second.
fn encode_device(major: u32, minor: u32, inode: &mut spec::Inode) -> Result<(), Fault> {
    if major >= 1 << 12 || minor >= 1 << 20 {
        return Err(Fault::Refused("its device number is out of range"));
    }
    let device = rustix::fs::makedev(major, minor) as u32;
    put(&mut inode.block, if device < 1 << 16 { 0 } else { 4 }, &device.to_le_bytes());
    Ok(())
}
