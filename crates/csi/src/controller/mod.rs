//! The calls that an orchestrator makes on any one node, for the whole cluster.
//!
//! A volume is a disk, and its id is the disk's name. The same goes for snapshots. If another node
//! holds the disk, the daemon passes a change on to that node.

pub mod changes;
pub mod create;
pub mod groups;
mod pages;
pub mod snapshots;
pub mod volumes;

use crate::spec::ServiceCapabilities;
use crate::spec::controller_can::*;

pub fn capabilities() -> ServiceCapabilities {
    ServiceCapabilities::of(&[
        CREATE_DELETE_VOLUME,
        PUBLISH_UNPUBLISH_VOLUME,
        LIST_VOLUMES,
        CREATE_DELETE_SNAPSHOT,
        LIST_SNAPSHOTS,
        CLONE_VOLUME,
        EXPAND_VOLUME,
        VOLUME_CONDITION,
        GET_VOLUME,
        SINGLE_NODE_MULTI_WRITER,
        MODIFY_VOLUME,
        GET_SNAPSHOT,
    ])
}
