//! PyTorch's tensors. An eager call asks about each of them, so no Python code runs in between.

use std::mem::MaybeUninit;

use dlpack_ffi::{
    DLPACK_MAJOR_VERSION, DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI, DLTensor,
};
use pyo3::exceptions::{PyBufferError, PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCapsule, PyString, PyTuple, PyType};

use crate::Object;
use crate::frameworks::imported;

pub struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyType>,
    to_dlpack: Py<PyAny>,
    /// From DLPack's table of C functions, which older versions lack. It makes no capsule.
    describe: DLPackDLTensorFromPyObjectNoSync,
}

pub enum Exported<'py> {
    /// Its extents and strides are the tensor's own, and so are valid only until Python code runs.
    Described(DLTensor),
    Capsule(Bound<'py, PyAny>),
}

impl Torch {
    /// `None` unless `object` is a tensor. PyTorch is never imported for this.
    pub fn of(object: Object) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let py = object.py();
        let torch = match TORCH.get(py) {
            Some(torch) => torch,
            None => {
                let Some(module) = imported(intern!(py, "torch"))? else { return Ok(None) };
                TORCH.get_or_try_init(py, || Self::new(module))?
            }
        };
        Ok(torch.is_tensor(object).then_some(torch))
    }

    /// Unlike `isinstance`, this is quick to say no, and a proxy cannot fool it.
    fn is_tensor(&self, object: Object) -> bool {
        // SAFETY: both are live objects, the second of them a type.
        unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), self.tensor.as_ptr().cast()) != 0 }
    }

    fn new(module: Bound<PyAny>) -> PyResult<Self> {
        let to_dlpack = module.getattr("utils")?.getattr("dlpack")?.getattr("to_dlpack")?.unbind();
        let tensor = module.getattr("Tensor")?.cast_into::<PyType>()?;
        let table = tensor.getattr_opt("__dlpack_c_exchange_api__")?;
        let describe = table.and_then(|table| {
            let pointer =
                table.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api"));
            let table = pointer.ok()?.cast::<DLPackExchangeAPI>().as_ptr();
            // SAFETY: by the protocol, such a capsule has a table that lives as long as the process
            // and starts with its version.
            unsafe {
                let is_known = (*table).header.version.major == DLPACK_MAJOR_VERSION;
                is_known.then(|| (*table).dltensor_from_py_object_no_sync)?
            }
        });
        Ok(Self { tensor: tensor.unbind(), to_dlpack, describe, module: module.unbind() })
    }

    /// Unlike `__dlpack__`, this takes parameters, and tensors on a GPU that is not current.
    pub fn export<'py>(&self, tensor: Object<'_, 'py>) -> PyResult<Exported<'py>> {
        let (py, mut described) = (tensor.py(), MaybeUninit::uninit());
        let describe = self.describe.filter(|_| self.is_tensor(tensor));
        // SAFETY: it is a tensor, and the GIL is held. A result of 0 means that it has been described.
        let exported = describe.map(|describe| unsafe {
            match describe(tensor.as_ptr().cast(), described.as_mut_ptr()) {
                0 => Ok(Exported::Described(described.assume_init())),
                _ => Err(PyErr::fetch(py)),
            }
        });
        let in_capsule = || self.to_dlpack.bind(py).call1((tensor,)).map(Exported::Capsule);
        exported.unwrap_or_else(in_capsule).map_err(|error| {
            if !error.is_instance_of::<PyBufferError>(py)
                && !error.is_instance_of::<PyRuntimeError>(py)
            {
                return error;
            }
            PyTypeError::new_err(format!(
                "the tensor cannot be shared through DLPack: {}",
                error.value(py)
            ))
        })
    }

    /// A new tensor beside `like`. `dtype` is a type, its name, or `None` for that of `like`.
    pub fn empty<'py>(
        &self,
        like: Object<'_, 'py>,
        [extents, strides]: [&[usize]; 2],
        dtype: Option<Object<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = like.py();
        let arguments = (PyTuple::new(py, extents)?, PyTuple::new(py, strides)?);
        let named = |dtype: Object<'_, 'py>| match dtype.cast::<PyString>() {
            Ok(name) => self.module.bind(py).getattr(name).unwrap_or_else(|_| dtype.clone()),
            Err(_) => dtype.clone(),
        };
        let keywords = dtype.map(|dtype| [(intern!(py, "dtype"), named(dtype))].into_py_dict(py));
        like.call_method(
            intern!(py, "new_empty_strided"),
            arguments,
            keywords.transpose()?.as_ref(),
        )
    }
}
