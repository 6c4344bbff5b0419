//! A node of the map that decodes can be used, and comes back the same.
#![no_main]

use mica_format::node::Node;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(node) = Node::decode(bytes) {
        if let Node::Extents(extents) = &node {
            extents
                .iter()
                .for_each(|extent| assert!(extent.clip(extent.end() - 1..u64::MAX).is_some()));
        }
        assert_eq!(Node::decode(&node.encode()), Ok(node));
    }
});
