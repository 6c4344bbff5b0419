//! Choosing the node that becomes a disk's mirror.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mica_format::Id;
use mica_format::peer::Registration;
use tokio::time::{Instant, timeout_at};

use crate::peers::Peers;

/// This many nodes are asked at a time, the most suitable first.
pub const PINGS_AT_ONCE: usize = 8;
/// Flushes may be waiting, so a node that is down must not hold the choice up for long.
const PING_PATIENCE: Duration = Duration::from_millis(700);
/// Once no better node can offer itself, those of the same rank get this long to do so too.
const GRACE: Duration = Duration::from_millis(100);

/// The lowest is the best. It prefers a node that has not failed this disk lately, and then one that
/// is least likely to be lost together with the owner.
pub fn rank(own: &Registration, node: &Registration, failed: &[Id]) -> impl Ord + use<> {
    (failed.iter().rposition(|id| *id == node.node), node.zone == own.zone, node.host == own.host)
}

/// Returns those of `nodes` that would take a mirror, the best first. Of two that rank the same, the
/// one that holds fewer mirrors is better.
pub async fn willing<'a>(
    peers: &Peers,
    own: &Registration,
    nodes: &'a [Registration],
    failed: &[Id],
) -> Vec<&'a Registration> {
    let ping = |node| async move { (node, peers.ping(node).await) };
    let mut pings: FuturesUnordered<_> = nodes.iter().map(ping).collect();
    let (mut willing, mut deadline) = (Vec::new(), Instant::now() + PING_PATIENCE);
    let mut candidates: Vec<_> = nodes.iter().collect();
    while let Ok(Some((node, pong))) = timeout_at(deadline, pings.next()).await {
        match pong.ok().filter(|pong| pong.accepts_mirrors) {
            Some(pong) => willing.push((node, pong.mirrors)),
            None => candidates.retain(|it| it.node != node.node),
        }
        let best = candidates.iter().map(|it| rank(own, it, failed)).min();
        if willing.iter().any(|(it, _)| Some(rank(own, it, failed)) == best) {
            deadline = deadline.min(Instant::now() + GRACE);
        }
    }
    willing.sort_by_key(|(node, mirrors)| (rank(own, node, failed), *mirrors));
    willing.into_iter().map(|(node, _)| node).collect()
}

#[test]
fn another_zone_is_better_unless_its_node_has_failed() {
    let node = |id, zone: &str, host: &str| Registration {
        node: Id([id; 16]),
        host: host.into(),
        address: String::new(),
        zone: Some(zone.into()),
        version: String::new(),
        public_key: Vec::new(),
    };
    let (own, nodes) =
        (node(0, "a", "x"), [node(1, "a", "x"), node(2, "a", "y"), node(3, "b", "z")]);
    let order = |failed: &[u8]| {
        let (failed, mut nodes): (Vec<_>, _) =
            (failed.iter().map(|&it| Id([it; 16])).collect(), nodes.clone());
        nodes.sort_by_key(|node| rank(&own, node, &failed));
        nodes.map(|node| node.node.0[0])
    };
    assert_eq!([order(&[]), order(&[3]), order(&[3, 2])], [[3, 2, 1], [2, 1, 3], [1, 3, 2]]);
}
