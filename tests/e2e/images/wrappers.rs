//! Disks with a footer or in an archive, and files that are no disks.

use super::*;

#[test]
fn fixed_vhd_loses_its_footer() {
    let node = node_with_disk();
    node.sh("qemu-img convert -O vpc -o subformat=fixed,force_size disk.raw exact.vhd
        qemu-img convert -O vpc -o subformat=fixed disk.raw rounded.vhd; qemu-img convert -f vpc rounded.vhd rounded.raw
        head -c -1 exact.vhd >old.vhd; gzip -1k exact.vhd; tail -c +513 exact.vhd >beheaded.vhd
        qemu-img convert -O vpc disk.raw dynamic.vhd");
    for source in ["exact.vhd", "old.vhd", "exact.vhd.gz"] {
        assert_imports_as(&node, source, "disk.raw");
    }
    assert_imports_as(&node, "rounded.vhd", "rounded.raw");
    assert_imports_as(&node, "exact.vhd --raw", "exact.vhd");
    node.fails("snapshot import beheaded.vhd s", 1, "VHD footer");
    node.fails("snapshot import dynamic.vhd s", 2, "qemu-img convert");
}

#[test]
fn archive_around_a_disk_gives_the_disk_or_says_how_to_get_it() {
    let node = node_with_disk();
    node.sh("tar cf cloud.tar disk.raw; tar --format=oldgnu -Sczf sparse.tar.gz disk.raw
        mkdir box; qemu-img convert -O qcow2 disk.raw box/drive; echo '{}' >box/metadata.json; tar cf box.tar ./box
        qemu-img convert -O vmdk -o subformat=streamOptimized disk.raw vm.vmdk; echo '<Envelope/>' >vm.ovf
        tar cf vm.ova vm.ovf vm.vmdk; cp disk.raw second.img; tar cf two.tar disk.raw second.img");
    assert_imports_as(&node, "cloud.tar", "disk.raw");
    assert_imports_as(&node, "sparse.tar.gz", "disk.raw");
    assert!(assert_imports_as(&node, "box.tar", "disk.raw").contains("metadata.json"));
    let advice = node.fails("snapshot import vm.ova s", 2, "tar xf vm.ova");
    assert!(advice.contains("qemu-img convert -O raw vm.vmdk"), "{advice}");
    node.fails("snapshot import two.tar s", 2, "second.img");

    // A tree that merely contains a disk stays a tree.
    node.sh("mkdir -p tree/etc; cp disk.raw tree; tar cf tree.tar -C tree .");
    assert!(import_filesystem(&node, "tree.tar").contains(r#"holds "disk.raw" as a file"#));
    node.sh("debugfs -R 'cat disk.raw' out.raw | cmp - disk.raw");
}

#[test]
fn what_is_plainly_no_disk_needs_raw() {
    let node = node_with_disk();
    let refused = [
        ("echo disk.raw | cpio -o -H newc", "cpio format"),
        ("echo disk.raw | cpio -o -H odc", "cpio format"),
        ("echo disk.raw | cpio -o -H bin", "cpio format"),
        ("echo disk.raw | cpio -o -H crc | gzip -1", "cpio format"),
        ("cat /bin/sh", "a program"),
        ("echo '<!DOCTYPE html><title>Not Found</title>'; seq 999", "a web page"),
        ("echo '{\"error\": 404}'", "a JSON document"),
        ("echo '-- Größen'; seq 99999", "a text file"),
        ("echo Not Found", "shorter than one sector"),
        ("cat disk.raw; printf 'koly\\0\\0\\0\\4'; head -c 504 /dev/zero", "dmg format"),
    ];
    for (make, words) in refused {
        node.sh(&format!("({make}) >source"));
        assert!(node.fails("snapshot import source s", 2, words).contains("--raw"));
    }
    assert_imports_as(&node, "source --raw", "source");
}
