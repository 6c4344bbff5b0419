//! Checking a blob against its digest as it is read.

use std::io::{self, Read};

use aws_lc_rs::digest::{Context, SHA256, SHA512};

use crate::stream::Stream;
use crate::{Error, Result};

/// A blob that ends with an error unless it is the one that its digest names.
pub struct Checked<'a> {
    stream: Stream<'a>,
    hash: Context,
    hex: String,
}

impl<'a> Checked<'a> {
    pub fn new(digest: &str, open: impl FnOnce() -> Result<Stream<'a>>) -> Result<Self> {
        let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let (algorithm, hex) = match digest.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => (&SHA256, hex),
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => (&SHA512, hex),
            _ => return Err(Error::damaged("the image", format!("{digest:?} is not a digest"))),
        };
        Ok(Self { stream: open()?, hash: Context::new(algorithm), hex: hex.into() })
    }
}

impl Read for Checked<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.stream.read(into)?;
        self.hash.update(&into[..len]);
        if len == 0 && !into.is_empty() {
            let found = self.hash.clone().finish();
            if found.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>()
                != self.hex
            {
                return Err(io::Error::other("it does not match its digest"));
            }
        }
        Ok(len)
    }
}
