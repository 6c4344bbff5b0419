//! What a store holds: disks and snapshots by name, their histories and boot profiles, and nodes.

mod history;
mod names;
mod nodes;
mod profile;
mod restore_point;

pub use history::{StoredCommit, When};
pub use names::Summary;
pub use nodes::Registrations;
pub use profile::{Profile, stale_profiles};
