//! Memory full of noise, in which every byte that a copy should leave alone is a guard.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::noise::{compare_from, fill_from};
use crate::{Device, Error, Memory, PinnedBuffer, Result};

/// Filling and checking go window by window, so they need little memory of their own.
const WINDOW_BYTES: usize = 4 << 20;

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// From [`Device::alloc`].
    Device,
    /// From [`Device::alloc_pinned`].
    Pinned,
    /// From [`Device::register`].
    Registered,
    /// An ordinary allocation.
    Pageable,
}

/// Bytes that a copy should move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Offset in the source.
    pub src: usize,
    /// Offset in the destination.
    pub dst: usize,
    /// Length.
    pub bytes: usize,
}

/// A buffer that knows what each of its bytes started as. No two hold the same noise.
pub struct Specimen {
    device: Device,
    memory: Memory<'static>,
    seed: u64,
    _owner: Box<dyn Send + Sync>,
}

impl Specimen {
    /// Allocates and fills `len` bytes.
    pub fn new(device: &Device, place: Place, len: usize) -> Result<Self> {
        static NEXT_SEED: AtomicU64 = AtomicU64::new(1);
        let pinned = |mut buffer: PinnedBuffer| (buffer.memory().unbound(), Box::new(buffer) as _);
        let (memory, owner): (_, Box<dyn Send + Sync>) = match place {
            Place::Device => {
                let buffer = device.alloc(len)?;
                (buffer.memory().unbound(), Box::new(buffer))
            }
            Place::Pinned => pinned(device.alloc_pinned(len)?),
            Place::Registered => pinned(device.register(vec![0; len])?),
            Place::Pageable => {
                let mut bytes = vec![0u8; len];
                (Memory::new_mut(&mut bytes).unbound(), Box::new(bytes))
            }
        };
        let seed = NEXT_SEED.fetch_add(1, Ordering::Relaxed);
        let specimen = Self { device: device.clone(), memory, seed, _owner: owner };
        specimen.reset().map(|()| specimen)
    }

    /// All of it, as a source or a destination.
    pub fn memory(&self) -> Memory<'_> {
        self.memory
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// The pairs that move `pieces` from here to `dst`, for [`Device::plan_copy`].
    pub fn pairs<'a>(
        &'a self,
        dst: &'a Self,
        pieces: &[Piece],
    ) -> Result<Vec<(Memory<'a>, Memory<'a>)>> {
        let at =
            |specimen: &Self, start: usize, bytes| specimen.memory.slice(start..)?.slice(..bytes);
        pieces
            .iter()
            .map(|piece| Ok((at(self, piece.src, piece.bytes)?, at(dst, piece.dst, piece.bytes)?)))
            .collect()
    }

    /// Puts its own noise back.
    pub fn reset(&self) -> Result<()> {
        self.for_each_window(|window, bytes| {
            fill_from(bytes, self.seed, window.start);
            self.device.write(self.memory.slice(window)?, bytes)
        })
    }

    /// Checks that `pieces` of `src`'s noise have arrived, and that no other byte has changed.
    pub fn check(&self, src: &Self, pieces: &[Piece]) -> Result<()> {
        let mut pieces: Vec<_> = pieces.iter().filter(|piece| piece.bytes != 0).collect();
        pieces.sort_unstable_by_key(|piece| piece.dst);
        for piece in &pieces {
            self.memory.slice(piece.dst..)?.slice(..piece.bytes)?;
            src.memory.slice(piece.src..)?.slice(..piece.bytes)?;
        }
        if let Some(pair) = pieces.windows(2).find(|pair| pair[0].dst + pair[0].bytes > pair[1].dst)
        {
            return Err(Error::Overlap {
                first: format!("{:?}", pair[0]),
                second: format!("{:?}", pair[1]),
            });
        }
        self.for_each_window(|window, expected| {
            fill_from(expected, self.seed, window.start);
            let first = pieces.partition_point(|piece| piece.dst + piece.bytes <= window.start);
            for piece in pieces[first..].iter().take_while(|piece| piece.dst < window.end) {
                let from = piece.dst.max(window.start);
                let to = (piece.dst + piece.bytes).min(window.end);
                let part = &mut expected[from - window.start..to - window.start];
                fill_from(part, src.seed, piece.src + (from - piece.dst));
            }
            compare_from(
                &self.device.read(self.memory.slice(window.clone())?)?,
                expected,
                window.start,
            )
        })
    }

    /// Gives `work` each window and a buffer of that length. Reports the earliest failure.
    fn for_each_window(
        &self,
        work: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let len = self.memory.len();
        let do_share = |share: Range<usize>| {
            let mut buffer = vec![0; WINDOW_BYTES.min(share.len())];
            share.clone().step_by(WINDOW_BYTES).try_for_each(|start| {
                let window = start..share.end.min(start + WINDOW_BYTES);
                work(window.clone(), &mut buffer[..window.len()])
            })
        };
        if len <= WINDOW_BYTES {
            return do_share(0..len);
        }
        let share =
            len.div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(WINDOW_BYTES);
        thread::scope(|scope| {
            let spawn = |start: usize| scope.spawn(move || do_share(start..len.min(start + share)));
            let threads: Vec<_> = (0..len).step_by(share).map(spawn).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a window's work does not panic"))
        })
    }
}
