//! `snapshot diff`, and exports that `qemu-img` judges.

use mica_testkit::{KIB, MIB, noise};
use serde_json::{Value, json};

use crate::*;

const GIB: u64 = 1 << 30;
/// The disk needs several L2 tables, and ends within a cluster and within a page.
const SMALL_BYTES: u64 = GIB + 3 * 512;
const LARGE_BYTES: u64 = 2 * GIB + 70 * 1024;

/// Makes the snapshots `a` and `b`, and returns the restore point that `a` was taken of.
fn two_snapshots(node: &Node) -> String {
    let mut client = node.attach(&format!("d --create --size {SMALL_BYTES}"));
    client.write(0, &noise(1, 5 * MIB));
    client.write(GIB / 2 - 4096, &noise(2, 8 * KIB));
    client.write(SMALL_BYTES - 512, &noise(3, 512));
    node.run("snapshot create d a");
    let point = node.run("disk detach d")["point"].as_str().unwrap().to_owned();
    node.run(&format!("disk resize d --size {LARGE_BYTES}"));
    let mut client = node.attach("d");
    client.write(8192, &noise(4, 100));
    client.write(MIB as u64 - 4096, &vec![0; 200 * KIB]);
    client.write(SMALL_BYTES - 512, &[0; 512]);
    client.write(LARGE_BYTES - 512, &noise(5, 512));
    node.run("snapshot create d b");
    point
}

#[test]
fn diff_lists_what_was_written_and_zeroed_and_its_route_has_pages() {
    let node = lone_node();
    let point = two_snapshots(&node);
    let range =
        |offset: u64, length: u64, zero| json!({"offset": offset, "length": length, "zero": zero});
    let expected = [
        range(8192, 4096, false),
        range(MIB as u64 - 4096, 200 * 1024, true),
        range(GIB, 4096, true),
        range(LARGE_BYTES - 2048, 2048, false),
    ];
    assert_eq!(node.run("snapshot diff a b"), json!(expected));
    assert_eq!(node.run(&format!("snapshot diff d@{point} b")), json!(expected));
    assert_eq!(node.run("snapshot diff b a")[2], range(GIB, 1536, false));
    assert_eq!(node.run(&format!("snapshot diff a d@{point}")), json!([]));
    assert!(node.try_run("snapshot diff a b").stdout.contains("in 4 ranges"));

    let page = |query: &str| node.api(&format!("GET /v1/diff?{query}"), &[], Value::Null);
    let first = page("base=a&target=b&limit=3").body;
    assert_eq!((&first["ranges"], &first["size"]), (&json!(expected[..3]), &json!(LARGE_BYTES)));
    let (offset, version) = (&first["next_offset"], first["version"].as_str().unwrap());
    let rest = format!("base=a&target=b&offset={offset}&version={version}");
    let last = page(&rest).body;
    assert_eq!((&last["ranges"], &last["next_offset"]), (&json!(expected[3..]), &Value::Null));
    let allocated = page("target=a&offset=5&limit=1").body;
    assert_eq!(allocated["ranges"], json!([range(5, 5 * MIB as u64 - 5, false)]));
    for offset in [SMALL_BYTES, u64::MAX] {
        assert_eq!(page(&format!("target=a&offset={offset}")).body["ranges"], json!([]));
    }
    assert_eq!(page("target=a&limit=100001").status, 400);
    node.run("snapshot create d a --replace");
    assert_eq!(page(&rest).status, 409);

    node.run("snapshot create d local --ephemeral");
    node.fails("snapshot diff a local", 2, "Persist it first");
    node.fails("snapshot diff a nothing", 3, "does not exist");
    node.fails("snapshot diff a d@99-1", 3, "no such point");
    node.fails("snapshot diff a d@soon", 2, "is not a point");
}

#[test]
fn qemu_img_accepts_images_and_overlays_from_files_and_pipes() {
    let node = lone_node();
    two_snapshots(&node);
    node.run("disk create empty --size 64T");
    node.run("snapshot create empty empty");
    for line in [
        "a a.raw",
        "b b.raw --format RAW",
        "a a.qcow2 --format qcow2",
        "empty empty.qcow2 --format qcow2",
        "a shrunk.qcow2 --base b --backing-file b.raw",
        "b same.qcow2 --base b --backing-file b.raw",
    ] {
        node.run(&format!("snapshot export {line}"));
    }
    let overlay = node.run("snapshot export b b.qcow2 --base a");
    assert_eq!(
        (&overlay["size"], &overlay["backing_file"]),
        (&json!(LARGE_BYTES), &json!("a.qcow2"))
    );
    assert!(overlay["file_size"].as_u64().unwrap() < MIB as u64);
    let piped = node.command("snapshot export b - --base a").output().unwrap();
    assert!(piped.status.success() && piped.stdout == std::fs::read(node.path("b.qcow2")).unwrap());

    exec(&node, "qemu-img check empty.qcow2");
    for (image, raw) in [("a", "a"), ("b", "b"), ("shrunk", "a"), ("same", "b")] {
        exec(&node, &format!("qemu-img check {image}.qcow2"));
        exec(&node, &format!("qemu-img convert -O raw {image}.qcow2 converted"));
        for (file, format) in [(format!("{image}.qcow2"), "qcow2"), ("converted".into(), "raw")] {
            exec(&node, &format!("qemu-img compare -f {format} -F raw {file} {raw}.raw"));
        }
        let size = |file: &str| node.path(file).metadata().unwrap().len();
        assert_eq!(size("converted"), size(&format!("{raw}.raw")));
    }
    node.run("snapshot import a.qcow2 again");
    assert_eq!(
        node.run("snapshot diff a again").as_array().unwrap().iter().find(|it| it["zero"] == true),
        None
    );
    node.sh("qemu-io -c 'write -P 7 1500M 1M' b.qcow2; qemu-img check b.qcow2");

    node.fails("snapshot export b x --base a --format raw", 2, "cannot hold only changes");
    node.fails("snapshot export b ./a.qcow2 --base a -y", 2, "is the overlay's backing file");
    node.fails("snapshot export b x --base nothing", 3, "does not exist");
    node.fails(
        &format!("snapshot export b x --base a --backing-file {}", "n".repeat(1024)),
        2,
        "1023 bytes",
    );
    assert!(!node.path("x").exists());
}
