//! Words the remedies of the engine's and the store's errors for whoever reads them.

#[expect(dead_code, reason = "the router does not yet tell its callers apart")]
mod audience;
pub mod hints;

pub use audience::Audience;
