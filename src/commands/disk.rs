//! `disk`.

use std::collections::BTreeMap;

use mica_api::client::Client;
use mica_api::types::{
    Committed, CreateDisk, Detach, DiskStatus, Info, NodeState, RenameDisk, Rescue, Resize,
    RestorePoint, Rollback, Status,
};
use mica_api::{Name, Result};
use mica_node::units::format_size;

use super::attach::attach;
use super::upload::uploading;
use super::{mount, moves, names};
use crate::args::{CreateArgs, DiskCommand};
use crate::context::Context;
use crate::output::{note, note_not_inherited, short_time, table, titled, warn};

pub async fn run(context: &Context, command: DiskCommand) -> Result<()> {
    let (client, output) = (context.daemon().await?, &context.output);
    match command {
        DiskCommand::Ls(args) => {
            output.print(&names::list(&client, "disk", args).await?, |disks| list(disks))
        }
        DiskCommand::Show { name } => {
            output.print(&client.get(&format!("disks/{name}")).await?, show)
        }
        DiskCommand::Create { name, source } => {
            let request = CreateDisk::from(source);
            let info: Info = client.put(&format!("disks/{name}"), &request).await?;
            note_not_inherited(&info.not_inherited, request.inherit);
            info.note.iter().for_each(warn);
            output.print(&info, |info| {
                let from = info.parent.as_ref().map_or(String::new(), |it| format!(", from {it}"));
                format!("Created disk \"{name}\" of {}{from}.", format_size(info.size))
            })
        }
        DiskCommand::Attach(args) => attach(context, &client, args).await,
        DiskCommand::Warm(args) => super::cache::warm(context, &client, "disk", args).await,
        DiskCommand::Mount(args) => mount::mount(context, &client, args).await,
        DiskCommand::Unmount { target } => mount::unmount(context, &client, &target).await,
        DiskCommand::Detach { name, discard } => detach(context, &client, &name, discard).await,
        DiskCommand::CancelMove { name, force } => {
            moves::cancel(context, &client, &name, force).await
        }
        DiskCommand::Sync { name } => save(context, &client, &name, "sync").await,
        DiskCommand::Persist { name } => save(context, &client, &name, "persist").await,
        DiskCommand::Resize { name, size } => {
            let info: Info = client.post(&format!("disks/{name}/resize"), &Resize { size }).await?;
            info.note.iter().for_each(|text| note(text));
            output
                .print(&info, |info| format!("Disk \"{name}\" is now {}.", format_size(info.size)))
        }
        DiskCommand::Set { name, pairs } => {
            let pairs: BTreeMap<_, _> = pairs.into_iter().collect();
            output.print(&client.post(&format!("disks/{name}/settings"), &pairs).await?, show)
        }
        DiskCommand::Stats { name, reset, csv } => {
            super::stats::run(context, &client, name, reset, csv).await
        }
        DiskCommand::Undelete { name } => {
            let info: Info = client.post(&format!("disks/{name}/undelete"), &()).await?;
            output.print(&info, |_| format!("Disk \"{name}\" is back."))
        }
        DiskCommand::Rename { old, new } => {
            let (path, request) =
                (format!("disks/{old}/rename"), RenameDisk { to: new.to_string() });
            let info: Info = crate::output::busy("Renaming", client.post(&path, &request)).await?;
            info.note.iter().for_each(|text| note(text));
            output.print(&info, |_| format!("Disk \"{old}\" is now \"{new}\"."))
        }
        DiskCommand::History { name, all } => {
            let points: Vec<RestorePoint> =
                client.get(&format!("disks/{name}/history?all={all}")).await?;
            output.print(&points, |points| history(points))
        }
        DiskCommand::Rollback { name, to, live, pinned } => {
            output.confirm(&format!("roll disk \"{name}\" back to {to}"))?;
            let info: Info = client
                .post(&format!("disks/{name}/rollback"), &Rollback { to, live, pinned })
                .await?;
            output.print(&info, |info| {
                let done = match live {
                    true => format!("Disk \"{name}\" is rolled back."),
                    false => {
                        format!("Disk \"{name}\" is rolled back, in the new point {}.", info.point)
                    }
                };
                [done].into_iter().chain(info.note.clone()).collect::<Vec<_>>().join(" ")
            })
        }
        DiskCommand::Rescue { name, new_name } => rescue(context, &client, &name, &new_name).await,
        DiskCommand::Delete(args) => names::delete(context, &client, "disk", args).await,
    }
}

async fn detach(context: &Context, client: &Client, name: &Name, discard: bool) -> Result<()> {
    if discard {
        let action = format!("drop the writes to disk \"{name}\" that its backing lacks");
        context.output.confirm(&action)?;
    }
    let (path, request) = (format!("disks/{name}/detach"), Detach { discard });
    let done: Committed = uploading(client, name, client.post(&path, &request)).await?;
    done.warning.iter().for_each(warn);
    context.output.print(&done, |done| match done.deleted {
        _ if let Some(text) = moves::describe_move(&done.name, &done.handed_to, &done.stays_on, &done.waits_for) => text,
        true => format!("Disk \"{name}\" was ephemeral, and is deleted."),
        false if done.on_device && discard => format!(
            "Disk \"{name}\" is detached, and its device lacks whatever was unsaved. Check its filesystem."
        ),
        false if done.on_device => {
            format!("Disk \"{name}\" is detached, and its device has all of its data.")
        }
        false => format!("Disk \"{name}\" is detached, at point {}.", done.point),
    })
}

async fn rescue(context: &Context, client: &Client, name: &Name, new_name: &Name) -> Result<()> {
    let request = Rescue { new_name: new_name.to_string() };
    let info: Info =
        uploading(client, name, client.post(&format!("disks/{name}/rescue"), &request)).await?;
    info.note.iter().for_each(warn);
    let status: Status = client.get("status").await?;
    if status.disks.iter().any(|disk| disk.name == name.as_str() && disk.state == "failed") {
        note(
            "The log had failed, so some ranges may hold older data. Check the new disk; the log stays until `disk detach --discard`.",
        );
    }
    context.output.print(&info, |_| {
        format!("Rescued this node's copy of disk \"{name}\" as disk \"{new_name}\".")
    })
}

/// `verb` is `sync` or `persist`.
async fn save(context: &Context, client: &Client, name: &Name, verb: &str) -> Result<()> {
    let done: Committed =
        uploading(client, name, client.post(&format!("disks/{name}/{verb}"), &())).await?;
    done.warning.iter().for_each(warn);
    context.output.print(&done, |done| match done.on_device {
        true => format!("Disk \"{name}\" is saved to its device."),
        false => format!("Disk \"{name}\" is saved to the store, at point {}.", done.point),
    })
}

impl From<CreateArgs> for CreateDisk {
    fn from(args: CreateArgs) -> Self {
        let from_snapshot = args.from_snapshot.map(|name| name.to_string());
        Self {
            size: args.size,
            from_snapshot,
            from_disk: args.from_disk,
            // The daemon has another working folder.
            device: args.device.map(|path| std::path::absolute(&path).unwrap_or(path)),
            mode: args.mode,
            settings: BTreeMap::new(),
            labels: args.labels.into_iter().collect(),
            inherit: args.inherit,
        }
    }
}

/// Says where its guest finds an attached disk.
pub fn location(disk: &DiskStatus) -> Option<String> {
    let path = disk.uri.clone().or(disk.path.as_ref().map(|path| path.display().to_string()))?;
    Some(disk.mountpoint.as_ref().map_or(path.clone(), |dir| format!("{path} on {dir}")))
}

/// Says how much of its quota a disk uses.
pub fn quota(disk: &DiskStatus) -> Option<String> {
    let used = disk.quota_used_bytes.map_or("?".into(), format_size);
    Some(format!("{used} of {}", format_size(disk.quota?)))
}

pub fn pairs(pairs: &BTreeMap<String, String>) -> String {
    pairs.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

fn list(disks: &[Info]) -> String {
    let row = |disk: &Info| {
        let owner = disk.owner_host.clone().unwrap_or("-".into());
        [
            disk.name.clone(),
            format_size(disk.size),
            if disk.device.is_some() { "-".into() } else { format_size(disk.used_bytes) },
            owner,
            disk.owner_state.map_or("-", NodeState::name).into(),
            disk.unsaved_bytes.map_or("-".into(), format_size),
            pairs(&disk.labels),
        ]
    };
    titled(
        ["NAME", "SIZE", "USED", "OWNER", "STATE", "UNSAVED", "LABELS"],
        disks.iter().map(row).collect(),
        "There are no disks.",
    )
}

fn history(points: &[RestorePoint]) -> String {
    let row = |it: &RestorePoint| {
        [it.point.clone(), it.time.clone(), format_size(it.size), format_size(it.used_bytes)]
    };
    titled(["POINT", "TIME", "SIZE", "USED"], points.iter().map(row).collect(), "")
}

/// Describes a disk that another node holds.
fn state_elsewhere(disk: &Info) -> Option<String> {
    let unsaved = disk.unsaved_bytes.map(|bytes| format!(", {} unsaved", format_size(bytes)));
    match disk.owner_state? {
        NodeState::Unknown => None,
        state => Some(format!("its owner is {}{}", state.name(), unsaved.unwrap_or_default())),
    }
}

fn show(disk: &Info) -> String {
    let here = disk.attachment.as_ref();
    let rows = [
        ("Name", Some(disk.name.clone())),
        ("Size", Some(format_size(disk.size))),
        (
            "Used",
            Some(format!(
                "{}, in {} of objects",
                format_size(disk.used_bytes),
                format_size(disk.stored_bytes)
            )),
        ),
        ("Created", Some(short_time(&disk.created))),
        ("Device", disk.device.clone()),
        ("Parent", disk.parent.clone()),
        ("Last commit", Some(format!("{} at {}", disk.point, short_time(&disk.time)))),
        (
            "Owner",
            disk.owner_host
                .as_ref()
                .zip(disk.owner.as_ref())
                .map(|(host, node)| format!("{host} ({node})")),
        ),
        (
            "State",
            here.map(|here| format!("{}, {} unsaved", here.state, format_size(here.unsaved_bytes)))
                .or_else(|| state_elsewhere(disk)),
        ),
        ("Quota", here.and_then(quota)),
        ("At", here.and_then(location)),
        ("Last error", here.and_then(|here| here.last_error.clone())),
        ("Settings", Some(pairs(&disk.settings))),
        ("Labels", Some(pairs(&disk.labels))),
    ];
    let applies =
        |(title, _): &(&str, _)| disk.device.is_none() || !["Used", "Last commit"].contains(title);
    table(rows.into_iter().filter(applies).filter_map(|(title, value)| {
        Some([title.into(), value.filter(|value| !value.is_empty())?])
    }))
}
