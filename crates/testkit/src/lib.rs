//! Fixtures that mica's tests and benchmarks share. They panic on anything unexpected.

#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

pub mod emulators;
pub mod http;
pub mod real;
pub mod sim;

/// Bytes that do not compress, the same for the same seed.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Like `assert_eq!`, but names the first difference instead of printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {at} is {:#04x}, not {:#04x}", found[at], expected[at]);
    }
}

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
