//! The calls that an orchestrator makes on the node where a workload runs.
//!
//! To *stage* a volume, the daemon attaches the disk and mounts it on the staging path. To *publish*
//! it, the driver binds that mount, or the disk's device, to a workload's target path. Neither
//! depends on the driver's process afterwards.

mod bind;
mod group;
pub mod leftovers;
mod mount_table;
pub mod publish;
pub mod release;
pub mod size;
pub mod stage;
mod takeover;

use std::path::{Path, PathBuf};

use tonic::Status;

use crate::daemon::Daemon;
use crate::spec::node_can::*;
use crate::spec::{NodeGetInfoRequest, NodeGetInfoResponse, ServiceCapabilities};
use crate::{Result, names};

pub fn capabilities() -> ServiceCapabilities {
    ServiceCapabilities::of(&[
        STAGE_UNSTAGE_VOLUME,
        GET_VOLUME_STATS,
        EXPAND_VOLUME,
        VOLUME_CONDITION,
        SINGLE_NODE_MULTI_WRITER,
        VOLUME_MOUNT_GROUP,
    ])
}

pub async fn info(daemon: Daemon, _: NodeGetInfoRequest) -> Result<NodeGetInfoResponse> {
    Ok(NodeGetInfoResponse { node_id: daemon.status.node })
}

/// Returns a request's path as the table of mounts would show it. Only its parent is resolved,
/// because a filesystem that has failed answers nothing about the path itself.
fn real_path(field: &str, text: &str) -> Result<PathBuf> {
    let path = Path::new(names::required(field, text)?);
    let parts = path.parent().zip(path.file_name()).filter(|_| path.is_absolute());
    let (parent, name) = parts.ok_or_else(|| {
        Status::invalid_argument(format!("{field} has to be an absolute path below the root."))
    })?;
    Ok(parent.canonicalize().unwrap_or(parent.into()).join(name))
}

/// Runs work that may wait for a volume on a thread of its own. `what` can follow "cannot".
#[expect(clippy::disallowed_methods, reason = "the driver does not run in a simulation")]
async fn blocking<T: Send + 'static>(
    what: String,
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await.unwrap_or_else(|it| Err(it.into()));
    outcome.map_err(|cause| Status::internal(format!("cannot {what}: {cause}.")))
}
