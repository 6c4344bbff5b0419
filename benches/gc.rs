//! The daemon's peak memory while GC deletes a folder store's worth of garbage.
//!
//! `cargo bench --bench gc`. The store is in memory, under `/dev/shm`.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::fs;
use std::time::Instant;

use mica_format::ObjectId;
use mica_format::frame::Codec;
use mica_testkit::real::{Node, StoreAccess};

fn main() {
    println!("| objects | peak memory | seconds |\n|--:|--:|--:|");
    for objects in [100_000u64, 1_000_000] {
        let store = tempfile::tempdir_in("/dev/shm").unwrap();
        let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::folder(store.path()));
        node.run("store init");
        (0..256).for_each(|byte| {
            fs::create_dir_all(store.path().join(format!("chunks/{byte:02x}"))).unwrap()
        });
        for number in 0..objects {
            let chunk = ObjectId::Chunk(Codec::default().hash(&number.to_le_bytes()));
            fs::File::create(store.path().join(chunk.key())).unwrap();
        }
        let began = Instant::now();
        assert_eq!(node.run("gc --grace 0")["deleted_objects"], objects);
        println!(
            "| {objects} | {} MiB | {} |",
            node.peak_memory_bytes() >> 20,
            began.elapsed().as_secs()
        );
    }
}
