//! Users who are not root, at a daemon that is.

use std::os::unix::process::CommandExt;

use crate::kernel::share_kernel;
use crate::*;

const GROUP: u32 = 64242;
const MEMBER: u32 = 64241;

/// A root daemon that lets [`GROUP`] mount below `allowed`.
fn shared_node() -> Node {
    let node = lone_node();
    node.sh(&format!(
        "chmod 755 .; mkdir -m700 root secret; mkdir -m755 allowed elsewhere; mkdir -m777 allowed/open
        ln '{MICA}' mica || cp '{MICA}' mica
        printf 'group = \"{GROUP}\"\nmount-roots = [\"%s/allowed\"]' $PWD >root/config.toml"
    ));
    node.run("service start");
    node
}

/// The exit code and all that was printed.
fn as_user(node: &Node, gid: u32, line: &str) -> (i32, String) {
    let mut command = Command::new(node.path("mica"));
    command.env_clear().env("MICA_ROOT", &node.root).current_dir(node.dir.path());
    let output = command.uid(MEMBER).gid(gid).args(line.split(' ')).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    (output.status.code().unwrap(), text)
}

#[track_caller]
fn expect(outcome: (i32, String), code: i32, words: &str) {
    assert!(outcome.0 == code && outcome.1.contains(words), "{outcome:?}");
}

#[test]
fn member_works_without_sudo_and_nobody_else_does() {
    let Some(_kernel) = share_kernel() else { return };
    let node = shared_node();
    expect(as_user(&node, GROUP, "disk create d --size 64M"), 0, "");
    for option in ["suid", "dev", "errors=panic", "usrjquota=file"] {
        let line = format!("disk mount d allowed/d -o noatime,{option}");
        expect(as_user(&node, GROUP, &line), 1, "only root may give the mount option");
    }
    expect(as_user(&node, GROUP, "disk mount d allowed/d -o noatime"), 0, "is mounted");
    assert_eq!(node.sh("stat -c %u allowed/d"), MEMBER.to_string());
    expect(as_user(&node, GROUP, "service restart"), 1, "only root");
    expect(as_user(&node, GROUP, "audit"), 1, "only root");
    assert_eq!(crate::audit::line(&node, "mountDisk d done")["caller"]["uid"], MEMBER);
    expect(as_user(&node, GROUP, "disk unmount allowed/d"), 0, "unmounted");

    // The credentials decide, whatever the permissions of the socket are.
    node.sh("chmod 711 root; chmod 666 root/mica.sock");
    expect(as_user(&node, GROUP + 1, "disk ls"), 1, "group");
}

#[test]
fn member_reaches_no_path_through_the_daemon_that_is_closed_to_them() {
    let Some(_kernel) = share_kernel() else { return };
    let node = shared_node();
    node.run("disk create d --size 64M");
    node.run("snapshot create d s");
    node.sh("ln -s ../../elsewhere allowed/open/link; mkdir -m700 allowed/closed; mkdir allowed/closed/in
        mkdir -m755 allowed/roots; head -c 4096 /dev/urandom >secret/image");
    for dir in [
        "elsewhere",
        "allowed",
        "allowed/../elsewhere",
        "allowed/open/link",
        "allowed/open/link/new",
    ] {
        expect(as_user(&node, GROUP, &format!("disk mount d {dir}")), 1, "only root may mount on");
    }
    let closed = [
        "disk mount d allowed/closed/in",
        "disk mount d allowed/roots/new",
        "snapshot import secret/image stolen",
        "snapshot export s secret/planted",
    ];
    for line in closed {
        expect(as_user(&node, GROUP, line), 1, "ermission denied");
    }
    let listen = format!("disk attach d --listen {}", node.path("secret/socket").display());
    expect(as_user(&node, GROUP, &listen), 1, "only root");
    let copy = format!("store copy file://{}", node.path("secret/copy").display());
    expect(as_user(&node, GROUP, &copy), 1, "only root may copy");
    assert_eq!(node.sh("find secret elsewhere allowed/roots -mindepth 1"), "secret/image");
}
