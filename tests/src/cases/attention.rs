//! Attention on random data, against naive attention and the oracle.

use kvferry::validate::{AttentionJob, AttentionTrial, MaskPattern};
use kvferry::{Attention, AttentionShape, Device, Diagonal, Element, Fp8, Graph, Tokens};

use crate::support::{assert_refused, seeds, upload};

/// Those of Q, and of an FP8 cache.
pub const TYPES: [(Element, Option<Fp8>); 4] = [
    (Element::F16, None),
    (Element::Bf16, None),
    (Element::Bf16, Some(Fp8::E4M3)),
    (Element::F16, Some(Fp8::E5M2)),
];

pub fn shape(
    [batch, heads, kv_heads]: [usize; 3],
    queries: usize,
    keys: usize,
    dim: usize,
) -> AttentionShape {
    AttentionShape { batch, heads, kv_heads, queries, keys, dim }
}

/// The job as the planner would run it, and with each size of prefill tile that exists for it.
fn tilings<'a>(device: &Device, trial: &'a AttentionTrial) -> Vec<Attention<'a>> {
    let all = [64, 128, 192].map(|rows| trial.attention().tile_rows(rows));
    let found = all.into_iter().filter(|attention| attention.workspace_bytes(device).is_ok());
    [trial.attention()].into_iter().chain(found).collect()
}

#[track_caller]
pub fn verify(device: &Device, job: &AttentionJob) {
    let trial = AttentionTrial::new(device, job).unwrap_or_else(|error| panic!("{error}: {job:?}"));
    for (index, attention) in tilings(device, &trial).into_iter().enumerate() {
        trial
            .verify(attention)
            .unwrap_or_else(|error| panic!("{error}: tiling {index} of {job:?}"));
    }
}

pub fn job_with(shape: AttentionShape, change: impl FnOnce(&mut AttentionJob)) -> AttentionJob {
    let mut job = AttentionJob::new(shape);
    change(&mut job);
    job
}

pub fn tile_edges(device: &Device) {
    const EDGES: [usize; 19] =
        [1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257];
    const MASKS: [MaskPattern; 3] = [MaskPattern::None, MaskPattern::Causal, MaskPattern::Random];
    for dim in [64, 128, 256] {
        for (index, (&queries, mask)) in
            EDGES.iter().flat_map(|edge| MASKS.map(|mask| (edge, mask))).enumerate()
        {
            let keys = EDGES[(index / 3 + index % 3 * 7) % EDGES.len()];
            verify(device, &job_with(shape([2, 2, 1], queries, keys, dim), |job| job.mask = mask));
        }
    }
}

pub fn every_head_size(device: &Device) {
    for dim in (8..=256).step_by(8) {
        verify(
            device,
            &job_with(shape([1, 2, 2], 70, 150, dim), |job| {
                job.element = [Element::F16, Element::Bf16][dim / 8 % 2]
            }),
        );
    }
}

pub fn random_jobs(device: &Device) {
    for (seed, mut rng) in seeds(140) {
        let (kv_heads, dim) =
            (rng.usize(1..3), rng.choice([24, 64, 80, 128, 128, 200, 256]).unwrap());
        let counts = [rng.usize(1..4), kv_heads * rng.usize(1..4), kv_heads];
        let mut job = AttentionJob::new(shape(counts, rng.usize(1..300), rng.usize(1..700), dim));
        let window = MaskPattern::Window(rng.usize(0..200), rng.usize(0..40));
        let masks = [
            MaskPattern::None,
            MaskPattern::Causal,
            window,
            MaskPattern::Random,
            MaskPattern::RandomHalves,
            MaskPattern::RandomBlocks,
            MaskPattern::RandomByHead,
        ];
        job.mask = masks[seed as usize % masks.len()];
        job.element = if rng.bool() { Element::F16 } else { Element::Bf16 };
        job.diagonal = if rng.bool() { Diagonal::BottomRight } else { Diagonal::TopLeft };
        (job.is_ragged, job.is_packed) =
            ([(); 2].map(|()| rng.bool()), [(); 3].map(|()| rng.bool()));
        job.page_tokens = rng.choice([16, 16, 48, 64, 256, 24, 1]).filter(|_| rng.u8(0..5) < 2);
        job.value_dim = rng.choice([8, 64, 128, 256]).filter(|_| rng.u8(0..3) == 0);
        job.softcap = rng.choice([2.0, 30.0]).filter(|_| rng.u8(0..3) == 0);
        job.short_queries = Some(rng.usize(0..10)).filter(|_| rng.bool());
        job.fp8_cache = rng.choice([Fp8::E4M3, Fp8::E5M2]).filter(|_| rng.u8(0..3) == 0);
        if job.fp8_cache.is_some() {
            job.shape.dim = dim.next_multiple_of(16);
            job.value_dim = job.value_dim.map(|dim| dim.next_multiple_of(16));
        }
        if rng.u8(0..3) == 0 {
            let element = rng.choice([job.element, job.element, Element::Bf16, Element::F32]);
            job.bias =
                Some((element.unwrap(), [rng.bool(), rng.bool(), rng.bool(), rng.u8(0..8) != 0]));
            // Only rows of whole chunks are staged.
            job.shape.keys = job.shape.keys.next_multiple_of(rng.choice([1, 8, 8]).unwrap());
        }
        (job.has_sinks, job.seed) = (rng.u8(0..3) == 0, seed);
        verify(device, &job);
    }
}

/// More jobs than SMs, so that a block takes several.
fn crowded(dim: usize, mask: MaskPattern) -> AttentionJob {
    job_with(shape([5, 14, 7], 400, 600, dim), |job| {
        (job.mask, job.is_ragged) = (mask, [mask != MaskPattern::None; 2]);
        job.page_tokens = (mask == MaskPattern::Causal).then_some(16);
    })
}

pub fn blocks_take_many_jobs(device: &Device) {
    for (dim, mask) in
        [(64, MaskPattern::Causal), (128, MaskPattern::None), (256, MaskPattern::RandomBlocks)]
    {
        verify(device, &crowded(dim, mask));
        let mut gathered = crowded(dim, mask);
        gathered.page_tokens = Some(1);
        gathered.fp8_cache = (dim == 128).then_some(Fp8::E4M3);
        gathered.bias = (dim != 128).then_some((Element::F16, [false, true, true, true]));
        verify(device, &gathered);
    }
}

/// With so many heads on each KV head that Hopper copies K and V to the workspace. Where that is
/// too short, the rest is gathered from the cache, and gives the same bits.
fn verify_copied(device: &Device, job: &AttentionJob, missing_tiles: &[usize]) {
    let trial = AttentionTrial::new(device, job).unwrap();
    trial.verify(trial.attention()).unwrap_or_else(|error| panic!("{error}: {job:?}"));
    let bytes = trial.attention().workspace_bytes(device).unwrap();
    let workspace = device.alloc(bytes).unwrap();
    let plan = trial.attention().workspace(&workspace).plan(device).unwrap().to_string();
    let is_hopper = device.kernel_build() == Some("sm_90a");
    assert_eq!(plan.contains("copied first"), is_hopper, "{plan}");

    let AttentionShape { batch, kv_heads, keys, dim, .. } = job.shape;
    let tile_bytes = 128 * kv_heads * 2 * (dim + job.value_dim.unwrap_or(dim));
    let whole = trial.run(trial.attention()).unwrap();
    for missing in missing_tiles.iter().filter(|_| is_hopper) {
        let bytes = bytes - tile_bytes * missing.min(&(batch * keys.div_ceil(128)));
        let part = trial.run_with_workspace(trial.attention(), bytes).unwrap();
        assert!(part == whole, "without {missing} tiles: {job:?}");
    }
}

pub fn copies_of_the_cache(device: &Device) {
    for (seed, mut rng) in seeds(32) {
        let ((element, fp8_cache), kv_heads) = (TYPES[seed as usize % 4], rng.usize(1..3));
        let counts =
            [rng.usize(1..4), kv_heads * if fp8_cache.is_some() { 8 } else { 32 }, kv_heads];
        let dim = rng.choice([16, 64, 80, 128, 128, 256]).unwrap();
        let mut job = AttentionJob::new(shape(counts, rng.usize(33..200), rng.usize(1..700), dim));
        (job.element, job.fp8_cache, job.seed) = (element, fp8_cache, seed);
        let window = MaskPattern::Window(rng.usize(40..200), rng.usize(0..40));
        job.mask = rng.choice([MaskPattern::Causal, window, MaskPattern::RandomBlocks]).unwrap();
        job.is_ragged = [(); 2].map(|()| rng.bool());
        job.page_tokens = rng.choice([1, 3, 24]).filter(|_| fp8_cache.is_none() || rng.bool());
        job.value_dim = rng.choice([16, 128]).filter(|_| rng.u8(0..3) == 0);
        job.bias = Some((element, [true; 4])).filter(|_| rng.u8(0..4) == 0);
        verify_copied(device, &job, &[rng.usize(1..8), usize::MAX]);
    }
    // The decode kernel takes the short sequences, and there are more than a warp has lanes.
    let mixed = job_with(shape([70, 8, 1], 140, 300, 64), |job| {
        (job.is_ragged, job.is_packed, job.short_queries) = ([true; 2], [true; 3], Some(2));
        (job.mask, job.page_tokens, job.fp8_cache) =
            (MaskPattern::Causal, Some(16), Some(Fp8::E4M3));
    });
    verify_copied(device, &mixed, &[1]);
}

/// A few of each kind, small enough to run under racecheck.
pub fn sampler(device: &Device) {
    for (dim, mask) in [
        (64, MaskPattern::Causal),
        (128, MaskPattern::RandomBlocks),
        (256, MaskPattern::Window(90, 3)),
    ] {
        let job = job_with(shape([1, 1, 1], 130, 600, dim), |job| {
            (job.mask, job.is_ragged, job.page_tokens) =
                (mask, [true; 2], (dim == 128).then_some(16));
        });
        verify(device, &job);
    }
    for (dim, mask) in
        [(64, MaskPattern::Causal), (128, MaskPattern::RandomByHead), (256, MaskPattern::None)]
    {
        for (element, fp8_cache) in TYPES {
            let job = job_with(shape([1, 2, 1], 130, 600, dim), |job| {
                (job.mask, job.is_ragged, job.page_tokens) = (mask, [true; 2], Some(3));
                (job.element, job.fp8_cache) = (element, fp8_cache);
                job.bias = (dim != 64).then_some((element, [true; 4]));
            });
            verify(device, &job);
        }
    }
    let mixed = job_with(shape([3, 2, 1], 130, 300, 192), |job| {
        (job.is_ragged, job.is_packed, job.short_queries) = ([true; 2], [true; 3], Some(2));
        (job.value_dim, job.softcap, job.has_sinks) = (Some(128), Some(5.0), true);
    });
    verify(device, &mixed);
    let copied = job_with(shape([1, 8, 1], 40, 600, 128), |job| {
        (job.mask, job.page_tokens) = (MaskPattern::RandomBlocks, Some(16));
        job.fp8_cache = Some(Fp8::E4M3);
    });
    verify_copied(device, &copied, &[2]);
    // So many pages that they are checked beforehand.
    for (mask, is_packed) in [(MaskPattern::Causal, true), (MaskPattern::RandomBlocks, false)] {
        let long_table = job_with(shape([3, 1, 1], 70, 600, 64), |job| {
            (job.is_ragged, job.is_packed) = ([true; 2], [is_packed; 3]);
            (job.mask, job.page_tokens) = (mask, Some(1));
        });
        verify(device, &long_table);
    }
    for dim in [64, 128] {
        let capped = job_with(shape([1, 1, 1], 200, 600, dim), |job| {
            (job.mask, job.element, job.softcap) = (MaskPattern::Causal, Element::Bf16, Some(50.0));
        });
        verify(device, &capped);
    }
}

pub fn repeats_bit_for_bit(device: &Device) {
    let job = job_with(shape([3, 16, 8], 400, 500, 128), |job| {
        (job.mask, job.is_ragged) = (MaskPattern::Causal, [true; 2])
    });
    let mut gathered = job;
    (gathered.fp8_cache, gathered.bias) = (Some(Fp8::E4M3), Some((Element::F16, [true; 4])));
    gathered.shape.keys = 504;
    for job in [job, gathered] {
        let trial = AttentionTrial::new(device, &job).unwrap();
        let first = trial.run(trial.attention()).unwrap();
        for repeat in 1..250 {
            assert!(trial.run(trial.attention()).unwrap() == first, "repeat {repeat}");
        }
    }
}

pub fn the_harness_can_fail(device: &Device) {
    let trial =
        AttentionTrial::new(device, &AttentionJob::new(shape([1, 2, 2], 100, 300, 64))).unwrap();
    trial.verify(trial.attention()).unwrap();
    assert_refused(
        trial.verify(trial.attention().scale(1e-20)),
        "fused output at sequence 0, head 0, query 0, element",
    );
    assert_refused(trial.verify(trial.attention().window(298, 300)), "query 99, element");
}

/// The second sequence lies 2^31 elements after the first. The result is the contiguous one's.
pub fn offsets_past_2_to_the_31(device: &Device) {
    const TOKENS: usize = 130;
    const BYTES: usize = TOKENS * 64 * 2;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = || {
        upload(
            device,
            &Vec::from_iter(
                (0..BYTES).map(|_| half::f16::from_f32(4.0 * rng.f32() - 2.0).to_bits()),
            ),
        )
    };
    let near = [random(), random(), random(), random()];
    let far = [(); 2].map(|()| device.alloc((1 << 32) + 3 * BYTES).unwrap());
    let far_part = |tensor: usize, batch: usize| {
        far[tensor / 3].memory().slice((batch << 32) + tensor % 3 * BYTES..).unwrap()
    };
    for (tensor, batch) in (0..3).flat_map(|tensor| [(tensor, 0), (tensor, 1)]) {
        device
            .write(
                far_part(tensor, batch),
                &device.read(&near[tensor]).unwrap()[batch * BYTES..][..BYTES],
            )
            .unwrap();
    }
    let plan = |[q, k, v, out]: [_; 4]| {
        Attention::new(shape([2, 1, 1], TOKENS, TOKENS, 64), Element::F16, q, k, v, out)
            .causal()
            .plan(device)
            .unwrap()
    };
    let plans = [
        plan(near.each_ref().map(Tokens::padded)),
        plan(
            [0, 1, 2, 3]
                .map(|tensor| Tokens::padded_strided(far_part(tensor, 0), [1 << 31, 0, 64])),
        ),
    ];
    let graph = Graph::capture(device, &plans).unwrap();
    device.stream().unwrap().scope(|scope| scope.replay(&graph)).unwrap();
    let found = [0, 1]
        .map(|batch| device.read(far_part(3, batch).slice(..BYTES).unwrap()).unwrap())
        .concat();
    assert!(found == device.read(&near[3]).unwrap() && found.iter().any(|&byte| byte != 0));
}
