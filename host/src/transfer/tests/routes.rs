//! Which route is picked, and which are refused.

use crate::exec::staged::Stages;
use crate::fixtures::{AMPERE, HOPPER, KIB, MIB, assert_refused};
use crate::transfer::route::{self, Choice, DmaCost, Moment, Traffic};
use crate::types::launch::Hardware;
use crate::types::memory_kind::MemoryKinds;
use crate::{Options, Result, Route};

/// The runs and the 2D copies of some work.
type Calls = (u64, Option<u64>);

fn traffic(kinds: [MemoryKinds; 2], bytes: u64, direct: Calls, staged: Option<Calls>) -> Traffic {
    let cost = |(runs, rectangles)| DmaCost { bytes, runs, rectangles, step_bytes: 1 };
    let staged = |_| staged.map(cost).ok_or("it cannot be staged");
    Traffic::new(kinds, cost(direct)).with_staging(&Options::new(), Some(HOPPER), staged)
}

fn choose(options: &Options, traffic: &Traffic, hardware: Option<Hardware>) -> Result<Choice> {
    route::choose(options, traffic, hardware, Moment::default())
}

fn pick(traffic: &Traffic, hardware: Hardware) -> Route {
    choose(&Options::new(), traffic, Some(hardware)).unwrap().route
}

/// Each case lies far from every threshold, so that tuning one leaves it alone.
#[test]
fn auto_takes_the_plainly_best_route() {
    use Route::{CopyEngine, Kernel, Staged};
    let (pinned, pageable) = (MemoryKinds::PINNED, MemoryKinds::PAGEABLE);
    let dma = |runs, rectangles| Some((runs, rectangles));
    for (case, host, bytes, runs, rectangles, staged, expected) in [
        ("a few bytes", pinned, 4 * KIB, 1, Some(1), None, Kernel),
        ("one long run", pinned, 64 * MIB, 1, Some(1), None, CopyEngine),
        ("very long runs", pinned, 256 * MIB, 16, None, None, CopyEngine),
        ("one rectangle", pinned, 64 * MIB, 16 * KIB, Some(1), None, CopyEngine),
        ("short on both sides", pinned, 64 * MIB, 16 * KIB, None, dma(16 * KIB, None), Kernel),
        ("long on the host", pinned, 256 * MIB, 64 * KIB, None, dma(16, None), Staged),
        ("long on a pageable host", pageable, MIB, 4 * KIB, None, dma(4, None), Staged),
        ("many short pageable runs", pageable, MIB, 400, None, dma(400, None), Staged),
        ("a few pageable runs", pageable, MIB, 4, None, dma(4, None), CopyEngine),
        (
            "more rectangles than the driver queues",
            pinned,
            64 * KIB * MIB,
            4 * MIB,
            Some(4 * KIB),
            None,
            Kernel,
        ),
        ("pageable and very long", pageable, 256 * MIB, 8, None, dma(1, Some(1)), CopyEngine),
    ] {
        for kinds in [[host, MemoryKinds::DEVICE], [MemoryKinds::DEVICE, host]] {
            let traffic = traffic(kinds, bytes, (runs, rectangles), staged);
            assert_eq!([HOPPER, AMPERE].map(|gpu| pick(&traffic, gpu)), [expected; 2], "{case}");
        }
    }
}

#[test]
fn auto_picks_only_what_could_be_asked_for_and_counts_on_no_batch_that_it_cannot_use() {
    let wsl = Hardware { takes_host_pointers: false, ..HOPPER };
    let registered = MemoryKinds::PINNED.and(MemoryKinds::TWO_ADDRESSES);
    for host in [registered, MemoryKinds::PAGEABLE] {
        for (bytes, runs) in (8..32).flat_map(|size| (0..size).map(move |n| (1 << size, 1 << n))) {
            for rectangles in [None, Some(1), Some(runs)] {
                for staged in [None, Some(1), Some(runs)] {
                    let staged = staged.map(|runs| (runs, None));
                    let kinds = [host, MemoryKinds::DEVICE];
                    let traffic = traffic(kinds, bytes, (runs, rectangles), staged);
                    let named = Options::new().route(pick(&traffic, HOPPER));
                    assert!(choose(&named, &traffic, Some(HOPPER)).is_ok(), "{traffic:?}");
                    let like = Hardware { has_batch_copy: host != registered, ..HOPPER };
                    assert_eq!(pick(&traffic, wsl), pick(&traffic, like), "{traffic:?}");
                }
            }
        }
    }
}

#[test]
fn a_transfer_by_layer_is_staged_several_layers_at_a_time_where_that_lengthens_its_runs() {
    const LAYERS: u64 = 80;
    let stages = |blocks: u64, lengthens: bool, moment| {
        let bytes = blocks * LAYERS * 16 * KIB;
        let direct = DmaCost { bytes, runs: bytes / 256, ..DmaCost::default() };
        let traffic = Traffic {
            layers: Some(80),
            ..Traffic::new([MemoryKinds::PINNED, MemoryKinds::DEVICE], direct)
        };
        let traffic = traffic.with_staging(&Options::new(), Some(HOPPER), |staging| {
            let joined = if lengthens { staging.stages.layers_each as u64 } else { 1 };
            Ok(DmaCost { runs: blocks * LAYERS / joined, ..direct })
        });
        let choice = route::choose(&Options::new(), &traffic, Some(HOPPER), moment).unwrap();
        assert_eq!(
            choice.route,
            if choice.staging.is_some() { Route::Staged } else { Route::Kernel }
        );
        choice.staging.map(|staging| staging.stages)
    };
    let whole = Moment::default();
    let Stages { first_layer, layers_each } = stages(1024, true, whole).unwrap();
    assert!((4..16).contains(&layers_each) && (1..=layers_each).contains(&first_layer));
    assert!((80 - first_layer).is_multiple_of(layers_each));
    assert_eq!([stages(1024, false, whole), stages(4, true, whole)], [None; 2]);
    for moment in [Moment { is_one_layer: true, ..whole }, Moment { lacks_buffers: true, ..whole }]
    {
        assert_eq!(stages(1024, true, moment), None);
    }
}

#[test]
fn a_named_route_is_refused_only_for_a_reason() {
    let kinds = [MemoryKinds::PINNED, MemoryKinds::PINNED];
    let ask = |route, runs, hardware| {
        let traffic = traffic(kinds, 64 * runs, (runs, None), None);
        choose(&Options::new().route(route), &traffic, hardware)
    };
    assert_refused(ask(Route::Loop, 2, None), "the device is the CPU");
    assert_refused(ask(Route::Batch, 2, Some(AMPERE)), "CUDA 12.8");
    assert_refused(ask(Route::Pitched, 2, Some(HOPPER)), "not rows");
    assert!(ask(Route::Pitched, 1, Some(HOPPER)).is_ok());
    assert_eq!(ask(Route::Auto, 0, Some(HOPPER)).unwrap().reason, "there is nothing to move");
}

#[test]
fn a_staging_buffer_is_an_aligned_quarter() {
    let buffer = |bytes| Options::new().staging_bytes(bytes).staging_buffer_bytes();
    assert_eq!([1024, 4095, 4096].map(buffer), [256, 768, 1024]);
    assert_eq!(Options::new().staging_buffer_bytes(), buffer(256 << 20));
}

#[test]
fn routes_parse_as_they_print() {
    for route in [
        Route::Auto,
        Route::Kernel,
        Route::CopyEngine,
        Route::BatchOrLoop,
        Route::Staged,
        Route::Cpu,
    ] {
        assert_eq!(route.to_string().parse(), Ok(route));
    }
    assert!("fast".parse::<Route>().is_err());
}

#[test]
fn one_layer_of_many_short_rows_takes_a_kernel() {
    let route = |blocks: u64| {
        let bytes = blocks * 80 * 16 * KIB;
        let direct = DmaCost { bytes, runs: bytes / 256, ..DmaCost::default() };
        let rows = DmaCost { runs: blocks * 80, rectangles: Some(80), ..direct };
        let kinds = [MemoryKinds::PINNED, MemoryKinds::DEVICE];
        let traffic = Traffic { layers: Some(80), ..Traffic::new(kinds, direct) };
        let traffic = traffic.with_staging(&Options::new(), Some(HOPPER), |_| Ok(rows));
        let moment = Moment { is_one_layer: true, ..Moment::default() };
        route::choose(&Options::new(), &traffic, Some(HOPPER), moment).unwrap().route
    };
    assert_eq!([256, 1024].map(route), [Route::Staged, Route::Kernel]);
}
