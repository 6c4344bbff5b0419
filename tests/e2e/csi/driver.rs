//! A node with its CSI driver, called as an orchestrator would. The benchmark uses this too.

use std::path::PathBuf;
use std::process::Command;

use mica_csi::spec::*;
use mica_csi::{Client, Status};
use mica_testkit::real::{Node, Process, wait_until};

pub fn map(pairs: &str) -> Map {
    let pairs = pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

pub fn mebibytes(count: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: count << 20, limit_bytes: 0 })
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// A volume, and how its workload uses it.
#[derive(Clone)]
pub struct Claim {
    pub id: String,
    pub capability: VolumeCapability,
}

impl Claim {
    pub fn new(id: &str, capability: VolumeCapability) -> Self {
        Self { id: id.into(), capability }
    }

    pub fn filesystem(id: &str) -> Self {
        Self::new(id, VolumeCapability::filesystem(Mode::SingleNodeWriter))
    }

    /// `parameters` are `KEY=VALUE` pairs with spaces between them.
    pub fn create(&self, parameters: &str) -> CreateVolumeRequest {
        CreateVolumeRequest {
            name: self.id.clone(),
            capacity_range: mebibytes(64),
            volume_capabilities: vec![self.capability.clone()],
            parameters: map(parameters),
            ..Default::default()
        }
    }
}

pub struct Driver<'a> {
    pub node: &'a Node,
    pub node_id: String,
    pub client: Client,
    process: Option<Process>,
}

impl<'a> Driver<'a> {
    pub fn start(node: &'a Node) -> Self {
        let client = Client::new(node.path("csi.sock"));
        let mut driver = Self { node, node_id: String::new(), client, process: None };
        driver.restart();
        driver.node_id = driver.ok(NodeGetInfoRequest {}).node_id;
        driver
    }

    /// Kills the driver, and starts another.
    pub fn restart(&mut self) {
        self.process = None;
        let mut command = self.node.command("csi");
        command.env("CSI_ENDPOINT", format!("unix://{}", self.node.path("csi.sock").display()));
        let log =
            std::fs::File::options().create(true).append(true).open(self.node.path("csi.log"));
        self.process = Some(Process::spawn(command.stderr(log.unwrap())));
        wait_until("the driver is ready", || {
            self.call(ProbeRequest {}).is_ok_and(|it| it.ready == Some(true))
        });
    }

    pub fn call<R: Call>(&self, request: R) -> Result<R::Response, Status> {
        block_on(self.client.call(request))
    }

    #[track_caller]
    pub fn ok<R: Call>(&self, request: R) -> R::Response {
        match self.call(request) {
            Ok(response) => response,
            Err(status) => panic!("{} has failed: {status}", R::PATH),
        }
    }

    pub fn staging(&self, claim: &Claim) -> String {
        self.node.path(&format!("staging/{}", claim.id)).display().to_string()
    }

    pub fn target(&self, workload: &str) -> PathBuf {
        self.node.path(&format!("pods/{workload}"))
    }

    /// Has the controller publish the volume to this node, and returns the stage that follows.
    #[track_caller]
    pub fn assign(&self, claim: &Claim) -> NodeStageVolumeRequest {
        let (volume_id, volume_capability) = (claim.id.clone(), Some(claim.capability.clone()));
        let published = self.ok(ControllerPublishVolumeRequest {
            volume_id: volume_id.clone(),
            node_id: self.node_id.clone(),
            volume_capability: volume_capability.clone(),
            ..Default::default()
        });
        let staging_target_path = self.staging(claim);
        std::fs::create_dir_all(&staging_target_path).unwrap();
        NodeStageVolumeRequest {
            volume_id,
            publish_context: published.publish_context,
            staging_target_path,
            volume_capability,
            volume_context: Map::new(),
        }
    }

    pub fn publish(&self, claim: &Claim, workload: &str) -> NodePublishVolumeRequest {
        NodePublishVolumeRequest {
            volume_id: claim.id.clone(),
            staging_target_path: self.staging(claim),
            target_path: self.target(workload).display().to_string(),
            volume_capability: Some(claim.capability.clone()),
            readonly: false,
        }
    }

    pub fn unpublish(&self, claim: &Claim, workload: &str) -> NodeUnpublishVolumeRequest {
        let target_path = self.target(workload).display().to_string();
        NodeUnpublishVolumeRequest { volume_id: claim.id.clone(), target_path }
    }

    pub fn unstage(&self, claim: &Claim) -> NodeUnstageVolumeRequest {
        let staging_target_path = self.staging(claim);
        NodeUnstageVolumeRequest { volume_id: claim.id.clone(), staging_target_path }
    }

    /// Brings the volume to `pods/ID` in the node's folder.
    #[track_caller]
    pub fn bring_up(&self, claim: &Claim) {
        self.ok(self.assign(claim));
        self.ok(self.publish(claim, &claim.id));
    }

    #[track_caller]
    pub fn take_down(&self, claim: &Claim) {
        self.ok(self.unpublish(claim, &claim.id));
        self.ok(self.unstage(claim));
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", std::fs::read_to_string(self.node.path("csi.log")).unwrap_or_default());
        }
        for target in std::fs::read_dir(self.node.path("pods")).into_iter().flatten().flatten() {
            let _ = Command::new("umount").arg("-lqc").arg(target.path()).status();
        }
    }
}
