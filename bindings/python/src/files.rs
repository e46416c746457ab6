//! `kvferry.save` and `load`.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::Object;
use crate::errors::{natural, naturals, raise};
use crate::pool::{Pool, codec_and_layers};

/// Writes the first `tokens` of `blocks` to one safetensors file, packed if there is a `codec`.
///
/// A lossy codec leaves `exact_layers` as they are. The file takes the place of any other at `path` only
/// once it is whole, and holds nothing of the slots past `tokens`. The call follows the current stream.
#[pyfunction]
#[pyo3(signature = (path, pool, blocks, tokens, codec=None, *, exact_layers=None))]
pub fn save(
    py: Python,
    path: PathBuf,
    pool: &Pool,
    blocks: Object,
    tokens: Object,
    codec: Option<&str>,
    exact_layers: Option<Object>,
) -> PyResult<()> {
    let (blocks, tokens) = (naturals("blocks", blocks)?, natural("tokens", tokens)?);
    let (codec, exact_layers) = codec_and_layers(codec, exact_layers)?;
    pool._wait(py)?;
    let own = &pool.own;
    py.detach(|| kvferry::save_with_exact_layers(path, own, &blocks, tokens, codec, &exact_layers))
        .map_err(raise)
}

/// Reads a file that `save` wrote into the first slots of `blocks`, and returns its number of tokens.
///
/// The pool may have any layout and size of block. A file that is short, damaged or of another shape or
/// type raises `ValueError` before anything is written. It may also be the bytes of one packed block,
/// of this release or an earlier one. The call follows the current stream, and is done when it returns.
#[pyfunction]
pub fn load(py: Python, path: PathBuf, pool: &Pool, blocks: Object) -> PyResult<usize> {
    let (blocks, own) = (naturals("blocks", blocks)?, &pool.own);
    pool._wait(py)?;
    let tokens = py.detach(|| kvferry::load(path, own, &blocks)).map_err(raise)?;
    pool.owners.iter().try_for_each(|owner| owner.mark_written(py)).map(|()| tokens)
}
