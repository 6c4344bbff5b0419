//! Release 1's names for what has been renamed.

use crate::server::{Handover, Server};

#[deprecated = "use `Handover`"]
pub type Parked = Handover;

impl Server {
    #[deprecated = "use `hand_over`"]
    pub async fn park(self) -> Handover {
        self.hand_over().await
    }
}
