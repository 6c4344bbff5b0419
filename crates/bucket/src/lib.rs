//! How a store is reached: its URL, the client for its cloud, and the settings and credentials
//! that go with it. [`Location::bucket`] turns these into a [`mica_store::bucket::Bucket`].

#![doc(hidden)]

mod adapter;
mod clouds;
mod credentials;
mod files;
mod for_service;
mod http;
mod identity;
mod location;
mod options;
mod profile;
mod replies;
mod rotation;
mod signing;

pub use clouds::is_setting;
pub use files::{decode_text, read_key_file, read_small_file};
pub use location::Location;
pub use options::{Cloud, Options, VARIABLE_PREFIXES, names_file};
