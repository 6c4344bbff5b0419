//! The connections to one peer. Each carries one query at a time, and is kept for the next.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mica_format::peer::{Registration, Reply, Request};
use mica_format::supply::Query;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::standing::Standing;
use crate::peers::{Channel, PeerError, Peers};

const MAX_IDLE_CONNECTIONS: usize = 64;
/// An idle connection is closed after once to twice this time, which is before the peer does it.
const IDLE_LIFE: Duration = Duration::from_secs(4);
/// A query fails if the peer sends nothing for this long. A guest has gone to the store by then.
const MAX_SILENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Link {
    pub standing: Mutex<Standing>,
    /// The size in the store of all frames that have come from the peer.
    pub arrived_bytes: AtomicU64,
    /// The time that this node has spent on checking and caching them, which is not the peer's.
    pub own_time: Mutex<Duration>,
    /// The size in the store of the frames in the queries that are under way.
    pub asked_bytes: AtomicU64,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// Each comes with the time of its last use. The newest is last.
    channels: Vec<(Channel, Instant)>,
    has_reaper: bool,
}

/// While this lives, its bytes count as asked for.
pub struct Asked<'a>(&'a Link, u64);

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        self.0.asked_bytes.fetch_sub(self.1, Relaxed);
    }
}

pub async fn next_reply(channel: &mut Channel) -> Result<Reply, PeerError> {
    timeout(MAX_SILENCE, channel.receiver.reply()).await.unwrap_or(Err(PeerError::Silent))
}

impl Link {
    pub fn count_asked(&self, bytes: u64) -> Asked<'_> {
        self.asked_bytes.fetch_add(bytes, Relaxed);
        Asked(self, bytes)
    }

    /// Whether the peer has completed a query in the last seconds.
    pub fn has_answered(&self) -> bool {
        self.idle.lock().has_reaper
    }

    /// Sends `query`, and returns the first reply with the channel for further ones.
    pub async fn ask(
        &self,
        peers: &Peers,
        node: &Registration,
        query: &Query,
    ) -> Result<(Reply, Channel), PeerError> {
        let exchange = |mut channel: Channel| async move {
            channel.sender.send(query).await?;
            Ok((channel.receiver.reply().await?, channel))
        };
        let ask = async {
            let kept = self.idle.lock().channels.pop();
            if let Some((channel, _)) = kept {
                match exchange(channel).await {
                    // The peer may have restarted since.
                    Err(PeerError::Unreachable(_)) => self.idle.lock().channels.clear(),
                    outcome => return outcome,
                }
            }
            exchange(peers.call(node, Request::Supply).await?).await
        };
        timeout(MAX_SILENCE, ask).await.unwrap_or(Err(PeerError::Silent))
    }

    /// The channel's query must have had its last reply.
    pub fn keep(self: &Arc<Self>, channel: Channel) {
        let mut idle = self.idle.lock();
        if idle.channels.len() < MAX_IDLE_CONNECTIONS {
            idle.channels.push((channel, Instant::now()));
        }
        if !std::mem::replace(&mut idle.has_reaper, true) {
            tokio::spawn(close_idle(Arc::downgrade(self)));
        }
    }
}

async fn close_idle(link: Weak<Link>) {
    loop {
        sleep(IDLE_LIFE).await;
        let Some(link) = link.upgrade() else { return };
        let mut idle = link.idle.lock();
        idle.channels.retain(|(_, used_at)| used_at.elapsed() < IDLE_LIFE);
        if idle.channels.is_empty() {
            idle.has_reaper = false;
            return;
        }
    }
}
