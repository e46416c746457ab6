//! What `kvferry.integrations._ranks` needs to put KV on the wire.

use kvferry::Memory;
use pyo3::prelude::*;

use crate::Object;
use crate::buffer::Storage;
use crate::errors::raise;
use crate::ids::span;
use crate::pool::{Pool, codec_and_layers};

/// The shape, types and codec of one request's blocks.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Wire(kvferry::Wire);

fn pool_in(
    buffer: Object,
    make: impl FnOnce(Memory<'static>) -> kvferry::Result<kvferry::Pool<'static>>,
) -> PyResult<Pool> {
    let Storage { memory, owner, .. } = Storage::given(buffer, 0)?;
    Ok(Pool::of(make(memory).map_err(raise)?, vec![owner], None))
}

#[pymethods]
impl Wire {
    #[new]
    #[pyo3(signature = (pool, heads, codec=None, exact_layers=None))]
    fn new(
        pool: &Pool,
        heads: Option<Object>,
        codec: Option<&str>,
        exact_layers: Option<Object>,
    ) -> PyResult<Self> {
        let heads = heads.map(|heads| span("heads", heads)).transpose()?;
        let (codec, exact_layers) = codec_and_layers(codec, exact_layers)?;
        kvferry::Wire::new(&pool.own, heads, codec, &exact_layers).map(Self).map_err(raise)
    }

    fn headers(&self) -> Vec<u8> {
        self.0.headers()
    }

    /// The sender's, unless it does not suit this one.
    fn accept(&self, headers: &[u8]) -> PyResult<Self> {
        kvferry::Wire::read(headers, &self.0).map(Self).map_err(raise)
    }

    fn has_slots(&self) -> bool {
        self.0.has_slots()
    }

    fn moves_tokens_of(&self, pool: &Pool) -> bool {
        self.0.moves_tokens_of(&pool.own)
    }

    fn block_bytes(&self, is_exact: bool) -> PyResult<[usize; 2]> {
        self.0.block_bytes(is_exact).map_err(raise)
    }

    fn plain(&self, buffer: Object, blocks: usize, tokens: usize) -> PyResult<Pool> {
        pool_in(buffer, |memory| self.0.plain(tokens, blocks, memory))
    }

    fn packed(&self, buffer: Object, blocks: usize, is_exact: bool, stamp: u32) -> PyResult<Pool> {
        pool_in(buffer, |memory| self.0.packed(is_exact, stamp, blocks, memory))
    }
}
