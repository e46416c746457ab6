//! Packed transfers of data with the spread of real KV, checked against each codec's promise.

use super::floats::{Floats, draws, in_parallel, normal, wrong};
use super::{Harness, Measurement, Place, Specimen, scattered_ids};
use crate::error::{check_equal, check_range};
use crate::{Codec, Element, Layout, Options, Pool, Result, Route, Shape, order, transfer};

/// The channels of a token that are rounded together.
const GROUP: usize = 64;
/// The data repeats after about this many elements, a prime, so that no two blocks are alike.
const PERIOD: usize = 1_000_003;

/// Normal values, of which a few channels are larger, as in keys.
fn realistic(len: usize, dim: usize) -> Floats {
    let (mut kv, draws) = (Floats::poisoned(Element::Bf16, len), draws(PERIOD, 0));
    for (index, &draw) in (0..len).zip(draws.iter().cycle()) {
        kv.set(index, normal(draw) * if (index % dim).is_multiple_of(29) { 6.0 } else { 1.0 });
    }
    kv
}

/// Checks one layer's K or V of one block, which is `token head dim` from `start`.
fn check(codec: Codec, [kv, found]: [&Floats; 2], start: usize, shape: Shape) -> Result<()> {
    let is_keys = (start / (shape.tokens * shape.heads * shape.dim)).is_multiple_of(shape.kv);
    // A latent is rounded as values in int8, and their bound is the wider.
    let is_keys = is_keys && (shape.kv == 2 || codec != Codec::Int8);
    let share = match (codec, is_keys) {
        (Codec::Lossless, _) => 0.0,
        (Codec::Int8, true) => 1.0 / 40.0,
        (Codec::Int8, false) => 1.0 / 15.0,
        (Codec::Int4, true) => 1.0 / 10.0,
        (Codec::Int4, false) => 0.51,
    };
    // Keys are measured by their largest element, and values by their length.
    let size = |values: &mut dyn Iterator<Item = f64>| match is_keys {
        true => values
            .fold(0.0, |most, own| if own.abs() > most || own.is_nan() { own.abs() } else { most }),
        false => values.map(|own| own * own).sum::<f64>().sqrt(),
    };
    for row in (0..shape.tokens * shape.heads).map(|row| start + row * shape.dim) {
        for first in (row..row + shape.dim).step_by(GROUP) {
            let group = first..(first + GROUP).min(row + shape.dim);
            let error = size(&mut group.clone().map(|index| found.get(index) - kv.get(index)));
            let rounding = if codec == Codec::Lossless {
                0.0
            } else {
                size(&mut group.clone().map(|index| found.get(index))) / 256.0
            };
            let bound = share * size(&mut group.clone().map(|index| kv.get(index))) + rounding;
            if error.is_nan() || error > bound {
                return Err(wrong(
                    format!("the error of elements {group:?} after {codec}"),
                    error,
                    format_args!("at most {bound:e}"),
                ));
            }
        }
    }
    Ok(())
}

impl Harness<'_> {
    /// Checks and times packing the bf16 blocks of `shape` into a pool on the host, and then
    /// unpacking them. Both sides are scattered, and the ceiling is a copy of the unpacked bytes.
    /// With no GPU, it is all in ordinary memory.
    pub fn packing(
        &self,
        codec: Codec,
        shape: Shape,
        options: &Options,
    ) -> Result<[Measurement; 2]> {
        check_equal("the size of an element to pack", shape.element_bytes, 2)?;
        let (device, layout) = (self.device(), Layout::new(shape, order::OPERATIONAL)?);
        let bytes = layout.parts() * layout.part_bytes();
        check_range("the number of bytes to pack", bytes, 1, isize::MAX as usize)?;
        let (places, direct) = match device.info() {
            Some(_) => ([Place::Device, Place::Pinned], Route::Loop),
            None => ([Place::Pageable; 2], Route::Cpu),
        };
        let own = Specimen::new(device, places[0], bytes)?;
        let plain = Pool::new(device, layout, [own.memory()])?;
        let packed_bytes = shape.blocks * plain.packed_block_bytes(codec, Element::Bf16)?;
        let host = Specimen::new(device, places[1], packed_bytes + bytes)?;
        let packed = Pool::packed(&plain, codec, Element::Bf16, shape.blocks, host.memory())?;
        let pools = [plain, packed];
        let memories = [own.memory(), host.memory().slice(packed_bytes..)?];
        let ids = [1, 2].map(|seed| scattered_ids(shape.blocks, shape.blocks, seed));
        let plan = |from: usize| {
            transfer(&pools[from], &pools[1 - from], &ids[from], &ids[1 - from]).plan(options)
        };

        let kv = realistic(bytes / 2, shape.dim);
        device.write(own.memory(), &kv.bytes)?;
        plan(0)?.run()?;
        own.reset()?;
        plan(1)?.run()?;
        let found = Floats { element: kv.element, bytes: device.read(own.memory())? };
        let starts = Vec::from_iter((0..bytes / 2).step_by(shape.tokens * shape.heads * shape.dim));
        let checks = in_parallel(&starts, |start| check(codec, [&kv, &found], start, shape));
        checks.into_iter().collect::<Result<()>>()?;

        let measure = |from: usize| {
            let pair = (memories[from], memories[1 - from]);
            let ceiling = device.plan_copy([pair], &Options::new().route(direct))?;
            let timings = self.race(2, |index| {
                self.stopwatch.time_plan(&if index == 0 { ceiling.clone() } else { plan(from)? })
            })?;
            Result::Ok(Measurement {
                name: format!("{codec} {}", ["out", "back"][from]),
                route: plan(from)?.route(),
                bytes: bytes as u64,
                timing: timings[1],
                ceiling: timings[0],
            })
        };
        Ok([measure(0)?, measure(1)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_past_the_promise_is_found() {
        let shape =
            Shape { blocks: 1, layers: 1, kv: 2, tokens: 16, heads: 2, dim: 72, element_bytes: 2 };
        let kv = realistic(16 * 2 * 72, shape.dim);
        for (codec, error) in Codec::ALL.into_iter().zip([0.02, 0.5, 2.0]) {
            let mut found = kv.clone();
            check(codec, [&kv, &found], 0, shape).unwrap();
            found.set(2303, kv.get(2303) as f32 + error);
            let error = check(codec, [&kv, &found], 0, shape).unwrap_err();
            assert!(error.to_string().contains("elements 2296..2304"), "{error}");
        }
    }
}
