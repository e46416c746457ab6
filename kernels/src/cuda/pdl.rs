//! Programmatic dependent launch (PDL): a kernel starts while the one before it ends.

/// Waits for the stream's earlier kernels, which this launch overlaps, and lets the next one
/// be launched. What they write is only visible after it. A second call does nothing, and before
/// sm_90, launches never overlap.
#[inline(always)]
pub fn follow_earlier_kernels() {
    // SAFETY: only waits and signals.
    #[cfg(feature = "hopper")]
    unsafe {
        core::arch::asm!(
            "griddepcontrol.wait;",
            "griddepcontrol.launch_dependents;",
            options(nostack)
        )
    }
}
