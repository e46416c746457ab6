//! Any library's array, through DLPack.

use std::fmt::Display;

use dlpack_ffi::{
    DLDataType, DLDataTypeCode, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_MAJOR_VERSION, DLTensor,
};
use kvferry::{Element, Fp8, Memory};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyString};

use crate::errors::wrong_type;
use crate::frameworks::{EXPORT, TYPE_NAME};
use crate::held::Held;
use crate::producers::Producers;

/// Keeps the array's memory alive.
pub struct Array {
    /// The capsule, left unconsumed so that its own destructor lets go of the array, and whatever
    /// else owns the memory.
    _exported: Held,
    /// Of the element at index 0.
    pub address: usize,
    pub extents: Vec<usize>,
    /// In bytes, and 0 where the extent is 1.
    pub strides: Vec<isize>,
    pub dtype: DLDataType,
    pub element_bytes: usize,
    pub gpu: Option<usize>,
    pub is_writable: bool,
    pub producers: Producers,
}

impl Array {
    pub fn new(what: impl Display, object: &Bound<PyAny>) -> PyResult<Self> {
        let exported = EXPORT.call(object.py(), (object,))?;
        let Ok(capsule) = exported.get_item(0)?.cast_into::<PyCapsule>() else {
            return Err(wrong_type(what, object, "an array with __dlpack__"));
        };
        let library = exported.get_item(2)?.cast_into::<PyString>()?;
        // SAFETY: by the protocol, a capsule's name gives the type that it points to, and a
        // tensor's arrays are valid while the capsule lives.
        let array = unsafe {
            let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
                Ok(pointer) => {
                    let managed = pointer.cast::<DLManagedTensorVersioned>().as_ptr();
                    let major = (*managed).version.major;
                    if major != DLPACK_MAJOR_VERSION {
                        let message = format!("{what} uses DLPack {major}, but must use 1");
                        return Err(PyTypeError::new_err(message));
                    }
                    ((*managed).dl_tensor, (*managed).flags)
                }
                Err(_) => {
                    let managed = capsule.pointer_checked(Some(c"dltensor"))?;
                    (managed.cast::<DLManagedTensor>().read().dl_tensor, 0)
                }
            };
            Self::describe(what, Held::new(exported), &tensor, flags)
        }?;
        let library = library.to_cow()?;
        Ok(Self {
            // JAX takes its arrays to be immutable, but its capsules have no flag to say so.
            is_writable: array.is_writable && library != "jax",
            producers: Producers::of(&library, object, array.gpu),
            ..array
        })
    }

    /// # Safety
    /// `tensor` is the capsule's.
    unsafe fn describe(
        what: impl Display,
        exported: Held,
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
        let (mut extents, mut strides, mut packed) = (vec![0; rank], vec![0; rank], 1i64);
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
            _exported: exported,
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
