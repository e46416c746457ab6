//! Driver calls that kvferry does not offer, as another library in the process would make them.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use kvferry::Stream;
use libloading::Library;

pub static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: kvferry has loaded it already.
    unsafe { Library::new("libcuda.so.1") }.unwrap()
});

/// Calls a driver function with integer and pointer arguments, and gives its result.
#[macro_export]
macro_rules! driver_code {
    ($name:ident($($argument:expr),*)) => {{
        type Function = unsafe extern "C" fn($($crate::driver_code!(@word $argument)),*) -> i32;
        $crate::support::raw::DRIVER.get::<Function>(stringify!($name)).unwrap()($($argument as usize),*)
    }};
    (@word $argument:expr) => { usize };
}

/// The same, and asserts that it succeeds.
#[macro_export]
macro_rules! driver {
    ($name:ident $arguments:tt) => {
        assert_eq!($crate::driver_code!($name $arguments), 0, stringify!($name))
    };
}

/// Makes the simulator fail the next `count` calls that have `name` in theirs.
pub fn fail_calls(name: &CStr, code: i32, count: usize) {
    // SAFETY: the simulator's function has this type, and a real driver has no such function.
    let fail =
        unsafe { DRIVER.get::<extern "C" fn(*const c_char, i32, usize)>("kvferry_simulator_fail") };
    fail.unwrap()(name.as_ptr(), code, count);
}

/// As the simulator defines it. Linking that crate would put a second driver in this program.
#[repr(C)]
pub struct Tally {
    pub calls: usize,
    pub failed: [u8; 64],
    pub work_after_death: usize,
    pub live: usize,
    pub direct_launches: usize,
}

/// # Panics
/// Unless the driver is the simulator.
pub fn tally() -> Tally {
    // SAFETY: the simulator's function has this type, and a real driver has no such function.
    unsafe { DRIVER.get::<extern "C" fn() -> Tally>("kvferry_simulator_tally").unwrap()() }
}

/// Runs `work` with the simulator finishing work before it is asked about, as an idle GPU soon does.
/// It tells `work` whether the driver is the simulator.
pub fn promptly<T>(work: impl FnOnce(bool) -> T) -> T {
    // SAFETY: the simulator's function has this type, and a real driver has no such function.
    let switch = unsafe { DRIVER.get::<extern "C" fn(bool)>("kvferry_simulator_be_prompt") }.ok();
    switch.iter().for_each(|switch| switch(true));
    let result = work(switch.is_some());
    switch.iter().for_each(|switch| switch(false));
    result
}

/// Whether kvferry should find peer access between GPU 0 and the tested one.
pub fn has_peer_access() -> bool {
    let mut can = 0i32;
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuDeviceCanAccessPeer(&raw mut can, crate::tested_gpu(), 0)) };
    can != 0 && std::env::var("KVFERRY_PEER_ACCESS").as_deref() != Ok("0")
}

pub fn current_context() -> usize {
    let mut context = 0usize;
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuCtxGetCurrent(&raw mut context)) };
    context
}

/// Runs `work` with the tested GPU's primary context current, as the CUDA runtime would have it.
pub fn in_context<T>(work: impl FnOnce() -> T) -> T {
    in_context_of(crate::tested_gpu(), work)
}

/// # Panics
/// If `work` leaves another context current.
pub fn in_context_of<T>(gpu: usize, work: impl FnOnce() -> T) -> T {
    let (mut context, mut popped) = (0usize, 0usize);
    // SAFETY: the pointer is to a local, and the context is retained.
    unsafe {
        driver!(cuDevicePrimaryCtxRetain(&raw mut context, gpu));
        driver!(cuCtxPushCurrent_v2(context));
    }
    let result = work();
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuCtxPopCurrent_v2(&raw mut popped)) };
    assert_eq!(popped, context);
    result
}

const CLOSED: u8 = 0;
const OPEN: u8 = 1;
const GAVE_UP: u8 = 2;

/// Holds a stream back until it is released.
pub struct Stall(Arc<AtomicU8>);

impl Stall {
    pub fn new(stream: &Stream) -> Self {
        unsafe extern "C" fn hold(state: *const AtomicU8) {
            // SAFETY: `new` gave up this reference for this one call.
            let (state, start) = (unsafe { Arc::from_raw(state) }, Instant::now());
            while state.load(Ordering::SeqCst) == CLOSED {
                if start.elapsed() > Duration::from_secs(20) {
                    state.store(GAVE_UP, Ordering::SeqCst);
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        let state = Arc::new(AtomicU8::new(CLOSED));
        let (hold, data) = (hold as *const (), Arc::into_raw(state.clone()));
        // SAFETY: the callback calls no CUDA function, and owns its data.
        in_context(|| unsafe { driver!(cuLaunchHostFunc(stream.as_raw(), hold, data)) });
        Self(state)
    }

    /// # Panics
    /// If something waited for the stream in the meantime.
    pub fn release(self) {
        assert_eq!(
            self.0.swap(OPEN, Ordering::SeqCst),
            CLOSED,
            "the host waited for a stalled stream"
        );
    }
}

/// A graph captured as PyTorch does it: in global mode, on the caller's own stream.
pub struct ForeignGraph(usize);

impl ForeignGraph {
    pub fn capture(stream: &Stream, record: impl FnOnce()) -> Self {
        Self::begin(stream);
        in_context(record);
        Self::end(stream)
    }

    pub fn begin(stream: &Stream) {
        // SAFETY: the stream is alive.
        in_context(|| unsafe { driver!(cuStreamBeginCapture_v2(stream.as_raw(), 0)) });
    }

    /// # Panics
    /// If something has spoiled the capture.
    pub fn end(stream: &Stream) -> Self {
        let (mut graph, mut executable) = (0usize, 0usize);
        // SAFETY: the stream is alive, and the pointers are to locals.
        in_context(|| unsafe {
            driver!(cuStreamEndCapture(stream.as_raw(), &raw mut graph));
            driver!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0));
            driver!(cuGraphDestroy(graph));
        });
        Self(executable)
    }

    /// # Safety
    /// The memory that was captured is still valid.
    pub unsafe fn replay(&self, stream: &Stream) {
        // SAFETY: the same contract.
        in_context(|| unsafe { driver!(cuGraphLaunch(self.0, stream.as_raw())) });
        stream.synchronize().unwrap();
    }
}

impl Drop for ForeignGraph {
    fn drop(&mut self) {
        // During another capture, only the relaxed mode may destroy a graph.
        let mut mode = 2u32;
        // SAFETY: this is its only owner, and the pointer is to a local.
        in_context(|| unsafe {
            driver!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
            driver!(cuGraphExecDestroy(self.0));
            driver!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
        });
    }
}
