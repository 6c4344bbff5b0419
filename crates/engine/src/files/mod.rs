//! The SSD and the slow devices behind it. They are traits, so that a simulation can supply its own.

mod direct;
mod page_cache;
mod system;
mod traits;

pub use system::SystemFiles;
pub(crate) use traits::{Aligned, is_full, lacks_descriptors};
pub use traits::{Drive, File, Files, Latency, ReadTarget, Wait};
