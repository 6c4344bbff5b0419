//! The ways in which a guest can reach a disk.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Frontend {
    /// The first of ublk, loop and NBD that works. It appears only in requests.
    #[default]
    Auto,
    Ublk,
    Loop,
    Nbd,
    VhostUser,
    /// A regular file, through FUSE.
    File,
}

/// A symbolic link that a caller is about to make to a disk's file. The daemon only remembers it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub path: PathBuf,
    /// The process that makes the link.
    pub pid: u32,
}
