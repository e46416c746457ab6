//! A strided copy, as nested loops round one run, and the rewrites that lengthen the run and order
//! the loops.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::movement::{MAX_LOOPS, Run};

use crate::exec::staged::Stages;
use crate::transfer::ids::IdTable;
use crate::types::memory::{Base, Bases};
use crate::{Error, Result, Side};

/// Ids, and what they add to an address.
#[derive(Clone, Debug)]
pub struct Lookup {
    pub table: IdTable,
    pub limit: u32,
    /// An id is a block times this, plus a token.
    pub block_slots: u32,
    pub block_base_stride: u32,
    pub block_stride: i64,
    pub token_stride: i64,
    /// A guess at the bytes between neighbouring ids, which only orders the loops.
    pub spacing: u64,
}

impl Lookup {
    /// What a checked id adds to the number of the base, and to the address.
    pub fn resolve(&self, id: i32) -> (u64, i64) {
        let (block, token) = (id as u32 / self.block_slots, id as u32 % self.block_slots);
        let offset = self.block_stride * i64::from(block) + self.token_stride * i64::from(token);
        (u64::from(block) * u64::from(self.block_base_stride), offset)
    }
}

/// One side of a strided copy.
#[derive(Clone, Debug)]
pub struct CopySide {
    pub bases: Bases,
    pub first_base: u64,
    pub offset: i64,
    pub ids: Option<Lookup>,
    /// Covers every byte that it touches.
    pub span: Range<u64>,
}

impl CopySide {
    pub fn at(base: Base, bytes: u64) -> Self {
        let span = base.address..base.address + bytes;
        Self { bases: Bases::listed(&[base]), first_base: 0, offset: 0, ids: None, span }
    }
}

/// What one step of a loop adds on one side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stride {
    pub bytes: i64,
    pub bases: u64,
    pub ids: u64,
}

impl Stride {
    pub fn of_bytes(bytes: i64) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn times(self, count: u64) -> Self {
        Self {
            bytes: self.bytes.wrapping_mul(count as i64),
            bases: self.bases * count,
            ids: self.ids * count,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.wrapping_add(other.bytes),
            bases: self.bases + other.bases,
            ids: self.ids + other.ids,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Loop {
    pub extent: u64,
    /// For the source, then the destination.
    pub strides: [Stride; 2],
}

impl Loop {
    /// Its byte strides, if it needs no table.
    pub fn pitches(&self) -> Option<[i64; 2]> {
        self.strides
            .iter()
            .all(|stride| stride.bases == 0 && stride.ids == 0)
            .then(|| self.strides.map(|stride| stride.bytes))
    }
}

#[derive(Clone, Debug)]
pub struct StridedCopy {
    /// Innermost first. No extent is 0.
    pub loops: Vec<Loop>,
    /// The loop outside all others, which no rewrite touches. It has several steps only when work
    /// goes layer by layer, or block by block through a staging buffer.
    pub outer: Loop,
    /// The layer of each of those steps, in order, if the work goes layer by layer.
    pub layers: Option<Arc<[u32]>>,
    pub run_bytes: u64,
    pub sides: [CopySide; 2],
}

impl StridedCopy {
    /// The strided copy that moves the same bytes in the longest runs. No extent is 0.
    pub fn new(
        loops: Vec<Loop>,
        outer: Option<Loop>,
        run_bytes: u64,
        sides: [CopySide; 2],
    ) -> Result<Self> {
        Self::keeping_ids(loops, outer, run_bytes, sides).map(Self::simplified)
    }

    /// The same bytes, with no table for regular ids.
    pub fn simplified(mut self) -> Self {
        (0..2).for_each(|side| self.fold_regular_ids(side));
        self.with_longest_runs()
    }

    /// The same, but ids stay in their tables however regular they are, so no run spans two.
    pub fn keeping_ids(
        mut loops: Vec<Loop>,
        outer: Option<Loop>,
        run_bytes: u64,
        sides: [CopySide; 2],
    ) -> Result<Self> {
        let outer = outer.unwrap_or(Loop { extent: 1, strides: Default::default() });
        let extents = || loops.iter().chain([&outer]).map(|level| level.extent);
        if extents()
            .try_fold(run_bytes as i64, |bytes, extent| bytes.checked_mul(extent as i64))
            .is_none()
        {
            let extents = Vec::from_iter(extents());
            return Err(Error::overflow(format_args!(
                "the size of {extents:?} pieces of {run_bytes} bytes"
            )));
        }
        loops.retain(|level| level.extent > 1);
        Ok(Self { loops, outer, layers: None, run_bytes, sides }.with_longest_runs())
    }

    fn with_longest_runs(mut self) -> Self {
        while let Some(level) = self.loops.iter().position(|level| self.continues_run(level)) {
            self.run_bytes *= self.loops.remove(level).extent;
        }
        self
    }

    /// All loops, innermost first.
    pub fn levels(&self) -> impl Iterator<Item = &Loop> + Clone {
        self.loops.iter().chain(Some(&self.outer).filter(|outer| outer.extent > 1))
    }

    pub fn runs(&self) -> u64 {
        self.levels().map(|level| level.extent).product()
    }

    pub fn bytes(&self) -> u64 {
        self.runs() * self.run_bytes
    }

    /// Whether, as far as the host knows, every run starts on a multiple of `bytes` on `side`.
    pub fn is_aligned(&self, side: Side, bytes: u64) -> bool {
        let CopySide { bases, offset, ids, .. } = &self.sides[side];
        let start = match bases.on_host.as_deref() {
            Some([only]) => only.address.wrapping_add_signed(*offset) as i64,
            _ => bases.address_bits as i64 | offset,
        };
        let of_ids = ids.iter().flat_map(|ids| {
            [ids.block_stride, if ids.block_slots > 1 { ids.token_stride } else { 0 }]
        });
        let strides = self.levels().map(|level| level.strides[side].bytes).chain(of_ids);
        (strides.fold(start, |bits, stride| bits | stride) as u64).is_multiple_of(bytes)
    }

    /// The runs of `layer`, which may be none. Unless the work goes layer by layer, all are in layer 0.
    pub fn runs_of_layer(&self, layer: usize) -> Range<u64> {
        let Some(layers) = &self.layers else { return 0..self.runs() };
        let start = |layer| {
            layers.partition_point(|&own| (own as usize) < layer) as u64
                * (self.runs() / self.outer.extent)
        };
        start(layer)..start(layer + 1)
    }

    pub fn most_runs_of_a_layer(&self) -> u64 {
        let Some(layers) = &self.layers else { return self.runs() };
        let steps = layers.chunk_by(|a, b| a == b).map(<[u32]>::len).max().unwrap_or(0);
        steps as u64 * (self.runs() / self.outer.extent)
    }

    /// The part of a copy by layer that is staged, with stages in place of its layers. Where it has
    /// every layer of each stage, a loop over those may then lengthen its runs.
    pub fn in_stages(&self, Stages { first_layer, layers_each }: Stages) -> Option<Self> {
        let all = self.layers.as_deref()?;
        let skipped = all.partition_point(|&layer| (layer as usize) < first_layer);
        let stage = |layer: &u32| (layer - first_layer as u32) / layers_each as u32;
        let mut stages = Vec::from_iter(all[skipped..].iter().map(stage));
        let mut copy = self.clone();
        for (side, stride) in copy.sides.iter_mut().zip(self.outer.strides) {
            let Stride { bytes, bases, .. } = stride.times(skipped as u64);
            (side.offset, side.first_base) =
                (side.offset.wrapping_add(bytes), side.first_base + bases);
        }
        let is_regular = stages.chunk_by(|a, b| a == b).all(|stage| stage.len() == layers_each);
        if is_regular && self.loops.len() + 2 <= MAX_LOOPS {
            copy.loops.push(Loop { extent: layers_each as u64, ..self.outer });
            copy.outer.strides = self.outer.strides.map(|stride| stride.times(layers_each as u64));
            stages.dedup();
        }
        copy.outer.extent = stages.len() as u64;
        (!stages.is_empty())
            .then(|| Self { layers: Some(stages.into()), ..copy }.with_longest_runs())
    }

    /// Run `number`.
    ///
    /// # Panics
    /// If a table is on the device.
    pub fn run(&self, mut number: u64) -> Run {
        let mut sums = [Stride::default(); 2];
        for level in self.levels() {
            sums = [0, 1]
                .map(|side| sums[side].plus(level.strides[side].times(number % level.extent)));
            number /= level.extent;
        }
        let [src, dst] = [0, 1].map(|side| {
            let (copy_side, sum) = (&self.sides[side], sums[side]);
            let (base, offset) =
                copy_side.ids.as_ref().map_or((0, 0), |lookup| match &lookup.table {
                    IdTable::Listed(ids) => lookup.resolve(ids[sum.ids as usize]),
                    IdTable::OnDevice { .. } => {
                        unreachable!("only kernels follow ids on the device")
                    }
                });
            let bases =
                copy_side.bases.on_host.as_ref().expect("only kernels follow bases on the device");
            let base = bases[(copy_side.first_base + sum.bases + base) as usize].address;
            base.wrapping_add_signed(copy_side.offset.wrapping_add(sum.bytes).wrapping_add(offset))
        });
        Run { src, dst, bytes: self.run_bytes }
    }

    fn continues_run(&self, level: &Loop) -> bool {
        level.pitches() == Some([self.run_bytes as i64; 2])
    }

    /// Equally spaced ids become a stride, which needs no table and may join the run.
    fn fold_regular_ids(&mut self, side: usize) {
        let Some(lookup @ Lookup { table: IdTable::Listed(ids), .. }) = &self.sides[side].ids
        else {
            return;
        };
        if ids.iter().take(2).any(|&id| id < 0) {
            return;
        }
        let [first, second] = [0, 1].map(|index| lookup.resolve(ids[index.min(ids.len() - 1)]));
        let Some(bases) = second.0.checked_sub(first.0) else { return };
        let spacing = Stride { bases, bytes: second.1 - first.1, ids: 0 };
        let is_regular = ids.iter().zip(0..).all(|(&id, index)| {
            let stride = spacing.times(index);
            id >= 0
                && lookup.resolve(id)
                    == (first.0 + stride.bases, first.1.wrapping_add(stride.bytes))
        });
        if is_regular {
            for stride in
                self.loops.iter_mut().chain([&mut self.outer]).map(|level| &mut level.strides[side])
            {
                *stride = Stride { ids: 0, ..stride.plus(spacing.times(stride.ids)) };
            }
            let copy_side = &mut self.sides[side];
            (copy_side.first_base, copy_side.offset, copy_side.ids) =
                (copy_side.first_base + first.0, copy_side.offset + first.1, None);
        }
    }

    /// Orders the loops so that `side` is walked by rising address.
    pub fn ordered_for(mut self, side: Side) -> Self {
        self.order_for(side);
        self
    }

    pub fn order_for(&mut self, side: Side) {
        let distance = |level: &Loop| match (level.strides[side], &self.sides[side].ids) {
            (Stride { ids: ids @ 1.., .. }, Some(lookup)) if lookup.block_base_stride == 0 => {
                (0, lookup.spacing.saturating_mul(ids))
            }
            (Stride { ids: ids @ 1.., .. }, Some(lookup)) => {
                (u64::from(lookup.block_base_stride) * ids, 0)
            }
            (stride, _) => (stride.bases, stride.bytes.unsigned_abs()),
        };
        self.loops.sort_by_key(distance);
        self.join_loops();
    }

    /// For short runs on the device: cuts the source's and the destination's innermost loops into a
    /// small tile and puts that inside the rest, so that a warp's accesses are close on both sides.
    pub fn tiled(mut self) -> Self {
        let sides = match self.run_bytes {
            // One load and one store of a warp then cover whole 256-byte granules.
            ..256 => [2, 2],
            256..1024 => [4, 8],
            _ => return self,
        };
        let is_tight = |level: &Loop, side: usize| {
            level.strides[side] == Stride::of_bytes(self.run_bytes as i64)
        };
        let [Some(src), Some(0)] =
            [0, 1].map(|side| self.loops.iter().position(|level| is_tight(level, side)))
        else {
            return self;
        };
        if self.levels().count() + 2 > MAX_LOOPS {
            return self;
        }
        let tile = [(0, sides[1]), (src, sides[0])].map(|(level, most): (usize, u64)| {
            let whole = self.loops[level];
            let extent =
                (1..=most).rev().find(|&part| whole.extent.is_multiple_of(part)).unwrap_or(1);
            self.loops[level] = Loop {
                extent: whole.extent / extent,
                strides: whole.strides.map(|stride| stride.times(extent)),
            };
            Loop { extent, ..whole }
        });
        self.loops.splice(..0, tile);
        self.loops.retain(|level| level.extent > 1);
        self.join_loops();
        self
    }

    /// Joins each loop to the next if that just carries on. The order of the bytes is kept.
    fn join_loops(&mut self) {
        self.loops.dedup_by(|outer, inner| {
            let carries_on =
                outer.strides == inner.strides.map(|stride| stride.times(inner.extent));
            inner.extent *= if carries_on { outer.extent } else { 1 };
            carries_on
        });
    }

    /// The same runs, with `side` replaced by a buffer at address 0 that has their bytes in order.
    pub fn with_buffer(&self, side: Side) -> Self {
        let (mut copy, mut bytes) = (self.clone(), self.run_bytes);
        for level in copy.loops.iter_mut().chain([&mut copy.outer]) {
            level.strides[side] = Stride::of_bytes(bytes as i64);
            bytes *= level.extent;
        }
        copy.sides[side] = CopySide::at(Base::default(), bytes);
        copy.join_loops();
        copy
    }

    /// The same bytes in the same order, in runs that may be longer.
    pub fn with_longer_runs(mut self) -> Self {
        if self.loops.first().is_some_and(|level| self.continues_run(level)) {
            self.run_bytes *= self.loops.remove(0).extent;
        }
        self
    }
}
