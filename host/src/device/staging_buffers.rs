//! Staging memory: two buffers, of which one fills while the other drains.

use std::ops::RangeInclusive;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::streams::Branch;
use crate::driver::{Context, DeviceMemory, HostMemory, OUT_OF_MEMORY};
use crate::tuning::PINNED_BUFFER_BYTES;
use crate::{Error, Event, Result, Stream};

pub struct Buffer {
    pub address: u64,
    pub filled: Event,
    pub drained: Event,
}

pub struct StagingBuffers {
    pub buffers: [Buffer; 2],
    pub buffer_bytes: u64,
    /// What they would have had with memory to spare.
    wanted_bytes: u64,
    /// Runs the gathers and scatters, ahead of other streams' waiting blocks.
    pub kernels: Branch,
    /// The key of the caller's stream that used them last.
    last_stream: usize,
    _memory: Box<dyn Send + Sync>,
}

/// What a run can use.
#[derive(Clone)]
pub struct Wanted {
    /// The size of each buffer. The largest is tried first.
    pub bytes: RangeInclusive<u64>,
    pub is_pinned: bool,
}

impl Wanted {
    fn fits(&self, pair: &StagingBuffers) -> bool {
        pair.buffer_bytes >= *self.bytes.start()
    }
}

impl StagingBuffers {
    pub fn new(context: Context, wanted: &Wanted) -> Result<Self> {
        let (least, mut buffer_bytes) = wanted.bytes.clone().into_inner();
        let allocate = |bytes: u64| -> Result<(u64, Box<dyn Send + Sync>)> {
            let both = (bytes.next_multiple_of(256) + bytes) as usize;
            match wanted.is_pinned {
                true => HostMemory::new(context, both).map(|own| (own.address, Box::new(own) as _)),
                false => {
                    DeviceMemory::new(context, both).map(|own| (own.address, Box::new(own) as _))
                }
            }
        };
        let (start, memory) = loop {
            match allocate(buffer_bytes) {
                // A long step down leaves some memory for the engine.
                Err(error)
                    if error.driver_code() == Some(OUT_OF_MEMORY) && buffer_bytes > least =>
                {
                    buffer_bytes = least.max(buffer_bytes / 4);
                }
                allocated => break allocated?,
            }
        };
        let event = || Event::new(context, false);
        let buffer = |address| Result::Ok(Buffer { address, filled: event()?, drained: event()? });
        Ok(Self {
            buffers: [buffer(start)?, buffer(start + buffer_bytes.next_multiple_of(256))?],
            kernels: Branch { stream: Stream::urgent(context)?, event: event()? },
            buffer_bytes,
            wanted_bytes: *wanted.bytes.end(),
            last_stream: 0,
            _memory: memory,
        })
    }

    fn is_idle(&self) -> Result<bool> {
        Ok(self.buffers[0].drained.is_done()? && self.buffers[1].drained.is_done()?)
    }

    /// Frees them once their work is done. They must not be a graph's.
    fn free(self) -> Result<()> {
        self.buffers[0].drained.drain().and(self.buffers[1].drained.drain())
    }
}

/// Buffers that one caller at a time queues work on.
pub type Turn<'a> = MappedMutexGuard<'a, StagingBuffers>;
type Slot = Mutex<Option<StagingBuffers>>;

/// The buffers that a GPU's plans share. Each pair is made when it is first needed.
#[derive(Default)]
pub struct SharedStaging {
    /// A pair for each of two streams at a time.
    on_device: [Slot; 2],
    /// For copies that CPU threads finish. Its users leave no work on it when they let go.
    pinned: Slot,
}

impl SharedStaging {
    /// A pair for which `stream` need not wait for any other. If there is none, it gives one that
    /// the stream has to wait for if it `may_wait`.
    pub fn take(
        &self,
        context: Context,
        stream: &Stream,
        wanted: &Wanted,
        may_wait: bool,
    ) -> Result<Option<Turn<'_>>> {
        if wanted.is_pinned {
            let wanted = Wanted { bytes: *wanted.bytes.start()..=PINNED_BUFFER_BYTES, ..*wanted };
            let turn = fitted(self.pinned.lock(), context, &wanted);
            return if may_wait { turn.map(Some) } else { unless_full(turn) };
        }
        let is_own = |pair: &StagingBuffers| pair.last_stream == stream.key();
        let mut slots = Vec::from_iter(self.on_device.iter().filter_map(Mutex::try_lock));
        slots.sort_by_key(|slot| slot.as_ref().map_or(2, |pair| u8::from(!is_own(pair))));
        let mut turn = None;
        for slot in slots {
            let serves =
                |pair: &StagingBuffers| Ok(wanted.fits(pair) && (is_own(pair) || pair.is_idle()?));
            if slot.as_ref().map_or(Ok(true), serves)? {
                turn = unless_full(fitted(slot, context, wanted))?;
                break;
            }
        }
        if turn.is_none() && may_wait {
            turn = Some(fitted(self.on_device[0].lock(), context, wanted)?);
        }
        turn.iter_mut().for_each(|pair| pair.last_stream = stream.key());
        Ok(turn)
    }

    /// Frees the pairs on the device that were made for another size. Freeing waits for the whole GPU,
    /// so it is done when a plan is made, and not when it runs.
    pub fn resize(&self, buffer_bytes: u64) -> Result<()> {
        let slots = self.on_device.iter().filter_map(Mutex::try_lock);
        let others =
            slots.filter_map(|mut slot| slot.take_if(|pair| pair.wanted_bytes != buffer_bytes));
        others.map(StagingBuffers::free).fold(Ok(()), Result::and)
    }

    /// Makes both pairs on the device now.
    pub fn reserve(&self, context: Context, buffer_bytes: u64) -> Result<()> {
        self.resize(buffer_bytes)?;
        let wanted = Wanted { bytes: buffer_bytes..=buffer_bytes, is_pinned: false };
        self.on_device.iter().try_for_each(|slot| fitted(slot.lock(), context, &wanted).map(drop))
    }

    pub fn clear(&self) -> Result<()> {
        let pairs =
            self.on_device.iter().chain([&self.pinned]).filter_map(|slot| slot.lock().take());
        pairs.map(StagingBuffers::free).fold(Ok(()), Result::and)
    }
}

/// The pair in `slot`, made anew if there is none or it is too small.
fn fitted<'a>(
    mut slot: MutexGuard<'a, Option<StagingBuffers>>,
    context: Context,
    wanted: &Wanted,
) -> Result<Turn<'a>> {
    let unfit = slot.take_if(|pair| !wanted.fits(pair));
    unfit.map_or(Ok(()), StagingBuffers::free)?;
    let pair = slot.take().map_or_else(|| StagingBuffers::new(context, wanted), Ok)?;
    Ok(MutexGuard::map(slot, |slot| slot.insert(pair)))
}

/// Turns a lack of memory into `None`.
pub fn unless_full<T>(allocated: Result<T>) -> Result<Option<T>> {
    match allocated {
        Err(Error::Driver { code: OUT_OF_MEMORY, call, .. }) if call.ends_with("Alloc") => Ok(None),
        allocated => allocated.map(Some),
    }
}
