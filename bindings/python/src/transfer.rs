//! `kvferry.transfer`, `transfer_tokens`, their plans, and `reshard_heads`.

use std::sync::Arc;

use kvferry::{Device, Error, Ids, Route, Transfer};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::Object;
use crate::errors::{integer, natural, raise};
use crate::frameworks::GPU_OF_STREAM;
use crate::held::Held;
use crate::ids::{ids, span};
use crate::owner::Owner;
use crate::plan::Plan;
use crate::pool::Pool;
use crate::scratch::options;
use crate::work::Work;

type LibraryPool = kvferry::Pool<'static>;
type Describe = fn(&LibraryPool, &LibraryPool, Ids<'static>, Ids<'static>) -> Transfer<'static>;

macro_rules! transfer_function {
    ($(#[$doc:meta])* $name:ident($src_ids:ident, $dst_ids:ident) -> $result:ty = $describe:ident, $finish:ident) => {
        $(#[$doc])*
        #[pyfunction]
        #[pyo3(signature = (
            src, dst, $src_ids, $dst_ids, *, layers=None, src_layers=None, dst_layers=None,
            src_heads=None, dst_heads=None, by_layer=false, padding_id=None, in_place=false,
            max_sms=None, route="auto", timed=false, stream=None
        ))]
        #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
        pub fn $name<'py>(
            py: Python<'py>,
            src: &Pool,
            dst: &Pool,
            $src_ids: Object<'_, 'py>,
            $dst_ids: Object<'_, 'py>,
            layers: Option<Object<'_, 'py>>,
            src_layers: Option<Object<'_, 'py>>,
            dst_layers: Option<Object<'_, 'py>>,
            src_heads: Option<Object<'_, 'py>>,
            dst_heads: Option<Object<'_, 'py>>,
            by_layer: bool,
            padding_id: Option<Object<'_, 'py>>,
            in_place: bool,
            max_sms: Option<Object<'_, 'py>>,
            route: &str,
            timed: bool,
            stream: Option<Object<'_, 'py>>,
        ) -> PyResult<$result> {
            let call = Call {
                describe: kvferry::$describe,
                pools: [src, dst],
                ids: [(stringify!($src_ids), $src_ids), (stringify!($dst_ids), $dst_ids)],
                ranges: [layers, src_layers, dst_layers, src_heads, dst_heads],
                by_layer,
                padding_id,
                in_place,
                max_sms,
                route: route.parse().map_err(raise)?,
                timed,
                stream,
            };
            $finish(py, call)
        }
    };
}

fn keep(py: Python, call: Call) -> PyResult<Plan> {
    call.plan(py, true)
}

fn run(py: Python, call: Call) -> PyResult<Work> {
    call.plan(py, false)?.submit(py, None)
}

transfer_function! {
    /// Moves block `src_blocks[i]` of `src` to block `dst_blocks[i]` of `dst`, for every `i`.
    ///
    /// Ids are lists, ranges or integer arrays. Those on the GPU are read when the work runs, and
    /// one that is out of range is skipped. `Work.wait` reports that, and ids that collide. A pair whose
    /// destination is `padding_id` is skipped. With `in_place`, one pool's ids may be both read and
    /// written, as if every source were read before any write.
    ///
    /// Layers and heads are ranges or single numbers. `by_layer` moves the layers in order,
    /// for `Work.wait_layer`. `route` is "auto", "kernel", "copy_engine", "staged" or "cpu",
    /// and `max_sms` keeps kernels to that many SMs. `timed` lets `Work.elapsed` give its time.
    ///
    /// The work is queued on `stream`, by default the current one of PyTorch (of CuPy, for its
    /// arrays), and the arrays may be dropped at once. With pageable memory, or between two pools
    /// on the host with no `stream`, it is done when the call returns.
    ///
    /// Between two GPUs, `stream` may be of either, and is by default the destination's. The work
    /// also follows the other GPU's current stream, which follows it in turn if no `stream` is given.
    transfer(src_blocks, dst_blocks) -> Work = transfer, run
}

transfer_function! {
    /// As `transfer`, for single tokens. A slot is block * tokens in a block + token, and a pair
    /// with -1 on either side is skipped. The pools' blocks may differ in size.
    transfer_tokens(src_slots, dst_slots) -> Work = transfer_tokens, run
}

transfer_function! {
    /// Checks a `transfer` and gives it a route, but leaves it to `Plan.run` to move anything.
    plan(src_blocks, dst_blocks) -> Plan = transfer, keep
}

transfer_function! {
    /// As `plan`, for `transfer_tokens`.
    plan_tokens(src_slots, dst_slots) -> Plan = transfer_tokens, keep
}

/// The GPU of `stream` or, if that does not say, the current one.
pub fn gpu_for(py: Python, stream: Option<Object>) -> PyResult<usize> {
    match GPU_OF_STREAM.call(py, (stream,))?.extract()? {
        (Some(gpu), _) => Ok(gpu),
        (None, handle @ 0usize..) => {
            // SAFETY: the caller names a live stream, and 0 is the legacy one.
            let device = unsafe { Device::of_stream(handle as _) }.map_err(raise)?;
            Ok(device.info().map_or(0, |info| info.ordinal))
        }
    }
}

/// The same, or `None` on a machine that has no GPU.
pub fn gpu_if_any(py: Python, stream: Option<Object>) -> PyResult<Option<usize>> {
    match stream.is_none() && matches!(Device::count(), Err(Error::NoGpu { .. })) {
        true => Ok(None),
        false => gpu_for(py, stream).map(Some),
    }
}

struct Call<'a, 'py> {
    describe: Describe,
    pools: [&'a Pool; 2],
    ids: [(&'static str, Object<'a, 'py>); 2],
    ranges: [Option<Object<'a, 'py>>; 5],
    by_layer: bool,
    padding_id: Option<Object<'a, 'py>>,
    in_place: bool,
    max_sms: Option<Object<'a, 'py>>,
    route: Route,
    timed: bool,
    stream: Option<Object<'a, 'py>>,
}

impl Call<'_, '_> {
    /// The GPU that does the work. The CPU's plans can follow any stream.
    fn gpu(&self, py: Python, gpu_of_ids: Option<usize>) -> PyResult<Option<usize>> {
        let [src, dst] = self.pools;
        if let (Some(from), Some(to)) = (src.gpu, dst.gpu)
            && from != to
        {
            let given = self.stream.map(|stream| gpu_for(py, Some(stream))).transpose()?;
            return Ok(given.filter(|&gpu| gpu == from).or(Some(to)));
        }
        let gpu = src.gpu.or(dst.gpu).or(gpu_of_ids);
        if gpu.is_some() || matches!(self.route, Route::Auto | Route::Cpu) {
            return Ok(gpu);
        }
        let user = src.owners.iter().chain(&dst.owners).find_map(|owner| owner.used_by());
        user.map_or_else(|| gpu_for(py, self.stream), Ok).map(Some)
    }

    /// `is_kept` says that the plan may run after this call.
    fn plan(self, py: Python, is_kept: bool) -> PyResult<Plan> {
        let ([src, dst], options) = (self.pools, options(self.route, self.max_sms)?);
        src.owners.iter().chain(&dst.owners).try_for_each(|owner| owner.check(py))?;
        let (mut read, mut gpu_of_ids) = (src.owners.clone(), None);
        let [from, to] = self.ids.map(|(what, given)| {
            let (ids, array) = ids(what, given)?;
            if let Some(array) = array {
                gpu_of_ids = gpu_of_ids.or(array.gpu);
                read.push(Arc::new(match is_kept {
                    true => Owner::of_arrays(
                        py,
                        vec![array],
                        vec![(what.into(), given.clone())],
                        false,
                    )?,
                    false => Owner::for_one_call(array, given, true),
                }));
            }
            PyResult::Ok(ids)
        });
        let (from, to, gpu) = (from?, to?, self.gpu(py, gpu_of_ids)?);
        let mut transfer = (self.describe)(&src.own, &dst.own, from, to);
        if src.gpu.or(dst.gpu).is_none() || src.gpu.and(dst.gpu).is_some() && src.gpu != dst.gpu {
            transfer = transfer.on(&gpu.map_or(Ok(Device::cpu()), Device::open).map_err(raise)?);
        }

        let names = ["layers", "src_layers", "dst_layers", "src_heads", "dst_heads"];
        let setters = [
            Transfer::layers,
            Transfer::src_layers,
            Transfer::dst_layers,
            Transfer::src_heads,
            Transfer::dst_heads,
        ];
        let mut first_layer = 0;
        for ((name, set), range) in names.into_iter().zip(setters).zip(self.ranges) {
            if let Some(range) = range.map(|range| span(name, range)).transpose()? {
                first_layer =
                    if matches!(name, "layers" | "dst_layers") { range.start } else { first_layer };
                transfer = set(transfer, range);
            }
        }
        if let Some(id) = self.padding_id {
            transfer = transfer.padding_id(integer("padding_id", id, -1, i32::MAX.into())?);
        }
        transfer = if self.by_layer { transfer.by_layer() } else { transfer };
        transfer = if self.in_place { transfer.in_place() } else { transfer };

        let plan = py.detach(|| transfer.plan(&options)).map_err(raise)?;
        let plan = if self.timed { plan.timed() } else { plan };
        Ok(Plan {
            first_layer,
            is_on_host: src.gpu.or(dst.gpu).is_none(),
            stream: self.stream.cloned().map(Held::new),
            ..Plan::new(plan, read, dst.owners.clone())
        })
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
