//! Block ids and slots, as callers have them.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use crate::error::check_range;
use crate::{Error, Memory, Result, Side};

/// The most ids, pairs or parts in one call.
pub const MAX_PAIRS: usize = 1 << 28;

/// What planning may take of the host's memory for an id, with its sets, sorted copies and tables.
const BYTES_PER_ID: usize = 32;

/// Block ids or slots: a slice, array or vector of integers, a range, or a table on the device.
///
/// Ids on the host are copied, and checked while planning.
#[derive(Clone, Debug)]
pub struct Ids<'a> {
    pub(crate) list: IdList,
    pub(crate) memory: Option<Memory<'a>>,
}

impl<'a> Ids<'a> {
    /// 32-bit ids in device or pinned memory, which the kernel reads each time the plan runs.
    ///
    /// It skips one that is out of range, and [`Plan::check_ids`](crate::Plan::check_ids) reports
    /// that. It also reports ids that collide, whose destination then holds nothing of use.
    pub fn on_device_i32(table: impl Into<Memory<'a>>) -> Self {
        Self::on_device(table.into(), 4)
    }

    /// As [`on_device_i32`](Self::on_device_i32), for 64-bit ids.
    pub fn on_device_i64(table: impl Into<Memory<'a>>) -> Self {
        Self::on_device(table.into(), 8)
    }

    fn on_device(table: Memory<'a>, id_bytes: u32) -> Self {
        let list = IdList::OnDevice {
            address: table.address(),
            count: table.len() / id_bytes as usize,
            id_bytes,
        };
        Self { list, memory: Some(table) }
    }
}

impl From<Range<usize>> for Ids<'_> {
    fn from(range: Range<usize>) -> Self {
        Self { list: IdList::Range(range), memory: None }
    }
}

macro_rules! from_integers {
    (@through_slice [$($generics:tt)*] $list:ty) => {
        impl<$($generics)*> From<$list> for Ids<'_> {
            fn from(ids: $list) -> Self {
                ids.as_slice().into()
            }
        }
    };
    ($($integer:ty),*) => {$(
        impl From<&[$integer]> for Ids<'_> {
            fn from(ids: &[$integer]) -> Self {
                Self { list: IdList::listed(ids), memory: None }
            }
        }

        from_integers!(@through_slice [] Vec<$integer>);
        from_integers!(@through_slice [] &Vec<$integer>);
        from_integers!(@through_slice [const N: usize] [$integer; N]);
        from_integers!(@through_slice [const N: usize] &[$integer; N]);
    )*};
}

from_integers!(i32, i64, u32, u64, usize);

/// Refuses more ids than a call takes, or than the host has memory to plan.
pub fn check_count(what: impl Display, count: usize) -> Result<()> {
    check_range(format_args!("the number of {what}"), count, 0, MAX_PAIRS)?;
    Error::check_memory("ids", count, BYTES_PER_ID)
}

/// What ids count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Block,
    Slot,
}

impl Unit {
    pub fn noun(self) -> &'static str {
        if self == Self::Block { "block id" } else { "slot" }
    }

    pub fn name(self, side: Side, position: usize) -> String {
        format!("the {side} {} at position {position}", self.noun())
    }

    /// For an `id` that is the destination at position `writer`, and is also on `side` at `position`.
    pub fn collision(self, id: i32, writer: usize, (side, position): (Side, usize)) -> Error {
        let name = |side, position| format!("{} ({id})", self.name(side, position));
        Error::Overlap { first: name(Side::Destination, writer), second: name(side, position) }
    }
}

/// Ids as the caller gave them.
#[derive(Clone, Debug)]
pub enum IdList {
    /// `oversized` is the position and value of the first id that does not fit in 32 bits.
    Listed {
        values: Arc<Vec<i32>>,
        oversized: Option<(usize, i128)>,
    },
    Range(Range<usize>),
    /// Ids that were not copied, with their number and the reason.
    TooLong(usize, Box<Error>),
    OnDevice {
        address: u64,
        count: usize,
        id_bytes: u32,
    },
}

impl IdList {
    pub fn listed<T: Copy + TryInto<i32> + TryInto<i128>>(ids: &[T]) -> Self {
        if let Err(refusal) = check_count("ids", ids.len()) {
            return Self::TooLong(ids.len(), Box::new(refusal));
        }
        // Unlike the checked conversion below, both of these passes are vectorised.
        let bits = |id: T| TryInto::<i128>::try_into(id).unwrap_or(-1) as u64;
        if ids.iter().fold(0, |all, &id| all | bits(id)) <= i32::MAX as u64 {
            let values = Arc::new(ids.iter().map(|&id| bits(id) as i32).collect());
            return Self::Listed { values, oversized: None };
        }
        let narrow = |&id: &T| TryInto::<i32>::try_into(id).ok();
        let values: Vec<_> = ids.iter().map(|id| narrow(id).unwrap_or(i32::MIN)).collect();
        let at = ids.iter().position(|id| narrow(id).is_none());
        Self::Listed {
            values: Arc::new(values),
            oversized: at.and_then(|at| Some((at, ids[at].try_into().ok()?))),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Listed { values, .. } => values.len(),
            Self::Range(range) => range.len(),
            Self::OnDevice { count, .. } | Self::TooLong(count, _) => *count,
        }
    }
}
