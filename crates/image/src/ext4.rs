//! Writing a tree as an ext4 filesystem. Equal trees give equal bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use mica_format::PAGE_BYTES;
use mkext4::{FsBuilder, InodeCount, InodeHandle, Options, ROOT, RegionSink, SparseSeg};
use rustix::fs::{Mode, OFlags};

use crate::tree::{Content, EPOCH, Id, Inode, Kind, Origin, Tree};
use crate::{Error, ErrorKind, Result};

const GIB: u64 = 1 << 30;
const MAX_BYTES: u64 = 4 << 40;
const BYTES_PER_INODE: u64 = 16 << 10;
/// The same for all, since every block of metadata has a checksum that depends on it.
const UUID: [u8; 16] = 0x6d696361_726f_4f74_a673_5f6578743401_u128.to_be_bytes();
/// A kernel or an init needs them, and container images often lack them.
const MOUNT_POINTS: [(&str, u16); 5] =
    [("dev", 0o755), ("proc", 0o555), ("sys", 0o555), ("run", 0o755), ("tmp", 0o1777)];

/// An entry that the filesystem gets: its folder, its name and its inode.
type Placed<'a> = (Id, &'a str, Id);

/// Without a size, it has at least as much room as data.
pub fn build(tree: &Tree, size_bytes: Option<u64>) -> Result<File> {
    let entries = entries(tree);
    let used_bytes = used_bytes(tree, &entries);
    let size_bytes = size_bytes.unwrap_or((2 * used_bytes + GIB / 4).next_multiple_of(GIB));
    let misfit = |cause: &dyn std::fmt::Display| {
        ErrorKind::Usage.error(format!(
            "no filesystem of {size_bytes} bytes can be made for {used_bytes} bytes of files ({cause}). Choose a --size with 16 MiB and a tenth more, or leave it out."
        ))
    };
    if size_bytes > MAX_BYTES {
        return Err(misfit(&"the limit is 4 TiB"));
    }
    let mut options = Options::new(usable_bytes(size_bytes), UUID, EPOCH);
    let inodes = (size_bytes / BYTES_PER_INODE).max(entries.len() as u64 * 3 / 2 + 32);
    (options.inodes, options.reserved_percent) = (InodeCount::Exact(inodes as u32), 1);
    let mut builder = FsBuilder::new(options).map_err(|cause| misfit(&cause))?;
    let files = declare(tree, &entries, &mut builder)?;
    let layout = builder.seal().map_err(|cause| misfit(&cause))?;

    let image = crate::temporary_file()?;
    image.set_len(size_bytes).map_err(Error::spooling)?;
    let failed = |cause| Error::spooling(io::Error::other(cause));
    let mut writer = layout.writer(Sink(&image)).map_err(failed)?;
    for (handle, content) in files {
        let mut data = Data::open(content)?;
        let filled = writer.fill(handle, &mut data);
        data.failure.map_or(filled.map_err(failed), Err)?;
    }
    writer.finish().map_err(failed)?;
    Ok(image)
}

/// A last group of blocks that could not hold its own tables stays unused.
fn usable_bytes(size_bytes: u64) -> u64 {
    const GROUP_BYTES: u64 = 128 << 20;
    let is_stub = size_bytes > GROUP_BYTES && size_bytes % GROUP_BYTES < 10 << 20;
    size_bytes - size_bytes % if is_stub { GROUP_BYTES } else { PAGE_BYTES }
}

/// Each folder comes right before what it holds, so that files which belong together lie together.
fn entries(tree: &Tree) -> Vec<Placed<'_>> {
    let below = |id| tree.entries(id).rev().map(move |(name, entry)| (id, name.as_str(), entry.id));
    let mut waiting: Vec<_> = below(Tree::TOP).collect();
    // The filesystem has one of its own.
    let is_empty_folder = |id| tree.is_folder(id) && tree.entries(id).next().is_none();
    waiting.retain(|&(_, name, id)| name != "lost+found" || !is_empty_folder(id));
    for (_, name, _) in waiting.iter_mut().filter(|(_, name, _)| *name == "lost+found") {
        *name = "lost+found.imported";
    }
    let mut entries = Vec::new();
    while let Some(entry) = waiting.pop() {
        entries.push(entry);
        waiting.extend(below(entry.2));
    }
    entries
}

fn used_bytes(tree: &Tree, entries: &[Placed]) -> u64 {
    let mut ids: Vec<_> = entries.iter().map(|entry| entry.2).collect();
    ids.sort_unstable();
    ids.dedup();
    let data_bytes = |id| match &tree.inode(id).kind {
        Kind::File(content) => content.data.iter().map(|range| range.end - range.start).sum(),
        _ => 0,
    };
    ids.into_iter().map(|id| PAGE_BYTES + data_bytes(id)).sum()
}

/// Returns the files that have data.
fn declare<'a>(
    tree: &'a Tree,
    entries: &[Placed],
    builder: &mut FsBuilder,
) -> Result<Vec<(InodeHandle, &'a Content)>> {
    let refuse = |name: &str, cause| {
        ErrorKind::Failed.error(format!(
            "ext4 cannot hold the file {name:?} ({cause}). Import it without that file."
        ))
    };
    let (mut handles, mut files) = (HashMap::from([(Tree::TOP, ROOT)]), Vec::new());
    set_attributes(builder, ROOT, tree.inode(Tree::TOP)).map_err(|cause| refuse("/", cause))?;
    for &(folder, name, id) in entries {
        let (folder, inode) = (handles[&folder], tree.inode(id));
        if let Some(&first) = handles.get(&id) {
            builder.hardlink(folder, name, first).map_err(|cause| refuse(name, cause))?;
            continue;
        }
        let handle = create(builder, folder, name, inode).map_err(|cause| refuse(name, cause))?;
        handles.insert(id, handle);
        if let Kind::File(content) = &inode.kind {
            files.extend((!content.data.is_empty()).then_some((handle, content)));
        }
    }
    for (name, mode) in
        MOUNT_POINTS.into_iter().filter(|(name, _)| tree.find(Tree::TOP, name).is_none())
    {
        create(builder, ROOT, name, &Inode::folder(mode)).map_err(|cause| refuse(name, cause))?;
    }
    Ok(files)
}

fn create(
    builder: &mut FsBuilder,
    folder: InodeHandle,
    name: &str,
    inode: &Inode,
) -> mkext4::Result<InodeHandle> {
    let handle = match &inode.kind {
        Kind::Folder(_) => builder.mkdir(folder, name, inode.meta),
        Kind::Link(target) => builder.symlink(folder, name, target, inode.meta),
        Kind::Special(kind) => builder.mknod(folder, name, inode.meta, *kind),
        Kind::File(content) => match segments(content)[..] {
            [] | [SparseSeg::Data(_)] => builder.file(folder, name, inode.meta, content.size_bytes),
            ref segments => builder.file_sparse(folder, name, inode.meta, segments),
        },
    }?;
    set_attributes(builder, handle, inode).map(|()| handle)
}

fn segments(content: &Content) -> Vec<SparseSeg> {
    let (mut segments, mut end) = (Vec::new(), 0);
    for range in content.data.iter().chain([&(content.size_bytes..content.size_bytes)]) {
        segments.extend((range.start > end).then(|| SparseSeg::Hole(range.start - end)));
        segments.extend((!range.is_empty()).then(|| SparseSeg::Data(range.end - range.start)));
        end = range.end;
    }
    segments
}

fn set_attributes(
    builder: &mut FsBuilder,
    handle: InodeHandle,
    inode: &Inode,
) -> mkext4::Result<()> {
    let mut meta = inode.meta;
    meta.mtime.0 = meta.mtime.0.clamp(i32::MIN.into(), 3 << 32);
    builder.set_meta(handle, meta)?;
    for (name, value) in &inode.xattrs {
        match name.split_once('.') {
            Some(("system", "posix_acl_access" | "posix_acl_default")) => {
                builder.set_xattr(handle, name, &stored_acl(value))?
            }
            Some(("user" | "trusted" | "security", _)) => builder.set_xattr(handle, name, value)?,
            // Linux could not show it.
            _ => {}
        }
    }
    Ok(())
}

/// ext4 has a version of its own, and stores an id only for a named user or group.
fn stored_acl(value: &[u8]) -> Vec<u8> {
    const NAMED_TAGS: [u8; 2] = [0x02, 0x08];
    let entries = value.get(4..).unwrap_or_default().chunks_exact(8);
    let entries =
        entries.flat_map(|entry| if NAMED_TAGS.contains(&entry[0]) { entry } else { &entry[..4] });
    1u32.to_le_bytes().iter().chain(entries).copied().collect()
}

struct Sink<'a>(&'a File);

impl RegionSink for Sink<'_> {
    fn data(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn zeros(&mut self, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }
}

/// A file's bytes without its holes.
struct Data<'a> {
    file: Arc<File>,
    origin: &'a Origin,
    /// In `file`, the last first.
    ranges: Vec<Range<u64>>,
    /// The writer would pass it on as if it were its own.
    failure: Option<Error>,
}

impl<'a> Data<'a> {
    fn open(Content { origin, data, size_bytes }: &'a Content) -> Result<Self> {
        let (file, start) = match origin {
            Origin::Spool(file, start) => (file.clone(), *start),
            Origin::Path(path, identity) => {
                let open = || {
                    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
                    let now = file.metadata()?;
                    let is_same = (now.dev(), now.ino()) == *identity && now.len() >= *size_bytes;
                    is_same.then_some(file).ok_or(io::Error::other("it changed during the import"))
                };
                (open().map_err(Error::reading(path))?.into(), 0)
            }
        };
        let ranges =
            data.iter().rev().map(|range| start + range.start..start + range.end).collect();
        Ok(Self { file, origin, ranges, failure: None })
    }
}

impl Read for Data<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(range) = self.ranges.last_mut() else { return Ok(0) };
        let len = (range.end - range.start).min(into.len() as u64) as usize;
        if let Err(cause) = self.file.read_exact_at(&mut into[..len], range.start) {
            self.failure = Some(match self.origin {
                Origin::Path(path, _) => Error::reading(path)(cause),
                Origin::Spool(..) => Error::spooling(cause),
            });
            return Ok(0);
        }
        range.start += len as u64;
        self.ranges.pop_if(|range| range.is_empty());
        Ok(len)
    }
}
