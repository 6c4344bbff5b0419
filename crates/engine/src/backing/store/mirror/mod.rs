//! Keeping a copy of a disk's log on another node: finding a mirror, and replacing one that fails.
//! `docs/design/mirrors.md` states the protocol.

mod choice;
mod stream;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use mica_format::Id;
use mica_format::mirror::Session;
use mica_format::peer::{Registration, Request, SessionInfo};
use parking_lot::Mutex;
use stream::Stream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::checkpointer::Backoff;
use super::feed::Feed;
use super::gate::{Durability, FlushGate};
use super::ownership::Ownership;
use crate::local::LocalDisk;
use crate::peers::{Channel, PATIENCE, PeerError};

/// While a disk without a mirror has flushes, the store is asked this often for new nodes.
const RELIST_EVERY: Duration = Duration::from_secs(30);
/// If the store takes longer than this, the nodes that are known already have to do.
const LIST_PATIENCE: Duration = Duration::from_millis(300);
/// A session that fails after this long is no sign of trouble with the next.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const REMEMBERED_FAILURES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirrorState {
    /// A flush waits for the mirror, and not for the store.
    InSync,
    /// A mirror is being chosen, or is receiving the log.
    CatchingUp,
    /// There is no mirror, so a flush waits for the store.
    None,
}

#[derive(Clone, Debug)]
pub struct MirrorStatus {
    pub node: Option<Id>,
    pub state: MirrorState,
    /// Why there is no mirror.
    pub cause: Option<String>,
}

pub struct Mirror {
    local: Arc<LocalDisk>,
    ownership: Arc<Ownership>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The node of the session that runs.
    node: Option<Id>,
    /// Why the last attempt has left the disk without a mirror.
    cause: Option<String>,
    /// The nodes on which a session has failed, the latest last.
    failed: Vec<Id>,
}

/// Connects the log and the gate to a session for as long as it lives.
struct Connected<'a> {
    mirror: &'a Mirror,
    feed: Arc<Feed>,
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.mirror.state.lock().node = None;
        self.mirror.local.log.set_observer(None);
        self.mirror.gate().set_mirror(None);
        self.feed.end();
    }
}

impl Mirror {
    pub fn new(local: Arc<LocalDisk>, ownership: Arc<Ownership>) -> Self {
        Self { local, ownership, state: Mutex::default() }
    }

    fn gate(&self) -> &Arc<FlushGate> {
        &self.ownership.gate
    }

    pub fn status(&self) -> Option<MirrorStatus> {
        if self.gate().durability() != Durability::Mirror
            || self.local.lifecycle.check_running().is_err()
        {
            return None;
        }
        let (is_in_sync, State { node, cause, .. }) =
            (self.gate().is_in_sync(), &*self.state.lock());
        let state = match (node, cause) {
            (Some(_), _) if is_in_sync => MirrorState::InSync,
            (None, Some(_)) => MirrorState::None,
            _ => MirrorState::CatchingUp,
        };
        Some(MirrorStatus { node: *node, state, cause: cause.clone().filter(|_| node.is_none()) })
    }

    /// Keeps a mirror whenever the disk wants one. It never returns.
    pub async fn run(&self) {
        let gate = self.gate();
        loop {
            gate.until(|gate| gate.wants_mirror() && self.local.lifecycle.check_running().is_ok())
                .await;
            self.state.lock().cause = None;
            tokio::select! {
                biased;
                () = gate.until(|gate| !gate.wants_mirror()) => {}
                () = self.keep_mirrored() => {}
            }
        }
    }

    async fn keep_mirrored(&self) {
        let (gate, peers, name) = (self.gate(), &self.local.services.peers, &self.local.name);
        let Some(own) = peers.own() else {
            self.go_without("this node has no peer address".into());
            return pending().await;
        };
        let (mut backoff, mut flushes) = (Backoff::default(), None);
        loop {
            let (greeted, began) = (peers.greeted.notified(), Instant::now());
            // An idle disk makes no request to the store. A node that starts says so by itself.
            let is_idle = flushes.replace(gate.flushes()) == Some(gate.flushes());
            let nodes = peers
                .others(if is_idle { Duration::MAX } else { RELIST_EVERY }, LIST_PATIENCE)
                .await;
            let cause = match self.open_session(own, nodes).await {
                Err(cause) => cause,
                Ok((node, session, channel)) => {
                    let (error, had_caught_up) = self.serve(session, channel).await;
                    let cause = self.record_failure(&node, &error);
                    if had_caught_up && began.elapsed() > STABLE_AFTER {
                        backoff = Backoff::default();
                    }
                    if had_caught_up && backoff.skip_once() {
                        tracing::warn!("disk \"{name}\" needs a new mirror: {cause}");
                        continue;
                    }
                    cause
                }
            };
            self.go_without(cause);
            let _ = timeout(self.local.services.store.host().jitter(backoff.next_pause()), greeted)
                .await;
        }
    }

    fn go_without(&self, cause: String) {
        if self.state.lock().cause.replace(cause.clone()).is_none() {
            tracing::warn!(
                "disk \"{}\" has no mirror, so its flushes wait for the store: {cause}",
                self.local.name
            );
        }
        self.gate().expect_mirror(false);
    }

    /// Returns the failure as a text.
    fn record_failure(&self, node: &Registration, error: &PeerError) -> String {
        let failed = &mut self.state.lock().failed;
        failed.drain(..(failed.len() + 1).saturating_sub(REMEMBERED_FAILURES));
        failed.push(node.node);
        format!("node {} ({}) {error}", node.host, node.node)
    }

    /// The error says why none of `nodes` became the mirror.
    async fn open_session(
        &self,
        own: &Registration,
        mut nodes: Vec<Registration>,
    ) -> Result<(Registration, Session, Channel), String> {
        let (services, failed) = (&self.local.services, self.state.lock().failed.clone());
        let (host, epoch) =
            (services.store.host(), self.ownership.claim().map_err(|it| it.to_string())?.epoch());
        let mut cause = match nodes.len() {
            0 => "no other node with a peer address is registered".to_owned(),
            _ => "the other nodes are down, full or being drained".to_owned(),
        };
        nodes.sort_by_cached_key(|node| (choice::rank(own, node, &failed), host.random()));
        for nodes in nodes.chunks(choice::PINGS_AT_ONCE) {
            for node in choice::willing(&services.peers, own, nodes, &failed).await {
                let info = SessionInfo {
                    id: host.new_id(),
                    disk: self.local.name.to_string(),
                    uuid: self.local.head().contents.uuid,
                    epoch,
                    size_bytes: self.local.lifecycle.size_bytes(),
                };
                let session = Session { node: node.node, id: info.id };
                match services.peers.open(node, Request::Mirror(info), PATIENCE).await {
                    Ok((_, channel)) => return Ok((node.clone(), session, channel)),
                    Err(error) => cause = self.record_failure(node, &error),
                }
            }
        }
        Err(cause)
    }

    /// Copies the log, and then follows it. It returns why that has ended, and whether the mirror had
    /// caught up before.
    async fn serve(&self, session: Session, channel: Channel) -> (PeerError, bool) {
        let (local, gate) = (&self.local, self.gate());
        let Connected { feed, .. } = &Connected { mirror: self, feed: Arc::default() };
        self.state.lock().node = Some(session.node);
        local.log.set_observer(Some(feed.clone()));
        // In a task of its own, the stream never waits for the disk's checkpoints.
        let mut task = JoinSet::new();
        task.spawn(
            Stream { local: local.clone(), gate: gate.clone(), session, feed: feed.clone() }
                .run(channel),
        );
        let mut has_caught_up = false;
        let catch_up = async {
            let mut next = Some(0);
            while let Some(offset) = next {
                next = local.log.replay(offset);
                feed.sync(0, None).await;
            }
            gate.set_mirror(Some((session, feed.clone())));
            gate.expect_mirror(true);
            has_caught_up = true;
            if self.state.lock().cause.take().is_some() {
                tracing::info!(
                    "disk \"{}\" has a mirror again, on node {}",
                    local.name,
                    session.node
                );
            }
            pending().await
        };
        let ended = tokio::select! {
            biased;
            ended = task.join_next() => ended,
            () = catch_up => None,
        };
        (ended.and_then(Result::ok).unwrap_or(PeerError::Silent), has_caught_up)
    }
}
