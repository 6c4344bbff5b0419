//! What a store holds: disks and snapshots by name, their histories and boot profiles, and nodes.

mod flat;
mod group_time;
mod history;
mod listed;
mod names;
mod nodes;
mod profile;
mod rename;
mod restore_point;
mod scan;
mod summaries;

pub use history::{StoredCommit, When};
pub use listed::{ListedRecords, Stamp};
pub use nodes::Registrations;
pub use profile::{Profile, stale_profiles};
pub use rename::{Rename, Renamed};
pub use summaries::{NameRange, Summary};
