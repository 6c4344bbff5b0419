//! Real NBD clients agree with each other, on real object stores.

use std::os::unix::fs::FileExt;

use mica_testkit::emulators::Azurite;
use mica_testkit::real::S3Server;
use mica_testkit::{MIB, noise};
use serde_json::Value;

use crate::*;

fn clients_agree(access: &StoreAccess) {
    let (first, second) = pair(access);
    let image = std::fs::File::create(first.path("image.raw")).unwrap();
    image.set_len(96 * MIB as u64).unwrap();
    image.write_all_at(&noise(1, 21 * MIB), 4096).unwrap();
    image.write_all_at(&b"compressible ".repeat(300_000), 64 * MIB as u64).unwrap();
    let image = first.path("image.raw").display().to_string();

    let uri = first.uri("copy --create --size 96M");
    exec(&first, &format!("nbdcopy --connections=4 {image} {uri}"));
    exec(&first, &format!("qemu-img compare -f raw -F raw {image} {uri}"));
    let fio = |node: &Node, uri: &str, more: &str| {
        let job = "--ioengine=nbd --size=32m --rw=randwrite --bsrange=512-256k  --iodepth=16 --verify=crc32c --verify_fatal=1";
        exec(node, &format!("fio --name=verify {job} --uri={uri} {more}"))
    };
    fio(&first, &first.uri("fio --create --size 32M"), "--fsync=32");
    first.run("disk detach copy");
    first.run("disk detach fio");

    fio(&second, &second.uri("fio"), "--verify_only");
    let uri = second.uri("copy --listen 0");
    assert!(uri.starts_with("nbd://127.0.0.1:"));
    exec(&second, &format!("nbdcopy {uri} back.raw"));
    exec(&second, &format!("cmp {image} back.raw"));
    exec(&second, &format!("qemu-img compare -f raw -F raw {image} {uri}"));
    let info: Value =
        serde_json::from_str(&exec(&second, &format!("nbdinfo --json {uri}"))).unwrap();
    let export = &info["exports"][0];
    assert_eq!((&info["structured"], &export["export-size"]), (&true.into(), &(96 * MIB).into()));
    assert!(
        ["can_flush", "can_fua", "can_trim", "can_zero", "can_multi_conn"]
            .iter()
            .all(|ability| export[ability] == true)
    );
    let totals: Value =
        serde_json::from_str(&exec(&second, &format!("nbdinfo --map --totals --json {uri}")))
            .unwrap();
    assert_eq!(totals[0]["size"], 21 * MIB + 3_900_000usize.next_multiple_of(4096));
}

#[test]
fn clients_agree_on_minio() {
    clients_agree(&S3Server::minio().access());
}

#[test]
fn clients_agree_on_garage() {
    clients_agree(&S3Server::garage().access());
}

#[test]
fn clients_agree_on_azurite() {
    clients_agree(&Azurite::start().access());
}
