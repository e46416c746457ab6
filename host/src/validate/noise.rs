//! Data in which a misplaced byte shows.

use crate::error::check_equal;
use crate::{Error, Result};

/// Fills `bytes` with noise that depends on `seed` and on each byte's position.
pub fn fill(bytes: &mut [u8], seed: u64) {
    fill_from(bytes, seed, 0);
}

/// The part of that noise which starts at `position`, so that no copy of it need be kept.
pub(super) fn fill_from(bytes: &mut [u8], seed: u64, position: usize) {
    let word = |index: usize| {
        let mixed = (index as u64 ^ seed.rotate_right(24))
            .wrapping_add(1)
            .wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93);
        (mixed ^ mixed >> 32).to_le_bytes()
    };
    let (head, rest) = bytes.split_at_mut((position.wrapping_neg() % 8).min(bytes.len()));
    head.copy_from_slice(&word(position / 8)[position % 8..][..head.len()]);
    let (first, (words, tail)) = (position.div_ceil(8), rest.as_chunks_mut());
    for (index, bytes) in words.iter_mut().enumerate() {
        *bytes = word(first + index);
    }
    tail.copy_from_slice(&word(first + words.len())[..tail.len()]);
}

/// Fails with the first byte of `found` that differs from `expected`.
pub fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    compare_from(found, expected, 0)
}

pub(super) fn compare_from(found: &[u8], expected: &[u8], position: usize) -> Result<()> {
    check_equal("the length of the result", found.len(), expected.len())?;
    if found == expected {
        return Ok(());
    }
    let index = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    Err(Error::WrongByte {
        offset: position + index,
        found: found[index],
        expected: expected[index],
    })
}

/// `count` of the ids below `limit`, in an order that depends on `seed`.
pub fn scattered_ids(count: usize, limit: usize, seed: u64) -> Vec<usize> {
    let mut keys = vec![0u64; limit];
    fill(bytemuck::cast_slice_mut(&mut keys), seed);
    let mut ids: Vec<_> = (0..limit).collect();
    ids.sort_unstable_by_key(|&id| keys[id]);
    ids.truncate(count);
    ids
}
