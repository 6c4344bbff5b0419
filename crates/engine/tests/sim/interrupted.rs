//! Operations that are cut short leave nothing held.

use mica_engine::{Engine, Result};
use mica_testkit::sim::simulate;
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::*;

const OPERATIONS: [&str; 9] =
    ["resize", "rollback", "delete", "undelete", "snapshot", "import", "gc", "attach", "force"];

async fn run(engine: &Engine, operation: &str) -> Result<()> {
    let (d, new) = (name("d"), name("new"));
    match operation {
        "resize" => engine.edit_disk(&d, Edit::Resize(2 * MIB as u64)).await,
        "rollback" => engine.roll_back(&d, &Source::Snapshot(name("s"))).await.map(drop),
        "delete" => engine.delete(&Subject::disk(&d)).await,
        "undelete" => engine.undelete(&name("gone")).await.map(drop),
        "snapshot" => engine.create_snapshot(&d, &new, false).await.map(drop),
        "import" => engine.import(&new, None).await?.finish(MIB as u64).await.map(drop),
        "gc" => engine.collect(GcOptions { keep: None, ..EAGER }).await.map(drop),
        _ => {
            let options = AttachOptions { force: operation == "force", ..Default::default() };
            engine.attach(&d, options).await.map(drop)
        }
    }
}

/// Cuts `operation` short after `millis`. Returns whether it got through by then.
async fn interrupt(world: World, operation: &str, millis: u64) -> bool {
    let (mut node, other, bytes) = (world.node().await, world.node().await, noise(1, MIB));
    for disk in ["d", "gone"] {
        stored_disk(&world, disk, &bytes).await;
    }
    other.engine().create_snapshot(&name("d"), &name("s"), false).await.unwrap();
    other.engine().delete(&Subject::disk(&name("gone"))).await.unwrap();
    if operation == "force" {
        world.node().await.attach("d").await;
    }
    node.bucket.set_faults(link(0));
    let engine = node.engine().clone();
    let got_through = timeout(Duration::from_millis(millis), run(&engine, operation)).await.is_ok();
    drop(engine);
    if millis.is_multiple_of(2) {
        node.cut_power();
    }
    node.kill();
    node.bucket.set_faults(down());
    node.start().await;
    sleep(seconds(30)).await;
    node.bucket.set_faults(Faults::default());
    sleep(seconds(10)).await;
    assert_eq!(node.engine().interrupted_operations(), []);
    for disk in node.engine().disks() {
        disk.detach(false).await.unwrap();
    }

    let (store, context) = (world.store(), format!("{operation} after {millis} ms"));
    for subject in store.all_subjects().await.unwrap() {
        let holds: Vec<_> = store.listing(&subject).await.unwrap().holds().collect();
        // The owner from before stays if the takeover had not been committed.
        let has_old_owner = operation == "force" && holds.iter().any(|hold| hold.epoch == 3);
        assert!(holds.is_empty() || has_old_owner, "{context}: {subject} has {holds:?}");
    }
    assert_eq!(world.bucket.keys("gc/runs/"), [""; 0], "{context}");
    for disk in ["d", "gone"] {
        let _ = other.engine().undelete(&name(disk)).await;
        assert_same(&read(&*committed(&world, disk).await, 0, MIB).await, &bytes);
    }
    got_through
}

#[test]
fn next_daemon_releases_what_a_killed_one_held() {
    for operation in OPERATIONS {
        let mut instants = (0..).step_by(25);
        instants.find(|&ms| simulate(1, async |world| interrupt(world, operation, ms).await));
    }
}

#[test]
fn operation_that_loses_the_store_is_listed_and_released_when_that_is_back() {
    simulate(1, async |world| {
        let (node, snapshot) = (world.node().await, Subject::snapshot(&name("s")));
        node.bucket.set_faults(down());
        assert!(node.engine().import(&snapshot.name, None).await.is_err());
        assert_eq!(node.engine().interrupted_operations(), [], "it has claimed nothing");

        node.bucket.set_faults(Faults::default());
        let unfinished = node.engine().import(&snapshot.name, None).await.unwrap();
        node.bucket.set_faults(down());
        unfinished.abandon(()).await;
        sleep(seconds(60)).await;
        assert_eq!(node.engine().interrupted_operations(), [Some(snapshot)]);
        node.bucket.set_faults(Faults::default());
        node.engine().await_interrupted_operations(seconds(60)).await;
        import(&world.node().await, "s", &noise(1, MIB), None).await;
    });
}
