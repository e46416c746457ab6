//! Any library's array, through DLPack.

use std::fmt::Display;

use dlpack_ffi::{
    DLDataType, DLDataTypeCode, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_MAJOR_VERSION, DLTensor,
};
use kvferry::{Element, Fp8, Memory};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyCapsule;
use smallvec::{SmallVec, smallvec};

use crate::errors::wrong_type;
use crate::frameworks::{EXPORT, TYPE_NAME};
use crate::held::Held;
use crate::producers::Producers;
use crate::torch::{Exported, Torch};

/// A value for each axis. An eager call has several arrays, and no time for the heap.
pub type PerAxis<T> = SmallVec<[T; 4]>;

/// Keeps the array's memory alive, unless it is made by [`of_tensor`](Self::of_tensor).
pub struct Array {
    /// A capsule, left unconsumed so that its own destructor lets go of the array; or a tensor's
    /// storage, from which `tensor.data = other` would part the tensor.
    _owner: Option<Held>,
    /// Whether PyTorch will keep its memory for as long as a stream that it is told of uses it.
    pub can_be_lent: bool,
    /// Of the element at index 0.
    pub address: usize,
    pub extents: PerAxis<usize>,
    /// In bytes, and 0 where the extent is 1.
    pub strides: PerAxis<isize>,
    pub dtype: DLDataType,
    pub element_bytes: usize,
    pub gpu: Option<usize>,
    pub is_writable: bool,
    pub producers: Producers,
}

impl Array {
    pub fn new(what: impl Display, object: &Bound<PyAny>) -> PyResult<Self> {
        let py = object.py();
        let Some(torch) = Torch::of(object)? else {
            let (capsule, library): (_, PyBackedStr) = EXPORT.call(py, (object,))?.extract()?;
            return Self::of_capsule(what, object, capsule, &library);
        };
        let array = Self::of_tensor(what, torch, object)?;
        let is = |name| object.call_method0(name)?.is_truthy();
        let is_complex = array.code() == DLDataTypeCode::kDLComplex;
        if is(intern!(py, "is_neg"))? || is_complex && is(intern!(py, "is_conj"))? {
            return Err(PyTypeError::new_err(
                "the tensor is negated or conjugated lazily, so its memory does not hold its values; call resolve_neg() and resolve_conj()",
            ));
        }
        let storage = object.call_method0(intern!(py, "untyped_storage"))?;
        // Memory that PyTorch only wraps, from DLPack or another process, is not resizable.
        let can_be_lent =
            array.gpu.is_some() && storage.call_method0(intern!(py, "resizable"))?.is_truthy()?;
        Ok(Self { _owner: Some(Held::new(storage)), can_be_lent, ..array })
    }

    /// For a tensor that the caller has just made, and keeps alive itself.
    pub fn of_tensor(what: impl Display, torch: &Torch, tensor: &Bound<PyAny>) -> PyResult<Self> {
        let array = match torch.export(tensor)? {
            // SAFETY: no Python code has run since it was described.
            Exported::Described(described) => unsafe { Self::describe(what, None, &described, 0) }?,
            Exported::Capsule(capsule) => return Self::of_capsule(what, tensor, capsule, "torch"),
        };
        Ok(Self { producers: Producers::of("torch", tensor, array.gpu), ..array })
    }

    /// `library` is the name of the one that exported `object`.
    fn of_capsule(
        what: impl Display,
        object: &Bound<PyAny>,
        capsule: Bound<PyAny>,
        library: &str,
    ) -> PyResult<Self> {
        let Ok(capsule) = capsule.cast_into::<PyCapsule>() else {
            return Err(wrong_type(what, object, "an array with __dlpack__"));
        };
        // SAFETY: by the protocol, a capsule's name gives the type that it points to, and a
        // tensor's arrays are valid while the capsule lives.
        let array = unsafe {
            let (tensor, flags) = match capsule.is_valid_checked(Some(c"dltensor_versioned")) {
                true => {
                    let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
                    let managed = pointer.cast::<DLManagedTensorVersioned>().as_ptr();
                    let major = (*managed).version.major;
                    if major != DLPACK_MAJOR_VERSION {
                        let message = format!("{what} uses DLPack {major}, but must use 1");
                        return Err(PyTypeError::new_err(message));
                    }
                    ((*managed).dl_tensor, (*managed).flags)
                }
                false => {
                    let managed = capsule.pointer_checked(Some(c"dltensor"))?;
                    (managed.cast::<DLManagedTensor>().read().dl_tensor, 0)
                }
            };
            Self::describe(what, Some(Held::new(capsule.into_any())), &tensor, flags)
        }?;
        Ok(Self {
            // JAX takes its arrays to be immutable, but its capsules have no flag to say so.
            is_writable: array.is_writable && library != "jax",
            producers: Producers::of(library, object, array.gpu),
            ..array
        })
    }

    /// # Safety
    /// The arrays that `tensor` points to are valid.
    unsafe fn describe(
        what: impl Display,
        owner: Option<Held>,
        tensor: &DLTensor,
        flags: u64,
    ) -> PyResult<Self> {
        let gpu = match tensor.device.device_type {
            DLDeviceType::kDLCPU | DLDeviceType::kDLCUDAHost => None,
            DLDeviceType::kDLCUDA | DLDeviceType::kDLCUDAManaged => {
                Some(tensor.device.device_id as usize)
            }
            DLDeviceType(kind) => {
                return Err(PyValueError::new_err(format!(
                    "{what} is on a device of DLPack type {kind}, but must be on a CUDA GPU or the host"
                )));
            }
        };
        let bits = usize::from(tensor.dtype.bits) * usize::from(tensor.dtype.lanes);
        if bits == 0 || bits % 8 != 0 {
            let message = format!("{what} has elements of {bits} bits; view it as bytes");
            return Err(PyTypeError::new_err(message));
        }
        let (rank, element_bytes) = (tensor.ndim.max(0) as usize, bits / 8);
        let (mut extents, mut strides) = (PerAxis::from_elem(0, rank), PerAxis::from_elem(0, rank));
        let mut packed = 1i64;
        for axis in (0..rank).rev() {
            // SAFETY: both arrays have an entry for each axis, though `strides` may be null.
            let (extent, stride) = unsafe {
                let stride =
                    if tensor.strides.is_null() { packed } else { *tensor.strides.add(axis) };
                (*tensor.shape.add(axis), stride)
            };
            extents[axis] = extent as usize;
            if extent > 1 {
                strides[axis] = (stride as isize).saturating_mul(element_bytes as isize);
            }
            packed = packed.saturating_mul(extent);
        }
        // Writing to a copy would lose the result.
        let not_writable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
        Ok(Self {
            _owner: owner,
            can_be_lent: false,
            address: (tensor.data as usize).wrapping_add(tensor.byte_offset as usize),
            extents,
            strides,
            dtype: tensor.dtype,
            element_bytes,
            gpu,
            is_writable: flags & u64::from(not_writable) == 0,
            producers: Producers::default(),
        })
    }

    /// From its lowest byte to its highest.
    ///
    /// # Safety
    /// The array outlives every use of the result.
    pub unsafe fn memory(&self) -> Memory<'static> {
        let (mut before, mut len) = (0usize, self.element_bytes);
        for (&extent, &stride) in self.extents.iter().zip(&self.strides) {
            let reach = extent.saturating_sub(1).saturating_mul(stride.unsigned_abs());
            before = before.saturating_add(if stride < 0 { reach } else { 0 });
            len = len.saturating_add(reach);
        }
        let len = if self.extents.contains(&0) { 0 } else { len };
        let start = self.address.wrapping_sub(before) as *mut u8;
        // SAFETY: the exporter vouches for the range and its place, and the caller for the time.
        let memory = unsafe {
            self.gpu.map_or(Memory::from_raw(start, len), |gpu| {
                Memory::from_raw_on_gpu(start, len, gpu)
            })
        };
        if self.is_writable { memory } else { memory.read_only() }
    }

    pub fn code(&self) -> DLDataTypeCode {
        DLDataTypeCode(self.dtype.code.into())
    }

    /// The name of its type, such as "bfloat16". `object` is what it was made from.
    pub fn type_name(&self, object: &Bound<PyAny>) -> PyResult<Option<String>> {
        let named: Option<String> = TYPE_NAME.call(object.py(), (object,))?.extract()?;
        Ok(named.or_else(|| match self.code() {
            DLDataTypeCode::kDLFloat => Some(format!("float{}", self.dtype.bits)),
            DLDataTypeCode::kDLBfloat => Some(format!("bfloat{}", self.dtype.bits)),
            _ => None,
        }))
    }

    /// Only the name tells of the types that NumPy and older libraries export as integers.
    pub fn element(&self, object: &Bound<PyAny>) -> PyResult<Element> {
        let bytes = u8::try_from(self.element_bytes).unwrap_or(0);
        Ok(match (self.code(), self.dtype.bits, self.dtype.lanes) {
            (DLDataTypeCode::kDLFloat, 16, 1) => Element::F16,
            (DLDataTypeCode::kDLBfloat, 16, 1) => Element::Bf16,
            (DLDataTypeCode::kDLFloat, 32, 1) => Element::F32,
            (DLDataTypeCode::kDLBool, ..) | (DLDataTypeCode::kDLInt, 32 | 64, 1) => {
                Element::Integer(bytes)
            }
            (DLDataTypeCode::kDLFloat8_e4m3fn, 8, 1) => Element::Fp8(Fp8::E4M3),
            (DLDataTypeCode::kDLFloat8_e5m2, 8, 1) => Element::Fp8(Fp8::E5M2),
            _ => match self.type_name(object)?.as_deref() {
                Some("bfloat16") => Element::Bf16,
                Some("float8_e4m3fn") => Element::Fp8(Fp8::E4M3),
                Some("float8_e5m2") => Element::Fp8(Fp8::E5M2),
                Some(name) if name.contains("float") || name.contains("complex") => {
                    Element::Other(interned(name), bytes)
                }
                _ => Element::Integer(bytes),
            },
        })
    }

    /// The elements of a contiguous array, in one row.
    pub fn flattened(self) -> Self {
        let count = self.extents.iter().product();
        let stride = if count > 1 { self.element_bytes as isize } else { 0 };
        Self { extents: smallvec![count], strides: smallvec![stride], ..self }
    }

    pub fn is_contiguous(&self) -> bool {
        let step = |next: isize, (&extent, &stride): (&usize, &isize)| {
            (extent <= 1 || stride == next).then(|| next.saturating_mul(extent as isize))
        };
        let mut axes = self.extents.iter().zip(&self.strides).rev();
        self.extents.contains(&0) || axes.try_fold(self.element_bytes as isize, step).is_some()
    }
}

pub fn place(gpu: Option<usize>) -> String {
    gpu.map_or("the host".into(), |gpu| format!("GPU {gpu}"))
}

/// The library's types have static names, and a process meets only a few.
fn interned(name: &str) -> &'static str {
    static NAMES: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut names = NAMES.lock();
    names
        .iter()
        .copied()
        .find(|known| *known == name)
        .unwrap_or_else(|| names.push_mut(name.to_owned().leak()))
}
