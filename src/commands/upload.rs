//! The progress bar of the commands that wait for an upload.

use std::time::Duration;

use mica_api::client::Client;
use mica_api::types::Status;
use mica_api::{Name, Result};

use crate::output::{progress, spinner};

/// Shows how far the disk's upload is while `work` runs.
pub async fn uploading<T>(
    client: &Client,
    name: &Name,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let watch = async {
        let (mut bar, mut elsewhere) = (None, None);
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let disks =
                client.get::<Status>("status").await.map(|status| status.disks).unwrap_or_default();
            if let Some(disk) = disks.iter().find(|disk| disk.name == name.as_str()) {
                elsewhere = None;
                let bar = bar.get_or_insert_with(|| progress("Uploading", 0));
                bar.set_length(disk.unsaved_bytes);
                bar.set_position(disk.staged_bytes.min(disk.unsaved_bytes));
            } else if bar.is_none() {
                // A peer may hold the disk, and be uploading it.
                elsewhere.get_or_insert_with(|| spinner("Waiting"));
            }
        }
    };
    tokio::select! {
        done = work => done,
        never = watch => never,
    }
}
