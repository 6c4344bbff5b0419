//! CRC-32C, which guards everything on the SSD.

use crate::PAGE;

/// The CPU's CRC instruction takes three cycles and can start one per cycle, so pages are summed
/// side by side. That is three times as fast as one page after another.
const LANES: usize = 4;

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC of each page of `pages`.
pub fn page_crcs(pages: &[u8]) -> impl Iterator<Item = u32> {
    let (groups, rest) = pages.as_chunks::<PAGE>().0.as_chunks::<LANES>();
    groups.iter().flat_map(group_crcs).chain(rest.iter().map(|page| crc32c(page)))
}

fn group_crcs(pages: &[[u8; PAGE]; LANES]) -> [u32; LANES] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.2") {
        #[expect(unsafe_code)]
        // SAFETY: the function needs only SSE 4.2, which this CPU has.
        return unsafe { side_by_side(pages) };
    }
    pages.each_ref().map(|page| crc32c(page))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn side_by_side(pages: &[[u8; PAGE]; LANES]) -> [u32; LANES] {
    let words = pages.each_ref().map(|page| page.as_chunks::<8>().0);
    let mut sums = [u64::from(u32::MAX); LANES];
    for index in 0..PAGE / 8 {
        for (sum, words) in sums.iter_mut().zip(words) {
            *sum = std::arch::x86_64::_mm_crc32_u64(*sum, u64::from_le_bytes(words[index]));
        }
    }
    sums.map(|sum| !(sum as u32))
}
