//! Writing an image: to a file, with holes for its zeros, or to standard output.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use mica_api::{Error, ErrorKind, Result};
use mica_node::is_zero;
use tempfile::NamedTempFile;

const PAGE: usize = 4096;

/// A file that gets its name only once it is whole.
pub struct RawTarget {
    path: PathBuf,
    dir: PathBuf,
    file: NamedTempFile,
}

impl RawTarget {
    pub fn create(path: &Path) -> Result<Self> {
        // If the path is a symbolic link, its target is replaced and the link stays.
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

/// Standard output. It cannot have holes, so it gets every zero.
pub struct RawStream {
    /// It bypasses the standard library's buffer, which would search the data for newlines.
    output: File,
    written: u64,
    zeros: Vec<u8>,
}

impl RawStream {
    pub fn open() -> Result<Self> {
        if io::stdout().is_terminal() {
            return Err(ErrorKind::Usage
                .error("standard output is a terminal. Redirect it, or give the name of a file."));
        }
        let output = io::stdout().as_fd().try_clone_to_owned().map_err(Self::failed)?.into();
        Ok(Self { output, written: 0, zeros: vec![0; 1 << 20] })
    }

    /// Offsets must rise.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        while self.written < offset {
            let len = (offset - self.written).min(self.zeros.len() as u64);
            self.output.write_all(&self.zeros[..len as usize]).map_err(Self::failed)?;
            self.written += len;
        }
        self.written += bytes.len() as u64;
        self.output.write_all(bytes).map_err(Self::failed)
    }

    fn failed(cause: io::Error) -> Error {
        ErrorKind::Failed
            .error(format!("cannot write to standard output: {cause}. The image is incomplete."))
    }
}
