//! Arrays on a GPU that attention and convolution compute with.

use std::sync::Arc;

use kvferry::{Device, DeviceOptions, Element, Memory, Plan};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;
use crate::array::{Array, PerAxis, place};
use crate::errors::raise;
use crate::frameworks::EMPTY;
use crate::keywords::Keywords;
use crate::producers::Producers;
use crate::queue::{Queue, enqueue};
use crate::torch::Torch;

/// What a call knows of an array. The call keeps the array itself.
pub struct Tensor {
    pub name: &'static str,
    pub memory: Memory<'static>,
    pub extents: PerAxis<usize>,
    /// In elements, and 0 where the extent is 1.
    pub strides: PerAxis<usize>,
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

    /// Whether these axes, innermost first, lie with no gaps.
    pub fn is_packed(&self, axes: &[usize]) -> bool {
        let step = |next: usize, &axis: &usize| {
            (self.extents[axis] == 1 || self.strides[axis] == next)
                .then(|| next * self.extents[axis])
        };
        self.extents.contains(&0) || axes.iter().try_fold(1, step).is_some()
    }

    /// Fails unless the elements of its last axis are adjacent.
    pub fn check_rows(&self) -> PyResult<()> {
        let axis = self.extents.len() - 1;
        match self.is_packed(&[axis]) {
            true => Ok(()),
            false => Err(PyValueError::new_err(format!(
                "axis {axis} of {} has a stride of {}, but must have 1; make it contiguous",
                self.name, self.strides[axis]
            ))),
        }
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
    /// Tensors that PyTorch made on its current stream for this call, and so frees in its order.
    own: Vec<Bound<'py, PyAny>>,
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
        let mut call =
            Self { first, stream, gpu, device, arrays: Vec::with_capacity(8), own: Vec::new() };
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
        arguments.optional(name).map(|given| self.tensor(name, &given)).transpose()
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
        let tensor = self.view(name, given, &array)?;
        self.keep(given, array);
        Ok(tensor)
    }

    /// The call must keep `given`, or `array`.
    fn view(&self, name: &'static str, given: Object, array: &Array) -> PyResult<Tensor> {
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
        Ok(Tensor { name, memory, extents: array.extents.clone(), strides, element })
    }

    /// A new array from the first one's framework, and what the call knows of it. `dtype` is a type,
    /// its name, or `None` for the first one's.
    pub fn allocate(
        &mut self,
        name: &'static str,
        extents: &[usize],
        dtype: Option<Object<'_, 'py>>,
        channels_last: bool,
    ) -> PyResult<(Bound<'py, PyAny>, Tensor)> {
        let Some(torch) = Torch::of(self.first)? else {
            let array = EMPTY.call(self.first.py(), (self.first, extents, dtype, channels_last))?;
            return self.tensor(name, &array).map(|tensor| (array, tensor));
        };
        let (mut strides, mut next) = (PerAxis::from_elem(0, extents.len()), 1);
        for position in (0..extents.len()).rev() {
            let axis = if channels_last { [0, 2, 3, 1][position] } else { position };
            (strides[axis], next) = (next, extents[axis].max(1).saturating_mul(next));
        }
        let made = torch.empty(self.first, [extents, &strides], dtype)?;
        if self.stream.is_some() {
            return self.tensor(name, &made).map(|tensor| (made, tensor));
        }
        let array = Array::of_tensor(name, torch, &made)?;
        let tensor = self.view(name, &made, &array)?;
        self.own.push(made.clone());
        Ok((made, tensor))
    }

    /// Queues the plans in order once all of them are made, and prints them if the caller `explains`.
    pub fn submit(
        self,
        explains: bool,
        plans: impl FnOnce(&Device) -> kvferry::Result<Vec<Plan<'static>>> + Send,
    ) -> PyResult<()> {
        let (py, Self { stream, gpu, device, mut arrays, own, .. }) = (self.first.py(), self);
        let producers = Producers::from_iter(arrays.iter().map(|(_, array)| &array.producers));
        let queue = Queue::new(py, gpu, stream, &producers)?;
        for made in own.iter().filter(|_| queue.is_cupy) {
            arrays.push((made.clone(), Array::new("a new array", made)?));
        }
        let (mut held, mut lent) = (Vec::new(), Vec::with_capacity(arrays.len()));
        for (object, array) in arrays {
            let is_lent = array.can_be_lent && queue.lend(&object)?;
            if is_lent { &mut lent } else { &mut held }.push(array);
        }
        let held = Arc::new(held);
        let plans = queue.submit(py, &producers, |stream| {
            let plans = plans(&device)?;
            for plan in &plans {
                let owner = (!held.is_empty()).then(|| Box::new(held.clone()) as _);
                // SAFETY: each array is held until the work is done, or PyTorch knows of the stream.
                unsafe { enqueue(plan, stream, owner) }?;
            }
            Ok(plans)
        })?;
        for plan in plans.iter().filter(|_| explains) {
            py.import("builtins")?.call_method1("print", (plan.to_string(),))?;
        }
        Ok(())
    }
}
