//! `kvferry.Pool`.

use std::sync::Arc;

use kvferry::{Axis, Device};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Object;
use crate::array::place;
use crate::buffer::{Buffer, Storage};
use crate::errors::{natural, raise};
use crate::held::Held;
use crate::listing::Listing;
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
    /// For the device that it was first made for. It is only used while `owners` live.
    own: LibraryPool,
    /// The same host memory, for each GPU that has used it.
    others: Mutex<Vec<LibraryPool>>,
    pub owners: Vec<Arc<Owner>>,
    pub gpu: Option<usize>,
    pub is_cupy: bool,
    /// The name and the size of each.
    pub float_types: Vec<(String, usize)>,
    buffer: Option<Buffer>,
    /// What it was made from, if that was arrays.
    source: Option<Held>,
}

impl Pool {
    fn of(
        own: LibraryPool,
        owners: Vec<Arc<Owner>>,
        is_cupy: bool,
        mut float_types: Vec<(String, usize)>,
    ) -> Self {
        float_types.sort_unstable();
        float_types.dedup();
        Self {
            gpu: gpu_of(&own),
            own,
            others: Mutex::default(),
            owners,
            is_cupy,
            float_types,
            buffer: None,
            source: None,
        }
    }

    /// The library's pool for the transfers of `gpu`. Work on it must keep `owners`.
    pub fn on(&self, py: Python, gpu: Option<usize>) -> PyResult<LibraryPool> {
        let gpu = gpu.or(self.gpu);
        if gpu_of(&self.own) == gpu {
            return Ok(self.own.clone());
        } else if let Some(pool) = self.others.lock().iter().find(|pool| gpu_of(pool) == gpu) {
            return Ok(pool.clone());
        }
        let device = gpu.map_or(Ok(Device::cpu()), Device::open).map_err(raise)?;
        let pool = py.detach(|| self.own.for_device(&device)).map_err(raise)?;
        Ok(self.others.lock().push_mut(pool).clone())
    }
}

fn gpu_of(pool: &LibraryPool) -> Option<usize> {
    pool.device().info().map(|info| info.ordinal)
}

fn check_codec(codec: Option<Object>) -> PyResult<()> {
    codec.map_or(Ok(()), |codec| {
        Err(PyValueError::new_err(format!(
            "codec is {codec:?}, but must be None: there are no codecs yet"
        )))
    })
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
        let (is_cupy, float_types) = (listing.is_cupy()?, listing.float_types()?);
        let owners = vec![Arc::new(listing.into_owner(arrays.py())?)];
        Ok(Self { source, ..Self::of(own, owners, is_cupy, float_types) })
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
        let pool = Self::of(own, vec![Arc::new(Owner::of(()))], false, Vec::new());
        Ok(Self { gpu: pool.gpu.filter(|_| pool.own.is_on_device()), ..pool })
    }

    /// One pool of several that share block ids, such as MLA's latent cache and its indexer's.
    ///
    /// A transfer moves each to its counterpart in another joined pool, or in a pool `like` this
    /// one. Layer `i` of the result is layer `i` of each that has one.
    #[staticmethod]
    fn join(py: Python, pools: Vec<PyRef<Self>>) -> PyResult<Self> {
        let own = pools.iter().map(|pool| pool.on(py, None)).collect::<PyResult<Vec<_>>>()?;
        Ok(Self::of(
            py.detach(|| LibraryPool::join(&own)).map_err(raise)?,
            pools.iter().flat_map(|pool| pool.owners.clone()).collect(),
            pools.iter().any(|pool| pool.is_cupy),
            pools.iter().flat_map(|pool| pool.float_types.clone()).collect(),
        ))
    }

    /// The pool that suits offloading `pool`: `blocks` contiguous blocks of its shape.
    ///
    /// They lie in new pinned memory, or in ordinary memory if there is no GPU, or in `buffer`: any
    /// contiguous array or Python buffer, such as shared memory, a mapped file or a GPU tensor. By
    /// default there are as many blocks as `buffer` holds, or as `pool` has. A block's bytes do not
    /// depend on the layout of `pool`, and later releases keep their order. `codec` must be None.
    #[staticmethod]
    #[pyo3(signature = (pool, blocks=None, codec=None, buffer=None))]
    fn like(
        py: Python,
        pool: &Self,
        blocks: Option<Object>,
        codec: Option<Object>,
        buffer: Option<Object>,
    ) -> PyResult<Self> {
        let block_bytes = pool.block_bytes(codec)?;
        let (blocks, given) = (
            blocks.map(|blocks| natural("blocks", blocks)).transpose()?,
            buffer.map(Storage::given).transpose()?,
        );
        let fitting =
            given.as_ref().and_then(|storage| storage.memory.len().checked_div(block_bytes));
        let blocks =
            blocks.or(fitting.map(|blocks| blocks.max(1))).unwrap_or(pool.own.shape().blocks);
        let storage =
            given.map_or_else(|| Storage::allocate(py, pool.gpu, blocks, block_bytes), Ok)?;

        let model = pool.on(py, storage.gpu.or(pool.gpu))?;
        let device = storage.gpu.map_or(Ok(Device::cpu()), Device::open).map_err(raise)?;
        let own =
            py.detach(|| LibraryPool::like(&model, blocks, storage.memory)?.for_device(&device));
        let like = Self::of(
            own.map_err(raise)?,
            vec![storage.owner.clone()],
            storage.is_cupy,
            pool.float_types.clone(),
        );
        Ok(Self { buffer: Some(Buffer { storage, shape: [blocks, block_bytes] }), ..like })
    }

    /// The bytes of one block, with all its layers. `codec` must be None.
    #[pyo3(signature = (codec=None))]
    fn block_bytes(&self, codec: Option<Object>) -> PyResult<usize> {
        check_codec(codec).map(|()| self.own.block_bytes())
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
        Ok(format!("Pool('{}' on {}, {})", self.own.layout(), place(self.gpu), self.shape(py)?))
    }
}
