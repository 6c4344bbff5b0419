//! `/dev/mica/NAME`.

use std::process::Stdio;
use std::time::Duration;

use mica_testkit::real::{Process, wait_until};
use mica_testkit::{MIB, assert_same, noise};

use super::*;

#[test]
fn device_writes_discards_and_zeroes_and_is_gone_after_a_detach() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    let attached = first.run("disk attach basics --create --size 8M");
    let device = attached["path"].as_str().unwrap();
    assert!(device.starts_with("/dev/mica/basics"));
    assert_eq!(attached["frontend"], if has_ublk() { "ublk" } else { "loop" });
    assert_eq!(attached["reason"].is_null(), has_ublk());

    let mut data = noise(1, 8 * MIB);
    fs::write(first.path("data"), &data).unwrap();
    first.sh(&format!(
        "dd if=data of={device} bs=1M oflag=direct,dsync
        blkdiscard -fo 1M -l 1M {device}; blkdiscard -fz -o 3M -l 512 {device}
        printf unflushed | dd of={device} bs=1 seek=5"
    ));
    data[MIB..2 * MIB].fill(0);
    data[3 * MIB..][..512].fill(0);
    data[5..14].copy_from_slice(b"unflushed");
    assert_same(&fs::read(device).unwrap(), &data);
    first.run("disk detach basics");
    assert!(!fs::exists(device).unwrap());
    assert_same(&fs::read(second.device("basics")).unwrap(), &data);
}

#[test]
fn two_nodes_on_one_machine_offer_one_name_and_the_reader_cannot_write() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    let writer = first.device("twice --create --size 1M");
    fs::write(&writer, "hello").unwrap();
    first.run("disk sync twice");
    let reader = second.device("twice --read-only");
    assert_ne!(reader, writer);
    assert!(fs::write(&reader, "other").is_err());
    assert!(fs::read(&reader).unwrap().starts_with(b"hello"));
}

#[test]
fn open_device_is_not_detached_and_its_user_is_named() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let device = fs::File::open(node.device("d --create --size 1M")).unwrap();
    let user = Process::spawn(Command::new("sleep").arg("600").stdin(device));
    node.fails("disk detach d", 4, &format!("sleep (pid {})", user.0.id()));
    drop(user);
    node.run("disk detach d");
}

#[test]
fn request_that_the_engine_fails_completes_with_an_error() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    first.attach("d --create --size 8M").write(0, &noise(1, 4 * MIB));
    first.run("disk detach d");
    scramble_chunks(&first);
    let device = second.device("d");
    let read = |mib| {
        second.sh(&format!(
            "dd if={device} of=out bs=1M count=1 skip={mib} iflag=direct 2>&1 || true"
        ))
    };
    assert!(read(0).contains("Input/output error"));
    assert!(read(5).contains("1+0 records out"));
    second.run("disk detach d");
}

#[test]
fn daemon_that_is_killed_during_attach_or_detach_leaves_no_device() {
    let Some(_kernel) = own_kernel() else { return };
    let node = lone_node();
    node.run("disk create orphan --size 1M");
    let id = node.run("status")["node"].as_str().unwrap().to_owned();
    let traces = || {
        node.sh(&format!(
            "grep -ls {id} /sys/block/loop*/loop/backing_file /dev/mica/.ublk* || true
            find /dev -maxdepth 2 -name 'ublkc*' -o -path '/dev/mica/orphan*'"
        ))
    };
    wait_until("the devices of other tests are gone", || traces().is_empty());
    let took = |line| {
        let began = std::time::Instant::now();
        node.run(line);
        began.elapsed()
    };
    let lines = ["disk attach orphan", "disk detach orphan"];
    for (line, time) in lines.map(|line| (line, took(line))) {
        for eighths in 2..9 {
            node.run(if line == lines[0] { "status" } else { lines[0] });
            let pid = node.pid().unwrap();
            let mut command =
                node.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(time.min(Duration::from_secs(2)) * eighths / 8);
            node.sh(&format!("kill -9 {pid}"));
            command.wait().unwrap();
            node.run(lines[1]);
            wait_until("no device is left", || traces().is_empty());
        }
    }
}

#[test]
fn write_past_the_quota_gets_no_space() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let device = node.device("d --create --size 16M");
    node.run("disk set d quota=1M");
    let write =
        format!("dd if=/dev/urandom of={device} bs=1M count=1 iflag=fullblock oflag=direct");
    let refusal = node.sh(&format!("{write} && {write} && ! {write} seek=1 2>&1"));
    assert!(refusal.contains("No space left"), "{refusal}");
    node.run("disk detach d");
}
