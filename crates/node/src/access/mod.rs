//! How a store is reached: its URL, and the settings and credentials that go with it.

mod adapter;
mod clouds;
mod credentials;
mod http;
mod identity;
mod location;
mod options;
mod profile;
mod replies;
mod rotation;
mod saved;
mod signing;

pub(crate) use clouds::is_setting;
pub use location::{Cloud, Location};
pub use options::{Options, read_key_file};
pub(crate) use options::{VARIABLE_PREFIXES, names_file};
