//! A sparse image as the body of a request or a reply.
//!
//! The caller reads and writes its own files, so the daemon never opens a path for anyone. The
//! body is a run of pieces, each an offset (8 bytes), a length (4 bytes) and that many bytes. A
//! piece of length 0 ends it, and its offset is the image's size. A body without one is incomplete.

use std::io;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

use crate::{Error, ErrorKind, Result};

pub const MAX_PIECE_BYTES: usize = 4 << 20;
/// This offset marks a piece that holds an error, as JSON.
const FAILED: u64 = u64::MAX;

pub enum Piece {
    Data { offset: u64, bytes: Vec<u8> },
    End { size: u64 },
}

pub fn encode(piece: Result<Piece>) -> [Bytes; 2] {
    let (offset, bytes) = match piece {
        Ok(Piece::Data { offset, bytes }) => (offset, bytes),
        Ok(Piece::End { size }) => (size, Vec::new()),
        Err(error) => (FAILED, serde_json::to_vec(&error).unwrap_or_default()),
    };
    [[&offset.to_be_bytes()[..], &(bytes.len() as u32).to_be_bytes()].concat().into(), bytes.into()]
}

pub struct Reader(Box<dyn AsyncRead + Send + Unpin>);

impl Reader {
    pub fn new<E: std::error::Error + Send + Sync + 'static>(
        body: impl Stream<Item = Result<Bytes, E>> + Send + Unpin + 'static,
    ) -> Self {
        Self(Box::new(StreamReader::new(body.map_err(io::Error::other))))
    }

    pub async fn next(&mut self) -> Result<Piece> {
        let cut = |_| ErrorKind::Refused.error("the image's transfer was cut short. Try again.");
        let (offset, len) =
            (self.0.read_u64().await.map_err(cut)?, self.0.read_u32().await.map_err(cut)?);
        if len as usize > MAX_PIECE_BYTES {
            return Err(ErrorKind::Usage.error("a piece of an image is at most 4 MiB."));
        }
        let mut bytes = vec![0; len as usize];
        self.0.read_exact(&mut bytes).await.map_err(cut)?;
        match (offset, len) {
            (FAILED, _) => {
                Err(serde_json::from_slice::<Error>(&bytes)
                    .unwrap_or_else(|error| cut(error.into())))
            }
            (size, 0) => Ok(Piece::End { size }),
            _ => Ok(Piece::Data { offset, bytes }),
        }
    }

    /// Reads on to the end, so that a sender which is still sending gets to see the reply.
    pub async fn drain(mut self) {
        let _ = tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await;
    }
}
