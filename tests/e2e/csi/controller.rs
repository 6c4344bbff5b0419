//! The calls that need no mount.

use super::*;

#[test]
fn create_is_repeatable_and_refuses_what_it_cannot_make() {
    let node = lone_node();
    let (driver, claim) = (Driver::start(&node), Claim::filesystem("data"));
    let parameters = "Mirror=true iops=500 label.team=db csi.storage.k8s.io/pvc/name=data";
    let volume = driver.twice(claim.create(parameters)).volume.unwrap();
    assert_eq!((volume.volume_id.as_str(), volume.capacity_bytes), ("data", 64 << 20));
    let shown = node.run("disk show data");
    assert_eq!([&shown["settings"]["mirror"], &shown["labels"]["team"]], ["true", "db"]);

    let larger = CreateVolumeRequest { capacity_range: mebibytes(65), ..claim.create(parameters) };
    node.run("disk create by-hand --size 64M");
    for taken in [larger, claim.create("iops=500"), Claim::filesystem("by-hand").create("")] {
        driver.fails(taken, Code::AlreadyExists, "Choose another name");
    }

    let new = Claim::filesystem("new");
    let with = |mode| Claim::new("new", VolumeCapability::filesystem(mode)).create("");
    for (request, words) in [
        (new.create("miror=true"), "\"miror\""),
        (new.create("iops=many"), "\"iops\""),
        (new.create("failover=always"), "\"failover\""),
        (new.create("owner=postgres"), "\"owner\""),
        (new.create("fs=zfs"), "\"zfs\""),
        (Claim::filesystem("").create(""), "name"),
        (CreateVolumeRequest { volume_capabilities: vec![], ..new.create("") }, "capabilities"),
        (with(Mode::MultiNodeMultiWriter), "corrupted"),
        (with(Mode::MultiNodeSingleWriter), "clone"),
    ] {
        driver.fails(request, Code::InvalidArgument, words);
    }
    let huge = CreateVolumeRequest { capacity_range: mebibytes(65 << 20), ..new.create("") };
    driver.fails(huge, Code::OutOfRange, "64 TiB");
    let capacity_range = Some(CapacityRange { required_bytes: 0, limit_bytes: 1 << 20 });
    let small = CreateVolumeRequest { capacity_range, ..from_volume(&new, "data") };
    driver.fails(small, Code::OutOfRange, "its source");
    driver.fails(from_snapshot(&new, "nothing"), Code::NotFound, "nothing");
    driver.fails(from_volume(&new, "no such thing"), Code::NotFound, "no such thing");
    assert_eq!(names_of_disks(&node), ["by-hand", "data"]);

    let odd = Claim::filesystem(&format!("db[0] {}", "é".repeat(60)));
    let id = driver.twice(odd.create("")).volume.unwrap().volume_id;
    assert!(id.starts_with("db-0-"), "{id}");
    node.run("disk set data protect=true");
    driver.fails(delete("data"), Code::FailedPrecondition, "protected");
    for id in [&id, "nothing", "not a name"] {
        driver.twice(delete(id));
    }
    assert_eq!(names_of_disks(&node), ["by-hand", "data"]);
}

#[test]
fn volumes_are_listed_checked_grown_and_modified() {
    let node = lone_node();
    let driver = Driver::start(&node);
    for id in ["a", "b", "c"] {
        driver.ok(Claim::filesystem(id).create("fs=ext4"));
    }
    node.attach("b-local --create --size 1M --ephemeral");
    let list = |token: &str| ListVolumesRequest { max_entries: 2, starting_token: token.into() };
    let ids = |page: &ListVolumesResponse| -> Vec<_> {
        page.entries.iter().map(|it| it.volume.clone().unwrap().volume_id).collect()
    };
    let first = driver.ok(list(""));
    let last = driver.ok(list(&first.next_token));
    assert_eq!([ids(&first), ids(&last)], [&["a", "b"][..], &["c"]]);
    assert_eq!(last.next_token, "");
    driver.fails(list("2"), Code::Aborted, "token");

    let validate = |mode| ValidateVolumeCapabilitiesRequest {
        volume_id: "a".into(),
        volume_capabilities: vec![VolumeCapability::filesystem(mode)],
        ..Default::default()
    };
    assert!(driver.ok(validate(Mode::MultiNodeReaderOnly)).confirmed.is_some());
    assert!(driver.ok(validate(Mode::MultiNodeMultiWriter)).confirmed.is_none());
    let publish = ControllerPublishVolumeRequest {
        volume_id: "a".into(),
        node_id: "elsewhere".into(),
        volume_capability: Some(VolumeCapability::raw_block(Mode::SingleNodeWriter)),
        ..Default::default()
    };
    driver.fails(publish, Code::NotFound, "elsewhere");

    let expand = |size| ControllerExpandVolumeRequest {
        volume_id: "a".into(),
        capacity_range: mebibytes(size),
    };
    assert_eq!([100, 80].map(|size| driver.twice(expand(size)).capacity_bytes), [100 << 20; 2]);
    let found = driver.ok(ControllerGetVolumeRequest { volume_id: "a".into() });
    assert_eq!(found.volume.unwrap().capacity_bytes, 100 << 20);

    let modify = |id: &str, pairs| ControllerModifyVolumeRequest {
        volume_id: id.into(),
        mutable_parameters: map(pairs),
    };
    driver.twice(modify("a", "iops=100 failover=last-commit"));
    driver.fails(modify("a", "iops=200 speed=high"), Code::InvalidArgument, "\"speed\"");
    driver.fails(modify("a", "fs=xfs"), Code::InvalidArgument, "\"fs\"");
    driver.fails(modify("nothing", "iops=1"), Code::NotFound, "nothing");
    let shown = node.run("disk show a");
    assert_eq!(
        [&shown["settings"]["iops"], &shown["labels"]["csi.failover"]],
        ["100", "last-commit"]
    );
}

#[test]
fn snapshots_are_repeatable_listed_and_outlive_their_volume() {
    let node = lone_node();
    let driver = Driver::start(&node);
    for id in ["a", "b"] {
        driver.ok(Claim::filesystem(id).create(""));
    }
    let taken = driver.twice(snapshot("a", "s1")).snapshot.unwrap();
    assert!(taken.ready_to_use && taken.creation_time.clone().unwrap().seconds > 1_700_000_000);
    assert_eq!((taken.source_volume_id.as_str(), taken.size_bytes), ("a", 64 << 20));
    driver.fails(snapshot("b", "s1"), Code::AlreadyExists, "s1");
    driver.fails(snapshot("nothing", "s2"), Code::NotFound, "nothing");
    let unknown = CreateSnapshotRequest { parameters: map("tier=cold"), ..snapshot("b", "s2") };
    driver.fails(unknown, Code::InvalidArgument, "\"tier\"");
    driver.ok(snapshot("b", "s2"));
    node.run("snapshot create a s3");

    driver.ok(delete("a"));
    assert_eq!(driver.ok(snapshot("a", "s1")).snapshot, Some(taken));
    let list = |starting_token| {
        let source_volume_id = "a".into();
        let request =
            ListSnapshotsRequest { source_volume_id, starting_token, ..Default::default() };
        let page = driver.ok(ListSnapshotsRequest { max_entries: 1, ..request });
        (page.entries[0].snapshot.clone().unwrap().snapshot_id, page.next_token)
    };
    let (first, token) = list(String::new());
    assert_eq!((first, list(token)), ("s1".into(), ("s3".into(), String::new())));

    let restore = from_snapshot(&Claim::filesystem("c"), "s1");
    let restored = driver.ok(restore.clone());
    driver.twice(DeleteSnapshotRequest { snapshot_id: "s1".into() });
    driver.fails(GetSnapshotRequest { snapshot_id: "s1".into() }, Code::NotFound, "s1");
    assert_eq!(driver.ok(restore), restored);
}
