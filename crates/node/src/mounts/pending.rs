//! The mounts of incoming disks. Each waits for its hand-over, so that a filesystem is never mounted
//! on two nodes.

use std::sync::Arc;
use std::time::Duration;

use mica_api::ErrorKind;
use mica_api::types::{Attach, Mount, Mounted};
use mica_engine::{Condition, Disk, Engine};
use mica_format::{Id, Name};
use mica_linux::accounts::Caller;
use mica_linux::mount_options::MountOptions;
use tokio::time::{Instant, sleep};

use super::Mounts;
use super::plan::Target;
use crate::attachments::moves::owner_of;
use crate::endpoints::FrontendChoice;
use crate::failure::{Failure, Result};
use crate::filesystems::PendingMount;
use crate::filesystems::content::{Content, examine};
use crate::peers::calls::{PeerAnswer, PeerCall};

const POLL: Duration = Duration::from_millis(5);
/// The old owner's unmount waits this long for the mount here.
const MOUNT_PATIENCE: Duration = Duration::from_secs(60);

/// Begins to move the disk here. It returns `None` if the disk is this node's by then.
pub(super) async fn begin(
    mounts: &Arc<Mounts>,
    name: &Name,
    request: &Mount,
    caller: &Caller,
) -> Result<Option<Mounted>> {
    let (mut plan, engine) =
        (mounts.plan(request, caller.clone())?, mounts.storage.lock_disk(name).await);
    if engine.disk(name)?.is_some_and(|disk| !disk.is_incoming() && disk.check_running().is_ok()) {
        return Ok(None);
    }
    let was_attached = engine.disk(name)?.is_some();
    let dir = mounts.check_mount_point(name, &plan.at).await?;
    let Mount { force, failover, accept_loss, .. } = *request;
    let attach = Attach { incoming: true, force, failover, accept_loss, ..Attach::default() };
    mounts.attachments.attach_locked(&engine, name, &attach, &FrontendChoice::BlockDevice).await?;
    let Some(disk) = engine.disk(name)? else { return Ok(None) };
    let Some((owner, target)) = owner_of(&disk).zip(Target::find(&disk, &mounts.endpoints)) else {
        return Ok(None);
    };
    let mut note = None;
    if request.options.is_empty() {
        (plan.options, note) = options_of_owner(&engine, name, owner.node).await;
    }
    let filesystem = match examine(&disk).await {
        Ok(Content::Filesystem(found)) => Some(found.filesystem),
        _ => None,
    };
    // After the hand-over, a rejected option would leave the disk mounted nowhere.
    if let Some(filesystem) = filesystem
        && let Err(failure) = plan.check_options(filesystem).await
    {
        if !was_attached {
            let _ = mounts.attachments.detach_locked(&engine, name, false).await;
        }
        return Err(failure);
    }
    let options = plan.options.to_vec();
    let request = Mount { dir: dir.clone(), incoming: false, options, ..request.clone() };
    let record = PendingMount { request, caller: caller.clone(), failure: None };
    mounts.filesystems.pending_mounts().save(name, &record)?;
    tokio::spawn(finish(mounts.clone(), disk.clone()));
    Ok(Some(Mounted {
        moving_from: Some(owner.node.to_string()),
        notes: note.into_iter().chain(plan.options.warnings()).collect(),
        ..target.describe(&dir, filesystem.map_or("", |it| it.name()), &plan.options)
    }))
}

/// Returns the options with which the owner has the disk mounted, and a note about any that are
/// missing. Another node does not decide what only this one's root may.
async fn options_of_owner(
    engine: &Engine,
    name: &Name,
    owner: Id,
) -> (MountOptions, Option<String>) {
    let call = PeerCall::MountOptions { disk: name.to_string() };
    if let Ok(PeerAnswer::Done(options)) = call.send::<Vec<String>>(engine, owner).await
        && let Ok(mut options) = MountOptions::parse(&options)
    {
        let removed = options.remove_privileged().join(",");
        let note = format!(
            "The owner's mount options {removed} do not follow the disk, unless root gives them here."
        );
        return (options, (!removed.is_empty()).then_some(note));
    }
    let note = "The owner has not said which mount options it uses, so this mount has none.";
    (MountOptions::default(), Some(note.into()))
}

/// Goes on with the mounts that the previous daemon has left pending.
pub async fn resume(mounts: &Arc<Mounts>) {
    let (engine, records) = (mounts.storage.engine().await, mounts.filesystems.pending_mounts());
    for (name, _) in records.all::<PendingMount>() {
        match engine.disk(&name) {
            Ok(Some(disk)) => drop(tokio::spawn(finish(mounts.clone(), disk))),
            Ok(None) => records.remove(&name),
            Err(_) => {}
        }
    }
}

/// Mounts the disk once it has arrived. If its move is called off instead, this detaches it.
async fn finish(mounts: Arc<Mounts>, disk: Arc<Disk>) {
    let (name, records) = (disk.name(), mounts.filesystems.pending_mounts());
    if let Some(moves) = disk.moves() {
        moves.until_ended().await;
    }
    let unit = mounts.filesystems.lock_unit(name).await;
    let Some(record) = records.load::<PendingMount>(name).filter(|_| !disk.is_detached()) else {
        return;
    };
    let outcome = if !disk.is_incoming() {
        mounts.mount_now(name, record.request.clone(), record.caller.clone(), &unit).await.map(drop)
    } else if disk.status().condition == Condition::Fenced {
        let engine = mounts.storage.lock_disk(name).await;
        match disk.is_detached() {
            true => Ok(()),
            false => mounts.attachments.detach_locked(&engine, name, false).await.map(drop),
        }
    } else {
        return;
    };
    if let Err(failure) = outcome {
        tracing::error!("disk \"{name}\" is not mounted after its move: {failure}");
        let _ = records.save(name, &PendingMount { failure: Some(failure), ..record });
    }
}

/// Returns once the disk has no mount pending.
pub async fn until_mounted(mounts: &Mounts, name: &Name) -> Result<()> {
    let (records, deadline) =
        (mounts.filesystems.pending_mounts(), Instant::now() + MOUNT_PATIENCE);
    while let Some(PendingMount { failure, .. }) = records.read(name)? {
        failure.map_or(Ok(()), Err)?;
        if Instant::now() >= deadline {
            return Err(Failure::new(ErrorKind::Failed, "it is still trying. See its status."));
        }
        sleep(POLL).await;
    }
    Ok(())
}
