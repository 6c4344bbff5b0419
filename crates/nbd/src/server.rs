//! Listening for the clients of one disk.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_engine::Block;
use rustix::net::sockopt;
use tokio::net::{TcpListener, UnixListener, UnixSocket};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::Queues;
use crate::handshake::{Offer, negotiate};
use crate::wire::Terms;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// Further clients of the disk wait until one leaves.
const MAX_CLIENTS: usize = 256;
/// Lets a long reply leave in one call. The kernel may grant less.
const SEND_BUFFER_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// Serves until it is closed or dropped.
pub struct Server {
    address: Address,
    /// Everything that can reach the disk holds a receiver.
    closing: watch::Sender<bool>,
}

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

enum Client {
    Unix(tokio::net::UnixStream),
    Tcp(tokio::net::TcpStream),
}

struct Export {
    name: String,
    block: Arc<dyn Block>,
    queues: Arc<Queues>,
}

/// Listens on a socket that only its owner can use. A dead socket at `path` is replaced.
pub fn bind_private(path: &Path) -> io::Result<UnixListener> {
    if let Ok(existing) = fs::symlink_metadata(path) {
        let refused = || {
            std::os::unix::net::UnixStream::connect(path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        if !existing.file_type().is_socket() || !refused() {
            return Err(ErrorKind::AddrInUse.into());
        }
        fs::remove_file(path)?;
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    // Nobody can connect before it listens.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    socket.listen(1024)
}

impl Server {
    pub async fn start(
        queues: &Arc<Queues>,
        address: &Address,
        name: &str,
        block: Arc<dyn Block>,
    ) -> io::Result<Self> {
        let (listener, address) = match address {
            Address::Unix(path) => (Listener::Unix(bind_private(path)?), address.clone()),
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                let bound = listener.local_addr()?;
                (Listener::Tcp(listener), Address::Tcp(bound))
            }
        };
        let (closing, watching) = watch::channel(false);
        let export = Arc::new(Export { name: name.into(), block, queues: queues.clone() });
        tokio::spawn(until_closed(watching.clone(), export.accept(listener, watching)));
        Ok(Self { address, closing })
    }

    /// With the port that the kernel chose, if 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Hangs up on all clients. Once it returns, no request of theirs can reach the disk.
    pub async fn close(self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            let _ = fs::remove_file(path);
        }
    }
}

async fn until_closed<T>(
    mut closing: watch::Receiver<bool>,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        _ = closing.wait_for(|closing| *closing) => None,
        result = work => Some(result),
    }
}

impl Export {
    async fn accept(self: Arc<Self>, listener: Listener, closing: watch::Receiver<bool>) {
        let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
        while let Ok(seat) = seats.clone().acquire_owned().await {
            let accepted = match &listener {
                Listener::Unix(listener) => {
                    listener.accept().await.map(|(stream, _)| Client::Unix(stream))
                }
                Listener::Tcp(listener) => {
                    listener.accept().await.map(|(stream, _)| Client::Tcp(stream))
                }
            };
            let (export, closing) = (self.clone(), closing.clone());
            match accepted {
                Ok(client) => drop(tokio::spawn(async move {
                    if let Err(error) = export.serve(client, closing).await {
                        tracing::debug!(
                            "a client of disk \"{}\" was dropped: {error}",
                            export.name
                        );
                    }
                    drop(seat);
                })),
                // Out of descriptors, most likely. Some will be closed.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn serve(&self, client: Client, closing: watch::Receiver<bool>) -> io::Result<()> {
        let Some(agreed) =
            until_closed(closing.clone(), timeout(HANDSHAKE_TIMEOUT, self.greet(client))).await
        else {
            return Ok(());
        };
        let Some((socket, terms)) = agreed?? else { return Ok(()) };
        let outbox = self.queues.add(socket, self.block.clone(), terms, closing.clone())?;
        until_closed(closing, outbox.closed.subscribe().wait_for(|closed| *closed)).await;
        outbox.close();
        Ok(())
    }

    async fn greet(&self, client: Client) -> io::Result<Option<(OwnedFd, Terms)>> {
        let offer = Offer {
            name: &self.name,
            size_bytes: self.block.size_bytes(),
            read_only: self.block.is_read_only(),
        };
        let (terms, socket): (_, OwnedFd) = match client {
            Client::Unix(mut stream) => {
                sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER_BYTES)?;
                (negotiate(&mut stream, offer).await?, stream.into_std()?.into())
            }
            Client::Tcp(mut stream) => {
                stream.set_nodelay(true)?;
                sockopt::set_socket_keepalive(&stream, true)?;
                (negotiate(&mut stream, offer).await?, stream.into_std()?.into())
            }
        };
        Ok(terms.map(|terms| (socket, terms)))
    }
}
