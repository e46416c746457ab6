//! The exported driver functions. Each trusts its pointers as the real one does.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::codes::{INVALID_CONTEXT, Outcome};
use crate::faults;
use crate::machine::Machine;

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);

thread_local! {
    /// The GPUs of the contexts that the thread has pushed.
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn current_gpu() -> Outcome<usize> {
    CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)
}

/// The machine, for a call that needs a current context.
fn machine() -> Outcome<MutexGuard<'static, Machine>> {
    let mut machine = MACHINE.lock().expect("a panic here aborts");
    machine.gpu = current_gpu()?;
    Ok(machine)
}

/// The same, for a call that a capture under way may forbid.
fn machine_outside_capture() -> Outcome<MutexGuard<'static, Machine>> {
    let mut machine = machine()?;
    machine.check_capture_mode().map(|()| machine)
}

/// # Safety
/// `text` is a C string.
unsafe fn read(text: *const c_char) -> String {
    // SAFETY: the same contract.
    unsafe { CStr::from_ptr(text) }.to_str().expect("it is ASCII").to_owned()
}

fn code_of(name: &str, call: impl FnOnce() -> Outcome) -> i32 {
    faults::intercept(name, || call().err().unwrap_or(0))
}

#[unsafe(no_mangle)]
extern "C" fn kvferry_simulator_tally() -> faults::Tally {
    let machine = MACHINE.lock().expect("a panic here aborts");
    faults::Tally {
        live: machine.live(),
        direct_launches: machine.direct_launches,
        ..faults::faults().tally
    }
}

#[unsafe(no_mangle)]
extern "C" fn kvferry_simulator_be_prompt(is_prompt: bool) {
    MACHINE.lock().expect("a panic here aborts").is_prompt = is_prompt;
}

/// Fails the next `count` calls that have the C string `name` in theirs.
#[unsafe(no_mangle)]
unsafe extern "C" fn kvferry_simulator_fail(name: *const c_char, code: i32, count: usize) {
    // SAFETY: the caller passes a C string.
    faults::faults().by_name = (unsafe { read(name) }, code, count);
}

/// Exports functions whose bodies may fail with `?`.
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            super::code_of(stringify!($name), move || {
                $body;
                Ok(())
            })
        }
    )*};
}

mod copy;
mod device;
mod launch;
mod memory;
mod streams;
mod tensor_maps;
