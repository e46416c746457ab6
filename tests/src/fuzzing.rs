//! What the fuzzer does with its bytes. The seeded suites feed it too.
//!
//! Arguments are arbitrary. A plan that is accepted is run, and must move exactly what the oracle
//! says, which leaves every guard byte alone.

use std::ops::Range;

use kvferry::validate::{Piece, Place, PoolSpecimen, Specimen, Trial};
use kvferry::{
    Attention, AttentionShape, Conv2d, ConvShape, DenseMask, Device, Element, Layout, Options,
    Route, Shape, Tokens, Transfer,
};

use crate::support::pools::Move;

const MAX_POOL_BYTES: usize = 1 << 16;
const ARENA_BYTES: usize = 1 << 14;

/// Reads choices from bytes, and zeros once they run out.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.0.split_off_first().copied().unwrap_or(0)) % limit
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly from 1 to `usual`; else 0, or near a power of two.
    pub fn size(&mut self, usual: usize) -> usize {
        match self.below(256) {
            255 => 0,
            252.. => 1usize
                .unbounded_shl(self.below(65) as u32)
                .wrapping_add(self.below(3))
                .wrapping_sub(1),
            choice => 1 + choice % usual,
        }
    }

    pub fn shape(&mut self) -> Shape {
        let [blocks, layers, kv, tokens, heads, dim] =
            [6, 3, 2, 4, 3, 20].map(|usual| self.size(usual));
        Shape {
            blocks,
            layers,
            kv,
            tokens,
            heads,
            dim,
            element_bytes: self.pick(&[1, 2, 4, 8, 1, 2, 1, 3]),
        }
    }

    /// An order, and strides for it unless it is packed.
    pub fn order(&mut self) -> (String, Option<Vec<isize>>) {
        let mut words = vec!["block", "layer", "kv", "token", "head", "dim"];
        (0..self.below(4)).for_each(|_| words.swap(self.below(6), self.below(6)));
        let listed = self.below(3);
        words.insert(listed, self.pick(&["|", "|", "|", "|", "|", "|", "||", "dim"]));
        let mut names = 6 - listed;
        // Rarely, so that most orders stay valid: a split axis, a group, or a stray piece of either.
        while self.below(8) == 7 {
            let place = self.below(words.len() + 1);
            let word = self.pick(&[
                "head=2",
                "dim=2",
                "dim=4",
                "layer=2",
                "token=2",
                "kv=1",
                "block=2",
                "head=0",
                "dim=",
                "=",
                "(",
                ")",
                "dim=18446744073709551615",
            ]);
            words.insert(place, word);
            names += usize::from(word.len() > 1);
            if word == "(" {
                words.insert((place + 3).min(words.len()), ")");
            }
        }
        let stride = |_| (self.size(250) as isize).wrapping_mul(self.pick(&[1, 8, -8, 64]));
        let strides = Vec::from_iter((0..names).map(stride));
        (words.join(" "), (self.below(4) == 3).then_some(strides))
    }

    pub fn ids(&mut self, count: usize, usual: usize) -> Vec<i64> {
        (0..count).map(|_| self.size(usual).wrapping_sub(1) as i64).collect()
    }

    fn range(&mut self, extent: usize) -> Range<usize> {
        if self.below(4) < 3 { 0..extent } else { self.size(3).wrapping_sub(1)..self.size(3) }
    }

    fn place(&mut self, device: &Device) -> Place {
        if device.info().is_some() {
            self.pick(&[Place::Device, Place::Pinned, Place::Device, Place::Pageable])
        } else {
            Place::Pageable
        }
    }

    fn options(&mut self) -> Options {
        let route = self.pick(&[
            Route::Auto,
            Route::Kernel,
            Route::Staged,
            Route::Auto,
            Route::CopyEngine,
            Route::Pitched,
            Route::Batch,
            Route::Cpu,
        ]);
        let options =
            Options::new().route(route).staging_bytes(self.size(8).wrapping_mul(1024) % (1 << 24));
        if self.below(2) == 1 { options.max_sms(self.size(4) as u32) } else { options }
    }

    fn pool(&mut self, device: &Device, shape: Shape) -> Option<PoolSpecimen> {
        let layout = match self.order() {
            (order, None) => Layout::new(shape, &order),
            (order, Some(strides)) => Layout::strided(shape, &order, &strides),
        };
        let layout = layout.ok()?;
        // The oracle lists every element, also where strides of 0 make a vast pool fit.
        let elements = [shape.layers, shape.kv, shape.tokens, shape.heads, shape.dim]
            .into_iter()
            .fold(1usize, |all, extent| all.saturating_mul(extent.max(1)));
        let is_small = layout.parts() <= 256
            && layout.parts().max(1).saturating_mul(layout.part_bytes()).max(elements)
                <= MAX_POOL_BYTES;
        is_small.then(|| PoolSpecimen::new(device, self.place(device), layout).unwrap())
    }
}

/// Returns whether a plan was accepted.
pub fn plan_and_run(device: &Device, bytes: &[u8]) -> bool {
    let choices = &mut Choices(bytes);
    let operation =
        choices.pick(&[transfer, transfer, transfer, transfer, pitched, attention, conv, arrays]);
    operation(device, choices).is_some()
}

fn transfer(device: &Device, choices: &mut Choices) -> Option<()> {
    let shape = choices.shape();
    let other = match choices.below(4) {
        3 => choices.shape(),
        2 => Shape { blocks: choices.size(6), tokens: choices.size(8), ..shape },
        _ => shape,
    };
    let (src, dst) = (choices.pool(device, shape)?, choices.pool(device, other)?);
    let (count, by_token) = (choices.below(5), choices.below(2) == 1);
    let mut moved = Move {
        pools: [&src, &dst],
        ids: [(); 2].map(|()| choices.ids(count, if by_token { 8 } else { 3 })),
        by_token,
        layers: [shape, other].map(|shape| choices.range(shape.layers)),
        heads: [shape, other].map(|shape| choices.range(shape.heads)),
    };
    let transfer =
        if choices.below(4) == 3 { moved.transfer().by_layer() } else { moved.transfer() };
    let options = choices.options();
    let padding = (choices.below(4) == 3).then(|| choices.ids(1, 3)[0]);
    let plan = padding.into_iter().fold(transfer, Transfer::padding_id).plan(&options).ok()?;
    moved.ids[1].iter_mut().filter(|id| Some(**id) == padding).for_each(|id| *id = -1);
    moved.trial().verify(|| plan.run()).unwrap_or_else(|error| panic!("{error}: {plan}"));
    Some(())
}

/// A layout that is worked out from arrays must take up exactly their bytes.
fn arrays(_: &Device, choices: &mut Choices) -> Option<()> {
    let (order, _) = choices.order();
    let [lengths, extents] = [choices.below(3), choices.below(8)]
        .map(|count| Vec::from_iter((0..count).map(|_| choices.size(8))));
    let strides = Vec::from_iter(extents.iter().map(|_| choices.size(250) as isize));
    let layout = Layout::of_arrays(&order, &lengths, &extents, &strides, 1).ok()?;
    let reach = extents
        .iter()
        .zip(&strides)
        .map(|(extent, stride)| Some(extent.checked_sub(1)? * stride.unsigned_abs()));
    assert_eq!(
        layout.part_bytes(),
        reach.sum::<Option<usize>>().map_or(0, |reach| reach + 1),
        "{order}"
    );
    assert_eq!(layout.parts(), lengths.iter().product::<usize>(), "{order}");
    Some(())
}

fn pitched(device: &Device, choices: &mut Choices) -> Option<()> {
    let [src, dst] =
        [(); 2].map(|()| Specimen::new(device, choices.place(device), ARENA_BYTES).unwrap());
    let [from, to, width, rows] = [250, 250, 100, 60].map(|usual| choices.size(usual));
    let plan = device
        .plan_pitched((src.memory(), from), (dst.memory(), to), width, rows, &choices.options())
        .ok()?;
    let pieces = (0..if width == 0 { 0 } else { rows }).map(|row| Piece {
        src: row * from,
        dst: row * to,
        bytes: width,
    });
    Trial::new(&src, &dst, pieces.collect())
        .verify(|| plan.run())
        .unwrap_or_else(|error| panic!("{error}: {plan}"));
    Some(())
}

/// Whether a strided tensor of 16-bit elements lies inside an arena.
fn fits(extents: &[usize], strides: &[usize]) -> bool {
    let last = || {
        extents
            .iter()
            .zip(strides)
            .map(|(&extent, &stride)| (extent as u128 - 1) * stride as u128)
            .sum::<u128>()
    };
    extents.contains(&0) || 2 * last() < ARENA_BYTES as u128
}

fn attention(device: &Device, choices: &mut Choices) -> Option<()> {
    let (input, output) = (device.alloc(ARENA_BYTES).ok()?, device.alloc(ARENA_BYTES).ok()?);
    let [batch, group, kv_heads, queries, keys, chunks] =
        [2, 2, 2, 4, 9, 3].map(|usual| choices.size(usual));
    let (heads, dim) = (group.wrapping_mul(kv_heads), chunks.wrapping_mul(8));
    let [read, written] =
        [(); 2].map(|()| [512, 128, 32].map(|unit| choices.size(3).wrapping_mul(unit)));
    let (q, out) = (Tokens::padded_strided(&input, read), Tokens::padded_strided(&output, written));
    let (form, pages) = (choices.below(3), choices.size(20));
    let kv =
        [q, Tokens::packed_strided(&input, [read[1], read[2]]), Tokens::paged(&input, pages, read)]
            [form];
    let mut attention = Attention::new(
        AttentionShape { batch, heads, kv_heads, queries, keys, dim },
        Element::F16,
        q,
        kv,
        kv,
        out,
    );
    let table = choices.ids(batch % 4 + form % 2, 6);
    attention =
        [attention.clone(), attention.clone().key_starts(&table), attention.block_table(&table)]
            [form]
            .clone();
    if choices.below(3) == 2 {
        attention = attention.mask(DenseMask::halves(&input).strides([
            choices.size(99),
            0,
            choices.size(99),
        ]));
    }
    let workspace = device
        .alloc(attention.workspace_bytes(device).ok().filter(|&bytes| bytes < 1 << 20)?)
        .ok()?;
    drop(
        attention
            .window(choices.size(9), choices.size(9))
            .workspace(&workspace)
            .plan(device)
            .ok()?,
    );
    let inside = |extents: [usize; 3], strides: [usize; 3]| {
        fits(&[&extents[..], &[dim]].concat(), &[&strides[..], &[1]].concat())
    };
    let last = table.iter().copied().max().unwrap_or(0).max(0) as usize;
    let kv_extents = [
        [batch, kv_heads, keys],
        [1, kv_heads, last],
        [usize::from(keys != 0) * (last + 1), kv_heads, pages],
    ][form];
    assert!(
        [batch, heads, queries].contains(&0)
            || inside([batch, heads, queries], read)
                && inside([batch, heads, queries], written)
                && inside(kv_extents, read)
    );
    Some(())
}

fn conv(device: &Device, choices: &mut Choices) -> Option<()> {
    let (input, output) = (device.alloc(ARENA_BYTES).ok()?, device.alloc(ARENA_BYTES).ok()?);
    let [images, height, width, channels, filters, down, across] =
        [2, 8, 8, 16, 8, 3, 3].map(|usual| choices.size(usual));
    let [stride, padding, dilation] = [(); 3].map(|()| [choices.size(2), choices.size(2)]);
    let shape =
        ConvShape::new([images, height, width, channels], [filters, down, across, channels])
            .stride(stride)
            .padding(padding)
            .dilation(dilation);
    let strides = [2048, 128, 8].map(|unit| choices.size(2).wrapping_mul(unit));
    drop(
        Conv2d::new(shape, Element::F16, &input, &input, &output)
            .output_strides(strides)
            .plan(device)
            .ok()?,
    );
    let (extents, is_small) =
        (shape.output().unwrap(), |extents: [usize; 4]| fits(&[extents.iter().product()], &[1]));
    assert!(
        extents.contains(&0)
            || is_small(shape.input)
                && is_small(shape.weights)
                && fits(&extents, &[&strides[..], &[1]].concat())
    );
    Some(())
}
