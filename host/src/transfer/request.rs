//! A transfer between two pools as it was asked for, and the checks of its ranges.

use std::ops::Range;

use kvferry_kernels::common::divisor::Divisor;

use crate::error::{check_equal, check_range};
use crate::pool::views::Views;
use crate::types::ids::{IdList, Unit};
use crate::{Axis, Error, Result, Shape, Side};

/// What to move. Arrays hold the source, then the destination; no range means the whole axis.
#[derive(Clone, Debug)]
pub struct Request {
    pub unit: Unit,
    pub ids: [IdList; 2],
    pub layers: [Option<Range<usize>>; 2],
    pub heads: [Option<Range<usize>>; 2],
    pub by_layer: bool,
    pub padding_id: Option<i64>,
    pub in_place: bool,
}

impl Request {
    pub fn new(unit: Unit, ids: [IdList; 2]) -> Self {
        let (layers, heads) = Default::default();
        Self { unit, ids, layers, heads, by_layer: false, padding_id: None, in_place: false }
    }

    /// The layers to move, once the shapes joined in each pool are known to suit each other.
    pub fn checked_layers(&self, [src, dst]: [&[Shape]; 2]) -> Result<[Range<usize>; 2]> {
        check_equal("the number of pools joined in the destination", dst.len(), src.len())?;
        let extents =
            [src, dst].map(|members| members.iter().map(|shape| shape.layers).max().unwrap_or(0));
        for (member, (from, to)) in src.iter().zip(dst).enumerate() {
            let place =
                if src.len() == 1 { String::new() } else { format!(" in joined pool {member}") };
            check_kv([from.kv, to.kv], &place)?;
        }
        let layers = ranges(Axis::Layer, "", &self.layers, extents)?;
        // A joined pool with fewer layers than the others takes part as far as it goes.
        for (member, (from, to)) in src.iter().zip(dst).enumerate() {
            let count = |side: usize, shape: &Shape| {
                layers[side].end.min(shape.layers).saturating_sub(layers[side].start)
            };
            let what = format_args!("the number of destination layers in joined pool {member}");
            check_equal(what, count(1, to), count(0, from))?;
        }
        Ok(layers)
    }

    /// The heads to move between two arrays of one layer. `place` says which, if there are several.
    pub fn checked_heads(
        &self,
        [src, dst]: [Shape; 2],
        place: impl std::fmt::Display,
    ) -> Result<[Range<usize>; 2]> {
        check_equal(
            format_args!("the destination's element size{place}"),
            dst.element_bytes,
            src.element_bytes,
        )?;
        check_equal(format_args!("the destination's extent of dim{place}"), dst.dim, src.dim)?;
        if self.unit == Unit::Block {
            let what = format_args!(
                "the destination's number of tokens in a block{place} (transfer_tokens can change it)"
            );
            check_equal(what, dst.tokens, src.tokens)?;
        }
        ranges(Axis::Head, &place, &self.heads, [src.heads, dst.heads])
    }

    /// The number of blocks or slots.
    pub fn id_limit(&self, side: Side, pool: &Views) -> Result<u32> {
        let Shape { blocks, tokens, .. } = pool.members[0];
        if self.unit == Unit::Block {
            return Ok(blocks as u32);
        }
        for view in &pool.list {
            let what = format_args!(
                "the number of tokens in a block of the {side}'s joined pool {}",
                view.member
            );
            check_equal(what, view.whole.tokens, tokens)?;
            if view.geometry.shape.tokens != tokens {
                let what = format!("the {side}'s token axis");
                return Err(Error::invalid(
                    &what,
                    "split in two",
                    "one axis to move single tokens",
                ));
            }
        }
        check_range(
            format_args!("the {side}'s number of slots"),
            blocks * tokens,
            0,
            Divisor::MAX as usize,
        )?;
        Ok((blocks * tokens) as u32)
    }
}

/// A side with no kv axis is the likelier mistake: its K and V were taken for layers.
fn check_kv(extents: [usize; 2], place: &str) -> Result<()> {
    let side = usize::from(extents[0] != 1);
    let hint = if extents[side] == 1 {
        " (if it lists K and V, name that list, as in `kv | block token head dim`)"
    } else {
        ""
    };
    let what = format_args!("the {}'s extent of kv{place}{hint}", Side::BOTH[side]);
    check_equal(what, extents[side], extents[1 - side])
}

fn ranges(
    axis: Axis,
    place: impl std::fmt::Display,
    given: &[Option<Range<usize>>; 2],
    extents: [usize; 2],
) -> Result<[Range<usize>; 2]> {
    let [from, to] = Side::BOTH.map(|side| {
        let extent = extents[side];
        let range = given[side].clone().unwrap_or(0..extent);
        check_range(
            format_args!("the end of the {side}'s {axis} range{place}"),
            range.end,
            0,
            extent,
        )?;
        check_range(
            format_args!("the start of the {side}'s {axis} range"),
            range.start,
            0,
            range.end,
        )?;
        Result::Ok(range)
    });
    let (from, to): (Range<usize>, Range<usize>) = (from?, to?);
    check_equal(format_args!("the number of destination {axis}s{place}"), to.len(), from.len())?;
    Ok([from, to])
}
