//! What only the daemon needs of the API's types: conversions from the crates below it, and
//! encodings for its server.
//!
//! Rust allows these impls only in the crate that defines the types. They are behind the feature
//! `daemon`, so that a client depends on none of those crates.

mod convert;
pub mod metrics;
