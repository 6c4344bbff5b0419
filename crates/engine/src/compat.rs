//! Release 1's names for methods that have been renamed.

use mica_format::Name;
use mica_store::Head;

use crate::{Disk, Engine, Result};

impl Disk {
    #[deprecated = "use `check_ownership`"]
    pub async fn look(&self) -> Result<()> {
        self.check_ownership().await
    }

    #[deprecated = "use `check_persistent`"]
    pub fn check_lasting(&self) -> Result<()> {
        self.check_persistent()
    }
}

impl Engine {
    #[deprecated = "use `check_has_history`"]
    pub fn check_lasting(&self, name: &Name) -> Result<()> {
        self.check_has_history(name)
    }

    #[deprecated = "use `release_abandoned_claim`"]
    pub async fn let_go(&self, name: &Name) -> Result<Head> {
        self.release_abandoned_claim(name).await
    }
}
