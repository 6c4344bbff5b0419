//! A disk's running sessions. It has at most one on each node, whether a mirror or a move wants it.

use std::future::pending;
use std::sync::Arc;

use mica_format::Id;
use mica_format::mirror::Session;
use mica_format::peer::{Registration, Request, SessionInfo};
use tokio::task::JoinSet;

use super::stream::Stream;
use crate::backing::store::feed::Feed;
use crate::backing::store::gate::FlushGate;
use crate::local::LocalDisk;
use crate::peers::{Channel, PATIENCE, PeerError};
use crate::watch;

#[derive(Clone)]
pub struct Sessions {
    local: Arc<LocalDisk>,
    gate: Arc<FlushGate>,
    nodes: watch::Sender<Vec<Id>>,
}

/// One session, from before its connection is opened. Dropping it ends the session.
pub struct Running {
    sessions: Sessions,
    pub session: Session,
    pub feed: Arc<Feed>,
}

impl Sessions {
    pub fn new(local: Arc<LocalDisk>, gate: Arc<FlushGate>) -> Self {
        Self { local, gate, nodes: watch::Sender::default() }
    }

    /// The node of the oldest session.
    pub fn first_node(&self) -> Option<Id> {
        self.nodes.borrow().first().copied()
    }

    /// Returns once none of the sessions is on a node for which `holds` does.
    pub async fn until_none(&self, holds: impl Fn(Id) -> bool) {
        let _ = self.nodes.subscribe().wait_for(|all| !all.iter().any(|&it| holds(it))).await;
    }

    /// Returns `None` if the disk has a session on that node already.
    pub fn begin(&self, session: Session) -> Option<Running> {
        let add = |nodes: &mut Vec<Id>| {
            let is_new = !nodes.contains(&session.node);
            nodes.extend(is_new.then_some(session.node));
            is_new
        };
        let is_new = self.nodes.send_if_modified(add);
        is_new.then(|| Running { sessions: self.clone(), session, feed: Arc::default() })
    }

    pub fn begin_on(&self, node: Id) -> Option<Running> {
        self.begin(Session { node, id: self.local.services.store.host().new_id() })
    }

    pub fn describe(&self, id: Id) -> SessionInfo {
        let state = self.local.state.get();
        SessionInfo {
            id,
            disk: self.local.name.to_string(),
            uuid: state.head.contents.uuid,
            epoch: state.claim.as_ref().map_or(0, |claim| claim.epoch()),
            size_bytes: self.local.lifecycle.size_bytes(),
            log_epoch: state.log_epoch,
        }
    }
}

impl Running {
    pub async fn open(&self, node: &Registration) -> Result<Channel, PeerError> {
        let request = Request::Mirror(self.sessions.describe(self.session.id));
        Ok(self.sessions.local.services.peers.open(node, request, PATIENCE).await?.1)
    }

    /// Copies the log, runs `caught_up`, and follows the log. It returns why that has ended.
    pub async fn serve(&self, channel: Channel, caught_up: impl Future<Output = ()>) -> PeerError {
        let (Sessions { local, gate, .. }, feed) = (&self.sessions, &self.feed);
        local.log.add_observer(feed.clone());
        let catch_up = async {
            let mut next = Some(0);
            while let Some(offset) = next {
                next = local.log.replay(&**feed, offset);
                if !feed.sync(0, None).await {
                    return pending().await;
                }
            }
            gate.add_session(self.session, feed.clone());
            caught_up.await;
            pending().await
        };
        tokio::select! {
            biased;
            error = self.follow(channel) => error,
            error = catch_up => error,
        }
    }

    /// Makes flushes wait for a session that has the whole log already. Nothing may write meanwhile.
    pub fn start_caught_up(&self) {
        self.sessions.local.log.add_observer(self.feed.clone());
        self.sessions.gate.add_session(self.session, self.feed.clone());
    }

    /// Sends the feed until the session fails, and returns why.
    pub async fn follow(&self, channel: Channel) -> PeerError {
        let (Sessions { local, gate, .. }, feed) = (self.sessions.clone(), self.feed.clone());
        // In a task of its own, the stream never waits for the disk's checkpoints.
        let mut task = JoinSet::new();
        task.spawn(Stream { local, gate, session: self.session, feed }.run(channel));
        task.join_next().await.and_then(Result::ok).unwrap_or(PeerError::Silent)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Sessions { local, gate, nodes } = &self.sessions;
        local.log.remove_observer(&*self.feed);
        gate.remove_session(self.session);
        self.feed.end();
        nodes.send_modify(|nodes| nodes.retain(|node| *node != self.session.node));
    }
}
