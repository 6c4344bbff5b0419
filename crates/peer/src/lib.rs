//! The real network between nodes: TCP, and TLS 1.3 in which both ends prove their keys.
//!
//! There are no certificates and no authority. The keys are raw public keys (RFC 7250), and the
//! engine compares them with those that are registered in the store.
#![doc(hidden)]

mod identity;
mod network;
mod verifier;

pub use identity::Identity;
pub use network::TlsNetwork;
