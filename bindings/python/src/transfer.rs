//! `kvferry.transfer`, `kvferry.transfer_tokens` and `kvferry.reshard_heads`.

use std::sync::Arc;

use kvferry::{Device, Finish, Ids, Options, Plan, Route, Transfer};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::Object;
use crate::errors::{natural, raise};
use crate::ids::{ids, span};
use crate::pool::{Cache, Pool};
use crate::queue;

type LibraryPool = kvferry::Pool<'static>;
type Describe = fn(&LibraryPool, &LibraryPool, Ids<'static>, Ids<'static>) -> Transfer<'static>;

/// A transfer that has been queued. Printing it says which route it takes, and why.
#[pyclass(frozen, module = "kvferry")]
pub struct Work {
    /// Never run again, so it may outlive its memory.
    plan: Plan<'static>,
    progress: Progress,
}

enum Progress {
    Done,
    Queued(Finish),
    Captured,
}

#[pymethods]
impl Work {
    /// The route that it takes; never "auto".
    #[getter]
    fn route(&self) -> String {
        self.plan.route().to_string()
    }

    /// The bytes that it moves.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.plan.bytes()
    }

    /// Waits until it is done, then calls `check_ids`.
    fn wait(&self, py: Python) -> PyResult<()> {
        match &self.progress {
            Progress::Done => {}
            Progress::Queued(finish) => py.detach(|| finish.wait()).map_err(raise)?,
            Progress::Captured => {
                return Err(PyRuntimeError::new_err(
                    "it was captured; wait for the graph's replay",
                ));
            }
        }
        self.check_ids()
    }

    /// Raises `IndexError` if a finished run or replay has skipped an id that lay on the GPU.
    fn check_ids(&self) -> PyResult<()> {
        self.plan.check_ids().map_err(raise)
    }

    fn __repr__(&self) -> String {
        self.plan.to_string()
    }
}

macro_rules! transfer_function {
    ($(#[$doc:meta])* $name:ident($src_ids:ident, $dst_ids:ident)) => {
        $(#[$doc])*
        #[pyfunction]
        #[pyo3(signature = (
            src, dst, $src_ids, $dst_ids, *, layers=None, src_layers=None, dst_layers=None,
            src_heads=None, dst_heads=None, max_sms=None, route="auto", stream=None
        ))]
        #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
        pub fn $name<'py>(
            src: &Pool,
            dst: &Pool,
            $src_ids: Object<'_, 'py>,
            $dst_ids: Object<'_, 'py>,
            layers: Option<Object<'_, 'py>>,
            src_layers: Option<Object<'_, 'py>>,
            dst_layers: Option<Object<'_, 'py>>,
            src_heads: Option<Object<'_, 'py>>,
            dst_heads: Option<Object<'_, 'py>>,
            max_sms: Option<Object<'_, 'py>>,
            route: &str,
            stream: Option<Object<'_, 'py>>,
        ) -> PyResult<Work> {
            let mut options = Options::new();
            let route = route.parse().map_err(raise)?;
            if let Some(sms) = max_sms {
                options = options.max_sms(natural("max_sms", sms)? as u32);
            }
            let call = Call {
                describe: kvferry::$name,
                caches: [src.0.clone(), dst.0.clone()],
                ids: [(stringify!($src_ids), $src_ids), (stringify!($dst_ids), $dst_ids)],
                ranges: [layers, src_layers, dst_layers, src_heads, dst_heads],
                route,
                stream,
            };
            call.submit(&options.route(route))
        }
    };
}

transfer_function! {
    /// Moves block `src_blocks[i]` of `src` to block `dst_blocks[i]` of `dst`, for every `i`.
    ///
    /// Ids are lists, ranges or integer arrays. Those on the GPU are read when the work runs, and
    /// one that is out of range is skipped and reported by `Work.check_ids`. Layers and heads are
    /// ranges. `route` is "auto", "kernel", "copy_engine", "staged" or "cpu", and `max_sms` keeps
    /// kernels to that many SMs.
    ///
    /// The work is queued on `stream`, by default the current one of PyTorch (of CuPy, for its
    /// arrays), and the arrays are kept alive until it is done. With pageable memory, or between
    /// two pools on the host with no `stream`, it is done when the call returns.
    transfer(src_blocks, dst_blocks)
}

transfer_function! {
    /// As `transfer`, for single tokens. A slot is block * tokens in a block + token, and a pair
    /// with -1 on either side is skipped. The pools' blocks may differ in size.
    transfer_tokens(src_slots, dst_slots)
}

struct Call<'a, 'py> {
    describe: Describe,
    caches: [Arc<Cache>; 2],
    ids: [(&'static str, Object<'a, 'py>); 2],
    ranges: [Option<Object<'a, 'py>>; 5],
    route: Route,
    stream: Option<Object<'a, 'py>>,
}

impl Call<'_, '_> {
    /// The GPU that does the work, or that it has to follow.
    fn gpu(&self, gpu_of_ids: Option<usize>) -> PyResult<Option<usize>> {
        let [src, dst] = &self.caches;
        if let (Some(from), Some(to)) = (src.gpu, dst.gpu)
            && from != to
        {
            return Err(PyValueError::new_err(format!(
                "the source is on GPU {from} and the destination on GPU {to}; put both on one GPU, or go through a pool on the host"
            )));
        }
        let gpu = src.gpu.or(dst.gpu).or(gpu_of_ids).or_else(|| src.used_by().or(dst.used_by()));
        if gpu.is_some() || self.stream.is_none() && matches!(self.route, Route::Auto | Route::Cpu)
        {
            return Ok(gpu);
        }
        Ok(Device::current().map_err(raise)?.info().map(|info| info.ordinal))
    }

    fn submit(self, options: &Options) -> PyResult<Work> {
        let py = self.ids[0].1.py();
        let [from, to] = self.ids.map(|(what, given)| ids(what, given));
        let ((from, from_array), (to, to_array)) = (from?, to?);
        let id_arrays = [from_array, to_array];
        let gpu = self.gpu(id_arrays.iter().flatten().find_map(|array| array.gpu))?;

        let [src, dst] = &self.caches;
        // SAFETY: the caches are kept until the work is done.
        let (src_pool, dst_pool) =
            unsafe { (src.on(gpu).map_err(raise)?, dst.on(gpu).map_err(raise)?) };
        let mut transfer = (self.describe)(&src_pool, &dst_pool, from, to);
        let names = ["layers", "src_layers", "dst_layers", "src_heads", "dst_heads"];
        let setters = [
            Transfer::layers,
            Transfer::src_layers,
            Transfer::dst_layers,
            Transfer::src_heads,
            Transfer::dst_heads,
        ];
        for ((name, set), range) in names.into_iter().zip(setters).zip(self.ranges) {
            if let Some(range) = range {
                transfer = set(transfer, span(name, range)?);
            }
        }

        let stream = gpu.map(|gpu| queue::stream(py, gpu, self.stream, src.is_cupy || dst.is_cupy));
        let (stream, caches) = (stream.transpose()?, self.caches.clone());
        let waits = src.gpu.or(dst.gpu).is_none() && self.stream.is_none();
        let work = py.detach(|| {
            let plan = transfer.plan(options)?;
            let Some(stream) = &stream else {
                return plan.run().map(|_| Work { plan, progress: Progress::Done });
            };
            // SAFETY: `submit` keeps the owners of all its memory until it is done.
            let finish =
                queue::submit(stream, (caches, id_arrays), || unsafe { plan.enqueue(stream) })?;
            if let Some(finish) = finish.as_ref().filter(|_| waits) {
                finish.wait()?;
            }
            Ok(Work { plan, progress: finish.map_or(Progress::Captured, Progress::Queued) })
        });
        work.map_err(raise)
    }
}

type Share<'py> = (usize, usize, Bound<'py, PyRange>, Bound<'py, PyRange>);

/// The transfers that take a cache of `kv_heads` from one tensor-parallel size to another, as
/// `(src_rank, dst_rank, src_heads, dst_heads)`. With more ranks than heads, ranks hold copies.
#[pyfunction]
pub fn reshard_heads<'py>(
    kv_heads: Object<'_, 'py>,
    src_ranks: Object,
    dst_ranks: Object,
) -> PyResult<Vec<Share<'py>>> {
    let shares = kvferry::reshard_heads(
        natural("kv_heads", kv_heads)?,
        natural("src_ranks", src_ranks)?,
        natural("dst_ranks", dst_ranks)?,
    );
    let range = |heads: std::ops::Range<usize>| {
        PyRange::new(kv_heads.py(), heads.start as isize, heads.end as isize)
    };
    let share = |share: kvferry::HeadShare| {
        Ok((share.src_rank, share.dst_rank, range(share.src_heads)?, range(share.dst_heads)?))
    };
    shares.map_err(raise)?.into_iter().map(share).collect()
}
