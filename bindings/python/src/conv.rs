//! `kvferry.conv2d`.

use kvferry::{Conv2d, ConvShape};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::Object;
use crate::errors::{natural, raise};
use crate::tensor::{Call, Tensor};

const REMEDY: &str = "call .contiguous(memory_format=torch.channels_last)";

/// Does the work of `kvferry.conv2d`, which documents it.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn conv2d<'py>(
    x: Object<'_, 'py>,
    w: Object<'_, 'py>,
    bias: Option<Object<'_, 'py>>,
    stride: Option<Object>,
    padding: Option<Object>,
    dilation: Option<Object>,
    out_dtype: Option<Object<'_, 'py>>,
    relu: bool,
    out: Option<Bound<'py, PyAny>>,
    portable: bool,
    explain: bool,
    groups: Object,
    stream: Option<Object<'_, 'py>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (mut call, x) = Call::new("x", x, portable, stream)?;
    let (w, element) = (call.tensor("w", w)?, x.half_element()?);
    if out.is_some() && out_dtype.is_some() {
        return Err(PyTypeError::new_err("give out or out_dtype, not both"));
    }
    w.check_element(element)?;
    let shape = ConvShape::new(channels_last(&x)?, channels_last(&w)?)
        .stride(pair("stride", stride, 1)?)
        .padding(pair("padding", padding, 0)?)
        .dilation(pair("dilation", dilation, 1)?)
        .groups(natural("groups", groups)?);
    let [images, height, width, filters] = shape.output().map_err(raise)?;

    let extents = [images, filters, height, width];
    let out = out.map_or_else(|| call.allocate(&extents, out_dtype, true), Ok)?;
    let y = call.tensor("the output", &out)?;
    if y.extents != extents {
        return Err(y.wrong_shape(format_args!("{extents:?}")));
    }
    y.check_packed(&[1], REMEDY)?;
    let conv =
        Conv2d::new(shape, element, x.memory, w.memory, y.memory).output_element(y.element()?);
    let mut conv = conv.output_strides([0, 2, 3].map(|axis| y.strides[axis]));
    if let Some(bias) = bias {
        let bias = call.tensor("bias", bias)?;
        if bias.extents != [filters] {
            return Err(bias.wrong_shape(format_args!("[{filters}]")));
        }
        bias.check_packed(&[0], "make it contiguous")?;
        conv = conv.bias(bias.memory, bias.element()?);
    }
    let conv = if relu { conv.relu() } else { conv };
    call.submit(explain, |device| conv.plan(device)).map(|()| out)
}

/// The extents in the order of the memory.
fn channels_last(tensor: &Tensor) -> PyResult<[usize; 4]> {
    let &[outer, channels, height, width] = &tensor.extents[..] else {
        return Err(tensor.wrong_shape("4 axes"));
    };
    tensor.check_packed(&[1, 3, 2, 0], REMEDY).map(|()| [outer, height, width, channels])
}

fn pair(name: &str, given: Option<Object>, default: usize) -> PyResult<[usize; 2]> {
    let Some(given) = given else { return Ok([default; 2]) };
    match given.extract::<[Bound<PyAny>; 2]>() {
        Ok([first, second]) => Ok([natural(name, &first)?, natural(name, &second)?]),
        Err(_) => natural(name, given).map(|both| [both; 2]),
    }
}
