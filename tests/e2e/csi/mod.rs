//! The CSI driver, over gRPC, with real daemons and mounts.

mod controller;
pub mod driver;
mod failover;
mod mounts;
mod nomad;
mod raw_block;
mod snapshots;
mod transport;

use driver::{Claim, Driver, block_on, map, mebibytes};
use mica_csi::Code;
use mica_csi::spec::*;
use mica_testkit::real::wait_until;

use crate::kernel::share_kernel;
use crate::*;

impl Driver<'_> {
    /// Makes a call that has to fail with this code, and say `words`.
    #[track_caller]
    fn fails<R: Call>(&self, request: R, code: Code, words: &str) {
        match self.call(request) {
            Err(status) if status.code() == code && status.message().contains(words) => {}
            outcome => panic!("{} has ended with {:?}", R::PATH, outcome.map(drop)),
        }
    }

    /// Makes a call twice. It has to succeed, and give the same answer.
    #[track_caller]
    fn twice<R: Call<Response: PartialEq> + Clone>(&self, request: R) -> R::Response {
        let first = self.ok(request.clone());
        assert!(self.ok(request) == first, "{} has answered a repeat differently", R::PATH);
        first
    }

    #[track_caller]
    fn stats(&self, claim: &Claim) -> NodeGetVolumeStatsResponse {
        let volume_path = self.target(&claim.id).display().to_string();
        self.ok(NodeGetVolumeStatsRequest { volume_id: claim.id.clone(), volume_path })
    }

    /// Writes a file to a volume that is up, and flushes it.
    #[track_caller]
    fn write(&self, claim: &Claim, text: &str) {
        self.node.sh(&format!("cd pods/{}; echo {text} >file; sync file .", claim.id));
    }

    #[track_caller]
    fn read(&self, claim: &Claim) -> String {
        self.node.sh(&format!("cat pods/{}/file", claim.id))
    }
}

fn delete(id: &str) -> DeleteVolumeRequest {
    DeleteVolumeRequest { volume_id: id.into() }
}

pub fn snapshot(volume: &str, name: &str) -> CreateSnapshotRequest {
    CreateSnapshotRequest {
        source_volume_id: volume.into(),
        name: name.into(),
        ..Default::default()
    }
}

fn from_snapshot(claim: &Claim, id: &str) -> CreateVolumeRequest {
    let snapshot = Some(SnapshotSource { snapshot_id: id.into() });
    let volume_content_source = Some(VolumeContentSource { snapshot, volume: None });
    CreateVolumeRequest { volume_content_source, ..claim.create("") }
}

fn from_volume(claim: &Claim, id: &str) -> CreateVolumeRequest {
    let volume = Some(VolumeSource { volume_id: id.into() });
    let volume_content_source = Some(VolumeContentSource { snapshot: None, volume });
    CreateVolumeRequest { volume_content_source, ..claim.create("") }
}

/// Two peers on a store in a folder. Neither makes a checkpoint by itself.
fn peers() -> (Node, Node) {
    start_as_peers(folder_pair())
}

fn start_as_peers((first, second): (Node, Node)) -> (Node, Node) {
    for node in [&first, &second] {
        node.run("service start --peer-listen 127.0.0.1:0 --checkpoint-interval 1h");
        node.run("node ls");
    }
    (first, second)
}

fn names_of_disks(node: &Node) -> Vec<String> {
    let disks = node.run("disk ls");
    disks.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

fn until_mirrored(node: &Node, claim: &Claim) {
    wait_until("the mirror is in sync", || {
        node.status_of(&claim.id)["mirror"]["state"] == "in-sync"
    });
}

/// Kills the daemon and its keeper together, and starts another daemon.
fn kill_with_keeper(node: &Node) {
    let daemon = node.pid().unwrap();
    node.sh(&format!(
        "kill -STOP {daemon}; kill -9 $(cat /proc/{daemon}/task/*/children) {daemon}"
    ));
    wait_until("another daemon runs", || node.try_run("service start").code == Some(0));
}
