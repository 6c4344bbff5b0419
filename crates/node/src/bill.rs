//! What a month of the store may cost.

use std::time::Duration;

pub use mica_api::types::{Bill, Prices};
use mica_store::Tally;

const GB: f64 = (1u64 << 30) as f64;
const MONTH: Duration = Duration::from_secs(730 * 3600);
/// What a daemon does in its first minutes says little of a month.
const LEAST_SAMPLE: Duration = Duration::from_secs(3600);
const MAX_PRICE: f64 = 1e9;

fn is_price(number: &f64) -> bool {
    (0.0..=MAX_PRICE).contains(number)
}

pub fn parse_price(text: &str) -> Result<f64, String> {
    let price = text.trim().trim_start_matches('$').parse().ok().filter(is_price);
    price.ok_or_else(|| format!("{text:?} is no price. Write it like 0.023."))
}

pub(crate) fn are_valid(prices: &mut Prices) -> bool {
    prices.by_key().iter().all(|(_, price)| price.as_ref().is_none_or(is_price))
}

/// Projects a month from the requests that `tallies` have counted during `uptime`.
pub(crate) fn estimate(
    mut prices: Prices,
    stored_bytes: u64,
    [put, get, head, list, _]: [Tally; 5],
    uptime: Duration,
) -> Bill {
    let sample = uptime.max(LEAST_SAMPLE);
    let monthly = |amount: u64| amount as f64 * MONTH.div_duration_f64(sample);
    // The defaults are the prices of S3 Standard, in US dollars.
    let storage = *prices.storage_per_gb_month.get_or_insert(0.023) * stored_bytes as f64 / GB;
    let puts = *prices.per_1000_puts.get_or_insert(0.005) * monthly(put.requests + list.requests);
    let gets = *prices.per_1000_gets.get_or_insert(0.0004) * monthly(get.requests + head.requests);
    let requests = (puts + gets) / 1000.0;
    let downloads = *prices.download_per_gb.get_or_insert(0.0) * monthly(get.bytes) / GB;
    let total = storage + requests + downloads;
    Bill { total, storage, requests, downloads, sample_seconds: sample.as_secs(), prices }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bill_adds_storage_to_a_month_of_the_same_requests() {
        let tally = |requests, bytes| Tally { requests, errors: 0, bytes };
        let tallies =
            [tally(1500, 0), tally(4000, 2 << 30), tally(1000, 0), tally(500, 0), tally(9, 0)];
        let prices = Prices { download_per_gb: Some(0.1), ..Prices::default() };
        let bill = estimate(prices, 1000 << 30, tallies, MONTH / 100);
        let cents = [bill.storage, bill.requests, bill.downloads, bill.total]
            .map(|it| (it * 100.0).round());
        assert_eq!(cents, [2300.0, 120.0, 2000.0, 4420.0]);
    }
}
