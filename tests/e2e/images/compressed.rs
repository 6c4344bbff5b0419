//! Compressed sources.

use super::*;

const COMPRESSORS: [&str; 4] = ["gzip -1", "xz -0", "bzip2 -1", "zstd -1"];

#[test]
fn compressed_disk_gives_the_disk() {
    let node = node_with_disk();
    for compress in COMPRESSORS {
        // Parallel compressors write several streams in a row.
        node.sh(&format!(
            "(head -c 1M disk.raw | {compress}; tail -c +1048577 disk.raw | {compress}) >packed"
        ));
        assert_imports_as(&node, "packed", "disk.raw");
    }
    node.sh(
        "qemu-img convert -O qcow2 disk.raw disk.qcow2; zstd -q disk.qcow2; gzip -1 disk.qcow2.zst",
    );
    assert_imports_as(&node, "disk.qcow2.zst.gz", "disk.raw");
    node.sh("pzstd -q -1 disk.raw; cp disk.raw.zst padded; truncate -s %512 padded");
    assert_imports_as(&node, "disk.raw.zst", "disk.raw");
    assert_imports_as(&node, "disk.raw.zst --raw", "padded");
    node.fails("snapshot import disk.raw.zst s --size 1M", 2, "--size");
    node.sh("cat disk.raw.zst | zstd | zstd | zstd | zstd >deep");
    node.fails("snapshot import deep s", 2, "more than 4 times");
}

#[test]
fn cut_or_damaged_compressed_file_is_never_a_shorter_disk() {
    let node = node_with_disk();
    node.sh("mkdir tree; seq 9999 >tree/file; tar cf tree.tar tree");
    for (compress, source) in COMPRESSORS.iter().flat_map(|it| [(it, "disk.raw"), (it, "tree.tar")])
    {
        node.sh(&format!("{compress} <{source} >packed"));
        let sound = fs::read(node.path("packed")).unwrap();
        let len = sound.len();
        let flipped = |at: usize| [&sound[..at], &[!sound[at]], &sound[at + 1..]].concat();
        let cut = [2, 12, len / 2, len - 8, len - 4, len - 1].map(|len| sound[..len].to_vec());
        let others =
            [flipped(0), flipped(len / 2), flipped(len - 3), [&sound[..], b"junk"].concat()];
        for (number, bytes) in cut.into_iter().chain(others).enumerate() {
            fs::write(node.path("image.gz"), bytes).unwrap();
            let outcome = node.try_run("snapshot import image.gz s");
            let words =
                if number == 0 { "shorter than one sector" } else { "damaged or cut short" };
            assert!(outcome.stderr.contains(words), "{compress} {source} {number}: {outcome:?}");
        }
    }
    for (compress, len) in COMPRESSORS.iter().flat_map(|it| [(it, 1), (it, 12)]) {
        // The first stream is whole, and the second has only begun.
        node.sh(&format!("{compress} <tree/file >first; (cat first; head -c {len} first) >packed"));
        node.fails("snapshot import packed s", 1, "damaged or cut short");
    }
    assert_eq!(node.run("snapshot ls"), serde_json::json!([]));
}
