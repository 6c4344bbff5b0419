//! Keeping filesystems frozen, and so clean, while their disks are copied.

use std::process::Stdio;

use futures::future::join_all;
use mica_linux::helper;
use mica_linux::mount_table::Entry;
use parking_lot::Mutex;
use tokio::process::{Child, ChildStdin};

use crate::helper::Job;

/// The helpers that keep filesystems frozen for as long as their inputs are open.
pub struct Freeze(Vec<Child>);

impl Freeze {
    pub async fn thaw(mut self) {
        self.0.iter_mut().for_each(|helper| drop(helper.stdin.take()));
        for mut helper in self.0 {
            let _ = helper.wait().await;
        }
    }
}

/// Freezes some filesystems together, as often as it is asked to.
#[derive(Default)]
pub struct Freezer {
    /// The mounts of each filesystem.
    filesystems: Vec<Vec<Entry>>,
    begun: Mutex<Vec<Freeze>>,
}

impl Freezer {
    pub(super) fn new(mut filesystems: Vec<Vec<Entry>>) -> Self {
        filesystems.retain(|mounts| !mounts.is_empty());
        Self { filesystems, begun: Mutex::default() }
    }

    pub fn has_mounts(&self) -> bool {
        !self.filesystems.is_empty()
    }

    pub(super) async fn begin(&self) -> Freeze {
        // If a freeze fails, a copy of the disk is still crash-consistent, so it goes ahead.
        let start = async |mounts: &Vec<Entry>| {
            let started = helper::start(&Job::Freeze(mounts.clone()), Stdio::piped()).await;
            started.inspect_err(|error| tracing::warn!("{error}")).ok().map(|((), helper)| helper)
        };
        let starting: Vec<_> = self.filesystems.iter().map(start).collect();
        Freeze(join_all(starting).await.into_iter().flatten().collect())
    }

    /// The filesystems begin to thaw when the result is dropped.
    pub async fn hold(&self) -> Vec<ChildStdin> {
        let mut freeze = self.begin().await;
        let inputs = freeze.0.iter_mut().filter_map(|helper| helper.stdin.take()).collect();
        self.begun.lock().push(freeze);
        inputs
    }

    pub async fn until_thawed(self) {
        for freeze in self.begun.into_inner() {
            freeze.thaw().await;
        }
    }
}
