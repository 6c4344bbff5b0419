//! The lazy backend. The image is a symbolic link to the file of an ephemeral fork. The fork remembers the link's path.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::Instant;

use mica_api::client::Client;
use mica_api::types::{
    Attach, Attached, Committed, CreateDisk, Detach, DiskStatus, Frontend, Info, Link, Status,
};
use mica_api::{Error, ErrorKind, Name, Result};
use mica_node::files_folder;
use mica_node::units::format_size;
use serde::Serialize;

use super::events::Events;
use super::paths::{real_path, taken};
use super::report::{Method, Provisioned, Report};
use crate::args::{ForkArgs, Global};
use crate::context::Context;
use crate::output::{note_not_inherited, titled};

const NAME_PREFIX: &str = "rootfs-";

#[derive(Serialize)]
struct Fork {
    name: String,
    dest: PathBuf,
    /// Whether no link in the destination's folder leads to the fork.
    leaked: bool,
    ephemeral: bool,
    written_bytes: u64,
}

pub async fn provision(
    global: &Global,
    snapshot: &Name,
    dest: &Path,
    fork: &ForkArgs,
) -> Result<Provisioned> {
    let path = real_path(dest).map_err(Error::file("create", dest))?;
    if path.to_str().is_none() {
        return Err(
            ErrorKind::Usage.error(format!("{path:?} is not valid Unicode. Choose another path."))
        );
    }
    let client = Context::new(global.clone())?.daemon().await?;
    let name = format!("{NAME_PREFIX}{:016x}", RandomState::new().hash_one(&path));
    let request = Attach {
        frontend: Frontend::File,
        create: Some(CreateDisk {
            from_snapshot: Some(snapshot.to_string()),
            settings: fork.settings.iter().cloned().collect(),
            labels: fork.labels.iter().cloned().collect(),
            inherit: fork.inherit,
            ..CreateDisk::default()
        }),
        ephemeral: true,
        read_only: fork.read_only,
        pinned: fork.pinned,
        link: Some(Link { path, pid: std::process::id() }),
        ..Attach::default()
    };
    let attached = client.post::<Attached>(&format!("disks/{name}/attach"), &request).await;
    let attached = match attached {
        // The store itself may be what is missing. If it can be listed, it is the snapshot.
        Err(error)
            if error.kind == ErrorKind::NotFound
                && !fork.pinned
                && client
                    .get::<Vec<Info>>(&format!("snapshots?prefix={snapshot}"))
                    .await
                    .is_ok() =>
        {
            return Err(error.kind.error(format!(
                "{error} For an image file, check its path, or make a snapshot of it with `mica snapshot import`."
            )));
        }
        attached => attached?,
    };
    note_not_inherited(&attached.not_inherited, fork.inherit);
    let file = attached.path.unwrap_or_default();
    let link = || {
        let size_bytes =
            file.metadata().map_err(Error::file("see the daemon's file", &file))?.len();
        std::os::unix::fs::symlink(&file, dest).map(|()| size_bytes).map_err(|cause| {
            match cause.kind() {
                std::io::ErrorKind::AlreadyExists => taken(dest),
                _ => Error::file("create", dest)(cause),
            }
        })
    };
    match link() {
        Ok(size_bytes) => {
            Ok(Provisioned { method: Method::Lazy, fallback_reason: None, size_bytes })
        }
        Err(error) => detach(&client, &name).await.and(Err(error)),
    }
}

/// A fork that was persisted is saved, and stays in the store.
async fn detach(client: &Client, name: &str) -> Result<()> {
    client.post::<Committed>(&format!("disks/{name}/detach"), &Detach::default()).await.map(drop)
}

fn forks(status: &Status) -> Vec<Fork> {
    let fork = |disk: &DiskStatus| {
        let Link { path, pid } = disk.link.clone()?;
        let is_being_made = || {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.contains("\0rootfs\0"))
        };
        let file = files_folder(&status.node).join(&disk.name);
        let leads_there = |link: &PathBuf| fs::read_link(link).is_ok_and(|target| target == file);
        let is_hidden = || {
            fs::read_link(&path).is_err_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied)
        };
        // The process is checked before the link, because it exits only after making the link.
        let link = if is_being_made() || leads_there(&path) || is_hidden() {
            Some(path.clone())
        } else {
            let siblings = path.parent().and_then(|folder| fs::read_dir(folder).ok());
            siblings.into_iter().flatten().flatten().map(|entry| entry.path()).find(leads_there)
        };
        Some(Fork {
            name: disk.name.clone(),
            leaked: link.is_none(),
            dest: link.unwrap_or(path),
            ephemeral: disk.ephemeral,
            written_bytes: disk.unsaved_bytes,
        })
    };
    status.disks.iter().filter_map(fork).collect()
}

/// Releases the link `dest` if `provision` made it, and says whether it did. It may have been moved.
pub async fn release(global: &Global, dest: &Path) -> Result<bool> {
    let target = fs::read_link(dest).map_err(Error::file("release", dest))?;
    let Some(name) =
        target.file_name().and_then(|it| it.to_str()).filter(|it| it.starts_with(NAME_PREFIX))
    else {
        return Ok(false);
    };
    let client = Context::new(global.clone())?.daemon().await?;
    let status: Status = client.get("status").await?;
    let fork = forks(&status).into_iter().find(|fork| fork.name == name);
    let is_anothers =
        |fork: &Fork| !fork.leaked && real_path(dest).ok().as_ref() != Some(&fork.dest);
    if target != files_folder(&status.node).join(name) || fork.as_ref().is_some_and(is_anothers) {
        return Ok(false);
    }
    if fork.is_some() {
        detach(&client, name).await?;
    }
    fs::remove_file(dest).map(|()| true).map_err(Error::file("remove", dest))
}

/// Someone may have deleted the link, and left its fork. No daemon is started to find that out,
/// unless the root has disks.
pub async fn release_missing(global: &Global, dest: &Path) -> Result<Option<Method>> {
    if !crate::context::root(global)
        .is_ok_and(|root| root.has_disks() || root.socket().path.exists())
    {
        return Ok(None);
    }
    let context = Context::new(global.clone())?;
    let client = context.daemon().await?;
    let path = real_path(dest).map_err(Error::file("release", dest))?;
    let mut found = None;
    for fork in forks(&client.get("status").await?).iter().filter(|it| it.leaked && it.dest == path)
    {
        if fork.ephemeral && fork.written_bytes > 0 {
            let (dest, written) = (dest.display(), format_size(fork.written_bytes));
            context.output.confirm(&format!(
                "delete the {written} that were written to {dest}, whose link was deleted or moved"
            ))?;
        }
        found = detach(&client, &fork.name).await.map(|()| Some(Method::Lazy))?;
    }
    Ok(found)
}

pub async fn list(context: &Context) -> Result<()> {
    let forks = forks(&context.daemon().await?.get("status").await?);
    let row = |fork: &Fork| {
        let state = if fork.leaked {
            "leaked"
        } else if fork.ephemeral {
            "linked"
        } else {
            "persisted"
        };
        [
            fork.name.clone(),
            state.into(),
            format_size(fork.written_bytes),
            fork.dest.display().to_string(),
        ]
    };
    context.output.print(&forks, |forks| {
        titled(
            ["DISK", "STATE", "WRITTEN", "DEST"],
            forks.iter().map(row).collect(),
            "There are no lazy forks.",
        )
    })
}

/// A fork that is in use does not keep the others from being released.
pub async fn release_leaked(context: &Context, events: &Events) -> Result<()> {
    let client = context.daemon().await?;
    let mut leaked = forks(&client.get("status").await?);
    leaked.retain(|fork| fork.leaked);
    if !leaked.is_empty() {
        context.output.confirm(&format!(
            "release {} lazy forks whose links were deleted or moved, with what was written to them",
            leaked.len()
        ))?;
    }
    let mut outcome = Ok(());
    for fork in &leaked {
        let (began, released) = (Instant::now(), detach(&client, &fork.name).await);
        let report = Report { rootfs_method: Some(Method::Lazy), ..Report::new(&fork.dest, began) };
        events.append("release", &report, released.as_ref().err());
        outcome = outcome.and(released);
    }
    outcome?;
    context.output.print(&leaked, |leaked| format!("Released {} lazy forks.", leaked.len()))
}
