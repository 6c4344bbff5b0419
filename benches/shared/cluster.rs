//! Peers on this machine, which share one link to a bucket that is 30 ms away.

use std::time::Duration;

use mica_testkit::real::{Node, Proxy, S3Server, wait_until};

/// The first node owns the disks. Only the second is in another zone, so it becomes their mirror.
pub struct Cluster<const N: usize> {
    pub nodes: [Node; N],
    pub proxy: Proxy,
    _server: S3Server,
}

impl<const N: usize> Cluster<N> {
    pub fn new(flags: &str) -> Self {
        let server = S3Server::minio();
        server.give_way();
        let proxy = Proxy::new(&server);
        let nodes = std::array::from_fn(|index| {
            let node = Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access);
            node.run("store init");
            node.run(&format!(
                "service start --peer-listen 127.0.0.1:0 --zone {} {flags}",
                index == 1
            ));
            node.run("node ls");
            node
        });
        proxy.slow_down(Duration::from_millis(30), 100e6);
        Self { nodes, proxy, _server: server }
    }

    pub fn create(&self, disk: &str, setting: &str) {
        self.nodes[0].run(&format!("disk create {disk} --size 4G"));
        self.nodes[0].run(&format!("disk set {disk} {setting}"));
    }

    /// `what` is `mirror` or `move`.
    pub fn until_in_sync(&self, disk: &str, what: &str) {
        wait_until("it is in sync", || self.nodes[0].status_of(disk)[what]["state"] == "in-sync");
    }
}
