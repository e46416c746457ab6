//! The C API's pools and transfers, on the CPU. No call may panic, or write outside its part.

#![no_main]

use std::ffi::{CString, c_char};
use std::ptr::{null, null_mut};

use kvferry::Shape;
use kvferry_c as _;
use kvferry_tests::fuzzing::Choices;

const PANICKED: i32 = 999;
const PARTS: usize = 16;
const PART_BYTES: usize = 4096;
const STEP: usize = PART_BYTES + 64;

#[repr(C)]
struct Options {
    size: usize,
    route: *const c_char,
    max_sms: u32,
    ranges: [*const [usize; 2]; 4],
}

unsafe extern "C" {
    fn kvferry_pool_create(
        device: i32,
        shape: *const [usize; 7],
        order: *const c_char,
        strides: *const isize,
        stride_count: usize,
        parts: *const *mut u8,
        part_count: usize,
        part_bytes: usize,
        pool: *mut usize,
    ) -> i32;
    fn kvferry_pool_destroy(pool: usize);
    fn kvferry_transfer(
        src: usize,
        dst: usize,
        from: *const i64,
        to: *const i64,
        count: usize,
        options: *const Options,
        stream: usize,
    ) -> i32;
    fn kvferry_transfer_tokens(
        src: usize,
        dst: usize,
        from: *const i64,
        to: *const i64,
        count: usize,
        options: *const Options,
        stream: usize,
    ) -> i32;
}

/// A pool over `arena`, or 0. Its parts may be null, or lie on top of each other.
fn pool(choices: &mut Choices, shape: Shape, arena: *mut u8) -> usize {
    let Shape { blocks, layers, kv, tokens, heads, dim, element_bytes } = shape;
    let (extents, (order, strides)) =
        ([blocks, layers, kv, tokens, heads, dim, element_bytes], choices.order());
    let part = |index| match choices.below(64) {
        63 => null_mut(),
        62 => arena,
        _ => arena.wrapping_add(index * STEP),
    };
    let parts = Vec::from_iter((0..PARTS).map(part));
    let (first, count) =
        strides.as_ref().map_or((null(), 0), |strides| (strides.as_ptr(), strides.len()));
    let (order, mut pool) = (CString::new(order).unwrap(), 0);
    for used in 0..=PARTS {
        // SAFETY: the arrays have these lengths, and each part that is not null has its bytes.
        match unsafe {
            kvferry_pool_create(
                -1,
                &extents,
                order.as_ptr(),
                first,
                count,
                parts.as_ptr(),
                used,
                PART_BYTES,
                &mut pool,
            )
        } {
            0 => break,
            code => assert_ne!(code, PANICKED),
        }
    }
    pool
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (choices, mut arenas) =
        (&mut Choices(bytes), [1u8, 2].map(|value| vec![value; PARTS * STEP]));
    let (shape, starts) = (choices.shape(), arenas.each_mut().map(|arena| arena.as_mut_ptr()));
    let (other, into) = (
        if choices.below(4) == 3 { choices.shape() } else { shape },
        usize::from(choices.below(8) < 7),
    );
    let [src, dst] = [pool(choices, shape, starts[0]), pool(choices, other, starts[into])];
    let count = choices.below(5);
    let ([from, to], spans) = (
        [(); 2].map(|()| choices.ids(count, 4)),
        [(); 4].map(|()| [choices.size(3).wrapping_sub(1), choices.size(3)]),
    );
    let options = Options {
        size: if choices.below(16) == 15 { choices.size(99) } else { size_of::<Options>() },
        route: choices.pick(&[
            null(),
            c"cpu".as_ptr(),
            c"auto".as_ptr(),
            c"kernel".as_ptr(),
            c"\xFF".as_ptr(),
        ]),
        max_sms: choices.size(4) as u32,
        ranges: spans
            .each_ref()
            .map(|span| if choices.below(4) == 3 { span as *const _ } else { null() }),
    };
    let transfer = choices.pick(&[kvferry_transfer, kvferry_transfer_tokens]);
    // SAFETY: the pools are alive or null, and both lists have `count` ids.
    let code = unsafe {
        let code = transfer(src, dst, from.as_ptr(), to.as_ptr(), count, &options, 0);
        [src, dst].into_iter().for_each(|pool| kvferry_pool_destroy(pool));
        code
    };
    assert_ne!(code, PANICKED);
    let untouched = if code == 0 { PART_BYTES } else { 0 };
    assert!(arenas[1].chunks(STEP).all(|part| part[untouched..].iter().all(|&byte| byte == 2)));
});
