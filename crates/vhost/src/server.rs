//! Listening for the VMM of one disk.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mica_block::Block;
use mica_queue::Queues;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::export::Export;
use crate::fault::Fault;
use crate::handover::Handover;
use crate::session::{Ended, Session, until_set};
use crate::wire;

/// How long a new VMM waits for the previous one to disconnect.
const DISCONNECT_GRACE: Duration = Duration::from_secs(1);
/// A VMM that does not read its replies is disconnected after this, so that it cannot block a
/// restart.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves until it is closed or handed over.
pub struct Server {
    export: Arc<Export>,
    closing: watch::Sender<bool>,
    handing_over: watch::Sender<bool>,
    expects_vmm_until: Option<Instant>,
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

    /// Like [`Self::start`], but it first resumes the session that an earlier daemon handed over.
    pub fn resume(
        queues: &Arc<Queues>,
        listener: OwnedFd,
        name: &str,
        block: Arc<dyn Block>,
        session: Option<Handover>,
    ) -> io::Result<Self> {
        let export = Arc::new(Export::new(queues, name, block, session.is_some()));
        let (closing, handing_over) = (watch::Sender::new(false), watch::Sender::new(false));
        let listener = UnixListener::from_std(listener.into())?;
        tokio::spawn(serve(
            export.clone(),
            listener,
            session,
            closing.subscribe(),
            handing_over.subscribe(),
        ));
        Ok(Self { export, closing, handing_over, expects_vmm_until: None })
    }

    /// Whether a VMM is connected, or may be about to come back.
    pub fn is_in_use(&self) -> bool {
        self.export.is_connected.load(Relaxed)
            || *self.handing_over.borrow()
            || self.expects_vmm_until.is_some_and(|it| Instant::now() < it)
    }

    /// Counts the disk as in use for this long, so that an earlier daemon's VMM can reconnect.
    pub fn expect_vmm(&mut self, within: Duration) {
        self.expects_vmm_until = Some(Instant::now() + within);
    }

    /// Returns the last error of the guest or the VMM. Starting a queue clears it.
    pub fn fault(&self) -> Option<String> {
        self.export.fault.lock().clone()
    }

    /// Tells the VMM to read the size again. Returns false if a connected VMM could not be told.
    pub fn announce_size(&self) -> bool {
        self.export.channel.lock().as_ref().is_some_and(wire::announce_config)
            || !self.export.is_connected.load(Relaxed)
    }

    /// Stops serving without hanging up, and returns the session if a VMM is connected. Once the
    /// future is done, no request can reach the disk.
    pub fn hand_over(&self) -> impl Future<Output = Option<Handover>> + use<> {
        let (export, handing_over) = (self.export.clone(), self.handing_over.clone());
        async move {
            handing_over.send_replace(true);
            handing_over.closed().await;
            export.handover.lock().take()
        }
    }

    /// Disconnects the VMM. Once this returns, no request can reach the disk.
    pub async fn close(self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}

async fn serve(
    export: Arc<Export>,
    listener: UnixListener,
    mut inherited: Option<Handover>,
    mut closing: watch::Receiver<bool>,
    mut handing_over: watch::Receiver<bool>,
) {
    let mut next = None;
    loop {
        let mut session;
        let socket = match inherited.take() {
            Some(handover) => {
                session = Session::new(export.clone());
                session.restore(handover)
            }
            None => {
                let socket = tokio::select! {
                    biased;
                    () = until_set(&mut closing) => return,
                    () = until_set(&mut handing_over) => return,
                    Some(socket) = async { next.take() } => socket,
                    socket = accept(&listener) => socket,
                };
                session = Session::new(export.clone());
                Ok(socket)
            }
        };
        let serve_session = async {
            let socket = socket?;
            let ended = tokio::select! {
                biased;
                () = until_set(&mut closing) => Ended::HungUp,
                ended = session.serve_messages(&socket, handing_over.clone()) => ended?,
                () = until_replaced(&export, &socket, &listener, &mut next) => Ended::HungUp,
                () = async { until_set(&mut handing_over).await; sleep(HANDOVER_TIMEOUT).await } => Ended::HungUp,
            };
            if ended == Ended::ForHandover {
                let handover = session.hand_over(&socket).await?;
                *export.handover.lock() = Some(handover);
            }
            Ok::<_, Fault>(())
        };
        if let Err(fault) = serve_session.await {
            export.report(format!("a VMM was hung up on, since {fault}."));
        }
        session.end().await;
    }
}

/// Two guests would corrupt a filesystem, so a second VMM is refused while the first is connected.
async fn until_replaced(
    export: &Export,
    first: &UnixStream,
    listener: &UnixListener,
    second: &mut Option<UnixStream>,
) {
    loop {
        *second = Some(accept(listener).await);
        if timeout(DISCONNECT_GRACE, wire::until_hung_up(first)).await.is_ok() {
            return;
        }
        *second = None;
        export.report("a second VMM was turned away, since the first is still connected.".into());
    }
}

async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            // The process has most likely run out of descriptors, so wait for some to be closed.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}
