//! The filesystem that an import makes, judged by e2fsprogs and by the kernel.

use tar::{Builder, Header};

use super::*;
use crate::kernel::share_kernel;
use crate::oci::import_and_mount;

fn node_with_tree() -> Node {
    let node = lone_node();
    node.sh("mkdir tree; seq 100000 >tree/file");
    node
}

#[test]
fn filesystem_has_the_room_to_grow_that_mke2fs_leaves() {
    let node = node_with_tree();
    for size in ["600M", "1153M", "20G"] {
        node.run(&format!("snapshot import tree s{size} --size {size}"));
        node.run(&format!("snapshot export s{size} out.raw -y"));
        node.sh(&format!("e2fsck -fn out.raw; rm -f peer.raw; mke2fs -q -t ext4 -E lazy_itable_init,lazy_journal_init peer.raw {size}"));
        let facts = |file| {
            node.sh(&format!("dumpe2fs -h {file} | grep -oE '64bit|resize_inode|^(Reserved GDT|Group descriptor size|Total journal blocks).*'"))
        };
        assert_eq!(facts("out.raw"), facts("peer.raw"), "{size}");
    }
    // Growing moves nothing, and a backup of the superblock is as good as the first.
    node.sh(
        "e2fsck -fy -b 32768 -B 4096 out.raw >log || ! grep -E 'Inode [0-9]|Clear|Relocate' log",
    );
    node.run("snapshot export s600M out.raw -y");
    node.sh("blocks() { debugfs -R 'blocks file' out.raw; }; blocks >before
        truncate -s 500G out.raw; resize2fs out.raw; e2fsck -fn out.raw; blocks | cmp - before
        debugfs -R 'cat file' out.raw | cmp - tree/file");
}

#[test]
fn empty_room_is_not_written() {
    let node = node_with_tree();
    // Two bitmaps for each of its 32,768 groups would be 256 MiB. The backups of the descriptors remain.
    let info = node.run("snapshot import tree huge --size 4T");
    assert!(info["size"] == 4u64 << 40 && info["used_bytes"].as_u64() < Some(64 << 20), "{info}");
    node.run("snapshot export huge out.raw");
    node.sh("e2fsck -fn out.raw; debugfs -R 'cat file' out.raw | cmp - tree/file");
    node.fails("snapshot import tree larger --size 5T", 2, "4 TiB");
}

#[test]
fn deep_indexes_and_extent_trees_are_read_and_changed_by_the_kernel() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    // Over 507 blocks of names need a second level, and so do over 1,360 extents.
    let name = |number| format!("many/{number:0>250}");
    let mut builder = Builder::new(Vec::new());
    for number in 0..9000 {
        let mut header = Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(0);
        builder.append_data(&mut header, name(number), &[][..]).unwrap();
    }
    fs::write(node.path("tree.tar"), builder.into_inner().unwrap()).unwrap();
    let comb = fs::File::create(node.path("comb")).unwrap();
    (0..1500).for_each(|part| comb.write_all_at(&noise(part, 100), part * 8192).unwrap());
    node.sh("yes | head -c 140M >long; tar -Srf tree.tar comb long");
    import_and_mount(&node, "tree.tar", "mnt");
    assert!((0..9000).all(|number| node.path("mnt").join(name(number)).exists()));
    node.sh("cmp comb mnt/comb; cmp long mnt/long; cd mnt; rm many/*77; truncate -s 5M comb
        for dir in $(seq 40); do mkdir $dir; seq 9999 >$dir/file; done; seq 500 | (cd many; xargs touch)");
    node.run("disk unmount mnt");
    node.sh(&format!("e2fsck -fn {}", node.device("mnt")));
}
