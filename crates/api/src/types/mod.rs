//! What the API takes and returns. `--json` prints the same values.
//!
//! The doc comments of these types become the descriptions in the OpenAPI document.

mod activity;
mod ages;
mod attachment;
mod audit;
mod cache;
mod changes;
mod copy;
mod disk;
mod frontend;
mod group;
mod moves;
mod node;
mod operation;
mod peers;
mod stats;
mod status;
mod store;

pub use activity::*;
pub use ages::*;
pub use attachment::*;
pub use audit::*;
pub use cache::*;
pub use changes::*;
pub use copy::*;
pub use disk::*;
pub use frontend::*;
pub use group::*;
pub use moves::*;
pub use node::*;
pub use operation::*;
pub use peers::*;
pub use stats::*;
pub use status::*;
pub use store::*;

/// Formats milliseconds since 1970 as an RFC 3339 time.
pub fn time(ms: u64) -> String {
    let time = jiff::Timestamp::from_millisecond(ms.try_into().unwrap_or(i64::MAX))
        .unwrap_or(jiff::Timestamp::MAX);
    format!("{time:.3}")
}
