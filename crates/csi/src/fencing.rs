//! Telling a stage that the orchestrator means from one that it has long since replaced.
//!
//! An orchestrator publishes a volume with one writer to a node only when it has given up on the
//! node before. So the reply to that publish names the disk's owner and the time of its claim, and the
//! stage may end that claim alone. A node that comes back from a partition and repeats an old stage
//! then cannot take the disk from its successor.

use mica_api::types::Info;

use crate::access::Sharing;
use crate::spec::Map;

const KEY: &str = "replaces";
const NOBODY: &str = "nobody";

/// Returns the publish context for a disk as it is now. A publish for several nodes gives up on none
/// of them, even if the stage then names another of the volume's access modes, as the kubelet may.
pub fn given_up(disk: &Info, sharing: Sharing) -> Map {
    let replaced = match sharing {
        Sharing::Migration | Sharing::Readers => NOBODY.into(),
        _ => current(disk),
    };
    [(KEY.into(), replaced)].into()
}

/// Without a publish context, the stage itself is taken for the orchestrator's word.
pub fn is_given_up(disk: &Info, publish_context: &Map) -> bool {
    publish_context.get(KEY).is_none_or(|replaced| *replaced == current(disk))
}

fn current(disk: &Info) -> String {
    let claim = disk.owner.as_ref().zip(disk.owner_since.as_ref());
    claim.map_or(NOBODY.into(), |(owner, since)| format!("{owner}@{since}"))
}
