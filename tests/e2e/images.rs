//! Import and export.

mod compressed;
mod ext4;
mod registry;
mod tars;
mod wrappers;

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Stdio;

use mica_testkit::{MIB, assert_same, noise};

use crate::*;

/// With `disk.raw`, which has data, a hole, and data in its last sector.
fn node_with_disk() -> Node {
    let node = lone_node();
    let disk = fs::File::create(node.path("disk.raw")).unwrap();
    disk.write_all_at(&noise(1, 100_000), 0).unwrap();
    disk.write_all_at(&noise(2, 4096), 3 * MIB as u64 - 4096).unwrap();
    node
}

/// Imports `source` and exports it to `out.raw`. Returns what the import has warned of.
#[track_caller]
pub fn round_trip(node: &Node, source: &str) -> String {
    let outcome = node.try_run(&format!("snapshot import {source} trip"));
    assert_eq!(outcome.code, Some(0), "{source}: {}", outcome.stderr);
    node.run("snapshot export trip out.raw -y");
    node.run("snapshot delete trip -y");
    outcome.stderr
}

/// Returns what the import has warned of.
#[track_caller]
pub fn assert_imports_as(node: &Node, source: &str, expected: &str) -> String {
    let warnings = round_trip(node, source);
    node.sh(&format!("cmp out.raw {expected} # {source}"));
    warnings
}

/// Leaves a checked filesystem of 64 MiB in `out.raw`.
#[track_caller]
pub fn import_filesystem(node: &Node, source: &str) -> String {
    let warnings = round_trip(node, &format!("{source} --size 64M"));
    node.sh("e2fsck -fn out.raw");
    warnings
}

#[test]
fn image_of_an_odd_size_is_padded() {
    let (node, data) = (lone_node(), noise(1, 5 * MIB + 100));
    fs::write(node.path("odd.raw"), &data).unwrap();
    assert_eq!(node.run("snapshot import odd.raw odd")["size"], 5 * MIB + 512);
    node.run("snapshot export odd out.raw");
    assert_same(&fs::read(node.path("out.raw")).unwrap(), &[data, vec![0; 412]].concat());
    node.fails("snapshot import odd.raw odd", 4, "already exists");
    node.fails("snapshot export odd odd.raw", 2, "-y");
    assert_eq!(fs::metadata(node.path("odd.raw")).unwrap().len() as usize, 5 * MIB + 100);
}

#[test]
fn image_that_seems_cut_short_gets_a_warning() {
    let node = node_with_disk();
    node.sh(
        "head -c 5000 disk.raw >odd; mke2fs -qt ext4 whole 8M; head -c 4M whole | gzip -1 >half",
    );
    assert!(round_trip(&node, "odd").contains("not a whole number of sectors"));
    assert!(round_trip(&node, "half").contains("its filesystem has 8388608"));
    assert!(!round_trip(&node, "whole").contains("cut short"));
}

#[test]
fn standard_input_is_read_from_where_it_stands() {
    let node = node_with_disk();
    let mut input = fs::File::open(node.path("disk.raw")).unwrap();
    std::io::Read::read_exact(&mut input, &mut [0; 512]).unwrap();
    mica_testkit::real::run(node.command("snapshot import - s").stdin(input));
    node.run("snapshot export s out.raw");
    node.sh("tail -c +513 disk.raw | cmp - out.raw");
}

#[test]
fn terabyte_of_holes_goes_in_and_out_as_holes() {
    let node = lone_node();
    let image = fs::File::create(node.path("sparse.raw")).unwrap();
    image.set_len(1 << 40).unwrap();
    image.write_all_at(b"needle", 700 << 30).unwrap();
    node.run("snapshot import sparse.raw s --size 2T");
    node.run("snapshot export s out.raw");
    let (out, mut found) = (fs::File::open(node.path("out.raw")).unwrap(), [0; 6]);
    out.read_exact_at(&mut found, 700 << 30).unwrap();
    let metadata = out.metadata().unwrap();
    assert!(&found == b"needle" && metadata.len() == 2 << 40 && metadata.blocks() < 100);
}

#[test]
fn image_comes_through_a_pipe() {
    let (node, data) = (lone_node(), noise(1, 3 * MIB));
    let mut import = node.command("snapshot import - s").stdin(Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(&mut import.stdin.take().unwrap(), &data).unwrap();
    assert!(import.wait().unwrap().success());
    assert_same(&node.attach("d --create --from-snapshot s").read_all(), &data);
}

#[test]
fn export_streams_into_an_import() {
    let node = node_with_disk();
    node.run("snapshot import disk.raw s --size 9M");
    let mut export =
        node.command("snapshot export s - --json").stdout(Stdio::piped()).spawn().unwrap();
    mica_testkit::real::run(
        node.command("snapshot import - t").stdin(export.stdout.take().unwrap()),
    );
    assert!(export.wait().unwrap().success() && !node.path("-").exists());
    node.run("snapshot export t out.raw");
    node.sh("truncate -s 9M disk.raw; cmp disk.raw out.raw");

    // A reader that leaves early has not got the image.
    let mut export = node.command("snapshot export s -").stdout(Stdio::piped()).spawn().unwrap();
    drop(export.stdout.take());
    assert_eq!(export.wait().unwrap().code(), Some(1));
}

#[test]
fn what_is_no_image_is_refused() {
    let node = lone_node();
    node.sh("touch empty.raw");
    node.fails("snapshot import https://example.invalid/image s", 2, "is a URL");
    node.fails("snapshot import empty.raw s", 2, "empty");
    node.fails("snapshot import nowhere.raw s", 3, "nowhere.raw");
    assert_eq!(node.run("snapshot ls"), serde_json::json!([]));
}
