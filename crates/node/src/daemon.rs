//! The daemon's life: lock the root, resume its disks, serve the API, and end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use mica_api::types::{FailedRestart, Launch, Limits, WithPeers};
use mica_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::attachments::eviction;
use crate::attachments::moves::drop_caches_on_arrival;
use crate::config::Config;
use crate::failure::{Audience, Failure};
use crate::node::{Node, Prepared};
use crate::root::{Root, RootLock, SOCKETS, read_json};
use crate::server::{self, Control, Ending, Server, StartedWith, metrics};
use crate::service::succession::Line;
use crate::service::systemd;
use crate::{peers, shutdown};

/// A daemon that was just killed, or a `store init`, holds the lock for a moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// The old daemon ends only once its threads are back from the SSD.
const SUCCESSOR_LOCK_PATIENCE: Duration = Duration::from_secs(120);
/// How long running requests get to finish. Cutting one off is no worse than a crash.
const STOP_GRACE: Duration = Duration::from_millis(500);
const RESTART_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Start<'a> {
    /// Whether the daemon has no supervisor, so that its keeper restarts it. Such a daemon also
    /// takes over the limits of a predecessor that crashed.
    pub background: bool,
    /// The daemon that this one is to replace.
    pub predecessor: Option<&'a Line>,
    pub failed_restart: Option<FailedRestart>,
}

/// Keeps memory reclaim from making this process wait for its own devices. Threads inherit the
/// setting, so call this before starting any. `doctor` reports if it is not permitted.
pub fn become_io_flusher() {
    let _ = rustix::process::configure_io_flusher_behavior(true);
}

/// Runs until it is told to stop. The caller must then exit, which is what frees the root.
///
/// It fails with [`ErrorKind::Held`] only if another process holds the root.
pub async fn run(root: Root, config: Config, launch: Launch, start: Start<'_>) -> Result<()> {
    let config = WithPeers { base: config, ..Default::default() };
    run_with_peers(root, config, WithPeers { base: launch, ..Default::default() }, start).await
}

#[doc(hidden)]
pub async fn run_with_peers(
    root: Root,
    WithPeers { base: config, peers: configured_peers, ephemeral_quota: configured_quota }: WithPeers<Config>,
    WithPeers { base: mut launch, mut peers, mut ephemeral_quota }: WithPeers<Launch>,
    start: Start<'_>,
) -> Result<()> {
    raise_file_limit();
    let starting = root.lock_start()?;
    let lock = match start.predecessor {
        Some(_) => None,
        None => Some(lock(&root, LOCK_PATIENCE).await?),
    };
    let limits_file = root.limits_file();
    if start.background
        && let Ok(Some(last)) = read_json::<WithPeers<Limits>>(&limits_file).inspect_err(|error| {
            tracing::error!("the previous daemon's limits are not kept: {error}");
        })
    {
        (launch.limits, peers) = (launch.limits.or(last.base), peers.or(last.peers));
        ephemeral_quota = ephemeral_quota.or(last.ephemeral_quota);
    }
    let listen = |kind| {
        signal(kind)
            .map_err(|error| ErrorKind::Failed.error(format!("cannot handle signals: {error}.")))
    };
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    // With this signal handled, a limit on file sizes fails a write instead of killing the daemon.
    let _file_too_large = listen(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;

    let environment = config.access.environment().clone();
    let metrics_address = launch.limits.metrics.or(config.limits.metrics);
    let for_cli = |failure: Failure| failure.to_error(Audience::CommandLine);
    let all_peers = peers.clone().or(configured_peers);
    let prepared =
        Prepared::new(&root, config, launch.limits.clone(), all_peers, lock.is_none()).await;
    let mut prepared = prepared.map_err(for_cli)?;
    prepared.ephemeral_quota_bytes = ephemeral_quota.or(configured_quota).unwrap_or(0);
    let lock = match lock {
        Some(lock) => lock,
        None => {
            start.predecessor.inspect(|line| line.await_handover());
            self::lock(&root, SUCCESSOR_LOCK_PATIENCE).await?
        }
    };
    let unless_disks_wait = |listener: Option<Result<_>>| match listener.transpose() {
        // Serving the disks matters more than a port, and no other daemon would do it.
        Err(error) if root.has_disks() && start.predecessor.is_none() => {
            tracing::error!("{error}");
            Ok(None)
        }
        listener => listener,
    };
    let metrics =
        unless_disks_wait(OptionFuture::from(metrics_address.map(metrics::listen)).await)?;
    let peer_port =
        unless_disks_wait(OptionFuture::from(prepared.peers.listen.map(peers::listen)).await)?;
    let node = Arc::new(Node::open(prepared, lock, peer_port).await.map_err(for_cli)?);
    let socket = root.socket();
    let bind = || {
        let listener = mica_nbd::bind_private(&socket.path)?;
        node.group.allow_traversal(root.path(), SOCKETS)?;
        node.group.share(&socket.path, 0o060).map(|()| listener)
    };
    let listener = bind().map_err(Error::file("listen on", &socket.path))?;
    let status = node.reports.status(Audience::CommandLine).await;
    let disks = status.disks.len();
    tracing::info!("node {} serves {} with {disks} disks attached", status.node, status.store);
    let limits = WithPeers { base: &launch.limits, peers: peers.clone(), ephemeral_quota };
    let limits = serde_json::to_vec(&limits).map_err(Into::into);
    if let Err(cause) = limits.and_then(|limits| std::fs::write(&limits_file, limits)) {
        tracing::error!("{}", Error::file("write", &limits_file)(cause));
    }

    let (end, mut endings) = mpsc::channel(1);
    let control = Control {
        started_with: Mutex::new(StartedWith { launch, peers, ephemeral_quota, environment }),
        revives: start.background && !systemd::is_parent(),
        failed_restart: start.failed_restart,
        metrics_address: metrics.as_ref().and_then(|listener| listener.local_addr().ok()),
        end,
        is_ending: Default::default(),
    };
    let server = Arc::new(Server { node: node.clone(), control, operations: Default::default() });
    server::answer_peers(&server).await;
    tokio::spawn(drop_caches_on_arrival(node.storage.clone(), node.filesystems.clone()));
    tokio::spawn(eviction::finish_interrupted(node.attachments.clone()));
    tokio::spawn(crate::groups::schedules::run(node.joint_snapshots.clone()));
    crate::mounts::pending::resume(&node.mounts).await;
    if let Some(listener) = metrics {
        tokio::spawn(metrics::serve(listener, node.reports.clone()));
    }
    let releasing = node.clone();
    tokio::spawn(async move { releasing.volumes.mounted.keep_releasing().await });
    server.control.update_revival(&node).await;
    systemd::report_ready();
    start.predecessor.inspect(|line| line.report(Ok(())));
    drop(starting);

    let (stopping, stopped) = tokio::sync::oneshot::channel::<()>();
    let api = tokio::spawn(server::serve(listener, server.clone(), async { drop(stopped.await) }));
    let ending = tokio::select! {
        Some(ending) = endings.recv() => ending,
        _ = terminate.recv() => after_signal().await,
        _ = interrupt.recv() => Ending::Stop,
    };
    let _ = (std::fs::remove_file(&socket.path), std::fs::remove_file(&limits_file));
    let _ = server.control.is_ending.set(());
    drop(stopping);
    let grace = if matches!(ending, Ending::Succession(_)) { RESTART_GRACE } else { STOP_GRACE };
    let _ = tokio::time::timeout(grace, api).await;
    // Other threads may still write, so the root's lock has to last as long as the process.
    std::mem::forget(node.clone());
    match ending {
        Ending::Stop => shutdown::stop(&node).await,
        Ending::Pause => shutdown::pause(&node).await,
        Ending::PowerOff => shutdown::power_off(&node).await,
        Ending::Succession(successor) => {
            tracing::info!("handing over to process {}", successor.pid());
            let own = server.control.invocation(&node).await;
            shutdown::pause(&node).await;
            return Err(successor.hand_over(&own));
        }
    }
    tracing::info!("stopped");
    Ok(())
}

/// systemd sends the same signal for a stop, a restart and a shutdown.
async fn after_signal() -> Ending {
    match systemd::is_parent() {
        true if systemd::is_shutting_down().await => Ending::PowerOff,
        true => Ending::Pause,
        false => Ending::Stop,
    }
}

async fn lock(root: &Root, patience: Duration) -> Result<RootLock> {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        if let Some(lock) = root.try_lock()? {
            return Ok(lock);
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let path = root.path().display();
    Err(ErrorKind::Held.error(format!("a daemon already runs for the state directory {path}. Stop it with `mica service stop`, or use another --root.")))
}

/// The usual limit is too low, because every segment of every log is an open file.
fn raise_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
