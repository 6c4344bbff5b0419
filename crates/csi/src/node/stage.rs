//! Staging a volume: attaching its disk, and mounting its filesystem if it has one.

use std::path::{Path, PathBuf};

use mica_api::Name;
use mica_api::types::{Attached, Frontend, Mount, Mounted};
use tonic::{Code, Status};

use super::mount_table::MountTable;
use super::release::{IfInDoubt, is_fenced, release};
use super::takeover::Attacher;
use super::{blocking, group, real_path};
use crate::access::{Access, MountAccess, Sharing};
use crate::daemon::{Daemon, Space, status_of};
use crate::parameters::{Parameters, filesystem_of, label};
use crate::spec::{Empty, NodeStageVolumeRequest};
use crate::{Result, fencing, names};

pub async fn stage(daemon: Daemon, request: NodeStageVolumeRequest) -> Result<Empty> {
    let path = real_path("staging_target_path", &request.staging_target_path)?;
    let access = Access::parse(request.volume_capability.as_ref())?;
    let context = Parameters::of_context(&request.volume_context)?;
    let name = names::existing("volume_id", &request.volume_id)?;
    let attacher = Attacher {
        daemon: &daemon,
        name: &name,
        sharing: access.sharing,
        publish_context: &request.publish_context,
        failover: context.failover,
    };
    let is_repeat = inspect(&daemon, &name, &path, &access).await?;
    let stage = Stage { attacher, path, context, is_repeat };
    let attached = stage.attach().await?;
    let finished = stage.finish(&attached, access.mount.as_ref()).await;
    if finished.is_err() && !is_repeat {
        stage.undo().await;
    }
    finished.map(|()| Empty {})
}

/// Returns whether the filesystem is staged already. It clears away one whose device has died.
async fn inspect(daemon: &Daemon, name: &Name, path: &Path, access: &Access) -> Result<bool> {
    let (Some(disk), mounts) = (daemon.attached(name), MountTable::read()?) else {
        return Ok(false);
    };
    let is_staged = mounts.filesystem_at(path, disk).is_some();
    match &disk.mountpoint {
        _ if disk.ephemeral => Err(Status::failed_precondition(format!(
            "disk \"{name}\" is ephemeral, so an unstage would delete it. Use `mica disk persist {name}` first."
        ))),
        Some(_) if is_staged && access.mount.is_none() => Err(Status::already_exists(format!(
            "volume \"{name}\" is staged as a filesystem, and not as a raw block volume."
        ))),
        Some(other) if !is_staged => Err(Status::failed_precondition(format!(
            "volume \"{name}\" is mounted on {other}, and can be staged on only one path of a node. If that is this path, share it between the daemon and the driver."
        ))),
        None if mounts.at(path).is_some_and(|mount| mount.has_name(name)) => {
            release(daemon, name, IfInDoubt::Wait).await.map(|()| false)
        }
        None if access.mount.is_some() && mounts.published(disk, path).is_some() => Err(
            Status::already_exists(format!("volume \"{name}\" is in use as a raw block volume.")),
        ),
        _ => Ok(is_staged),
    }
}

struct Stage<'a> {
    attacher: Attacher<'a>,
    path: PathBuf,
    context: Parameters,
    /// Whether the filesystem was mounted on the path when the call began.
    is_repeat: bool,
}

impl Stage<'_> {
    async fn attach(&self) -> Result<Attached> {
        let Attacher { daemon, name, .. } = self.attacher;
        let failure = match self.attacher.attach().await {
            Ok(attached) => return Ok(attached),
            Err(failure) => failure,
        };
        match daemon.attached_now(name).await? {
            // The volume comes back to a node that has lost it and was never told to unstage it, or
            // whose unstage has failed after the device was closed.
            Some(disk) if is_fenced(&disk) || disk.frontend.is_none() => {
                let stored = daemon.show(Space::Disks, name).await?;
                let is_given_up = fencing::is_given_up(&stored, self.attacher.publish_context);
                let in_doubt = if is_given_up { IfInDoubt::Rescue } else { IfInDoubt::Wait };
                release(daemon, name, in_doubt).await?;
                self.attacher.attach().await
            }
            Some(disk) if disk.moving.is_none() => Err(as_mismatch(failure)),
            _ => Err(failure),
        }
    }

    async fn finish(&self, attached: &Attached, mount: Option<&MountAccess>) -> Result<()> {
        if !matches!(attached.frontend, Frontend::Ublk | Frontend::Loop) {
            let reason = attached.reason.as_deref().unwrap_or("it is attached in another way");
            let message = format!("volume \"{}\" has no block device: {reason}.", attached.name);
            return Err(Status::failed_precondition(message));
        }
        let Some(mount) = mount else { return Ok(()) };
        self.mount(mount).await?;
        if MountTable::read()?.at(&self.path).is_none() {
            return Err(Status::failed_precondition(format!(
                "the daemon has mounted {}, but the driver does not see that. Give both this path, with shared propagation.",
                self.path.display()
            )));
        }
        let is_writable = self.attacher.sharing != Sharing::Readers && !mount.is_read_only;
        match mount.group.filter(|_| is_writable) {
            Some(id) => share(&self.path, id).await,
            None => Ok(()),
        }
    }

    /// The daemon formats the disk only if every byte of it is known to be zero.
    async fn mount(&self, access: &MountAccess) -> Result<()> {
        let Attacher { daemon, name, .. } = self.attacher;
        // After a reboot, it is for the orchestrator to say where the volume goes.
        let mut request = Mount {
            dir: self.path.clone(),
            fs: access.filesystem.or(self.context.filesystem),
            options: access.options.clone(),
            no_persist: true,
            ..Mount::default()
        };
        if self.attacher.sharing == Sharing::Readers {
            // The daemon allows the options that skip a journal only together with this one.
            request.options.push("ro".into());
        } else if !self.is_repeat && !access.is_read_only {
            let disk = daemon.show(Space::Disks, name).await?;
            request.fs = request.fs.or(filesystem_of(&disk));
            let owner = disk.labels.get(label::OWNER).or(self.context.owner.as_ref());
            request.owner = owner.filter(|it| !it.is_empty()).cloned();
        }
        let mounted: Mounted = match daemon.on_disk(name, "mount", &request).await {
            Err(error) if self.is_repeat => return Err(as_mismatch(status_of(error))),
            mounted => mounted.map_err(status_of)?,
        };
        mounted.notes.iter().for_each(|note| tracing::warn!("volume \"{name}\": {note}"));
        Ok(())
    }

    /// An orchestrator need not unstage after a stage that has failed. If the disk stayed attached,
    /// no other node could have it. One that is attached for someone else's use is left alone.
    async fn undo(&self) {
        let Attacher { daemon, name, .. } = self.attacher;
        let before = daemon.attached(name).and_then(|disk| disk.frontend);
        if matches!(before, None | Some(Frontend::Ublk | Frontend::Loop))
            && let Err(status) = release(daemon, name, IfInDoubt::Wait).await
        {
            tracing::warn!("volume \"{name}\" stays attached: {}", status.message());
        }
    }
}

/// If the daemon refuses a disk that it has here already, then it has it with other options.
fn as_mismatch(failure: Status) -> Status {
    match failure.code() {
        Code::FailedPrecondition => Status::already_exists(failure.message()),
        _ => failure,
    }
}

pub(super) async fn share(top: &Path, id: u32) -> Result<()> {
    let (what, top) = (format!("give {} to group {id}", top.display()), top.to_owned());
    blocking(what, move || group::share(&top, id)).await
}
