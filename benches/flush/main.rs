//! In a QEMU guest, fills write-back caches with random 4 KiB writes, and times their flush to a device
//! on which every write takes 1 s. Needs root, and `make-bcache` from bcache-tools.
//!
//! `cargo bench --bench flush [-- mica|bcache|dm-cache|dm-writecache...]`. A flush is given up after
//! `LIMIT` seconds, 400 by default.

use mica_testkit::real::Guest;

fn main() {
    let mut caches: Vec<_> =
        std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    if caches.is_empty() {
        caches.extend(["mica", "bcache", "dm-cache", "dm-writecache"].map(String::from));
    }
    let limit = std::env::var("LIMIT").unwrap_or("400".into());
    let (script, mica) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/benches/flush/one.sh"), env!("CARGO_BIN_EXE_mica"));
    println!("| device, written | cache | seconds | writes |\n|---|---|--:|--:|");
    for (size_mib, written_mib) in [(32, 32), (256, 64)] {
        for cache in &caches {
            // A cache that was given up on cannot be taken apart, so each gets a machine.
            let mut guest = Guest::on_host_files();
            guest.boot();
            let report = guest.sh(&format!(
                "LIMIT={limit} MICA='{mica}' bash '{script}' {cache} {size_mib} {written_mib}"
            ));
            println!(
                "| {size_mib} MiB, {written_mib} MiB | {cache} | {} |",
                report.lines().last().unwrap_or_default()
            );
        }
    }
}
