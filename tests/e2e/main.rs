//! The `mica` binary with real S3 servers, real NBD clients and a real kernel.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod api;
mod audit;
mod backing;
mod boot;
mod changes;
mod cli;
mod clients;
mod consistency;
mod copy;
mod crash;
mod csi;
mod damaged_root;
mod device_faults;
mod drain;
mod fixtures;
mod group;
mod guests;
mod guides;
mod images;
mod inherit;
mod interrupted;
mod kernel;
mod mistakes;
mod mknod;
mod monitoring;
mod mount_options;
mod names;
mod oci;
mod peers;
mod policies;
mod postgres;
mod protocol;
mod qcow2;
mod release_1;
mod requests;
mod restart;
mod room;
mod rootfs;
mod service;
mod settings;
mod snapshots;
mod ssd;
mod supervise;
mod tenants;
mod trust;
mod vhost;
mod volumes;

use std::process::Command;

use mica_testkit::real::{Node, StoreAccess};

const MICA: &str = env!("CARGO_BIN_EXE_mica");

fn node(access: &StoreAccess) -> Node {
    Node::new(MICA, access)
}

/// A node on the folder inside its root.
fn lone_node() -> Node {
    node(&StoreAccess::default())
}

/// Two nodes on a new store.
fn pair(access: &StoreAccess) -> (Node, Node) {
    let (first, second) = (node(access), node(access));
    first.run("store init");
    (first, second)
}

/// Two nodes on a new folder store, which lasts as long as the first.
fn folder_pair() -> (Node, Node) {
    let mut first = lone_node();
    first.access = StoreAccess::folder(&first.path("store"));
    first.run("store init");
    let second = node(&first.access);
    (first, second)
}

/// Runs `line`, split at spaces and with no shell, in the node's folder. It has to succeed.
#[track_caller]
fn exec(node: &Node, line: &str) -> String {
    let mut words = line.split_whitespace();
    mica_testkit::real::run(
        Command::new(words.next().unwrap()).args(words).current_dir(node.dir.path()),
    )
}

/// The files below `dir`, largest first.
fn files_below(dir: &std::path::Path) -> Vec<(u64, std::path::PathBuf)> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let below = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_file() => vec![(metadata.len(), entry.path())],
        _ => files_below(&entry.path()),
    };
    let mut files: Vec<_> = entries.flat_map(below).collect();
    files.sort_by(|a, b| b.cmp(a));
    files
}

/// Holes in files do not count.
fn bytes_below(dir: &std::path::Path) -> usize {
    let blocks = |path: &std::path::Path| {
        path.metadata().map_or(0, |it| std::os::unix::fs::MetadataExt::blocks(&it))
    };
    files_below(dir).iter().map(|(bytes, path)| (blocks(path) * 512).min(*bytes) as usize).sum()
}
