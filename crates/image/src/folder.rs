//! A folder of this machine, as a tree. It follows no link, and enters no other filesystem.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mica_format::PAGE_BYTES;
use mkext4::{Meta, SpecialKind};
use rustix::fs::{FileType, SeekFrom, lgetxattr, llistxattr, major, minor, seek};
use rustix::io::Errno;

use crate::content::{Content, Origin};
use crate::tree::{Inode, Kind, Tree, Xattrs};
use crate::{Error, Result};

/// The kernel's limit, for a list of names and for a value.
const XATTR_BYTES: usize = 64 << 10;

pub fn read(top: &Path) -> Result<Tree> {
    let mut tree = Tree::default();
    let top = top.canonicalize().map_err(Error::reading(top))?;
    let mut scratch = vec![0; XATTR_BYTES];
    let (found, inode) = examine(&top, &mut scratch).map_err(Error::reading(&top))?;
    tree.set_attributes(Tree::TOP, inode);
    let (device, mut linked, mut unread) = (found.dev(), HashMap::new(), vec![(top, Tree::TOP)]);
    while let Some((folder, parent)) = unread.pop() {
        for entry in fs::read_dir(&folder).map_err(Error::reading(&folder))? {
            let path = entry.map_err(Error::reading(&folder))?.path();
            let refuse = |why| {
                Error::usage(&path, format!("cannot be imported: {why}. Rename or remove it."))
            };
            let name = path.file_name().unwrap_or_default().as_bytes();
            let (found, inode) = examine(&path, &mut scratch).map_err(Error::reading(&path))?;
            if let Some(&id) = linked.get(&(found.dev(), found.ino())) {
                tree.link(parent, name, id).map_err(refuse)?;
                continue;
            }
            let id = tree.add(parent, name, inode).map_err(refuse)?;
            if !found.is_dir() {
                linked.extend((found.nlink() > 1).then_some(((found.dev(), found.ino()), id)));
            } else if found.dev() == device {
                unread.push((path, id));
            }
        }
    }
    Ok(tree)
}

fn examine(path: &Path, scratch: &mut [u8]) -> io::Result<(Metadata, Inode)> {
    let found = fs::symlink_metadata(path)?;
    let (major, minor) = (major(found.rdev()), minor(found.rdev()));
    let kind = match FileType::from_raw_mode(found.mode()) {
        FileType::Directory => Kind::Folder(Default::default()),
        FileType::Symlink => Kind::Link(fs::read_link(path)?.into_os_string().into_vec()),
        FileType::CharacterDevice => Kind::Special(SpecialKind::Char { major, minor }),
        FileType::BlockDevice => Kind::Special(SpecialKind::Block { major, minor }),
        FileType::Fifo => Kind::Special(SpecialKind::Fifo),
        FileType::Socket => Kind::Special(SpecialKind::Socket),
        _ => Kind::File(Content {
            origin: Origin::Path(path.into(), (found.dev(), found.ino())),
            size_bytes: found.len(),
            data: data_ranges(path, &found)?,
        }),
    };
    let time = (found.mtime(), found.mtime_nsec() as u32);
    let meta = Meta::new(found.mode() as u16 & 0o7777, found.uid(), found.gid(), time);
    Ok((found, Inode { meta, xattrs: xattrs(path, scratch)?, kind }))
}

fn data_ranges(path: &Path, found: &Metadata) -> io::Result<Vec<Range<u64>>> {
    let (size, mut ranges) = (found.len(), Vec::new());
    if found.blocks() * 512 >= size {
        ranges.extend((size > 0).then_some(0..size));
        return Ok(ranges);
    }
    let (file, mut end) = (File::open(path)?, 0);
    while end < size {
        let start = match seek(&file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?.min(size),
        };
        end = seek(&file, SeekFrom::Hole(start))?.next_multiple_of(PAGE_BYTES).min(size);
        ranges.push(start / PAGE_BYTES * PAGE_BYTES..end);
    }
    Ok(ranges)
}

fn xattrs(path: &Path, scratch: &mut [u8]) -> io::Result<Xattrs> {
    let names = match llistxattr(path, &mut *scratch) {
        Err(Errno::NOTSUP) => return Ok(Xattrs::new()),
        len => scratch[..len?].to_vec(),
    };
    let read = |name: &[u8]| {
        let len = lgetxattr(path, name, &mut *scratch)?;
        Ok((name.into(), scratch[..len].into()))
    };
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}
