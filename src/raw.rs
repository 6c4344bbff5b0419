//! Raw image files, whose holes are skipped when read and kept when written.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use mica_node::api::image::Piece;
use mica_node::{Error, ErrorKind, MAX_DISK_BYTES, Result, is_zero};
use tempfile::NamedTempFile;

const PIECE_BYTES: u64 = 1 << 20;
const PAGE: usize = 4096;
/// Files that would give a disk of nonsense if they were taken for raw: the magic bytes, the
/// format, and the command that makes a raw image of it.
const OTHER_FORMATS: [(&[u8], &str, &str); 6] = [
    (b"QFI\xfb", "qcow2", "qemu-img convert -O raw"),
    (b"KDMV", "vmdk", "qemu-img convert -O raw"),
    (b"vhdxfile", "vhdx", "qemu-img convert -O raw"),
    (b"\xfd7zXZ\0", "xz", "xz -dk"),
    (b"\x1f\x8b\x08\0", "gzip", "gzip -dk"),
    (b"\x1f\x8b\x08\x08", "gzip", "gzip -dk"),
];

pub struct RawSource {
    path: PathBuf,
    file: File,
    /// `None` for a pipe.
    pub size: Option<u64>,
    offset: u64,
}

impl RawSource {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let file = if path == Path::new("-") {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let mut file = file.map_err(Error::file("read", path))?;
        let refuse = |why: &str| Err(ErrorKind::Usage.error(format!("{} {why}", path.display())));
        if file.metadata().is_ok_and(|metadata| metadata.is_dir()) {
            return refuse("is a folder. Give a raw image.");
        }
        match file.seek(SeekFrom::End(0)).ok() {
            Some(0) => refuse("is empty. Give a raw image."),
            Some(size) if size > MAX_DISK_BYTES => {
                refuse("is larger than 64 TiB, the most that a disk holds.")
            }
            size => Ok(Self { path: path.into(), file, size, offset: 0 }),
        }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next piece that is not all zeros, and at last the end.
    pub fn next(&mut self) -> Result<Piece> {
        loop {
            let bytes = self.read().map_err(Error::file("read", &self.path))?;
            let offset = self.offset;
            self.offset += bytes.len() as u64;
            if let Some((_, format, command)) =
                OTHER_FORMATS.iter().find(|(magic, ..)| offset == 0 && bytes.starts_with(magic))
            {
                let path = self.path.display();
                return Err(ErrorKind::Usage.error(format!(
                    "{path} is in {format} format. Make a raw image of it first, with `{command}`."
                )));
            }
            if bytes.is_empty() {
                return Ok(Piece::End { size: offset });
            }
            if !is_zero(&bytes) {
                return Ok(Piece::Data { offset, bytes });
            }
        }
    }

    /// Moves over a hole, and reads what comes then.
    fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let Some(size) = self.size else {
            (&self.file).take(PIECE_BYTES).read_to_end(&mut bytes)?;
            return Ok(bytes);
        };
        self.offset = match rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(self.offset)) {
            Ok(data) => data.min(size),
            Err(rustix::io::Errno::NXIO) if self.file.seek(SeekFrom::End(0))? < size => {
                return Err(io::Error::other("it shrank while it was read"));
            }
            Err(rustix::io::Errno::NXIO) => size,
            // It cannot tell holes from data.
            Err(_) => self.offset,
        };
        bytes.resize(PIECE_BYTES.min(size - self.offset) as usize, 0);
        self.file.read_exact_at(&mut bytes, self.offset)?;
        Ok(bytes)
    }
}

/// A file that gets its name only once it is whole.
pub struct RawTarget {
    path: PathBuf,
    dir: PathBuf,
    file: NamedTempFile,
}

impl RawTarget {
    pub fn create(path: &Path) -> Result<Self> {
        // Through a link, so that the link stays.
        let path = std::fs::canonicalize(path)
            .or_else(|_| std::path::absolute(path))
            .map_err(Error::file("write", path))?;
        if path.exists() && !path.is_file() {
            return Err(ErrorKind::Usage.error(format!(
                "{} is not a regular file. Give the name of one.",
                path.display()
            )));
        }
        let dir = path.parent().unwrap_or(&path).to_owned();
        let file =
            tempfile::Builder::new().prefix(".mica-export-").suffix(".partial").tempfile_in(&dir);
        Ok(Self {
            file: file.map_err(|error| Error::file("write in", &dir)(error.kind().into()))?,
            path,
            dir,
        })
    }

    pub fn write(&self, mut offset: u64, bytes: &[u8]) -> Result<()> {
        let zeros: Vec<_> = bytes.chunks(PAGE).map(is_zero).collect();
        let mut rest = bytes;
        for run in zeros.chunk_by(|a, b| a == b) {
            let (now, later) = rest.split_at(rest.len().min(run.len() * PAGE));
            if !run[0] {
                self.file
                    .as_file()
                    .write_all_at(now, offset)
                    .map_err(Error::file("write", &self.path))?;
            }
            (offset, rest) = (offset + now.len() as u64, later);
        }
        Ok(())
    }

    pub fn finish(self, size: u64) -> Result<()> {
        let finish = || {
            self.file.as_file().set_len(size)?;
            self.file.as_file().sync_all()?;
            self.file.persist(&self.path)?;
            File::open(&self.dir)?.sync_all()
        };
        finish().map_err(Error::file("write", &self.path))
    }
}
