//! What the user can choose about an import.

pub struct Options<'a> {
    /// The size of the disk. A filesystem that is made here fills it.
    pub size_bytes: Option<u64>,
    /// Takes the bytes as they are, whatever they look like.
    pub raw: bool,
    /// `OS/ARCHITECTURE[/VARIANT]`. The default is this machine's.
    pub platform: Option<&'a str>,
    /// Receives progress messages while the image is being prepared.
    pub report: &'a dyn Fn(String),
}
