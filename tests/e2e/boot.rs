//! Debian is imported, forked, and booted on one node after another.

use std::process::Command;

use mica_testkit::MIB;
use mica_testkit::real::{Proxy, S3Server, is_root_or_skip, run, tools_dir};

use crate::*;

/// What the guest prints. The image counts its boots in a file, and then powers off.
fn boot(node: &Node) -> String {
    let mut qemu = Command::new("timeout");
    qemu.args([
        "600",
        "qemu-system-x86_64",
        "-m",
        "512",
        "-nographic",
        "-no-reboot",
        "-nic",
        "none",
        "-kernel",
    ]);
    qemu.arg(tools_dir().join("vmlinuz"))
        .args(["-append", "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1"]);
    let drive = format!("file={},format=raw,if=none,id=root,discard=unmap", node.uri("vm"));
    run(qemu
        .args(["-drive", &drive, "-device", "nvme,drive=root,serial=mica"])
        .stdin(std::process::Stdio::null()))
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

    first.run("snapshot import debian.raw debian");
    let imported = proxy.take_uploaded_bytes();
    first.run("snapshot import debian.raw again");
    let again = proxy.take_uploaded_bytes();
    first.run("disk create vm --from-snapshot debian");
    assert!(boot(&first).contains("BOOT NUMBER 1"));
    first.run("disk detach vm");
    let booted = proxy.take_uploaded_bytes();
    eprintln!(
        "uploaded: {imported} bytes by the import, {again} by the second, {booted} by the boot"
    );
    assert!(imported < 105 * MIB && again < imported / 10 && booted < 4 * MIB);

    assert!(boot(&second).contains("BOOT NUMBER 2"));
    second.run("snapshot create vm after");
    first.run("snapshot export after after.raw");
    shell(&first, "e2fsck -fn after.raw");
}
