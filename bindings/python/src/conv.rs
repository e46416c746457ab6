//! `kvferry.conv2d`.

use kvferry::{Conv2d, ConvShape};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::errors::{natural, raise};
use crate::keywords::Keywords;
use crate::tensor::{Call, Tensor};

const REMEDY: &str = "call .contiguous(memory_format=torch.channels_last)";

/// Does the work of `kvferry.conv2d`, which documents it.
#[pyfunction]
pub fn conv2d(arguments: Keywords<'_>) -> PyResult<Bound<'_, PyAny>> {
    let (x, stream) = (arguments.required("x")?, arguments.optional("stream")?);
    let (mut call, x) = Call::new("x", &x, arguments.flag("portable")?, stream.as_ref())?;
    let (w, element) = (call.tensor("w", &arguments.required("w")?)?, x.half_element()?);
    let (out, out_dtype) = (arguments.optional("out")?, arguments.optional("out_dtype")?);
    if out.is_some() && out_dtype.is_some() {
        return Err(PyTypeError::new_err("give out or out_dtype, not both"));
    }
    w.check_is_like(&x)?;
    let shape = ConvShape::new(channels_last(&x)?, channels_last(&w)?)
        .stride(pair(&arguments, "stride", 1)?)
        .padding(pair(&arguments, "padding", 0)?)
        .dilation(pair(&arguments, "dilation", 1)?)
        .groups(natural("groups", &arguments.required("groups")?)?);
    let [images, height, width, filters] = shape.output().map_err(raise)?;

    let extents = [images, filters, height, width];
    let out = out.map_or_else(|| call.allocate(&extents, out_dtype, true), Ok)?;
    let y = call.tensor("the output", &out)?;
    if y.extents != extents {
        return Err(y.wrong_shape(format_args!("{extents:?}")));
    }
    y.check_packed(&[1], REMEDY)?;
    let conv = Conv2d::new(shape, element, x.memory, w.memory, y.memory)
        .output_element(y.float_element()?);
    let mut conv = conv.output_strides([0, 2, 3].map(|axis| y.strides[axis]));
    if let Some(bias) = call.optional(&arguments, "bias")? {
        if bias.extents != [filters] {
            return Err(bias.wrong_shape(format_args!("[{filters}]")));
        }
        bias.check_packed(&[0], "make it contiguous")?;
        conv = conv.bias(bias.memory, bias.float_element()?);
    }
    let conv = if arguments.flag("relu")? { conv.relu() } else { conv };
    call.submit(arguments.flag("explain")?, |device| conv.plan(device)).map(|()| out)
}

/// The extents in the order of the memory.
fn channels_last(tensor: &Tensor) -> PyResult<[usize; 4]> {
    let &[outer, channels, height, width] = &tensor.extents[..] else {
        return Err(tensor.wrong_shape("4 axes"));
    };
    tensor.check_packed(&[1, 3, 2, 0], REMEDY).map(|()| [outer, height, width, channels])
}

fn pair(arguments: &Keywords, name: &str, default: usize) -> PyResult<[usize; 2]> {
    let Some(given) = arguments.optional(name)? else { return Ok([default; 2]) };
    match given.extract::<[Bound<PyAny>; 2]>() {
        Ok([first, second]) => Ok([natural(name, &first)?, natural(name, &second)?]),
        Err(_) => natural(name, &given).map(|both| [both; 2]),
    }
}
