//! The attention harness: the fused kernel against naive attention, and both against an f64 oracle.

mod judge;
mod oracle;
mod placement;
mod problem;

use self::judge::Judge;
use self::problem::{Problem, VALUE_SCALE};
use super::floats::{Guarded, upload};
use super::{Harness, Timing};
use crate::{
    Attention, AttentionShape, DenseMask, Device, DeviceBuffer, Diagonal, Element, Fp8, Plan,
    Result, Scale,
};

/// What hides keys in an [`AttentionJob`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaskPattern {
    /// Nothing.
    None,
    /// [`Attention::causal`].
    Causal,
    /// [`Attention::window`], with the keys before and after.
    Window(usize, usize),
    /// A dense mask of bytes that shows half of the keys at random.
    Random,
    /// The same, as f16 zeros and ones.
    RandomHalves,
    /// [`Random`](Self::Random), with half of its squares of 256 hidden altogether.
    RandomBlocks,
    /// [`Random`](Self::Random), with a mask for each head.
    RandomByHead,
}

/// An attention on standard normal data. Set its fields after [`new`](Self::new).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AttentionJob {
    /// Its extents.
    pub shape: AttentionShape,
    /// f16 or bf16.
    pub element: Element,
    /// Its mask.
    pub mask: MaskPattern,
    /// The alignment of a causal mask or a window.
    pub diagonal: Diagonal,
    /// Whether each sequence has a random number of queries, from half of the most up; and of keys.
    /// What lies past them is NaN, as are the keys that the window hides from every query.
    pub is_ragged: [bool; 2],
    /// Whether Q is packed; K and V; and the output.
    pub is_packed: [bool; 3],
    /// Scatters K and V over pages of this many tokens.
    pub page_tokens: Option<usize>,
    /// The size of a head of V, if it is not that of K.
    pub value_dim: Option<usize>,
    /// Whether V is the start of K, as in multi-head latent attention.
    pub has_values_in_keys: bool,
    /// The format of K and V, if they hold FP8. K then has a scale for each head, and V just one.
    pub fp8_cache: Option<Fp8>,
    /// A soft cap on the scores.
    pub softcap: Option<f32>,
    /// Whether each head has a sink.
    pub has_sinks: bool,
    /// A bias of this type, an eighth of it minus infinity, and whether it varies along each of batch,
    /// head, query and key.
    pub bias: Option<(Element, [bool; 4])>,
    /// If the queries are ragged, every other sequence has at most this many.
    pub short_queries: Option<usize>,
    /// Picks the data.
    pub seed: u64,
}

impl AttentionJob {
    /// In f16, with no mask, and with padded sequences of full length.
    pub fn new(shape: AttentionShape) -> Self {
        Self {
            shape,
            element: Element::F16,
            mask: MaskPattern::None,
            diagonal: Diagonal::default(),
            is_ragged: [false; 2],
            is_packed: [false; 3],
            page_tokens: None,
            value_dim: None,
            has_values_in_keys: false,
            fp8_cache: None,
            softcap: None,
            has_sinks: false,
            bias: None,
            short_queries: None,
            seed: 0,
        }
    }
}

/// The largest absolute errors against the oracle.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AttentionErrors {
    /// At most twice the naive one's.
    pub fused: f64,
    /// That of naive attention in the same precision.
    pub naive: f64,
    /// The rows that the oracle computed: all, unless the shape is large.
    pub rows: usize,
}

/// What [`Harness::attention`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionMeasurement {
    /// The fused plan, as it prints.
    pub plan: String,
    /// The errors.
    pub errors: AttentionErrors,
    /// Floating-point operations, counting the keys that the lengths and the band show.
    pub operations: u64,
    /// The fused time, packing of the mask included.
    pub fused: Timing,
    /// The naive time.
    pub naive: Timing,
}

/// A job's data on the device, with the naive result and the oracle's.
pub struct AttentionTrial {
    device: Device,
    problem: Problem,
    /// Q, K, V and the mask.
    inputs: [DeviceBuffer; 4],
    /// The sinks, the bias and the scales of K.
    extras: [DeviceBuffer; 3],
    /// The query starts, the key starts and the block table.
    tables: [DeviceBuffer; 3],
    out: Guarded,
    log_sum_exp: Guarded,
    scores: DeviceBuffer,
    judge: Option<Judge>,
}

impl AttentionTrial {
    /// Makes the data, and runs and checks naive attention.
    pub fn new(device: &Device, job: &AttentionJob) -> Result<Self> {
        let AttentionShape { batch, heads, queries, keys, .. } = job.shape;
        let scores = [batch, heads, queries, keys].into_iter().fold(2usize, usize::saturating_mul);
        let (scores, problem) = (device.alloc(scores)?, Problem::new(job)?);
        let [q, k, v] = [0, 1, 2].map(|tensor| upload(device, &problem.stored_bytes(tensor)));
        let [sinks, bias, scales] = [&problem.sinks, &problem.bias, &problem.key_scales]
            .map(|floats| upload(device, &floats.bytes));
        let [a, b, c] = problem.tables().map(|table| upload(device, bytemuck::cast_slice(table)));
        let mut trial = Self {
            device: device.clone(),
            inputs: [q?, k?, v?, upload(device, &problem.mask_bytes())?],
            extras: [sinks?, bias?, scales?],
            tables: [a?, b?, c?],
            out: Guarded::new(device, job.element, problem.placements[3].len)?,
            log_sum_exp: Guarded::new(device, Element::F32, batch * heads * queries)?,
            scores,
            problem,
            judge: None,
        };
        trial.out.poison()?;
        trial.naive()?.run()?;
        trial.judge = Some(Judge::new(&trial.problem, trial.out.read()?)?);
        Ok(trial)
    }

    /// The job, with its tables on the device. It has no workspace yet.
    pub fn attention(&self) -> Attention<'_> {
        let job = self.problem.job;
        let [q, k, v, mask] = self.inputs.each_ref().map(DeviceBuffer::memory);
        let [query_starts, key_starts, block_table] =
            self.tables.each_ref().map(crate::Ids::on_device_i32);
        let tokens = |index: usize, memory| self.problem.placements[index].tokens(memory);
        let attention = Attention::new(
            job.shape,
            job.element,
            tokens(0, q),
            tokens(1, k),
            if job.has_values_in_keys { tokens(1, k) } else { tokens(2, v) },
            tokens(3, self.out.memory()),
        );
        let mut attention = match job.mask {
            MaskPattern::None => attention,
            MaskPattern::Causal => attention.causal(),
            MaskPattern::Window(before, after) => attention.window(before, after),
            MaskPattern::Random | MaskPattern::RandomBlocks => {
                attention.mask(DenseMask::bytes(mask))
            }
            MaskPattern::RandomHalves => attention.mask(DenseMask::halves(mask)),
            MaskPattern::RandomByHead => {
                let [batch, head, query, _] = self.problem.mask_strides();
                attention.mask(DenseMask::bytes(mask).strides([batch, head, query]))
            }
        };
        let [sinks, bias, key_scales] = self.extras.each_ref().map(DeviceBuffer::memory);
        attention = attention.value_dim(self.problem.placements[2].dim);
        if let Some(format) = job.fp8_cache {
            let key_scales = Scale::OnDevice(key_scales);
            let value_scale = if job.has_values_in_keys { key_scales } else { VALUE_SCALE.into() };
            attention = attention.fp8_cache(format, key_scales, value_scale);
        }
        if let Some(cap) = job.softcap {
            attention = attention.softcap(cap);
        }
        if job.has_sinks {
            attention = attention.sinks(sinks, self.problem.sinks.element);
        }
        if let Some((element, varies)) = job.bias {
            attention = attention.bias(bias, element, self.problem.strides(varies).0);
        }
        if job.is_ragged[0] || job.is_packed[0] || job.is_packed[2] {
            attention = attention.query_starts(query_starts);
        }
        if job.is_ragged[1] || job.is_packed[1] {
            attention = attention.key_starts(key_starts);
        }
        if job.page_tokens.is_some() {
            attention = attention.block_table(block_table);
        }
        attention.diagonal(job.diagonal).log_sum_exp(self.log_sum_exp.memory())
    }

    fn naive(&self) -> Result<Plan<'_>> {
        self.attention().plan_naive(&self.device, self.scores.memory())
    }

    /// Poisons the outputs, runs `attention` with a poisoned workspace, and returns the output's bytes.
    pub fn run(&self, attention: Attention) -> Result<Vec<u8>> {
        let bytes = attention.workspace_bytes(&self.device)?;
        self.run_with_workspace(attention, bytes)
    }

    /// As [`run`](Self::run), with a workspace of `bytes`.
    pub fn run_with_workspace(&self, attention: Attention, bytes: usize) -> Result<Vec<u8>> {
        let workspace = Guarded::new(&self.device, Element::F16, bytes.div_ceil(2))?;
        [&self.out, &self.log_sum_exp, &workspace].into_iter().try_for_each(Guarded::poison)?;
        attention.workspace(workspace.memory()).plan(&self.device)?.run()?;
        workspace.read().and(self.out.read()).map(|out| out.bytes)
    }

    /// [`run`](Self::run)s `attention`, and fails with the first element that is wrong.
    pub fn verify(&self, attention: Attention) -> Result<AttentionErrors> {
        let out = super::floats::Floats {
            element: self.problem.job.element,
            bytes: self.run(attention)?,
        };
        let judge = self.judge.as_ref().expect("the constructor made it");
        let errors = judge.check(&self.problem, out)?;
        judge.check_log_sum_exp(&self.problem, &self.log_sum_exp.read()?).map(|()| errors)
    }
}

impl Harness<'_> {
    /// Checks and times the fused kernel and naive attention, each replayed from a graph.
    pub fn attention(&self, job: &AttentionJob) -> Result<AttentionMeasurement> {
        let (device, trial) = (self.device(), AttentionTrial::new(self.device(), job)?);
        let errors = trial.verify(trial.attention())?;
        let workspace = device.alloc(trial.attention().workspace_bytes(device)?)?;
        let plan = trial.attention().workspace(&workspace).plan(device)?;
        let timings = self.race_replays(&[plan.clone(), trial.naive()?])?;
        Ok(AttentionMeasurement {
            plan: plan.to_string(),
            errors,
            operations: trial.problem.operations(),
            fused: timings[0],
            naive: timings[1],
        })
    }
}
