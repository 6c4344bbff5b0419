//! What the service's units run at boot, while the store has yet to come.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use mica_testkit::real::{Fault, Process, Proxy, S3Server, wait_until};

use crate::kernel::{mount_new, share_kernel};
use crate::*;

#[test]
fn daemon_starts_without_the_store_and_a_mount_waits_for_it() {
    let Some(kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let node = pair(&proxy.access).0;
    mount_new(&node, "ext4");
    node.sh("echo kept >mnt/file");
    assert_eq!(node.try_run("service unmount d").code, Some(0));
    node.run("service stop");
    drop(kernel);

    proxy.set(Fault::Refuse("", 503));
    let mut daemon = Process::spawn(node.command("daemon").stderr(Stdio::null()));
    wait_until("the daemon serves", || {
        assert!(daemon.0.try_wait().unwrap().is_none(), "the daemon has exited");
        node.pid().is_some()
    });
    // The unit tells of each failed attempt. It gives up on any other failure after 90 s.
    let mut unit = Process::spawn(node.command("service mount d").stderr(Stdio::piped()));
    let mut attempts = BufReader::new(unit.0.stderr.take().unwrap()).lines();
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(100) {
        assert!(attempts.next().is_some(), "the unit has given up");
    }
    let _kernel = share_kernel();
    proxy.set(Fault::None);
    assert!(unit.0.wait().unwrap().success());
    assert_eq!(node.sh("cat mnt/file"), "kept");
    node.run("disk unmount d");
}
