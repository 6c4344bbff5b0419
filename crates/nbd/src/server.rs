//! Listening for the clients of one disk.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_block::Block;
use mica_queue::Queues;
use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::net::{TcpListener, UnixListener, UnixSocket};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::connection::{Client, ConnectionState};
use crate::handshake::{ExportInfo, negotiate_with_sectors};
use crate::phase::{Phase, while_serving};
use crate::wire::Terms;

/// How long a restart waits for a handshake that has begun.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(100);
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

/// Serves until it is closed or handed over.
pub struct Server {
    address: Address,
    listener: OwnedFd,
    export: Arc<Export>,
    /// Everything that can reach the disk holds a receiver.
    phase: watch::Sender<Phase>,
}

/// A server's sockets, on their way to another process. Its clients only notice a pause.
pub struct Handover {
    pub listener: OwnedFd,
    /// Each client's socket, with the encoded state of its connection.
    pub clients: Vec<(OwnedFd, Vec<u8>)>,
}

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

enum Stream {
    Unix(tokio::net::UnixStream),
    Tcp(tokio::net::TcpStream),
}

struct Export {
    name: String,
    block: Arc<dyn Block>,
    queues: Arc<Queues>,
    handover: Mutex<Vec<(OwnedFd, Vec<u8>)>>,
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
        Self::serve(queues, listener, address, name, block)
    }

    /// Resumes the clients that another process has handed over.
    pub fn resume(
        queues: &Arc<Queues>,
        address: &Address,
        name: &str,
        block: Arc<dyn Block>,
        handover: Handover,
    ) -> io::Result<Self> {
        let listener = match address {
            Address::Unix(_) => Listener::Unix(UnixListener::from_std(handover.listener.into())?),
            Address::Tcp(_) => Listener::Tcp(TcpListener::from_std(handover.listener.into())?),
        };
        let server = Self::serve(queues, listener, address.clone(), name, block)?;
        for (socket, state) in handover.clients {
            // A client whose state cannot be decoded is disconnected.
            if let Ok(state) = minicbor::decode(&state) {
                let (export, phase) = (server.export.clone(), server.phase.subscribe());
                tokio::spawn(async move { export.transmit(socket, state, phase).await });
            }
        }
        Ok(server)
    }

    fn serve(
        queues: &Arc<Queues>,
        listener: Listener,
        address: Address,
        name: &str,
        block: Arc<dyn Block>,
    ) -> io::Result<Self> {
        let copy = match &listener {
            Listener::Unix(listener) => listener.as_fd().try_clone_to_owned()?,
            Listener::Tcp(listener) => listener.as_fd().try_clone_to_owned()?,
        };
        let (phase, watching) = watch::channel(Phase::Serving);
        let (name, queues, handover) = (name.into(), queues.clone(), Mutex::default());
        let export = Arc::new(Export { name, block, queues, handover });
        let accepting = export.clone().accept(listener, watching.clone());
        tokio::spawn(async move { while_serving(watching, Duration::ZERO, accepting).await });
        Ok(Self { address, listener: copy, export, phase })
    }

    /// If port 0 was asked for, the address has the port that the kernel chose.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Disconnects all clients. Once this returns, none of their requests can reach the disk.
    pub async fn close(self) {
        self.phase.send_replace(Phase::Closing);
        self.phase.closed().await;
        if let Address::Unix(path) = &self.address {
            let _ = fs::remove_file(path);
        }
    }

    /// Like [`Self::close`], but it keeps the clients connected for another process to resume.
    pub async fn hand_over(self) -> Handover {
        self.phase.send_replace(Phase::HandingOver);
        self.phase.closed().await;
        Handover {
            listener: self.listener,
            clients: std::mem::take(&mut self.export.handover.lock()),
        }
    }
}

impl Export {
    async fn accept(self: Arc<Self>, listener: Listener, phase: watch::Receiver<Phase>) {
        let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let accepted = match &listener {
                Listener::Unix(listener) => {
                    listener.accept().await.map(|(stream, _)| Stream::Unix(stream))
                }
                Listener::Tcp(listener) => {
                    listener.accept().await.map(|(stream, _)| Stream::Tcp(stream))
                }
            };
            let (export, phase) = (self.clone(), phase.clone());
            match accepted {
                Ok(client) => drop(tokio::spawn(async move {
                    if let Err(error) = export.serve(client, phase).await {
                        tracing::debug!(
                            "a client of disk \"{}\" was dropped: {error}",
                            export.name
                        );
                    }
                    drop(permit);
                })),
                // The process has most likely run out of descriptors, so wait for some to be
                // closed.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn serve(&self, client: Stream, phase: watch::Receiver<Phase>) -> io::Result<()> {
        let handshake = timeout(HANDSHAKE_TIMEOUT, self.handshake(client));
        let Some(agreed) = while_serving(phase.clone(), HANDSHAKE_GRACE, handshake).await else {
            return Ok(());
        };
        let Some((socket, terms)) = agreed?? else { return Ok(()) };
        self.transmit(socket, terms.into(), phase).await
    }

    async fn transmit(
        &self,
        socket: OwnedFd,
        state: ConnectionState,
        phase: watch::Receiver<Phase>,
    ) -> io::Result<()> {
        let client = Client::start(&self.queues, socket, self.block.clone(), state, phase.clone())?;
        let mut closed = client.outbox.closed.subscribe();
        let ended = async { closed.wait_for(|closed| *closed).await.is_ok() };
        while_serving(phase.clone(), Duration::ZERO, ended).await;
        if *phase.borrow() == Phase::HandingOver
            && let Some((socket, state)) = client.hand_over()
        {
            let state = minicbor::to_vec(state).map_err(io::Error::other)?;
            self.handover.lock().push((socket, state));
        }
        client.outbox.close();
        Ok(())
    }

    async fn handshake(&self, client: Stream) -> io::Result<Option<(OwnedFd, Terms)>> {
        let export = ExportInfo {
            name: &self.name,
            size_bytes: self.block.size_bytes(),
            read_only: self.block.is_read_only(),
        };
        let sector_bytes = self.block.sector_bytes();
        let (terms, socket): (_, OwnedFd) = match client {
            Stream::Unix(mut stream) => {
                sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER_BYTES)?;
                (
                    negotiate_with_sectors(&mut stream, export, sector_bytes).await?,
                    stream.into_std()?.into(),
                )
            }
            Stream::Tcp(mut stream) => {
                stream.set_nodelay(true)?;
                sockopt::set_socket_keepalive(&stream, true)?;
                (
                    negotiate_with_sectors(&mut stream, export, sector_bytes).await?,
                    stream.into_std()?.into(),
                )
            }
        };
        Ok(terms.map(|terms| (socket, terms)))
    }
}
