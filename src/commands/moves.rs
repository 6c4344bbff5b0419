//! `disk cancel-move`, and what a detach says about a move.

use mica_api::client::Client;
use mica_api::types::{CancelMove, MoveCancelled};
use mica_api::{Name, Result};

use crate::context::Context;

pub async fn cancel(context: &Context, client: &Client, name: &Name, force: bool) -> Result<()> {
    let done: MoveCancelled =
        client.post(&format!("disks/{name}/cancel-move"), &CancelMove { force }).await?;
    context.output.print(&done, |done| called_off(&done.name, &done.stays_on))
}

/// Returns `None` for a detach that has ended no move.
pub fn describe_move(
    name: &str,
    handed_to: &Option<String>,
    stays_on: &Option<String>,
    waits_for: &[String],
) -> Option<String> {
    if !waits_for.is_empty() {
        return Some(format!(
            "Disk \"{name}\" will be handed over with its group, once these are detached too: {}.",
            waits_for.join(", ")
        ));
    }
    let handed =
        handed_to.as_ref().map(|node| format!("Disk \"{name}\" is handed over to node {node}."));
    handed.or_else(|| stays_on.as_ref().map(|node| called_off(name, node)))
}

fn called_off(name: &str, owner: &str) -> String {
    format!("The move of disk \"{name}\" is called off. It stays on node {owner}.")
}
