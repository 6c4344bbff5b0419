//! Reading committed data: through the map, from the cache, or else from a peer or the store.

mod downloads;
mod fetcher;
mod gate;
mod lookahead;
mod nodes;
mod pattern;
mod peers;
mod reader;
mod source;
mod window;

pub use lookahead::{Lookahead, is_scattered};
pub use pattern::Pattern;
pub use peers::{Order, Patience, PeerSource, PeerTraffic, Route, Supplier};
pub use reader::RootReader;
pub use window::{Get, Window, count_gets, depth_bytes};
