//! Turns nested lists of arrays, and the names of their axes, into the library's pool.

use kvferry::{Axis, Device, Element, Error, Layout, Pool};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::{Array, place};
use crate::errors::{RangeError, natural, raise, wrong_type};
use crate::owner::Owner;

/// Of block, layer, kv and head.
const MAX_LISTED_AXES: usize = 4;
const MAX_ARRAYS: usize = 1 << 28;
/// Of the host's memory, with an array's name, its capsule and its description.
const BYTES_PER_ARRAY: usize = 2048;

/// At least one array, all in one place.
pub struct Listing<'py> {
    /// Of each level of lists, outermost first.
    lengths: Vec<usize>,
    /// What errors call each array, and the array.
    objects: Vec<(String, Bound<'py, PyAny>)>,
    arrays: Vec<Array>,
    elements: Vec<Element>,
}

impl<'py> Listing<'py> {
    pub fn new(given: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (lengths, found) = flatten(given)?;
        let name = |index: usize, key: Option<String>| match lengths.is_empty() {
            true => "the pool's array".to_owned(),
            false => format!("array {} of the pool", key.unwrap_or(index.to_string())),
        };
        let objects = Vec::from_iter(
            found.into_iter().enumerate().map(|(index, (key, object))| (name(index, key), object)),
        );
        let (mut arrays, mut elements) = (Vec::new(), Vec::new());
        for (name, object) in &objects {
            elements.push(arrays.push_mut(Array::new(name, object)?).element(object)?);
        }
        let listing = Self { lengths, objects, arrays, elements };
        match listing.arrays.iter().position(|array| array.gpu != listing.arrays[0].gpu) {
            Some(index) => Err(listing.unlike_the_first(index)),
            None => Ok(listing),
        }
    }

    fn unlike_the_first(&self, index: usize) -> PyErr {
        let summary = |at: usize| {
            let Array { extents, strides, gpu, .. } = &self.arrays[at];
            let element = self.elements[at];
            format!("shape {extents:?}, byte strides {strides:?} and {element} on {}", place(*gpu))
        };
        let (name, found, first) = (&self.objects[index].0, summary(index), summary(0));
        PyValueError::new_err(format!(
            "{name} has {found}, but must be like the first, which has {first}"
        ))
    }

    /// `extents` are those of names in parentheses. It also returns the axes with those written in.
    ///
    /// # Safety
    /// The arrays outlive all work on the result.
    pub unsafe fn pool(
        &self,
        py: Python,
        axes: &str,
        extents: Option<&Bound<PyDict>>,
    ) -> PyResult<(Pool<'static>, String)> {
        let mut stated = Vec::new();
        for (name, extent) in extents.into_iter().flatten() {
            let unknown = |_| {
                PyTypeError::new_err(format!(
                    "Pool takes no keyword `{name}`; only an axis's extent can be one"
                ))
            };
            let axis: Axis = name.to_string().parse().map_err(unknown)?;
            stated.push((axis, natural(axis, &extent)?));
        }
        let axes = with_extents(axes, &stated);
        let order = with_listed_axes(axes, &self.lengths);
        let layout_of = |order, lengths, Array { extents, strides, element_bytes, .. }: &Array| {
            Layout::of_arrays(order, lengths, extents, strides, *element_bytes)
        };
        let layout = layout_of(&order, &self.lengths, &self.arrays[0]).map_err(raise)?;
        if let Some((axis, extent)) = stated.iter().find(|(axis, extent)| {
            !order.contains(&format!("{axis}={extent}")) && layout.shape().extent(*axis) != *extent
        }) {
            let found = layout.shape().extent(*axis);
            return Err(PyValueError::new_err(format!(
                "{axis}={extent} was given, but the arrays' extent of {axis} is {found}"
            )));
        }
        let device = self.arrays[0].gpu.map_or(Ok(Device::cpu()), Device::open).map_err(raise)?;
        // SAFETY: the same contract.
        let parts = Vec::from_iter(self.arrays.iter().map(|array| unsafe { array.memory() }));
        let form =
            |at: usize| (&self.arrays[at].extents, &self.arrays[at].strides, self.elements[at]);
        let Some(odd) = (0..parts.len()).find(|&at| form(at) != form(0)) else {
            let element = self.elements[0];
            let pool = py.detach(|| Pool::new(&device, layout, parts)?.with_element(element));
            return Ok((pool.map_err(raise)?, order));
        };
        if layout.listed().iter().any(|axis| !matches!(axis, Axis::Layer | Axis::Kv)) {
            return Err(self.unlike_the_first(odd));
        }

        let (own_axes, mut pools) =
            (order.split_once('|').map_or("", |(_, axes)| axes.trim()), Vec::<Pool>::new());
        for (at, (name, _)) in self.objects.iter().enumerate() {
            let pool = layout_of(own_axes, &[], &self.arrays[at]).and_then(|layout| {
                Pool::new(&device, layout, [parts[at]])?.with_element(self.elements[at])
            });
            let shape = pools
                .push_mut(
                    pool.map_err(|error| PyValueError::new_err(format!("in {name}, {error}")))?,
                )
                .shape();
            for axis in [Axis::Block, Axis::Layer, Axis::Kv, Axis::Token] {
                let (found, first) = (shape.extent(axis), pools[0].shape().extent(axis));
                if found != first {
                    return Err(PyValueError::new_err(format!(
                        "the extent of {axis} in {name} is {found}, but must be {first} as in the first; only head and dim may differ"
                    )));
                }
            }
        }
        for (&axis, &length) in layout.listed().iter().zip(&self.lengths).rev() {
            pools = pools
                .chunks(length)
                .map(|list| Pool::concat(axis, list))
                .collect::<Result<_, _>>()
                .map_err(raise)?;
        }
        Ok((pools.remove(0), order))
    }

    /// The arrays in order, the names and lengths of their lists, and their own axes.
    pub fn source(&self, py: Python<'py>, axes: &str) -> PyResult<Bound<'py, PyTuple>> {
        let arrays = PyTuple::new(py, self.objects.iter().map(|(_, array)| array))?;
        let (listed, own) = axes.split_once('|').unwrap_or(("", axes));
        let listed = PyTuple::new(py, Vec::from_iter(listed.split_whitespace()))?;
        (arrays, listed, PyTuple::new(py, &self.lengths)?, own.trim()).into_pyobject(py)
    }

    /// The name of the arrays' type, if they have just one.
    pub fn dtype(&self) -> PyResult<Option<String>> {
        let names = self
            .objects
            .iter()
            .zip(&self.arrays)
            .map(|((_, object), array)| array.type_name(object));
        Ok(only(names.collect::<PyResult<_>>()?))
    }

    pub fn into_owner(self, py: Python) -> PyResult<Owner> {
        Owner::of_arrays(py, self.arrays, self.objects, true)
    }
}

pub fn only(mut names: Vec<Option<String>>) -> Option<String> {
    names.dedup();
    names.pop().filter(|_| names.is_empty())?
}

/// A plain list is the layers, unless `axes` says otherwise.
pub fn with_listed_axes(axes: String, lengths: &[usize]) -> String {
    if lengths.len() == 1 && !axes.contains('|') { format!("layer | {axes}") } else { axes }
}

/// `(kv head dim)` with 8 heads stated becomes `(kv head=8 dim)`.
fn with_extents(axes: &str, stated: &[(Axis, usize)]) -> String {
    let mut is_grouped = false;
    let with_extent = |piece: &str| {
        let name = piece.trim_end_matches(|c: char| c.is_whitespace() || "()".contains(c));
        let found = stated.iter().find(|(axis, _)| is_grouped && axis.to_string() == name);
        is_grouped = piece.ends_with('(') || is_grouped && !piece.ends_with(')');
        found.map_or(piece.to_owned(), |(_, extent)| {
            format!("{name}={extent}{}", &piece[name.len()..])
        })
    };
    axes.split_inclusive(|c: char| c.is_whitespace() || "()".contains(c)).map(with_extent).collect()
}

/// A thing in a list, with its key if the list is a dict.
pub type Item<'py> = (Option<String>, Bound<'py, PyAny>);

/// The number of things in `list`, if it is a list, a tuple or a dict.
fn length(list: &Bound<PyAny>) -> Option<usize> {
    let is_list = list.is_instance_of::<PyList>()
        || list.is_instance_of::<PyTuple>()
        || list.is_instance_of::<PyDict>();
    is_list.then(|| list.len().ok())?
}

fn items<'py>(list: &Bound<'py, PyAny>) -> PyResult<Vec<Item<'py>>> {
    match list.cast::<PyDict>() {
        Ok(dict) => Ok(dict.iter().map(|(key, value)| (Some(format!("{key:?}")), value)).collect()),
        Err(_) => list.try_iter()?.map(|item| Ok((None, item?))).collect(),
    }
}

/// The length of each level of lists, and what is in the innermost. There is at least one thing.
pub fn flatten<'py>(given: &Bound<'py, PyAny>) -> PyResult<(Vec<usize>, Vec<Item<'py>>)> {
    // Lists that repeat one list stand for far more than they hold, so they are counted first.
    let (mut lengths, mut first) = (Vec::new(), given.clone());
    while lengths.len() < MAX_LISTED_AXES
        && let Some(length) = length(&first)
    {
        lengths.push(length);
        let inner = first.cast::<PyDict>().map_or(first.clone(), |dict| dict.values().into_any());
        first = inner.get_item(0).map_err(|_| {
            PyValueError::new_err("a list of the pool has 0 entries, but must have at least 1")
        })?;
    }
    let count = lengths.iter().fold(1usize, |count, &length| count.saturating_mul(length));
    if count > MAX_ARRAYS {
        let message = format!("the pool has {count} arrays, but must have at most {MAX_ARRAYS}");
        return Err(RangeError::new_err(message));
    }
    Error::check_memory("arrays", count, BYTES_PER_ARRAY).map_err(raise)?;

    let mut level = vec![(None, given.clone())];
    for &expected in &lengths {
        let mut next = Vec::with_capacity(level.len() * expected);
        for (_, list) in &level {
            match length(list) {
                Some(found) if found == expected => next.extend(items(list)?),
                Some(found) => {
                    return Err(PyValueError::new_err(format!(
                        "a list of the pool has {found} entries, but must have {expected}, like the first"
                    )));
                }
                None => {
                    return Err(wrong_type("an entry of the pool", list, "a list, like the first"));
                }
            }
        }
        level = next;
    }
    Ok((lengths, level))
}
