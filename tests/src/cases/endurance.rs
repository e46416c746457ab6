//! Running out, letting go, and running long.

use kvferry::validate::Place;
use kvferry::{Device, DeviceOptions, Error, Options, Route, Shape, order};

use crate::support::pools::{Move, SMALL, pool};
use crate::support::raw::Stall;
use crate::support::via;

const THREADS: u64 = 8;
const TRANSFERS: u64 = 100_000;
const ROUTES: [Route; 3] = [Route::Kernel, Route::Staged, Route::CopyEngine];

pub fn dropping_everything_with_work_in_flight(device: &Device) {
    let (shape, stream) =
        (Shape { blocks: 1000, layers: 2, tokens: 1, heads: 1, ..SMALL }, device.stream().unwrap());
    let own = || {
        Device::open_with(
            crate::tested_gpu(),
            &DeviceOptions::new().portable_kernels(device.kernel_build() == Some("sm_80")),
        )
        .unwrap()
    };
    let [src, dst] = [(Place::Device, order::VLLM_NHD), (Place::Pinned, order::UNIVERSAL)]
        .map(|(place, order)| pool(&own(), place, shape, order));
    for (route, count) in [(Route::Kernel, 1000), (Route::Staged, 1000), (Route::CopyEngine, 8)] {
        let [from, to] = [7, 1].map(|step| Vec::from_iter((0..count).map(|id| id * step % 1000)));
        let moved = Move::blocks(&src, &dst, &from, &to);
        let work = || {
            let (plan, stall) = (moved.transfer().plan(&via(route))?, Stall::new(&stream));
            // SAFETY: the specimens outlive the wait below. The plan holds the last handles to its pools.
            unsafe { plan.enqueue(&stream) }?;
            drop(plan);
            stall.release();
            device.release_scratch().and(stream.synchronize())
        };
        moved.trial().verify(work).unwrap();
    }
}

pub fn work_goes_on_after_memory_has_run_out(device: &Device) {
    let [src, dst] =
        [Place::Device, Place::Pinned].map(|place| pool(device, place, SMALL, order::VLLM_NHD));
    let moved = Move::blocks(&src, &dst, &[3, 1], &[0, 5]);
    let is_out_of_memory = |error: Error| matches!(error, Error::Driver { code: 2, .. });
    device.release_scratch().unwrap();

    let mut hoard = Vec::new();
    for bytes in [8 << 30, 256 << 20, 8 << 20] {
        assert!(is_out_of_memory(
            std::iter::repeat_with(|| device.alloc(bytes))
                .find_map(|result| result.map(|buffer| hoard.push(buffer)).err())
                .unwrap()
        ));
    }
    assert!(is_out_of_memory(device.reserve_staging(&Options::new()).unwrap_err()));
    moved.trial().verify(|| moved.transfer().plan(&Options::new())?.run()).unwrap();
    drop(hoard);
    // Pinning all of the host's memory would end other processes, so this asks for more than exists.
    assert!(is_out_of_memory(device.alloc_pinned(1 << 50).unwrap_err()));

    for route in ROUTES {
        moved.trial().verify(|| moved.transfer().plan(&via(route))?.run()).unwrap();
    }
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
}

/// Memory use is taken after a fifth of the transfers, and again at the end.
pub fn soak(device: &Device) {
    let places =
        [[Place::Device, Place::Pinned], [Place::Pinned, Place::Device], [Place::Device; 2]];
    let orders = [order::VLLM_NHD, order::UNIVERSAL, order::VLLM_HND];
    let pools = Vec::from_iter((0..THREADS as usize).map(|thread| {
        [0, 1]
            .map(|side| pool(device, places[thread % 3][side], SMALL, orders[(thread + side) % 3]))
    }));
    let phase = |transfers: u64| {
        std::thread::scope(|scope| {
            for (thread, [src, dst]) in pools.iter().enumerate() {
                scope.spawn(move || {
                    let (mut rng, mut blocks) = (
                        fastrand::Rng::with_seed(transfers + thread as u64),
                        Vec::from_iter(0..SMALL.blocks as i64),
                    );
                    for _ in 0..transfers / THREADS {
                        rng.shuffle(&mut blocks);
                        let from = Vec::from_iter(
                            (0..rng.usize(1..4)).map(|_| rng.i64(0..SMALL.blocks as i64)),
                        );
                        let moved = Move::blocks(src, dst, &from, &blocks[..from.len()]);
                        let is_staged = thread % 3 != 2 && rng.u8(..8) == 0;
                        let options = if is_staged { via(Route::Staged) } else { Options::new() };
                        moved.trial().verify(|| moved.transfer().plan(&options)?.run()).unwrap();
                    }
                });
            }
        });
        (device.free_bytes().unwrap(), resident_bytes())
    };
    let (before, after) = (phase(TRANSFERS / 5), phase(TRANSFERS / 5 * 4));
    println!("free on the device and resident on the host: {before:?}, then {after:?}");
    assert!(before.0 <= after.0 + (4 << 20) && after.1 <= before.1 + (16 << 20));
}
