//! Carrying a call from the program that runs one engine to the program that runs another. The
//! engine reads neither the call nor its answer.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mica_format::Id;
use mica_format::peer::{MAX_MESSAGE_BYTES, Reply, Request};
use mica_format::record::Holder;
use minicbor::bytes::ByteVec;
use tokio::sync::{Semaphore, SetOnce};
use tokio::time::timeout;

use super::{Channel, PATIENCE, PeerError, Peers};

/// A call or an answer has at most this size, which leaves room for the message around it.
const MAX_BODY_BYTES: usize = MAX_MESSAGE_BYTES - 64;
const MAX_RUNNING_CALLS: usize = 256;
/// A call may take any time, so the node that carries it out shows this often that it is alive.
const WORKING_INTERVAL: Duration = Duration::from_millis(500);
/// Either end gives up when it has heard nothing from the other for this long.
const MAX_SILENCE: Duration = Duration::from_secs(5);

#[async_trait]
pub trait CallHandler: Send + Sync {
    /// It runs to its end even if the caller goes away.
    async fn answer(&self, caller: &Holder, call: &[u8]) -> Vec<u8>;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The node has not received the call.
    #[error("{0}")]
    NotSent(PeerError),
    #[error("{0}, and may have carried out the request")]
    Interrupted(PeerError),
}

/// The end that receives calls.
pub(crate) struct Callee {
    handler: SetOnce<Arc<dyn CallHandler>>,
    running: Semaphore,
}

impl Default for Callee {
    fn default() -> Self {
        Self { handler: SetOnce::new(), running: Semaphore::new(MAX_RUNNING_CALLS) }
    }
}

impl Callee {
    /// Serves a [`Request::Call`], and returns the last reply.
    pub async fn serve(&self, caller: Holder, channel: &mut Channel) -> Result<Reply, PeerError> {
        let refuse = |reason: &str| PeerError::Refused(reason.into());
        let _running = self.running.try_acquire().map_err(|_| refuse("has too many requests"))?;
        let handler = timeout(PATIENCE, self.handler.wait()).await;
        let handler = handler.map_err(|_| refuse("is still starting"))?;
        unless_silent(channel.sender.send(&Reply::Done)).await?;
        let call: ByteVec = unless_silent(channel.receiver.receive(MAX_MESSAGE_BYTES)).await?;

        let answered = SetOnce::new();
        let work = async {
            let answer = handler.answer(&caller, &call).await;
            let _ = answered.set(());
            answer
        };
        let show_life = async {
            while timeout(WORKING_INTERVAL, answered.wait()).await.is_err() {
                unless_silent(channel.sender.send(&Reply::Working)).await?;
            }
            Ok::<_, PeerError>(())
        };
        let (answer, connection) = tokio::join!(biased; work, show_life);
        connection?;
        if answer.len() > MAX_BODY_BYTES {
            return Err(refuse("has an answer that is too long to send"));
        }
        Ok(Reply::Answer(answer.into()))
    }
}

impl Peers {
    /// Passes the calls of other nodes to `handler`. An engine keeps the first one that it is given.
    pub fn answer_calls(&self, handler: Arc<dyn CallHandler>) {
        let _ = self.callee.handler.set(handler);
    }

    /// Returns the answer of that node's handler. It waits for as long as the node is alive.
    pub async fn send_call(&self, node: Id, call: Vec<u8>) -> Result<Vec<u8>, CallError> {
        if call.len() > MAX_BODY_BYTES {
            let reason = format!("takes requests of {MAX_BODY_BYTES} bytes at most");
            return Err(CallError::NotSent(PeerError::Refused(reason)));
        }
        let mut channel = self.open_for_call(node).await.map_err(CallError::NotSent)?;
        let exchange = async {
            unless_silent(channel.sender.send(&ByteVec::from(call))).await?;
            loop {
                match unless_silent(channel.receiver.reply()).await? {
                    Reply::Working => {}
                    Reply::Answer(answer) => return Ok(Vec::from(answer)),
                    _ => return Err(PeerError::unexpected()),
                }
            }
        };
        exchange.await.map_err(CallError::Interrupted)
    }

    async fn open_for_call(&self, id: Id) -> Result<Channel, PeerError> {
        let node = self.with_id(id).await?;
        let mut opened = self.open(&node, Request::Call, MAX_SILENCE).await;
        if matches!(opened, Err(PeerError::Unreachable(_))) {
            // The node may have restarted on another port, and not have greeted this one yet.
            let nodes = self.others(Duration::ZERO, PATIENCE).await;
            if let Some(moved) = nodes.iter().find(|it| it.node == id && **it != node) {
                opened = self.open(moved, Request::Call, MAX_SILENCE).await;
            }
        }
        match opened? {
            (Reply::Done, channel) => Ok(channel),
            _ => Err(PeerError::unexpected()),
        }
    }
}

async fn unless_silent<T>(
    step: impl Future<Output = Result<T, PeerError>>,
) -> Result<T, PeerError> {
    timeout(MAX_SILENCE, step).await.unwrap_or(Err(PeerError::Silent))
}
