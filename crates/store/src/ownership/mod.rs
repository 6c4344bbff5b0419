//! Who may commit under a name, and who may read a root. `docs/design/ownership.md` states the protocol,
//! and `tests/model` checks it.

mod acquire;
mod claim;
mod group;
mod hand_over;
mod origin;
pub mod pin;
mod records;
mod recovery;
mod renaming;
mod session;

pub use acquire::{Claimed, Purpose, Takeover};
pub use claim::{Claim, Commit, CutRecord, PreparedCommit};
pub use group::{Member, unchanged};
pub use hand_over::{Arrival, Received};
pub use origin::{Origin, check_origin};
pub use pin::Pin;
pub use records::{Head, Listing};
pub use recovery::Recovery;
