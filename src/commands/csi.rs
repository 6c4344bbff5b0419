//! `csi`, which serves an orchestrator until it is told to end.

use mica_api::{ErrorKind, Result};
use mica_csi::Endpoint;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::Global;
use crate::context::{self, Context};

pub async fn run(global: Global, endpoint: Endpoint, no_start: bool) -> Result<()> {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    log.log_internal_errors(false).init();
    let root = context::root(&global)?;
    if !no_start {
        Context::new(global)?.daemon().await?;
    }
    // The first process of a container ignores the signals that it does not handle.
    let handle = |kind| signal(kind).map_err(|error| ErrorKind::Failed.error(error));
    let (mut terminate, mut interrupt) =
        (handle(SignalKind::terminate())?, handle(SignalKind::interrupt())?);
    tokio::select! {
        served = mica_csi::serve(&endpoint, move || root.socket()) => served,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
