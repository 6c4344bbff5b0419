//! The lowest layer: requests to the bucket, with deadlines, retries, hedging and accounting.

mod download;
mod link;
mod listing;
mod pace;
mod requests;
mod tally;

pub use listing::{Paginator, out_of_order};
pub use pace::Pace;
pub use requests::Client;
pub use tally::{Tally, VERBS};
