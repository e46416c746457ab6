//! Picks a convolution's tile, its split-K factor, and how Hopper loads its input.

use std::cell::RefCell;
use std::collections::HashMap;

use kvferry_kernels::common::element::F32;
use kvferry_kernels::common::tile::{ROW_BYTES, WARPGROUP_ROWS};
use kvferry_kernels::conv::{HOPPER, MAX_SPLITS, PORTABLE, Tiling, Variant};

use super::ConvKernel;
use super::hopper::{self, Halo};
use crate::error::check_range;
use crate::types::launch::Clusters;
use crate::{Error, Result};

/// The portable kernels' partial sums take at most this much of the device's memory.
const MAX_PARTIAL_BYTES: usize = 16 << 20;
/// Shapes whose fastest choice each thread keeps.
const MAX_REMEMBERED: usize = 512;
/// The driver keeps this much of an SM's shared memory for each block.
const RESERVED_BYTES: u32 = 1 << 10;

/// The tensor cores' multiply-adds on an SM of Hopper.
const TERMS_PER_CLOCK: f64 = 2048.0;
/// A warpgroup cannot issue its steps any faster.
const LEAST_STEP_CLOCKS: f64 = 160.0;
/// What a warp takes to issue the loads of a step.
const ISSUE_CLOCKS: f64 = 500.0;
/// For each SM, when all load at once. Under split-K, neighbouring SMs share fewer of their loads.
const L2_BYTES_PER_CLOCK: f64 = 56.0;
const SPLIT_L2_BYTES_PER_CLOCK: f64 = 48.0;
const OUTPUTS_PER_CLOCK: f64 = 16.0;
const PARTIAL_SUMS_PER_CLOCK: f64 = 4.0;
const CLUSTER_BARRIER_CLOCKS: f64 = 500.0;
/// The portable kernels' costs: a step's tensor cores and its gather, and the launch that adds up.
const PORTABLE_TERMS_PER_CLOCK: f64 = 896.0;
const GATHER_CLOCKS: f64 = 270.0;
const SUM_KERNEL_CLOCKS: f64 = 5400.0;

/// A convolution as an implicit GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub pixels: usize,
    pub groups: usize,
    pub taps: usize,
    /// Of one group.
    pub filters: usize,
    pub channels: usize,
    /// The kernels' code for the input's type.
    pub input: u32,
    pub is_hopper: bool,
    /// If the filter allows one.
    pub halo: Option<Halo>,
    pub sms: usize,
    pub clusters: Clusters,
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub variant: Variant,
    pub splits: usize,
    pub halo: Option<Halo>,
}

impl Product {
    pub fn tiles(&self, Choice { variant: Variant { tiling, .. }, halo, .. }: Choice) -> usize {
        halo.map_or(self.pixels, |halo| halo.rows).div_ceil(tiling.pixels as usize)
            * self.groups
            * self.filters.div_ceil(tiling.filters as usize)
    }

    /// Of the input, for one tile. Split-K deals these out.
    pub fn loads(&self, choice: Choice) -> usize {
        self.steps(choice.variant.tiling) / if choice.halo.is_some() { self.taps } else { 1 }
    }

    /// On Hopper, no step spans two taps.
    pub fn steps(&self, tiling: Tiling) -> usize {
        match self.is_hopper {
            true => self.taps * self.channels.div_ceil(tiling.depth as usize),
            false => (self.taps * self.channels).div_ceil(tiling.depth as usize),
        }
    }

    pub fn partial_bytes(&self, splits: usize) -> usize {
        if self.is_hopper || splits == 1 {
            0
        } else {
            splits * self.pixels * (self.groups * self.filters).next_multiple_of(8) * 4
        }
    }

    fn most_splits(&self, tiling: Tiling) -> usize {
        let fits = |&splits: &usize| {
            splits <= self.steps(tiling) && self.partial_bytes(splits) <= MAX_PARTIAL_BYTES
        };
        // The portable kernels store partial sums eight filters at a time.
        let can_split = self.is_hopper || self.groups == 1 || self.filters.is_multiple_of(8);
        (1..=MAX_SPLITS as usize).rev().find(fits).filter(|_| can_split).unwrap_or(1)
    }

    /// The blocks that run at once, with an SM each, in clusters of this size.
    pub fn resident(&self, cluster_blocks: usize) -> usize {
        match self.is_hopper && cluster_blocks > 1 {
            true => cluster_blocks * self.clusters[cluster_blocks - 1].max(1) as usize,
            false => self.sms,
        }
    }

    fn fits(&self, choice @ Choice { variant, splits, halo }: Choice) -> bool {
        halo.is_none()
            || splits <= self.loads(choice)
                && hopper::stages(variant.tiling, halo, variant.entry.shared_bytes).is_some()
    }

    /// Where few stages will do, a block leaves half of its SM, in which PDL starts the next launch.
    pub fn stages(&self, choice @ Choice { variant, splits, halo }: Choice) -> u32 {
        let (tiling, room) = (variant.tiling, variant.entry.shared_bytes);
        let is_brief = |stages| {
            splits == 1 && self.tiles(choice) <= self.sms && self.steps(tiling) <= stages as usize
        };
        let is_smallest = tiling.pixels.max(tiling.filters) == WARPGROUP_ROWS;
        let half = hopper::stages(tiling, halo, room / 2 - RESERVED_BYTES / 2)
            .filter(|&stages| is_smallest || is_brief(stages));
        half.or(hopper::stages(tiling, halo, room)).expect("the choice fits")
    }

    /// As few warps as keep up with the tensor cores. With more, the first stages fill side by side,
    /// and so the very first is late.
    pub fn producers(&self, Choice { variant: Variant { tiling, .. }, .. }: Choice) -> u32 {
        let step = f64::from(tiling.pixels * tiling.filters * tiling.depth) / TERMS_PER_CLOCK;
        ((ISSUE_CLOCKS / step).ceil() as u32).min(Tiling::PRODUCER_WARPS)
    }

    /// An estimate in clocks. The rates are those of one SM, and the device gives the rest.
    fn time(
        &self,
        choice @ Choice { variant: Variant { tiling, .. }, splits, halo }: Choice,
    ) -> f64 {
        let [pixels, filters, depth] = [tiling.pixels, tiling.filters, tiling.depth].map(f64::from);
        let (area, blocks, loads) =
            (pixels * filters, self.tiles(choice) * splits, self.loads(choice));
        let waves = blocks.div_ceil(self.resident(splits)) as f64;
        let steps = (loads.div_ceil(splits) * self.steps(tiling) / loads) as f64;
        let epilogue = area / OUTPUTS_PER_CLOCK;
        if !self.is_hopper {
            let step = area * depth / PORTABLE_TERMS_PER_CLOCK + GATHER_CLOCKS;
            return waves
                * (steps * step
                    + 2.0 * epilogue
                    + if splits > 1 { SUM_KERNEL_CLOCKS } else { 0.0 });
        }
        let (bandwidth, reduction) = match splits {
            1 => (L2_BYTES_PER_CLOCK, 0.0),
            _ => (SPLIT_L2_BYTES_PER_CLOCK, CLUSTER_BARRIER_CLOCKS + area / PARTIAL_SUMS_PER_CLOCK),
        };
        let (warpgroups, row_bytes) = (pixels / f64::from(WARPGROUP_ROWS), f64::from(ROW_BYTES));
        let step = (area * depth / TERMS_PER_CLOCK).max(warpgroups * LEAST_STEP_CLOCKS);
        let input = halo.map_or(pixels * row_bytes, |halo| {
            warpgroups * f64::from(halo.load_bytes()) / self.taps as f64
        });
        let loading =
            blocks as f64 * steps * (input + filters * row_bytes) / (self.sms as f64 * bandwidth);
        (waves * (steps * step + epilogue)).max(loading + epilogue) + waves * reduction
    }

    pub fn choose(&self, kernel: ConvKernel) -> Result<Choice> {
        let variants = if self.is_hopper { &HOPPER[..] } else { &PORTABLE[..] }
            .iter()
            .filter(|variant| variant.input == self.input);
        let choices = |variant, splits| {
            [self.halo, None]
                .into_iter()
                .map(move |halo| Choice { variant, splits, halo })
                .filter(|&choice| self.fits(choice))
        };
        let named = |pixels, filters, splits: u32| {
            let sides = |variant: &Variant| (variant.tiling.pixels, variant.tiling.filters);
            let variant = *variants
                .clone()
                .find(|variant| sides(variant) == (pixels, filters))
                .ok_or_else(|| {
                    let allowed = Vec::from_iter(variants.clone().map(sides));
                    Error::invalid(
                        "the tile",
                        format_args!("({pixels}, {filters})"),
                        format_args!("one of {allowed:?}"),
                    )
                })?;
            check_range(
                "the number of splits",
                splits as usize,
                1,
                self.most_splits(variant.tiling),
            )?;
            Ok(choices(variant, splits as usize).next().expect("im2col always fits"))
        };
        match (kernel, self.input == F32) {
            (ConvKernel::V1, true) => named(64, 64, 1),
            (ConvKernel::V2, false) => named(128, 128, 1),
            (ConvKernel::V1, false) => Err(Error::invalid("the input of v1", "of 16 bits", "f32")),
            (ConvKernel::V2, true) => Err(Error::invalid("the input of v2", "f32", "f16 or bf16")),
            (ConvKernel::Tiles { pixels, filters, splits }, _) => named(pixels, filters, splits),
            (ConvKernel::Tuned, _) => Ok(remembered(self, || {
                let all = variants.clone().flat_map(|&variant| {
                    (1..=self.most_splits(variant.tiling))
                        .flat_map(move |splits| choices(variant, splits))
                });
                all.map(|choice| (self.time(choice), choice))
                    .min_by(|a, b| a.0.total_cmp(&b.0))
                    .expect("every type has a kernel")
                    .1
            })),
        }
    }
}

/// The search takes as long as a launch, and a model asks for the same few shapes again and again.
fn remembered(product: &Product, search: impl FnOnce() -> Choice) -> Choice {
    thread_local! {
        static FASTEST: RefCell<HashMap<Product, Choice>> = RefCell::default();
    }
    FASTEST.with_borrow_mut(|fastest| {
        if fastest.len() > MAX_REMEMBERED {
            fastest.clear();
        }
        *fastest.entry(*product).or_insert_with(search)
    })
}
