//! Releasing a volume that no container of this node uses, so that another node can have it.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mica_format::Name;

use super::users::Users;
use crate::device::users::foreign_mounts;
use crate::mount::record::Record;
use crate::node::{Node, Turn};
use crate::{ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// How long users that need a container may go without one before they are dropped.
const MISSING_CONTAINER_PATIENCE: Duration = Duration::from_secs(60);

/// Releases the volumes that no request does: after a reboot, after a mount that failed or that its
/// engine gave up on, and once the store is back.
pub(crate) async fn keep_releasing(node: &Node) {
    // Each volume has its own future, so that a long upload of one holds up no other.
    let (mut names, mut settling) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        for (name, _) in node.root.volume_users().all::<Users>() {
            if names.insert(name.clone()) {
                settling.push(settle(node, name));
            }
        }
        loop {
            tokio::select! {
                biased;
                Some(settled) = settling.next() => { names.remove(&settled); }
                () = node.volume_owed.notified() => break,
            }
        }
    }
}

/// Returns the name once nothing is left to do for the volume until its next request.
async fn settle(node: &Node, name: Name) -> Name {
    let mut container_missing_since = None;
    loop {
        let turn = node.take_turn(Turn::Volume(name.clone())).await;
        let mut users = node.users_of_volume(&name);
        let is_settled = if users.needs_container() && !has_container(node, &name).await {
            let since = container_missing_since.get_or_insert_with(Instant::now);
            if since.elapsed() >= MISSING_CONTAINER_PATIENCE {
                users.clear();
                if node.root.volume_users().save(&name, &users).is_ok() {
                    tracing::warn!("volume \"{name}\" is released, since no container has it");
                }
            }
            false
        } else {
            container_missing_since = None;
            !users.is_empty() || release(node, &name).await.is_ok()
        };
        if is_settled {
            return name;
        }
        drop(turn);
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Unmounts and detaches a volume, unless a container has it. The caller has the volume's turn.
pub(super) async fn release(node: &Node, name: &Name) -> Result<()> {
    if node.has_volume_mount(name) {
        check_no_container(node, name).await?;
        node.unmount(name).await?;
    }
    let mut users = node.users_of_volume(name);
    if users.is_attaching {
        undo_attach(node, name).await?;
        users.is_attaching = false;
        node.root.volume_users().save(name, &users)?;
    }
    Ok(())
}

/// A mount that fails halfway may leave the disk attached, or claimed in the store.
async fn undo_attach(node: &Node, name: &Name) -> Result<()> {
    let is_offered_otherwise = node.offered(name).is_some() && node.place_of(name).is_none();
    if is_offered_otherwise || Record::load(&node.root, name).is_some() {
        // Someone has attached or mounted the disk by hand since.
        return Ok(());
    }
    match node.detach(name, false).await {
        // The disk is another node's or is deleted, or someone has begun to use its device.
        Err(error) if matches!(error.kind, ErrorKind::Held | ErrorKind::Conflict) => Ok(()),
        Err(error) if error.kind == ErrorKind::NotFound => node.find_disk(name).await.map(drop),
        detached => detached.map(drop),
    }
}

/// It asks the kernel and not the count of users, which is wrong after an engine has crashed.
pub(crate) async fn check_no_container(node: &Node, name: &Name) -> Result<()> {
    if node.has_volume_mount(name) && has_container(node, name).await {
        return Err(ErrorKind::Conflict.error(format!(
            "volume \"{name}\" is in use by a container. Stop that, and run the command again."
        )));
    }
    Ok(())
}

async fn has_container(node: &Node, name: &Name) -> bool {
    let (Some(place), top) = (node.place_of(name), node.volume_top(name)) else { return false };
    // The node's own mount propagates to other namespaces, and to containers that see the host's
    // files. Those copies go when it goes.
    let is_copy = |dir: &Path| dir.ends_with(top.strip_prefix("/").unwrap_or(&top));
    node.devices.ask(&place, foreign_mounts).await.iter().any(|entry| !is_copy(&entry.dir))
}
