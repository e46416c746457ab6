//! Two specimens, and what a copy between them should do.

use super::{Piece, Specimen};
use crate::{Options, Plan, Result, Route};

/// The expected result of some work, against which any way of doing it can be checked.
pub struct Trial<'a> {
    src: &'a Specimen,
    dst: &'a Specimen,
    pieces: Vec<Piece>,
}

impl<'a> Trial<'a> {
    /// Expects `pieces` of `src` to arrive in `dst`, and no other byte to change.
    pub fn new(src: &'a Specimen, dst: &'a Specimen, mut pieces: Vec<Piece>) -> Self {
        pieces.sort_unstable_by_key(|piece| piece.dst);
        pieces.dedup_by(|next, joined| {
            let is_adjacent =
                (joined.src + joined.bytes, joined.dst + joined.bytes) == (next.src, next.dst);
            joined.bytes += if is_adjacent { next.bytes } else { 0 };
            is_adjacent
        });
        Self { src, dst, pieces }
    }

    /// The bytes that should move.
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.bytes as u64).sum()
    }

    /// Resets the destination, calls `work`, and checks the result. The source must hold its own noise.
    pub fn verify<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.dst.reset()?;
        let outcome = work()?;
        self.dst.check(self.src, &self.pieces).map(|()| outcome)
    }

    /// One contiguous copy of as many bytes, by `cuMemcpyAsync` if there is a GPU.
    pub fn ceiling(&self) -> Result<Plan<'a>> {
        let device = self.src.device();
        let route = if device.info().is_some() { Route::Loop } else { Route::Cpu };
        let whole = Piece { src: 0, dst: 0, bytes: self.bytes() as usize };
        device.plan_copy(self.src.pairs(self.dst, &[whole])?, &Options::new().route(route))
    }
}
