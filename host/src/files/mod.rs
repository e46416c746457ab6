//! A prompt's cache in a safetensors file. docs/files.md specifies it.

mod contents;
mod format_1;
mod host_cache;
mod tokens;

use std::path::Path;
use std::sync::Arc;

use self::contents::Contents;
use self::host_cache::{PackedCache, PlainCache};
use crate::error::check_range;
use crate::pool::shapes::{TILE_TOKENS, check_same_cache, with_tokens};
use crate::types::packed::{Format, Shapes};
use crate::{Codec, Error, Pool, Result};

/// Writes the first `tokens` of `blocks` to one safetensors file, packed if there is a `codec`.
///
/// The file takes the place of any other at `path` only once it is whole, and holds nothing of the
/// slots past `tokens`. Like [`Plan::run`](crate::Plan::run), this follows the work of no stream.
pub fn save(
    path: impl AsRef<Path>,
    pool: &Pool,
    blocks: &[usize],
    tokens: usize,
    codec: Option<Codec>,
) -> Result<()> {
    save_with_exact_layers(path, pool, blocks, tokens, codec, &[])
}

/// As [`save`], but a lossy codec keeps these layers exact.
pub fn save_with_exact_layers(
    path: impl AsRef<Path>,
    pool: &Pool,
    blocks: &[usize],
    tokens: usize,
    codec: Option<Codec>,
    exact_layers: &[usize],
) -> Result<()> {
    let (shapes, blocks) = (pool.layer_shapes()?, blocks_for(pool, blocks, tokens)?);
    let format = codec.map(|codec| format_for(pool, &shapes, codec, exact_layers)).transpose()?;
    pool.inner.log.wait_for_writers(None)?;
    match format.filter(|_| tokens != 0) {
        Some(format) => {
            let count = tokens.div_ceil(format.members[0][0].shape.tokens);
            let mut cache = PackedCache::zeroed(format, count)?;
            tokens::copy([pool, &cache.pool()?], [blocks, &Vec::from_iter(0..count)], tokens)?;
            contents::write_packed(path.as_ref(), &cache, tokens)
        }
        None => {
            let mut cache = PlainCache::zeroed(with_tokens(shapes, 1), tokens)?;
            tokens::copy([pool, &cache.pool()?], [blocks, &Vec::from_iter(0..tokens)], tokens)?;
            contents::write_plain(path.as_ref(), &cache, tokens)
        }
    }
}

/// Reads a file that [`save`] wrote into the first slots of `blocks`, and returns its number of tokens.
///
/// The pool may have any layout and size of block. A file that is short, damaged or of another shape or
/// type is refused before anything is written. It may also be the bytes of one packed block, of this release or an earlier one.
pub fn load(path: impl AsRef<Path>, pool: &Pool, blocks: &[usize]) -> Result<usize> {
    let path = path.as_ref();
    let bad_file = |error: Error| match error {
        Error::OutOfMemory { .. } | Error::BadFile { .. } => error,
        _ => contents::bad_file(path, error),
    };
    let bytes = std::fs::read(path).map_err(|error| contents::io_error(path, &error))?;
    let (mut contents, tokens) = contents::read(path, &bytes).map_err(bad_file)?;
    drop(bytes);
    let stored = match &mut contents {
        Contents::Plain(cache) => cache.pool(),
        Contents::Packed(cache) => cache.pool(),
    };
    let stored = stored.map_err(bad_file)?;
    check_same_cache(&stored.layer_shapes().map_err(bad_file)?, &pool.layer_shapes()?)
        .map_err(bad_file)?;
    let ids = [&Vec::from_iter(0..stored.shape().blocks), blocks_for(pool, blocks, tokens)?];
    tokens::check_distinct(ids[1])?;
    pool.inner.log.wait_for_writers(None)?;
    tokens::copy([&stored, pool], ids, tokens).map(|()| tokens)
}

/// The first of `blocks`, which hold that many tokens.
fn blocks_for<'b>(pool: &Pool, blocks: &'b [usize], tokens: usize) -> Result<&'b [usize]> {
    let shape = pool.shape();
    check_range("the number of tokens in a block", shape.tokens, 1, usize::MAX)?;
    let needed = tokens.div_ceil(shape.tokens);
    if blocks.len() < needed {
        let expected = format_args!("at least {needed} for {tokens} tokens");
        return Err(Error::invalid("the number of blocks", blocks.len(), expected));
    }
    for &id in &blocks[..needed] {
        check_range("a block id", id as i128, 0, shape.blocks as i128 - 1)?;
    }
    Ok(&blocks[..needed])
}

/// A pool that is packed so already keeps its format, and its blocks are not rounded again.
fn format_for(
    pool: &Pool,
    shapes: &Shapes,
    codec: Codec,
    exact_layers: &[usize],
) -> Result<Arc<Format>> {
    let own = pool.inner.packed.as_ref().map(|packed| packed.format.clone());
    let tokens = Some(pool.shape().tokens).filter(|tokens| tokens.is_multiple_of(TILE_TOKENS));
    match own.filter(|own| own.codec == codec && exact_layers.is_empty() && tokens.is_some()) {
        Some(own) => Ok(own),
        None => {
            let shapes = with_tokens(shapes.clone(), tokens.unwrap_or(TILE_TOKENS));
            Format::choose(codec, &shapes, exact_layers).map(Arc::new)
        }
    }
}
