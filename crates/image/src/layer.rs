//! Laying a tar stream over a tree, as the OCI image specification says.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Take};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use mica_format::is_zero;
use mkext4::{Meta, SpecialKind};
use tar::{EntryType, Header};

use crate::detect::{GZIP, SKIPPABLE, ZSTD};
use crate::tape::{Entry, Tape};
use crate::tree::{Content, Inode, Kind, Origin, Refusal, Tree};
use crate::{Error, ErrorKind, Result};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
const XATTR: &str = "SCHILY.xattr.";
const MAX_PATH_BYTES: usize = 4096;
/// So many zeros in a file become a hole.
const HOLE_BYTES: usize = 64 << 10;

/// Holds the contents of the files of all layers.
pub struct Spool {
    file: Arc<File>,
    end: u64,
    buffer: Vec<u8>,
}

enum Fault {
    Stream(io::Error),
    Spool(io::Error),
    Refused(Refusal),
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Stream(cause)
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// `stream` may be compressed with gzip or zstd. It is read to its end. `name` is for messages.
/// Returns whether it has ended as a whole archive does, which matters if no digest vouches for it.
pub fn apply(stream: impl Read, name: &str, spool: &mut Spool, tree: &mut Tree) -> Result<bool> {
    let damaged = |cause| Error::damaged(name, cause);
    let mut tape = Tape::new(decompress(stream).map_err(damaged)?);
    tree.begin_layer();
    while let Some(entry) = tape.next_entry().map_err(damaged)? {
        add(&entry, &mut tape.content, spool, tree).map_err(|fault| match fault {
            Fault::Stream(cause) => damaged(cause),
            Fault::Spool(cause) => Error::spooling(cause),
            Fault::Refused(why) => {
                let path: String =
                    String::from_utf8_lossy(&entry.path()).chars().take(200).collect();
                ErrorKind::Failed.error(format!(
                    "{path:?} in {name} cannot be imported: {why}. Pack the image anew."
                ))
            }
        })?;
    }
    let (mut rest, mut is_whole) = (tape.content.into_inner(), tape.has_ended);
    loop {
        match rest.read(&mut spool.buffer).map_err(damaged)? {
            0 => return Ok(is_whole),
            len => is_whole &= is_zero(&spool.buffer[..len]),
        }
    }
}

pub fn decompress<'a>(stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut stream = BufReader::with_capacity(HOLE_BYTES, stream);
    let head = stream.fill_buf()?;
    Ok(
        match (head.starts_with(GZIP), head.starts_with(ZSTD) || head.get(1..4) == Some(SKIPPABLE))
        {
            (true, _) => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
            (_, true) => Box::new(zstd::Decoder::with_buffer(stream)?),
            _ => Box::new(stream),
        },
    )
}

fn text(bytes: Vec<u8>) -> Result<String, Refusal> {
    let text = String::from_utf8(bytes).map_err(|_| "its path or its target is not UTF-8")?;
    if text.len() < MAX_PATH_BYTES {
        Ok(text)
    } else {
        Err("its path or its target has 4096 bytes or more")
    }
}

/// The folder and the name. A path that ends at a folder by `.` or `..` has no name.
fn split(path: &str) -> (&str, Option<&str>) {
    let path = path.trim_end_matches('/');
    match path.rsplit_once('/').unwrap_or(("", path)) {
        (_, "" | "." | "..") => (path, None),
        (folder, name) => (folder, Some(name)),
    }
}

fn add(
    entry: &Entry,
    content: &mut Take<impl Read>,
    spool: &mut Spool,
    tree: &mut Tree,
) -> Result<(), Fault> {
    let (path, header) = (text(entry.path())?, &entry.header);
    let (folder, name) = split(&path);
    if let Some(hidden) = name.and_then(|name| name.strip_prefix(WHITEOUT)) {
        let is_opaque = name == Some(OPAQUE);
        if let Some(folder) = tree.find_folder(folder)? {
            tree.white_out(folder, (!is_opaque).then_some(hidden));
        }
        return Ok(());
    }
    let device = || {
        Ok::<_, io::Error>((
            header.device_major()?.unwrap_or(0),
            header.device_minor()?.unwrap_or(0),
        ))
    };
    let kind = match header.entry_type() {
        _ if entry.records.keys().any(|key| key.starts_with("GNU.sparse.")) => {
            return Err("it is stored by tar's --sparse".into());
        }
        _ if has_textual_acl(entry) => {
            return Err("its ACL is stored by tar's --acls, without --xattrs".into());
        }
        EntryType::Link => {
            let target = text(entry.target())?;
            let (target_folder, target_name) = split(&target);
            let id = tree.find_folder(target_folder)?.zip(target_name);
            let id = id.and_then(|(folder, name)| tree.find(folder, name));
            let id =
                id.filter(|&id| !tree.is_folder(id)).ok_or("it links to no file of the image")?;
            let folder = tree.make_folder(folder)?;
            return Ok(tree.link(folder, name.ok_or("it has no name")?, id)?);
        }
        EntryType::Directory => Kind::Folder(Default::default()),
        EntryType::Regular if path.ends_with('/') => Kind::Folder(Default::default()),
        EntryType::Regular | EntryType::Continuous => Kind::File(spool.add(content)?),
        EntryType::Symlink => Kind::Link(text(entry.target())?),
        EntryType::Char => {
            Kind::Special(device().map(|(major, minor)| SpecialKind::Char { major, minor })?)
        }
        EntryType::Block => {
            Kind::Special(device().map(|(major, minor)| SpecialKind::Block { major, minor })?)
        }
        EntryType::Fifo => Kind::Special(SpecialKind::Fifo),
        _ => return Err("it is stored by tar's --sparse, or of an unknown kind".into()),
    };
    let id = |key, field| {
        u32::try_from(entry.number(key, field).unwrap_or(0))
            .map_err(|_| "its owner has over 32 bits")
    };
    let (uid, gid) = (id("uid", Header::uid)?, id("gid", Header::gid)?);
    let meta = Meta::new(header.mode()? as u16 & 0o7777, uid, gid, entry.time());
    let xattrs = entry
        .records
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(XATTR)?.into(), value.clone())));
    let (inode, folder) =
        (Inode { meta, xattrs: xattrs.collect(), kind }, tree.make_folder(folder)?);
    match (name, &inode.kind) {
        (Some(name), _) => tree.add(folder, name, inode).map(drop)?,
        (None, Kind::Folder(_)) => tree.set_attributes(folder, inode),
        (None, _) => return Err("it has no name".into()),
    }
    Ok(())
}

/// Without its ACL, such a file would give the ACL's mask to its group.
fn has_textual_acl(entry: &Entry) -> bool {
    ["access", "default"].iter().any(|kind| {
        let text = entry.records.get(&format!("SCHILY.acl.{kind}"));
        text.is_some_and(|text| text.windows(5).any(|word| word == b"mask:"))
            && !entry.records.contains_key(&format!("{XATTR}system.posix_acl_{kind}"))
    })
}

impl Spool {
    pub fn new() -> Result<Self> {
        Ok(Self { file: crate::temporary_file()?.into(), end: 0, buffer: vec![0; HOLE_BYTES] })
    }

    fn add(&mut self, content: &mut Take<impl Read>) -> Result<Content, Fault> {
        let (start, size_bytes, mut data) = (self.end, content.limit(), Vec::<Range<u64>>::new());
        for at in (0..size_bytes).step_by(HOLE_BYTES) {
            let bytes = &mut self.buffer[..(size_bytes - at).min(HOLE_BYTES as u64) as usize];
            content.read_exact(bytes)?;
            let end = at + bytes.len() as u64;
            if bytes.len() < HOLE_BYTES || !is_zero(bytes) {
                self.file.write_all_at(bytes, start + at).map_err(Fault::Spool)?;
                let from = data.pop_if(|last| last.end == at).map_or(at, |last| last.start);
                data.push(from..end);
            }
        }
        self.end += size_bytes;
        Ok(Content { origin: Origin::Spool(self.file.clone(), start), size_bytes, data })
    }
}
