//! `kvferry.conv2d`.

use std::array::from_fn;

use kvferry::{Conv2d, ConvShape, Device, Options, Plan};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString};

use crate::Object;
use crate::errors::{natural, raise};
use crate::keywords::Keywords;
use crate::tensor::{Call, Tensor};

/// PyTorch's axes as the kernels need them, innermost first.
const CHANNELS_LAST: [usize; 4] = [1, 3, 2, 0];

/// Does the work of `kvferry.conv2d`, which documents it.
#[pyfunction]
pub fn conv2d<'py>(arguments: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
    // 1. Take the arrays, and work the shape out from them.
    let arguments = Keywords::new(arguments)?;
    let (first, stream) = (arguments.required("x"), arguments.optional("stream"));
    let (mut call, x) = Call::new("x", &first, arguments.flag("portable")?, stream.as_ref())?;
    let (w, element) = (call.tensor("w", &arguments.required("w"))?, x.half_element()?);
    let (out, out_dtype) = (arguments.optional("out"), arguments.optional("out_dtype"));
    if out.is_some() && out_dtype.is_some() {
        return Err(PyTypeError::new_err("give out or out_dtype, not both"));
    }
    w.check_is_like(&x)?;
    let shape = shape(&x, &w, &arguments)?;
    let [images, height, width, filters] = shape.output().map_err(raise)?;
    let bias = call.optional(&arguments, "bias")?;
    if let Some(bias) = &bias {
        if bias.extents[..] != [filters] {
            return Err(bias.wrong_shape(format_args!("[{filters}]")));
        }
        bias.check_rows().and(bias.float_element())?;
    }
    let extents = [images, filters, height, width];
    let (out, y) = match out {
        Some(out) => (out.clone(), call.tensor("the output", &out)?),
        None => call.allocate(
            "the output",
            &extents,
            out_dtype.as_ref(),
            arguments.flag("channels_last")?,
        )?,
    };
    if y.extents[..] != extents {
        return Err(y.wrong_shape(format_args!("{extents:?}")));
    }
    let output_element = y.float_element()?;

    // 2. Give whatever the kernels cannot use as it lies a copy that they can.
    let mut copy_unless = |is_usable: bool, tensor: &Tensor, dtype: Option<Object<'_, 'py>>| {
        let copy = (!is_usable).then(|| call.allocate(tensor.name, &tensor.extents, dtype, true));
        copy.transpose().map(|copy| copy.map(|(_, tensor)| tensor))
    };
    let own_x = copy_unless(x.is_packed(&CHANNELS_LAST), &x, None)?;
    let own_w = copy_unless(w.is_packed(&CHANNELS_LAST), &w, None)?;
    let dtype = (output_element != element).then(|| out.getattr(intern!(out.py(), "dtype")));
    let own_y = copy_unless(y.is_packed(&[1]), &y, dtype.transpose()?.as_ref())?;

    // 3. Describe it, and queue it between the copies.
    let [input, weights, output] = [(&own_x, &x), (&own_w, &w), (&own_y, &y)]
        .map(|(own, given)| own.as_ref().unwrap_or(given));
    let mut conv = Conv2d::new(shape, element, input.memory, weights.memory, output.memory)
        .output_element(output_element)
        .output_strides([0, 2, 3].map(|axis| output.strides[axis]));
    if let Some(bias) = bias {
        conv = conv.bias(bias.memory, bias.element);
    }
    if arguments.flag("relu")? {
        conv = conv.relu();
    }
    let plans = |device: &Device| {
        let before = [(&x, &own_x), (&w, &own_w)].into_iter();
        let before = before.filter_map(|(given, own)| Some(copy(device, given, own.as_ref()?)));
        let after = own_y.iter().map(|own| copy(device, own, &y));
        before.chain([conv.plan(device)]).chain(after).collect()
    };
    call.submit(arguments.flag("explain")?, plans).map(|()| out)
}

fn shape(x: &Tensor, w: &Tensor, arguments: &Keywords) -> PyResult<ConvShape> {
    let [input, weights] = [x, w].map(|tensor| match tensor.extents[..] {
        [outer, channels, height, width] => Ok([outer, height, width, channels]),
        _ => Err(tensor.wrong_shape("4 axes")),
    });
    let shape = ConvShape::new(input?, weights?)
        .stride(pair("stride", &arguments.required("stride"))?)
        .dilation(pair("dilation", &arguments.required("dilation"))?)
        .groups(natural("groups", &arguments.required("groups"))?);
    let padding = arguments.required("padding");
    match padding.cast::<PyString>().ok().map(|name| name.to_str()).transpose()? {
        None => Ok(shape.padding(pair("padding", &padding)?)),
        Some("valid") => Ok(shape),
        Some("same") => Ok(shape.same_padding()),
        Some(other) => Err(PyValueError::new_err(format!(
            "padding is {other:?}, but a string must be \"same\" or \"valid\""
        ))),
    }
}

/// As in PyTorch, one number stands for both sides, alone or in a sequence.
fn pair(name: &str, given: Object) -> PyResult<[usize; 2]> {
    if given.is_exact_instance_of::<PyInt>() {
        return natural(name, given).map(|both| [both; 2]);
    }
    match given.extract::<Vec<Bound<PyAny>>>().as_deref() {
        Ok([first, second]) => Ok([natural(name, first)?, natural(name, second)?]),
        Ok([both]) => natural(name, both).map(|both| [both; 2]),
        _ => natural(name, given).map(|both| [both; 2]),
    }
}

/// Between two arrays of the same four extents and type.
fn copy(device: &Device, src: &Tensor, dst: &Tensor) -> kvferry::Result<Plan<'static>> {
    let (extents, element_bytes) = (from_fn(|axis| src.extents[axis]), src.element.bytes());
    let [src, dst] = [src, dst]
        .map(|tensor| (tensor.memory, from_fn(|axis| tensor.strides[axis] * element_bytes)));
    device.plan_array_copy(src, dst, extents, element_bytes, &Options::new())
}
