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
