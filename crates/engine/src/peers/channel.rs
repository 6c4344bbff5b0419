//! Sending and receiving messages on a connection. A call that is cancelled leaves it unusable.

use std::io;

use mica_format::peer::{self, MAX_MESSAGE_BYTES, Reply};
use minicbor::{Decode, Encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};

use super::Connection;

const READ_BUFFER_BYTES: usize = 32 << 10;
/// A peer's own words are cut to this length.
const MAX_REASON_CHARS: usize = 300;

/// Each text continues a sentence that begins with the other node's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PeerError {
    #[error("cannot be reached, because this node has no peer address")]
    NoPeers,
    #[error("is not registered in the store")]
    NotRegistered,
    #[error("cannot be reached ({0})")]
    Unreachable(String),
    #[error("does not answer")]
    Silent,
    #[error("is too slow")]
    Slow,
    #[error("sent a message that {0}")]
    Malformed(String),
    #[error("{0}")]
    Refused(String),
}

impl From<io::Error> for PeerError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Unreachable("it closed the connection".into()),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl PeerError {
    pub(crate) fn unexpected() -> Self {
        Self::Malformed("is out of place".into())
    }
}

/// Makes a peer's own words safe to show.
pub fn printable(text: &str) -> String {
    text.chars().filter(|it| !it.is_control()).take(MAX_REASON_CHARS).collect()
}

pub struct Channel {
    pub sender: Sender,
    pub receiver: Receiver,
}

pub struct Sender {
    stream: WriteHalf<Box<dyn Connection>>,
    unsent: Vec<u8>,
}

pub struct Receiver(BufReader<ReadHalf<Box<dyn Connection>>>);

impl Channel {
    pub fn new(connection: Box<dyn Connection>) -> Self {
        let (reading, stream) = tokio::io::split(connection);
        let receiver = Receiver(BufReader::with_capacity(READ_BUFFER_BYTES, reading));
        Self { sender: Sender { stream, unsent: Vec::new() }, receiver }
    }
}

impl Sender {
    /// The message goes out with the next [`Self::flush`].
    pub fn push(&mut self, message: &impl Encode<()>) {
        peer::encode(message, &mut self.unsent);
    }

    pub async fn flush(&mut self) -> Result<(), PeerError> {
        self.stream.write_all(&std::mem::take(&mut self.unsent)).await?;
        Ok(self.stream.flush().await?)
    }

    pub async fn send(&mut self, message: &(impl Encode<()> + Sync)) -> Result<(), PeerError> {
        self.push(message);
        self.flush().await
    }
}

impl Receiver {
    pub async fn receive<T: for<'a> Decode<'a, ()>>(
        &mut self,
        max_bytes: usize,
    ) -> Result<T, PeerError> {
        let len = self.0.read_u32_le().await? as usize;
        if len > max_bytes {
            return Err(PeerError::Malformed(format!("has {len} bytes, of {max_bytes} at most")));
        }
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).await?;
        peer::decode(&bytes).map_err(|cause| PeerError::Malformed(cause.to_string()))
    }

    /// A refusal becomes an error.
    pub async fn reply(&mut self) -> Result<Reply, PeerError> {
        match self.receive(MAX_MESSAGE_BYTES).await? {
            Reply::Refused(reason) => Err(PeerError::Refused(printable(&reason))),
            reply => Ok(reply),
        }
    }
}
