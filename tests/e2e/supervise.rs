//! `service supervise` under Docker Engine, whose namespaces stand for the host.

use mica_testkit::real::{Docker, wait_until};
use serde_json::Value;

use crate::kernel::{own_kernel, share_kernel};
use crate::*;

/// `--privileged` asks for every capability, and so fails on a machine that withholds one.
const PRIVILEGED: &str = "--cap-add SYS_ADMIN --cap-add SYS_PTRACE \
    --security-opt seccomp=unconfined --security-opt apparmor=unconfined";
const HOST: &str = "--pid host --network host";

struct Rig {
    docker: Docker,
    /// It runs no daemon itself, and reaches those of the containers through their socket.
    node: Node,
}

impl Rig {
    fn start() -> Self {
        let mut node = lone_node();
        node.access = node.access.with("MICA_AUTOSTART", "false");
        let docker = Docker::start(&node);
        docker.sh(&format!(
            r#"mkdir -p image/bin; strip -o image/bin/mica {MICA}; cp busybox image/
            cp -L "$(PATH=$PATH:/usr/sbin:/sbin command -v mkfs.ext4)" image/bin/
            ldd image/bin/* | grep -o '\s/\S*' | sort -u | xargs cp -L --parents -t image
            tar -cC image . | docker import - mica"#
        ));
        Self { docker, node }
    }

    /// The command that runs a supervisor, with the state directory and with these flags for Docker.
    fn supervisor(&self, flags: &str, command: &str) -> String {
        let root = self.node.root.display();
        format!(
            "docker run {flags} -e MICA_ROOT={root} --mount type=bind,src={root},dst={root},bind-nonrecursive \
             -v {root}/volumes:{root}/volumes:rshared -v /dev:/dev mica /bin/mica service supervise --init-store -- {command}"
        )
    }

    /// Starts the container `driver`, and returns once that runs its command.
    fn start_driver(&self, flags: &str) {
        let command = "/busybox sh -c 'echo serving; exec /busybox sleep 3600'";
        self.docker.sh(&self.supervisor(&format!("-d --name driver {PRIVILEGED} {HOST} {flags}"), command));
        wait_until("the command runs", || {
            let is_running = self.docker.sh("docker inspect -f '{{.State.Running}}' driver");
            let log = self.docker.sh("docker logs driver 2>&1");
            assert_eq!(is_running, "true", "{log}");
            log.contains("serving")
        });
    }

    /// Runs a script in another container, which sees the processes and the volumes.
    fn sh(&self, text: &str) -> String {
        let volumes = self.node.root.join("volumes");
        let flags = format!("--rm {PRIVILEGED} {HOST} -v {}:/volumes:rslave", volumes.display());
        self.docker.sh(&format!("docker run {flags} shell /busybox sh -ec '{text}'"))
    }

    fn cache_size(&self) -> Value {
        self.node.api("GET /v1/service", &[], Value::Null).body["limits"]["cache_size"].clone()
    }
}

#[test]
fn daemon_outlives_its_container_and_the_next_container_replaces_it() {
    let Some(kernel) = own_kernel() else { return };
    let rig = Rig::start();
    drop(kernel);
    let _kernel = share_kernel();
    let (docker, node) = (&rig.docker, &rig.node);
    let mount = |name: &str| {
        node.run(&format!("disk create {name} --size 64M"));
        node.run(&format!("disk mount {name} {}/volumes/{name}", node.root.display()));
    };
    let write = |text: &str| {
        rig.sh(&format!("echo {text} >>/volumes/data/file; /busybox sync /volumes/data/file"))
    };

    for (flags, words) in [
        (format!("{PRIVILEGED} --network host"), "has the host's PID namespace"),
        (format!("{PRIVILEGED} --pid host --network none"), "has the host's network"),
        (HOST.into(), "is privileged"),
    ] {
        let refusal = docker.fails(&rig.supervisor(&format!("--rm {flags}"), "/busybox true"));
        assert!(refusal.contains(words), "{refusal}");
    }
    let refusal = docker.fails(&format!(
        "docker run --rm {PRIVILEGED} {HOST} mica /bin/mica service supervise -- true"
    ));
    assert!(refusal.contains("would be lost with the container"), "{refusal}");

    rig.start_driver("-e MICA_CACHE_SIZE=100M -e MICA_ZONE=");
    let first = node.pid().unwrap();
    assert_eq!(rig.cache_size(), 100 << 20);
    // With no disk there is no keeper, so the supervisor starts the next daemon.
    rig.sh(&format!("kill -9 {first}"));
    wait_until("another daemon runs", || node.pid().is_some_and(|pid| pid != first));
    wait_until("the log is copied", || docker.sh("docker logs driver 2>&1").contains(" serves "));
    let first = node.pid();
    mount("data");
    write("one");

    // This kills the container's cgroup, and deletes its files.
    docker.sh("docker rm -f driver");
    write("two");
    mount("formatted-later");
    node.run("disk unmount formatted-later");

    let refusal =
        docker.fails(&rig.supervisor(
            &format!("--rm {PRIVILEGED} {HOST} -e MICA_LOG_LIMIT=much"),
            "/busybox true",
        ));
    assert!(refusal.contains("the old daemon goes on"), "{refusal}");
    assert_eq!(node.pid(), first);

    rig.start_driver("");
    assert_ne!(node.pid(), first);
    assert_eq!(rig.cache_size(), Value::Null);
    write("three");
    docker.sh("docker stop -t 120 driver; docker rm driver");

    // The keeper starts a daemon although no container is left.
    let second = node.pid().unwrap();
    rig.sh(&format!("kill -9 {second}"));
    write("four");
    assert_eq!(rig.sh("/busybox cat /volumes/data/file"), "one\ntwo\nthree\nfour");

    rig.start_driver("");
    node.run("disk unmount data");
    docker.sh("docker stop -t 120 driver");
    assert_eq!(node.pid(), None);
    node.fails("disk ls", 1, "MICA_AUTOSTART forbids starting one");
}
