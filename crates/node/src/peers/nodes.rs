//! Listing, checking and forgetting the nodes of the store. Whether one is up is asked of itself.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use mica_api::ErrorKind;
use mica_api::types::{Check, Forgotten, NodeInfo, NodeState};
use mica_engine::{Engine, Peers};
use mica_format::Space;
use mica_format::peer::Registration;
use mica_store::Subject;

use crate::failure::{Failure, Result};

const NODES_AT_ONCE: usize = 64;

async fn state_of(engine: &Engine, node: &Registration) -> NodeState {
    match engine.peers().own() {
        _ if node.node == engine.holder().node => NodeState::Up,
        None => NodeState::Unknown,
        Some(_) if engine.peers().ping(node).await.is_ok() => NodeState::Up,
        Some(_) => NodeState::Down,
    }
}

/// Returns the registered nodes and the owners of disks, by host name.
pub async fn list(engine: &Engine) -> Result<Vec<NodeInfo>> {
    let (registered, disks) =
        tokio::try_join!(engine.peers().list(), engine.store().summaries(Space::Disk, ""))?;
    let describe = |node: Registration| async move {
        let state = state_of(engine, &node).await;
        let Registration { node, host, address, zone, version, .. } = node;
        let (address, version) = (Some(address), Some(version));
        (
            node.0,
            NodeInfo {
                node: node.to_string(),
                host,
                zone,
                address,
                version,
                state,
                disks: Vec::new(),
            },
        )
    };
    let mut nodes: BTreeMap<_, _> =
        stream::iter(registered).map(describe).buffer_unordered(NODES_AT_ONCE).collect().await;
    for (disk, (owner, _)) in disks.into_iter().filter_map(|it| Some((it.subject.name, it.held?))) {
        let (node, host, (zone, address, version, disks)) =
            (owner.node.to_string(), owner.host, Default::default());
        let unregistered =
            NodeInfo { node, host, zone, address, version, state: NodeState::Unknown, disks };
        nodes.entry(owner.node.0).or_insert(unregistered).disks.push(disk.to_string());
    }
    let mut nodes: Vec<_> = nodes.into_values().collect();
    nodes.sort_by(|one, other| one.host.cmp(&other.host));
    Ok(nodes)
}

/// Returns a disk whose newest commit names a session on `node`.
async fn disk_mirrored_on(engine: &Engine, node: &Registration) -> Result<Option<Subject>> {
    let disks = engine.store().summaries(Space::Disk, "").await?;
    for disk in disks.into_iter().filter(|it| it.held.is_some()) {
        let (_, session) = engine.store().head_and_session_at(&disk.subject, disk.head.id).await?;
        if session.is_some_and(|it| it.node == node.node) {
            return Ok(Some(disk.subject));
        }
    }
    Ok(None)
}

/// Deletes the registration of the node with this id or host name, unless that node still answers.
pub async fn forget(engine: &Engine, given: &str) -> Result<Forgotten> {
    let mut nodes = engine.peers().list().await?;
    nodes.retain(|it| {
        [&it.node.to_string(), &it.host].iter().any(|it| it.eq_ignore_ascii_case(given.trim()))
    });
    let refuse = |kind, cause: String| {
        Failure::worded(kind, |to| {
            format!("{cause} See {}.", to.operation("node ls", "GET /v1/nodes"))
        })
    };
    let node = match &nodes[..] {
        [node] => node,
        [] => return Err(refuse(ErrorKind::NotFound, format!("no node {given:?} is registered."))),
        _ => {
            return Err(refuse(
                ErrorKind::Usage,
                format!("several nodes have the host name {given:?}. Give the id of one."),
            ));
        }
    };
    let is_running_as_peer = node.node != engine.holder().node || engine.peers().own().is_some();
    if is_running_as_peer && state_of(engine, node).await == NodeState::Up {
        let cause = format!(
            "node {} ({}) is up, and may become a mirror. Drain it and stop it first.",
            node.host, node.node
        );
        return Err(refuse(ErrorKind::Conflict, cause));
    }
    if let Some(disk) = disk_mirrored_on(engine, node).await? {
        let cause = format!(
            "node {} ({}) is the mirror of {disk}, which could not be failed over without it. Let that disk's owner choose another mirror, or take the disk over.",
            node.host, node.node
        );
        return Err(refuse(ErrorKind::Conflict, cause));
    }
    engine.store().forget_node(node.node).await?;
    engine.peers().list().await?;
    Ok(Forgotten { node: node.node.to_string(), host: node.host.clone() })
}

/// Checks that this node reaches each other one, and is reached by it. Without peers there is no check.
pub async fn check(peers: &Peers) -> Vec<Check> {
    let Some(own) = peers.own() else { return Vec::new() };
    let mut nodes = match peers.list().await {
        Ok(nodes) => nodes,
        Err(error) => return vec![Check::new("peers", Err(error.to_string()))],
    };
    if !nodes.contains(own) {
        let cause =
            "this node is not registered. Let it write below nodes/ in the store, and restart it.";
        return vec![Check::new("peers", Err(cause.into()))];
    }
    nodes.retain(|node| node != own);
    if nodes.is_empty() {
        let cause = "no other node is registered, so no disk can have a mirror. Give another node a peer address.";
        return vec![Check::advice("peers", Err(cause.into()))];
    }
    let check =
        |node: Registration| async move { Check::new("peer", both_ways(peers, &node).await) };
    stream::iter(nodes).map(check).buffered(NODES_AT_ONCE).collect().await
}

async fn both_ways(peers: &Peers, node: &Registration) -> Result<String, String> {
    let name = format!("node {} ({}) at {}", node.host, node.node, node.address);
    peers.ping(node).await.map_err(|error| {
        format!("{name} {error}. Start it, let this node reach its port, or forget it if it is gone for good.")
    })?;
    peers.call_back(node).await.map_err(|error| {
        format!(
            "{name} {error}. Let it reach this node's port, or correct this node's peer address."
        )
    })?;
    Ok(format!("{name} and this node reach each other."))
}
