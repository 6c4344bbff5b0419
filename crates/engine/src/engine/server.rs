//! Answering the requests of other nodes.

use std::sync::Arc;
use std::time::Duration;

use mica_format::Name;
use mica_format::moves::MoveRequest;
use mica_format::peer::{MAX_OPENING_BYTES, Opening, Registration, Reply, Request};
use mica_format::record::Holder;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Disk;
use crate::peers::{Channel, Connection, PATIENCE, PeerError};
use crate::replicas::Replicas;
use crate::services::Services;
use crate::supply::Supply;

/// Further callers are turned away while this many have not been identified yet.
const MAX_UNIDENTIFIED: usize = 256;

struct Server<F> {
    services: Arc<Services>,
    replicas: Arc<Replicas>,
    supply: Supply,
    find_disk: F,
}

/// Runs for good. Even a node without a peer address may have replicas left to look after.
pub async fn run<F>(services: Arc<Services>, replicas: Arc<Replicas>, find_disk: F)
where
    F: Fn(&Name) -> crate::Result<Option<Arc<Disk>>> + Send + Sync + 'static,
{
    let supply = Supply::new(services.clone());
    let (peers, server) =
        (services.peers.clone(), Arc::new(Server { services, replicas, supply, find_disk }));
    let accept = async {
        let Some(network) = peers.network() else { return };
        let (mut connections, unidentified) =
            (JoinSet::new(), Arc::new(Semaphore::new(MAX_UNIDENTIFIED)));
        loop {
            let (public_key, connection) = network.accept().await;
            while connections.try_join_next().is_some() {}
            if let Ok(permit) = unidentified.clone().try_acquire_owned() {
                connections.spawn(server.clone().serve(public_key, connection, permit));
            }
        }
    };
    tokio::join!(biased; accept, peers.join(), server.replicas.run());
}

impl<F: Fn(&Name) -> crate::Result<Option<Arc<Disk>>>> Server<F> {
    async fn serve(
        self: Arc<Self>,
        public_key: Vec<u8>,
        connection: Box<dyn Connection>,
        unidentified: OwnedSemaphorePermit,
    ) {
        // Nothing is read from a caller whose key is not registered.
        let Some(caller) = self.services.peers.with_key(&public_key).await else { return };
        drop(unidentified);
        let mut channel = Channel::new(connection);
        let reply = match self.answer(&caller, &mut channel).await {
            Ok(reply) => reply,
            Err(PeerError::Refused(reason)) => Reply::Refused(reason),
            Err(error @ PeerError::Malformed(_)) => {
                tracing::warn!("node {} ({}) {error}", caller.host, caller.node);
                Reply::Refused(format!("says that this node {error}"))
            }
            Err(_) => return,
        };
        let _ = timeout(PATIENCE, channel.sender.send(&reply)).await;
    }

    /// Returns the last reply.
    async fn answer(
        &self,
        caller: &Registration,
        channel: &mut Channel,
    ) -> Result<Reply, PeerError> {
        let (peers, replicas) = (&self.services.peers, &self.replicas);
        let opening = timeout(PATIENCE, channel.receiver.receive(MAX_OPENING_BYTES)).await;
        let Opening { store, request } = opening.unwrap_or(Err(PeerError::Silent))?;
        if !self.services.store.open().await.is_ok_and(|own| own.id == store) {
            return Err(PeerError::Refused("uses another store".into()));
        }
        match request {
            Request::Ping => {
                let (accepts_mirrors, mirrors) = (replicas.accepts_sessions(), replicas.count());
                return Ok(Reply::Pong { accepts_mirrors, mirrors });
            }
            Request::Greeting => {
                peers.others(Duration::ZERO, PATIENCE).await;
                peers.greeted.notify_waiters();
            }
            Request::CallBack => {
                peers.others(Duration::ZERO, PATIENCE).await;
                let caller = peers.with_id(caller.node).await?;
                peers.ping(&caller).await.map_err(|error| {
                    PeerError::Refused(format!("says that {} {error}", caller.address))
                })?;
            }
            // The message is only a hint. The store says whether it is true.
            Request::TakenOver(name) => {
                if let Some(disk) =
                    name.parse().ok().and_then(|name| (self.find_disk)(&name).ok()?)
                {
                    let _ = disk.check_ownership().await;
                }
            }
            Request::Call => {
                let caller = Holder { node: caller.node, host: caller.host.clone() };
                return peers.callee.serve(caller, channel).await;
            }
            Request::Mirror(info) => replicas.receive(store, info, channel).await?,
            Request::Supply => self.supply.serve(channel).await?,
            Request::Continue(session) => {
                replicas.resume_for(caller.node, session, channel).await?
            }
            Request::Move(request) => return self.answer_move(request, caller, channel).await,
            Request::Inspect(session) => drop(replicas.find(session).await?),
            Request::SealAndRead(session) => replicas.send(session, &mut channel.sender).await?,
        }
        Ok(Reply::Done)
    }

    async fn answer_move(
        &self,
        request: MoveRequest,
        caller: &Registration,
        channel: &mut Channel,
    ) -> Result<Reply, PeerError> {
        // The other node would give up its copy of the log if it were told that there is no move.
        let disk = (self.find_disk)(&request.disk)
            .map_err(|_| PeerError::Refused("cannot open its copy of the disk".into()))?;
        let caller = Holder { node: caller.node, host: caller.host.clone() };
        match disk.as_deref().filter(|it| !it.is_detached()).and_then(|it| Some((it, it.moves()?)))
        {
            Some((disk, moves)) => Box::pin(moves.answer(request, caller, disk, channel)).await,
            None => Ok(Reply::NoMove),
        }
    }
}
