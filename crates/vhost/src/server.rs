//! Listening for the VMM of one disk.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mica_block::Block;
use mica_queue::Queues;
use parking_lot::{Mutex, RwLock};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::blk::{self, Serial};
use crate::memory::Memory;
use crate::parked::Parked;
use crate::session::{Ended, Session};
use crate::{Fault, wire};

/// The data of one disk's requests that wait.
const MAX_DEFERRED_BYTES: usize = 64 << 20;
/// How many of one disk's long reads of local data may be on other threads than their queue's.
const MAX_READS_ELSEWHERE: usize = 2;

/// For a VMM that is just ending when the next one comes.
const LEAVING_PATIENCE: Duration = Duration::from_secs(1);
/// A VMM that does not read its replies is hung up on, so that it cannot hold up a restart.
const PARKING_PATIENCE: Duration = Duration::from_secs(5);

/// Serves until it is closed or parked.
pub struct Server {
    device: Arc<Device>,
    closing: watch::Sender<bool>,
    parking: watch::Sender<bool>,
    expects_vmm_until: Option<Instant>,
}

/// What the server, its session and its queues share.
pub(crate) struct Device {
    name: String,
    pub block: Arc<dyn Block>,
    pub queues: Arc<Queues>,
    pub serial: Serial,
    pub memory: RwLock<Arc<Memory>>,
    pub room: Semaphore,
    pub helpers: Arc<Semaphore>,
    /// To the VMM.
    pub channel: Mutex<Option<OwnedFd>>,
    pub is_connected: AtomicBool,
    pub fault: Mutex<Option<String>>,
    parked: Mutex<Option<Parked>>,
}

impl Server {
    /// `listener` is a Unix socket that does not block.
    pub fn start(
        queues: &Arc<Queues>,
        listener: OwnedFd,
        name: &str,
        block: Arc<dyn Block>,
    ) -> io::Result<Self> {
        Self::resume(queues, listener, name, block, None)
    }

    /// As [`Self::start`], but it first goes on with the session that an earlier daemon parked.
    pub fn resume(
        queues: &Arc<Queues>,
        listener: OwnedFd,
        name: &str,
        block: Arc<dyn Block>,
        session: Option<Parked>,
    ) -> io::Result<Self> {
        let (memory, channel, fault, parked) = Default::default();
        let device = Arc::new(Device {
            name: name.into(),
            block,
            queues: queues.clone(),
            serial: blk::serial(name),
            memory,
            room: Semaphore::new(MAX_DEFERRED_BYTES),
            helpers: Arc::new(Semaphore::new(MAX_READS_ELSEWHERE)),
            channel,
            is_connected: AtomicBool::new(session.is_some()),
            fault,
            parked,
        });
        let (closing, parking) = (watch::Sender::new(false), watch::Sender::new(false));
        let listener = UnixListener::from_std(listener.into())?;
        tokio::spawn(device.clone().serve(
            listener,
            session,
            closing.subscribe(),
            parking.subscribe(),
        ));
        Ok(Self { device, closing, parking, expects_vmm_until: None })
    }

    /// Whether a VMM is connected, or may be about to come back.
    pub fn is_in_use(&self) -> bool {
        self.device.is_connected.load(Relaxed)
            || *self.parking.borrow()
            || self.expects_vmm_until.is_some_and(|it| Instant::now() < it)
    }

    /// For a disk that an earlier daemon served.
    pub fn expect_vmm(&mut self, within: Duration) {
        self.expects_vmm_until = Some(Instant::now() + within);
    }

    /// What the guest or the VMM last did wrong, until a queue is started again.
    pub fn fault(&self) -> Option<String> {
        self.device.fault.lock().clone()
    }

    /// Has the VMM read the size again. Says whether no connected one is left with the old one.
    pub fn announce_size(&self) -> bool {
        self.device.channel.lock().as_ref().is_some_and(wire::announce_config)
            || !self.device.is_connected.load(Relaxed)
    }

    /// Stops serving without hanging up, and returns the session if a VMM is connected. Once the
    /// future is done, no request can reach the disk.
    pub fn park(&self) -> impl Future<Output = Option<Parked>> + use<> {
        let (device, parking) = (self.device.clone(), self.parking.clone());
        async move {
            parking.send_replace(true);
            parking.closed().await;
            device.parked.lock().take()
        }
    }

    /// Hangs up on the VMM. Once it returns, no request can reach the disk.
    pub async fn close(self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}

impl Device {
    pub fn report(&self, fault: String) {
        if self.fault.lock().replace(fault.clone()).as_ref() != Some(&fault) {
            tracing::warn!("disk \"{}\": {fault}", self.name);
        }
    }

    async fn serve(
        self: Arc<Self>,
        listener: UnixListener,
        mut inherited: Option<Parked>,
        mut closing: watch::Receiver<bool>,
        mut parking: watch::Receiver<bool>,
    ) {
        let mut next = None;
        loop {
            let mut session;
            let socket = match inherited.take() {
                Some(parked) => {
                    session = Session::new(self.clone());
                    session.restore(parked)
                }
                None => {
                    let socket = tokio::select! {
                        biased;
                        () = until_set(&mut closing) => return,
                        () = until_set(&mut parking) => return,
                        Some(socket) = async { next.take() } => socket,
                        socket = accept(&listener) => socket,
                    };
                    session = Session::new(self.clone());
                    Ok(socket)
                }
            };
            let serve_session = async {
                let socket = socket?;
                let ended = tokio::select! {
                    biased;
                    () = until_set(&mut closing) => Ended::HungUp,
                    ended = session.converse(&socket, parking.clone()) => ended?,
                    () = self.until_replaced(&socket, &listener, &mut next) => Ended::HungUp,
                    () = async { until_set(&mut parking).await; sleep(PARKING_PATIENCE).await } => Ended::HungUp,
                };
                if ended == Ended::ToPark {
                    let parked = session.park(&socket).await?;
                    *self.parked.lock() = Some(parked);
                }
                Ok::<_, Fault>(())
            };
            if let Err(fault) = serve_session.await {
                self.report(format!("a VMM was hung up on, since {fault}."));
            }
            session.end().await;
        }
    }

    /// Two guests would ruin a filesystem, so a second VMM is turned away while the first is there.
    async fn until_replaced(
        &self,
        first: &UnixStream,
        listener: &UnixListener,
        second: &mut Option<UnixStream>,
    ) {
        loop {
            *second = Some(accept(listener).await);
            if timeout(LEAVING_PATIENCE, wire::until_hung_up(first)).await.is_ok() {
                return;
            }
            *second = None;
            self.report("a second VMM was turned away, since the first is still connected.".into());
        }
    }
}

/// It also returns when the server is dropped.
pub(crate) async fn until_set(flag: &mut watch::Receiver<bool>) {
    let _ = flag.wait_for(|is_set| *is_set).await;
}

async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            // Out of descriptors, most likely. Some will be closed.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}
