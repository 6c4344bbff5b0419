//! Whatever happens to the bytes of a node's files, it starts, and a read fails or is right.
#![no_main]

use mica_engine::{Block, Change, Source};
use mica_testkit::noise;
use mica_testkit::sim::{Faults, name, simulate};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    simulate(1, async |world| {
        let (mut node, data) = (world.node().await, noise(1, 5 * 4096));
        let disk = node.create("d", data.len() as u64).await;
        disk.write(Change::write(0, &noise(2, 4 * 4096))).await.unwrap();
        disk.write(Change::write(0, &data[..4096])).await.unwrap();
        disk.sync().await.unwrap();
        node.bucket.set_faults(Faults { down: true, ..Faults::default() });
        disk.write(Change::write(4096, &data[4096..])).await.unwrap();
        disk.sync_log().await.unwrap();
        let sandboxes = node.engine().sandboxes();
        sandboxes.snapshot(&name("d"), &name("s"), &Default::default(), false).await.unwrap();

        // The marks are spared: without them, rot in the log is a torn write.
        for &[file, high, low, bits] in bytes.as_chunks().0.iter().take(8) {
            let file = ["/log.", "state.0", "state.1", ".index", ".data"][usize::from(file) % 5];
            let at = usize::from(u16::from_be_bytes([high, low]));
            node.ssd.damage(file, |stored| {
                stored.get_mut(at).into_iter().for_each(|byte| *byte ^= bits)
            });
        }
        node.start().await;
        node.bucket.set_faults(Faults::default());
        let (source, (settings, options)) = (Source::Snapshot(name("s")), Default::default());
        let fork = node.engine().attach_ephemeral(&name("f"), &source, &settings, options).await;
        for disk in node.engine().disk(&name("d")).ok().flatten().into_iter().chain(fork) {
            assert!(disk.read(0, data.len()).await.ok().is_none_or(|found| found == data));
        }
    });
});
