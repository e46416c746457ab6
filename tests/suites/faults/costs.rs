//! What a transfer asks of the driver, which only the simulator can count.

use kvferry::{Codec, Element, Ids, Options, Plan, Pool, Route, Shape, order, permute, transfer};
use kvferry_tests::support::pools::{SMALL, pool};
use kvferry_tests::support::raw::{in_context, promptly, tally};
use kvferry_tests::support::{Arena, Place, upload, via};

use crate::device;

pub fn a_small_transfer_makes_few_calls() {
    let device = device();
    let specimens =
        [Place::Device, Place::Pinned].map(|place| pool(&device, place, SMALL, order::VLLM_NHD));
    let ([gpu, host], stream) =
        (specimens.each_ref().map(|each| each.pool().unwrap()), device.stream().unwrap());
    let plan =
        || transfer(&gpu, &host, [7, 3, 4], [0, 5, 1]).plan(&Options::new()).unwrap().timed();
    // SAFETY: the stream is waited for below.
    let run = |plan: &Plan| drop(unsafe { plan.submit(&stream, &[], Some(Box::new(()))) }.unwrap());
    let most_calls = |work: &dyn Fn()| {
        let count = |_| {
            let before = tally().calls;
            work();
            tally().calls - before
        };
        // The first runs make a graph and some events.
        promptly(|_| in_context(|| (0..40).map(count).skip(20).max().unwrap()))
    };
    let kept = plan();
    // A run asks for the context and the capture state, records two events, updates and launches its
    // graph, and now and then takes three calls to find earlier runs finished. Planning probes the host's pool.
    let calls = [most_calls(&|| run(&kept)), most_calls(&|| run(&plan()))];
    assert!(calls[0] <= 9 && calls[1] <= 11, "{calls:?}");
    stream.synchronize().unwrap();
}

/// A kernel that is launched directly on a second stream slows every graph in the process.
pub fn no_transfer_launches_a_kernel_directly() {
    let (device, shape) =
        (device(), Shape { blocks: 900, layers: 2, tokens: 16, heads: 1, dim: 8, ..SMALL });
    let specimens = [
        (Place::Device, order::VLLM_NHD),
        (Place::Device, order::VLLM_NHD),
        (Place::Pinned, order::OPERATIONAL),
        (Place::Pageable, order::SGLANG_LAYER_FIRST),
    ];
    let specimens = specimens.map(|(place, order)| pool(&device, place, shape, order));
    let [gpu, other, pinned, pageable] = specimens.each_ref().map(|each| each.pool().unwrap());
    let stored = Arena::new(&device, Place::Pinned, 8 << 20);
    let packed = Pool::packed(&gpu, Codec::Int8, Element::Bf16, 900, stored.memory()).unwrap();
    // So many ids need an upload of their own.
    let ids = Vec::from_iter((0..900).map(|id| id * 7 % 900));
    let (table, streams) =
        (upload(&device, &ids), [device.stream().unwrap(), device.legacy_stream().unwrap()]);
    let mut transfers = vec![
        transfer(&gpu, &gpu, &ids, 0..900).in_place(),
        transfer(&gpu, &other, Ids::on_device_i32(&table), 0..900),
        permute(&gpu, &other),
    ];
    for host in [&other, &pinned, &pageable, &packed] {
        transfers.extend([
            transfer(&gpu, host, 0..900, &ids),
            transfer(host, &gpu, &ids, 0..900).by_layer(),
        ]);
    }
    let mut taken = Vec::new();
    for route in [Route::Auto, Route::Kernel, Route::CopyEngine, Route::Staged] {
        for plan in transfers.iter().filter_map(|transfer| transfer.clone().plan(&via(route)).ok())
        {
            streams
                .iter()
                .for_each(|stream| drop(stream.scope(|scope| scope.submit(&plan)).unwrap()));
            assert_eq!(tally().direct_launches, 0, "{plan}");
            taken.push(route);
        }
    }
    taken.dedup();
    assert_eq!(taken.len(), 4);
    permute(&gpu, &other).plan(&via(Route::Loop)).unwrap().run().unwrap();
    assert_ne!(tally().direct_launches, 0, "a route that names the driver's call makes that call");
}
