//! Running requests that have to wait for the SSD, the store or room in the log.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::limits::MemoryLimit;
use super::request::{FlushKind, Op, Request};
use crate::block::wait_for_flush;
use crate::{Block, Change, IoError, ReadRing, Span};

/// A front end's side of one deferred request. Its methods may be called on any thread, and the last
/// call is [`Self::complete`], [`Self::complete_read`] or [`Self::cancel`].
pub trait Deferred: Sized + Send + 'static {
    /// Returns these bytes of a write's data. Without a [`MemoryLimit`], they are all of it.
    fn payload(&self, bytes: Range<usize>) -> Result<Cow<'_, [u8]>, IoError>;

    /// Takes a read's data from byte `at` on. Without a [`MemoryLimit`], it all comes in one call.
    fn deliver(&mut self, at: usize, data: Vec<u8>) -> Result<(), IoError>;

    /// Takes all of a read's data, and completes it. If `more_follows`, so does another read of the
    /// same client at once, and both replies may be sent together.
    fn complete_read(mut self, data: &[u8], _more_follows: bool) {
        let outcome = self.deliver(0, data.to_vec());
        self.complete(outcome);
    }

    /// Takes the answer to [`Op::BlockStatus`].
    fn deliver_spans(&mut self, _spans: &[Span]) {}

    fn complete(self, outcome: Result<(), IoError>);

    /// Whether a reply may no longer reach the client.
    fn is_client_gone(&self) -> bool {
        false
    }

    /// Called if the front end closes first. The request can no longer reach the disk.
    fn cancel(self) {
        self.complete(Err(IoError::Failed));
    }
}

/// Runs one client's requests on one disk.
#[derive(Clone)]
pub struct Dispatcher {
    block: Arc<dyn Block>,
    runtime: Handle,
    limit: Option<MemoryLimit>,
    closing: watch::Receiver<bool>,
    /// No other client has this number.
    client: usize,
}

impl Dispatcher {
    /// Setting `closing` cancels the deferred requests, so that a write which a vanished client left
    /// waiting cannot land on top of a later client's. The dispatcher and each of its tasks hold a
    /// receiver, so the sender can wait until none of them is left.
    pub fn new(block: Arc<dyn Block>, runtime: Handle, closing: watch::Receiver<bool>) -> Self {
        static CLIENTS: AtomicUsize = AtomicUsize::new(0);
        Self { block, runtime, limit: None, closing, client: CLIENTS.fetch_add(1, Relaxed) }
    }

    pub fn with_limit(self, limit: MemoryLimit) -> Self {
        Self { limit: Some(limit), ..self }
    }

    #[inline]
    pub fn block(&self) -> &dyn Block {
        &*self.block
    }

    pub fn is_closing(&self) -> bool {
        *self.closing.borrow()
    }

    /// Whether the request is too long to be buffered whole.
    #[inline]
    pub fn needs_steps(&self, request: &Request) -> bool {
        self.limit.is_some() && request.data_bytes() > MemoryLimit::STEP_BYTES
    }

    /// Starts a read on this thread's ring if the SSD has all of its data, and defers it otherwise.
    pub(super) fn read_from_ssd(&self, request: Request, deferred: impl Deferred) {
        let planned = ReadRing::of_this_thread().and_then(|ring| {
            let plan = self.block.plan_read(request.offset, request.data_bytes())?;
            ring.has_room_for(&*plan).then_some((ring, plan))
        });
        let Some((ring, plan)) = planned else { return self.defer(request, deferred) };
        let dispatcher = self.clone();
        let done = move |data: Option<&[u8]>, more_follows| match data {
            _ if dispatcher.is_closing() => deferred.cancel(),
            Some(data) => deferred.complete_read(data, more_follows),
            None => dispatcher.defer(request, deferred),
        };
        ring.start(plan, self.client, Box::new(done));
    }

    /// Runs the request on other threads.
    ///
    /// A flush is never cancelled, and completes on the thread that synced, which saves a hop.
    pub fn defer(&self, request: Request, mut deferred: impl Deferred) {
        if request.op == Op::Flush {
            let kind = request.flush.unwrap_or(FlushKind::Full);
            let block = Arc::downgrade(&self.block);
            let done = move |outcome: Result<(), IoError>| {
                if outcome.is_err() && deferred.is_client_gone() {
                    block.upgrade().inspect(|block| block.repeat_flush_error());
                }
                deferred.complete(outcome)
            };
            return kind.start(self.block(), Box::new(done));
        }
        let (block, limit, mut closing) =
            (self.block.clone(), self.limit.clone(), self.closing.clone());
        self.runtime.spawn(async move {
            let outcome = tokio::select! {
                biased;
                _ = closing.wait_for(|closing| *closing) => None,
                outcome = run(block, limit, request, &mut deferred) => Some(outcome),
            };
            match outcome {
                Some(outcome) => deferred.complete(outcome),
                None => deferred.cancel(),
            }
        });
    }
}

async fn run(
    block: Arc<dyn Block>,
    limit: Option<MemoryLimit>,
    request: Request,
    deferred: &mut impl Deferred,
) -> Result<(), IoError> {
    match request.op {
        Op::Read | Op::Write => {
            for step in steps(request.data_bytes(), limit.is_some()) {
                let _memory = match &limit {
                    Some(limit) => limit.reserve(step.len()).await,
                    None => None,
                };
                let offset = request.offset + step.start as u64;
                if request.op == Op::Read {
                    let data = block.read(offset, step.len()).await?;
                    deferred.deliver(step.start, data)?;
                } else {
                    let data = deferred.payload(step)?;
                    block.write(Change::write(offset, &data)).await?;
                }
            }
        }
        Op::Zero | Op::Discard => block.write(request.change_without_data()).await?,
        Op::Flush => block.flushed().await?,
        Op::BlockStatus => {
            let spans = block.spans(request.offset, request.len).await?;
            deferred.deliver_spans(&spans);
        }
    }
    match request.flush.filter(|_| request.changes_disk()) {
        Some(kind) => wait_for_flush(|done| kind.start(&*block, done)).await,
        None => Ok(()),
    }
}

fn steps(len: usize, is_limited: bool) -> impl Iterator<Item = Range<usize>> {
    let (step, count) = match is_limited {
        true => (MemoryLimit::STEP_BYTES, len.div_ceil(MemoryLimit::STEP_BYTES)),
        false => (len, 1),
    };
    (0..count).map(move |index| index * step..len.min((index + 1) * step))
}
