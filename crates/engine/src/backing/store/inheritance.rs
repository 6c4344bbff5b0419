//! Taking over the cache of the node that had a disk before.

use mica_format::Id;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Inheritance {
    last_owner: Mutex<Option<Id>>,
}

impl Inheritance {
    pub fn begin(&self, node: Id) {
        *self.last_owner.lock() = Some(node);
    }
}
