//! Warming and pinning.

use mica_engine::{Error, WarmOptions, Warmth};
use mica_store::Subject;
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{MIB, assert_same, noise};

use crate::*;

async fn warm(node: &SimNode, snapshot: &str, pin: bool) -> Result<Warmth, Error> {
    node.engine()
        .warm(&Subject::snapshot(&name(snapshot)), WarmOptions { pin, profile: false }, &|_| ())
        .await
}

async fn scan(disk: &Disk, data: &[u8]) {
    for (mib, expected) in data.chunks(MIB).enumerate() {
        assert_same(&read(disk, mib * MIB, MIB).await, expected);
    }
}

#[test]
fn warming_goes_on_where_a_crash_stopped_it_and_then_no_read_needs_the_store() {
    simulate(1, async |world| {
        let (mut node, data) = (world.node().await, noise(1, 32 * MIB));
        import(&world.node().await, "s", &data, None).await;
        node.bucket.set_faults(link(2_000_000));
        assert!(tokio::time::timeout(seconds(10), warm(&node, "s", false)).await.is_err());
        node.start().await;
        downloads(&node);
        let warmth = warm(&node, "s", false).await.unwrap();
        assert!(warmth.cached_bytes == warmth.total_bytes && downloads(&node).1 < 18 * MIB);

        let disk = fork(&node, "s", "d", 4).await;
        node.bucket.set_faults(down());
        scan(&disk, &data).await;
        assert!(warm(&node, "s", false).await.is_err());
    });
}

#[test]
fn pin_outlasts_scans_and_restarts_until_it_is_lifted() {
    simulate(1, async |world| {
        let (hot, bulk, importer) = (noise(1, 8 * MIB), noise(2, 48 * MIB), world.node().await);
        import(&importer, "hot", &hot, None).await;
        import(&importer, "bulk", &bulk, None).await;
        let mut node =
            world.node_with(Options { cache_bytes: 16 << 20, ..Options::default() }).await;
        assert!(matches!(warm(&node, "bulk", true).await, Err(Error::NoRoom { .. })));
        warm(&node, "hot", true).await.unwrap();
        node.start().await;
        let disks = (fork(&node, "hot", "a", 0).await, fork(&node, "bulk", "b", 0).await);
        set(&disks.1, "seq-cutoff", "never").await;
        for is_pinned in [true, false] {
            scan(&disks.1, &bulk).await;
            tokio::time::sleep(seconds(1)).await;
            downloads(&node);
            scan(&disks.0, &hot).await;
            assert_eq!(downloads(&node).0 == 0, is_pinned);
            assert_eq!(
                node.engine().unpin(&Subject::snapshot(&name("hot"))).await.unwrap(),
                is_pinned
            );
        }
    });
}
