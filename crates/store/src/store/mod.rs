//! The store as a whole: its handle, its marker, its keys, and probes of its behaviour.

mod handle;
mod keys;
mod marker;
mod master_key;
mod memo;
mod survey;

pub use handle::Store;
pub use keys::KeyInfo;
pub use marker::Opened;
pub(crate) use memo::{KnownRecord, Memo};
pub use survey::Usage;
