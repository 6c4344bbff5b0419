//! Where in the cache data goes, if anywhere.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub keep: Keep,
    pub class: u8,
    /// Stands for the disk that brought the data. 0 stands for none.
    pub owner: u64,
    /// The data of a sequential stream is only in transit if it arrives at a full cache.
    pub is_stream: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keep {
    #[default]
    Yes,
    /// The data is kept only in place of an older version.
    IfCached,
    No,
}
