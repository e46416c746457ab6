//! The memory of a pool that `Pool.like` made, and `kvferry.Buffer`, which shows it to others.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use dlpack_ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_READ_ONLY, DLPackVersion, DLTensor,
};
use kvferry::{Device, Error, Memory};
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};

use crate::Object;
use crate::array::Array;
use crate::errors::{RangeError, raise, wrong_type};
use crate::frameworks::HOST_BYTES;
use crate::held::Held;
use crate::owner::Owner;
use crate::transfer::gpu_for;

unsafe extern "C" {
    /// The stable ABI of Python 3.10 has no other way to a buffer's address.
    fn PyObject_AsReadBuffer(
        object: *mut ffi::PyObject,
        start: *mut *mut u8,
        len: *mut isize,
    ) -> c_int;
}

#[derive(Clone)]
pub struct Storage {
    /// Valid while `owner` lives.
    pub memory: Memory<'static>,
    pub owner: Arc<Owner>,
    pub gpu: Option<usize>,
    /// From one block to the next, if they are rows with gaps between them.
    pub stride: Option<usize>,
    is_writable: bool,
}

impl Storage {
    pub fn given(buffer: Object, block_bytes: usize) -> PyResult<Self> {
        let py = buffer.py();
        let gaps = || {
            PyValueError::new_err(format!(
                "buffer has gaps, but must be contiguous, or be contiguous rows of at least {block_bytes} bytes"
            ))
        };
        if buffer.hasattr("__dlpack__")? {
            let array = Array::new("buffer", buffer)?;
            let stride = match (&array.extents[..], &array.strides[..]) {
                _ if array.is_contiguous() => None,
                (&[_, width], &[stride, step])
                    if step == array.element_bytes as isize
                        && (block_bytes as isize..=stride).contains(&(width as isize * step)) =>
                {
                    Some(stride as usize)
                }
                _ => return Err(gaps()),
            };
            // SAFETY: the owner keeps the array.
            let (memory, gpu, is_writable) =
                (unsafe { array.memory() }, array.gpu, array.is_writable);
            let owner = Arc::new(Owner::of_arrays(
                py,
                vec![array],
                vec![("buffer".into(), buffer.clone())],
                true,
            )?);
            return Ok(Self { memory, owner, gpu, stride, is_writable });
        }
        // While a view lives, its exporter can be neither resized nor closed.
        let view = PyMemoryView::from(buffer)
            .map_err(|_| wrong_type("buffer", buffer, "an array or a Python buffer"))?;
        let (mut start, mut len) = (std::ptr::null_mut(), 0);
        if !view.getattr("c_contiguous")?.is_truthy()? {
            return Err(gaps());
        }
        // SAFETY: the view is alive, and the pointers are to locals.
        if unsafe { PyObject_AsReadBuffer(view.as_ptr(), &mut start, &mut len) } != 0 {
            return Err(PyErr::fetch(py));
        }
        // SAFETY: the owner keeps the view.
        let memory = unsafe { Memory::from_raw(start, len as usize) };
        let is_writable = !view.getattr("readonly")?.is_truthy()?;
        let memory = if is_writable { memory } else { memory.read_only() };
        let owner = Arc::new(Owner::of(Held::new(view.into_any())));
        Ok(Self { memory, owner, gpu: None, stride: None, is_writable })
    }

    /// Zeros, pinned through `gpu` or the current one if there is any: `nbytes` of them, or else `blocks`.
    pub fn allocate(
        py: Python,
        gpu: Option<usize>,
        blocks: usize,
        block_bytes: usize,
        nbytes: Option<usize>,
    ) -> PyResult<Self> {
        let bytes = blocks
            .checked_mul(block_bytes)
            .filter(|&bytes| isize::try_from(bytes).is_ok() && i32::try_from(blocks).is_ok());
        let bytes = bytes.ok_or_else(|| {
            RangeError::new_err(format!("blocks is {blocks}, but must be below 2^31, and come to under 2^63 bytes at {block_bytes} each"))
        })?;
        let bytes = nbytes.unwrap_or(bytes);
        if gpu.is_none() && matches!(Device::count(), Err(Error::NoGpu { .. })) {
            return Self::given(&HOST_BYTES.call(py, (bytes,))?, block_bytes);
        }
        let gpu = gpu.map_or_else(|| gpu_for(py, None), Ok)?;
        let mut pinned = py.detach(|| Device::open(gpu)?.alloc_pinned(bytes)).map_err(raise)?;
        // SAFETY: the owner keeps the buffer, and makes no reference into it.
        let memory = unsafe { Memory::from_raw(pinned.as_mut_ptr(), bytes) };
        Ok(Self {
            memory,
            owner: Arc::new(Owner::of(pinned)),
            gpu: None,
            stride: None,
            is_writable: true,
        })
    }
}

/// A pool's bytes, as `[blocks, block_bytes]`. Give it to `numpy.from_dlpack` or `torch.from_dlpack`.
///
/// Nothing is copied, and what they return keeps the memory alive. It waits for no transfer.
#[pyclass(frozen, module = "kvferry")]
#[derive(Clone)]
pub struct Buffer {
    pub storage: Storage,
    pub shape: [usize; 2],
}

/// A DLPack struct, followed by what it points to.
#[repr(C)]
struct Export<M> {
    managed: M,
    extents_and_strides: [i64; 4],
    _owner: Arc<Owner>,
}

trait Managed: Sized {
    const CAPSULE_NAME: &CStr;
    fn new(tensor: DLTensor, is_writable: bool) -> Self;
    fn tensor(&mut self) -> &mut DLTensor;
}

impl Managed for DLManagedTensor {
    const CAPSULE_NAME: &CStr = c"dltensor";

    fn new(dl_tensor: DLTensor, _: bool) -> Self {
        Self { dl_tensor, manager_ctx: std::ptr::null_mut(), deleter: Some(delete::<Self>) }
    }

    fn tensor(&mut self) -> &mut DLTensor {
        &mut self.dl_tensor
    }
}

impl Managed for DLManagedTensorVersioned {
    const CAPSULE_NAME: &CStr = c"dltensor_versioned";

    fn new(dl_tensor: DLTensor, is_writable: bool) -> Self {
        let flags = if is_writable { 0 } else { DLPACK_FLAG_BITMASK_READ_ONLY.into() };
        let version = DLPackVersion { major: 1, minor: 0 };
        Self {
            version,
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(delete::<Self>),
            flags,
            dl_tensor,
        }
    }

    fn tensor(&mut self) -> &mut DLTensor {
        &mut self.dl_tensor
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed `Export`, and DLPack calls this once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn delete_if_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a capsule, and one of this name still owns its `Export`.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::CAPSULE_NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::CAPSULE_NAME.as_ptr()).cast::<M>());
        }
    }
}

impl Buffer {
    fn stride(&self) -> usize {
        self.storage.stride.unwrap_or(self.shape[1])
    }

    fn device(&self) -> DLDevice {
        let device_type =
            if self.storage.gpu.is_some() { DLDeviceType::kDLCUDA } else { DLDeviceType::kDLCPU };
        DLDevice { device_type, device_id: self.storage.gpu.unwrap_or(0) as i32 }
    }

    fn capsule<'py, M: Managed>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = DLTensor {
            data: self.storage.memory.as_ptr().cast(),
            device: self.device(),
            ndim: 2,
            dtype: DLDataType { code: DLDataTypeCode::kDLUInt.0 as u8, bits: 8, lanes: 1 },
            shape: std::ptr::null_mut(),
            strides: std::ptr::null_mut(),
            byte_offset: 0,
        };
        let [blocks, bytes] = self.shape.map(|extent| extent as i64);
        let export = Box::into_raw(Box::new(Export {
            managed: M::new(tensor, self.storage.is_writable),
            extents_and_strides: [blocks, bytes, self.stride() as i64, 1],
            _owner: self.storage.owner.clone(),
        }));
        // SAFETY: the box is alive, and passes to the capsule, whose name is static.
        unsafe {
            let numbers = (&raw mut (*export).extents_and_strides).cast::<i64>();
            let tensor = (*export).managed.tensor();
            (tensor.shape, tensor.strides) = (numbers, numbers.add(2));
            let capsule = ffi::PyCapsule_New(
                export.cast::<c_void>(),
                M::CAPSULE_NAME.as_ptr(),
                Some(delete_if_unused::<M>),
            );
            Bound::from_owned_ptr_or_err(py, capsule)
        }
    }
}

#[pymethods]
impl Buffer {
    /// The number of blocks, and the bytes of each.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        self.shape.into()
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (self.device().device_type.0, self.device().device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        #[expect(unused_variables, reason = "the caller orders transfers")] stream: Option<Object>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.storage.owner.check(py)?;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__())
        {
            return Err(PyBufferError::new_err(
                "a pool's buffer is shared where it lies, never copied",
            ));
        }
        match max_version {
            Some((1.., _)) => self.capsule::<DLManagedTensorVersioned>(py),
            _ if self.storage.is_writable => self.capsule::<DLManagedTensor>(py),
            _ => Err(PyBufferError::new_err("the buffer is read-only, which needs DLPack 1")),
        }
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if let Some(gpu) = self.storage.gpu {
            return Err(PyAttributeError::new_err(format!("the buffer is on GPU {gpu}")));
        }
        self.storage.owner.check(py)?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape())?;
        interface.set_item("strides", (self.stride(), 1))?;
        interface.set_item("typestr", "|u1")?;
        interface
            .set_item("data", (self.storage.memory.as_ptr() as usize, !self.storage.is_writable))?;
        Ok(interface)
    }
}
