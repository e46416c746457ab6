//! Where memory lies.

use std::fmt;

use crate::Side;

/// The kinds of memory that one side of some work touches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryKinds(u8);

impl MemoryKinds {
    pub const DEVICE: Self = Self(1);
    pub const PINNED: Self = Self(2);
    pub const PAGEABLE: Self = Self(4);
    /// Goes with `PINNED`, for memory that kernels see at another address.
    pub const TWO_ADDRESSES: Self = Self(8);
    /// Goes with `PINNED`, for memory that has gaps between its registrations.
    pub const IN_STRIPS: Self = Self(16);
    /// Goes with `DEVICE`, for the memory of another GPU than the one that does the work.
    pub const PEER: Self = Self(32);
    /// Goes with `PEER`, for memory to which there is no peer access.
    pub const OUT_OF_REACH: Self = Self(64);

    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn has_host(self) -> bool {
        self.has(Self::PINNED.and(Self::PAGEABLE))
    }
}

/// A set of GPUs, with a bit for each ordinal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gpus(u128);

impl Gpus {
    pub fn of(ordinal: usize) -> Self {
        Self(1 << ordinal)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..u128::BITS - self.0.leading_zeros())
            .filter(move |ordinal| self.0 >> ordinal & 1 != 0)
            .map(|ordinal| ordinal as usize)
    }

    pub fn only(self) -> Option<usize> {
        self.0.is_power_of_two().then(|| self.0.ilog2() as usize)
    }
}

/// What the bytes of some work have to cross.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    WithinHost,
    /// Work whose addresses only the GPU knows counts as this too.
    WithinGpu,
    /// This side is on the host, and the other on the GPU.
    Host(Side),
    /// Both sides are on GPUs, and not only on the one that does the work.
    Peer,
    /// Pairs that go in several directions, or between the host and another GPU.
    Mixed,
}

impl Link {
    pub fn between(kinds: [MemoryKinds; 2]) -> Self {
        let both = kinds[0].and(kinds[1]);
        if both.has(MemoryKinds::PEER) {
            return if both.has_host() { Self::Mixed } else { Self::Peer };
        }
        match kinds.map(|side| (side.has_host(), side.has(MemoryKinds::DEVICE))) {
            [(false, _), (false, _)] => Self::WithinGpu,
            [(_, false), (_, false)] => Self::WithinHost,
            [(true, false), (false, true)] => Self::Host(Side::Source),
            [(false, true), (true, false)] => Self::Host(Side::Destination),
            _ => Self::Mixed,
        }
    }

    pub fn host_side(self) -> Option<Side> {
        if let Self::Host(side) = self { Some(side) } else { None }
    }
}

impl fmt::Display for MemoryKinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = if self.has(Self::PEER) { "peer" } else { "device" };
        let all = [(Self::DEVICE, device), (Self::PINNED, "pinned"), (Self::PAGEABLE, "pageable")];
        let names: Vec<_> = all.iter().filter(|(kind, _)| self.has(*kind)).map(|p| p.1).collect();
        f.write_str(&if names.is_empty() { "any".to_owned() } else { names.join("+") })
    }
}
