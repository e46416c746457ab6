//! Watches the arrays of a pool, or a plan's ids. Every transfer asks it, so it calls Python only
//! for what is new.

use std::ffi::c_void;

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::frameworks::{MARK_WRITTEN, WATCHED};
use crate::held::Held;
use crate::queue::Queue;

/// `aoti_torch_get_data_ptr` or `aoti_torch_get_storage_size`, from PyTorch's stable C interface.
/// Each takes an `at::Tensor`, which is one pointer.
type Getter = unsafe extern "C" fn(tensor: *const usize, value: *mut u64) -> i32;

/// `torch::autograd::impl::bump_version`.
type BumpVersion = unsafe extern "C" fn(tensor: *const usize);

/// Where a tensor's memory starts, and how much there is.
type Place = [u64; 2];

/// The start of NumPy's `PyArrayObject`, which is a part of its stable C interface.
#[repr(C)]
struct NumpyArray {
    head: pyo3::ffi::PyObject,
    data: u64,
}

/// `array` is an `ndarray`.
fn numpy_place(array: &Bound<PyAny>) -> PyResult<Place> {
    // SAFETY: every `ndarray` starts with these fields, and the GIL is held.
    let data = unsafe { (*array.as_ptr().cast::<NumpyArray>()).data };
    Ok([data, array.getattr(intern!(array.py(), "nbytes"))?.extract()?])
}

pub struct Guard {
    /// A `kvferry._lifetimes.Watched`, which keeps the tensors below alive.
    watched: Held,
    getters: Vec<Getter>,
    /// One on each storage.
    tensors: Vec<(usize, Place)>,
    /// The NumPy arrays that own the memory.
    numpy_arrays: Vec<(Held, Place)>,
    /// One on each version counter of autograd's.
    versioned: Vec<usize>,
    bump_version: Option<BumpVersion>,
    can_be_lent: bool,
    /// A graph keeps a cache and its ids, but must be free to reuse its own temporaries.
    is_temporary: bool,
    /// PyTorch remembers a stream until the tensor is freed.
    recorded_streams: Mutex<Vec<usize>>,
}

impl Guard {
    /// Each of `arrays` has a name for errors.
    pub fn new(py: Python, arrays: Vec<(String, Bound<PyAny>)>, is_pool: bool) -> PyResult<Self> {
        let watched = WATCHED.call(py, (arrays,))?;
        let field = |name| watched.getattr(name);
        let getters: Vec<usize> = field(intern!(py, "getters"))?.extract()?;
        // SAFETY: they are the addresses of such functions, in a library that is never unloaded.
        let getter =
            |address| unsafe { std::mem::transmute::<*const c_void, Getter>(address as _) };
        let bump_version: usize = field(intern!(py, "bump_version"))?.extract()?;
        let pointers = |name| {
            let pointer = |tensor: PyResult<Bound<PyAny>>| tensor?.getattr("_cdata")?.extract();
            field(name)?.try_iter()?.map(pointer).collect::<PyResult<Vec<usize>>>()
        };
        let tensors = pointers(intern!(py, "tensors"))?;
        let placed = |array: Bound<PyAny>| Ok((Held::new(array.clone()), numpy_place(&array)?));
        let numpy_arrays: Vec<_> = field(intern!(py, "numpy_arrays"))?.extract()?;
        let mut guard = Self {
            getters: getters.into_iter().map(getter).collect(),
            tensors: Vec::new(),
            numpy_arrays: numpy_arrays.into_iter().map(placed).collect::<PyResult<_>>()?,
            versioned: pointers(intern!(py, "versioned"))?,
            // SAFETY: as above, and 0 becomes `None`.
            bump_version: unsafe {
                std::mem::transmute::<usize, Option<BumpVersion>>(bump_version)
            },
            can_be_lent: field(intern!(py, "can_be_lent"))?.is_truthy()?,
            is_temporary: is_pool
                && watched.call_method0(intern!(py, "is_temporary"))?.is_truthy()?,
            recorded_streams: Mutex::default(),
            watched: Held::new(watched),
        };
        guard.tensors =
            tensors.into_iter().map(|tensor| (tensor, guard.place(py, tensor))).collect();
        Ok(guard)
    }

    fn place(&self, _: Python, tensor: usize) -> Place {
        let mut place = [0; 2];
        for (getter, value) in self.getters.iter().zip(&mut place) {
            // SAFETY: `watched` keeps the tensor alive, and no Python code has it.
            unsafe { getter(&tensor, value) };
        }
        place
    }

    /// Fails if an array no longer has the memory that it had.
    pub fn check(&self, py: Python) -> PyResult<()> {
        let tensors = self.tensors.iter().map(|&(tensor, place)| self.place(py, tensor) == place);
        let arrays = self.numpy_arrays.iter();
        let arrays = arrays.map(|(array, place)| numpy_place(array.bind(py)).ok() == Some(*place));
        let Some(moved) = tensors.chain(arrays).position(|is_there| !is_there) else {
            return Ok(());
        };
        let name = self.watched.bind(py).getattr("names")?.get_item(moved)?;
        Err(PyRuntimeError::new_err(format!(
            "the memory of {name} has been moved or resized; make the pool or plan again"
        )))
    }

    /// Tells PyTorch that `queue` uses the arrays, and returns whether that keeps them safe.
    pub fn lend<'py>(&self, py: Python<'py>, queue: &Queue<'_, 'py>) -> PyResult<bool> {
        let handle = queue.stream.as_raw() as usize;
        if !self.can_be_lent || queue.is_cupy || (queue.is_capturing && !self.is_temporary) {
            return Ok(false);
        } else if self.recorded_streams.lock().contains(&handle) {
            return Ok(true);
        }
        let tensors = self.watched.bind(py).getattr(intern!(py, "tensors"))?;
        let mut is_lent = true;
        for tensor in tensors.try_iter()? {
            is_lent &= queue.lend(&tensor?)?;
        }
        self.recorded_streams.lock().extend(is_lent.then_some(handle));
        Ok(is_lent)
    }

    pub fn mark_written(&self, py: Python) -> PyResult<()> {
        match self.bump_version {
            // SAFETY: `watched` keeps the tensors alive, and only an inference tensor makes it throw.
            Some(bump) => self.versioned.iter().for_each(|tensor| unsafe { bump(tensor) }),
            None if self.versioned.is_empty() => {}
            None => drop(MARK_WRITTEN.call(py, (self.watched.bind(py).getattr("versioned")?,))?),
        }
        Ok(())
    }
}
