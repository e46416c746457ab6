//! Arrays on a GPU that attention and convolution compute with.

use kvferry::{Device, DeviceOptions, Element, Memory, Plan};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;
use crate::array::{Array, place};
use crate::errors::raise;
use crate::frameworks::{EMPTY, LEND};
use crate::keywords::Keywords;
use crate::producers::Producers;
use crate::queue::{Queue, boxed, enqueue};

/// What a call knows of an array. The call keeps the array itself.
pub struct Tensor {
    pub name: &'static str,
    pub memory: Memory<'static>,
    pub extents: Vec<usize>,
    /// In elements, and 0 where the extent is 1.
    pub strides: Vec<usize>,
    pub element: Element,
}

impl Tensor {
    pub fn wrong_type(&self, remedy: impl std::fmt::Display) -> PyErr {
        PyTypeError::new_err(format!("{} holds {}{remedy}", self.name, self.element))
    }

    pub fn float_element(&self) -> PyResult<Element> {
        match self.element {
            Element::F16 | Element::Bf16 | Element::F32 => Ok(self.element),
            _ => Err(self.wrong_type(", but must hold floats of 16 or 32 bits; convert it")),
        }
    }

    /// Its type, which must be one that the tensor cores take.
    pub fn half_element(&self) -> PyResult<Element> {
        match self.element {
            Element::F16 | Element::Bf16 => Ok(self.element),
            _ => Err(self.wrong_type("; convert it to float16 or bfloat16")),
        }
    }

    /// Fails unless it holds what `other` does.
    pub fn check_is_like(&self, other: &Self) -> PyResult<()> {
        let Self { name, element, .. } = other;
        match self.element == *element {
            true => Ok(()),
            false => {
                Err(self
                    .wrong_type(format_args!(", but must hold {element} like {name}; convert it")))
            }
        }
    }

    pub fn wrong_shape(&self, expected: impl std::fmt::Display) -> PyErr {
        PyValueError::new_err(format!(
            "{} has the shape {:?}, but must have {expected}",
            self.name, self.extents
        ))
    }

    /// Fails unless these axes, innermost first, lie with no gaps.
    pub fn check_packed(&self, axes: &[usize], remedy: &str) -> PyResult<()> {
        let mut next = 1;
        for &axis in
            axes.iter().filter(|&&axis| self.extents[axis] > 1 && !self.extents.contains(&0))
        {
            if self.strides[axis] != next {
                return Err(PyValueError::new_err(format!(
                    "axis {axis} of {} has a stride of {}, but must have {next}; {remedy}",
                    self.name, self.strides[axis]
                )));
            }
            next *= self.extents[axis];
        }
        Ok(())
    }
}

/// One computation: its GPU and framework, which are those of its first array, and all its arrays.
pub struct Call<'a, 'py> {
    first: Object<'a, 'py>,
    stream: Option<Object<'a, 'py>>,
    gpu: usize,
    /// That GPU, with the kernels that were asked for.
    pub device: Device,
    arrays: Vec<(Bound<'py, PyAny>, Array)>,
}

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(
        name: &'static str,
        first: Object<'a, 'py>,
        portable: bool,
        stream: Option<Object<'a, 'py>>,
    ) -> PyResult<(Self, Tensor)> {
        let array = Array::new(name, first)?;
        let gpu = array.gpu.ok_or_else(|| {
            PyValueError::new_err(format!("{name} is on the host, but must be on a GPU"))
        })?;
        let device = Device::open_with(gpu, &DeviceOptions::new().portable_kernels(portable))
            .map_err(raise)?;
        let mut call = Self { first, stream, gpu, device, arrays: Vec::new() };
        let tensor = call.describe(name, first, array)?;
        Ok((call, tensor))
    }

    pub fn tensor(&mut self, name: &'static str, given: &Bound<'py, PyAny>) -> PyResult<Tensor> {
        self.describe(name, given, Array::new(name, given)?)
    }

    pub fn optional(
        &mut self,
        arguments: &Keywords<'py>,
        name: &'static str,
    ) -> PyResult<Option<Tensor>> {
        arguments.optional(name)?.map(|given| self.tensor(name, &given)).transpose()
    }

    /// Keeps an array that the kernels will read.
    pub fn keep(&mut self, given: &Bound<'py, PyAny>, array: Array) {
        self.arrays.push((given.clone(), array));
    }

    fn describe(
        &mut self,
        name: &'static str,
        given: &Bound<'py, PyAny>,
        array: Array,
    ) -> PyResult<Tensor> {
        if array.gpu != Some(self.gpu) {
            return Err(PyValueError::new_err(format!(
                "{name} is on {}, but must be on GPU {}",
                place(array.gpu),
                self.gpu
            )));
        }
        let strides = array
            .strides
            .iter()
            .map(|&stride| usize::try_from(stride).map(|bytes| bytes / array.element_bytes));
        let strides = strides
            .collect::<Result<_, _>>()
            .map_err(|_| PyValueError::new_err(format!("{name} has a negative stride; copy it")))?;
        let element = array.element(given)?;
        // SAFETY: the call keeps the array, and `submit` sees that it outlives the work.
        let memory = unsafe { array.memory() };
        let tensor = Tensor { name, memory, extents: array.extents.clone(), strides, element };
        self.keep(given, array);
        Ok(tensor)
    }

    /// A new array from the first one's framework. `dtype` is a type, its name, or `None` for the
    /// first one's.
    pub fn allocate(
        &self,
        extents: &[usize],
        dtype: impl IntoPyObject<'py>,
        channels_last: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        EMPTY.call(self.first.py(), (self.first, extents, dtype, channels_last))
    }

    /// Queues the plan, and prints it if the caller `explains`.
    pub fn submit(
        self,
        explains: bool,
        plan: impl FnOnce(&Device) -> kvferry::Result<Plan<'static>> + Send,
    ) -> PyResult<()> {
        let (py, Self { stream, gpu, device, arrays, .. }) = (self.first.py(), self);
        let (objects, arrays): (Vec<_>, Vec<Array>) = arrays.into_iter().unzip();
        let producers = Producers::from_iter(arrays.iter().map(|array| &array.producers));
        let queue = Queue::new(py, gpu, stream, &producers)?;
        let are_lent: Vec<bool> = match queue.is_cupy {
            true => vec![false; arrays.len()],
            false => {
                LEND.call(py, (objects, stream, queue.stream.as_raw() as usize, gpu))?.extract()?
            }
        };
        let (lent, held): (Vec<_>, Vec<_>) =
            arrays.into_iter().zip(are_lent).partition(|&(_, is_lent)| is_lent);
        let plan = queue.submit(py, &producers, |stream| {
            let plan = plan(&device)?;
            // SAFETY: each array is held until the work is done, or PyTorch knows of the stream.
            unsafe { enqueue(&plan, stream, boxed(held)) }.map(|()| plan)
        })?;
        drop(lent);
        if explains {
            py.import("builtins")?.call_method1("print", (plan.to_string(),))?;
        }
        Ok(())
    }
}
