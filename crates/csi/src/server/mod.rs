//! Serving gRPC on a Unix socket.

mod authority;
mod grpc;
mod locks;
mod routes;

use std::convert::Infallible;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use mica_api::{Error, ErrorKind};
use tokio::io::DuplexStream;
use tokio::net::{UnixListener, UnixSocket, UnixStream};

use crate::daemon::{Socket, SocketPath};
use crate::node::leftovers;

const BACKLOG: u32 = 1024;
/// How long to wait after a connection could not be accepted, as when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The socket that the driver listens on.
#[derive(Clone, Debug)]
pub struct Endpoint(PathBuf);

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let path = text.strip_prefix("unix://").or(text.strip_prefix("unix:")).unwrap_or(text);
        match Path::new(path).is_absolute() {
            true => Ok(Self(path.into())),
            false => Err("give a Unix socket by its absolute path, like unix:///csi/csi.sock"),
        }
    }
}

impl Endpoint {
    /// Replaces the socket of a driver that has ended, and nothing else.
    async fn listen(&self) -> mica_api::Result<UnixListener> {
        let path = &self.0;
        if UnixStream::connect(path).await.is_ok() {
            let path = path.display();
            let message = format!("another program listens on {path}. End that one first.");
            return Err(ErrorKind::Conflict.error(message));
        }
        let listen = || {
            path.parent().map(std::fs::create_dir_all).transpose()?;
            if path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()) {
                std::fs::remove_file(path)?;
            }
            let socket = UnixSocket::new_stream()?;
            socket.bind(path)?;
            // A caller can mount with the driver's rights. Nobody can connect before the `listen`.
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
            socket.listen(BACKLOG)
        };
        listen().map_err(Error::file("listen on", path))
    }
}

/// Serves all CSI services for the daemon whose socket `daemon` returns. It ends only with an error.
pub async fn serve<P: AsRef<Path> + Send + Sync + 'static>(
    endpoint: &Endpoint,
    daemon: impl Fn() -> P + Send + Sync + 'static,
) -> mica_api::Result<()> {
    let listener = endpoint.listen().await?;
    tracing::info!("{} listens on {}", crate::DRIVER_NAME, endpoint.0.display());
    let connections = futures::stream::unfold(listener, |listener| async {
        Some((Ok::<_, Infallible>(accept(&listener).await), listener))
    });
    let socket: Socket = Arc::new(move || SocketPath(Box::new(daemon())));
    let (router, server) = (routes::router(socket.clone()), tonic::transport::Server::builder());
    let served = tokio::select! {
        served = server.serve_with_incoming(router, connections) => served,
        never = leftovers::keep_discarding(socket) => match never {},
    };
    served.map_err(|error| ErrorKind::Failed.error(format!("cannot serve: {error}.")))
}

async fn accept(listener: &UnixListener) -> DuplexStream {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => return authority::filtered(connection),
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}
