//! Copies of equally spaced rows.

use super::bind::bind;
use super::jobs::strided::Strided;
use super::jobs::strided::copy::{CopySide, Loop, Stride, StridedCopy};
use crate::device::location::Location;
use crate::device::pointer_info::PointerInfo;
use crate::error::check_range;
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
        let (src, dst) = ((src.0.into(), src.1), (dst.0.into(), dst.1));
        dst.0.check_writable("the destination")?;
        let (src_location, src_side) = self.place_rows(Side::Source, src, width, rows)?;
        let (dst_location, dst_side) = self.place_rows(Side::Destination, dst, width, rows)?;

        let (may_overlap, mut copies) = (intersect(&src_side.span, &dst_side.span), Vec::new());
        if !src_side.span.is_empty() {
            let strides = [src.1, dst.1].map(|pitch| Stride::of_bytes(pitch as i64));
            let loops = vec![Loop { extent: rows as u64, strides }];
            copies.push(StridedCopy::new(loops, None, width as u64, [src_side, dst_side])?);
        }
        let job = Strided::new(copies, [src_location.kinds, dst_location.kinds]);
        if may_overlap {
            job.check_every_run(|_| Vec::new())?;
        }
        bind(self, job, [src_location, dst_location].into(), options)
    }

    fn place_rows(
        &self,
        side: Side,
        (memory, pitch): (Memory, usize),
        width: usize,
        rows: usize,
    ) -> Result<(Location, CopySide)> {
        check_range(format_args!("the {side}'s pitch"), pitch, width, isize::MAX as usize)?;
        let span = match (width, rows) {
            (0, _) | (_, 0) => Some(0),
            _ => pitch.checked_mul(rows - 1).and_then(|reach| reach.checked_add(width)),
        };
        let span =
            span.ok_or_else(|| Error::overflow(format_args!("{rows} rows at a pitch of {pitch}")))?;
        check_range(
            format_args!("the length of the {side}"),
            memory.len(),
            span,
            isize::MAX as usize,
        )?;
        let axes = |_| vec![(rows as u64, pitch as u64), (width as u64, 1)];
        let (location, bases) = Location::of(
            PointerInfo::across_gpus(self.context()),
            &[memory.slice(..span)?],
            |_| format!("the {side}"),
            axes,
        )?;
        Ok((location, CopySide::at(bases[0], span as u64)))
    }
}
