//! Work that inference engines really do.

use anyhow::{Result, ensure};
use kvferry::validate::{Harness, Measurement, Place};
use kvferry::{Options, Plan, Shape, order};

use super::fixture::{Cache, Fixture, LLAMA_70B_TP4};

/// The largest block of any scenario.
const BLOCK_TOKENS: usize = 64;
const LLAMA_70B_TP8: Shape = Shape { heads: 1, ..LLAMA_70B_TP4 };
const DEEPSEEK_V3: Shape = Shape::mla(0, 61, BLOCK_TOKENS, 1152);

/// A job for [`scenario`]. Blocks are scattered in every pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    /// Llama 70B at TP4, from vLLM's default cache to universal blocks on the host and back, whole
    /// and layer by layer.
    Offload,
    /// Llama 70B at TP8 in FP8: SGLang's 2 KiB pieces to its layer-first host cache, and vLLM's
    /// cache to universal blocks.
    Fp8,
    /// One rank's share of TP4 to TP8, with blocks of 16 tokens becoming blocks of 64.
    Reshard,
    /// DeepSeek V3's records of 1,152 bytes, to the host and back.
    Mla,
    /// An offload and a load at once, against two plain DMAs at once.
    Duplex,
}

impl Scenario {
    /// No scenario needs more than this for each token, on the device or on the host.
    pub const MAX_BYTES_PER_TOKEN: usize = 200 << 10;
}

fn on_gpu(shape: Shape, order: &'static str) -> Cache {
    Cache { place: Place::Device, shape, order }
}

fn on_host(shape: Shape, order: &'static str) -> Cache {
    Cache { place: Place::Pinned, shape, order }
}

pub(super) fn offload_caches(host_order: &'static str) -> [Cache; 2] {
    [on_gpu(LLAMA_70B_TP4, order::VLLM_LBNHC), on_host(LLAMA_70B_TP4, host_order)]
}

pub(super) fn check_tokens(tokens: usize) -> Result<()> {
    ensure!(
        (BLOCK_TOKENS..=1 << 24).contains(&tokens) && tokens.is_multiple_of(BLOCK_TOKENS),
        "the number of tokens is {tokens}, but must be a multiple of {BLOCK_TOKENS} from {BLOCK_TOKENS} to {}",
        1 << 24
    );
    Ok(())
}

/// Checks and times `scenario` for a request of `tokens`, a multiple of 64.
pub fn scenario(
    harness: &Harness,
    scenario: Scenario,
    tokens: usize,
    options: &Options,
) -> Result<Vec<Measurement>> {
    check_tokens(tokens)?;
    let fp8 = Shape { element_bytes: 1, ..LLAMA_70B_TP8 };
    let large = Shape { tokens: BLOCK_TOKENS, ..LLAMA_70B_TP8 };
    let (one_way, both_ways) = (&[""][..], &[" out", " back"][..]);
    let jobs = match scenario {
        Scenario::Offload => vec![("70B TP4", offload_caches(order::UNIVERSAL), both_ways)],
        Scenario::Fp8 => vec![
            (
                "70B TP8 FP8, 2 KiB pieces,",
                [on_gpu(fp8, order::SGLANG_PER_LAYER), on_host(fp8, order::SGLANG_LAYER_FIRST)],
                both_ways,
            ),
            (
                "70B TP8 FP8, whole host blocks,",
                [on_gpu(fp8, order::VLLM_LBHNC), on_host(fp8, order::UNIVERSAL)],
                both_ways,
            ),
        ],
        Scenario::Reshard => vec![
            (
                "TP4 to TP8 on the device",
                [on_gpu(LLAMA_70B_TP4, order::VLLM_LBNHC), on_gpu(large, order::VLLM_LBHNC)],
                one_way,
            ),
            (
                "TP4 to TP8 out",
                [on_gpu(LLAMA_70B_TP4, order::VLLM_LBNHC), on_host(large, order::UNIVERSAL)],
                one_way,
            ),
            (
                "TP4 to TP8 back",
                [on_host(LLAMA_70B_TP4, order::UNIVERSAL), on_gpu(large, order::VLLM_LBHNC)],
                one_way,
            ),
        ],
        Scenario::Mla => vec![(
            "DeepSeek MLA",
            [on_gpu(DEEPSEEK_V3, order::MLA), on_host(DEEPSEEK_V3, order::OPERATIONAL)],
            both_ways,
        )],
        Scenario::Duplex => return Ok(vec![duplex(harness, tokens, options)?]),
    };
    let mut measurements = Vec::new();
    for (job, caches, ways) in jobs {
        let fixture = Fixture::new(harness.device(), caches, tokens)?;
        for (from, way) in ways.iter().enumerate() {
            let (direction, mut names) = (fixture.direction(from)?, vec![format!("{job}{way}")]);
            names.extend(
                (scenario == Scenario::Offload).then(|| format!("{job}{way}, layer by layer")),
            );
            let plan = |index| {
                if index == 0 { direction.transfer() } else { direction.transfer().by_layer() }
                    .plan(options)
            };
            measurements.extend(harness.measure(&direction.trial, &names, plan)?);
        }
    }
    Ok(measurements)
}

fn duplex(harness: &Harness, tokens: usize, options: &Options) -> Result<Measurement> {
    let device = harness.device();
    let fixture = || Fixture::new(device, offload_caches(order::UNIVERSAL), tokens);
    let (fixtures, other, fork_event) =
        ([fixture()?, fixture()?], device.stream()?, device.event()?);
    let (out, back) = (fixtures[0].direction(0)?, fixtures[1].direction(1)?);
    let plans = || {
        kvferry::Result::<_>::Ok([out.transfer().plan(options)?, back.transfer().plan(options)?])
    };
    let time = |[first, second]: [Plan; 2]| {
        other.scope(|beside| {
            harness.stopwatch.time(|scope| {
                scope.stream().record(&fork_event).and_then(|()| other.wait(&fork_event))?;
                // A thread each, since the driver holds the host up once a stream's queue is full.
                std::thread::scope(|threads| {
                    let second = threads.spawn(|| beside.enqueue(&second));
                    scope.enqueue(&first).and(second.join().expect("enqueueing does not panic"))
                })?;
                other.record(&fork_event).and_then(|()| scope.stream().wait(&fork_event))
            })
        })
    };
    out.trial.verify(|| back.trial.verify(|| time(plans()?)))?;
    let ceilings = [out.trial.ceiling()?, back.trial.ceiling()?];
    let timings =
        harness.race(2, |index| time(if index == 0 { ceilings.clone() } else { plans()? }))?;
    Ok(Measurement {
        name: "70B TP4 out and back at once".into(),
        route: plans()?[0].route(),
        bytes: out.trial.bytes() + back.trial.bytes(),
        timing: timings[1],
        ceiling: timings[0],
    })
}
