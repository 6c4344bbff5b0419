//! Which peers are asked for a frame, and in which order.

use std::cmp::Reverse;

use mica_format::Id;
use mica_format::frame::Codec;
use mica_format::supply::Fill;

/// This many nodes are asked for an image. When a node joins and becomes the image's home, the next
/// in rank is the old home, which has the image cached.
const IMAGE_NODES: usize = 3;

/// The default route leads straight to the store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub last_owner: Option<Id>,
    pub image: Option<Id>,
    /// With this, the image's home is asked to download what it lacks.
    pub fill: Option<Fill>,
    /// The download is for a peer. That may be wrong about where the frames are, so a failure says
    /// nothing about the store, and must reach no reader of this node.
    pub is_for_peer: bool,
}

impl Route {
    /// Returns the nodes to ask among the `usable` ones, which include this node as `own`. The
    /// image's home comes last, since it is the only one that may have to wait for the store.
    pub fn stops(&self, own: Id, usable: &[Id]) -> Vec<(Id, Option<Fill>)> {
        let ranked = self.image.map_or(Vec::new(), |image| rank(image, usable));
        let fill = |node| self.fill.filter(|_| ranked.first() == Some(&node));
        let last_owner = self.last_owner.filter(|node| usable.contains(node));
        let for_image = ranked.iter().rev().map(|&node| (node, fill(node)));
        let for_image =
            for_image.filter(|(node, fill)| Some(*node) != last_owner || fill.is_some());
        let stops = last_owner.map(|node| (node, None)).into_iter().chain(for_image);
        stops.filter(|(node, _)| *node != own).collect()
    }
}

/// Rendezvous hashing: all nodes agree on the order, and one that joins or leaves changes only its
/// own place in it. The first is the image's home.
fn rank(image: Id, nodes: &[Id]) -> Vec<Id> {
    let mut ranked = nodes.to_vec();
    ranked.sort_by_cached_key(|node| Reverse(Codec::default().hash(&[image.0, node.0].concat())));
    ranked.truncate(IMAGE_NODES);
    ranked
}

#[test]
fn images_spread_over_nodes_and_only_the_home_downloads() {
    let nodes: Vec<_> = (0..5).map(|number| Id([number; 16])).collect();
    let homes: Vec<_> = (0..=255).map(|image| rank(Id([image; 16]), &nodes)[0]).collect();
    assert!(nodes.iter().all(|node| homes.iter().filter(|home| *home == node).count() > 25));

    let (image, fill) = (Id([9; 16]), Some(Fill::Objects));
    let [home, second, third] = rank(image, &nodes)[..] else { panic!("too few nodes") };
    let route = Route { image: Some(image), fill, ..Route::default() };
    assert_eq!(route.stops(third, &nodes), [(second, None), (home, fill)]);
    assert_eq!(route.stops(home, &nodes), [(third, None), (second, None)]);
    assert_eq!(route.stops(third, &[second, third]), [(second, fill)]);
    let route = Route { last_owner: Some(second), ..route };
    assert_eq!(route.stops(home, &nodes), [(second, None), (third, None)]);
}
