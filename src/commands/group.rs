//! `group`.

use mica_api::types::{CreateGroup, Deleted, GroupInfo, GroupMember, Info, SnapshotGroup};
use mica_api::{Name, Result};

use crate::args::GroupCommand;
use crate::context::Context;
use crate::output::{busy, titled};

pub async fn run(context: &Context, command: GroupCommand) -> Result<()> {
    let client = context.daemon().await?;
    let change_member = async |group: Name, verb: &str, disk: Name| {
        let (path, request) =
            (format!("groups/{group}/{verb}"), GroupMember { disk: disk.to_string() });
        context.output.print(&busy("Saving", client.post(&path, &request)).await?, describe)
    };
    match command {
        GroupCommand::Ls => {
            let groups: Vec<GroupInfo> = client.get("groups").await?;
            let row = |it: &GroupInfo| {
                [it.name.clone(), it.disks.join(", "), it.owner_host.clone().unwrap_or_default()]
            };
            context.output.print(&groups, |groups| {
                titled(
                    ["NAME", "DISKS", "OWNER"],
                    groups.iter().map(row).collect(),
                    "There are no groups.",
                )
            })
        }
        GroupCommand::Create { group, disks } => {
            let request = CreateGroup { disks: disks.iter().map(Name::to_string).collect() };
            let created = busy("Saving", client.put(&format!("groups/{group}"), &request)).await?;
            context.output.print(&created, describe)
        }
        GroupCommand::Add { group, disk } => change_member(group, "add", disk).await,
        GroupCommand::Remove { group, disk } => change_member(group, "remove", disk).await,
        GroupCommand::Delete { group } => {
            let deleted: Deleted =
                busy("Saving", client.delete(&format!("groups/{group}"))).await?;
            context
                .output
                .print(&deleted, |_| format!("Group \"{group}\" is deleted. Its disks stay."))
        }
        GroupCommand::Snapshot { group, name, no_wait, labels } => {
            let request = SnapshotGroup {
                name: name.to_string(),
                labels: labels.into_iter().collect(),
                no_wait,
            };
            let path = format!("groups/{group}/snapshot");
            let taken: Vec<Info> = busy("Saving", client.post(&path, &request)).await?;
            context.output.print(&taken, |taken| {
                let names: Vec<_> = taken.iter().map(|it| it.name.as_str()).collect();
                let remark =
                    if taken.iter().all(|it| it.saved) { "" } else { " They are being uploaded." };
                format!("Created these snapshots at one instant: {}.{remark}", names.join(", "))
            })
        }
    }
}

fn describe(GroupInfo { name, disks, .. }: &GroupInfo) -> String {
    match disks.is_empty() {
        true => format!("Group \"{name}\" has no disks left, and is deleted."),
        false => format!("Group \"{name}\" has these disks: {}.", disks.join(", ")),
    }
}
