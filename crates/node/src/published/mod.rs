//! What a node puts outside its root: device nodes in `/dev/mica`, and files in `/run/mica`.
//!
//! Both outlive the daemon. The next daemon, a helper or the keeper finds them by the node's id.

pub mod devices;
pub mod files;
