//! Group snapshots, and changed blocks.

use mica_testkit::{KIB, noise};

use super::*;

#[test]
fn group_snapshot_is_whole_or_taken_again() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (controller, worker) = (Driver::start(&first), Driver::start(&second));
    let claims = ["data", "wal"].map(Claim::filesystem);
    for claim in &claims {
        controller.ok(claim.create(""));
        worker.bring_up(claim);
        worker.write(claim, "old");
    }
    let create = |volumes: &[&str]| CreateVolumeGroupSnapshotRequest {
        name: "nightly backup".into(),
        source_volume_ids: volumes.iter().map(|it| it.to_string()).collect(),
        parameters: map("label.team=db"),
    };
    controller.fails(create(&["data", "nothing"]), Code::NotFound, "nothing");
    let group = controller.twice(create(&["data", "wal"])).group_snapshot.unwrap();
    controller.fails(create(&["data"]), Code::AlreadyExists, "these volumes");
    let ids: Vec<_> = group.snapshots.iter().map(|it| it.snapshot_id.clone()).collect();
    let get = |ids: &[String]| GetVolumeGroupSnapshotRequest {
        group_snapshot_id: group.group_snapshot_id.clone(),
        snapshot_ids: ids.into(),
    };
    assert!(group.ready_to_use);
    assert_eq!(controller.ok(get(&ids)).group_snapshot.as_ref(), Some(&group));
    controller.fails(get(&ids[..1]), Code::InvalidArgument, "snapshot_ids");
    let member = DeleteSnapshotRequest { snapshot_id: ids[0].clone() };
    controller.fails(member, Code::InvalidArgument, "part of the group");

    // This is what a daemon leaves that is killed between two members.
    first.run(&format!("snapshot delete {} --yes", ids[0]));
    controller.fails(get(&ids), Code::NotFound, "no group snapshot");
    claims.iter().for_each(|claim| worker.write(claim, &claim.id));
    let again = controller.ok(create(&["wal", "data"])).group_snapshot.unwrap();
    assert_eq!(again.snapshots.len(), 2);
    for snapshot in &again.snapshots {
        let restored = Claim::filesystem(&format!("restored-{}", snapshot.source_volume_id));
        controller.ok(from_snapshot(&restored, &snapshot.snapshot_id));
        controller.bring_up(&restored);
        assert_eq!(controller.read(&restored), snapshot.source_volume_id);
    }

    let group_snapshot_id = group.group_snapshot_id.clone();
    controller.twice(DeleteVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids: ids });
    assert_eq!(first.run("snapshot ls"), serde_json::json!([]));
}

#[test]
fn allocated_and_changed_blocks_are_streamed_from_any_offset() {
    const STEP: i64 = 1 << 20;
    const LENGTH: i64 = 64 << 10;
    let node = lone_node();
    let driver = Driver::start(&node);
    driver.ok(Claim::filesystem("d").create(""));
    let mut guest = node.attach("d");
    for (name, places) in [("a", &[1, 2, 3][..]), ("b", &[2, 5])] {
        for place in places {
            guest.write(
                (place * STEP) as u64,
                &noise(*place as u64 + places.len() as u64 * 8, 64 * KIB),
            );
        }
        driver.ok(snapshot("d", name));
    }
    let ranges = |pages: Vec<MetadataPage>| -> Vec<Vec<_>> {
        assert!(pages.iter().all(|it| it.volume_capacity_bytes == 64 << 20));
        let range = |it: &BlockMetadata| (it.byte_offset, it.size_bytes);
        pages.iter().map(|page| page.block_metadata.iter().map(range).collect()).collect()
    };
    let allocated = |id: &str, starting_offset, max_results| {
        let request =
            GetMetadataAllocatedRequest { snapshot_id: id.into(), starting_offset, max_results };
        block_on(driver.client.collect(request)).map(ranges).map_err(|it| it.code())
    };
    let at = |place: i64| (place * STEP, LENGTH);
    assert_eq!(allocated("a", 0, 2), Ok(vec![vec![at(1), at(2)], vec![at(3)]]));
    assert_eq!(allocated("b", 3 * STEP - 1, 0), Ok(vec![vec![at(3), at(5)]]));
    assert_eq!(allocated("b", 64 * STEP, 0), Ok(vec![vec![]]));
    for offset in [-1, 64 * STEP + 1, i64::MAX] {
        assert_eq!(allocated("a", offset, 0), Err(Code::OutOfRange));
    }
    assert_eq!(allocated("nothing", 0, 0), Err(Code::NotFound));
    let (base_snapshot_id, target_snapshot_id) = ("a".into(), "b".into());
    let delta =
        GetMetadataDeltaRequest { base_snapshot_id, target_snapshot_id, ..Default::default() };
    assert_eq!(ranges(block_on(driver.client.collect(delta)).unwrap()), [[at(2), at(5)]]);
}
