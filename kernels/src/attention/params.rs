//! What the host tells the attention kernels.

use bytemuck::{Pod, Zeroable};

use super::decode::Split;
use super::{CacheCopy, PackedMask, Schedule, WorkList};
use crate::common::divisor::Divisor;
use crate::common::table::Table;
use crate::common::tile::TensorMap;

/// The most queries or keys in a sequence, so that positions and windows add up within 32 bits.
pub const MAX_TOKENS: u32 = 1 << 29;
/// A side of the window that hides nothing.
pub const UNBOUNDED: u32 = 2 * MAX_TOKENS;
/// Weights within 2 to this power of 1 fit bf16, and leave f32 room for values from 2^-50 to 2^24.
const MAX_BOUND: f32 = 75.0;

/// Q, K, V or the output. Strides are in bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct View {
    pub address: u64,
    /// Between sequences, or pages.
    pub outer: u64,
    pub head: u64,
    pub token: u64,
    /// Whether sequences follow one another on the token axis.
    pub is_packed: u64,
}

/// A table of 32-bit or 64-bit integers, of which the low 32 bits are read.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Integers {
    pub table: Table,
    pub entry_bytes: u64,
}

/// The lengths of the sequences' queries, or keys. A table on the device is clamped to fit.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Lengths {
    /// If absent, every sequence has `most`.
    pub integers: Integers,
    /// Whether the table holds starts, with one more entry for the end.
    pub is_cumulative: u32,
    /// The extent of whatever is padded. For the rest it is only a hint.
    pub most: u32,
    /// Tokens in the shortest packed tensor.
    pub capacity: u32,
    /// What a length is clamped to.
    pub limit: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pages {
    /// If absent, K and V are not paged.
    pub integers: Integers,
    pub tokens: Divisor,
    pub per_sequence: u32,
    /// A page that is not below this is not read.
    pub count: u32,
    /// Rows in the box of K's and V's tensor maps, paged or not.
    pub box_rows: u32,
}

/// A mask, a bias or a value for each head. Strides are in bytes, and 0 where it repeats.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Broadcast {
    /// 0 if there is none.
    pub address: u64,
    pub batch: u64,
    pub head: u64,
    pub row: u64,
    pub key: u64,
    /// 0 if there is none.
    pub element_bytes: u32,
    pub is_bf16: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    pub q: View,
    pub k: View,
    pub v: View,
    pub out: View,
    /// f32 [batch, head, query], or 0.
    pub log_sum_exp: u64,
    /// A u32 from which blocks claim work tiles, or 0 if they take them in turn.
    pub counter: u64,
    /// Naive attention's [batch, head, query, key].
    pub scores: u64,
    pub queries: Lengths,
    pub keys: Lengths,
    pub pages: Pages,
    /// Anything but zero is visible.
    pub dense: Broadcast,
    pub sinks: Broadcast,
    pub list: WorkList,
    pub packed: PackedMask,
    pub schedule: Schedule,
    /// Query heads for each KV head: the GQA group size.
    pub group: Divisor,
    pub dim: u32,
    pub value_dim: u32,
    /// Times log2(e), and above 0. Under a soft cap, it is the cap.
    pub scale: f32,
    /// The scale over the cap, by which scores are multiplied before their tanh; or 0.
    pub softcap: f32,
    pub fixed_scales: [f32; 2],
    pub batch: u32,
    /// The FP8 [format](crate::common::element) of K and V, or 0 if they have Q's type.
    pub fp8: u32,
    /// Keys that a row sees before and after its diagonal.
    pub window: [u32; 2],
    /// Whether the diagonal ends at the last key, rather than starts at the first.
    pub is_bottom_right: u32,
    pub is_bf16: u32,
    // What plain prefill never reads comes last, since each line of the constant cache costs a miss.
    pub split: Split,
    pub bias: Broadcast,
    /// Of K and V, for each KV head. Where one is absent, `fixed_scales` has it.
    pub scales: [Broadcast; 2],
    /// Whether the bias has the type of the prefill kernel, and rows of whole, aligned chunks.
    pub stages_bias: u32,
    pub unused: u32,
    pub copy: CacheCopy,
    /// A byte for each sequence, which is 1 if its tables are wrong; or 0 if each block checks them.
    pub verdicts: u64,
}

impl Params {
    /// Whether a soft cap keeps weights in bf16's range with no base at all.
    #[inline(always)]
    pub fn is_bounded(&self) -> bool {
        (self.softcap != 0.0) & (self.scale <= MAX_BOUND)
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HopperParams {
    /// Of Q, K and V, as [dim, token, head, outer].
    pub maps: [TensorMap; 3],
    pub common: Params,
}
