//! Reading committed data: through the map, from the cache, or else from a source of frames.

mod downloads;
mod fetcher;
mod gate;
mod lookahead;
mod nodes;
mod pattern;
mod reader;
mod source;
mod window;

pub use lookahead::{Lookahead, is_scattered};
pub use pattern::Pattern;
pub use reader::RootReader;
pub use window::{Get, Window, depth_bytes};
