//! What a store holds: disks and snapshots by name, their histories, and their boot profiles.

mod history;
mod names;
mod profile;
mod restore_point;

pub use history::{StoredCommit, When};
pub use names::Summary;
pub use profile::{Profile, stale_profiles};
