//! Checks lists of block ids and slots, and finds the whole blocks among slots.

use std::collections::HashSet;
use std::sync::Arc;

use kvferry_kernels::common::table::Table;

use super::request::Request;
use crate::error::check_range;
use crate::exec::program::Program;
use crate::types::ids::{IdList, Unit, check_count};
use crate::{Error, Result, Side};

/// The slot that stands for no token.
const PADDING: i32 = -1;

impl IdList {
    /// The ids, each below `limit`; `None` if they are on the device.
    pub fn checked(&self, unit: Unit, side: Side, limit: u32) -> Result<Option<Arc<Vec<i32>>>> {
        check_count(format_args!("{side} {}s", unit.noun()), self.len())?;
        let least = if unit == Unit::Slot { PADDING } else { 0 };
        let refuse = |position, value| Error::OutOfRange {
            what: unit.name(side, position),
            value,
            min: least.into(),
            max: i128::from(limit) - 1,
        };
        match self {
            Self::Listed { oversized: Some((at, value)), .. } => Err(refuse(*at, *value)),
            Self::Listed { values, .. } => {
                let is_bad = |id: i32| (id < least) | (id >= limit as i32);
                // With no early exit the first pass is vectorised.
                let has_bad = values.iter().fold(false, |any, &id| any | is_bad(id));
                match has_bad.then(|| values.iter().position(|&id| is_bad(id))).flatten() {
                    Some(at) => Err(refuse(at, values[at].into())),
                    None => Ok(Some(values.clone())),
                }
            }
            Self::Range(range) if !range.is_empty() && range.end > limit as usize => {
                let first_bad = range.start.max(limit as usize);
                Err(refuse(first_bad - range.start, first_bad as i128))
            }
            Self::Range(range) => Ok(Some(Arc::new(range.clone().map(|id| id as i32).collect()))),
            Self::TooLong(_, refusal) => Err((**refusal).clone()),
            Self::OnDevice { .. } => Ok(None),
        }
    }
}

#[derive(Clone, Debug)]
pub enum IdTable {
    /// Checked. -1 occurs only beside a table on the device.
    Listed(Arc<Vec<i32>>),
    OnDevice {
        address: u64,
        id_bytes: u32,
    },
}

impl IdTable {
    /// `checked` has the ids of `list`, unless they are on the device.
    pub fn new(list: &IdList, checked: Option<Arc<Vec<i32>>>) -> Self {
        match *list {
            IdList::OnDevice { address, id_bytes, .. } => Self::OnDevice { address, id_bytes },
            _ => Self::Listed(checked.unwrap_or_default()),
        }
    }

    /// Where the kernels of `program` find it, and the size of an id there.
    pub fn add_to(&self, program: &mut Program) -> (Table, u32) {
        match self {
            Self::Listed(ids) => (program.add_ids(ids), 4),
            &Self::OnDevice { address, id_bytes } => (Table::foreign(address), id_bytes),
        }
    }
}

pub type HostLists = [Arc<Vec<i32>>; 2];

/// The source's and the destination's ids, if they are on the host.
pub type HostIds = [Option<Arc<Vec<i32>>>; 2];

/// Checks both lists, which are equally long. A pair that the host knows to be padding gets -1 for
/// its destination.
pub fn check_lists(request: &Request, limits: [u32; 2]) -> Result<HostIds> {
    let check = |side: Side, list: &IdList| list.checked(request.unit, side, limits[side]);
    let (mut lists, mut skipped) = (request.ids.clone(), Vec::new());
    if let Some(id) = request.padding_id {
        check_range("padding_id", id, -1, i32::MAX.into())?;
        skipped = match &lists[1] {
            IdList::Listed { values, .. } => {
                (0..values.len()).filter(|&at| i64::from(values[at]) == id).collect()
            }
            IdList::Range(range) => {
                Vec::from_iter(range.contains(&(id as usize)).then(|| id as usize - range.start))
            }
            IdList::OnDevice { .. } | IdList::TooLong(..) => Vec::new(),
        };
    }
    let overwrite =
        |ids: &mut Arc<Vec<i32>>, id| skipped.iter().for_each(|&at| Arc::make_mut(ids)[at] = id);
    for list in &mut lists {
        if let IdList::Listed { values, .. } = list {
            overwrite(values, 0);
        }
    }
    let (src, mut dst) = (check(Side::Source, &lists[0])?, check(Side::Destination, &lists[1])?);
    dst.iter_mut().for_each(|ids| overwrite(ids, PADDING));
    Ok([src, dst])
}

pub fn without_padding(lists: HostLists) -> HostLists {
    // With no early exit this is vectorised.
    let has_padding = |ids: &[i32]| ids.iter().fold(false, |any, &id| any | (id == PADDING));
    if !lists.iter().any(|ids| has_padding(ids)) {
        return lists;
    }
    let live = (0..lists[0].len()).filter(|&at| lists.iter().all(|ids| ids[at] != PADDING));
    lists.each_ref().map(|ids| Arc::new(live.clone().map(|at| ids[at]).collect()))
}

/// A bitmap, unless the ids are so few that clearing one would cost more than hashing them.
enum IdSet {
    Bits(Vec<u64>),
    Hashed(HashSet<i32>),
}

impl IdSet {
    fn new(count: usize, limit: u32) -> Self {
        match (limit as usize).div_ceil(64) {
            u64s if u64s <= 16 * count => Self::Bits(vec![0; u64s]),
            _ => Self::Hashed(HashSet::with_capacity(count)),
        }
    }

    #[inline]
    fn contains(&self, id: i32) -> bool {
        match self {
            Self::Bits(u64s) => u64s[id as usize / 64] >> (id % 64) & 1 != 0,
            Self::Hashed(set) => set.contains(&id),
        }
    }

    /// Whether the id is new.
    #[inline]
    fn insert(&mut self, id: i32) -> bool {
        match self {
            Self::Bits(u64s) => {
                let (word, bit) = (&mut u64s[id as usize / 64], 1 << (id as usize % 64));
                std::mem::replace(word, *word | bit) & bit == 0
            }
            Self::Hashed(set) => set.insert(id),
        }
    }
}

/// A quick test for lists that name much of a pool, which says no if in doubt. Plain stores of bytes
/// do not wait for one another, as those to a bitmap do.
fn are_surely_distinct(ids: &[i32], limit: u32) -> bool {
    if limit as usize > 8 * ids.len() {
        return false;
    }
    let mut marks = vec![0u8; limit as usize];
    for &id in ids {
        let Some(mark) = marks.get_mut(id as usize) else { return false };
        *mark = 1;
    }
    // Sums of a byte each are vectorised best.
    let count = |some: &[u8]| usize::from(some.iter().sum::<u8>());
    marks.chunks(128).map(count).sum::<usize>() == ids.len()
}

/// Refuses an id that is written twice or, if both lists name the same memory, read and written.
/// Pairs with padding on either side do not count.
pub fn check_unordered(
    src: Option<&[i32]>,
    dst: &[i32],
    is_same_memory: bool,
    unit: Unit,
    limit: u32,
) -> Result<()> {
    if !is_same_memory && are_surely_distinct(dst, limit) {
        return Ok(());
    }
    let live = || {
        (0..dst.len()).filter(|&at| dst[at] != PADDING && src.is_none_or(|src| src[at] != PADDING))
    };
    let refuse = |side: Side, position: usize, id: i32| {
        let writer = live().find(|&at| dst[at] == id).expect("the id is in the set");
        Err(unit.collision(id, writer, (side, position)))
    };
    let mut written = IdSet::new(dst.len(), limit);
    if let Some(at) = live().find(|&at| !written.insert(dst[at])) {
        return refuse(Side::Destination, at, dst[at]);
    }
    let Some(src) = src.filter(|_| is_same_memory) else { return Ok(()) };
    live()
        .find(|&at| written.contains(src[at]))
        .map_or(Ok(()), |at| refuse(Side::Source, at, src[at]))
}

/// Groups of `tokens` slots. On each side a group is cut into stretches of consecutive slots, as long
/// as a block allows, and only each stretch's first slot is listed.
pub struct Groups {
    pub tokens: usize,
    pub stretch_tokens: [usize; 2],
    pub firsts: [Vec<i32>; 2],
}

/// Whether no pair of slots starts a group, and none is padding.
pub fn are_all_single(slots: [&[i32]; 2], block_tokens: [usize; 2]) -> bool {
    // With no early exit these are vectorised. -1 is the only negative slot.
    let has_padding = slots.iter().any(|ids| ids.iter().fold(0, |bits, id| bits | id) < 0);
    let [src, dst] = [0, 1].map(|side| {
        let follows = move |(id, next): (&i32, &i32)| (block_tokens[side] == 1) | (id + 1 == *next);
        slots[side].iter().zip(slots[side].get(1..).unwrap_or_default()).map(follows)
    });
    !has_padding
        && (block_tokens == [1; 2] || !src.zip(dst).fold(false, |any, (a, b)| any | (a & b)))
}

/// Sorts pairs of slots into whole large blocks, whole small blocks and single tokens, dropping
/// padding. Whole blocks move in longer runs, from shorter tables.
pub fn group_slots(slots: [&[i32]; 2], block_tokens: [usize; 2]) -> Vec<Groups> {
    let small = block_tokens[0].min(block_tokens[1]);
    let large = block_tokens[0].max(block_tokens[1]);
    let common = greatest_common_divisor(small as u64, large as u64) as usize;
    let mut sizes = vec![if common == small { large } else { common }, common, 1];
    sizes.dedup();
    let tier = |tokens: usize| Groups {
        tokens,
        stretch_tokens: block_tokens.map(|block| block.min(tokens)),
        firsts: Default::default(),
    };
    let mut tiers: Vec<_> = sizes.into_iter().map(tier).collect();

    let is_stretch = |stretch: &[i32], block: usize| {
        stretch[0] != PADDING
            && stretch[0] as usize % block + stretch.len() <= block
            && stretch.windows(2).all(|pair| pair[1] == pair[0] + 1)
    };
    let mut next = 0;
    while next < slots[0].len() {
        let stretches = |tier: &Groups, side: usize| {
            Some(slots[side].get(next..next + tier.tokens)?.chunks(tier.stretch_tokens[side]))
        };
        let fits = |tier: &&mut Groups| {
            (0..2).all(|side| {
                stretches(tier, side).is_some_and(|mut stretches| {
                    stretches.all(|stretch| is_stretch(stretch, block_tokens[side]))
                })
            })
        };
        next += tiers.iter_mut().find(fits).map_or(1, |tier| {
            for side in 0..2 {
                let firsts = stretches(tier, side).into_iter().flatten().map(|stretch| stretch[0]);
                tier.firsts[side].extend(firsts);
            }
            tier.tokens
        });
        // Scattered slots go in bulk: asking every tier about each would take milliseconds.
        let is_alone = |at: &usize| {
            let is_lone = |side: usize| {
                tiers.len() == 1
                    || block_tokens[side] > 1
                        && slots[side].get(at + 1) != Some(&(slots[side][*at] + 1))
            };
            slots.iter().all(|ids| ids[*at] != PADDING) && (is_lone(0) || is_lone(1))
        };
        let end = next + (next..slots[0].len()).take_while(is_alone).count();
        let singles = &mut tiers.last_mut().expect("the last tier is single tokens").firsts;
        (0..2).for_each(|side| singles[side].extend_from_slice(&slots[side][next..end]));
        next = end;
    }
    tiers.retain(|tier| !tier.firsts[0].is_empty());
    tiers
}

pub fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
