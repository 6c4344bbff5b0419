//! CRC-32C, which guards everything on the SSD.

use crate::units::PAGE;

/// This many pages are checksummed in parallel, which is several times as fast as one by one.
pub const CRC_GROUP_PAGES: usize = 8;

type Group = [[u8; PAGE]; CRC_GROUP_PAGES];

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Returns the CRC of each page of `pages`.
pub fn page_crcs(pages: &[u8]) -> impl Iterator<Item = u32> {
    let (groups, rest) = pages.as_chunks::<PAGE>().0.as_chunks();
    groups.iter().flat_map(group_crcs).chain(rest.iter().map(|page| crc32c(page)))
}

fn group_crcs(pages: &Group) -> [u32; CRC_GROUP_PAGES] {
    #[cfg(target_arch = "x86_64")]
    if let Some(crcs) = x86::with_two_units(pages).or_else(|| x86::with_one_unit(pages)) {
        return crcs;
    }
    pages.each_ref().map(|page| crc32c(page))
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
mod x86 {
    use std::arch::x86_64::{
        _mm_crc32_u64, _mm256_clmulepi64_epi128, _mm256_extract_epi64, _mm256_setr_epi64x,
        _mm256_xor_si256,
    };
    use std::array::from_fn;

    use crate::crc::{CRC_GROUP_PAGES, Group};
    use crate::units::PAGE;

    const START: u64 = u32::MAX as u64;
    const HALF: usize = CRC_GROUP_PAGES / 2;
    /// These are x^287 and x^223 modulo the polynomial. They fold a lane's two words forward by 32
    /// bytes.
    const CARRY: [i64; 2] = [0x3da6_d0cb, 0xba4f_c28e];

    pub fn with_one_unit(pages: &Group) -> Option<[u32; CRC_GROUP_PAGES]> {
        // SAFETY: the function needs only what this CPU has.
        is_x86_feature_detected!("sse4.2").then(|| unsafe { by_instruction(pages) })
    }

    pub fn with_two_units(pages: &Group) -> Option<[u32; CRC_GROUP_PAGES]> {
        let is_able = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq");
        // SAFETY: the function needs only what this CPU has.
        is_able.then(|| unsafe { by_instruction_and_multiplier(pages) })
    }

    fn word(page: &[u8; PAGE], index: usize) -> u64 {
        u64::from_le_bytes(page.as_chunks().0[index])
    }

    /// The CRC instruction takes three cycles, and can start one in each.
    #[target_feature(enable = "sse4.2")]
    fn by_instruction(pages: &Group) -> [u32; CRC_GROUP_PAGES] {
        let mut sums = [START; CRC_GROUP_PAGES];
        for index in 0..PAGE / 8 {
            for lane in 0..CRC_GROUP_PAGES {
                sums[lane] = _mm_crc32_u64(sums[lane], word(&pages[lane], index));
            }
        }
        sums.map(|sum| !(sum as u32))
    }

    /// Carry-less multiplication runs in parallel with the CRC instruction, and is as fast. It
    /// folds every page of the second half into 32 bytes that have the same CRC.
    #[target_feature(enable = "avx2,vpclmulqdq")]
    fn by_instruction_and_multiplier(pages: &Group) -> [u32; CRC_GROUP_PAGES] {
        let carry = _mm256_setr_epi64x(CARRY[0], CARRY[1], CARRY[0], CARRY[1]);
        let mut sums = [START; HALF];
        // `carried` is to be added to the next 32 bytes, and `folded` is the last 32 with that
        // added.
        let mut carried = [_mm256_setr_epi64x(START as i64, 0, 0, 0); HALF];
        let mut folded = carried;
        for step in 0..PAGE / 32 {
            for lane in 0..HALF {
                let word = |index| word(&pages[HALF + lane], 4 * step + index) as i64;
                let bytes = _mm256_setr_epi64x(word(0), word(1), word(2), word(3));
                folded[lane] = _mm256_xor_si256(carried[lane], bytes);
                carried[lane] = _mm256_xor_si256(
                    _mm256_clmulepi64_epi128::<0x00>(folded[lane], carry),
                    _mm256_clmulepi64_epi128::<0x11>(folded[lane], carry),
                );
            }
            for index in 0..4 {
                for lane in 0..HALF {
                    sums[lane] = _mm_crc32_u64(sums[lane], word(&pages[lane], 4 * step + index));
                }
            }
        }
        let finished = folded.map(|it| {
            let words = [
                _mm256_extract_epi64::<0>(it),
                _mm256_extract_epi64::<1>(it),
                _mm256_extract_epi64::<2>(it),
                _mm256_extract_epi64::<3>(it),
            ];
            words.into_iter().fold(0, |sum, word| _mm_crc32_u64(sum, word as u64))
        });
        from_fn(|page| !([sums, finished][page / HALF][page % HALF] as u32))
    }

    #[test]
    fn every_way_that_the_cpu_has_agrees_with_the_library() {
        let pages: Group = from_fn(|page| from_fn(|at| (at * at / 7 + page * at + page) as u8));
        let expected = pages.each_ref().map(|page| crate::crc::crc32c(page));
        assert_eq!(with_one_unit(&pages), Some(expected));
        assert!(with_two_units(&pages).is_none_or(|crcs| crcs == expected));
    }
}
