//! Keeping a copy of a disk's log on another node: finding a mirror, and replacing one that fails.
//! `docs/design/mirrors.md` states the protocol.

mod choice;
mod sessions;
mod stream;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use mica_format::Id;
use mica_format::mirror::Session;
use mica_format::peer::{Registration, Request};
use parking_lot::Mutex;
pub use sessions::{Running, Sessions};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::checkpointer::Backoff;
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
const ROLLBACK_POLL: Duration = Duration::from_millis(100);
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
    pub sessions: Sessions,
    state: Mutex<State>,
    /// This is notified when [`State::inherited`] is set.
    has_inherited: Notify,
}

#[derive(Default)]
struct State {
    /// The session that a hand-over has left, until its connection is opened.
    inherited: Option<Running>,
    /// Why the last attempt has left the disk without a mirror.
    cause: Option<String>,
    /// The nodes on which a session has failed, the latest last.
    failed: Vec<Id>,
}

impl Mirror {
    pub fn new(local: Arc<LocalDisk>, ownership: Arc<Ownership>) -> Self {
        let sessions = Sessions::new(local.clone(), ownership.gate.clone());
        Self { local, ownership, sessions, state: Mutex::default(), has_inherited: Notify::new() }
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
        let (in_sync, cause) = (self.gate().in_sync(), self.state.lock().cause.clone());
        let node = in_sync.map(|session| session.node).or_else(|| self.sessions.first_node());
        let state = match (node, &cause) {
            _ if in_sync.is_some() => MirrorState::InSync,
            (None, Some(_)) => MirrorState::None,
            _ => MirrorState::CatchingUp,
        };
        Some(MirrorStatus { node, state, cause: cause.filter(|_| node.is_none()) })
    }

    /// Goes on with the session that the disk's old owner has made of its own log. This must precede
    /// the first write.
    pub fn inherit(&self, session: Session) {
        let running = self.sessions.begin(session).inspect(Running::start_caught_up);
        self.state.lock().inherited = running;
        self.has_inherited.notify_one();
    }

    /// Keeps a mirror whenever the disk wants one. It never returns.
    pub async fn run(&self) {
        tokio::join!(biased; self.continue_inherited(), self.keep_while_wanted());
    }

    async fn continue_inherited(&self) {
        self.has_inherited.notified().await;
        let Some(running) = self.state.lock().inherited.take() else { return };
        let (peers, Session { node, id }) = (&self.local.services.peers, running.session);
        let follow = async {
            let node = peers.with_id(node).await?;
            let (_, channel) = peers.open(&node, Request::Continue(id), PATIENCE).await?;
            Err::<(), _>(running.follow(channel).await)
        };
        tokio::select! {
            biased;
            () = self.gate().until(|gate| !gate.wants_mirror()) => {}
            Err(error) = follow => {
                tracing::info!("disk \"{}\" goes on without its old owner, which {error}", self.local.name);
            }
        }
    }

    async fn keep_while_wanted(&self) {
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
            // The session of a move is a mirror too.
            self.sessions.until_none(|_| true).await;
            while self.local.log.is_rolled_back() {
                self.go_without("its rollback is not saved yet".into());
                sleep(ROLLBACK_POLL).await;
            }
            let (greeted, began) = (peers.greeted.notified(), Instant::now());
            // An idle disk makes no request to the store. A node that starts says so by itself.
            let is_idle = flushes.replace(gate.flushes()) == Some(gate.flushes());
            let nodes = peers
                .others(if is_idle { Duration::MAX } else { RELIST_EVERY }, LIST_PATIENCE)
                .await;
            let cause = match self.open_session(own, nodes).await {
                Err(_) if self.sessions.first_node().is_some() => continue,
                Err(cause) => cause,
                Ok((node, running, channel)) => {
                    let (error, had_caught_up) = self.serve(running, channel).await;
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
    ) -> Result<(Registration, Running, Channel), String> {
        let (services, failed) = (&self.local.services, self.state.lock().failed.clone());
        let host = services.store.host();
        let mut cause = match nodes.len() {
            0 => "no other node with a peer address is registered".to_owned(),
            _ => "the other nodes are down, full or being drained".to_owned(),
        };
        nodes.sort_by_cached_key(|node| (choice::rank(own, node, &failed), host.random()));
        for nodes in nodes.chunks(choice::PINGS_AT_ONCE) {
            for node in choice::willing(&services.peers, own, nodes, &failed).await {
                let Some(running) = self.sessions.begin_on(node.node) else { continue };
                match running.open(node).await {
                    Ok(channel) => return Ok((node.clone(), running, channel)),
                    Err(error) => cause = self.record_failure(node, &error),
                }
            }
        }
        Err(cause)
    }

    /// Returns why the session has ended, and whether the mirror had caught up before.
    async fn serve(&self, running: Running, channel: Channel) -> (PeerError, bool) {
        let mut has_caught_up = false;
        let caught_up = async {
            has_caught_up = true;
            if self.state.lock().cause.take().is_some() {
                let (name, node) = (&self.local.name, running.session.node);
                tracing::info!("disk \"{name}\" has a mirror again, on node {node}");
            }
        };
        let error = running.serve(channel, caught_up).await;
        (error, has_caught_up)
    }
}
