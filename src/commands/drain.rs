//! `node drain` and `node undrain`.

use std::time::Duration;

use mica_api::types::{Committed, Drain, Drained, Status};
use mica_api::{ErrorKind, Result};
use mica_node::units::format_size;

use crate::context::Context;
use crate::output::{busy, count_disks, titled, warn};

pub async fn run(context: &Context, deadline: Option<Duration>) -> Result<()> {
    let client = context.daemon().await?;
    let status: Status = client.get("status").await?;
    let ephemeral =
        status.disks.iter().filter(|it| it.ephemeral).count() + status.unsaved_snapshots.len();
    let kinds = if status.unsaved_snapshots.is_empty() { "disks" } else { "disks and snapshots" };
    // Whatever the answer is, the other disks are saved.
    let delete_ephemeral = ephemeral > 0
        && context.output.confirm(&format!("delete the ephemeral {kinds} ({ephemeral})")).is_ok();
    let request = Drain { deadline_ms: deadline.map(|it| it.as_millis() as u64), delete_ephemeral };
    let drained: Drained = busy("Draining", client.post("drain", &request)).await?;
    for Committed { name, warning, .. } in &drained.detached {
        warning.iter().for_each(|damage| warn(format!("disk \"{name}\": {damage}")));
    }
    context.output.print(&drained, |Drained { detached, left, .. }| {
        let deleted = detached
            .iter()
            .filter(|it| it.deleted)
            .map(|it| format!("Disk \"{}\" was ephemeral, and is deleted.", it.name));
        let rows: Vec<_> = left
            .iter()
            .map(|it| [it.name.clone(), format_size(it.unsaved_bytes), it.error.clone()])
            .collect();
        let left = titled(["STILL HERE", "UNSAVED", "BECAUSE"], rows, "The node is empty.");
        [format!("Detached {}.", count_disks(detached.len()))]
            .into_iter()
            .chain(deleted)
            .chain([left])
            .collect::<Vec<_>>()
            .join("\n")
    })?;
    let names: Vec<_> = drained.left.iter().map(|disk| disk.name.as_str()).collect();
    let is_mirrored =
        |status: Status| names.iter().any(|name| status.mirroring.iter().any(|it| it == name));
    let how = if client.get("status").await.is_ok_and(is_mirrored) {
        "attached or mirrored here"
    } else {
        "attached"
    };
    match drained.ok {
        true => Ok(()),
        false => Err(ErrorKind::Failed.error(format!(
            "still {how}: {}. Keep this node's state directory, and drain it again.",
            names.join(", ")
        ))),
    }
}

pub async fn undo(context: &Context) -> Result<()> {
    let status: Status = context.daemon().await?.post("undrain", &()).await?;
    context.output.print(&status, |_| "The node is no longer drained.".into())
}
