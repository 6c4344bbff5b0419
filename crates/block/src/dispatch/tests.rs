use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::{
    Backlog, Batch, Deferred, Dispatcher, FlushKind, InlineRead, MemoryLimit, Op, Request,
    Transport,
};
use crate::{Block, Change, FlushDone, IoError, Span};

/// The fake disk declines requests from this offset on, fails them at the next, and hangs at the last.
const COLD: u64 = 100;
const FAILING: u64 = 200;
const HANGING: u64 = 1 << 40;

/// Acts as both the disk and the front end, and records every call in order.
#[derive(Clone, Default)]
struct Fake {
    calls: Arc<Mutex<Vec<String>>>,
    is_idle: bool,
}

impl Fake {
    fn record(&self, call: String) {
        self.calls.lock().unwrap().push(call);
    }

    /// Submits the requests as one batch, tagged by position. Once nothing more can run, it closes
    /// the dispatcher and returns the calls.
    async fn run(self, limit: Option<MemoryLimit>, requests: &[Request]) -> String {
        let (closing, receiver) = watch::channel(false);
        let dispatcher = Dispatcher::new(Arc::new(self.clone()), Handle::current(), receiver);
        let dispatcher = limit.into_iter().fold(dispatcher, Dispatcher::with_limit);
        let mut batch = Batch::new(&dispatcher, self.clone());
        requests.iter().enumerate().for_each(|(tag, request)| batch.submit(tag, *request));
        batch.submit_writes();
        drop(batch);
        drop(dispatcher);
        tokio::task::yield_now().await;
        closing.send_replace(true);
        closing.closed().await;
        self.calls.lock().unwrap().join("; ")
    }

    async fn wait(&self, verb: &str, offset: u64, len: u64) -> Result<(), IoError> {
        self.record(format!("{verb} {offset}+{len}"));
        match offset {
            FAILING => Err(IoError::ReadOnly),
            HANGING.. => std::future::pending().await,
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Block for Fake {
    fn size_bytes(&self) -> u64 {
        u64::MAX
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn try_read_in_steps(&self, at: u64, _: usize, _: &mut [u8], _: &mut dyn FnMut(&[u8])) -> bool {
        at < COLD
    }

    fn try_write(&self, changes: &[Change]) -> usize {
        self.record(format!("try_write x{}", changes.len()));
        changes.iter().take_while(|change| change.offset < COLD).count()
    }

    fn try_flush(&self) -> bool {
        self.record("try_flush".into());
        true
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        self.wait("read", offset, len as u64).await.map(|()| vec![0; len])
    }

    async fn write(&self, change: Change<'_>) -> Result<(), IoError> {
        let verb = if change.is_discard { "discard" } else { "write" };
        self.wait(verb, change.offset, change.len).await
    }

    fn flush(&self, done: FlushDone) {
        self.record("flush".into());
        done(Ok(()));
    }

    fn flush_for_fua(&self, done: FlushDone) {
        self.record("fua".into());
        done(Ok(()));
    }

    async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError> {
        self.wait("spans", offset, len).await.map(|()| Vec::new())
    }
}

impl Transport for Fake {
    type Tag = usize;
    type Deferred = (Self, usize);

    const MAX_BATCH_BYTES: usize = 64;

    fn read(&mut self, tag: usize, read: InlineRead) -> Option<usize> {
        read.fill(&mut [0])
            .then(|| self.record(format!("{tag} inline")))
            .map_or(Some(tag), |()| None)
    }

    fn write<'a>(&'a self, _: &'a usize, offset: u64, staged: Range<usize>) -> Change<'a> {
        self.record(format!("staged {staged:?}"));
        Change::write(offset, &[0; 128][staged])
    }

    fn is_idle(&self) -> bool {
        self.is_idle
    }

    fn complete(&mut self, tag: usize, _: Result<(), IoError>) {
        self.record(format!("{tag} inline"));
    }

    fn defer(&mut self, tag: usize, _: Op) -> Option<Self::Deferred> {
        Some((self.clone(), tag))
    }
}

impl Deferred for (Fake, usize) {
    fn payload(&self, bytes: Range<usize>) -> Result<Cow<'_, [u8]>, IoError> {
        Ok(vec![0; bytes.len()].into())
    }

    fn deliver(&mut self, at: usize, data: Vec<u8>) -> Result<(), IoError> {
        self.0.record(format!("deliver {at}+{}", data.len()));
        Ok(())
    }

    fn complete(self, outcome: Result<(), IoError>) {
        self.0.record(format!("{} {outcome:?}", self.1));
    }
}

fn request(op: Op, offset: u64, len: u64) -> Request {
    Request { op, offset, len, flush: None }
}

async fn run(requests: &[Request]) -> String {
    Fake::default().run(None, requests).await
}

#[tokio::test]
async fn consecutive_writes_share_a_call_and_start_before_a_later_read() {
    let ops = [Op::Write, Op::Zero, Op::Write, Op::Read];
    assert_eq!(
        run(&ops.map(|op| request(op, 0, 8))).await,
        "staged 0..8; staged 8..16; try_write x3; 0 inline; 1 inline; 2 inline; 3 inline"
    );
}

#[tokio::test]
async fn batch_is_bounded_by_its_count_and_its_bytes() {
    assert!(run(&[request(Op::Zero, 0, 1); 33]).await.ends_with("try_write x1; 32 inline"));
    let calls = run(&[request(Op::Write, 0, 40); 3]).await;
    assert!(
        calls.ends_with("try_write x2; 0 inline; 1 inline; staged 0..40; try_write x1; 2 inline")
    );
}

#[tokio::test]
async fn writes_are_deferred_from_the_first_declined_one_on() {
    let calls = run(&[0, COLD, 1].map(|offset| request(Op::Discard, offset, 1))).await;
    assert_eq!(calls, "try_write x3; 0 inline; discard 100+1; 1 Ok(()); discard 1+1; 2 Ok(())");
}

#[tokio::test]
async fn fua_write_completes_only_after_a_flush() {
    let fua = |offset| [Request { flush: Some(FlushKind::Fua), ..request(Op::Zero, offset, 1) }];
    assert_eq!(run(&fua(0)).await, "try_write x1; fua; 0 Ok(())");
    assert_eq!(run(&fua(COLD)).await, "try_write x1; write 100+1; fua; 0 Ok(())");
    assert_eq!(run(&fua(FAILING)).await, "try_write x1; write 200+1; 0 Err(ReadOnly)");
}

#[tokio::test]
async fn only_a_fua_write_uses_the_flush_for_fua() {
    let full = |offset| [Request { flush: Some(FlushKind::Full), ..request(Op::Zero, offset, 1) }];
    assert_eq!(run(&full(0)).await, "try_write x1; flush; 0 Ok(())");
    assert_eq!(run(&full(COLD)).await, "try_write x1; write 100+1; flush; 0 Ok(())");
    let flagged = Request { flush: Some(FlushKind::Fua), ..Request::FLUSH };
    assert_eq!(run(&[flagged]).await, "flush; 0 Ok(())");
}

#[tokio::test]
async fn flush_runs_inline_only_if_nothing_waits_for_the_thread() {
    let idle = || Fake { is_idle: true, ..Fake::default() };
    let fua = Request { flush: Some(FlushKind::Fua), ..request(Op::Zero, 0, 1) };
    assert_eq!(run(&[Request::FLUSH]).await, "flush; 0 Ok(())");
    assert_eq!(idle().run(None, &[Request::FLUSH]).await, "try_flush; 0 inline");
    assert_eq!(idle().run(None, &[fua]).await, "try_write x1; try_flush; 0 inline");
    assert_eq!(idle().run(None, &[fua; 2]).await, "try_write x2; fua; 0 Ok(()); fua; 1 Ok(())");
}

#[tokio::test]
async fn closing_cancels_a_waiting_request() {
    assert_eq!(
        run(&[request(Op::Read, HANGING, 1)]).await,
        format!("read {HANGING}+1; 0 Err(Failed)")
    );
}

#[tokio::test]
async fn memory_limit_splits_long_requests_and_makes_further_ones_wait() {
    let step = MemoryLimit::STEP_BYTES as u64;
    let run = |requests| Fake::default().run(Some(MemoryLimit::default()), requests);
    let (long, hanging) =
        ([request(Op::Read, 0, step + 1)], [request(Op::Read, HANGING, step); 20]);
    assert_eq!(
        run(&long[..]).await,
        format!("read 0+{step}; deliver 0+{step}; read {step}+1; deliver {step}+1; 0 Ok(())")
    );
    assert_eq!(run(&hanging[..]).await.matches("read").count(), 16);
}

#[test]
fn backlog_is_full_by_count_or_by_bytes() {
    for (requests, bytes) in [(1024, 0), (2, 32 << 20)] {
        let mut backlog = Backlog::default();
        (0..requests).for_each(|_| backlog.add(bytes));
        assert!(!backlog.has_room());
        backlog.remove(bytes);
        assert!(backlog.has_room());
    }
}
