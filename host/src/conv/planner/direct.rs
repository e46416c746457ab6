//! Plans the direct kernels, for filters that each see only a few channels.

use bytemuck::Zeroable;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::conv::Params;
use kvferry_kernels::conv::direct::{
    DEPTHWISE, Depthwise, MAX_SHARED_BYTES, PATCH, Patch, Prefetch, THREADS,
};
use kvferry_kernels::manifest::Entry;

use super::{Conv2d, MAX_TILES, divisor, volume};
use crate::Element;
use crate::exec::compute::Computation;
use crate::types::launch::Hardware;

/// A block's vectors make up a cache line.
const MAX_VECTORS: u32 = 8;
/// With a stride of 2 the memory is the limit, and it serves whole pixels best.
const MAX_STRIDED_VECTORS: u32 = 18;
/// A smaller input is likely to be in L2 already.
const MIN_PREFETCHED_BYTES: u64 = 16 << 20;
/// A little more than the blocks that run together read.
const PREFETCH_LEAD: u64 = 2 << 20;
const MAX_PREFETCH_SHARE: u64 = 64 << 10;
/// Four blocks then fit an SM of Hopper, and hide each other's loads.
const ROOMY_BYTES: u32 = 56 << 10;
const MAX_TILE_WIDTH: u32 = 32;

/// A direct kernel's launch.
pub struct Direct<P> {
    entry: Entry,
    pub params: P,
    pub blocks: u32,
    shared_bytes: u32,
    description: String,
    reason: &'static str,
}

impl<P: bytemuck::Pod> Direct<P> {
    pub fn launch(self, hardware: Hardware, computation: &mut Computation) {
        let launch = computation.launch(self.entry, &self.params, self.blocks);
        (launch.grid.threads, launch.grid.shared_bytes) = (THREADS, self.shared_bytes);
        launch.uses_pdl = hardware.has_bulk;
        computation.summary += &format!(": {}", self.description);
        computation.reason = self.reason;
    }
}

/// The size of the fewest equal parts of `whole` that have at most `most`.
fn even_part(whole: u32, most: u32) -> u32 {
    whole.div_ceil(whole.div_ceil(most))
}

fn block_count(tiles: u32, filter_tiles: u32) -> Option<u32> {
    tiles.checked_mul(filter_tiles).filter(|&blocks| blocks as usize <= MAX_TILES)
}

/// Blocks go through the input in its order, so each takes an equal share.
fn prefetch(conv: &Conv2d, input: u64, blocks: u32) -> Prefetch {
    let all = 2 * volume(&conv.shape.input) as u64;
    // With a stride, a thread's own loads already keep the memory busy.
    let is_useful = all > MIN_PREFETCHED_BYTES && conv.shape.stride == [1; 2];
    Prefetch {
        address: input.wrapping_add(PREFETCH_LEAD),
        bytes: if is_useful { all - PREFETCH_LEAD } else { 0 },
        share_bytes: all.div_ceil(blocks.into()).next_multiple_of(128).min(MAX_PREFETCH_SHARE),
    }
}

/// `None` unless each channel has one filter of its own, and they make whole, aligned vectors.
pub fn depthwise(conv: &Conv2d, common: Params) -> Option<Direct<Depthwise>> {
    let Params { channels, depth: taps, output, .. } = common;
    let is_depthwise = common.group_channels == 1 && output.filters == channels;
    let is_vectorised =
        channels.is_multiple_of(8) && (common.input | common.weights).is_multiple_of(16);
    if !is_depthwise || !is_vectorised || taps > MAX_SHARED_BYTES / (32 * MAX_VECTORS) {
        return None;
    }
    let with_sizes = |sizes| {
        DEPTHWISE.iter().find(|variant| {
            variant.sizes == sizes && variant.is_bf16 == (conv.element == Element::Bf16)
        })
    };
    let own = with_sizes([common.filter_width.get(), common.stride[0]])
        .filter(|_| common.dilation[0] == 1);
    let variant = own.or(with_sizes([1, 1]))?;

    // Two vectors make a sector.
    let vectors = match channels / 8 {
        all @ ..=MAX_STRIDED_VECTORS if variant.sizes == [3, 2] && taps <= 9 => all,
        all => even_part(all, MAX_VECTORS).next_multiple_of(2).min(all),
    };
    let (block_strips, filter_tiles) = (THREADS / vectors, channels.div_ceil(8 * vectors));
    let row_strips = output.size[0].get().div_ceil(Depthwise::STRIP_PIXELS as u32);
    let strips = output.pixels / output.size[0].get() * row_strips;
    let blocks = block_count(strips.div_ceil(block_strips), filter_tiles)?;
    Some(Direct {
        entry: variant.entry,
        params: Depthwise {
            prefetch: prefetch(conv, common.input, blocks),
            common: Params {
                filter_tiles: Divisor::new(filter_tiles),
                steps: taps / variant.sizes[0],
                ..common
            },
            vectors: Divisor::new(vectors),
            block_strips,
            row_strips: Divisor::new(row_strips),
            strips,
            taps: Divisor::new(taps),
            unused: 0,
        },
        blocks,
        shared_bytes: 32 * vectors * taps,
        description: format!("depthwise in f32, {} taps at a time", variant.sizes[0]),
        reason: "each filter sees one channel",
    })
}

/// `None` if not even a small tile fits shared memory.
pub fn patch(conv: &Conv2d, common: Params, hardware: Hardware) -> Option<Direct<Patch>> {
    let (groups, group_filters) = (conv.shape.groups as u32, common.group_filters.get());
    // The most groups that an aligned run of filters, a power of two, belongs to.
    let groups_of = |run: u32| {
        let latest_start = group_filters - run.min(1 << group_filters.trailing_zeros());
        (latest_start + run).div_ceil(group_filters).min(groups)
    };
    let (taps, quads) = (common.depth / common.group_channels, common.group_channels.div_ceil(4));
    let steps = (taps * quads).div_ceil(4);
    if steps > MAX_SHARED_BYTES / (Patch::FILTERS * 4 * Patch::QUAD_BYTES) {
        return None;
    }
    // Two quads go together if a group's channels, and a filter's terms, are whole chunks.
    // A block's groups count as one if every block has as many of its own.
    let channels = common.group_channels;
    let is_regular =
        Patch::FILTERS.is_multiple_of(group_filters) && common.channels.is_multiple_of(8);
    let together = if is_regular { groups_of(Patch::FILTERS) } else { 1 };
    let copy_quads = [(common.input, together * channels), (common.weights, common.depth)].map(
        |(address, run)| match channels.is_multiple_of(4) && address.is_multiple_of(8) {
            true => 1 + u32::from(run.is_multiple_of(8) && address.is_multiple_of(16)),
            false => 0,
        },
    );
    let filter_tiles = common.output.filters.div_ceil(Patch::FILTERS);
    let sized = Patch {
        common: Params {
            per_tap: Divisor::new(quads),
            filter_tiles: Divisor::new(filter_tiles),
            steps,
            ..common
        },
        pixel_quads: Divisor::new(groups_of(Patch::FILTERS) * quads),
        filter_quads: Divisor::new(4 * steps),
        // With an odd number of steps in a row, four filters' loads meet in no bank.
        filter_pitch: 4 * Patch::QUAD_BYTES * (steps | 1),
        taps,
        passes: groups_of(8),
        images: conv.shape.input[0] as u32,
        copy_quads,
        is_interleaved: (groups_of(Patch::FILTERS) == 1).into(),
        ..Patch::zeroed()
    };
    let blocks = |params: &Patch| {
        let images = params.images.div_ceil(params.tile_images);
        block_count(images * params.tiles[0].get() * params.tiles[1].get(), filter_tiles)
    };
    let bytes = |params: &Patch| (params.zeros() + Patch::QUAD_BYTES).max(Patch::STAGING_BYTES);
    let tilings = || {
        [512, 256, 128, 64, 32]
            .into_iter()
            .filter(|&pixels| pixels <= 256 || groups == 1)
            .filter_map(|pixels| tiled(sized, pixels))
    };
    // A tile that gives each warp only one turn gains nothing from being cut further.
    let is_good = |params: &Patch| {
        let has_one_turn = params.tile_pixels() <= THREADS && params.tile_images == 1;
        bytes(params) <= ROOMY_BYTES && (has_one_turn || blocks(params) >= Some(2 * hardware.sms))
    };
    let params = tilings()
        .find(is_good)
        .or_else(|| tilings().find(|params| bytes(params) <= MAX_SHARED_BYTES))?;
    let fits = |shared: u32| shared == 8 || groups_of(shared) == 1;
    let variant = PATCH.iter().find(|variant| {
        fits(variant.sizes[0]) && variant.is_bf16 == (conv.element == Element::Bf16)
    })?;
    Some(Direct {
        entry: variant.entry,
        params,
        blocks: blocks(&params)?,
        shared_bytes: bytes(&params),
        description: format!(
            "mma.sync on patches for {} x {} x {} pixels",
            params.tile_images,
            params.tile_height.get(),
            params.tile_width.get()
        ),
        reason: "each filter sees few channels",
    })
}

/// With tiles of at most `pixels`, unless their patch is far too large.
fn tiled(sized: Patch, pixels: u32) -> Option<Patch> {
    let (common, extents) = (sized.common, sized.common.output.size.map(Divisor::get));
    let width = even_part(extents[0], MAX_TILE_WIDTH.min(pixels / 4));
    let tile = [width, even_part(extents[1], pixels / width)];
    let reach = common.reach(sized.taps - 1);
    let sides = [0, 1].map(|axis| {
        (tile[axis] as usize - 1) * common.stride[axis] as usize + reach[axis] as usize + 1
    });
    // Small images share a block, and so its weights.
    let tile_images =
        if tile == extents { (pixels / (tile[0] * tile[1])).min(sized.images) } else { 1 };
    let patch_pixels = sides[0].checked_mul(sides[1])?.checked_mul(tile_images as usize)?;
    let quads = patch_pixels.checked_mul(sized.pixel_quads.get() as usize)?;
    if quads > (MAX_SHARED_BYTES / Patch::QUAD_BYTES) as usize {
        return None;
    }
    let has_one_turn = tile[0] * tile[1] * tile_images <= THREADS;
    let with_padding = |padding| Patch {
        tile_width: Divisor::new(width),
        tile_height: Divisor::new(tile[1]),
        tile_images,
        tiles: [0, 1].map(|axis| Divisor::new(extents[axis].div_ceil(tile[axis]))),
        patch_width: divisor(sides[0]),
        patch_height: divisor(sides[1]),
        patch_pixels: patch_pixels as u32,
        weights: if has_one_turn || sized.is_interleaved != 0 { 0 } else { Patch::STAGING_BYTES },
        pixel_pitch: (sized.pixel_quads.get() + padding) * Patch::QUAD_BYTES,
        ..sized
    };
    let has_chunks = |params: &Patch| params.pixel_pitch.is_multiple_of(2 * Patch::QUAD_BYTES);
    let paddings = (0..=sized.pixel_quads.get().min(4)).map(with_padding);
    let mut best = paddings.min_by_key(|params| (bank_conflicts(params), !has_chunks(params)))?;
    if !has_chunks(&best) {
        best.copy_quads[0] = best.copy_quads[0].min(1);
    }
    let columns = sides[0] as u32 * best.pixel_quads.get() / best.copy_quads[0].max(1);
    Some(Patch { columns: Divisor::new(columns), bands: (THREADS / columns).max(1), ..best })
}

/// How many different quads share a bank, at worst, in the first load of half a warp.
fn bank_conflicts(params: &Patch) -> usize {
    let mut quads: [u32; 16] = std::array::from_fn(|lane| {
        (params.window(lane as u32 / 4) + params.term(lane as u32 % 4)).min(Patch::NO_TERM)
            / Patch::QUAD_BYTES
    });
    quads.sort_unstable_by_key(|&quad| (quad % 16, quad));
    let distinct = |bank: &[u32]| bank.chunk_by(u32::eq).count();
    quads.chunk_by(|a, b| a % 16 == b % 16).map(distinct).max().unwrap_or(1)
}
