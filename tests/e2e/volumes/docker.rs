//! The volume plugin under Docker Engine.

use std::any::Any;
use std::fs::File;
use std::os::unix::fs::FileExt;

use mica_testkit::real::{Docker, Fault, Proxy, S3Server, wait_until};
use serde_json::json;

use super::{mount, plugin};
use crate::kernel::{own_kernel, share_kernel};
use crate::*;

/// It names no driver, as most users do not.
const CONTAINER: &str = "--network none -v data:/data shell /busybox";

/// The fields are dropped in this order.
struct Rig {
    docker: Docker,
    /// Docker's node, which reaches the store through the proxy.
    node: Node,
    other: Node,
    proxy: Proxy,
    _server: S3Server,
    _kernel: Box<dyn Any>,
}

impl Rig {
    /// The volume `data` exists, and has a file.
    fn start() -> Option<Self> {
        let kernel = own_kernel()?;
        let server = S3Server::minio();
        let proxy = Proxy::new(&server);
        let (node, other) = (pair(&proxy.access).0, node(&server.access()));
        node.run("service start");
        let docker = Docker::start(&node);
        drop(kernel);
        let kernel = Box::new(share_kernel()?);
        docker.sh("docker volume create --driver mica -o size=64M data");
        docker.sh(&format!("docker run --rm {CONTAINER} sh -c 'echo kept >/data/file'"));
        Some(Self { docker, node, other, proxy, _server: server, _kernel: kernel })
    }

    fn wait_until_free(&self, volume: &str) {
        wait_until("the volume is released", || {
            self.node.status_of(volume).is_null()
                && self.other.run(&format!("disk show {volume}"))["owner"].is_null()
        });
    }

    fn read_file(&self) -> String {
        self.docker.sh(&format!("docker run --rm {CONTAINER} cat /data/file"))
    }
}

#[test]
fn volume_lasts_through_docker_cp_and_an_outage_until_it_is_removed() {
    let Some(rig) = Rig::start() else { return };
    let Rig { docker, node, other, proxy, .. } = &rig;
    docker.sh(&format!("docker run -d --name app {CONTAINER} sleep 1000"));
    let mountpoint = || node.status_of("data")["mountpoint"].clone();
    let before = mountpoint();
    assert!(before.is_string());
    assert_eq!(
        docker.sh("docker cp app:/data/file .; docker cp file app:/data/copy; cat file"),
        "kept"
    );
    node.run("service restart");
    assert_eq!(mountpoint(), before);
    assert_ne!(docker.sh("docker volume inspect -f '{{.Mountpoint}}' data"), "");
    assert!(plugin(node, "Remove", json!({"Name": "data"}))["Err"].to_string().contains("in use"));
    docker.sh("docker kill app");
    rig.wait_until_free("data");
    assert_eq!(docker.sh("docker cp app:/data/copy .; cat copy"), "kept");
    rig.wait_until_free("data");

    proxy.set(Fault::Refuse("", 403));
    docker.fails("docker start app");
    docker.fails(&format!("docker run --rm {CONTAINER} true"));
    docker.fails(
        "docker run --rm --network none --volume-driver mica -v unseen:/data shell /busybox true",
    );
    proxy.set(Fault::Hang);
    assert_eq!(docker.sh("docker volume inspect -f '{{.Driver}}' data"), "mica");
    proxy.set(Fault::None);
    assert_eq!(rig.read_file(), "kept");
    assert_eq!(docker.sh("docker volume ls --format '{{.Driver}} {{.Name}}'"), "mica data");
    assert!(docker.fails("docker volume rm data").contains("volume is in use"));

    docker.sh("docker rm app; docker volume prune -f");
    other.run("disk show data");
    docker.sh("docker volume rm data");
    other.fails("disk show data", 3, "");
}

/// It waits for Docker's own timeouts, which are a minute for an unmount and two for a mount.
#[test]
fn volume_is_released_after_an_unmount_and_a_mount_that_docker_gave_up_on() {
    let Some(rig) = Rig::start() else { return };
    let Rig { docker, node, .. } = &rig;
    // Meanwhile another volume is left as by an engine that crashed and then mounted it again.
    plugin(node, "Create", json!({"Name": "miscounted", "Opts": {"size": "64M"}}));
    let folder = [mount(node, "miscounted", "a"), mount(node, "miscounted", "a")][0].clone();
    plugin(node, "Unmount", json!({"Name": "miscounted", "ID": "a"}));
    assert!(folder.exists());

    docker.sh(&format!("docker run -d --name app {CONTAINER} sleep 1000"));
    docker.sh(&format!("docker create --name next {CONTAINER} true"));
    // The unmount has 500 scattered pages to write, at one a second. The mount waits behind it.
    let path = docker.sh("docker volume inspect -f '{{.Mountpoint}}' data") + "/pages";
    let file = File::create(path).unwrap();
    let write_page = |page: u64| file.write_all_at(&[1; 4096], page * 4096).unwrap();
    (0..1000).for_each(write_page);
    file.sync_all().unwrap();
    node.run("disk set data iops=1");
    (0..1000).step_by(2).for_each(write_page);
    drop(file);
    docker.sh("docker kill app || true");
    assert!(docker.fails("docker start next").contains("deadline exceeded"));
    node.run("disk set data iops=none");
    rig.wait_until_free("data");
    assert_eq!(rig.read_file(), "kept");
    rig.wait_until_free("data");
    rig.wait_until_free("miscounted");
}
