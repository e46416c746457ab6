//! The exported driver functions. Each trusts its pointers as the real one does.

use std::cell::RefCell;
use std::sync::Mutex;

use crate::faults;
use crate::streams::{Handle, Machine};

type Outcome = Result<(), i32>;

const INVALID_VALUE: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
const INVALID_CONTEXT: i32 = 201;
const NOT_FOUND: i32 = 500;
const CAPTURE_UNSUPPORTED: i32 = 900;

static MACHINE: Mutex<Machine> = Mutex::new(Machine::new());

thread_local! {
    static CONTEXTS: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

fn require(condition: bool, code: i32) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

fn code_of(name: &str, call: impl FnOnce() -> Outcome) -> i32 {
    faults::intercept(name, || call().err().unwrap_or(0))
}

#[unsafe(no_mangle)]
extern "C" fn kvferry_simulator_tally() -> faults::Tally {
    faults::Tally { live: MACHINE.lock().expect("a panic here aborts").live(), ..faults::tally() }
}

/// The machine, for a call that needs a current context.
fn machine() -> Result<std::sync::MutexGuard<'static, Machine>, i32> {
    require(CONTEXTS.with_borrow(|stack| !stack.is_empty()), INVALID_CONTEXT)?;
    Ok(MACHINE.lock().expect("a panic here aborts"))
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

mod device;
mod launch;
mod memory;
mod streams;
mod tensor_maps;
