//! Attention with few queries.

use kvferry::validate::{AttentionJob, AttentionTrial, MaskPattern};
use kvferry::{Device, Diagonal, Element, Fp8};

use super::attention::{TYPES, job_with, shape, verify};
use crate::support::seeds;

pub fn random_jobs(device: &Device) {
    for (seed, mut rng) in seeds(160) {
        let sizes = [
            [16, 48],
            [64, 64],
            [80, 80],
            [128, 128],
            [128, 128],
            [192, 128],
            [256, 256],
            [512, 512],
            [576, 512],
        ];
        let [dim, value_dim] = sizes[seed as usize % sizes.len()];
        let (kv_heads, group) = (rng.usize(1..3), rng.choice([1, 2, 3, 4, 8, 16, 37]).unwrap());
        let queries = rng.choice([1, 1, 1, 2, 3, 5, 8, 8, 29]).unwrap();
        let batch = if group * queries * dim < 1024 {
            rng.choice([1, 3, 40]).unwrap()
        } else {
            rng.usize(1..4)
        };
        let keys = rng.usize(1..1500) >> rng.u32(0..4);
        let mut job =
            AttentionJob::new(shape([batch, kv_heads * group, kv_heads], queries, keys, dim));
        let window = MaskPattern::Window(rng.usize(0..300), rng.usize(0..4));
        let dense =
            rng.choice([MaskPattern::Random, MaskPattern::RandomHalves, MaskPattern::RandomByHead]);
        job.mask =
            rng.choice([MaskPattern::None, MaskPattern::Causal, window, dense.unwrap()]).unwrap();
        job.element = if rng.bool() { Element::F16 } else { Element::Bf16 };
        job.diagonal = if rng.u8(0..4) == 0 { Diagonal::TopLeft } else { Diagonal::BottomRight };
        (job.is_ragged, job.is_packed) =
            ([(); 2].map(|()| rng.bool()), [(); 3].map(|()| rng.bool()));
        job.page_tokens = rng.choice([1, 7, 16, 16, 64, 256]).filter(|_| rng.u8(0..4) != 0);
        job.value_dim = Some(value_dim);
        job.has_values_in_keys = value_dim <= dim && rng.u8(0..4) < if dim > 256 { 3 } else { 1 };
        job.fp8_cache = rng.choice([Fp8::E4M3, Fp8::E5M2]).filter(|_| rng.u8(0..3) == 0);
        job.has_sinks = rng.u8(0..3) == 0;
        job.softcap = rng.choice([2.0, 30.0]).filter(|_| rng.u8(0..3) == 0);
        let bias_type = rng.choice([Element::F16, Element::Bf16, Element::F32]).unwrap();
        job.bias = Some((bias_type, [rng.bool(), rng.bool(), rng.bool(), true]))
            .filter(|_| rng.u8(0..4) == 0);
        job.seed = seed;
        verify(device, &job);
    }
}

fn latent([batch, heads]: [usize; 2], queries: usize, keys: usize) -> AttentionJob {
    job_with(shape([batch, heads, 1], queries, keys, 576), |job| {
        (job.value_dim, job.has_values_in_keys, job.page_tokens) = (Some(512), true, Some(64));
        (job.element, job.mask, job.is_ragged) =
            (Element::Bf16, MaskPattern::Causal, [false, true]);
    })
}

pub fn latent_attention(device: &Device) {
    for (counts, queries, keys, page_tokens) in [
        ([1, 16], 1, 9000, Some(64)),
        ([3, 128], 1, 2000, Some(16)),
        ([2, 72], 2, 700, None),
        ([300, 16], 1, 150, Some(32)),
        ([2, 16], 100, 300, Some(256)),
    ] {
        let mut job = latent(counts, queries, keys);
        job.page_tokens = page_tokens;
        verify(device, &job);
    }
}

/// Blocks take several pieces, and work tiles are split into more pieces than are merged at once.
pub fn many_short_and_few_long(device: &Device) {
    for (counts, keys) in [([700, 4, 2], 200), ([1, 4, 1], 70_000), ([5, 8, 2], 9000)] {
        for fp8_cache in [None, Some(Fp8::E4M3)] {
            let job = job_with(shape(counts, 1, keys, 64), |job| {
                (job.is_ragged, job.page_tokens, job.fp8_cache) =
                    ([false, true], Some(16), fp8_cache);
            });
            verify(device, &job);
        }
    }
}

/// One for each kernel, small enough to run under racecheck.
pub fn sampler(device: &Device) {
    for (dim, group) in [(64, 1), (128, 20), (256, 9), (512, 2)] {
        for (element, fp8_cache) in TYPES {
            let job = job_with(shape([2, group, 1], 2, 330, dim), |job| {
                (job.element, job.fp8_cache, job.has_sinks) = (element, fp8_cache, true);
                (job.is_ragged, job.page_tokens) = ([true; 2], Some(16));
                job.bias = Some((Element::F32, [true; 4]));
            });
            verify(device, &job);
        }
    }
    for element in [Element::F16, Element::Bf16] {
        let mut job = latent([2, 70], 1, 600);
        (job.element, job.mask) = (element, MaskPattern::Window(400, 0));
        verify(device, &job);
    }
}

pub fn repeats_bit_for_bit(device: &Device) {
    let ragged = job_with(shape([37, 8, 2], 3, 2000, 128), |job| job.is_ragged = [true; 2]);
    for job in [ragged, latent([9, 128], 1, 1500)] {
        let trial = AttentionTrial::new(device, &job).unwrap();
        let first = trial.run(trial.attention()).unwrap();
        for repeat in 1..100 {
            assert!(trial.run(trial.attention()).unwrap() == first, "repeat {repeat}");
        }
    }
}

/// The first sequence is run among the others, and then with theirs cut to nothing.
pub fn an_invariant_result_does_not_depend_on_the_batch(device: &Device) {
    const KEYS: usize = 3000;
    let [trial, of_fp8] = [None, Some(Fp8::E4M3)].map(|fp8_cache| {
        let job = job_with(shape([6, 8, 2], 40, KEYS, 128), |job| {
            (job.mask, job.fp8_cache) = (MaskPattern::Causal, fp8_cache)
        });
        AttentionTrial::new(device, &job).unwrap()
    });
    // Each changes kernels between its two middle lengths.
    let lengths =
        [[1, 8, 9, 40].map(|own| (&trial, own)), [1, 32, 33, 40].map(|own| (&of_fp8, own))];
    for (trial, queries) in lengths.concat() {
        let first_sequence = |others: [usize; 2]| {
            let starts = Vec::from_iter(
                (0..7).map(|at: usize| queries * at.min(1) + others[0] * at.saturating_sub(1)),
            );
            let lengths = Vec::from_iter((0..6).map(|at| if at == 0 { KEYS } else { others[1] }));
            let attention = trial.attention().query_starts(&starts).key_lengths(&lengths);
            trial.run(attention.batch_invariant()).unwrap()[..8 * 40 * 128 * 2].to_vec()
        };
        let alone = first_sequence([0, 0]);
        assert!(alone[..256].iter().any(|&byte| byte != 0));
        assert!(
            [[1, KEYS], [40, 77], [5, 900]].map(first_sequence).iter().all(|found| *found == alone)
        );
    }
    trial.verify(trial.attention().batch_invariant()).unwrap();
    let trial = AttentionTrial::new(device, &latent([3, 16], 2, 500)).unwrap();
    trial.verify(trial.attention().batch_invariant()).unwrap();
}
