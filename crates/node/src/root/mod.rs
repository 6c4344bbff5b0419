//! The root: the folder that holds all of a node's state.

mod identity;
pub(crate) mod installed;
mod layout;
mod records;

pub use identity::{KnownStore, NodeFile};
pub(crate) use layout::{MAX_SOCKET_PATH, SOCKETS, SYSTEM_CONFIG, escape_for_uri};
pub use layout::{Root, RootLock, SocketPath};
pub(crate) use records::{RecordFolder, read_json, short_hash, write_private};
