//! A Nomad server and its clients, in a network namespace that has only loopback.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use mica_testkit::real::{Node, Process, run, tools_dir, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

const START_CLIENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/csi/nomad/start-client");
const HTTP_PORT: u16 = 4646;
const RPC_PORT: u16 = 4647;

fn program() -> PathBuf {
    tools_dir().join("nomad/bin/nomad")
}

/// Writes an agent's config into `dir`, and runs `command` there.
fn spawn(dir: &Path, name: &str, port: u16, role: (&str, Value), command: &mut Command) -> Process {
    let mut config = json!({
        "name": name,
        "data_dir": dir.join("nomad"),
        "bind_addr": "127.0.0.1",
        "ports": {"http": port, "rpc": port + 1, "serf": port + 2},
        "advertise": {"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"},
        "disable_update_check": true,
        "consul": {"auto_advertise": false, "server_auto_join": false, "client_auto_join": false},
        "vault": {"enabled": false},
        "plugin": [{"raw_exec": {"config": {"enabled": true}}}],
    });
    config[role.0] = role.1;
    fs::write(dir.join("agent.json"), config.to_string()).unwrap();
    let log = File::create(dir.join("nomad.log")).unwrap();
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir(dir);
    Process::spawn(command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log))
}

fn show_log_after_a_failure(dir: &Path) {
    for log in ["nomad.log", "root/daemon.log"].iter().filter(|_| std::thread::panicking()) {
        eprintln!("{}", fs::read_to_string(dir.join(log)).unwrap_or_default());
    }
}

pub struct Server {
    agent: Process,
    dir: TempDir,
}

impl Server {
    pub fn start() -> Self {
        let dir = TempDir::with_prefix("mica-nomad-").unwrap();
        // A client is lost after about 20 s of silence, which a busy machine does not cause.
        let role = json!({
            "enabled": true, "bootstrap_expect": 1, "min_heartbeat_ttl": "2s", "heartbeat_grace": "16s",
            "csi_volume_claim_gc_interval": "2s", "csi_volume_claim_gc_threshold": "1s",
        });
        let script = r#"ip link set lo up; touch isolated; exec "$0" agent -config agent.json"#;
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-ec", script]).arg(program());
        let agent = spawn(dir.path(), "server", HTTP_PORT, ("server", role), &mut command);
        let mut server = Self { agent, dir };
        // Until then, entering the process's namespace would lead to this machine's own network.
        wait_until("the server has its namespace", || server.dir.path().join("isolated").exists());
        wait_until("the server leads", || {
            assert!(server.agent.0.try_wait().unwrap().is_none(), "scripts/test installs Nomad");
            server.get("status/leader").as_str().is_some_and(|leader| !leader.is_empty())
        });
        server
    }

    fn in_network(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", std::env::var("PATH").unwrap());
        command.arg(format!("--net=/proc/{}/ns/net", self.agent.0.id()));
        command
    }

    /// Runs a `nomad` command that has to succeed. `line` is split at spaces.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run(self.in_network().arg(program()).args(line.split(' ')).current_dir(self.dir.path()))
    }

    /// Runs a `nomad` command whose last argument is a file with this text.
    #[track_caller]
    pub fn submit(&self, line: &str, text: &str) -> String {
        fs::write(self.dir.path().join("submitted.hcl"), text).unwrap();
        self.run(&format!("{line} submitted.hcl"))
    }

    /// Returns null if the request fails. This costs much less than starting `nomad`.
    pub fn get(&self, path: &str) -> Value {
        let url = format!("http://127.0.0.1:{HTTP_PORT}/v1/{path}");
        let output = self.in_network().args(["curl", "-sf", "-m", "60", &url]).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }

    /// Starts a client on the node. It sees the node's folder as `/run/node`.
    pub fn add_client<'a>(&self, node: &'a Node, name: &str, number: u16) -> Client<'a> {
        // The client's mount namespace gets the daemon's mounts through this shared one.
        node.sh("mkdir nomad; mount --bind --make-shared nomad nomad");
        let elsewhere = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault";
        let role = json!({
            "enabled": true,
            "servers": [format!("127.0.0.1:{RPC_PORT}")],
            "network_interface": "lo",
            "cpu_total_compute": 2000,
            "gc_disk_usage_threshold": 100,
            "options": {"fingerprint.denylist": elsewhere, "driver.allowlist": "exec,raw_exec"},
            "chroot_env": {node.sh("readlink -f $(command -v busybox)"): "/busybox"},
        });
        let mut command = self.in_network();
        command
            .args("unshare --mount --cgroup --pid --mount-proc --propagation slave".split(' '))
            .args(["--kill-child", "sh", START_CLIENT])
            .args([program(), std::env::temp_dir()]);
        let port = HTTP_PORT + 10 * number;
        let agent = spawn(node.dir.path(), name, port, ("client", role), &mut command);
        let mut id = None;
        wait_until("the client is ready", || {
            let nodes = self.get("nodes");
            let mut nodes = nodes.as_array().into_iter().flatten();
            let ready = nodes.find(|it| it["Name"] == name && it["Status"] == "ready");
            id = ready.map(|it| it["ID"].as_str().unwrap().to_owned());
            id.is_some()
        });
        Client { agent: Some(agent), node, id: id.unwrap() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        show_log_after_a_failure(self.dir.path());
    }
}

pub struct Client<'a> {
    /// Killing it ends its PID namespace, and so the driver and every task.
    agent: Option<Process>,
    pub node: &'a Node,
    pub id: String,
}

impl Client<'_> {
    /// The machine is lost with its SSD. The daemon goes first, so nothing is saved in order.
    pub fn destroy(&mut self) {
        self.node.destroy();
        self.agent = None;
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        show_log_after_a_failure(self.node.dir.path());
        self.destroy();
        let unlock = "umount -lq nomad; find nomad -type d -empty -exec chattr -if {} +";
        let _ = Command::new("sh").args(["-c", unlock]).current_dir(self.node.dir.path()).status();
        // A cgroup can be removed once its last process has ended.
        let own = format!("*/{}*", self.node.dir.path().file_name().unwrap().display());
        let mut remove = Command::new("find");
        remove.args(["/sys/fs/cgroup", "-type", "d", "-path", &own, "-delete"]);
        for _ in 0..100 {
            if remove.output().is_ok_and(|it| it.status.success()) {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    }
}
