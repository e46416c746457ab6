//! A pipeline of buffers in shared memory that a producer fills and consumers empty.
//!
//! The contract of every unsafe function: the pipeline has been initialised, and each side takes the
//! stages in order.

#![expect(clippy::missing_safety_doc, reason = "the module states it")]

use core::arch::asm;

use super::{bulk, warp};

/// One thread's place in a pipeline. Each stage has two barriers: full, then empty.
#[derive(Clone, Copy)]
pub struct Pipeline {
    barriers: u32,
    stages: u32,
    pub stage: u32,
    parity: u32,
}

impl Pipeline {
    const STAGE_BYTES: u32 = 16;

    #[inline(always)]
    pub fn new(barriers: u32, stages: u32) -> Self {
        Self { barriers, stages, stage: 0, parity: 0 }
    }

    /// Sets it up for one producer, and `releases` of each stage. One thread calls this, then
    /// [`tma::fence`](super::tma::fence), and a block barrier follows.
    #[inline(always)]
    pub unsafe fn init(self, releases: u32) {
        // SAFETY: the same contract.
        unsafe { self.init_for::<1>(releases) }
    }

    /// The same for `PRODUCERS` threads, each of which fills each stage.
    #[inline(always)]
    pub unsafe fn init_for<const PRODUCERS: u32>(self, releases: u32) {
        for stage in 0..self.stages {
            // SAFETY: the barriers are the pipeline's own.
            unsafe {
                asm!(
                    "mbarrier.init.shared::cta.b64 [{0}], {2};",
                    "mbarrier.init.shared::cta.b64 [{0} + 8], {1};",
                    in(reg32) Self { stage, ..self }.full(), in(reg32) releases, const PRODUCERS,
                    options(nostack),
                );
            }
        }
    }

    /// The barrier on which the stage's loads complete.
    #[inline(always)]
    pub fn full(self) -> u32 {
        self.barriers + self.stage * Self::STAGE_BYTES
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        let wraps = self.stage + 1 == self.stages;
        self.stage = if wraps { 0 } else { self.stage + 1 };
        self.parity ^= wraps as u32;
    }

    /// [`advance`](Self::advance) for a pipeline of one stage, which then takes no register.
    #[inline(always)]
    pub fn advance_phase(&mut self) {
        self.parity ^= 1;
    }

    /// Its stage and phase as one number, for [`resume`](Self::resume).
    #[inline(always)]
    pub fn position(self) -> u32 {
        2 * self.stage + self.parity
    }

    #[inline(always)]
    pub fn resume(&mut self, position: u32) {
        (self.stage, self.parity) = (position / 2, position % 2);
    }

    /// A pipeline of as many stages, on other `barriers`, that is one stage behind this one.
    #[inline(always)]
    pub fn behind(self, barriers: u32) -> Self {
        let wraps = self.stage == 0;
        let stage = if wraps { self.stages } else { self.stage } - 1;
        Self { barriers, stage, parity: self.parity ^ wraps as u32, ..self }
    }

    /// Advances by at most a whole round.
    #[inline(always)]
    pub fn skip(&mut self, stages: u32) {
        let wraps = self.stage + stages >= self.stages;
        self.stage = self.stage + stages - if wraps { self.stages } else { 0 };
        self.parity ^= wraps as u32;
    }

    /// A barrier that has not been used counts as having completed the phase before its first.
    #[inline(always)]
    pub unsafe fn wait_until_empty(self) {
        // SAFETY: the module's contract.
        unsafe { bulk::wait(self.full() + 8, self.parity ^ 1) }
    }

    #[inline(always)]
    pub unsafe fn wait_until_full(self) {
        // SAFETY: the module's contract.
        unsafe { bulk::wait(self.full(), self.parity) }
    }

    /// The stage is full once loads of `bytes` have completed on it. Each producer calls this.
    #[inline(always)]
    pub unsafe fn fill(self, bytes: u32) {
        // SAFETY: the module's contract.
        unsafe {
            asm!(
                "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
                in(reg32) self.full(), in(reg32) bytes,
                options(nostack),
            );
        }
    }

    /// The calling warp, all of whose lanes have finished with the stage, gives it back.
    #[inline(always)]
    pub unsafe fn release(self) {
        // SAFETY: the module's contract.
        unsafe { self.release_by(1) }
    }

    /// As [`release`](Self::release), counting once for each of the warp's first `lanes`.
    #[inline(always)]
    pub unsafe fn release_by(self, lanes: u32) {
        // SAFETY: the module's contract.
        unsafe {
            asm!(
                "{{ .reg .pred p; setp.lt.u32 p, {1}, {2}; @p mbarrier.arrive.shared::cta.b64 _, [{0}]; }}",
                in(reg32) self.full() + 8, in(reg32) warp::lane(), in(reg32) lanes,
                options(nostack),
            );
        }
    }
}
