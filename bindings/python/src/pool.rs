//! `kvferry.Pool`.

use std::sync::Arc;

use kvferry::{Axis, Codec, PackedLayout, Stream};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Object;
use crate::array::place;
use crate::buffer::{Buffer, Storage};
use crate::errors::{integer, natural, naturals, raise};
use crate::held::Held;
use crate::listing::{Listing, only};
use crate::owner::Owner;
use crate::producers::Producers;
use crate::queue::Queue;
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
    pub fn of(own: LibraryPool, owners: Vec<Arc<Owner>>, dtype: Option<String>) -> Self {
        let gpu = own.device().info().filter(|_| own.is_on_device()).map(|info| info.ordinal);
        Self { own, owners, gpu, dtype, buffer: None, source: None }
    }

    /// How to pack its blocks with `codec`.
    fn packing(
        &self,
        codec: Option<&str>,
        exact_layers: Option<Object>,
        spill: Option<f64>,
    ) -> PyResult<Option<PackedLayout>> {
        let (codec, exact_layers) = codec_and_layers(codec, exact_layers)?;
        let layout = |codec| {
            let layout = PackedLayout::with_exact_layers(&self.own, codec, &exact_layers)?;
            spill.into_iter().try_fold(layout, PackedLayout::with_spill)
        };
        codec.map(layout).transpose().map_err(raise)
    }
}

/// The arguments `codec` and `exact_layers`.
pub fn codec_and_layers(
    codec: Option<&str>,
    exact_layers: Option<Object>,
) -> PyResult<(Option<Codec>, Vec<usize>)> {
    let layers = exact_layers.map_or(Ok(Vec::new()), |layers| naturals("exact_layers", layers))?;
    Ok((codec.map(str::parse).transpose().map_err(raise)?, layers))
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
    /// contiguous array or Python buffer, such as shared memory, a mapped file or a GPU tensor. It may
    /// also be rows with a stride of their own, one for each block. By default there are as many blocks
    /// as `buffer` holds, or as `pool` has. With `nbytes` in place of `blocks`, there are as many as fit
    /// in that much memory. A block's bytes do not depend on the layout of `pool`, and later releases
    /// keep their order.
    ///
    /// With a `codec`, which is "lossless", "int8" or "int4", the pool is packed: a transfer to it
    /// packs, and one from it unpacks. A lossy codec leaves `exact_layers` as they are. A lossless
    /// pool holds more only with a spill area, and refuses blocks that shrink too little once that is full.
    /// With `nbytes` its blocks share one. With `spill` each has its own, for that share of its tiles.
    #[staticmethod]
    #[pyo3(signature = (pool, blocks=None, codec=None, buffer=None, *, nbytes=None, exact_layers=None, spill=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's")]
    fn like(
        py: Python,
        pool: &Self,
        blocks: Option<Object>,
        codec: Option<&str>,
        buffer: Option<Object>,
        nbytes: Option<Object>,
        exact_layers: Option<Object>,
        spill: Option<f64>,
    ) -> PyResult<Self> {
        // 1. Work out the room.
        let packing = pool.packing(codec, exact_layers, spill)?;
        let block_bytes =
            packing.as_ref().map_or(pool.own.block_bytes(), PackedLayout::block_bytes);
        let blocks = blocks.map(|blocks| natural("blocks", blocks)).transpose()?;
        let nbytes = nbytes.map(|nbytes| integer("nbytes", nbytes, block_bytes as i64, i64::MAX));
        let nbytes = nbytes.transpose()?.map(|nbytes| nbytes as usize);
        let given = buffer.map(|buffer| Storage::given(buffer, block_bytes)).transpose()?;
        let stride = given.as_ref().and_then(|storage| storage.stride);
        if nbytes.is_some() && (blocks.is_some() || stride.is_some()) {
            let message =
                "nbytes is given, but must not be with blocks, or with rows that have a stride";
            return Err(PyValueError::new_err(message));
        }
        let stride = stride.unwrap_or(block_bytes);
        let room =
            nbytes.or(given.as_ref().map(|storage| storage.memory.len() + stride - block_bytes));
        let fitting = room.and_then(|room| room.checked_div(stride)).map(|blocks| blocks.max(1));
        let blocks = blocks.or(fitting).unwrap_or(pool.own.shape().blocks);
        let filled = nbytes.filter(|_| packing.is_some());
        let storage = match given {
            Some(given) => given,
            None => Storage::allocate(py, pool.gpu, blocks, block_bytes, filled)?,
        };

        // 2. Make the pool.
        let own = py.detach(|| match (&packing, filled) {
            (Some(packing), Some(nbytes)) => packing.fill(storage.memory.slice(..nbytes)?),
            (Some(packing), None) => packing.pool_in_rows(blocks, stride, storage.memory),
            (None, _) => LibraryPool::like_in_rows(&pool.own, blocks, stride, storage.memory),
        });
        let like = Self::of(own.map_err(raise)?, vec![storage.owner.clone()], pool.dtype.clone());
        let shape = [like.own.shape().blocks, like.own.block_bytes()];
        Ok(Self { buffer: Some(Buffer { storage, shape }), ..like })
    }

    /// The bytes of one block, with all its layers: as it is, or once packed with `codec`. A packed
    /// block fits in them whatever it holds, unless `spill` is given as in `like`.
    #[pyo3(signature = (codec=None, *, exact_layers=None, spill=None))]
    fn block_bytes(
        &self,
        codec: Option<&str>,
        exact_layers: Option<Object>,
        spill: Option<f64>,
    ) -> PyResult<usize> {
        Ok(self
            .packing(codec, exact_layers, spill)?
            .map_or(self.own.block_bytes(), |own| own.block_bytes()))
    }

    /// The bytes in use of its spill area, and all of them. Blocks may fail to fit once nine tenths are
    /// in use. Only a lossless pool that was made with `nbytes` or `spill` has one. It waits for the transfers that
    /// write the pool.
    fn spill_bytes(&self, py: Python) -> PyResult<(usize, usize)> {
        self.owners.iter().try_for_each(|owner| owner.check(py))?;
        let bytes = py.detach(|| self.own.spill_bytes()).map_err(raise)?;
        Ok((bytes.used, bytes.total))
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

    /// Waits for the work that a transfer of the pool would follow.
    pub fn _wait(&self, py: Python) -> PyResult<()> {
        self.owners.iter().try_for_each(|owner| owner.check(py))?;
        let Some(gpu) = self.gpu.or(self.owners.iter().find_map(|owner| owner.used_by())) else {
            return Ok(());
        };
        let producers: Producers = self.owners.iter().map(|owner| &owner.producers).collect();
        let queue = Queue::new(py, gpu, None, &producers)?;
        if queue.is_capturing {
            return Err(PyRuntimeError::new_err(
                "the current stream is being captured, and a graph cannot use a file or another rank",
            ));
        }
        queue.submit(py, &producers, Stream::synchronize)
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
