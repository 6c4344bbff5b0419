//! What becomes of the attached disks when the daemon ends.

use std::time::{Duration, Instant};

use futures::future::join_all;
use mica_engine::{Block, Disk};

use crate::node::Node;

/// A successor has to verify whatever is unsynced while guests wait, so the logs are synced again
/// until one round is this short.
const SHORT_SYNC: Duration = Duration::from_millis(30);
const MAX_SYNCS: usize = 4;
/// How long a stop waits for another operation on a disk before it goes ahead regardless.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Closes every endpoint that is not in use. Those in use pause until the next daemon.
pub async fn stop(node: &Node) {
    let disks = node.storage.engine().await.disks();
    let close = async |disk: &Disk| {
        let _locked =
            tokio::time::timeout(LOCK_PATIENCE, node.storage.lock_disk(disk.name())).await;
        let _ = node.filesystems.close_endpoint(disk.name()).await;
    };
    join_all(disks.iter().map(|disk| close(disk))).await;
    node.keeper.set_revival(None);
    node.endpoints.hand_over().await;
    join_all(disks.iter().map(|disk| disk.shut_down())).await;
    join_all(disks.iter().filter(|disk| !disk.is_detached()).map(|disk| disk.hand_over())).await;
}

/// Pauses every guest until the next daemon. The process has to end right afterwards.
pub async fn pause(node: &Node) {
    let disks = node.storage.engine().await.disks();
    join_all(disks.iter().map(|disk| disk.prepare_for_restart())).await;
    for _ in 0..MAX_SYNCS {
        let began = Instant::now();
        join_all(disks.iter().map(|disk| disk.sync_log())).await;
        if began.elapsed() < SHORT_SYNC {
            break;
        }
    }
    node.keeper.set_revival(None);
    node.endpoints.hand_over().await;
    join_all(disks.iter().map(|disk| disk.hand_over())).await;
}

/// Prepares for the machine's shutdown: saves every disk, and leaves no device that could hang.
pub async fn power_off(node: &Node) {
    let disks = node.storage.engine().await.disks();
    join_all(disks.iter().map(|disk| save_for_power_off(node, disk))).await;
    stop(node).await;
}

async fn save_for_power_off(node: &Node, disk: &Disk) {
    let (name, filesystems) = (disk.name(), &node.filesystems);
    if filesystems.record(name).is_some() && node.mounts.unmount_keeping_record(name).await.is_ok()
    {
        return;
    }
    let _locked = node.storage.lock_disk(name).await;
    if filesystems.unmount(name, Duration::ZERO).await.is_err()
        || filesystems.close_endpoint(name).await.is_err()
    {
        let _ = filesystems.flush(name).await;
        node.endpoints.force_close(name).await;
    }
    if !disk.is_read_only()
        && !disk.is_ephemeral()
        && !disk.is_incoming()
        && !disk.is_detached()
        && let Err(error) = disk.sync().await
    {
        tracing::error!("disk \"{name}\" keeps its unsaved writes for the next start: {error}");
    }
}
