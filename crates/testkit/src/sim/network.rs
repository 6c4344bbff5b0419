//! A network between simulated nodes that delays, resets connections, and is cut one way or both.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use mica_engine::{Connection, Network, watch};
use tokio::io::{
    AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, join, split,
};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::Dice;

const BUFFER_BYTES: usize = 256 << 10;
/// This many pieces of a stream are on their way at once.
const WINDOW: usize = 8;

type Caller = (Vec<u8>, Box<dyn Connection>);

/// A node's address is also its key.
#[derive(Clone)]
pub struct Net {
    dice: Dice,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    listeners: BTreeMap<String, (mpsc::UnboundedSender<Caller>, Arc<AtomicBool>)>,
    /// Nothing gets from the first address to the second.
    cuts: BTreeSet<(String, String)>,
    /// Nothing gets to or from these, and no healing changes that.
    lost: BTreeSet<String>,
    faults: NetFaults,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct NetFaults {
    /// Each way takes this long.
    pub latency_ms: u64,
    /// A random time up to this comes on top.
    pub max_delay_ms: u64,
    /// The chance that a connection breaks instead of delivering some bytes.
    pub reset_percent: u64,
    /// A callee goes on this long after its bytes have left, as it may on a busy machine.
    pub callee_lag_ms: u64,
}

/// A connection whose flushes take [`NetFaults::callee_lag_ms`].
struct Lagging {
    writer: WriteHalf<DuplexStream>,
    net: Net,
    lag: Option<Pin<Box<Sleep>>>,
}

impl AsyncWrite for Lagging {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let lag = Duration::from_millis(self.net.state.borrow().faults.callee_lag_ms);
        if !lag.is_zero() {
            ready!(self.lag.get_or_insert_with(|| Box::pin(sleep(lag))).as_mut().poll(context));
        }
        self.lag = None;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}

/// One end of a connection.
#[derive(Clone)]
struct End {
    address: String,
    alive: Arc<AtomicBool>,
}

impl Net {
    pub(super) fn new(dice: &Dice) -> Self {
        Self { dice: dice.clone(), state: watch::Sender::default() }
    }

    /// Returns the network of one process, which listens at `address`.
    pub(super) fn join(&self, address: &str, alive: &Arc<AtomicBool>) -> Arc<dyn Network> {
        let (sender, callers) = mpsc::unbounded_channel();
        self.state
            .send_modify(|it| _ = it.listeners.insert(address.into(), (sender, alive.clone())));
        let own = End { address: address.into(), alive: alive.clone() };
        Arc::new(Port { net: self.clone(), own, callers: callers.into() })
    }

    pub fn set_faults(&self, faults: NetFaults) {
        self.state.send_modify(|it| it.faults = faults);
    }

    /// Holds back what `from` sends to `to`. As with TCP, it arrives once the network has healed.
    pub fn cut(&self, from: &str, to: &str) {
        self.state.send_modify(|it| _ = it.cuts.insert((from.into(), to.into())));
    }

    pub(super) fn lose(&self, address: &str) {
        self.state.send_modify(|it| _ = it.lost.insert(address.into()));
    }

    pub fn heal(&self) {
        self.state.send_modify(|it| (it.cuts, it.faults) = Default::default());
    }

    fn delay(&self) -> Duration {
        let NetFaults { latency_ms, max_delay_ms, .. } = self.state.borrow().faults;
        Duration::from_millis(latency_ms + self.dice.below(max_delay_ms + 1))
    }

    async fn until_open(&self, from: &str, to: &str) {
        let way = (from.to_owned(), to.to_owned());
        let is_open = |it: &State| {
            !(it.cuts.contains(&way) || it.lost.contains(from) || it.lost.contains(to))
        };
        let _ = self.state.subscribe().wait_for(is_open).await;
    }

    /// Carries one direction, and then its end. A reset ends it early.
    async fn relay(
        &self,
        from: &End,
        to: &End,
        mut source: ReadHalf<DuplexStream>,
        mut sink: WriteHalf<DuplexStream>,
    ) {
        let (sender, mut in_flight) = mpsc::channel(WINDOW);
        let pick_up = async move {
            loop {
                let mut bytes = Vec::with_capacity(BUFFER_BYTES / WINDOW);
                // A dead process may still have tasks that run, but it says nothing more.
                let has_bytes = source.read_buf(&mut bytes).await.is_ok_and(|len| len > 0)
                    && from.alive.load(Relaxed);
                if !has_bytes || sender.send((Instant::now() + self.delay(), bytes)).await.is_err()
                {
                    return;
                }
            }
        };
        let deliver = async move {
            while let Some((due, bytes)) = in_flight.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                self.until_open(&from.address, &to.address).await;
                let reset_percent = self.state.borrow().faults.reset_percent;
                if self.dice.percent(reset_percent) || sink.write_all(&bytes).await.is_err() {
                    break;
                }
            }
            self.until_open(&from.address, &to.address).await;
            let _ = sink.shutdown().await;
        };
        tokio::join!(biased; pick_up, deliver);
    }
}

struct Port {
    net: Net,
    own: End,
    callers: Mutex<mpsc::UnboundedReceiver<Caller>>,
}

#[async_trait]
impl Network for Port {
    fn public_key(&self) -> Vec<u8> {
        self.own.address.clone().into()
    }

    async fn connect(&self, address: &str, _: &[u8]) -> io::Result<Box<dyn Connection>> {
        let (net, own) = (self.net.clone(), self.own.clone());
        for (from, to) in [(&*own.address, address), (address, &own.address)] {
            sleep(net.delay()).await;
            net.until_open(from, to).await;
        }
        let listener = net.state.borrow().listeners.get(address).cloned();
        let (callers, alive) = listener
            .filter(|(_, alive)| alive.load(Relaxed))
            .ok_or(io::ErrorKind::ConnectionRefused)?;
        let ((client, near), (server, far)) = (duplex(BUFFER_BYTES), duplex(BUFFER_BYTES));
        let (reader, writer) = split(server);
        let server = join(reader, Lagging { writer, net: net.clone(), lag: None });
        callers
            .send((self.public_key(), Box::new(server)))
            .map_err(|_| io::ErrorKind::ConnectionRefused)?;
        let (other, (from_own, to_own), (from_other, to_other)) =
            (End { address: address.into(), alive }, split(near), split(far));
        tokio::spawn(async move {
            tokio::join!(biased; net.relay(&own, &other, from_own, to_other), net.relay(&other, &own, from_other, to_own))
        });
        Ok(Box::new(client))
    }

    async fn accept(&self) -> Caller {
        match self.callers.lock().await.recv().await {
            Some(caller) => caller,
            None => std::future::pending().await,
        }
    }
}
