//! Saving the members of a consistency group at one instant. `docs/design/groups.md` states the protocol.

mod attached;
mod cut;
mod discard;
mod records;

pub use attached::{AttachedGroups, Registration};
pub use cut::{GroupChange, GroupCut};
pub use discard::{before_discard, stop_others};
