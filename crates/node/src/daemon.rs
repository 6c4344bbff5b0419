//! The daemon's life: lock the root, resume its disks, serve the API, stop.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::api::types::Launch;
use crate::api::{Service, router};
use crate::config::Config;
use crate::node::Node;
use crate::root::{Root, RootLock};
use crate::{Error, ErrorKind, Result};

/// A daemon that was just killed, or a `store init`, holds the lock for a moment.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// Runs until it is told to stop. The caller must then exit, which is what frees the root.
/// With `resume`, it goes on under the limits of a daemon that did not stop in order.
pub async fn run(root: Root, config: Config, mut launch: Launch, resume: bool) -> Result<()> {
    let lock = lock(&root).await?;
    let limits_file = root.path().join("limits.json");
    if resume
        && let Some(last) =
            std::fs::read(&limits_file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok())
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
    raise_file_limit();

    let limits = launch.limits.clone().or(config.limits);
    let node =
        Node::open(root.clone(), lock, config.store.as_deref(), config.access, limits).await?;
    let socket = root.socket();
    let listener =
        mica_nbd::bind_private(&socket.path).map_err(Error::file("listen on", &socket.path))?;
    let status = node.status().await;
    tracing::info!(
        "node {} serves {} with {} disks attached",
        status.node,
        status.store,
        status.disks.len()
    );

    let _ = std::fs::write(&limits_file, serde_json::to_vec(&launch.limits).unwrap_or_default());

    let service = Arc::new(Service { node, launch, stop: Notify::new() });
    let (stopping, stopped) = tokio::sync::oneshot::channel::<()>();
    let api = axum::serve(listener, router(service.clone()))
        .with_graceful_shutdown(async { drop(stopped.await) });
    let api = tokio::spawn(api.into_future());
    tokio::select! {
        () = service.stop.notified() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let _ = (std::fs::remove_file(&socket.path), std::fs::remove_file(&limits_file));
    drop(stopping);
    // Lets short requests finish. Cutting off a longer one is no worse than a crash.
    let _ = tokio::time::timeout(Duration::from_millis(500), api).await;
    service.node.stop().await;
    tracing::info!("stopped");
    // Other threads may still write, so the lock has to last as long as the process.
    std::mem::forget(service);
    Ok(())
}

async fn lock(root: &Root) -> Result<RootLock> {
    for _ in 0..LOCK_ATTEMPTS {
        if let Some(lock) = root.try_lock()? {
            return Ok(lock);
        }
        tokio::time::sleep(LOCK_PAUSE).await;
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
