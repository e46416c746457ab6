//! rustc does not mark barriers convergent, so LLVM may copy one into both arms of a branch.
//! This kernel invites that, and the build fails unless exactly one barrier comes out.

use cuda_std::thread;

/// # Safety
/// `words` points to three writable words.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn kvferry_canary(words: *mut u32) {
    let first = thread::thread_idx_x() == 0;
    if first {
        // SAFETY: the caller provides three words.
        unsafe { words.write_volatile(1) };
    }
    thread::sync_threads();
    if first {
        // SAFETY: the caller provides three words.
        unsafe { words.add(2).write_volatile(words.add(1).read_volatile()) };
    }
}
