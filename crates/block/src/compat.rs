//! Release 1's names for what has been renamed.

use crate::{Change, Checksums};

impl Checksums {
    #[deprecated = "use `update`"]
    pub fn follow(&mut self, data: &[u8]) {
        self.update(data);
    }

    #[deprecated = "use `attach_to`"]
    pub fn vouch_for<'a>(&'a self, change: Change<'a>) -> Change<'a> {
        self.attach_to(change)
    }
}
