//! Saving the members of a consistency group at one instant. `docs/design/groups.md` states the protocol.

mod attached;
mod cut;

pub use attached::{AttachedGroups, Registration};
pub use cut::{GroupChange, GroupCut};
