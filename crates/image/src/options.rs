//! What the user can choose about an import.

pub struct Options<'a> {
    /// Of the disk. A filesystem that is made here fills it.
    pub size_bytes: Option<u64>,
    /// Takes the bytes as they are, whatever they look like.
    pub raw: bool,
    /// `OS/ARCHITECTURE[/VARIANT]`. The default is this machine's.
    pub platform: Option<&'a str>,
    /// Told what is being done, before there are bytes.
    pub report: &'a dyn Fn(String),
}
