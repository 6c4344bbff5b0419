//! The owner's end of a forwarding connection, and the session that runs for as long as it does.

use std::convert::Infallible;
use std::future::pending;

use futures::StreamExt;
use futures::channel::mpsc;
use mica_block::{Block, Change, IoError};
use mica_format::Id;
use mica_format::moves::{FromOwner, MAX_IN_FLIGHT, Operation, Progress, ToOwner};
use mica_format::peer::{MAX_MESSAGE_BYTES, Reply, Write};
use mica_format::record::Holder;
use tokio::time::{Instant, sleep_until, timeout};

use super::status::describe;
use super::{HEARTBEAT, SILENCE_LIMIT};
use crate::backing::store::checkpointer::Backoff;
use crate::backing::store::gate::FlushGate;
use crate::backing::store::mirror::{Running, Sessions};
use crate::local::{LocalDisk, Phase};
use crate::peers::{Channel, PeerError, Receiver, Sender};
use crate::watch;

/// The state of a disk's forwarding connections.
#[derive(Clone, Default)]
pub struct Link {
    /// It rises with each connection, which ends the one before.
    pub number: u64,
    pub is_connected: bool,
    /// Why the last session has failed. It stays until another has caught up.
    pub cause: Option<String>,
    /// See [`Progress::session`].
    session: Option<Id>,
}

pub struct Connection<'a> {
    local: &'a LocalDisk,
    gate: &'a FlushGate,
    sessions: &'a Sessions,
    link: &'a watch::Sender<Link>,
    disk: &'a dyn Block,
    to: &'a Holder,
    /// The session that the incoming node has saved as its copy of an ephemeral disk's log.
    noted: watch::Sender<Option<Id>>,
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.link.send_modify(|it| *it = Link { number: it.number, ..Link::default() });
    }
}

impl<'a> Connection<'a> {
    pub fn new(
        local: &'a LocalDisk,
        gate: &'a FlushGate,
        sessions: &'a Sessions,
        link: &'a watch::Sender<Link>,
        disk: &'a dyn Block,
        to: &'a Holder,
    ) -> Self {
        link.send_modify(|it| it.is_connected = true);
        Self { local, gate, sessions, link, disk, to, noted: watch::Sender::default() }
    }

    /// Runs until the connection fails, and returns why.
    pub async fn run(&self, Channel { sender, receiver }: &mut Channel) -> PeerError {
        let (queue, queued) = mpsc::channel(MAX_IN_FLIGHT);
        tokio::select! {
            biased;
            Err(error) = self.receive(receiver, queue) => error,
            Err(error) = self.answer(sender, queued) => error,
            never = self.keep_session() => match never {},
        }
    }

    async fn receive(
        &self,
        receiver: &mut Receiver,
        mut queue: mpsc::Sender<(u64, Operation)>,
    ) -> Result<Infallible, PeerError> {
        loop {
            let message = timeout(SILENCE_LIMIT, receiver.receive(MAX_MESSAGE_BYTES)).await;
            match message.unwrap_or(Err(PeerError::Silent))? {
                ToOwner::Heartbeat(session) => _ = self.noted.send_replace(session),
                ToOwner::Operation(tag, operation) => {
                    if !operation.is_valid() || queue.try_send((tag, operation)).is_err() {
                        return Err(PeerError::Malformed("exceeds a limit of forwarding".into()));
                    }
                }
            }
        }
    }

    async fn answer(
        &self,
        sender: &mut Sender,
        queued: mpsc::Receiver<(u64, Operation)>,
    ) -> Result<Infallible, PeerError> {
        sender.send(&Reply::Done).await?;
        // Writes are applied one by one, so one that the guest has given up cannot overtake another.
        let applied = queued.then(move |(tag, operation)| async move {
            (self.apply(&operation).await, tag, operation)
        });
        let begun = applied.map(|(applied, tag, operation)| self.finish(tag, operation, applied));
        let mut answers = begun.buffer_unordered(MAX_IN_FLIGHT).boxed();
        let mut link = self.link.subscribe();
        loop {
            if matches!(self.local.lifecycle.phase(), Phase::Fenced)
                || self.local.log.failure().is_some()
            {
                return Err(PeerError::Silent);
            }
            let (progress, next_beat) = (self.progress(), Instant::now() + HEARTBEAT);
            let was_in_sync = progress.is_in_sync;
            sender.send(&FromOwner::Progress(progress)).await?;
            loop {
                let answer = tokio::select! {
                    biased;
                    () = sleep_until(next_beat) => break,
                    _ = link.changed() => break,
                    () = self.gate.until(|it| it.incoming_session().is_some() != was_in_sync) => break,
                    Some(answer) = answers.next() => answer,
                };
                sender.send(&answer).await?;
            }
        }
    }

    fn progress(&self) -> Progress {
        let Link { cause, session, .. } = self.link.borrow().clone();
        let cause = cause.or_else(|| self.local.health.save_error.lock().clone());
        Progress { is_in_sync: self.gate.incoming_session().is_some(), session, cause }
    }

    async fn apply(&self, operation: &Operation) -> Result<(), IoError> {
        match operation {
            Operation::Write(Write { offset, data: Some(data), .. }) => {
                self.disk.write(Change::write(*offset, data)).await
            }
            Operation::Write(Write { offset, len, .. }) => {
                self.disk.write(Change::zero(*offset, *len)).await
            }
            Operation::Read { .. } | Operation::Flush => Ok(()),
        }
    }

    async fn finish(
        &self,
        tag: u64,
        operation: Operation,
        applied: Result<(), IoError>,
    ) -> FromOwner {
        let outcome = async {
            applied?;
            if let Operation::Read { offset, len } = operation {
                return self.disk.read(offset, len as usize).await;
            }
            // The guest would outlive the loss of this node, and never learn that a write is gone.
            self.disk.flushed().await?;
            self.gate.until(|gate| gate.incoming_session().is_some()).await;
            Ok(Vec::new())
        };
        match outcome.await {
            // Whoever has the disk next runs the operation again.
            Err(_) if self.local.lifecycle.check_running().is_err() => pending().await,
            Err(IoError::NO_SPACE) => FromOwner::NoSpace(tag),
            outcome => FromOwner::Answer(tag, outcome.ok().map(Into::into)),
        }
    }

    /// Keeps a session on the incoming node, unless the disk's mirror has one there.
    async fn keep_session(&self) -> Infallible {
        let (services, mut backoff) = (&self.local.services, Backoff::default());
        loop {
            self.sessions.until_none(|node| node == self.to.node).await;
            if self.local.lifecycle.check_running().is_err() {
                return pending().await;
            }
            let Some(running) = self.sessions.begin_on(self.to.node) else { continue };
            let serve = async {
                let channel = running.open(&services.peers.with_id(self.to.node).await?).await?;
                Err::<Infallible, _>(running.serve(channel, self.caught_up(&running)).await)
            };
            let Err(error): Result<_, PeerError> = serve.await;
            drop(running);
            let cause = format!("{} {error}", describe(self.to));
            self.link.send_modify(|it| (it.cause, it.session) = (Some(cause), None));
            services.back_off(backoff.next_pause()).await;
        }
    }

    /// For a disk in the store, the gate now has a commit name the session.
    async fn caught_up(&self, Running { session, feed, .. }: &Running) {
        self.link.send_modify(|it| it.cause = None);
        if !self.local.lifecycle.is_ephemeral() {
            return;
        }
        self.gate.protect_ephemeral(*session, false);
        if feed.sync(self.local.log.last_sequence(), None).await {
            self.link.send_modify(|it| it.session = Some(session.id));
            let _ = self.noted.subscribe().wait_for(|it| *it == Some(session.id)).await.map(drop);
            self.gate.protect_ephemeral(*session, true);
        }
    }
}
