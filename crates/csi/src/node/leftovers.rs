//! Discarding a node's old copies of the volumes that have failed over while it was away.
//!
//! An orchestrator sends no unstage to a node that has rebooted. So these copies would take the room
//! of other logs, and keep the node's status from being healthy.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use mica_api::types::{Committed, DiskStatus};
use mica_api::{ErrorKind, Name};

use super::release::is_fenced;
use crate::Result;
use crate::daemon::{Daemon, Socket, Space, status_of};
use crate::parameters::label;

const INTERVAL: Duration = Duration::from_secs(5);

pub async fn keep_discarding(socket: Socket) -> Infallible {
    // These are the fenced disks that have to stay. The daemon is asked about each only once.
    let mut kept = BTreeSet::new();
    loop {
        if let Ok(daemon) = Daemon::connect(socket.clone()).await {
            let unused = daemon.status.disks.iter().filter(|it| is_unused(it));
            let unused: BTreeSet<Name> = unused.filter_map(|it| it.name.parse().ok()).collect();
            kept.retain(|name| unused.contains(name));
            for name in &unused - &kept {
                if let Ok(false) = discard(&daemon, &name).await {
                    kept.insert(name);
                }
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn is_unused(disk: &DiskStatus) -> bool {
    is_fenced(disk) && disk.mountpoint.is_none() && disk.uri.is_none()
}

/// Returns false if the copy has to stay. The daemon keeps one that is in use, or that has flushed
/// writes which the new owner lacks.
async fn discard(daemon: &Daemon, name: &Name) -> Result<bool> {
    let disk = daemon.find(Space::Disks, name).await?;
    if disk.is_some_and(|it| !it.labels.contains_key(label::REQUEST)) {
        return Ok(false);
    }
    match daemon.on_disk::<Committed>(name, "discard-superseded", &()).await {
        Ok(_) => tracing::info!("the old copy of volume \"{name}\" is discarded"),
        Err(error) if error.kind == ErrorKind::Unavailable => return Err(status_of(error)),
        Err(_) => return Ok(false),
    }
    Ok(true)
}
