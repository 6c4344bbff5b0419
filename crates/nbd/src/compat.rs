//! Release 1's names for what has been renamed.

use crate::server::{Handover, Server};

pub type Parked = Handover;

impl Server {
    pub async fn park(self) -> Handover {
        self.hand_over().await
    }
}
