//! Release 1's names for what has been renamed.

use std::collections::HashSet;

use mica_format::node::{Extent, ObjectUse};
use mica_format::record::{Contents, Coverage, RecordKind};
use mica_format::{Hash, ObjectId};

use crate::{Claim, Origin, PreparedCommit, Result, Store, Writer};

#[deprecated = "use `PreparedCommit`"]
pub type Noted = PreparedCommit;

impl Claim {
    #[deprecated = "use `prepare`"]
    pub fn note(
        &self,
        store: &Store,
        kind: RecordKind,
        contents: Option<Contents>,
        coverage: Coverage,
    ) -> PreparedCommit {
        self.prepare(store, kind, contents, coverage)
    }

    #[deprecated = "use `protect_root`"]
    pub async fn borrow(
        &mut self,
        store: &Store,
        contents: &Contents,
        origin: &Origin,
    ) -> Result<()> {
        self.protect_root(store, contents, origin).await
    }
}

impl Store {
    #[deprecated = "use `damaged_among`"]
    pub async fn hurt_among(&self, rows: Vec<ObjectUse>) -> Result<HashSet<ObjectId>> {
        self.damaged_among(rows).await
    }
}

impl Writer {
    #[deprecated = "use `with_observer`"]
    pub fn showing_data(
        self,
        observer: impl Fn(u64, &Hash, &[u8]) + Send + Sync + 'static,
    ) -> Self {
        self.with_observer(observer)
    }

    #[deprecated = "use `map_extents`"]
    pub fn point(&mut self, extents: impl IntoIterator<Item = Extent>) {
        self.map_extents(extents);
    }
}
