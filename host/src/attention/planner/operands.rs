//! How attention's tensors and masks lie in memory.

use bytemuck::Zeroable;
use kvferry_kernels::attention::{Broadcast, View};
use kvferry_kernels::common::divisor::Divisor;

use crate::error::{check_equal, check_range};
use crate::exec::compute::{Computation, check_no_self_overlap, span};
use crate::types::launch::{MapShape, MapSpec};
use crate::{Element, Memory, Result};

/// A tensor map's strides stay below 2^40 bytes.
const MAX_STRIDE: usize = (1 << 39) - 8;

/// The extents of an attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    /// Sequences.
    pub batch: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, each shared by as many adjacent query heads.
    pub kv_heads: usize,
    /// The most queries in a sequence.
    pub queries: usize,
    /// The most keys in a sequence.
    pub keys: usize,
    /// Elements in a head: a multiple of 8, up to 576.
    pub dim: usize,
}

/// Q, K, V or the output. A head's elements are adjacent. Strides are in elements, and are
/// multiples of 16 bytes, as is the memory's address.
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a> {
    memory: Memory<'a>,
    pub(super) form: Form,
    /// Outer, head and token. Without them it is contiguous.
    strides: Option<[usize; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Padded,
    Packed,
    Paged(usize),
}

/// A tensor that has been checked.
#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub view: View,
    /// Outer, head and token.
    pub extents: [usize; 3],
}

impl<'a> Tokens<'a> {
    /// Contiguous `[batch, head, token, dim]`.
    pub fn padded(memory: impl Into<Memory<'a>>) -> Self {
        Self { memory: memory.into(), form: Form::Padded, strides: None }
    }

    /// A padded batch with these strides of batch, head and token.
    pub fn padded_strided(memory: impl Into<Memory<'a>>, strides: [usize; 3]) -> Self {
        Self { strides: Some(strides), ..Self::padded(memory) }
    }

    /// Contiguous `[token, head, dim]`, one sequence after another.
    pub fn packed(memory: impl Into<Memory<'a>>) -> Self {
        Self { form: Form::Packed, ..Self::padded(memory) }
    }

    /// Packed sequences with these strides of head and token.
    pub fn packed_strided(memory: impl Into<Memory<'a>>, [head, token]: [usize; 2]) -> Self {
        Self { strides: Some([0, head, token]), ..Self::packed(memory) }
    }

    /// K or V in pages of `page_tokens`, with these strides of page, head and token. See also
    /// [`Pool::keys_and_values`](crate::Pool::keys_and_values).
    pub fn paged(memory: impl Into<Memory<'a>>, page_tokens: usize, strides: [usize; 3]) -> Self {
        Self { form: Form::Paged(page_tokens), ..Self::padded_strided(memory, strides) }
    }

    /// `extents` are batch, heads, tokens and dim. Packed tokens and pages are as many as fit.
    pub(super) fn place(
        self,
        name: &'static str,
        [batch, heads, tokens, dim]: [usize; 4],
        element_bytes: usize,
        is_written: bool,
        computation: &mut Computation<'a>,
    ) -> Result<Placed> {
        let strides = self.strides.unwrap_or(match self.form {
            Form::Packed => [0, dim, heads * dim],
            _ => [(heads * dim).saturating_mul(tokens), tokens * dim, dim],
        });
        let fitting = |stride: usize, inner: &[(usize, usize)]| {
            let spare =
                (self.memory.len() as u128 / element_bytes as u128).checked_sub(span(inner, dim));
            spare.map_or(0, |spare| {
                spare.checked_div(stride as u128).unwrap_or(0).min(u128::from(Divisor::MAX) - 1)
                    as usize
                    + 1
            })
        };
        let extents = match self.form {
            Form::Padded => [batch, heads, tokens],
            Form::Packed => [1, heads, fitting(strides[2], &[(heads, strides[1])])],
            Form::Paged(page) => {
                [fitting(strides[0], &[(heads, strides[1]), (page, strides[2])]), heads, page]
            }
        };
        let axes = [0, 1, 2]
            .map(|axis| (extents[axis], if extents[axis] > 1 { strides[axis] } else { 0 }));
        for (axis, (_, stride)) in ["batch or page", "head", "token"].into_iter().zip(axes) {
            check_range(format_args!("the {axis} stride of {name}"), stride, 0, MAX_STRIDE)?;
            let vector = 16 / element_bytes;
            check_equal(
                format_args!("the {axis} stride of {name}, modulo {vector},"),
                stride % vector,
                0,
            )?;
        }
        let bytes = element_bytes as u128 * span(&axes, dim);
        let address = if is_written {
            check_no_self_overlap(name, axes, dim)?;
            computation.write(name, self.memory, bytes, 16)?
        } else {
            computation.read(name, self.memory, bytes, 16)?
        };
        let [outer, head, token] = axes.map(|(_, stride)| (element_bytes * stride) as u64);
        Ok(Placed {
            view: View {
                address,
                outer,
                head,
                token,
                is_packed: (self.form == Form::Packed).into(),
            },
            extents,
        })
    }
}

impl Placed {
    /// How many tokens it holds, if it is packed.
    pub fn capacity(&self) -> Option<usize> {
        (self.view.is_packed != 0).then_some(self.extents[2])
    }

    pub fn suits_tensor_map(&self) -> bool {
        let strides = [self.view.outer, self.view.head, self.view.token];
        self.extents
            .iter()
            .zip(strides)
            .all(|(&extent, stride)| extent == 1 || extent > 1 && stride != 0)
    }

    pub fn map(&self, dim: u32, rows: u32) -> MapSpec {
        let View { address, outer, head, token, .. } = self.view;
        let [outers, heads, tokens] = self.extents;
        MapSpec {
            address,
            extents: [dim.into(), tokens as u64, heads as u64, outers as u64],
            strides: [token, head, outer].map(|stride| stride.max(16)),
            shape: MapShape::Box([rows, 1, 1]),
        }
    }
}

/// A mask `[batch, query, key]`, in which anything but zero is visible.
#[derive(Clone, Copy, Debug)]
pub struct DenseMask<'a> {
    memory: Memory<'a>,
    element_bytes: usize,
    /// Batch, head and query.
    strides: Option<[usize; 3]>,
}

impl<'a> DenseMask<'a> {
    /// A byte for each element.
    pub fn bytes(memory: impl Into<Memory<'a>>) -> Self {
        Self { memory: memory.into(), element_bytes: 1, strides: None }
    }

    /// Zeros and ones in f16 or bf16.
    pub fn halves(memory: impl Into<Memory<'a>>) -> Self {
        Self { element_bytes: 2, ..Self::bytes(memory) }
    }

    /// Makes it `[batch, head, query, key]`, with these strides of batch, head and query, in elements.
    /// A stride of 0 repeats the mask.
    #[must_use]
    pub fn strides(self, strides: [usize; 3]) -> Self {
        Self { strides: Some(strides), ..self }
    }

    pub(super) fn place(
        self,
        shape: &AttentionShape,
        computation: &mut Computation<'a>,
    ) -> Result<Broadcast> {
        let [batch, head, row] =
            self.strides.unwrap_or([shape.queries * shape.keys, 0, shape.keys]);
        let axes = shape.score_axes([batch, head, row, 1]);
        broadcast("the mask", self.memory, self.element_bytes, axes, computation)
    }
}

impl AttentionShape {
    /// The extents of the scores, each with its stride.
    pub(super) fn score_axes(&self, strides: [usize; 4]) -> [(usize, usize); 4] {
        std::array::from_fn(|axis| {
            ([self.batch, self.heads, self.queries, self.keys][axis], strides[axis])
        })
    }
}

/// `axes` are the extent and the stride of batch, head, query and key.
fn broadcast<'a>(
    name: &'static str,
    memory: Memory<'a>,
    element_bytes: usize,
    axes: [(usize, usize); 4],
    computation: &mut Computation<'a>,
) -> Result<Broadcast> {
    let bytes = span(&axes, 1) * element_bytes as u128;
    let address = computation.read(name, memory, bytes, element_bytes)?;
    let [batch, head, row, key] =
        axes.map(
            |(extent, stride)| {
                if extent > 1 { stride.wrapping_mul(element_bytes) as u64 } else { 0 }
            },
        );
    let present = Broadcast {
        address,
        batch,
        head,
        row,
        key,
        element_bytes: element_bytes as u32,
        is_bf16: 0,
    };
    Ok(if bytes == 0 { Broadcast::zeroed() } else { present })
}

/// A bias, sinks or scales.
pub(super) fn floats<'a>(
    name: &'static str,
    (memory, element): (Memory<'a>, Element),
    axes: [(usize, usize); 4],
    computation: &mut Computation<'a>,
) -> Result<Broadcast> {
    element.check_is_half_or_f32(format_args!("the type of {name}"))?;
    let is_bf16 = (element == Element::Bf16).into();
    Ok(Broadcast { is_bf16, ..broadcast(name, memory, element.bytes(), axes, computation)? })
}
