//! What becomes of the attached disks when the daemon ends.

use std::time::{Duration, Instant};

use futures::future::join_all;
use mica_engine::Disk;
use mica_store::Subject;

use crate::mount::record::Record;
use crate::node::Node;

/// A successor checks whatever is unsynced while guests wait, so syncs are repeated until one is
/// this short.
const SHORT_SYNC: Duration = Duration::from_millis(30);
const SYNCS: usize = 4;
/// For a disk that is in the middle of another operation.
const TURN_PATIENCE: Duration = Duration::from_secs(2);

impl Node {
    /// Devices and vhost-user sockets that are in use pause until the next daemon. Every other front end goes.
    pub(crate) async fn stop(&self) {
        let disks = self.engine().await.disks();
        let withdraw = async |disk: &Disk| {
            let _turn =
                tokio::time::timeout(TURN_PATIENCE, self.turn(Subject::disk(disk.name()))).await;
            let _ = self.withdraw_offer(disk.name()).await;
        };
        join_all(disks.iter().map(|disk| withdraw(disk))).await;
        self.devices.keeper.set_revival(None);
        self.park_offers().await;
        join_all(disks.iter().map(|disk| disk.shut_down())).await;
    }

    /// Every guest pauses until the next daemon. The process has to end right after it.
    pub(crate) async fn pause(&self) {
        let disks = self.engine().await.disks();
        join_all(disks.iter().map(|disk| disk.prepare_for_restart())).await;
        for _ in 0..SYNCS {
            let began = Instant::now();
            join_all(disks.iter().map(|disk| disk.sync_log())).await;
            if began.elapsed() < SHORT_SYNC {
                break;
            }
        }
        self.devices.keeper.set_revival(None);
        self.park_offers().await;
    }

    /// The machine goes down. The store gets everything, and no device is left to hang on.
    pub(crate) async fn wind_down(&self) {
        let wind_down = async |disk: &Disk| {
            let name = disk.name();
            if Record::load(&self.root, name).is_some()
                && self.unmount_keeping_record(name).await.is_ok()
            {
                return;
            }
            let _turn = self.turn(Subject::disk(name)).await;
            if self.take_down(name, Duration::ZERO).await.is_err()
                || self.withdraw_offer(name).await.is_err()
            {
                let _ = self.flush_device(name).await;
                self.cut_off(name).await;
            }
            if (disk.writer().is_some() || disk.is_on_device())
                && !disk.is_detached()
                && let Err(error) = disk.sync().await
            {
                tracing::error!(
                    "disk \"{name}\" keeps its unsaved writes for the next start: {error}"
                );
            }
        };
        let disks = self.engine().await.disks();
        join_all(disks.iter().map(|disk| wind_down(disk))).await;
        self.stop().await;
    }
}
