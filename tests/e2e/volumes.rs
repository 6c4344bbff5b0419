//! The volume plugin, with Podman and with the requests that Docker makes.

mod docker;

use std::sync::{Arc, Mutex};

use mica_testkit::real::{Fault, Process, Proxy, S3Server, wait_until};
use serde_json::{Value, json};

use crate::kernel::{own_kernel, share_kernel};
use crate::*;

/// Gives the node's folder a `./podman` with a state of its own, and a `./run` for a container with the volume `data`.
fn install_podman(node: &Node) {
    node.run("service start");
    node.sh(
        r#"printf '[engine]\nvolume_plugin_timeout = 120\nevents_logger = "none"\ncgroup_manager = "cgroupfs"\nruntime = "runc"\n[engine.volume_plugins]\nmica = "%s"\n[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n' $PWD/root/mica.sock >containers.conf
        echo "CONTAINERS_CONF=$PWD/containers.conf exec podman --root $PWD/graph --runroot $PWD/state --tmpdir $PWD/tmp --storage-driver vfs \"\$@\"" >podman
        echo 'exec ./podman run --rm --network none --pull never -v data:/data localhost/shell /busybox sh -ec "$1"' >run
        chmod +x podman run; cp "$(command -v busybox)" .; tar -c busybox | ./podman import -q - localhost/shell"#,
    );
}

#[test]
fn podmans_volume_follows_its_container_to_another_node() {
    let Some(_kernel) = own_kernel() else { return };
    let (first, second) = folder_pair();
    [&first, &second].into_iter().for_each(install_podman);
    first.run("disk create empty --size 1G");
    first.run("snapshot create empty base");
    assert!(
        first
            .sh("! ./podman volume create --driver mica -o sise=1G data 2>&1")
            .contains("there is no option")
    );
    first.sh("./podman volume create --driver mica -o size=20G -o from-snapshot=base data");
    assert_eq!(first.run("disk show data")["size"], 20u64 << 30);
    let written = first.sh("./run 'ls -A /data; cd /data; mkdir deep; head -c 3000000 /dev/urandom >deep/file; sha1sum deep/file'");
    assert!(first.run("disk show data")["owner"].is_null());

    // The store is away when a container ends.
    first.sh(
        "./podman volume mount data; mv store away; ./podman volume unmount data; mv away store",
    );
    wait_until("the volume is let go of", || first.status_of("data").is_null());
    assert_eq!(first.sh("./run 'cd /data; sha1sum deep/file'"), written);

    second.sh("./podman volume create --driver mica data");
    assert_eq!(second.sh("./run 'cd /data; sha1sum deep/file'"), written);
    second.sh("./podman volume rm data");
    first.fails("disk show data", 3, "");
}

#[track_caller]
fn plugin(node: &Node, verb: &str, request: Value) -> Value {
    let reply = node.api(&format!("POST /VolumeDriver.{verb}"), &[], request);
    assert_eq!(reply.status == 200, reply.body["Err"].is_null(), "{reply:?}");
    reply.body
}

#[track_caller]
fn mount(node: &Node, name: &str, id: &str) -> std::path::PathBuf {
    let reply = plugin(node, "Mount", json!({"Name": name, "ID": id}));
    reply["Mountpoint"].as_str().unwrap_or_else(|| panic!("{reply}")).into()
}

#[test]
fn mounts_are_counted_across_containers_restarts_and_an_outage() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = (pair(&proxy.access).0, crate::node(&server.access()));
    node.run("service start");
    let options = json!({"Size": "512M", "fs": "xfs", "owner": "70:71", "iops": "90000"});
    assert_eq!(plugin(&node, "Create", json!({"Name": "v", "Opts": options})), json!({}));
    let folder = mount(&node, "v", "a");
    assert_eq!(
        node.sh(&format!(
            "cd {}; ls -A; stat -c %u:%g .; stat -fc %T .; echo one >file",
            folder.display()
        )),
        "70:71\nxfs"
    );
    assert_eq!([mount(&node, "v", "a"), mount(&node, "v", "b")], [folder.clone(), folder.clone()]);
    let unmount = |id: &str| plugin(&node, "Unmount", json!({"Name": "v", "ID": id}));
    node.run("service restart");
    assert_eq!(
        [unmount("a"), unmount("a"), unmount("stranger")],
        [json!({}), json!({}), json!({})]
    );
    node.kill();
    node.run("status");
    other.run("service start");
    assert!(
        plugin(&other, "Remove", json!({"Name": "v"}))["Err"]
            .as_str()
            .unwrap()
            .contains("is attached on node")
    );

    proxy.set(Fault::Refuse("", 403));
    assert_eq!(
        plugin(&node, "Get", json!({"Name": "v"}))["Volume"]["Mountpoint"],
        folder.to_str().unwrap()
    );
    std::fs::write(folder.join("late"), "two").unwrap();
    assert!(unmount("b") == json!({}) && node.status_of("v")["unsaved_bytes"] != 0);
    proxy.set(Fault::None);
    wait_until("the volume is let go of", || node.status_of("v").is_null());
    assert_eq!(
        other.sh(&format!("cd {}; cat file late", mount(&other, "v", "c").display())),
        "one\ntwo"
    );

    other.sh("sed -i 's/\"boot\":\"/&earlier/' root/volume-users/v");
    other.run("service restart");
    wait_until("the users of an earlier boot are forgotten", || other.status_of("v").is_null());
}

#[test]
fn disk_that_was_not_made_as_a_volume_shows_its_files_and_is_never_deleted() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("mkdir tree; echo hello >tree/greeting");
    node.run("snapshot import tree base --size 256M");
    node.run("disk create d --from-snapshot base");
    assert_eq!(plugin(&node, "List", Value::Null)["Volumes"], json!([]));
    assert!(plugin(&node, "Mount", json!({"Name": "d", "ID": "a"}))["Err"].is_string());
    assert!(
        plugin(
            &node,
            "Create",
            json!({"Name": "small", "Opts": {"from-snapshot": "base", "size": "16M"}})
        )["Err"]
            .is_string()
    );
    let small_xfs = json!({"Name": "small", "Opts": {"fs": "xfs", "size": "299M"}});
    assert!(plugin(&node, "Create", small_xfs)["Err"].to_string().contains("300M"));
    plugin(&node, "Create", json!({"Name": "d", "Opts": null}));
    let folder = mount(&node, "d", "a");
    assert!(folder.join("greeting").exists() && !folder.join("lost+found").exists());
    std::fs::create_dir(folder.join("mica-volume")).unwrap();
    node.run("node drain");
    assert!(!folder.exists());
    assert_eq!(mount(&node, "d", "a"), folder);
    node.attach("scratch --create --size 64M --ephemeral");
    assert!(
        plugin(&node, "Create", json!({"Name": "scratch"}))["Err"]
            .as_str()
            .unwrap()
            .contains("ephemeral")
    );
    node.run("disk detach scratch");
    assert_eq!(plugin(&node, "Remove", json!({"Name": "d"})), json!({}));
    assert_eq!(plugin(&node, "List", Value::Null)["Volumes"], json!([]));
    assert_eq!(node.run("disk ls").as_array().unwrap().len(), 1);
}

#[test]
fn known_volume_is_reported_whenever_the_store_cannot_say_that_it_is_gone() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    for node in [&first, &second] {
        node.run("service start");
    }
    for name in ["fetched", "listed", "deleted"] {
        plugin(&first, "Create", json!({"Name": name}));
    }
    let get = |node: &Node, name: &str| plugin(node, "Get", json!({"Name": name}));
    let is_reported = |node: &Node, name: &str| get(node, name)["Volume"]["Name"] == name;
    assert!(is_reported(&second, "fetched"));

    first.sh("mv store away");
    assert!(is_reported(&first, "listed") && is_reported(&second, "fetched"));
    assert!(get(&first, "listed")["Volume"]["Status"]["error"].is_string());
    assert!(!is_reported(&second, "listed") && !is_reported(&first, "never-made"));
    assert!(plugin(&first, "Remove", json!({"Name": "listed"}))["Err"].is_string());
    first.sh("mv away store");

    plugin(&second, "List", Value::Null);
    first.run("disk delete deleted -y");
    assert!(!is_reported(&second, "deleted"));
    first.sh("mv store away");
    assert!(is_reported(&second, "listed") && !is_reported(&second, "deleted"));

    // Docker repeats a request without its body after a crash. Exit code 28 is curl's timeout.
    let repeated = second.curl("/VolumeDriver.Get").args(["-XPOST", "-m1"]).output().unwrap();
    assert_eq!(repeated.status.code(), Some(28));
}

#[test]
fn mount_that_its_engine_gave_up_on_or_that_failed_halfway_leaves_the_volume_free() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = (pair(&proxy.access).0, crate::node(&server.access()));
    node.run("service start");
    plugin(&node, "Create", json!({"Name": "v", "Opts": {"size": "64M"}}));
    let is_free = || other.run("disk show v")["owner"].is_null();

    // While this is locked, the node hears nothing of its claim, however slow the test is.
    let gate = Arc::new(Mutex::new(()));
    let waiting = gate.clone();
    proxy.edit_replies(move |head, _| {
        if head.starts_with("PUT ") {
            drop(waiting.lock());
        }
    });
    assert!(is_free());

    // The engine hangs up once the disk is claimed, and the slow store lets the node notice that.
    proxy.slow_down(std::time::Duration::from_millis(700), 1e9);
    let (request, closed) = (json!({"Name": "v", "ID": "gone"}).to_string(), gate.lock());
    let engine = Process::spawn(node.curl("/VolumeDriver.Mount").args(["-d", &request]));
    wait_until("the disk is claimed", || !is_free());
    drop((engine, closed));
    wait_until("the volume is released", is_free);
    proxy.slow_down(std::time::Duration::ZERO, 1e9);
    wait_until("the node has detached it", || node.status_of("v").is_null());

    // The store goes down between the claim and the first read.
    std::fs::write(mount(&other, "v", "a").join("file"), "new").unwrap();
    plugin(&other, "Unmount", json!({"Name": "v", "ID": "a"}));
    wait_until("the other node has released it", is_free);
    std::thread::scope(|scope| {
        let closed = gate.lock();
        let mounting = scope.spawn(|| plugin(&node, "Mount", json!({"Name": "v", "ID": "b"})));
        wait_until("the disk is claimed", || !is_free());
        proxy.set(Fault::Refuse("", 403));
        drop(closed);
        assert!(mounting.join().unwrap()["Err"].is_string());
    });
    assert!(!is_free());
    proxy.set(Fault::None);
    wait_until("the volume is released", is_free);
}

#[test]
fn volume_with_failover_is_taken_from_a_live_node_and_back_with_its_flushed_files() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    for node in [&first, &second] {
        node.run("service restart --peer-listen 127.0.0.1:0");
    }
    let options = json!({"size": "64M", "mirror": "true", "failover": "True"});
    plugin(&first, "Create", json!({"Name": "v", "Opts": options}));
    let write = |node: &Node, id: &str| {
        let folder = mount(node, "v", id).display().to_string();
        wait_until("it has a mirror", || node.status_of("v")["mirror"]["state"] == "in-sync");
        node.sh(&format!("echo {id} >>{folder}/file; sync -f {folder}; cat {folder}/file"))
    };
    assert_eq!(write(&first, "a"), "a");
    assert_eq!(write(&second, "b"), "a\nb");
    wait_until("the old owner is fenced", || first.status_of("v")["state"] == "fenced");
    first.api("POST /VolumeDriver.Unmount", &[], json!({"Name": "v", "ID": "a"}));
    assert_eq!(write(&first, "c"), "a\nb\nc");
}
