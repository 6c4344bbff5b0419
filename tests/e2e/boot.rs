//! A gzipped Debian image is imported, forked, and booted on one node after another.

use mica_testkit::MIB;
use mica_testkit::real::{Proxy, S3Server, is_root_or_skip, tools_dir};

use crate::*;

/// What the guest prints. The image counts its boots in a file, and then powers off.
fn boot(node: &Node) -> String {
    mica_testkit::real::boot(&node.uri("vm"))
}

#[test]
fn debian_boots_on_a_second_node_with_the_first_boots_changes() {
    let image = tools_dir().join("debian.raw");
    if !image.exists() && !is_root_or_skip("build the Debian image") {
        return;
    }
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (first, second) = pair(&proxy.access);
    std::os::unix::fs::symlink(&image, first.path("debian.raw")).unwrap();
    std::os::unix::fs::symlink(image.with_extension("raw.gz"), first.path("debian.raw.gz"))
        .unwrap();

    first.run("snapshot import debian.raw.gz debian");
    let imported = proxy.take_uploaded_bytes();
    first.run("snapshot import debian.raw again");
    let again = proxy.take_uploaded_bytes();
    first.run("disk create vm --from-snapshot debian");
    assert!(boot(&first).contains("BOOT NUMBER 1"));
    first.run("disk detach vm");
    let (profile, booted): (Vec<_>, Vec<_>) =
        proxy.take().into_iter().partition(|it| it.line.contains("/profiles/"));
    assert!(profile.iter().any(|seen| seen.line.starts_with("PUT")));
    let booted: usize = booted.iter().map(|seen| seen.sent_bytes).sum();
    eprintln!(
        "uploaded: {imported} bytes by the import, {again} by the second, {booted} by the boot"
    );
    assert!(imported < 105 * MIB && again < imported / 10 && booted < 4 * MIB);

    assert!(boot(&second).contains("BOOT NUMBER 2"));
    let gets: Vec<_> =
        proxy.take().into_iter().filter(|seen| seen.line.starts_with("GET")).collect();
    let bytes_from = |folder| {
        gets.iter().filter(|it| it.line.contains(folder)).map(|it| it.received_bytes).sum::<usize>()
    };
    assert!(bytes_from("/profiles/") > 2 * bytes_from("/chunks/"), "{gets:#?}");
    second.run("snapshot export debian debian.raw");
    let copy = second.path("debian.raw");
    assert_eq!(copy.metadata().unwrap().len(), image.metadata().unwrap().len());
    first.sh(&format!("qemu-img compare -f raw -F raw debian.raw {}", copy.display()));
    second.run("snapshot create vm after");
    first.run("snapshot export after after.raw");
    first.sh("e2fsck -fn after.raw");
}
