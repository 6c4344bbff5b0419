//! Anything that `snapshot import` takes, as the bytes of a disk.
//!
//! A folder, a tar file or an OCI image is first gathered into a tree in memory, and that is
//! written out as ext4. The paths in an archive are never opened on this machine, so none can lead
//! out of the tree.

mod acl;
mod content;
mod detect;
mod error;
mod ext4;
mod folder;
mod input;
mod location;
mod oci;
mod options;
mod qcow2;
mod raw;
mod reader;
mod stream;
mod tar;
mod tree;
mod wrapper;

use std::path::Path;

use error::temporary_folder;
pub use error::{Error, ErrorKind, Result};
use input::Opened;
use location::Location;
use mica_format::{MAX_DISK_BYTES, SECTOR_BYTES, is_zero};
pub use options::Options;
use raw::{Footer, RawFile};
pub use reader::Piece;
use reader::Reader;
use tree::Tree;

pub struct Image {
    reader: Box<dyn Reader>,
    wanted_bytes: Option<u64>,
    warnings: Vec<String>,
    /// The size that the filesystem at the start of the image states for itself.
    filesystem_bytes: Option<u64>,
    has_ended: bool,
    /// Whether mica made the filesystem, in which case files may have moved since an earlier
    /// import.
    pub is_built: bool,
}

impl Image {
    /// `source` is a path, `-` for standard input, or an image's reference. It must not be called
    /// on a thread of an async runtime.
    pub fn open(source: &Path, options: &Options) -> Result<Self> {
        const COPY_OUT: &str = "Get the files with `podman create` and `podman cp`";
        let mut warnings = Vec::new();
        let (tree, unpack) = match Location::of(source)? {
            Location::Registry(reference) => {
                (oci::pull(&reference, options, &mut warnings)?, COPY_OUT.into())
            }
            Location::Path(path, tag) if path.is_dir() && path != Path::new("-") => {
                match oci::read_folder(&path, tag.as_deref(), options, &mut warnings)? {
                    Some(tree) => (tree, COPY_OUT.into()),
                    None => return Self::build(folder::read(&path)?, options, warnings),
                }
            }
            Location::Path(path, tag) => match (input::open_path(&path, options.raw)?, tag) {
                (Opened::Disk(reader), None) => return Self::new(reader, options, warnings),
                (Opened::Disk(_), Some(_)) => return Err(Error::has_no_tags(&path)),
                (Opened::Tar(file), tag) => {
                    match oci::read_archive(&file, &path, tag.as_deref(), options, &mut warnings)? {
                        Some(tree) => (tree, COPY_OUT.into()),
                        None => (
                            tar::read(file, &path, &mut warnings)?,
                            detect::command("Unpack it with `tar xf FILE`", &path),
                        ),
                    }
                }
            },
        };
        match wrapper::open_disk(&tree, source, &unpack, &mut warnings)? {
            Some(reader) => Self::new(reader, options, warnings),
            None => Self::build(tree, options, warnings),
        }
    }

    fn build(tree: Tree, options: &Options, warnings: Vec<String>) -> Result<Self> {
        (options.report)("Making the filesystem".into());
        let file = ext4::build(tree, options.size_bytes)?;
        let reader = Box::new(RawFile::new(file, &temporary_folder(), Footer::Keep)?);
        Ok(Self { is_built: true, ..Self::new(reader, options, warnings)? })
    }

    fn new(reader: Box<dyn Reader>, options: &Options, warnings: Vec<String>) -> Result<Self> {
        let image = Self {
            reader,
            wanted_bytes: options.size_bytes,
            warnings,
            filesystem_bytes: None,
            has_ended: false,
            is_built: false,
        };
        image.size_bytes().map(|_| image)
    }

    /// Returns what the user should know about the source. Reading pieces may add more.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.warnings.drain(..).chain(self.reader.take_warning()).collect()
    }

    /// Returns the next piece that is not all zeros.
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        loop {
            match self.reader.next_piece()? {
                Some((_, bytes)) if is_zero(&bytes) => _ = self.size_bytes()?,
                piece => {
                    match &piece {
                        Some((0, head)) => self.filesystem_bytes = detect::ext4_bytes(head),
                        Some(_) => {}
                        None => self.warn_if_truncated(),
                    }
                    return self.size_bytes().map(|_| piece);
                }
            }
        }
    }

    fn warn_if_truncated(&mut self) {
        let bytes = self.reader.size_bytes();
        let symptom = match self.filesystem_bytes {
            _ if std::mem::replace(&mut self.has_ended, true) => return,
            Some(stated) if stated > bytes => format!("but its filesystem has {stated}"),
            _ if !bytes.is_multiple_of(SECTOR_BYTES) => {
                "which is not a whole number of sectors, so it is padded with zeros".into()
            }
            _ => return,
        };
        self.warnings.push(format!(
            "the image has {bytes} bytes, {symptom}. Check that it was not cut short."
        ));
    }

    /// Returns the size of the disk. For a pipe or a compressed file, it grows with each piece.
    pub fn size_bytes(&self) -> Result<u64> {
        let bytes = self.reader.size_bytes();
        match self.wanted_bytes {
            _ if bytes > MAX_DISK_BYTES => Err(ErrorKind::Usage
                .error("the image is larger than 64 TiB, the most that a disk holds.")),
            Some(wanted) if wanted < bytes => Err(ErrorKind::Usage.error(format!(
                "--size is less than the image's {bytes} bytes. Raise it, or leave it out."
            ))),
            wanted => Ok(wanted.unwrap_or(bytes)),
        }
    }
}
