//! Kinds and amounts of memory.

use kvferry::validate::{compare, fill};
use kvferry::{Device, Error, Ids, Layout, Memory, Options, Pool, Route, Shape, order, transfer};

use crate::driver;
use crate::support::pools::{Move, pool};
use crate::support::raw::{self, Stall};
use crate::support::{Arena, Place, assert_refused, routes, scattered, upload, via};

pub fn buffers_start_zeroed(device: &Device) {
    drop(Arena::new(device, Place::Device, 5000));
    drop(Arena::new(device, Place::Pinned, 5000));
    assert_eq!(device.read(&device.alloc(5000).unwrap()).unwrap(), [0; 5000]);
    assert_eq!(*device.alloc_pinned(5000).unwrap(), [0; 5000]);
    assert_eq!(*device.register(vec![7; 5000]).unwrap(), [7; 5000]);
}

pub fn pageable_memory(device: &Device) {
    let [src, dst] = [Place::Pageable, Place::Device].map(|place| Arena::new(device, place, 4096));
    let plan = device.plan_copy([(src.memory(), dst.memory())], &Options::new()).unwrap();
    assert_eq!((plan.route(), plan.run()), (Route::CopyEngine, Ok(Route::Loop)));
    dst.assert_holds(&src.initial, &plan);
}

pub fn two_registrations(device: &Device) {
    let mut backing = vec![0u8; 4 * 4096];
    let skip = backing.as_ptr().align_offset(4096);
    let pages = &mut backing[skip..][..3 * 4096];
    fill(pages, 1);
    let (original, host) = (pages.to_vec(), Memory::new_mut(pages));
    // SAFETY: the pages outlive the registrations, through which they are never read.
    let _locked =
        [0, 4096].map(|at| unsafe { device.register_raw(host.as_ptr().add(at), 4096) }.unwrap());

    // The second range runs on from a registration into pageable memory.
    for (start, place) in [(2048, Place::Registered), (6000, Place::Pageable)] {
        let (window, other) =
            (host.slice(start..start + 4096).unwrap(), Arena::new(device, Place::Device, 4096));
        let registered = routes(device, [Place::Registered, Place::Device]);
        for route in routes(device, [place, Place::Device])
            .into_iter()
            .filter(|route| registered.contains(route))
        {
            other.reset();
            device.plan_copy([(other.memory(), window)], &via(route)).unwrap().run().unwrap();
            let expected = [&original[..start], &other.initial, &original[start + 4096..]].concat();
            compare(&device.read(host).unwrap(), &expected).unwrap();

            device.write(host, &original).unwrap();
            device.plan_copy([(window, other.memory())], &via(route)).unwrap().run().unwrap();
            other.assert_holds(&original[start..][..4096], route);
        }
    }
}

pub fn offsets_past_4_gib(device: &Device) {
    const BLOCK: usize = 32_768;
    let pool = device.alloc((1 << 32) + BLOCK).unwrap();
    let block = |id: usize| pool.memory().slice(id * BLOCK..(id + 1) * BLOCK).unwrap();
    for route in routes(device, [Place::Device; 2]) {
        let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, 2 * BLOCK));
        let pairs = [(src.at(0, BLOCK), block(65_536)), (src.at(BLOCK, BLOCK), block(131_072))];
        device.plan_copy(pairs, &via(route)).unwrap().run().unwrap();
        compare(&device.read(block(131_072)).unwrap(), &src.initial[BLOCK..]).unwrap();
        let pairs = [(block(65_536), dst.at(0, BLOCK)), (block(131_072), dst.at(BLOCK, BLOCK))];
        device.plan_copy(pairs, &via(route)).unwrap().run().unwrap();
        dst.assert_holds(&src.initial, route);
        compare(&device.read(block(0)).unwrap(), &[0; BLOCK]).unwrap();
    }
}

pub fn running_out_of_memory(device: &Device) {
    let error = device.alloc(1 << 50).unwrap_err();
    assert!(matches!(error, Error::Driver { call: "cuMemAlloc", code: 2, .. }), "{error}");
    pageable_memory(device);
}

pub fn scratch_is_bounded(device: &Device) {
    // Each plan has 1 MiB of tables, and eight are in flight at a time.
    let (pieces, room) = scattered(1 << 16, 16);
    let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, room));
    let (stream, pairs) = (device.stream().unwrap(), src.pairs(&dst, &pieces));
    device.plan_copy(pairs.clone(), &Options::new()).unwrap().run().unwrap();
    device.release_scratch().unwrap();
    let before = device.free_bytes().unwrap();
    let plan = || device.plan_copy(pairs.clone(), &Options::new());
    for _ in 0..6 {
        stream.scope(|scope| (0..8).try_for_each(|_| scope.enqueue(&plan()?).map(drop))).unwrap();
    }
    let held = before.saturating_sub(device.free_bytes().unwrap());
    assert!(held <= 12 << 20, "{held} bytes of scratch");
    dst.assert_received(&src, &pieces, "after many plans");
}

pub fn a_pool_is_used_as_it_now_is(device: &Device) {
    const HALF: usize = 8192;
    let mut backing = vec![0u8; 2 * HALF + 4096];
    let skip = backing.as_ptr().align_offset(4096);
    let (host, gpu) = (
        Memory::new_mut(&mut backing[skip..][..2 * HALF]),
        Arena::new(device, Place::Device, 2 * HALF),
    );
    let layout = Layout::new(Shape::mla(4, 1, 1, HALF / 2), "block dim").unwrap();
    let [src, dst] =
        [gpu.memory(), host].map(|memory| Pool::new(device, layout.clone(), [memory]).unwrap());
    let ids = upload(device, &[0i32, 1, 2, 3]);
    let check = |takes_ids_on_the_device: bool| {
        let on_device = transfer(&src, &dst, Ids::on_device_i32(&ids), 0..4).plan(&Options::new());
        assert_eq!(on_device.is_ok(), takes_ids_on_the_device, "{on_device:?}");
        for plan in on_device
            .into_iter()
            .chain([transfer(&src, &dst, 0..4, 0..4).plan(&via(Route::CopyEngine)).unwrap()])
        {
            device.write(host, &[0; 2 * HALF]).and_then(|()| plan.run()).unwrap();
            compare(&device.read(host).unwrap(), &gpu.initial).unwrap();
        }
    };
    // SAFETY: the pages outlive the registrations, through which they are never read.
    let register =
        |start, len| unsafe { device.register_raw(host.as_ptr().add(start), len) }.unwrap();
    check(false);
    let first = register(0, HALF);
    check(false);
    let second = register(HALF, HALF);
    check(true);
    drop((first, second));
    check(false);
    let _whole = register(0, 2 * HALF);
    check(true);
}

/// Each rank of an engine may register only its own part of each row of a shared mapping.
pub fn pinned_in_strips(device: &Device) {
    const STRIP: usize = 8192;
    const ROWS: usize = 5;
    let mut backing = vec![0u8; 2 * STRIP * ROWS + 4096];
    let skip = backing.as_ptr().align_offset(4096);
    let host = Memory::new_mut(&mut backing[skip + STRIP..]);
    let (gpu, shape) =
        (Arena::new(device, Place::Device, STRIP * ROWS), Shape::mla(ROWS, 1, 1, STRIP));
    let src = Pool::new(device, Layout::new(shape, "block dim").unwrap(), [gpu.memory()]).unwrap();
    let rows = Layout::strided(shape, "block dim", &[2 * STRIP as isize, 1]).unwrap();
    // SAFETY: the pages outlive the registrations, through which they are never read.
    let register =
        |row| unsafe { device.register_raw(host.as_ptr().add(2 * STRIP * row), STRIP) }.unwrap();
    let mut strips = Vec::from_iter((0..ROWS).map(register));
    let (dst, stream) = (Pool::new(device, rows, [host]).unwrap(), device.stream().unwrap());
    for route in [Route::Auto, Route::Kernel, Route::CopyEngine, Route::Staged] {
        let plan = transfer(&src, &dst, 0..ROWS, 0..ROWS).plan(&via(route)).unwrap();
        assert!(plan.to_string().contains("to pinned memory"), "{plan}");
        // The first run may allocate, which waits for the stream.
        plan.run().and_then(|_| Device::cpu().write(host, &vec![0; host.len()])).unwrap();
        let without_waiting = |scope: &kvferry::Scope<'_, '_>| {
            let stall = Stall::new(&stream);
            // SAFETY: the scope waits for the stream.
            unsafe { plan.enqueue(scope.stream()) }.map(|_| stall.release())
        };
        stream.scope(without_waiting).unwrap();
        let found = Device::cpu().read(host).unwrap();
        for (row, expected) in found.chunks(2 * STRIP).zip(gpu.initial.chunks(STRIP)) {
            compare(&row[..STRIP], expected).unwrap();
            assert!(row[STRIP..].iter().all(|&byte| byte == 0));
        }
    }
    strips.remove(3);
    assert_refused(transfer(&src, &dst, [0], [0]).plan(&via(Route::Kernel)), "pageable");
}

pub fn running_out_of_memory_for_staging(device: &Device) {
    let shape =
        Shape { blocks: 3, layers: 32, kv: 2, tokens: 16, heads: 1, dim: 512, element_bytes: 8 };
    let [gpu, pinned] = [(Place::Device, order::VLLM_NHD), (Place::Pinned, order::OPERATIONAL)]
        .map(|(place, order)| pool(device, place, shape, order));
    let offload = Move::blocks(&gpu, &pinned, &[2, 0], &[0, 2]);
    let check = |route, expected| {
        let plan = offload.transfer().plan(&via(route)).unwrap();
        assert_eq!(
            (plan.route(), offload.trial().verify(|| plan.run())),
            (Route::Staged, Ok(expected))
        );
    };
    let with_64_mib_free = |work: &dyn Fn()| {
        let (mut hog, bytes) = (0u64, device.free_bytes().unwrap() - (64 << 20));
        // SAFETY: the pointer is to a local, and the memory is freed once.
        unsafe {
            raw::in_context(|| driver!(cuMemAlloc_v2(&raw mut hog, bytes)));
            work();
            raw::in_context(|| driver!(cuMemFree_v2(hog)));
        }
    };
    device.load_kernels().and_then(|()| device.release_scratch()).unwrap();
    with_64_mib_free(&|| {
        assert_refused(device.reserve_staging(&Options::new()), "cuMemAlloc");
        check(Route::Auto, Route::Kernel);
        check(Route::Staged, Route::Staged);
    });
    device.reserve_staging(&Options::new()).unwrap();
    with_64_mib_free(&|| check(Route::Auto, Route::Staged));
}
