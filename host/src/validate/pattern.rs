//! Data in which a misplaced byte shows.

use crate::error::check_equal;
use crate::{Error, Result};

/// Fills `bytes` with noise that depends on `seed` and on each byte's position.
pub fn fill(bytes: &mut [u8], seed: u64) {
    fastrand::Rng::with_seed(seed).fill(bytes);
}

/// Fails with the first byte of `found` that differs from `expected`.
pub fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    check_equal("the length of the result", found.len(), expected.len())?;
    if found == expected {
        return Ok(());
    }
    let offset = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    Err(Error::WrongByte { offset, found: found[offset], expected: expected[offset] })
}
