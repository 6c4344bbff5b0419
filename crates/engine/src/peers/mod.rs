//! The other nodes of the store: finding them, and making requests of them.
//!
//! The store is the only arbiter. A peer that is slow, full or wrong costs time, and never data.

mod calls;
mod channel;
mod directory;
mod network;
pub mod writes;

use std::sync::Arc;
use std::time::Duration;

use calls::Callee;
pub use calls::{CallError, CallHandler};
pub use channel::{Channel, PeerError, Receiver, Sender, printable};
use directory::Directory;
use futures::{StreamExt, stream};
use mica_format::Id;
use mica_format::peer::{Opening, Registration, Reply, Request};
use mica_format::record::Holder;
use mica_store::{Registrations, Store};
pub use network::{Connection, Network, PeerOptions};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{sleep, timeout};

/// A node that is forgotten can still open connections for this long.
const TRUST_KEYS_FOR: Duration = Duration::from_secs(30);
/// If the store takes longer than this, the nodes that are known already have to do.
const DIRECTORY_PATIENCE: Duration = Duration::from_millis(300);
/// How long a node may take to answer a request that needs little work.
pub const PATIENCE: Duration = Duration::from_secs(2);
const REGISTER_PAUSE: Duration = Duration::from_secs(2);
const GREETINGS_AT_ONCE: usize = 32;

pub struct Peers {
    store: Store,
    /// This is `None` on a node without a peer address.
    own: Option<(Registration, Arc<dyn Network>)>,
    registered: SetOnce<()>,
    directory: Directory,
    /// All who wait on this are notified when another node has started.
    pub(crate) greeted: Notify,
    pub(crate) callee: Callee,
}

/// A node's answer to a ping.
#[derive(Clone, Copy, Debug)]
pub struct Pong {
    pub accepts_mirrors: bool,
    pub mirrors: u64,
}

impl Peers {
    pub(crate) fn new(store: &Store, holder: &Holder, options: Option<PeerOptions>) -> Self {
        let own = options.map(|PeerOptions { network, address, zone }| {
            let (node, host, version) =
                (holder.node, holder.host.clone(), env!("CARGO_PKG_VERSION").into());
            (
                Registration {
                    node,
                    host,
                    address,
                    zone,
                    version,
                    public_key: network.public_key(),
                },
                network,
            )
        });
        let (registered, greeted) = Default::default();
        Self {
            store: store.clone(),
            own,
            registered,
            directory: Directory::new(store.clone()),
            greeted,
            callee: Callee::default(),
        }
    }

    /// This is `None` on a node without a peer address.
    pub fn own(&self) -> Option<&Registration> {
        self.own.as_ref().map(|(own, _)| own)
    }

    pub(crate) fn network(&self) -> Option<&dyn Network> {
        self.own.as_ref().map(|(_, network)| &**network)
    }

    /// Registers this node as soon as the store answers, and tells the others that it has started.
    pub(crate) async fn join(&self) {
        let Some(own) = self.own() else { return };
        let mut has_failed = false;
        while let Err(error) = self.store.register(own).await {
            if !std::mem::replace(&mut has_failed, true) {
                tracing::warn!("this node cannot register as a peer yet: {error}");
            }
            sleep(self.store.host().jitter(REGISTER_PAUSE)).await;
        }
        let _ = self.registered.set(());
        let greet =
            |node: Registration| async move { _ = self.ask(&node, Request::Greeting).await };
        let others = self.others(Duration::ZERO, Duration::MAX).await;
        stream::iter(others).for_each_concurrent(GREETINGS_AT_ONCE, greet).await;
        self.greeted.notify_waiters();
    }

    /// Returns whether the store has this node's registration. It waits a little for that.
    pub async fn is_registered(&self) -> bool {
        self.own.is_some() && timeout(PATIENCE, self.registered.wait()).await.is_ok()
    }

    /// Lists all registered nodes, as the store has them now.
    pub async fn list(&self) -> mica_store::Result<Vec<Registration>> {
        self.is_registered().await;
        self.directory.refresh(Duration::ZERO).await.map(|()| self.directory.known())
    }

    /// The registered nodes, as far as they are known without a request.
    pub(crate) fn known(&self) -> Arc<Registrations> {
        self.directory.shared()
    }

    /// Returns the other nodes, as they were at most `max_age` ago if the store answers in time.
    pub(crate) async fn others(&self, max_age: Duration, patience: Duration) -> Vec<Registration> {
        let _ = timeout(patience, self.directory.refresh(max_age)).await;
        let mut nodes = self.directory.known();
        nodes.retain(|node| self.own().is_none_or(|own| own.node != node.node));
        nodes
    }

    /// Returns the node for which `is_wanted` holds. The store is asked again before it says `None`.
    async fn find(&self, is_wanted: impl Fn(&Registration) -> bool) -> Option<Registration> {
        let find = || self.directory.known().into_iter().find(&is_wanted);
        if find().is_some() {
            let _ = timeout(DIRECTORY_PATIENCE, self.directory.refresh(TRUST_KEYS_FOR)).await;
        } else {
            let _ = timeout(PATIENCE, self.directory.refresh(Duration::ZERO)).await;
        }
        find()
    }

    pub(crate) async fn with_key(&self, public_key: &[u8]) -> Option<Registration> {
        self.find(|node| node.public_key == public_key).await
    }

    pub(crate) async fn with_id(&self, id: Id) -> Result<Registration, PeerError> {
        self.own.as_ref().ok_or(PeerError::NoPeers)?;
        self.find(|node| node.node == id).await.ok_or(PeerError::NotRegistered)
    }

    /// Sends a request, and returns the channel for the replies. The caller sets a deadline.
    pub(crate) async fn call(
        &self,
        node: &Registration,
        request: Request,
    ) -> Result<Channel, PeerError> {
        let network = self.network().ok_or(PeerError::NoPeers)?;
        // The other node would not know this one's key before.
        self.registered.wait().await;
        let opened =
            self.store.open().await.map_err(|it| PeerError::Unreachable(it.to_string()))?;
        let mut channel = Channel::new(network.connect(&node.address, &node.public_key).await?);
        channel.sender.send(&Opening { store: opened.id, request }).await?;
        Ok(channel)
    }

    /// As [`Self::call`], and waits for the first reply, for as long as `patience`.
    pub(crate) async fn open(
        &self,
        node: &Registration,
        request: Request,
        patience: Duration,
    ) -> Result<(Reply, Channel), PeerError> {
        let open = async {
            let mut channel = self.call(node, request).await?;
            Ok((channel.receiver.reply().await?, channel))
        };
        timeout(patience, open).await.unwrap_or(Err(PeerError::Silent))
    }

    pub(crate) async fn ask(&self, node: &Registration, request: Request) -> Result<(), PeerError> {
        self.open(node, request, PATIENCE).await.map(drop)
    }

    pub async fn ping(&self, node: &Registration) -> Result<Pong, PeerError> {
        match self.open(node, Request::Ping, PATIENCE).await?.0 {
            Reply::Pong { accepts_mirrors, mirrors } => Ok(Pong { accepts_mirrors, mirrors }),
            _ => Err(PeerError::unexpected()),
        }
    }

    /// Has `node` connect to this node's registered address.
    pub async fn call_back(&self, node: &Registration) -> Result<(), PeerError> {
        self.open(node, Request::CallBack, 3 * PATIENCE).await.map(drop)
    }
}
