//! Opening a file or a pipe, through any compression, as a disk or as a tar file.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use mica_format::is_zero;

use crate::detect::{self, Format};
use crate::qcow2::Qcow2;
use crate::raw::{Footer, RawFile, RawStream};
use crate::reader::Reader;
use crate::stream::{self, Stream};
use crate::{Error, Result};

/// How many times over a file may be compressed.
const MAX_COMPRESSIONS: usize = 4;

pub enum Opened {
    Disk(Box<dyn Reader>),
    Tar(File),
}

/// `-` is standard input.
pub fn open_path(path: &Path, as_raw: bool) -> Result<Opened> {
    let file = match path == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    open(file.map_err(Error::reading(path))?, path, as_raw)
}

/// `path` is for messages.
pub fn open(mut file: File, path: &Path, as_raw: bool) -> Result<Opened> {
    let footer = if as_raw { Footer::Keep } else { Footer::Detect };
    // Standard input may be a file of which a part has been read. It is then read like a pipe.
    let is_at_start = file.stream_position().is_ok_and(|at| at == 0);
    // This stays set as long as no decompressor has been put in front of the file.
    let mut seekable = file.try_clone().ok().filter(|_| is_at_start);
    let mut stream: Stream = Box::new(file);
    for _ in 0..=MAX_COMPRESSIONS {
        let head;
        (head, stream) = stream::peek(stream, detect::HEAD_BYTES).map_err(Error::decoding(path))?;
        if head.is_empty() {
            return Err(Error::usage(path, "is empty. Give an image."));
        }
        let format = if as_raw { Format::Raw } else { Format::of(&head, path)? };
        let disk: Box<dyn Reader> = match (format, seekable.take()) {
            (Format::Compressed(compression), _) => {
                stream = compression.decoder(stream).map_err(Error::decoding(path))?;
                continue;
            }
            (Format::Tar, Some(file)) => return Ok(Opened::Tar(file)),
            (Format::Tar, None) => return spool(stream, path).map(Opened::Tar),
            (Format::Qcow2, Some(file)) => Box::new(Qcow2::open(file, path)?),
            (Format::Qcow2, None) => Box::new(Qcow2::open(spool(stream, path)?, path)?),
            (Format::Raw, Some(file)) => Box::new(RawFile::new(file, path, footer)?),
            (Format::Raw, None) => Box::new(RawStream::new(stream, path, footer)),
        };
        return Ok(Opened::Disk(disk));
    }
    Err(Error::usage(path, "is compressed more than 4 times over. Decompress it first."))
}

/// Copies the stream to a sparse temporary file, for a format that is not read in order.
fn spool(stream: Stream<'static>, path: &Path) -> Result<File> {
    let (file, mut pieces) =
        (crate::content::temporary_file()?, RawStream::new(stream, path, Footer::Keep));
    while let Some((offset, bytes)) = pieces.next_piece()? {
        if !is_zero(&bytes) {
            file.write_all_at(&bytes, offset).map_err(Error::spooling)?;
        }
    }
    file.set_len(pieces.size_bytes()).map_err(Error::spooling)?;
    Ok(file)
}
