//! What can go wrong, with the values that caused it.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::Route;

/// A result whose error is kvferry's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What is read.
    Source,
    /// What is written.
    Destination,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Source, Self::Destination];

    pub(crate) fn other(self) -> Self {
        if self == Self::Source { Self::Destination } else { Self::Source }
    }

    /// Puts `own` on this side of a pair, and `other` on the other.
    pub(crate) fn pair<T>(self, own: T, other: T) -> [T; 2] {
        if self == Self::Source { [own, other] } else { [other, own] }
    }
}

/// An array of two holds the source, then the destination.
impl<T> Index<Side> for [T; 2] {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self[side as usize]
    }
}

impl<T> IndexMut<Side> for [T; 2] {
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self[side as usize]
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Source { "source" } else { "destination" })
    }
}

/// Why a call failed. Bad arguments are found while planning, before anything is written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The machine has no usable driver or GPU, or the device is [`Device::cpu`](crate::Device::cpu).
    #[error("no GPU: {reason}")]
    #[non_exhaustive]
    NoGpu { reason: String, has_driver: bool },

    /// The GPU is older than Ampere.
    #[error("{name} has compute capability {major}.{minor}; kvferry needs 8.0 or later")]
    #[non_exhaustive]
    UnsupportedGpu { name: String, major: u32, minor: u32 },

    /// The driver cannot load the kernels.
    #[error("the driver is for CUDA {major}.{minor}; kvferry needs 11.7 or later")]
    #[non_exhaustive]
    DriverTooOld { major: u32, minor: u32 },

    /// A call to the CUDA driver failed. `code` is its `CUresult`.
    #[error("{call} failed with {name} ({code})")]
    #[non_exhaustive]
    Driver { call: &'static str, code: i32, name: String },

    /// A pointer is null.
    #[error("{what} is null")]
    #[non_exhaustive]
    Null { what: String },

    /// A number lies outside its limits, which are inclusive.
    #[error("{what} is {value}, but must be from {min} to {max}")]
    #[non_exhaustive]
    OutOfRange { what: String, value: i128, min: i128, max: i128 },

    /// Two things that must agree do not.
    #[error("{what} is {found}, but must be {expected}")]
    #[non_exhaustive]
    Mismatch { what: String, found: usize, expected: usize },

    /// A value is not one of those allowed.
    #[error("{what} is {found}, but must be {expected}")]
    #[non_exhaustive]
    Invalid { what: String, found: String, expected: String },

    /// Elements of one type would be taken for another.
    #[error("{what} holds {found}, but must hold {expected}")]
    #[non_exhaustive]
    WrongType { what: String, found: String, expected: String },

    /// Earlier work on one of the call's pools met this fault, and nobody had asked about it.
    #[error("this call did nothing, because earlier work failed and was not checked: {0}")]
    Unchecked(Box<Error>),

    /// A kernel met an id on the device that was out of range. All the other ids were moved.
    #[error(
        "the {side} {noun} at position {position} is {value}, but the pool has {limit}; it was skipped"
    )]
    #[non_exhaustive]
    SkippedId { side: Side, noun: &'static str, position: usize, value: i64, limit: usize },

    /// A packed block is damaged, or is of another version, codec or shape. The parts of it that are
    /// at fault were not unpacked, and all other blocks were.
    #[error("{what} is {found}, but must be {expected}")]
    #[non_exhaustive]
    BadBlock { what: String, found: String, expected: String },

    /// A lossless block shrank too little for its room, and its spill area was full. All
    /// blocks that fitted were stored.
    #[error(
        "block {block} of the packed pool was not stored, and will be refused if it is loaded: it shrinks too little, and its spill area is full"
    )]
    #[non_exhaustive]
    DoesNotFit { block: usize },

    /// A file cannot be read or written. `code` is the operating system's, if it gave one.
    #[error("{path}: {reason}")]
    #[non_exhaustive]
    Io { path: String, reason: String, code: Option<i32> },

    /// A file is short, damaged or not of a cache like the pool's. Nothing was loaded.
    #[error("{path} cannot be loaded: {reason}")]
    #[non_exhaustive]
    BadFile { path: String, reason: String },

    /// A size or an address does not fit in 64 bits.
    #[error("{what} overflows 64 bits")]
    #[non_exhaustive]
    Overflow { what: String },

    /// The host has too little memory to plan so long a list.
    #[error("{count} {what} need about {bytes} bytes of host memory, which cannot be had")]
    #[non_exhaustive]
    OutOfMemory { what: &'static str, count: usize, bytes: usize },

    /// Some bytes would be written twice, or both read and written. Copies have no order.
    #[error("{first} overlaps {second}")]
    #[non_exhaustive]
    Overlap { first: String, second: String },

    /// A destination was borrowed immutably.
    #[error("{what} is read-only; borrow it mutably")]
    #[non_exhaustive]
    ReadOnly { what: String },

    /// Memory or a stream is not where the call needs it.
    #[error("{what} belongs to {found}, but must belong to {expected}")]
    #[non_exhaustive]
    WrongDevice { what: String, found: String, expected: String },

    /// The route that was asked for cannot do the work. No other was tried.
    #[error("the {route} route is unavailable: {reason}")]
    #[non_exhaustive]
    RouteUnavailable { route: Route, reason: String },

    /// A [`Work`](crate::Work) was captured in a graph, so it has no end to wait for.
    #[error("the work was captured; wait for the graph's replay")]
    Captured,

    /// A safe call was given a stream that is being captured, and so cannot be waited for.
    #[error("the stream is being captured; use Graph::capture or Plan::enqueue")]
    Capturing,

    /// A check in [`validate`](crate::validate) found a wrong result.
    #[error("byte {offset} is {found:#04x}, but should be {expected:#04x}")]
    #[non_exhaustive]
    WrongByte { offset: usize, found: u8, expected: u8 },

    /// A check in [`validate`](crate::validate) found a wrong number.
    #[error("{what} is {found}, but should be {expected}")]
    #[non_exhaustive]
    WrongValue { what: String, found: String, expected: String },
}

impl Error {
    /// Fails unless the host could hold `bytes_each` for each of `count` things. An allocation that
    /// fails would abort the process, so this comes before a list is made of what a caller names.
    #[doc(hidden)]
    pub fn check_memory(what: &'static str, count: usize, bytes_each: usize) -> Result<()> {
        /// A process that lacks this much is lost anyway.
        const UNCHECKED_BYTES: usize = 4 << 20;
        let (bytes, mut room) = (count.saturating_mul(bytes_each), Vec::<u8>::new());
        let has_room = bytes <= UNCHECKED_BYTES || room.try_reserve_exact(bytes).is_ok();
        // Else the compiler may leave the allocation out.
        std::hint::black_box(&room);
        if has_room { Ok(()) } else { Err(Self::OutOfMemory { what, count, bytes }) }
    }

    pub(crate) fn unavailable(route: Route, reason: impl Into<String>) -> Self {
        Self::RouteUnavailable { route, reason: reason.into() }
    }

    pub(crate) fn invalid(
        what: &str,
        found: impl fmt::Display,
        expected: impl fmt::Display,
    ) -> Self {
        Self::Invalid {
            what: what.into(),
            found: found.to_string(),
            expected: expected.to_string(),
        }
    }

    pub(crate) fn wrong_type(
        what: impl fmt::Display,
        found: impl fmt::Display,
        expected: impl fmt::Display,
    ) -> Self {
        let (what, found) = (what.to_string(), found.to_string());
        Self::WrongType { what, found, expected: expected.to_string() }
    }

    pub(crate) fn overflow(what: impl fmt::Display) -> Self {
        Self::Overflow { what: what.to_string() }
    }

    pub(crate) fn driver_code(&self) -> Option<i32> {
        if let Self::Driver { code, .. } = self { Some(*code) } else { None }
    }
}

/// Fails unless `value` lies in `min..=max`.
pub(crate) fn check_range<T>(what: impl fmt::Display, value: T, min: T, max: T) -> Result<()>
where
    T: PartialOrd + TryInto<i128>,
{
    if min <= value && value <= max {
        return Ok(());
    }
    let [value, min, max] = [value, min, max].map(|number| number.try_into().unwrap_or(i128::MAX));
    Err(Error::OutOfRange { what: what.to_string(), value, min, max })
}

pub(crate) fn check_equal(what: impl fmt::Display, found: usize, expected: usize) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Mismatch { what: what.to_string(), found, expected })
}
