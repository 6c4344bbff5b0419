//! The driver under Nomad, with the job in `packaging`.

mod cluster;

use cluster::{Client, Server};
use serde_json::Value;

use super::*;
use crate::kernel::{devices_grow_in_use, own_kernel};

const DRIVER_JOB: &str = include_str!("../../../../packaging/nomad/mica-csi.nomad.hcl");

fn volume(id: &str, size: &str, more: &str) -> String {
    format!(
        r#"
        type         = "csi"
        plugin_id    = "mica"
        id           = "{id}"
        name         = "{id}"
        capacity_min = "{size}"
        {more}
        capability {{
          access_mode     = "single-node-writer"
          attachment_mode = "file-system"
        }}
        mount_options {{
          fs_type = "xfs"
        }}
        parameters {{
          mirror = "true"
          owner  = "65534:65534"
        }}"#
    )
}

/// Waits until the job has flushed its note on this client, and returns the volume's mount point.
fn until_running(server: &Server, client: &Client) -> String {
    let mut dir = Value::Null;
    wait_until("the job runs", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        dir = client.node.status_of("data")["mountpoint"].clone();
        let (Some(dir), allocations) = (dir.as_str(), server.get("job/app/allocations")) else {
            return false;
        };
        allocations.as_array().into_iter().flatten().any(|it| {
            let note = format!("{dir}/{}", it["ID"].as_str().unwrap());
            it["NodeID"] == *client.id
                && it["ClientStatus"] == "running"
                && std::fs::exists(note).unwrap_or(false)
        })
    });
    dir.as_str().unwrap().into()
}

#[test]
fn volume_is_snapshotted_and_grown_and_follows_its_job_through_a_drain_and_a_loss() {
    let Some(kernel) = own_kernel() else { return };
    let (node_a, node_b) = peers();
    let server = Server::start();
    let (a, mut b) = (server.add_client(&node_a, "a", 1), server.add_client(&node_b, "b", 2));
    drop(kernel);
    let _kernel = share_kernel();
    let variables = "-var nomad_data_dir=/run/node/nomad -var mica_root=/run/node/root";
    std::os::unix::fs::symlink(MICA, node_a.path("mica")).unwrap();
    std::os::unix::fs::symlink(MICA, node_b.path("mica")).unwrap();
    server.submit(&format!("job run -detach -var mica=/run/node/mica {variables}"), DRIVER_JOB);
    wait_until("the driver runs on both", || {
        let plugin = server.get("plugin/csi/mica");
        plugin["ControllersHealthy"] == 2 && plugin["NodesHealthy"] == 2
    });

    server.submit("volume create", &volume("data", "400MiB", ""));
    server.run(&format!("node eligibility -disable {}", b.id));
    server.submit("job run -detach", include_str!("app.nomad.hcl"));
    let dir = until_running(&server, &a);
    server.run(&format!("node eligibility -enable {}", b.id));

    server.run("volume snapshot create data before");
    assert!(server.run("volume snapshot list -plugin mica").contains("before"));
    if devices_grow_in_use() {
        server.submit("volume create", &volume("data", "1GiB", ""));
        let size = node_a.sh(&format!("df -m --output=size {dir} | tail -n 1"));
        assert!(size.parse::<u32>().unwrap() > 900, "{size}");
    }

    server.run(&format!("node drain -enable -ignore-system -yes -detach {}", a.id));
    let dir = until_running(&server, &b);
    assert_eq!(node_b.sh(&format!("cat {dir}/runs")), "a\nb");
    assert!(node_a.status_of("data").is_null());
    server.run(&format!("node drain -disable -yes {}", a.id));

    wait_until("the mirror is in sync", || {
        node_b.status_of("data")["mirror"]["state"] == "in-sync"
    });
    node_b.sh(&format!("echo last >>{dir}/runs; sync {dir}/runs"));
    assert_ne!(node_b.status_of("data")["unsaved_bytes"], 0);
    b.destroy();
    let dir = until_running(&server, &a);
    assert_eq!(node_a.sh(&format!("cat {dir}/runs")), "a\nb\nlast\na");

    server.submit("volume create", &volume("restored", "400MiB", r#"snapshot_id = "before""#));
    node_a.run("disk mount restored restored");
    assert_eq!(node_a.sh("cat restored/runs"), "a");
    node_a.run("disk unmount restored");
    server.run("volume delete restored");
    assert_eq!(names_of_disks(&node_a), ["data"]);
}
