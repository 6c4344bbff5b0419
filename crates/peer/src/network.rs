//! Making and accepting connections.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use mica_engine::{Connection, Network};
use rustls::CommonState;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::Identity;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(3);
/// A further caller replaces the oldest of these, so idle connections keep no peer out.
const MAX_HANDSHAKES: usize = 128;
/// After a failed `accept`, as when descriptors have run out, it waits this long.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Caller = (Vec<u8>, Box<dyn Connection>);

pub struct TlsNetwork {
    identity: Identity,
    /// A node that could not get its port can still call others.
    listener: Option<TcpListener>,
    handshakes: Mutex<Handshakes>,
}

#[derive(Default)]
struct Handshakes {
    running: JoinSet<Option<Caller>>,
    /// The oldest comes first.
    by_age: VecDeque<AbortHandle>,
}

impl TlsNetwork {
    pub fn new(identity: Identity, listener: Option<TcpListener>) -> Self {
        Self { identity, listener, handshakes: Mutex::default() }
    }
}

fn key_of(state: &CommonState) -> Option<&[u8]> {
    state.peer_certificates()?.first().map(AsRef::as_ref)
}

async fn handshake(acceptor: TlsAcceptor, stream: TcpStream) -> Option<Caller> {
    stream.set_nodelay(true).ok()?;
    let stream = timeout(HANDSHAKE_PATIENCE, acceptor.accept(stream)).await.ok()?.ok()?;
    Some((key_of(stream.get_ref().1)?.into(), Box::new(stream)))
}

#[async_trait]
impl Network for TlsNetwork {
    fn public_key(&self) -> Vec<u8> {
        self.identity.public_key.clone()
    }

    async fn connect(&self, address: &str, public_key: &[u8]) -> io::Result<Box<dyn Connection>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let stream =
            self.identity.connector.connect(stream.peer_addr()?.ip().into(), stream).await?;
        if key_of(stream.get_ref().1) != Some(public_key) {
            return Err(io::Error::other("another node answers at its address"));
        }
        Ok(Box::new(stream))
    }

    async fn accept(&self) -> Caller {
        let Some(listener) = &self.listener else { return std::future::pending().await };
        let Handshakes { running, by_age } = &mut *self.handshakes.lock().await;
        loop {
            tokio::select! {
                biased;
                Some(ended) = running.join_next() => if let Ok(Some(caller)) = ended { return caller },
                accepted = listener.accept() => {
                    let Ok((stream, _)) = accepted else {
                        sleep(ACCEPT_PAUSE).await;
                        continue;
                    };
                    by_age.retain(|handshake| !handshake.is_finished());
                    if by_age.len() >= MAX_HANDSHAKES {
                        by_age.pop_front().inspect(AbortHandle::abort);
                    }
                    by_age.push_back(running.spawn(handshake(self.identity.acceptor.clone(), stream)));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn network() -> (TlsNetwork, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let identity = Identity::new(Identity::generate_key().unwrap()).unwrap();
        (TlsNetwork::new(identity, Some(listener)), address)
    }

    #[tokio::test]
    async fn each_end_learns_the_others_key_although_idle_connections_abound() {
        let ((server, address), (client, _)) = (network().await, network().await);
        let (server_key, client_key) = (server.public_key(), client.public_key());
        let call = async {
            let mut idle = Vec::new();
            for _ in 0..2 * MAX_HANDSHAKES {
                idle.push(TcpStream::connect(&address).await.unwrap());
            }
            let wrong = client.connect(&address, &client_key).await.err().unwrap();
            assert!(wrong.to_string().contains("another node"), "{wrong}");
            let mut connection = client.connect(&address, &server_key).await.unwrap();
            connection.write_u8(7).await.and(connection.flush().await).unwrap();
            connection
        };
        let serve = async {
            loop {
                let (key, mut connection) = server.accept().await;
                if let Ok(byte) = connection.read_u8().await {
                    return (key, byte);
                }
            }
        };
        assert_eq!(tokio::join!(call, serve).1, (client_key.clone(), 7));
    }
}
