//! Earlier names for what has been renamed.

use crate::handover::Handover;
use crate::server::Server;

pub type Parked = Handover;

impl Server {
    pub fn park(&self) -> impl Future<Output = Option<Handover>> + use<> {
        self.hand_over()
    }
}
