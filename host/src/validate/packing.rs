//! Packed transfers of data with the spread of real KV, checked against each codec's promise.

use super::floats::{Floats, draws, in_parallel, normal, wrong};
use super::{Harness, Measurement, Place, Specimen, scattered_ids};
use crate::error::{check_equal, check_range};
use crate::{Codec, Element, Layout, Options, Pool, Result, Route, Shape, order, transfer};

/// The tokens and the channels that share a scale.
const GROUP: [usize; 2] = [16, 64];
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
    let row = shape.heads * shape.dim;
    let is_by_channel =
        codec == Codec::Int4 && (start / (shape.tokens * row)).is_multiple_of(shape.kv);
    let mut group = Vec::new();
    for at in 0..shape.tokens * row {
        let (token, channel) = (at / row, at % shape.dim);
        let (place, size, left, step) = match is_by_channel {
            true => (token, GROUP[0], shape.tokens - token, row),
            false => (channel, GROUP[1], shape.dim - channel, 1),
        };
        if !place.is_multiple_of(size) {
            continue;
        }
        group.clear();
        group.extend((0..size.min(left)).map(|own| start + at + own * step));
        let values = || group.iter().map(|&index| kv.get(index));
        let ends = [values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max)];
        for &index in &group {
            let (expected, found) = (kv.get(index), found.get(index));
            let bound = match codec {
                Codec::Lossless => 0.0,
                Codec::Int8 => ends[1].max(-ends[0]) / 125.0,
                Codec::Int4 => (ends[1] - ends[0]) / 29.0 + found.abs() / 256.0,
            };
            if found.is_nan() || (found - expected).abs() > bound {
                let expected = format_args!("within {bound:e} of {expected}");
                return Err(wrong(format!("element {index} after {codec}"), found, expected));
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
            assert!(error.to_string().contains("element 2303"), "{error}");
        }
    }
}
