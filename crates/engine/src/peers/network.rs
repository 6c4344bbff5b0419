//! The network, as a parameter.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

/// A reliable stream of bytes in each direction. What is written may wait for a flush.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Both ends of a connection have proven that they have the private half of their keys.
#[async_trait]
pub trait Network: Send + Sync {
    fn public_key(&self) -> Vec<u8>;

    /// Fails if the node at `address` has another key.
    async fn connect(&self, address: &str, public_key: &[u8]) -> io::Result<Box<dyn Connection>>;

    /// Returns the next caller with its public key, which may be anybody's. It can be cancelled.
    async fn accept(&self) -> (Vec<u8>, Box<dyn Connection>);
}

#[derive(Clone)]
pub struct PeerOptions {
    pub network: Arc<dyn Network>,
    /// Other nodes connect to this `HOST:PORT`.
    pub address: String,
    pub zone: Option<String>,
}
