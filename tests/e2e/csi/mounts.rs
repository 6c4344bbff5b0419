//! Staging and publishing.

use std::time::{Duration, Instant};

use mica_testkit::real::{Fault, Proxy, S3Server};

use super::*;

fn mounted(id: &str, mode: Mode, mount: MountVolume) -> Claim {
    Claim::new(id, VolumeCapability { mount: Some(mount), ..VolumeCapability::filesystem(mode) })
}

#[test]
fn filesystem_is_published_with_its_options_and_leaves_nothing_behind() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let driver = Driver::start(&node);
    let options = MountVolume { mount_flags: vec!["noatime".into()], ..Default::default() };
    let claim = mounted("d", Mode::SingleNodeMultiWriter, options);
    driver.ok(claim.create(""));
    let stage = driver.assign(&claim);
    driver.fails(driver.publish(&claim, "d"), Code::FailedPrecondition, "not staged");
    driver.twice(stage.clone());
    driver.twice(driver.publish(&claim, "d"));
    driver.write(&claim, "kept");
    assert!(
        node.sh("findmnt -rno FSTYPE,OPTIONS pods/d").starts_with("ext4 rw,nosuid,nodev,noatime")
    );

    let read_only =
        |workload| NodePublishVolumeRequest { readonly: true, ..driver.publish(&claim, workload) };
    driver.twice(read_only("reader"));
    assert_eq!(node.sh("! touch pods/reader/new && cat pods/reader/file"), "kept");
    driver.fails(read_only("d"), Code::AlreadyExists, "other options");
    let alone = Claim::new("d", VolumeCapability::filesystem(Mode::SingleNodeSingleWriter));
    driver.fails(driver.publish(&alone, "third"), Code::FailedPrecondition, "single workload");
    let xfs = MountVolume { fs_type: "xfs".into(), ..Default::default() };
    for other in [
        mounted("d", Mode::SingleNodeWriter, xfs).capability,
        VolumeCapability::filesystem(Mode::MultiNodeReaderOnly),
        VolumeCapability::raw_block(Mode::SingleNodeWriter),
    ] {
        driver.fails(driver.assign(&Claim::new("d", other)), Code::AlreadyExists, "\"d\"");
    }

    // A second staging path must not get the bare folder, nor take the first one away.
    node.sh("mkdir second");
    let staging_target_path = node.path("second").display().to_string();
    let second =
        NodeStageVolumeRequest { staging_target_path: staging_target_path.clone(), ..stage };
    driver.fails(second, Code::FailedPrecondition, "only one path");
    let publish = NodePublishVolumeRequest {
        staging_target_path: staging_target_path.clone(),
        ..driver.publish(&claim, "third")
    };
    driver.fails(publish, Code::FailedPrecondition, "not staged");
    driver.ok(NodeUnstageVolumeRequest { volume_id: "d".into(), staging_target_path });

    let stats = driver.stats(&claim);
    let [bytes, inodes] = &stats.usage[..] else { panic!("{stats:?}") };
    assert!(bytes.available > 32 << 20 && bytes.total <= 64 << 20 && inodes.used > 1, "{stats:?}");
    assert!(!stats.volume_condition.unwrap().abnormal);
    driver.fails(delete("d"), Code::FailedPrecondition, "attached");
    driver.fails(driver.unstage(&claim), Code::FailedPrecondition, "still published");
    driver.fails(
        driver.unpublish(&Claim::filesystem("e"), "d"),
        Code::FailedPrecondition,
        "not this",
    );
    driver.twice(driver.unpublish(&claim, "reader"));
    driver.twice(driver.unpublish(&claim, "d"));
    driver.twice(driver.unstage(&claim));
    node.sh("rmdir pods staging/d");
    assert!(node.run("disk show d")["owner"].is_null());

    let volume_mount_group = "2000".into();
    let shared = mounted(
        "d",
        Mode::SingleNodeWriter,
        MountVolume { volume_mount_group, ..Default::default() },
    );
    driver.bring_up(&claim);
    node.sh("touch outside; mkdir -m 700 pods/d/dir; chmod 600 pods/d/file; ln -s $PWD/outside pods/d/dir/link");
    driver.take_down(&claim);
    driver.bring_up(&shared);
    let modes = node.sh("stat -c %g:%a pods/d pods/d/dir pods/d/file; stat -c %g outside");
    assert_eq!(modes, "2000:2775\n2000:2770\n2000:660\n0");
    assert_eq!(driver.read(&shared), "kept");
}

#[test]
fn volume_with_data_is_never_formatted_and_a_failed_stage_lets_go_of_it() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let (driver, claim) = (Driver::start(&node), Claim::filesystem("d"));
    driver.ok(claim.create(""));
    node.attach("d").write(40 << 20, b"precious");
    node.run("disk detach d");
    driver.fails(driver.assign(&claim), Code::FailedPrecondition, "formats only a new disk");
    assert!(node.run("disk show d")["owner"].is_null());
    assert_eq!(node.attach("d").read(40 << 20, 8), b"precious");

    node.device("scratch --create --size 64M --ephemeral");
    let scratch = Claim::filesystem("scratch");
    driver.fails(driver.assign(&scratch), Code::FailedPrecondition, "ephemeral");
    driver.ok(driver.unstage(&scratch));
    assert_eq!(node.status_of("scratch")["state"], "attached");
}

#[test]
fn volume_on_another_node_is_snapshotted_cloned_grown_and_then_read_by_both() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (controller, worker) = (Driver::start(&first), Driver::start(&second));
    let [claim, restored, clone] = ["d", "restored", "clone"].map(Claim::filesystem);
    assert_eq!(controller.ok(claim.create("fs=xfs")).volume.unwrap().capacity_bytes, 300 << 20);
    worker.bring_up(&claim);
    second.sh("echo old >pods/d/file");
    controller.ok(snapshot("d", "s"));
    second.sh("echo new >pods/d/file");
    controller.twice(from_volume(&clone, "d"));
    controller.fails(delete("d"), Code::FailedPrecondition, "attached on node");

    let (volume_id, capacity_range) = (claim.id.clone(), mebibytes(1000));
    controller.twice(ControllerExpandVolumeRequest { volume_id, capacity_range });
    if crate::kernel::devices_grow_in_use() {
        let volume_path = worker.staging(&claim);
        let expand =
            NodeExpandVolumeRequest { volume_id: "d".into(), volume_path, capacity_range: None };
        assert_eq!(worker.twice(expand).capacity_bytes, 1000 << 20);
        assert!(worker.stats(&claim).usage[0].total > 900 << 20);
    }
    worker.take_down(&claim);
    controller.ok(delete("d"));
    controller.ok(from_snapshot(&restored, "s"));
    controller.bring_up(&restored);
    assert_eq!(controller.read(&restored), "old");

    // A freeze leaves records in the log of XFS, which a reader cannot replay.
    let options = MountVolume { mount_flags: vec!["norecovery".into()], ..Default::default() };
    let reader = mounted("clone", Mode::MultiNodeReaderOnly, options);
    for driver in [&controller, &worker] {
        driver.bring_up(&reader);
        assert_eq!(driver.node.sh("! touch pods/clone/new && cat pods/clone/file"), "new");
    }
    worker.take_down(&reader);
    assert!(second.status_of("clone").is_null());
}

#[test]
fn unstage_fails_until_the_store_has_every_write() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = (pair(&proxy.access).0, node(&server.access()));
    let (driver, claim) = (Driver::start(&node), Claim::filesystem("d"));
    driver.ok(claim.create(""));
    driver.bring_up(&claim);
    driver.write(&claim, "kept");
    driver.ok(driver.unpublish(&claim, "d"));

    proxy.set(Fault::Refuse("PUT", 403));
    assert!(driver.call(driver.unstage(&claim)).is_err());
    assert_ne!(node.status_of("d")["unsaved_bytes"], 0);
    proxy.set(Fault::Hang);
    // One call waits for the store, and the other is told to come back later. Neither may succeed.
    std::thread::scope(|scope| {
        let calls = [(); 2].map(|()| scope.spawn(|| driver.call(driver.unstage(&claim))));
        wait_until("one call ends", || calls.iter().any(|it| it.is_finished()));
        let ended = calls.into_iter().find(|it| it.is_finished()).unwrap().join().unwrap();
        proxy.set(Fault::None);
        assert!(ended.is_err());
    });
    wait_until("the volume is unstaged", || driver.call(driver.unstage(&claim)).is_ok());
    let next = Driver::start(&other);
    next.bring_up(&claim);
    assert_eq!(next.read(&claim), "kept");
}

#[test]
fn volume_whose_device_has_died_is_reported_and_staged_again() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let (driver, claim) = (Driver::start(&node), Claim::filesystem("d"));
    driver.ok(claim.create(""));
    // Unlike a ublk device, a loop device does not outlive both the daemon and its keeper.
    node.device("d --frontend loop");
    driver.bring_up(&claim);
    driver.write(&claim, "kept");
    kill_with_keeper(&node);
    assert!(driver.stats(&claim).volume_condition.unwrap().abnormal);
    driver.fails(driver.publish(&claim, "other"), Code::FailedPrecondition, "not staged");
    driver.bring_up(&claim);
    assert_eq!(driver.read(&claim), "kept");
    driver.take_down(&claim);
}

/// Kills the driver at a random moment of the call, and then repeats the call until it is through.
fn interrupted<R: Call + Clone>(
    driver: &mut Driver,
    dice: &mut fastrand::Rng,
    longest: &mut Duration,
    request: R,
) {
    let (client, first) = (driver.client.clone(), request.clone());
    let caller = std::thread::spawn(move || drop(block_on(client.call(first))));
    std::thread::sleep(longest.mul_f64(dice.f64()));
    driver.restart();
    caller.join().unwrap();
    let began = Instant::now();
    // The daemon may still be at the first one. An orchestrator tries again then.
    wait_until("the repeat succeeds", || driver.call(request.clone()).is_ok());
    *longest = began.elapsed().max(*longest);
}

#[test]
fn every_call_survives_a_kill_of_the_driver() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let (mut driver, mut dice) = (Driver::start(&node), fastrand::Rng::with_seed(1));
    // How long each call has taken. The kills are spread over that time.
    let mut times = [Duration::ZERO; 7];
    let mut source: Option<String> = None;
    for round in 0..mica_testkit::real::measure::setting("ROUNDS", 4) {
        let [create, stage, publish, snap, unpublish, unstage, remove] = &mut times;
        let (claim, name) = (Claim::filesystem(&format!("d{round}")), format!("s{round}"));
        let request = source.as_ref().map_or(claim.create(""), |it| from_snapshot(&claim, it));
        interrupted(&mut driver, &mut dice, create, request);
        let request = driver.assign(&claim);
        interrupted(&mut driver, &mut dice, stage, request);
        let request = driver.publish(&claim, &claim.id);
        interrupted(&mut driver, &mut dice, publish, request);
        source.iter().for_each(|written| assert_eq!(driver.read(&claim), *written));
        driver.write(&claim, &name);
        interrupted(&mut driver, &mut dice, snap, snapshot(&claim.id, &name));
        let request = driver.unpublish(&claim, &claim.id);
        interrupted(&mut driver, &mut dice, unpublish, request);
        let request = driver.unstage(&claim);
        interrupted(&mut driver, &mut dice, unstage, request);
        interrupted(&mut driver, &mut dice, remove, delete(&claim.id));
        node.sh("rmdir pods staging/*");
        assert!(names_of_disks(&node).is_empty());
        source = Some(name);
    }
}
