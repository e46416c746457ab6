//! Copies of equally spaced rows, along one axis or several.

use std::array::from_fn;

use super::bind::bind;
use super::jobs::strided::Strided;
use super::jobs::strided::copy::{CopySide, Loop, Stride, StridedCopy};
use crate::device::location::Location;
use crate::device::pointer_info::PointerInfo;
use crate::error::check_range;
use crate::exec::compute::{check_no_self_overlap, span};
use crate::types::ranges::intersect;
use crate::{Device, Error, Memory, Options, Plan, Result, Side};

impl Device {
    /// Plans a copy of `rows` rows of `width` bytes. Each side is memory that starts at the first
    /// row, and its pitch: the bytes from the start of one row to the start of the next.
    ///
    /// ```
    /// use kvferry::{Device, Memory, Options};
    ///
    /// let (from, mut to) = (*b"ab.cd.ef", [0u8; 6]);
    /// let (src, dst) = (Memory::new(&from), Memory::new_mut(&mut to));
    /// Device::cpu().plan_pitched((src, 3), (dst, 2), 2, 3, &Options::new())?.run()?;
    /// assert_eq!(&to, b"abcdef");
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    pub fn plan_pitched<'a>(
        &self,
        src: (impl Into<Memory<'a>>, usize),
        dst: (impl Into<Memory<'a>>, usize),
        width: usize,
        rows: usize,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let place = |side, memory: Memory<'a>, pitch: usize| {
            check_range(format_args!("the {side}'s pitch"), pitch, width, isize::MAX as usize)?;
            let span = match (width, rows) {
                (0, _) | (_, 0) => Some(0),
                _ => pitch.checked_mul(rows - 1).and_then(|reach| reach.checked_add(width)),
            };
            let overflow = || Error::overflow(format_args!("{rows} rows at a pitch of {pitch}"));
            first_bytes(side, memory, span.ok_or_else(overflow)? as u128)
        };
        let sides = [
            place(Side::Source, src.0.into(), src.1)?,
            place(Side::Destination, dst.0.into(), dst.1)?,
        ];
        self.plan_loops(sides, &[(rows, [src.1, dst.1])], width, options)
    }

    /// Plans a copy between two arrays of these `extents`, each with its strides in bytes. Pools
    /// can do the same, but take longer to make than an eager convolution takes to call.
    #[doc(hidden)]
    pub fn plan_array_copy<'a>(
        &self,
        src: (Memory<'a>, [usize; 4]),
        dst: (Memory<'a>, [usize; 4]),
        extents: [usize; 4],
        element_bytes: usize,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let axes = |strides: [usize; 4]| from_fn(|axis| (extents[axis], strides[axis]));
        let [from, to]: [[_; 4]; 2] = [axes(src.1), axes(dst.1)];
        check_no_self_overlap("the destination", to, element_bytes)?;
        let sides = [
            first_bytes(Side::Source, src.0, span(&from, element_bytes))?,
            first_bytes(Side::Destination, dst.0, span(&to, element_bytes))?,
        ];
        let loops: [_; 4] = from_fn(|axis| (extents[axis], [src.1[axis], dst.1[axis]]));
        self.plan_loops(sides, &loops, element_bytes, options)
    }

    /// Each loop is an extent and two strides. Each of `sides` ends with its last run, and no two
    /// runs of the destination overlap.
    fn plan_loops<'a>(
        &self,
        sides: [Memory<'a>; 2],
        loops: &[(usize, [usize; 2])],
        run_bytes: usize,
        options: &Options,
    ) -> Result<Plan<'a>> {
        sides[Side::Destination].check_writable("the destination")?;
        let place = |side: Side| {
            let axes =
                loops.iter().map(move |(extent, strides)| (*extent as u64, strides[side] as u64));
            let (location, bases) = Location::of(
                PointerInfo::across_gpus(self.context()),
                &[sides[side]],
                |_| format!("the {side}"),
                |_| axes.clone().chain([(run_bytes as u64, 1)]).collect(),
            )?;
            Result::Ok((location, CopySide::at(bases[0], sides[side].len() as u64)))
        };
        let (src_location, src_side) = place(Side::Source)?;
        let (dst_location, dst_side) = place(Side::Destination)?;

        let (may_overlap, mut copies) = (intersect(&src_side.span, &dst_side.span), Vec::new());
        if !src_side.span.is_empty() {
            let loops = Vec::from_iter(loops.iter().map(|&(extent, strides)| Loop {
                extent: extent as u64,
                strides: strides.map(|stride| Stride::of_bytes(stride as i64)),
            }));
            copies.push(StridedCopy::new(loops, None, run_bytes as u64, [src_side, dst_side])?);
        }
        let job = Strided::new(copies, [src_location.kinds, dst_location.kinds]);
        if may_overlap {
            job.check_every_run(|_| Vec::new())?;
        }
        bind(self, job, [src_location, dst_location].into(), options)
    }
}

fn first_bytes(side: Side, memory: Memory, bytes: u128) -> Result<Memory> {
    let what = format_args!("the length of the {side}");
    check_range(what, memory.len() as u128, bytes, isize::MAX as u128)?;
    memory.slice(..bytes as usize)
}
