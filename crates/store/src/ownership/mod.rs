//! Who may commit under a name, and who may read a root. `docs/design/ownership.md` states the protocol,
//! and `tests/model` checks it.

mod acquire;
mod claim;
mod origin;
pub mod pin;
mod records;
mod session;

pub use acquire::{Claimed, Purpose, Takeover};
pub use claim::{Claim, Commit, PreparedCommit};
pub use origin::{Origin, check_origin};
pub use pin::Pin;
pub use records::{Head, Listing};
