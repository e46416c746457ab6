//! An attention's data on the host.

use std::sync::LazyLock;

use super::placement::{Form, Placement};
use super::{AttentionJob, MaskPattern};
use crate::error::check_range;
use crate::validate::floats::{Floats, POISON, draws, normal};
use crate::{AttentionShape, Diagonal, Element, Fp8, Result};

const HIDDEN_SQUARE: usize = 256;
pub const VALUE_SCALE: f32 = 0.03;

pub struct Problem {
    pub job: AttentionJob,
    /// Of Q, K, V and the output.
    pub placements: [Placement; 4],
    /// FP8 is held as the 16-bit floats of the same values, before their scales.
    pub inputs: [Floats; 3],
    /// Each of these is empty if the job has none.
    pub mask: Vec<bool>,
    pub bias: Floats,
    pub sinks: Floats,
    /// For each KV head. They are 1 unless the cache holds FP8.
    pub key_scales: Floats,
}

/// The value of a finite code.
fn from_fp8(format: Fp8, code: u8) -> f32 {
    let (fraction_bits, steps_in_one) =
        if format == Fp8::E4M3 { (3, 1 << 10) } else { (2, 1 << 17) };
    let (exponent, fraction) =
        ((code & 127) >> fraction_bits, u64::from(code) % (1 << fraction_bits));
    let steps =
        if exponent == 0 { 2 * fraction } else { ((1 << fraction_bits) + fraction) << exponent };
    steps as f32 / if code < 128 { steps_in_one } else { -steps_in_one } as f32
}

/// Rounds towards zero. A NaN stays one.
fn to_fp8(format: Fp8, value: f32) -> u8 {
    static MAGNITUDES: LazyLock<[Vec<f32>; 2]> = LazyLock::new(|| {
        [(Fp8::E4M3, 127), (Fp8::E5M2, 124)]
            .map(|(format, finite)| (1..finite).map(|code| from_fp8(format, code)).collect())
    });
    let magnitudes = &MAGNITUDES[usize::from(format == Fp8::E5M2)];
    let code = magnitudes.partition_point(|&own| own <= value.abs()) as u8;
    if value.is_nan() { POISON } else { code | u8::from(value < 0.0) << 7 }
}

fn floats_of(element: Element, values: impl ExactSizeIterator<Item = f32>) -> Floats {
    let mut floats = Floats::poisoned(element, values.len());
    values.enumerate().for_each(|(at, value)| floats.set(at, value));
    floats
}

/// Of the queries for side 0, and of the keys for side 1.
fn starts(job: &AttentionJob, side: usize, seed: u64) -> Vec<i32> {
    let mut starts = vec![0];
    for (sequence, draw) in draws(job.shape.batch, seed).into_iter().enumerate() {
        let most = [job.shape.queries, job.shape.keys][side];
        let short =
            job.short_queries.filter(|_| job.is_ragged[0] && side == 0 && sequence % 2 == 1);
        let most = most.min(short.unwrap_or(most));
        let spare = if job.is_ragged[side] { most - most / 2 } else { 0 };
        starts.push(starts[sequence] + (most - usize::from(draw) * (spare + 1) / 65_536) as i32);
    }
    starts
}

impl Problem {
    pub fn new(job: &AttentionJob) -> Result<Self> {
        let AttentionShape { batch, heads, kv_heads, queries, keys, dim } = job.shape;
        let value_dim = job.value_dim.unwrap_or(dim);
        crate::attention::planner::check_shape(&job.shape, value_dim, job.fp8_cache.is_some())?;
        check_range("the number of tokens", batch * queries.max(keys), 0, i32::MAX as usize)?;
        check_range("the size of a page", job.page_tokens.unwrap_or(1), 1, 1 << 20)?;
        if job.has_values_in_keys {
            check_range("the head size of V, which is the start of K,", value_dim, 0, dim)?;
        }
        let seed = |part: u64| job.seed.wrapping_mul(8).wrapping_add(part);
        let [query_starts, key_starts] = [0, 1].map(|side| starts(job, side, seed(side as u64)));
        let [q, kv, out] =
            job.is_packed.map(|is_packed| if is_packed { Form::Packed } else { Form::Padded });
        let kv = job.page_tokens.map_or(kv, Form::Paged);
        let placements = [
            Placement::new(q, [heads, queries, dim], &query_starts),
            Placement::new(kv, [kv_heads, keys, dim], &key_starts),
            Placement::new(kv, [kv_heads, keys, value_dim], &key_starts),
            Placement::new(out, [heads, queries, value_dim], &query_starts),
        ];
        let key_scale = |head: usize| {
            if job.fp8_cache.is_some() { 0.02 + 0.01 * (head % 3) as f32 } else { 1.0 }
        };
        let sinks = draws(if job.has_sinks { heads } else { 0 }, seed(6));
        let sink_type = [Element::F32, job.element][job.seed as usize % 2];
        let mut problem = Self {
            job: *job,
            inputs: [0, 1, 2].map(|tensor| Floats::poisoned(job.element, placements[tensor].len)),
            placements,
            mask: Vec::new(),
            bias: Floats::poisoned(Element::F32, 0),
            sinks: floats_of(sink_type, sinks.into_iter().map(|draw| 4.0 + 2.0 * normal(draw))),
            key_scales: floats_of(Element::F32, (0..kv_heads).map(key_scale)),
        };
        (0..3).for_each(|tensor| problem.fill(tensor, seed(2 + tensor as u64)));

        if !matches!(job.mask, MaskPattern::None | MaskPattern::Causal | MaskPattern::Window(..)) {
            let draws = draws(problem.strides(problem.mask_axes()).1, seed(5));
            let corner = |at: usize| {
                at - at % keys % HIDDEN_SQUARE - at / keys % queries % HIDDEN_SQUARE * keys
            };
            let is_hidden =
                |at| job.mask == MaskPattern::RandomBlocks && draws[corner(at)] & 2 == 0;
            problem.mask.extend((0..draws.len()).map(|at| draws[at] & 1 == 1 && !is_hidden(at)));
        }
        if let Some((element, varies)) = job.bias {
            let value =
                |draw: u16| if draw.is_multiple_of(8) { f32::NEG_INFINITY } else { normal(draw) };
            problem.bias = floats_of(
                element,
                draws(problem.strides(varies).1, seed(7)).into_iter().map(value),
            );
        }
        Ok(problem)
    }

    /// Fills the tokens of Q, K or V that are used.
    fn fill(&mut self, tensor: usize, seed: u64) {
        let placement = self.placements[tensor].clone();
        let draws = draws(placement.len, seed);
        for place @ [batch, head, token] in placement.places() {
            let queries = self.placements[0].length(batch);
            let last = self.window(batch, queries.saturating_sub(1));
            let used = if tensor == 0 { 0..queries } else { self.window(batch, 0).start..last.end };
            if !used.contains(&token) {
                continue;
            }
            let (first, scale) = (placement.offset(place), self.scale(tensor, head) as f32);
            for column in 0..placement.dim {
                let value = match (tensor, self.job.fp8_cache, normal(draws[first + column])) {
                    (2, ..) if self.job.has_values_in_keys => {
                        self.inputs[1].get(self.placements[1].offset(place) + column) as f32
                    }
                    (1 | 2, Some(format), value) => from_fp8(format, to_fp8(format, value / scale)),
                    (.., value) => value,
                };
                self.inputs[tensor].set(first + column, value);
            }
        }
    }

    /// What a head's stored values of Q, K or V are multiplied by.
    pub fn scale(&self, tensor: usize, head: usize) -> f64 {
        match tensor {
            0 => 1.0,
            2 if self.job.fp8_cache.is_some() && !self.job.has_values_in_keys => VALUE_SCALE.into(),
            _ => self.key_scales.get(head),
        }
    }

    /// Q, K or V as the device holds it.
    pub fn stored_bytes(&self, tensor: usize) -> Vec<u8> {
        let floats = &self.inputs[tensor];
        let Some(format) = self.job.fp8_cache.filter(|_| tensor != 0) else {
            return floats.bytes.clone();
        };
        (0..self.placements[tensor].len).map(|at| to_fp8(format, floats.get(at) as f32)).collect()
    }

    /// The strides and the length of an array that varies along some of batch, head, query and key.
    pub fn strides(&self, varies: [bool; 4]) -> ([usize; 4], usize) {
        let AttentionShape { batch, heads, queries, keys, .. } = self.job.shape;
        let (mut strides, mut len) = ([0; 4], 1);
        for axis in (0..4).rev().filter(|&axis| varies[axis]) {
            (strides[axis], len) = (len, len * [batch, heads, queries, keys][axis]);
        }
        (strides, len)
    }

    fn mask_axes(&self) -> [bool; 4] {
        [true, self.job.mask == MaskPattern::RandomByHead, true, true]
    }

    pub fn mask_strides(&self) -> [usize; 4] {
        self.strides(self.mask_axes()).0
    }

    /// The query starts, the key starts and the block table.
    pub fn tables(&self) -> [&[i32]; 3] {
        [&self.placements[0].starts, &self.placements[1].starts, &self.placements[1].block_table]
    }

    pub fn mask_bytes(&self) -> Vec<u8> {
        match self.job.mask {
            MaskPattern::RandomHalves => self
                .mask
                .iter()
                .flat_map(|&shows| half::f16::from(u8::from(shows)).to_le_bytes())
                .collect(),
            _ => self.mask.iter().map(|&shows| shows.into()).collect(),
        }
    }

    pub fn window(&self, batch: usize, query: usize) -> std::ops::Range<usize> {
        let [queries, keys] = [0, 1].map(|side| self.placements[side].length(batch) as i128);
        let own = query as i128
            + if self.job.diagonal == Diagonal::BottomRight { keys - queries } else { 0 };
        let (first, last) = match self.job.mask {
            MaskPattern::Causal => (0, own),
            MaskPattern::Window(before, after) => (own - before as i128, own + after as i128),
            _ => (0, keys),
        };
        first.clamp(0, keys) as usize..(last + 1).clamp(0, keys) as usize
    }

    pub fn operations(&self) -> u64 {
        let AttentionShape { batch, heads, dim, .. } = self.job.shape;
        let pairs = |batch| {
            (0..self.placements[0].length(batch))
                .map(move |query| self.window(batch, query).len() as u64)
        };
        (0..batch).flat_map(pairs).sum::<u64>()
            * (2 * heads * (dim + self.placements[2].dim)) as u64
    }
}
