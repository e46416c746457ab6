//! Which streams have DMAs queued across the link.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Event, Result, Side, Stream};

/// Each entry has a stream's key, the host's side of its latest DMAs in that direction, and their end.
#[derive(Default)]
pub struct QueuedDmas(Mutex<Vec<(usize, Side, Arc<Event>)>>);

impl QueuedDmas {
    /// For each side that the host can be on, whether a DMA on `stream` would queue behind another's.
    pub fn are_ahead_of(&self, stream: &Stream) -> Result<[bool; 2]> {
        let (mut queued, mut are_ahead, mut index) = (self.0.lock(), [false; 2], 0);
        while let Some((key, host_side, end)) = queued.get(index) {
            let is_own = *key == stream.key();
            if !is_own && end.is_done()? {
                queued.swap_remove(index);
            } else {
                are_ahead[*host_side] |= !is_own;
                index += 1;
            }
        }
        Ok(are_ahead)
    }

    pub fn add(&self, stream: &Stream, host_side: Side, end: Arc<Event>) {
        let mut queued = self.0.lock();
        queued.retain(|(key, side, _)| (*key, *side) != (stream.key(), host_side));
        queued.push((stream.key(), host_side, end));
    }

    /// Forgets them all, which can cost only time.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
