//! `node ls` and `node forget`.

use mica_api::Result;
use mica_api::types::{Forgotten, NodeInfo};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::context::Context;
use crate::output::titled;

pub async fn list(context: &Context) -> Result<()> {
    let nodes: Vec<NodeInfo> = context.daemon().await?.get("nodes").await?;
    let row = |node: &NodeInfo| {
        let [zone, address, version] =
            [&node.zone, &node.address, &node.version].map(|it| it.clone().unwrap_or_default());
        [
            node.node.clone(),
            node.host.clone(),
            zone,
            address,
            version,
            node.state.name().into(),
            node.disks.join(", "),
        ]
    };
    context.output.print(&nodes, |nodes| {
        titled(
            ["NODE", "HOST", "ZONE", "ADDRESS", "VERSION", "STATE", "DISKS"],
            nodes.iter().map(row).collect(),
            "No node has a peer address, and none holds a disk.",
        )
    })
}

pub async fn forget(context: &Context, node: &str) -> Result<()> {
    let path = format!("nodes/{}", utf8_percent_encode(node, NON_ALPHANUMERIC));
    let forgotten: Forgotten = context.daemon().await?.delete(&path).await?;
    context
        .output
        .print(&forgotten, |Forgotten { node, host }| format!("Node {host} ({node}) is forgotten."))
}
