//! Unpacking tar streams into a tree: a plain archive, or the layers of an OCI image.

mod attributes;
mod pax;
mod reader;
mod sparse;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use attributes::{Accounts, TextAcl};
use mica_format::is_zero;
use mkext4::{Meta, SpecialKind};
pub use reader::header_of;
use reader::{Entry, Reader};
use sparse::BLOCK_BYTES;
use tar::EntryType;

use crate::content::Spool;
use crate::stream;
use crate::tree::{Id, Inode, Kind, Refusal, Tree};
use crate::{Error, ErrorKind, Result};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_PATH_BYTES: usize = 4096;
/// GNU tar's incremental archives give a folder this type, with a list of its names as the content.
const DUMPED_FOLDER: u8 = b'D';

/// A tree, and the contents of its files.
pub struct Unpacker {
    pub tree: Tree,
    spool: Spool,
}

/// What comes after an archive's last entry.
enum Ending {
    Marker,
    Nothing,
    /// An end marker, and then more than zeros.
    MoreData,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Whiteouts {
    Remove,
    /// Outside an OCI image, they are files like any other.
    AreFiles,
}

enum Fault {
    Refused(Refusal),
    Other(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Unpacks a plain archive as GNU tar would.
pub fn read(mut file: File, path: &Path, warnings: &mut Vec<String>) -> Result<Tree> {
    file.rewind().map_err(Error::reading(path))?;
    let (mut unpacker, name) = (Unpacker::new()?, path.display().to_string());
    match unpacker.unpack(file, &name, Whiteouts::AreFiles)? {
        Ending::Marker => {}
        Ending::Nothing => warnings.push(format!(
            "{name} has no end marker. If it was cut short, the files after the cut are missing."
        )),
        Ending::MoreData => return Err(Error::damaged(name, "data follows its end marker")),
    }
    Ok(unpacker.tree)
}

impl Unpacker {
    pub fn new() -> Result<Self> {
        Ok(Self { tree: Tree::default(), spool: Spool::new()? })
    }

    /// Lays a layer over the tree, as the OCI image specification says. It may be compressed, and
    /// is read to its end. `name` is for messages.
    pub fn add_layer(&mut self, layer: impl Read + Send, name: &str) -> Result<()> {
        let damaged = |cause| Error::damaged(name, cause);
        let plain = stream::decompress(layer).map_err(damaged)?;
        let (head, mut plain) = stream::peek(plain, BLOCK_BYTES).map_err(damaged)?;
        if header_of(&head).is_some() {
            self.tree.begin_layer();
            return self.unpack(plain, name, Whiteouts::Remove).map(drop);
        }
        // An archive without entries is only zeros. Reading to the end also checks the digest.
        match is_all_zeros(&mut plain).map_err(damaged)? {
            true => Ok(()),
            false => Err(ErrorKind::Usage.error(format!(
                "{name} is not a tar file, so this is not a container image. If it is an artifact that holds a disk, get the file with `oras pull`, and import that."
            ))),
        }
    }

    fn unpack(&mut self, stream: impl Read, name: &str, whiteouts: Whiteouts) -> Result<Ending> {
        let damaged = |cause| Error::damaged(name, cause);
        let refuse = |path: &[u8], why| {
            let path: String = String::from_utf8_lossy(path).chars().take(200).collect();
            ErrorKind::Failed.error(format!(
                "{path:?} in {name} cannot be imported: {why}. Pack the image again."
            ))
        };
        let (mut reader, mut acls) = (Reader::new(BufReader::new(stream)), Vec::new());
        while let Some(entry) = reader.next_entry().map_err(damaged)? {
            match self.add(&entry, &mut reader.content, name, whiteouts) {
                Ok(Some(id)) => acls.extend(TextAcl::all_of(&entry, id, &self.tree)),
                Ok(None) => {}
                Err(Fault::Refused(why)) => return Err(refuse(&entry.path(), why)),
                Err(Fault::Other(error)) => return Err(error),
            }
        }
        let only_zeros_follow = is_all_zeros(reader.content.get_mut()).map_err(damaged)?;
        if !acls.is_empty() {
            let accounts = Accounts::of(&self.tree)?;
            for acl in acls {
                acl.apply(&accounts, &mut self.tree).map_err(|why| refuse(&acl.path, why))?;
            }
        }
        Ok(match (reader.has_ended, only_zeros_follow) {
            (true, true) => Ending::Marker,
            (true, false) => Ending::MoreData,
            (false, _) => Ending::Nothing,
        })
    }

    /// Returns the inode that received the entry's attributes. Hard links and whiteouts have none.
    fn add(
        &mut self,
        entry: &Entry,
        content: &mut impl Read,
        archive: &str,
        whiteouts: Whiteouts,
    ) -> Result<Option<Id>, Fault> {
        let (path, target, header) = (entry.path(), entry.target(), &entry.header);
        if path.len().max(target.len()) >= MAX_PATH_BYTES {
            return Err("its path or its target has 4096 bytes or more".into());
        }
        let ((folder, name), tree) = (split(&path), &mut self.tree);
        if whiteouts == Whiteouts::Remove
            && let Some(hidden) = name.and_then(|name| name.strip_prefix(WHITEOUT))
        {
            if let Some(folder) = tree.find_folder(folder)? {
                tree.white_out(folder, (name != Some(OPAQUE)).then_some(hidden));
            }
            return Ok(None);
        }
        let device = || match (header.device_major(), header.device_minor()) {
            (Ok(major), Ok(minor)) => Ok((major.unwrap_or(0), minor.unwrap_or(0))),
            _ => Err("its device number does not parse"),
        };
        let kind = match header.entry_type() {
            EntryType::Link => {
                let (target_folder, target_name) = split(&target);
                let id = tree.find_folder(target_folder)?.zip(target_name);
                let id = id.and_then(|(folder, name)| tree.find(folder, name));
                let id = id.filter(|&id| !tree.is_folder(id));
                let id = id.ok_or("it links to no file of the image")?;
                let folder = tree.make_folder(folder)?;
                tree.link(folder, name.ok_or("it has no name")?, id)?;
                return Ok(None);
            }
            kind if kind.is_dir() || kind.as_byte() == DUMPED_FOLDER => {
                Kind::Folder(Default::default())
            }
            EntryType::Regular if path.ends_with(b"/") => Kind::Folder(Default::default()),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let (map, explain) = (&entry.map, |cause| Error::damaged(archive, cause));
                Kind::File(self.spool.add(content, &map.regions, map.size_bytes, explain)?)
            }
            EntryType::Symlink => Kind::Link(target),
            EntryType::Char => {
                Kind::Special(device().map(|(major, minor)| SpecialKind::Char { major, minor })?)
            }
            EntryType::Block => {
                Kind::Special(device().map(|(major, minor)| SpecialKind::Block { major, minor })?)
            }
            EntryType::Fifo => Kind::Special(SpecialKind::Fifo),
            _ => return Err("it is of a kind that mica does not know".into()),
        };
        let (uid, gid) = entry.owner().ok_or("its uid or its gid is not a 32-bit number")?;
        let mode = header.mode().map_err(|_| "its mode does not parse")? as u16 & 0o7777;
        let meta = Meta::new(mode, uid, gid, entry.time().ok_or("its time does not parse")?);
        let inode = Inode { meta, xattrs: attributes::xattrs(entry)?, kind };
        let folder = tree.make_folder(folder)?;
        match (name, &inode.kind) {
            (Some(name), _) => Ok(Some(tree.add(folder, name, inode)?)),
            (None, Kind::Folder(_)) => {
                tree.set_attributes(folder, inode);
                Ok(Some(folder))
            }
            (None, _) => Err("it has no name".into()),
        }
    }
}

/// Reads the stream to its end.
fn is_all_zeros(stream: &mut impl Read) -> io::Result<bool> {
    let (mut stream, mut all_zeros) = (BufReader::new(stream), true);
    loop {
        let bytes = stream.fill_buf()?;
        let len = bytes.len();
        if len == 0 {
            return Ok(all_zeros);
        }
        all_zeros &= is_zero(bytes);
        stream.consume(len);
    }
}

/// Splits a path into its folder and its name. A path that ends in `.` or `..` has no name.
fn split(mut path: &[u8]) -> (&[u8], Option<&[u8]>) {
    while let Some(shorter) = path.strip_suffix(b"/") {
        path = shorter;
    }
    match path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1)) {
        (_, b"" | b"." | b"..") => (path, None),
        (folder, name) => (folder, Some(name)),
    }
}
