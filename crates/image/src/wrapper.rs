//! Archives that only wrap a disk: an OVA, a cloud's `disk.raw` in a tar file, a Vagrant box, or a
//! KubeVirt container disk. A filesystem that holds such an archive's files would be of no use.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::content::Content;
use crate::detect::{self, SECTOR_BYTES};
use crate::input::{self, Opened};
use crate::reader::Reader;
use crate::stream::Compression;
use crate::tree::Tree;
use crate::{Error, Result};

/// An archive with more files is a filesystem.
const MAX_FILES: usize = 32;
/// A file beside the disk is taken for its description or its checksum up to this size.
const MAX_COMPANION_BYTES: u64 = 1 << 20;
const DISK_EXTENSIONS: [&str; 8] = ["raw", "img", "qcow2", "vhd", "vhdx", "vmdk", "vdi", "ext4"];

struct Member<'a> {
    path: PathBuf,
    content: &'a Content,
}

/// Opens the disk that `tree` wraps, or returns `None` if it is an ordinary tree of files. `source`
/// is where the tree came from, and `unpack` says how a user gets the files out of that.
pub fn open_disk(
    tree: &Tree,
    source: &Path,
    unpack: &str,
    warnings: &mut Vec<String>,
) -> Result<Option<Box<dyn Reader>>> {
    let refuse = |what: String| Error::usage(source, format!("holds {what}"));
    if tree.find(Tree::TOP, b"ova.xml").is_some() {
        return Err(refuse("a Xen export. Convert its disk first, with `xva-img`.".into()));
    }
    let (mut disks, mut others) = (Vec::new(), Vec::new());
    let Some((members, is_flat)) = top_members(tree) else { return Ok(None) };
    for member in members {
        if member.is_disk()? { &mut disks } else { &mut others }.push(member);
    }
    let is_appliance = others.iter().any(|it| it.has_extension(&["ovf"]));
    let names = |members: &[Member]| {
        members.iter().map(|it| format!("{:?}", it.path)).collect::<Vec<_>>().join(", ")
    };
    let disk = match &disks[..] {
        [] if !is_flat => return Ok(None),
        _ if !is_flat => {
            warnings.push(format!("{} also has directories or links, so it becomes a filesystem that holds {} as a file. If you want the disk itself: {unpack}, and import that.", source.display(), names(&disks)));
            return Ok(None);
        }
        [] if !is_appliance => return Ok(None),
        [disk] if is_appliance || others.iter().all(Member::is_small) => disk,
        _ => {
            disks.append(&mut others);
            return Err(refuse(format!(
                "a machine's files, and not just one disk: {}. {unpack}, and import a disk, or the folder for a filesystem with all of them.",
                names(&disks)
            )));
        }
    };
    let cannot = |why: &str| format!("the disk {:?}. {unpack}, and import that. {why}", disk.path);
    let reader = match input::open(disk.content.to_file()?, &disk.path, false) {
        Ok(Opened::Disk(reader)) => reader,
        Ok(Opened::Tar(_)) => return Err(refuse(cannot("It is a tar file itself."))),
        Err(error) => return Err(Error { kind: error.kind, ..refuse(cannot(&error.message)) }),
    };
    if !others.is_empty() {
        warnings.push(format!("took the disk {:?}, and left out {}.", disk.path, names(&others)));
    }
    Ok(Some(reader))
}

/// Descends through folders that hold only another folder, and returns the regular files there, and
/// whether there is nothing else. Returns `None` if there are too many entries for a wrapper.
fn top_members(tree: &Tree) -> Option<(Vec<Member<'_>>, bool)> {
    let (mut folder, mut path) = (Tree::TOP, PathBuf::new());
    loop {
        // macOS adds a file with this prefix for the attributes of each other one.
        let entries = tree.entries(folder).filter(|(name, _)| !name.starts_with(b"._"));
        let entries = entries.map(|(name, id)| (path.join(OsStr::from_bytes(name)), id));
        let mut entries: Vec<_> = entries.take(MAX_FILES + 1).collect();
        match entries[..] {
            [(_, id)] if tree.is_folder(id) => (path, folder) = entries.pop()?,
            _ if entries.len() > MAX_FILES => return None,
            _ => {
                let is_flat = entries.iter().all(|(_, id)| tree.content(*id).is_some());
                let member = |(path, id)| Some(Member { path, content: tree.content(id)? });
                return Some((entries.into_iter().filter_map(member).collect(), is_flat));
            }
        }
    }
}

impl Member<'_> {
    fn is_small(&self) -> bool {
        self.content.size_bytes <= MAX_COMPANION_BYTES
    }

    fn has_extension(&self, extensions: &[&str]) -> bool {
        has_extension(&self.path, extensions)
    }

    /// A raw disk need not have any magic number, so its name counts too.
    fn is_disk(&self) -> Result<bool> {
        if self.has_extension(&Compression::EXTENSIONS) {
            return Ok(has_extension(&self.path.with_extension(""), &DISK_EXTENSIONS));
        }
        let size = self.content.size_bytes;
        let is_whole_sectors = size > 0 && size.is_multiple_of(SECTOR_BYTES);
        let is_named_so = self.has_extension(&DISK_EXTENSIONS);
        // Some magic numbers have two bytes, which one file in 65,536 has by chance.
        let is_plausible = is_named_so || is_whole_sectors || !self.is_small();
        Ok(is_named_so && is_whole_sectors
            || is_plausible && detect::is_disk(&self.content.head(detect::HEAD_BYTES)?))
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|it| own.eq_ignore_ascii_case(it)))
}
