//! The daemon's life: lock the root, resume its disks, serve the API, and end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::middleware;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::api::types::{FailedRestart, Launch};
use crate::api::{Ending, Peer, Service, router};
use crate::config::Config;
use crate::node::{Node, Prepared};
use crate::root::{Root, RootLock, read_json};
use crate::service::succession::Line;
use crate::service::systemd;
use crate::volume::{keep_releasing, plugin};
use crate::{Error, ErrorKind, Result, metrics};

/// A daemon that was just killed, or a `store init`, holds the lock for a moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// The old daemon ends only once its threads are back from the SSD.
const SUCCESSOR_LOCK_PATIENCE: Duration = Duration::from_secs(120);
/// How long running requests get to finish. Cutting one off is no worse than a crash.
const STOP_GRACE: Duration = Duration::from_millis(500);
const RESTART_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Start<'a> {
    /// Nobody watches over this daemon, so its keeper does. It goes on under the limits of one that
    /// did not stop in order.
    pub background: bool,
    /// The daemon that this one is to replace.
    pub predecessor: Option<&'a Line>,
    pub failed_restart: Option<FailedRestart>,
}

/// Keeps memory reclaim from making this process wait for its own devices. Threads inherit that, so
/// it comes before the first one. `doctor` says if it is not permitted.
pub fn become_io_flusher() {
    let _ = rustix::process::configure_io_flusher_behavior(true);
}

/// Runs until it is told to stop. The caller must then exit, which is what frees the root.
pub async fn run(root: Root, config: Config, mut launch: Launch, start: Start<'_>) -> Result<()> {
    raise_file_limit();
    let starting = root.lock_start()?;
    let lock = match start.predecessor {
        Some(_) => None,
        None => Some(lock(&root, LOCK_PATIENCE).await?),
    };
    let limits_file = root.path().join("limits.json");
    if start.background
        && let Ok(Some(last)) = read_json(&limits_file).inspect_err(|error| {
            tracing::error!("the last daemon's limits are not kept: {error}");
        })
    {
        launch.limits = launch.limits.or(last);
    }
    let listen = |kind| {
        signal(kind)
            .map_err(|error| ErrorKind::Failed.error(format!("cannot handle signals: {error}.")))
    };
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    // A file size limit then fails a write, as a full filesystem does, and kills nothing.
    let _file_too_large = listen(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;

    let environment = config.access.environment().clone();
    let metrics_address = launch.limits.metrics.or(config.limits.metrics);
    let prepared = Prepared::new(&root, config, launch.limits.clone(), lock.is_none()).await?;
    let lock = match lock {
        Some(lock) => lock,
        None => {
            start.predecessor.inspect(|line| line.await_turn());
            self::lock(&root, SUCCESSOR_LOCK_PATIENCE).await?
        }
    };
    let metrics = match OptionFuture::from(metrics_address.map(metrics::listen)).await.transpose() {
        // Guests wait, and no other daemon would serve them.
        Err(error) if root.has_disks() && start.predecessor.is_none() => {
            tracing::error!("{error}");
            None
        }
        listener => listener?,
    };
    let node = Node::open(prepared, lock).await?;
    let socket = root.socket();
    let bind = || {
        let listener = mica_nbd::bind_private(&socket.path)?;
        node.devices.group.open_up(root.path(), crate::attachment::SOCKETS)?;
        node.devices.group.share(&socket.path, 0o060).map(|()| listener)
    };
    let listener = bind().map_err(Error::file("listen on", &socket.path))?;
    let status = node.status().await;
    let disks = status.disks.len();
    tracing::info!("node {} serves {} with {disks} disks attached", status.node, status.store);
    let limits = serde_json::to_vec(&launch.limits).map_err(Into::into);
    if let Err(cause) = limits.and_then(|limits| std::fs::write(&limits_file, limits)) {
        tracing::error!("{}", Error::file("write", &limits_file)(cause));
    }

    let (end, mut endings) = mpsc::channel(1);
    let service = Arc::new(Service {
        node,
        launch: Mutex::new((launch, environment)),
        revives: start.background && !systemd::is_parent(),
        failed_restart: start.failed_restart,
        end,
        ending: Default::default(),
        operations: Default::default(),
        metrics: metrics.as_ref().and_then(|listener| listener.local_addr().ok()),
    });
    if let Some(listener) = metrics {
        tokio::spawn(metrics::serve(listener, service.clone()));
    }
    let releasing = service.clone();
    tokio::spawn(async move { keep_releasing(&releasing.node).await });
    service.note_launch().await;
    systemd::report_ready();
    start.predecessor.inspect(|line| line.report(Ok(())));
    drop(starting);

    let (stopping, stopped) = tokio::sync::oneshot::channel::<()>();
    let routes = router(service.clone())
        .layer(middleware::from_fn(plugin::watch_for_hang_up))
        .into_make_service_with_connect_info::<Peer>();
    let api = axum::serve(listener, routes).with_graceful_shutdown(async { drop(stopped.await) });
    let api = tokio::spawn(api.into_future());
    let ending = tokio::select! {
        Some(ending) = endings.recv() => ending,
        _ = terminate.recv() => after_signal().await,
        _ = interrupt.recv() => Ending::Stop,
    };
    let _ = (std::fs::remove_file(&socket.path), std::fs::remove_file(&limits_file));
    let _ = service.ending.set(());
    drop(stopping);
    let grace = if matches!(ending, Ending::Succession(_)) { RESTART_GRACE } else { STOP_GRACE };
    let _ = tokio::time::timeout(grace, api).await;
    // Other threads may still write, so the lock has to last as long as the process.
    std::mem::forget(service.clone());
    match ending {
        Ending::Stop => service.node.stop().await,
        Ending::Pause => service.node.pause().await,
        Ending::Shutdown => service.node.wind_down().await,
        Ending::Succession(successor) => {
            tracing::info!("handing over to process {}", successor.pid());
            let own = service.invocation().await;
            service.node.pause().await;
            return Err(successor.hand_over(&own));
        }
    }
    tracing::info!("stopped");
    Ok(())
}

/// systemd sends the same signal for a stop, a restart and a shutdown.
async fn after_signal() -> Ending {
    match systemd::is_parent() {
        true if systemd::is_shutting_down().await => Ending::Shutdown,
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
    Err(ErrorKind::Conflict.error(format!("a daemon already runs for the root {path}. Stop it with `mica service stop`, or use another --root.")))
}

/// Every segment of every log is an open file.
fn raise_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
