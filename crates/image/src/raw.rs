//! Raw images. Their holes are skipped.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::{Error, PIECE_BYTES, Piece, Reader, Result};

pub struct Raw {
    path: PathBuf,
    input: Input,
    offset: u64,
}

enum Input {
    /// With its size.
    File(File, u64),
    Pipe(Box<dyn Read + Send>),
}

impl Raw {
    pub fn of_file(mut file: File, path: &Path) -> Result<Self> {
        let size = file.seek(SeekFrom::End(0)).map_err(Error::reading(path))?;
        Ok(Self { path: path.into(), input: Input::File(file, size), offset: 0 })
    }

    pub fn of_pipe(pipe: impl Read + Send + 'static, path: &Path) -> Self {
        Self { path: path.into(), input: Input::Pipe(Box::new(pipe)), offset: 0 }
    }

    /// Moves over a hole, and reads what comes then.
    fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let (mut file, size) = match &mut self.input {
            Input::Pipe(pipe) => {
                return pipe.take(PIECE_BYTES).read_to_end(&mut bytes).map(|_| bytes);
            }
            Input::File(file, size) => (&*file, *size),
        };
        self.offset = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(self.offset)) {
            Ok(data) => data.min(size),
            Err(Errno::NXIO) if file.seek(SeekFrom::End(0))? < size => {
                return Err(io::Error::other("it shrank while it was read"));
            }
            Err(Errno::NXIO) => size,
            // It cannot tell holes from data.
            Err(_) => self.offset,
        };
        bytes.resize(PIECE_BYTES.min(size - self.offset) as usize, 0);
        file.read_exact_at(&mut bytes, self.offset).map(|()| bytes)
    }
}

impl Reader for Raw {
    fn next_piece(&mut self) -> Result<Option<Piece>> {
        let bytes = self.read().map_err(Error::reading(&self.path))?;
        let offset = self.offset;
        self.offset += bytes.len() as u64;
        Ok((!bytes.is_empty()).then_some((offset, bytes)))
    }

    fn size_bytes(&self) -> u64 {
        match self.input {
            Input::File(_, size) => size,
            Input::Pipe(_) => self.offset,
        }
    }
}
