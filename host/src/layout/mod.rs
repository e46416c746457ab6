//! How a cache's elements lie in its memory.

pub mod heads;
pub mod order;
pub mod shape;
mod syntax;

use std::fmt;

use kvferry_kernels::common::divisor::Divisor;

use self::syntax::{Name, Order, share_out};
use crate::error::{check_equal, check_range};
use crate::types::ids::MAX_PAIRS;
use crate::{Axis, Error, Result, Shape};

/// A [`Shape`] and where its elements lie, in one or several *parts* of memory.
///
/// An order names the axes from the outermost to the innermost, as in
/// `"layer | kv block token head dim"`. Axes before the `|` are *listed*: there is a part for each
/// combination of their indices. The others are strides within a part. An axis that is left out
/// must have extent 1. [`order`](crate::order) has presets.
///
/// An axis that is named twice after the `|` is split in two, outermost first, and one of the two
/// states its extent: `"block head=2 layer kv token head dim"` has two groups of heads.
/// Parentheses matter only where a layout is read off arrays, as it is in Python.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Shape,
    listed: Vec<Axis>,
    /// Outermost first.
    strided: Vec<Factor>,
    parts: usize,
    part_bytes: usize,
}

/// An axis after the `|`, or one of the two that it is split into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Factor {
    pub axis: Axis,
    pub extent: usize,
    /// In bytes.
    pub stride: isize,
}

impl Layout {
    /// Elements packed with no gaps.
    pub fn new(shape: Shape, order: &str) -> Result<Self> {
        let (listed, mut strided) = factors(&shape, order, Order::parse(order)?)?;
        pack(&shape, &mut strided, shape.element_bytes)?;
        Self::measured(shape, listed, strided)
    }

    /// Any strides, in bytes: one for each name after the `|`. A part starts at its lowest address,
    /// also when a stride is negative.
    pub fn strided(shape: Shape, order: &str, strides: &[isize]) -> Result<Self> {
        Self::with_strides(shape, order, Order::parse(order)?, strides)
    }

    fn with_strides(shape: Shape, order: &str, parsed: Order, strides: &[isize]) -> Result<Self> {
        let (listed, mut strided) = factors(&shape, order, parsed)?;
        let what = format_args!("the number of strides for `{order}`");
        check_equal(what, strides.len(), strided.len())?;
        strided.iter_mut().zip(strides).for_each(|(factor, &stride)| factor.stride = stride);
        Self::measured(shape, listed, strided)
    }

    /// The layout of arrays that share `extents` and byte `strides`, held in lists nested to these
    /// `lengths`. `order` names the lists' axes before the `|`, and the arrays' after it.
    ///
    /// Parentheses split one of an array's axes, outermost first, as in `(kv dim)`. In them `kv`
    /// is 2, one extent is worked out, and any others are stated: `(kv head=8 dim)`.
    #[doc(hidden)]
    pub fn of_arrays(
        order: &str,
        lengths: &[usize],
        extents: &[usize],
        strides: &[isize],
        element_bytes: usize,
    ) -> Result<Self> {
        let mut parsed = Order::parse(order)?;
        let named = |place| format!("the number of axes that `{order}` names for the {place}");
        check_equal(named("lists, before a `|`,"), parsed.listed.len(), lengths.len())?;
        check_equal(named("arrays"), parsed.groups.len(), extents.len())?;
        check_equal(
            format_args!("the number of strides for `{order}`"),
            strides.len(),
            extents.len(),
        )?;
        let mut factor_strides = Vec::new();
        for (index, group) in parsed.groups.iter_mut().enumerate() {
            if group.len() > 1 {
                let keys_and_values = group.iter_mut().filter(|name| name.axis == Axis::Kv);
                keys_and_values.for_each(|name| name.extent = name.extent.or(Some(2)));
            }
            share_out(
                format_args!("the extent of the array's axis {index}"),
                extents[index],
                group.iter_mut(),
            )?;
            factor_strides.extend((1..=group.len()).map(|inner| {
                let steps = group[inner..].iter().filter_map(|name| name.extent);
                steps.fold(strides[index], |stride, extent| stride.saturating_mul(extent as isize))
            }));
        }
        let [blocks, layers, kv, tokens, heads, dim] = Axis::ALL.map(|axis| {
            let lists = parsed
                .listed
                .iter()
                .zip(lengths)
                .map(|(&axis, &length)| Name { axis, extent: Some(length) });
            let names = lists.chain(parsed.groups.concat()).filter(|name| name.axis == axis);
            names.filter_map(|name| name.extent).fold(1, usize::saturating_mul)
        });
        let shape = Shape { blocks, layers, kv, tokens, heads, dim, element_bytes };
        Self::with_strides(shape, order, parsed, &factor_strides)
    }

    /// Widens the stride of `axis` to `bytes`, as for padded pages, and packs the axes outside it.
    pub fn padded(mut self, axis: Axis, bytes: usize) -> Result<Self> {
        let Some(place) = self.strided.iter().position(|factor| factor.axis == axis) else {
            return Err(Error::invalid(
                "the axis to pad",
                axis,
                format_args!("one with a stride in `{self}`"),
            ));
        };
        let least = self.strided[place].stride.unsigned_abs();
        check_range(
            format_args!("the padded stride of {axis}"),
            bytes,
            least,
            isize::MAX as usize,
        )?;
        pack(&self.shape, &mut self.strided[..=place], bytes)?;
        Self::measured(self.shape, self.listed, self.strided)
    }

    fn measured(shape: Shape, listed: Vec<Axis>, mut strided: Vec<Factor>) -> Result<Self> {
        let parts = listed.iter().fold(1u128, |parts, &axis| parts * shape.extent(axis) as u128);
        check_range("the number of parts", parts, 0, MAX_PAIRS as u128)?;
        Axis::ALL.into_iter().for_each(|axis| join_needless_split(&mut strided, axis));
        if split_at(&strided, Axis::Block).is_some() {
            return Err(Error::invalid("block", "split in two", "one axis, which ids count along"));
        }
        let reach = |factor: &Factor| {
            Some(factor.extent.checked_sub(1)? as u128 * factor.stride.unsigned_abs() as u128)
        };
        let span = strided
            .iter()
            .map(reach)
            .sum::<Option<u128>>()
            .map_or(0, |reach| reach + shape.element_bytes as u128);
        let part_bytes = isize::try_from(span).map_err(|_| too_large(&shape))? as usize;
        Ok(Self { shape, listed, strided, parts: parts as usize, part_bytes })
    }

    pub(crate) fn factors(&self) -> &[Factor] {
        &self.strided
    }

    /// The layout of one step along `outer`, a listed axis or the outer half of a split one.
    pub(crate) fn within(&self, outer: Axis) -> Self {
        let (mut listed, mut strided) = (self.listed.clone(), self.strided.clone());
        listed.retain(|&axis| axis != outer);
        let extent = split_at(&strided, outer).map_or(1, |[first, second]| {
            strided.remove(first);
            self.strided[second].extent
        });
        Self::measured(self.shape.with_extent(outer, extent), listed, strided)
            .expect("it is no larger")
    }

    /// The outer half of the first axis that is split.
    pub(crate) fn first_split(&self) -> Option<Factor> {
        self.strided.iter().copied().find(|factor| split_at(&self.strided, factor.axis).is_some())
    }

    /// The extents.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The listed axes, outermost first.
    pub fn listed(&self) -> &[Axis] {
        &self.listed
    }

    /// The stride of `axis` in bytes, unless it is listed, left out or split.
    pub fn stride(&self, axis: Axis) -> Option<isize> {
        let found = self.strided.iter().find(|factor| factor.axis == axis);
        found.filter(|_| split_at(&self.strided, axis).is_none()).map(|factor| factor.stride)
    }

    /// How many parts a pool needs; 1 if no axis is listed.
    pub fn parts(&self) -> usize {
        self.parts
    }

    /// The least size of each part.
    pub fn part_bytes(&self) -> usize {
        self.part_bytes
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<_> = self.listed.iter().map(Axis::to_string).collect();
        names.extend((!names.is_empty()).then(|| "|".to_owned()));
        names.extend(self.strided.iter().enumerate().map(
            |(place, Factor { axis, extent, .. })| {
                let is_outer =
                    split_at(&self.strided, *axis).is_some_and(|[first, _]| first == place);
                if is_outer { format!("{axis}={extent}") } else { axis.to_string() }
            },
        ));
        f.pad(&names.join(" "))
    }
}

/// The listed axes, and the others with their extents in `shape` and no strides yet.
fn factors(shape: &Shape, order: &str, parsed: Order) -> Result<(Vec<Axis>, Vec<Factor>)> {
    if ![1, 2, 4, 8].contains(&shape.element_bytes) {
        return Err(Error::invalid("the element size", shape.element_bytes, "1, 2, 4 or 8 bytes"));
    }
    let mut names = parsed.groups.concat();
    for axis in Axis::ALL {
        let (extent, is_named) = (shape.extent(axis), names.iter().any(|name| name.axis == axis));
        check_range(format_args!("the extent of {axis}"), extent, 0, Divisor::MAX as usize)?;
        if !parsed.listed.contains(&axis) {
            let verb = if is_named { "names" } else { "leaves out" };
            let what = format_args!("the extent of {axis}, which `{order}` {verb},");
            share_out(what, extent, names.iter_mut().filter(|name| name.axis == axis))?;
        }
    }
    let factor = |Name { axis, extent }| Factor { axis, extent: extent.unwrap_or(1), stride: 0 };
    Ok((parsed.listed, names.into_iter().map(factor).collect()))
}

/// The places of an axis that is split.
fn split_at(strided: &[Factor], axis: Axis) -> Option<[usize; 2]> {
    let mut places = (0..strided.len()).filter(|&place| strided[place].axis == axis);
    Some([places.next()?, places.next()?])
}

/// Makes one axis of two halves that a single stride describes.
fn join_needless_split(strided: &mut Vec<Factor>, axis: Axis) {
    let Some([first, second]) = split_at(strided, axis) else { return };
    let (outer, inner) = (strided[first], strided[second]);
    let carries_on = inner.stride.checked_mul(inner.extent as isize) == Some(outer.stride);
    let [kept, dropped] = match (outer.extent, inner.extent) {
        (_, 1) => [first, second],
        (0 | 1, _) | (_, 0) => [second, first],
        _ if carries_on => [second, first],
        _ => return,
    };
    strided[kept].extent = outer.extent * inner.extent;
    strided.remove(dropped);
}

/// Gives the innermost of `factors` the stride `bytes`, and leaves no gaps outside it.
fn pack(shape: &Shape, factors: &mut [Factor], bytes: usize) -> Result<()> {
    let mut next = bytes as u128;
    for factor in factors.iter_mut().rev() {
        factor.stride = isize::try_from(next).map_err(|_| too_large(shape))?;
        next *= factor.extent as u128;
    }
    Ok(())
}

fn too_large(shape: &Shape) -> Error {
    Error::overflow(format_args!("the size of a part of {shape:?}"))
}
