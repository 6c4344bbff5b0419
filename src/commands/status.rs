//! `status`.

use std::time::Duration;

use mica_api::types::{Health, MoveDirection, MoveStatus, Status};
use mica_api::{ErrorKind, Result};
use mica_node::units::format_size;
use serde::Serialize;

use crate::context::Context;
use crate::output::{count_disks, table, titled};

#[derive(Serialize)]
struct Checked {
    #[serde(flatten)]
    health: Health,
    #[serde(flatten)]
    status: Option<Status>,
}

/// If disks are attached and no daemon runs, it reports that instead of starting one.
pub async fn check(context: &Context, max_lag: Option<Duration>) -> Result<()> {
    let checked = if context.root.has_disks() && context.running().await?.is_none() {
        let problems =
            vec!["disks are attached, and no daemon runs. Run `mica service start`.".into()];
        Checked { health: Health { ok: false, problems }, status: None }
    } else {
        let status: Status = context.daemon().await?.get("status").await?;
        Checked {
            health: status.health(max_lag.map(|lag| lag.as_millis() as u64)),
            status: Some(status),
        }
    };
    let Health { ok, problems } = &checked.health;
    context.output.print(&checked, |it| match &it.status {
        Some(status) if *ok => format!("OK: {} attached", count_disks(status.disks.len())),
        _ => format!("CRITICAL: {}", problems.join(" Also, ")),
    })?;
    problems.first().map_or(Ok(()), |first| Err(ErrorKind::Failed.error(first)))
}

pub async fn show(context: &Context) -> Result<()> {
    let status: Status = context.daemon().await?.get("status").await?;
    context.output.print(&status, |status| {
        let node = table([
            ["Node".into(), format!("{} ({}), pid {}", status.host, status.node, status.pid)],
            ["Root".into(), status.root.display().to_string()],
            ["Store".into(), status.store.clone()],
            [
                "Log".into(),
                match [status.log_bytes, status.log_limit, status.ephemeral_log_bytes]
                    .map(format_size)
                {
                    [used, limit, _] if status.ephemeral_log_bytes == 0 => {
                        format!("{used} of {limit}")
                    }
                    [used, limit, ephemeral] => {
                        format!("{used} of {limit}; ephemeral disks {ephemeral} of {limit}")
                    }
                },
            ],
        ]);
        let disks = status.disks.iter().map(|disk| {
            let (unsaved, age) =
                (format_size(disk.unsaved_bytes), format!("{}s", disk.unsaved_age_seconds));
            [
                disk.name.clone(),
                disk.state.clone()
                    + if disk.ephemeral { ", ephemeral" } else { "" }
                    + &disk
                        .mirror
                        .as_ref()
                        .map_or(String::new(), |it| format!(", mirror {}", it.state.name()))
                    + &super::disk::quota(disk).map_or(String::new(), |it| format!(", quota {it}"))
                    + &disk.moving.as_ref().map_or(String::new(), describe_move),
                format_size(disk.size),
                unsaved,
                age,
                super::disk::location(disk).unwrap_or_default(),
            ]
        });
        let disks = titled(
            ["DISK", "STATE", "SIZE", "UNSAVED", "AGE", "AT"],
            disks.collect(),
            "No disk is attached.",
        );
        let errors = status
            .disks
            .iter()
            .filter_map(|disk| Some(format!("{}: {}", disk.name, disk.last_error.as_ref()?)));
        let mirroring = (!status.mirroring.is_empty())
            .then(|| format!("This node is the mirror of: {}.", status.mirroring.join(", ")));
        [node]
            .into_iter()
            .chain(status.warning.clone())
            .chain([disks])
            .chain(mirroring)
            .chain(status.drained.then(|| {
                "This node is drained, so it becomes no disk's mirror. Run `mica node undrain` to end that.".into()
            }))
            .chain(errors)
            .collect::<Vec<_>>()
            .join("\n\n")
    })
}

fn describe_move(MoveStatus { direction, host, state, .. }: &MoveStatus) -> String {
    let way = if *direction == MoveDirection::Outgoing { "to" } else { "from" };
    format!(", moving {way} {host} ({})", state.name())
}
