//! Importing what `qemu-img` makes.

use mica_testkit::{MIB, noise};

use crate::images::assert_imports_as;
use crate::*;

/// With data that compresses, data that does not, holes, and an end within a cluster.
fn node_with_raw_image() -> Node {
    let node = lone_node();
    std::fs::write(node.path("image"), noise(1, 3 * MIB / 2)).unwrap();
    node.sh("seq 400000 | dd of=image bs=1k seek=5001 conv=notrunc; truncate -s 70M image; seq 9999 | head -c 1536 >>image");
    node
}

#[test]
fn every_kind_of_qcow2_gives_the_bytes_that_qemu_sees() {
    let node = node_with_raw_image();
    let kinds = [
        "",
        "-c",
        "-c -o compression_type=zstd",
        "-c -o compat=0.10,cluster_size=512",
        "-c -o cluster_size=2M,compression_type=zstd",
        "-o extended_l2=on,cluster_size=128k",
        "-o preallocation=metadata",
    ];
    for (number, options) in kinds.iter().enumerate() {
        // Its name says nothing, and an old state of it is kept inside.
        node.sh(&format!(
            "qemu-img convert -f raw -O qcow2 {options} image disk.raw; qemu-img snapshot -c old disk.raw
            qemu-io -f qcow2 -c 'write -z 64k 256k' -c 'write -P 7 40M 4k' -c 'discard 1M 128k' disk.raw"
        ));
        node.run(&format!("snapshot import disk.raw s{number}"));
        node.run(&format!("snapshot export s{number} out -y"));
        node.sh("qemu-img convert -f qcow2 -O raw disk.raw expected; cmp out expected");
    }
    let mut piped = node.command("snapshot import - piped");
    let mut cat = Command::new("cat")
        .arg(node.path("disk.raw"))
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    mica_testkit::real::run(piped.stdin(cat.stdout.take().unwrap()));
    cat.wait().unwrap();
    node.run("snapshot export piped out -y");
    node.sh("cmp out expected");
}

#[test]
fn last_cluster_may_be_short_but_not_missing() {
    let node = lone_node();
    for options in ["", "-o extended_l2=on"] {
        node.sh(&format!(
            "qemu-img create -f qcow2 {options} image 4M; qemu-io -c 'write -P 7 1M 128k' image
            truncate -s -40000 image; qemu-img convert image expected"
        ));
        assert!(assert_imports_as(&node, "image", "expected").contains("40000 bytes before"));
        node.sh("truncate -s -25536 image");
        node.fails("snapshot import image s", 1, "cut short");
    }
}

#[test]
fn other_files_and_formats_are_refused_with_the_command_that_converts_them() {
    let node = node_with_raw_image();
    let refused = [
        ("qemu-img create -f qcow2 -F raw -b image source", "has a backing file"),
        ("qemu-img create -f qcow2 -o data_file=data source 1M", "in another file"),
        ("qemu-img convert -O vmdk image source", "qemu-img convert -O raw source"),
        ("qemu-img convert -O vhdx image source", "vhdx format"),
        ("qemu-img convert -O vdi image source", "vdi format"),
        ("head -c 1M image | lzma -0 >source", "xz -dc source"),
    ];
    for (make, words) in refused {
        node.sh(&format!("rm -f source; {make}"));
        node.fails("snapshot import source s", 2, words);
    }
    assert_eq!(node.run("snapshot import source s --raw")["name"], "s");
}

#[test]
fn damaged_qcow2_is_an_error_or_an_image_and_never_a_panic() {
    let node = node_with_raw_image();
    node.sh("qemu-img convert -c -f raw -O qcow2 -o cluster_size=4k image sound; head -c 1M sound >short");
    node.fails("snapshot import short s", 1, "damaged or cut short");
    assert_eq!(node.run("snapshot ls"), serde_json::json!([]));
    let (sound, mut dice) =
        (std::fs::read(node.path("sound")).unwrap(), fastrand::Rng::with_seed(1));
    for number in 0..60 {
        let mut bytes = sound.clone();
        // In the header, or at the start of one of the first tables.
        let at = if number % 2 == 0 {
            dice.usize(4..105)
        } else {
            dice.usize(3..5) * 4096 + dice.usize(..32)
        };
        bytes[at] = dice.u8(..);
        std::fs::write(node.path("damaged"), bytes).unwrap();
        let outcome = node.try_run(&format!("snapshot import damaged s{number}"));
        assert!(
            matches!(outcome.code, Some(0..=2)) && !outcome.stderr.contains("panicked"),
            "{outcome:?}"
        );
    }
}
