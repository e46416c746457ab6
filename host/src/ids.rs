//! Block ids and slots, as callers have them.

use std::ops::Range;

use crate::Memory;
use crate::plan::ids::IdList;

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
    /// that. Ids that collide are not noticed, and leave a mix of their sources.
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
