//! Handing over the members of a consistency group. They go together, when the last one is detached.

use std::sync::Arc;

use mica_api::ErrorKind;
use mica_engine::{Disk, Engine, MoveDirection};
use mica_format::record::Holder;

use crate::endpoints::Endpoints;
use crate::failure::{Failure, Result};

/// What the rest of its group means for the hand-over of a disk.
pub enum Others {
    /// These go with it. There are none for a disk that is in no group.
    Ready(Vec<Arc<Disk>>),
    /// These are still in use.
    InUse(Vec<String>),
}

impl Others {
    /// Fails unless all members on this node are moving `to` the same node as the disk.
    pub fn of(disk: &Disk, to: &Holder, engine: &Engine, endpoints: &Endpoints) -> Result<Self> {
        // A hand-over that was interrupted has to be finished.
        if disk.check_running().is_err() {
            return Ok(Self::Ready(Vec::new()));
        }
        let others = engine.groups().others(disk.name());
        let is_going = |other: &Arc<Disk>| {
            let status = other.moves().and_then(|moves| moves.status());
            status.is_some_and(|it| {
                it.direction == MoveDirection::Outgoing && it.node.node == to.node
            })
        };
        if let Some(staying) = others.iter().find(|it| !is_going(it) && it.check_running().is_ok())
        {
            return Err(Failure::worded(ErrorKind::Conflict, |audience| {
                let (name, other, incoming) =
                    (disk.name(), staying.name(), audience.switch("incoming"));
                format!(
                    "disk \"{name}\" can move only with the rest of its group, and disk \"{other}\" is not moving to node {} ({}). Attach that one there with {incoming} too, or detach it here.",
                    to.host, to.node
                )
            }));
        }
        let in_use = others.iter().filter(|it| endpoints.describe(it.name()).is_some());
        let in_use: Vec<_> = in_use.map(|it| it.name().to_string()).collect();
        Ok(if in_use.is_empty() { Self::Ready(others) } else { Self::InUse(in_use) })
    }
}
