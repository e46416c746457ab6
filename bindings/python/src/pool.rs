//! `kvferry.Pool`.

use std::sync::Arc;

use kvferry::{Axis, Codec, Element};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Object;
use crate::array::place;
use crate::buffer::{Buffer, Storage};
use crate::errors::{natural, raise};
use crate::held::Held;
use crate::listing::{Listing, only};
use crate::owner::Owner;
use crate::raw_pool::raw_pool;

type LibraryPool = kvferry::Pool<'static>;

/// A KV cache: its arrays, and the names of their axes. Make it once, and keep it.
///
/// `axes` names each axis of the arrays, from `block layer kv token head dim`; one that is left
/// out has extent 1. `kvferry.order` has those of the engines. A list or a dict of arrays is the
/// layer axis. For other lists, or nested ones, name their axes before a bar:
/// `"kv layer | block token head dim"`.
///
/// Parentheses split an array's axis, outermost first: `"block head token (kv dim)"`. In them kv is
/// 2, one extent is worked out, and others are given as keywords, such as `head=8`. An axis that is
/// named twice is split in two, outermost first.
///
/// Nothing is copied, and any strides will do. Layers, and K and V, may differ in heads, dim, type
/// and strides, or be one array given twice, which a transfer then writes once.
#[pyclass(frozen, module = "kvferry")]
pub struct Pool {
    /// It is used only while `owners` live.
    pub own: LibraryPool,
    pub owners: Vec<Arc<Owner>>,
    pub gpu: Option<usize>,
    dtype: Option<String>,
    buffer: Option<Buffer>,
    /// What it was made from, if that was arrays.
    source: Option<Held>,
}

impl Pool {
    fn of(own: LibraryPool, owners: Vec<Arc<Owner>>, dtype: Option<String>) -> Self {
        let gpu = own.device().info().filter(|_| own.is_on_device()).map(|info| info.ordinal);
        Self { own, owners, gpu, dtype, buffer: None, source: None }
    }

    /// How to pack its blocks with `codec`.
    fn packing(&self, codec: Option<&str>) -> PyResult<Option<(Codec, Element)>> {
        let Some(codec) = codec.map(str::parse).transpose().map_err(raise)? else {
            return Ok(None);
        };
        match self.own.element() {
            Some(element @ (Element::Bf16 | Element::F16)) => Ok(Some((codec, element))),
            _ => Err(PyTypeError::new_err(format!(
                "the pool holds {}, but must hold just bfloat16, or for int8 and int4 just float16, to be packed",
                self.dtype.as_deref().unwrap_or("several types, or bytes of no known type")
            ))),
        }
    }
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (arrays, axes, **extents))]
    fn new(arrays: Object, axes: &str, extents: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let listing = Listing::new(arrays)?;
        // SAFETY: the owner keeps the arrays, and all work keeps the owner or tells PyTorch.
        let (own, axes) = unsafe { listing.pool(arrays.py(), axes, extents) }?;
        let source = Some(Held::new(listing.source(arrays.py(), &axes)?.into_any()));
        let dtype = listing.dtype()?;
        let owners = vec![Arc::new(listing.into_owner(arrays.py())?)];
        Ok(Self { source, ..Self::of(own, owners, dtype) })
    }

    /// A pool of memory that is known only by address, on the host or on `gpu`, by default the
    /// current one. You must keep it valid until its transfers are done.
    ///
    /// `ptrs` stands for `Pool`'s arrays: the address of one array's first element, or lists of
    /// them. Each array has `shape`, elements of `itemsize` bytes, by default 1, and `strides` in bytes, by
    /// default those of a contiguous array.
    #[staticmethod]
    #[pyo3(signature = (ptrs, axes, shape, *, strides=None, itemsize=None, gpu=None))]
    fn from_raw(
        ptrs: Object,
        axes: &str,
        shape: Object,
        strides: Option<Object>,
        itemsize: Option<Object>,
        gpu: Option<Object>,
    ) -> PyResult<Self> {
        // SAFETY: the caller vouches for the memory.
        let own = unsafe { raw_pool(ptrs, axes, shape, strides, itemsize, gpu) }?;
        Ok(Self::of(own, vec![Arc::new(Owner::of(()))], None))
    }

    /// One pool of several that share block ids, such as MLA's latent cache and its indexer's.
    ///
    /// A transfer moves each to its counterpart in another joined pool, or in a pool `like` this
    /// one. Layer `i` of the result is layer `i` of each that has one.
    #[staticmethod]
    fn join(py: Python, pools: Vec<PyRef<Self>>) -> PyResult<Self> {
        let own = Vec::from_iter(pools.iter().map(|pool| pool.own.clone()));
        Ok(Self::of(
            py.detach(|| LibraryPool::join(&own)).map_err(raise)?,
            pools.iter().flat_map(|pool| pool.owners.clone()).collect(),
            only(pools.iter().map(|pool| pool.dtype.clone()).collect()),
        ))
    }

    /// The pool that suits offloading `pool`: `blocks` contiguous blocks of its shape.
    ///
    /// They lie in new pinned memory, or in ordinary memory if there is no GPU, or in `buffer`: any
    /// contiguous array or Python buffer, such as shared memory, a mapped file or a GPU tensor. By
    /// default there are as many blocks as `buffer` holds, or as `pool` has. A block's bytes do not
    /// depend on the layout of `pool`, and later releases keep their order.
    ///
    /// With a `codec`, which is "lossless", "int8" or "int4", the pool is packed: a transfer to it
    /// packs, and one from it unpacks.
    #[staticmethod]
    #[pyo3(signature = (pool, blocks=None, codec=None, buffer=None))]
    fn like(
        py: Python,
        pool: &Self,
        blocks: Option<Object>,
        codec: Option<&str>,
        buffer: Option<Object>,
    ) -> PyResult<Self> {
        let (block_bytes, packing) = (pool.block_bytes(codec)?, pool.packing(codec)?);
        let blocks = blocks.map(|blocks| natural("blocks", blocks)).transpose()?;
        let given = buffer.map(Storage::given).transpose()?;
        let fitting =
            given.as_ref().and_then(|storage| storage.memory.len().checked_div(block_bytes));
        let blocks =
            blocks.or(fitting.map(|blocks| blocks.max(1))).unwrap_or(pool.own.shape().blocks);
        let storage =
            given.map_or_else(|| Storage::allocate(py, pool.gpu, blocks, block_bytes), Ok)?;

        let own = py.detach(|| match packing {
            Some((codec, element)) => {
                LibraryPool::packed(&pool.own, codec, element, blocks, storage.memory)
            }
            None => LibraryPool::like(&pool.own, blocks, storage.memory),
        });
        let like = Self::of(own.map_err(raise)?, vec![storage.owner.clone()], pool.dtype.clone());
        Ok(Self { buffer: Some(Buffer { storage, shape: [blocks, block_bytes] }), ..like })
    }

    /// The bytes of one block, with all its layers: as it is, or once packed with `codec`.
    #[pyo3(signature = (codec=None))]
    fn block_bytes(&self, codec: Option<&str>) -> PyResult<usize> {
        match self.packing(codec)? {
            Some((codec, element)) => self.own.packed_block_bytes(codec, element).map_err(raise),
            None => Ok(self.own.block_bytes()),
        }
    }

    /// How many of a block's first bytes hold all of it. Store or send just those.
    ///
    /// For a packed pool it waits for the transfers that write the block, and checks its headers. It
    /// also zeroes any gaps among those bytes, so call it before you copy them.
    fn used_bytes(&self, py: Python, block: Object) -> PyResult<usize> {
        let block = natural("block", block)?;
        self.owners.iter().try_for_each(|owner| owner.check(py))?;
        py.detach(|| self.own.used_bytes(block)).map_err(raise)
    }

    /// The name of its elements' type, such as "bfloat16", or None if they have not just one.
    #[getter]
    fn dtype(&self) -> Option<&str> {
        self.dtype.as_deref()
    }

    /// The GPU that holds its memory, or None for the host.
    #[getter]
    fn gpu(&self) -> Option<usize> {
        self.gpu
    }

    /// How its blocks are packed, or None.
    #[getter]
    fn codec(&self) -> Option<String> {
        self.own.codec().map(|codec| codec.to_string())
    }

    /// The bytes of a pool that `like` made, as `[blocks, block_bytes]`, for any `from_dlpack`.
    #[getter]
    fn buffer(&self) -> PyResult<Buffer> {
        self.buffer.clone().ok_or_else(|| {
            pyo3::exceptions::PyAttributeError::new_err(
                "only a pool that Pool.like made has a buffer",
            )
        })
    }

    /// For `torch.compile`, which has to know the tensors that a write changes.
    #[getter]
    fn _source<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.source.as_ref().map(|source| source.bind(py).clone())
    }

    /// The extent of each axis, by name. Where layers differ in one, it is the largest.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let extents = PyDict::new(py);
        for axis in [Axis::Block, Axis::Layer, Axis::Kv, Axis::Token, Axis::Head, Axis::Dim] {
            extents.set_item(axis.to_string(), self.own.shape().extent(axis))?;
        }
        Ok(extents)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let form = self.codec().unwrap_or_else(|| format!("'{}'", self.own.layout()));
        Ok(format!("Pool({form} on {}, {})", place(self.gpu), self.shape(py)?))
    }
}
