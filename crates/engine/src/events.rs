//! What happens to a node's disks, for whoever listens.

use mica_format::record::Point;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The engine's caller announces this, once a guest can reach the disk.
    Attached,
    /// The backing has newer data. The point is `None` for a device, which keeps no history.
    Committed(Option<Point>),
    Fenced,
    Detached,
}

/// Release 1 has exported [`Event`], so what happens in a move has a type of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveEvent {
    InSync,
    /// This node was the owner.
    HandedOver,
    /// This node is the owner now.
    Arrived,
    CalledOff,
}
