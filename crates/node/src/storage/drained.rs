//! The mark of a drained node. It outlasts the daemon, so that a machine which is rebooted during
//! its maintenance is not chosen as a mirror in between.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use mica_api::{Error, Result};
use mica_engine::Engine;

use crate::root::{Root, write_private};

fn path(root: &Root) -> PathBuf {
    root.path().join("drained")
}

pub fn is_marked(root: &Root) -> bool {
    path(root).exists()
}

/// A node without peers mirrors nothing, and so needs no mark.
pub fn mark(root: &Root, engine: &Engine) -> Result<()> {
    if engine.peers().own().is_none() {
        return Ok(());
    }
    write_private(&path(root), b"").map_err(Error::file("write", &path(root)))
}

/// Lets the node be a mirror again.
pub fn clear(root: &Root, engine: &Engine) -> Result<()> {
    match std::fs::remove_file(path(root)) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            return Err(Error::file("delete", &path(root))(cause));
        }
        _ => engine.replicas().resume(),
    }
    Ok(())
}

/// Makes the engine accept the logs of other nodes, or refuse them, as the mark says.
pub async fn apply(root: &Root, engine: &Engine) {
    match is_marked(root) {
        true => engine.replicas().drain(Duration::ZERO).await,
        false => engine.replicas().resume(),
    }
}
