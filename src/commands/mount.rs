//! `disk mount` and `disk unmount`.

use std::path::{Path, PathBuf};

use mica_api::client::Client;
use mica_api::types::{Mount, Mounted, Status, Unmount, Unmounted};
use mica_api::{Error, ErrorKind, Name, Result};

use super::moves::describe_move;
use super::upload::uploading;
use crate::args::{MountArgs, TakeoverArgs};
use crate::context::Context;
use crate::output::{busy, note, warn};

/// The daemon has another working folder, and JSON carries only Unicode.
fn absolute(dir: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(dir).ok().filter(|dir| dir.to_str().is_some());
    absolute.ok_or_else(|| {
        ErrorKind::Usage
            .error(format!("{dir:?} is empty or not valid Unicode. Choose another directory."))
    })
}

pub async fn mount(context: &Context, client: &Client, args: MountArgs) -> Result<()> {
    let MountArgs { name, dir, fs, owner, options, no_persist, incoming, takeover } = args;
    let TakeoverArgs { failover, force, accept_loss } = takeover;
    let request = Mount {
        dir: absolute(&dir)?,
        fs,
        owner,
        options,
        no_persist,
        failover,
        force,
        accept_loss,
        incoming,
    };
    let mounted: Mounted =
        busy("Mounting", client.post(&format!("disks/{name}/mount"), &request)).await?;
    mounted.notes.iter().for_each(|text| note(text));
    context.output.print(&mounted, |Mounted { dir, fs, formatted, persistent, moving_from, .. }| {
        if let Some(owner) = moving_from {
            return format!(
                "Disk \"{name}\" is moving here from node {owner}. It will be mounted on {} when `mica disk unmount {name}` there hands it over.",
                dir.display()
            );
        }
        let new = if *formatted { "a new " } else { "" };
        let at_boot = if *persistent { " It will be mounted again after a reboot." } else { "" };
        format!("Disk \"{name}\" is mounted on {}, with {new}{fs}.{at_boot}", dir.display())
    })
}

/// A target that is a valid name is taken as a disk, unless there is no such disk.
pub async fn unmount(context: &Context, client: &Client, target: &Path) -> Result<()> {
    let by_name = async |name: &Name| {
        uploading(client, name, client.post::<Unmounted>(&format!("disks/{name}/unmount"), &()))
            .await
    };
    let by_dir = async || match mounted_on(client, target).await? {
        (_, Some(name)) => by_name(&name).await,
        (dir, None) => client.post("unmount", &Unmount { dir }).await,
    };
    let done = match target.to_str().and_then(|text| text.parse().ok()) {
        Some(name) => {
            check_unambiguous(client, &name).await?;
            match by_name(&name).await {
                Err(error) if error.kind == ErrorKind::NotFound && target.is_dir() => {
                    by_dir().await
                }
                done => done,
            }
        }
        None => by_dir().await,
    }?;
    done.warning.iter().for_each(warn);
    if let Some(dir) = done.dir.as_ref().filter(|_| done.locked) {
        note(&format!(
            "{} stays immutable, so that nothing is written there without the disk. `chattr -i` undoes that.",
            dir.display()
        ));
    }
    context.output.print(&done, |done| match (&done.name, &done.point) {
        (Some(name), _)
            if let Some(text) =
                describe_move(name, &done.handed_to, &done.stays_on, &done.waits_for) =>
        {
            text
        }
        (Some(name), _) if done.on_device => {
            format!(
                "Disk \"{name}\" is unmounted and detached, and its device has all of its data."
            )
        }
        (Some(name), _) if done.deleted => {
            format!("Disk \"{name}\" was ephemeral, and is unmounted and deleted.")
        }
        (Some(name), Some(point)) => {
            format!("Disk \"{name}\" is unmounted and detached, at point {point}.")
        }
        (Some(name), None) => format!("Disk \"{name}\" is no longer mounted on this node."),
        (None, _) => format!("Nothing is mounted on {}.", target.display()),
    })
}

/// Returns the folder's real path, and the disk that is mounted on it.
async fn mounted_on(client: &Client, dir: &Path) -> Result<(PathBuf, Option<Name>)> {
    // A filesystem that has shut itself down fails every lookup, so its path is used as given.
    let dir = absolute(dir)?;
    let dir = match dir.canonicalize() {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
            return Err(Error::file("find", &dir)(cause));
        }
        real => real.unwrap_or(dir),
    };
    let disks = client.get::<Status>("status").await?.disks;
    let there = disks.iter().find(|disk| disk.mountpoint.as_deref().map(Path::new) == Some(&dir));
    Ok((dir, there.and_then(|disk| disk.name.parse().ok())))
}

async fn check_unambiguous(client: &Client, name: &Name) -> Result<()> {
    let Ok((_, Some(other))) = mounted_on(client, name.as_str().as_ref()).await else {
        return Ok(());
    };
    let is_no_disk = async || {
        let found = client.get::<serde_json::Value>(&format!("disks/{name}")).await;
        found.is_err_and(|error| error.kind == ErrorKind::NotFound)
    };
    if other == *name || is_no_disk().await {
        return Ok(());
    }
    Err(ErrorKind::Usage.error(format!(
        "\"{name}\" may be a disk, and is also the directory on which disk \"{other}\" is mounted. Write ./{name} for the directory, or run this in another directory for the disk."
    )))
}
