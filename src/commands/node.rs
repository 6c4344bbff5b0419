//! `status` and `store init`.

use mica_node::Result;
use mica_node::api::types::Status;
use mica_node::units::format_size;

use crate::context::Context;
use crate::output::{note, table, titled};

pub async fn status(context: &Context) -> Result<()> {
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
                disk.state.clone() + if disk.ephemeral { ", ephemeral" } else { "" },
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
        [node]
            .into_iter()
            .chain(status.warning.clone())
            .chain([disks])
            .chain(errors)
            .collect::<Vec<_>>()
            .join("\n\n")
    })
}

pub async fn init_store(context: &Context) -> Result<()> {
    let config = &context.config;
    let info = mica_node::init_store(&context.root, config.store.as_deref(), config.access.clone())
        .await?;
    let is_roots = |context: &Context| {
        Ok::<_, mica_node::Error>(
            context
                .root
                .node_file()?
                .and_then(|file| file.store)
                .is_some_and(|known| known.id == info.id),
        )
    };
    if !is_roots(context)?
        && !context.root.has_disks()
        && let Some((client, _)) = context.running().await?
    {
        context.use_store(&client, &info.store).await?;
    }
    if !is_roots(context)? {
        note("This root stays with its present store while it has disks attached.");
    }
    context.output.print(&info, |info| match info.created {
        true => format!("Created the store {}.", info.store),
        false => format!("The store {} exists already.", info.store),
    })
}
