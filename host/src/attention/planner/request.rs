//! An attention as the caller describes it.

use super::sequences::LengthTable;
use super::{AttentionShape, DenseMask, Tokens};
use crate::{Element, Fp8, Ids, Memory, Scale};

/// Which key a query counts as its own, when their numbers differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Diagonal {
    /// The last query's is the last key, as when earlier keys come from a cache.
    #[default]
    BottomRight,
    /// The first query's is the first key, as in PyTorch's `is_causal`.
    TopLeft,
}

/// softmax(Q Kᵀ × scale) V, being described. Nothing is checked before [`plan`](Self::plan).
///
/// A key is visible if every mask that is set shows it. A row that sees no key gives zeros, as do
/// the rows of an output that belong to no sequence. Results repeat bit for bit. The planner picks
/// the kernels: sequences of up to 8 queries are decoded with their keys split over the whole GPU.
///
/// Tables of starts, lengths and pages are [`Ids`]. On the host they are checked. On the device they
/// are read at each run, and a sequence whose start or length does not fit, or that uses a page which
/// does not exist, gets rows of NaN. Where nothing is padded to them, the shape's `queries` and `keys`
/// are only hints.
///
/// ```no_run
/// use kvferry::{Attention, AttentionShape, Device, Element, Tokens};
///
/// let device = Device::open(0)?;
/// let shape = AttentionShape { batch: 2, heads: 8, kv_heads: 8, queries: 512, keys: 512, dim: 128 };
/// let tensor = || device.alloc(2 * 8 * 512 * 128 * 2);
/// let tensors = [tensor()?, tensor()?, tensor()?, tensor()?];
/// let [q, k, v, out] = tensors.each_ref().map(Tokens::padded);
///
/// let attention = Attention::new(shape, Element::Bf16, q, k, v, out).causal();
/// let workspace = device.alloc(attention.workspace_bytes(&device)?)?;
/// attention.workspace(&workspace).plan(&device)?.run()?;
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "an attention does nothing until it is planned and run"]
pub struct Attention<'a> {
    pub(super) shape: AttentionShape,
    pub(super) element: Element,
    /// Q, K, V and the output.
    pub(super) tensors: [Tokens<'a>; 4],
    pub(super) scale: Option<f32>,
    pub(super) window: [usize; 2],
    pub(super) diagonal: Diagonal,
    pub(super) mask: Option<DenseMask<'a>>,
    pub(super) query_table: Option<LengthTable<'a>>,
    pub(super) key_table: Option<LengthTable<'a>>,
    pub(super) block_table: Option<Ids<'a>>,
    pub(super) log_sum_exp: Option<Memory<'a>>,
    pub(super) workspace: Option<Memory<'a>>,
    pub(super) tile_rows: Option<usize>,
    pub(super) value_dim: usize,
    pub(super) fp8: Option<(Fp8, [Scale<'a>; 2])>,
    pub(super) softcap: Option<f32>,
    pub(super) sinks: Option<(Memory<'a>, Element)>,
    pub(super) bias: Option<(Memory<'a>, Element, [usize; 4])>,
    pub(super) is_batch_invariant: bool,
}

impl<'a> Attention<'a> {
    /// With no mask, and every sequence at its full length. `element` is f16 or bf16.
    pub fn new(
        shape: AttentionShape,
        element: Element,
        q: Tokens<'a>,
        k: Tokens<'a>,
        v: Tokens<'a>,
        out: Tokens<'a>,
    ) -> Self {
        Self {
            shape,
            element,
            tensors: [q, k, v, out],
            scale: None,
            window: [usize::MAX; 2],
            diagonal: Diagonal::default(),
            mask: None,
            query_table: None,
            key_table: None,
            block_table: None,
            log_sum_exp: None,
            workspace: None,
            tile_rows: None,
            value_dim: shape.dim,
            fp8: None,
            softcap: None,
            sinks: None,
            bias: None,
            is_batch_invariant: false,
        }
    }

    /// A scale above 0, in place of 1 / √dim.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The size of a head of V and of the output, if it is not that of Q and K: a multiple of 8, up
    /// to 512. If V has K's memory and strides, as in multi-head latent attention, decode reads it once.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// K and V hold FP8, as [`write`](crate::write) stores it. Their head sizes and strides must be
    /// multiples of 16. A scale on the device is one f32, or one for each KV head.
    pub fn fp8_cache(
        self,
        format: Fp8,
        k_scale: impl Into<Scale<'a>>,
        v_scale: impl Into<Scale<'a>>,
    ) -> Self {
        Self { fp8: Some((format, [k_scale.into(), v_scale.into()])), ..self }
    }

    /// Each scaled score x becomes `cap` × tanh(x / `cap`), before any bias is added.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// An attention sink for each query head: one more logit in each row's softmax, with no value.
    /// It counts in the log-sum-exp.
    pub fn sinks(self, memory: impl Into<Memory<'a>>, element: Element) -> Self {
        Self { sinks: Some((memory.into(), element)), ..self }
    }

    /// Is added to the scaled scores, and may hold minus infinity. The strides are those of batch,
    /// head, query and key, in elements, and a stride of 0 repeats it.
    pub fn bias(
        self,
        memory: impl Into<Memory<'a>>,
        element: Element,
        strides: [usize; 4],
    ) -> Self {
        Self { bias: Some((memory.into(), element, strides)), ..self }
    }

    /// Makes each sequence's result the same, bit for bit, in any batch. Its keys are then never
    /// split between blocks, which slows the decoding of small or uneven batches.
    pub fn batch_invariant(self) -> Self {
        Self { is_batch_invariant: true, ..self }
    }

    /// Hides the keys after each query's own.
    pub fn causal(self) -> Self {
        self.window(usize::MAX, 0)
    }

    /// Shows at most this many keys `before` each query's own, that one, and this many `after` it.
    pub fn window(self, before: usize, after: usize) -> Self {
        Self { window: [self.window[0].min(before), self.window[1].min(after)], ..self }
    }

    /// Aligns [`causal`](Self::causal) and [`window`](Self::window).
    pub fn diagonal(self, diagonal: Diagonal) -> Self {
        Self { diagonal, ..self }
    }

    /// A mask of any pattern. It is read anew at each run.
    pub fn mask(self, mask: DenseMask<'a>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// `cu_seqlens` of the queries: each sequence's start in a packed tensor, then the last one's
    /// end. Padded tensors take just the lengths from it.
    pub fn query_starts(self, starts: impl Into<Ids<'a>>) -> Self {
        let table =
            LengthTable { name: "the query starts", entries: starts.into(), is_cumulative: true };
        Self { query_table: Some(table), ..self }
    }

    /// As [`query_starts`](Self::query_starts), for the keys.
    pub fn key_starts(self, starts: impl Into<Ids<'a>>) -> Self {
        let table =
            LengthTable { name: "the key starts", entries: starts.into(), is_cumulative: true };
        Self { key_table: Some(table), ..self }
    }

    /// The keys in each sequence, in place of [`key_starts`](Self::key_starts) for padded or paged
    /// K and V. What lies past them may be anything, NaN included.
    pub fn key_lengths(self, lengths: impl Into<Ids<'a>>) -> Self {
        let table =
            LengthTable { name: "the key lengths", entries: lengths.into(), is_cumulative: false };
        Self { key_table: Some(table), ..self }
    }

    /// The pages of paged K and V, as `[batch, page]`. Entries that are not needed, past the
    /// end or behind the window, may be -1.
    pub fn block_table(self, table: impl Into<Ids<'a>>) -> Self {
        Self { block_table: Some(table.into()), ..self }
    }

    /// Also writes each row's log of the sum of exponentials, as f32 `[batch, head, query]`. It is
    /// minus infinity for a row that sees nothing. It has no place for rows past the shape's `queries`.
    pub fn log_sum_exp(self, memory: impl Into<Memory<'a>>) -> Self {
        Self { log_sum_exp: Some(memory.into()), ..self }
    }

    /// Device memory of [`workspace_bytes`](Self::workspace_bytes), 16-byte aligned, with any
    /// contents. Runs that share it must not overlap in time.
    ///
    /// With less, or none, a plan that can do without takes a slower way, and says so. It splits no
    /// keys, and in prefill the shape's `queries` is a limit on lengths.
    pub fn workspace(self, memory: impl Into<Memory<'a>>) -> Self {
        Self { workspace: Some(memory.into()), ..self }
    }

    /// Asks for the prefill kernel with this many query rows in a tile, for tuning and testing. An error
    /// lists those that this device and head size have.
    #[doc(hidden)]
    pub fn tile_rows(self, rows: usize) -> Self {
        Self { tile_rows: Some(rows), ..self }
    }
}
