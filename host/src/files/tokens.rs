//! Copies the first tokens of some blocks between any two pools, packed or not.

use std::collections::HashSet;
use std::ops::Range;

use super::host_cache::PlainCache;
use crate::{Error, Options, Pool, Result, transfer, transfer_tokens};

pub fn check_distinct(blocks: &[usize]) -> Result<()> {
    let mut seen = HashSet::new();
    let repeated = blocks.iter().find(|&id| !seen.insert(id));
    repeated.map_or(Ok(()), |id| {
        Err(Error::invalid(&format!("block {id}"), "named twice", "named once"))
    })
}

/// Whether [`transfer`] can move whole blocks between them.
fn blocks_agree([src, dst]: [&Pool; 2]) -> bool {
    let packed = src.inner.packed.as_deref().zip(dst.inner.packed.as_deref());
    src.shape().tokens == dst.shape().tokens
        && packed.is_none_or(|(src, dst)| {
            src.spill.is_none()
                && dst.spill.is_none()
                && src.format.check_is("", &dst.format).is_ok()
        })
}

fn slots(pool: &Pool, blocks: &[usize], count: usize) -> Vec<usize> {
    let tokens = pool.shape().tokens;
    let of_block = |&block: &usize| -> Range<usize> { block * tokens..(block + 1) * tokens };
    blocks.iter().flat_map(of_block).take(count).collect()
}

/// `blocks` have been checked, and hold `tokens`. In a packed destination, the slots past those become
/// zeros. All is planned before anything is written.
pub fn copy(pools: [&Pool; 2], blocks: [&[usize]; 2], tokens: usize) -> Result<()> {
    // 1. Whole blocks move as they are.
    let [src, dst] = pools;
    let whole = if blocks_agree(pools) { tokens / src.shape().tokens } else { 0 };
    let first = (whole != 0).then(|| transfer(src, dst, &blocks[0][..whole], &blocks[1][..whole]));

    // 2. The other tokens move singly, so those of a packed pool pass through plain blocks.
    let left = tokens - whole * src.shape().tokens;
    let blocks =
        [0, 1].map(|side| &blocks[side][whole..][..left.div_ceil(pools[side].shape().tokens)]);
    let scratch = |side: usize| {
        let zeroed = || PlainCache::zeroed(pools[side].layer_shapes()?, blocks[side].len());
        pools[side].codec().map(|_| zeroed()).transpose()
    };
    let (mut before, mut after) = (scratch(0)?, scratch(1)?);
    let plain = [
        before.as_mut().map(PlainCache::pool).transpose()?,
        after.as_mut().map(PlainCache::pool).transpose()?,
    ];
    let ends = [0, 1].map(|side| match &plain[side] {
        Some(plain) => (plain, Vec::from_iter(0..blocks[side].len())),
        None => (pools[side], blocks[side].to_vec()),
    });
    let mut steps = Vec::from_iter(first);
    if left != 0 {
        let [(from, read), (to, written)] = &ends;
        steps.extend(plain[0].as_ref().map(|plain| transfer(src, plain, blocks[0], read)));
        steps.push(transfer_tokens(from, to, slots(from, read, left), slots(to, written, left)));
        steps.extend(plain[1].as_ref().map(|plain| transfer(plain, dst, written, blocks[1])));
    }
    let plans =
        steps.into_iter().map(|step| step.plan(&Options::new())).collect::<Result<Vec<_>>>()?;
    plans.iter().try_for_each(|plan| plan.run().map(drop))
}
