//! What release 1 exported from one crate, and what now lives in another, under its old path.
//! `cargo semver-checks` cannot follow such a re-export, and reports each of these as missing.

#![expect(unused_imports, reason = "the imports only have to compile")]

use mica_engine::{Block, Change, Checksums, IoError, Span};
use mica_node::access::{Cloud, Location, Options, read_key_file};
use mica_node::api::activity::{Activity, DiskActivity, Latency, StoreRequests};
use mica_node::api::cache::{CacheInfo, Pin, Unpin, Warm, Warmed, Warming};
use mica_node::api::image::{MAX_PIECE_BYTES, Piece, Reader, encode};
use mica_node::api::stats::{
    COUNTERS, Class, ClassFigures, Figures, MAX_RULES_BYTES, Rules, Stats,
};
use mica_node::api::types::{
    AddKey, Amount, Attach, Attached, Check, Collect, Collected, Committed, CreateDisk,
    CreateSnapshot, Deleted, Detach, DiskStatus, Drain, Drained, FailedRestart, Filter, Frontend,
    Health, History, ImportOptions, Info, Key, Lag, Launch, Link, Mount, Mounted, Problem, Rescue,
    Resize, Restart, Restarting, RestorePoint, Rollback, ServiceInfo, Status, Stop, StoreInfo,
    StoreUsage, Undrained, Unmount, Unmounted, UseStore, Verified, Verify, time,
};
use mica_node::bill::{Bill, Prices};
use mica_node::config::Limits;
use mica_node::{Error, ErrorKind, Filesystem};

/// This type has become generic, so its old path is an alias.
#[test]
fn request_to_use_a_store_still_holds_the_access_options() {
    let options = Options::default();
    let request = UseStore { store: "s3://bucket".into(), options, key_file: None, create: true };
    let sent = serde_json::to_string(&request).unwrap();
    let received: UseStore = serde_json::from_str(&sent).unwrap();
    assert_eq!((&*received.store, received.create), ("s3://bucket", true));
}
