//! The `kvferry_*` functions.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};

use kvferry::{Device, Memory};
use kvferry_tests::support::raw::{has_peer_access, in_context_of};
use kvferry_tests::support::{Arena, Piece, Place, upload};

use crate::library::{Address, Library, RawStream};

/// Four blocks of two tokens, each with two heads of 8 bytes.
const SHAPE: [usize; 7] = [4, 1, 1, 2, 2, 4, 2];
const BYTES: usize = 128;

type Create = unsafe extern "C" fn(
    i32,
    *const [usize; 7],
    *const c_char,
    *const isize,
    usize,
    *const *mut u8,
    usize,
    usize,
    *mut Address,
) -> i32;
type Move = unsafe extern "C" fn(
    Address,
    Address,
    *const i64,
    *const i64,
    usize,
    *const Options,
    RawStream,
) -> i32;

#[repr(C)]
struct Options {
    size: usize,
    route: *const c_char,
    max_sms: u32,
    ranges: [*const [usize; 2]; 4],
    padding_id: *const i64,
    layer_events: *const RawStream,
    layer_event_count: usize,
    in_place: u32,
    ids_on_device: [u32; 2],
}

const DEFAULTS: Options = Options {
    size: size_of::<Options>(),
    route: null(),
    max_sms: 0,
    ranges: [null(); 4],
    padding_id: null(),
    layer_events: null(),
    layer_event_count: 0,
    in_place: 0,
    ids_on_device: [0; 2],
};

struct Pool<'a>(&'a Library, Address);

impl<'a> Pool<'a> {
    fn new(
        library: &'a Library,
        device: i32,
        order: &CStr,
        strides: &[isize],
        memory: Memory<'a>,
    ) -> Result<Self, i32> {
        let (mut pool, part) = (0, memory.as_ptr());
        let first_stride = if strides.is_empty() { null() } else { strides.as_ptr() };
        // SAFETY: the arrays have these lengths, and the pool borrows the memory.
        let code = unsafe {
            let create = library.function::<Create>("kvferry_pool_create");
            create(
                device,
                &SHAPE,
                order.as_ptr(),
                first_stride,
                strides.len(),
                &part,
                1,
                memory.len(),
                &mut pool,
            )
        };
        if code == 0 { Ok(Self(library, pool)) } else { Err(code) }
    }

    /// On the legacy stream, for which the caller waits.
    fn send(
        &self,
        function: &str,
        dst: &Self,
        [from, to]: [&[i64]; 2],
        options: *const Options,
    ) -> i32 {
        // SAFETY: the pools are alive or null, and the lists have one length.
        unsafe {
            self.0.function::<Move>(function)(
                self.1,
                dst.1,
                from.as_ptr(),
                to.as_ptr(),
                from.len(),
                options,
                null_mut(),
            )
        }
    }
}

impl Drop for Pool<'_> {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { self.0.function::<unsafe extern "C" fn(Address)>("kvferry_pool_destroy")(self.1) }
    }
}

pub fn transfers(library: &Library, device: &Device) {
    let (ordinal, places, route) = match device.info() {
        Some(info) => (info.ordinal as i32, [Place::Device, Place::Pinned], c"kernel"),
        None => (-1, [Place::Pageable; 2], c"cpu"),
    };
    let [from, to] = places.map(|place| Arena::new(device, place, BYTES));
    let src = Pool::new(library, ordinal, c"block token head dim", &[], from.memory()).unwrap();
    let dst =
        Pool::new(library, ordinal, c"block token head dim", &[32, 8, 16, 2], to.memory()).unwrap();
    let check = |code, moved: &[(usize, usize)]| {
        assert_eq!(code, 0, "{}", library.text("kvferry_last_error"));
        if let Ok(stream) = device.legacy_stream() {
            stream.synchronize().unwrap();
        }
        let pieces = Vec::from_iter(moved.iter().map(|&(src, dst)| Piece { src, dst, bytes: 8 }));
        to.assert_received(&from, &pieces, moved);
        to.reset();
        assert_eq!(library.text("kvferry_last_route"), route.to_string_lossy());
    };
    check(
        src.send("kvferry_transfer", &dst, [&[3], &[1]], null()),
        &[(96, 32), (104, 48), (112, 40), (120, 56)],
    );
    let ranges = [null(), null(), &[1usize, 2] as *const _, &[0usize, 1] as *const _];
    let options = Options { route: route.as_ptr(), max_sms: 2, ranges, ..DEFAULTS };
    check(src.send("kvferry_transfer_tokens", &dst, [&[1, -1], &[6, 0]], &options), &[(24, 96)]);
}

pub fn packing(library: &Library, device: &Device) {
    const BF16: i32 = 2;
    let ordinal = device.info().map_or(-1, |info| info.ordinal as i32);
    let places = if ordinal < 0 { [Place::Pageable; 2] } else { [Place::Device, Place::Pinned] };
    let [from, to] = [(); 2].map(|()| Arena::new(device, places[0], BYTES));
    let [src, dst] = [&from, &to].map(|arena| {
        Pool::new(library, ordinal, c"block token head dim", &[], arena.memory()).unwrap()
    });
    // SAFETY: the functions have these types, and the arenas outlive the pools.
    unsafe {
        let size = library
            .function::<unsafe extern "C" fn(Address, *const c_char, i32, &mut usize) -> i32>(
                "kvferry_pool_packed_block_bytes",
            );
        let create = library.function::<unsafe extern "C" fn(
            Address,
            *const c_char,
            i32,
            usize,
            *mut u8,
            usize,
            &mut Address,
        ) -> i32>("kvferry_pool_create_packed");
        let used = library.function::<unsafe extern "C" fn(Address, usize, &mut usize) -> i32>(
            "kvferry_pool_used_bytes",
        );
        let check = library.function::<unsafe extern "C" fn(Address) -> i32>("kvferry_pool_check");
        let (mut bytes, mut packed) = (0, Pool(library, 0));
        assert_ne!(size(src.1, c"zip".as_ptr(), BF16, &mut bytes), 0);
        assert_eq!(size(src.1, c"lossless".as_ptr(), BF16, &mut bytes), 0);
        let stored = Arena::new(device, places[1], bytes);
        assert_eq!(
            create(
                src.1,
                c"lossless".as_ptr(),
                BF16,
                1,
                stored.memory().as_ptr(),
                bytes,
                &mut packed.1
            ),
            0
        );
        let unpack = || {
            let code = packed.send("kvferry_transfer", &dst, [&[0], &[1]], null());
            device.legacy_stream().iter().for_each(|stream| stream.synchronize().unwrap());
            code | check(packed.1)
        };
        assert_eq!(src.send("kvferry_transfer", &packed, [&[3], &[0]], null()) | unpack(), 0);
        to.assert_received(&from, &[Piece { src: 96, dst: 32, bytes: 32 }], "unpacked");
        assert_eq!((used(packed.1, 0, &mut bytes), bytes), (0, 64 + 32));

        device.write(stored.at(4, 1), &[9]).unwrap();
        assert_ne!(unpack(), 0);
        assert!(library.text("kvferry_last_error").contains("the version in the packed block"));
        assert_eq!(check(packed.1), 0);
    }
}

/// Two layers of different strides, joined with a third array, go to stored blocks.
pub fn mixed_pools(library: &Library, device: &Device) {
    let ordinal = device.info().map_or(-1, |info| info.ordinal as i32);
    let places = if ordinal < 0 { [Place::Pageable; 2] } else { [Place::Device, Place::Pinned] };
    let [from, to] = places.map(|place| Arena::new(device, place, 3 * BYTES));
    let [first, second, third] =
        [(0, &[][..]), (1, &[32, 8, 16, 2]), (2, &[])].map(|(index, strides)| {
            Pool::new(
                library,
                ordinal,
                c"block token head dim",
                strides,
                from.at(index * BYTES, BYTES),
            )
            .unwrap()
        });
    let [mut layers, mut joined, mut stored] = [0; 3];
    // SAFETY: the functions have these types, the lists have their lengths, and the arenas live.
    let pools = unsafe {
        let concat = library.function::<unsafe extern "C" fn(
            *const c_char,
            &[Address; 2],
            usize,
            &mut Address,
        ) -> i32>("kvferry_pool_concat");
        let join = library
            .function::<unsafe extern "C" fn(&[Address; 2], usize, &mut Address) -> i32>(
                "kvferry_pool_join",
            );
        let like = library
            .function::<unsafe extern "C" fn(Address, usize, *mut u8, usize, &mut Address) -> i32>(
                "kvferry_pool_create_like",
            );
        assert_eq!(concat(c"layer".as_ptr(), &[first.1, 0], 2, &mut layers), 1);
        assert_eq!(concat(c"layer".as_ptr(), &[first.1, second.1], 2, &mut layers), 0);
        assert_eq!(join(&[layers, third.1], 2, &mut joined), 0);
        assert_eq!(
            library.function::<unsafe extern "C" fn(Address) -> usize>("kvferry_pool_block_bytes")(
                joined
            ),
            96
        );
        assert_eq!(like(joined, 4, to.memory().as_ptr(), 3 * BYTES, &mut stored), 0);
        [layers, joined, stored].map(|pool| Pool(library, pool))
    };
    let events = Vec::from_iter((0..2).filter_map(|_| device.event().ok()));
    let raw_events =
        [0, 1].map(|layer| events.get(layer).map_or(null_mut(), |event| event.as_raw()));
    let mut options = Options {
        padding_id: &0,
        layer_events: raw_events.as_ptr(),
        layer_event_count: 2,
        ..DEFAULTS
    };
    let code = pools[1].send(
        "kvferry_transfer",
        &pools[2],
        [&[1, 1, 3], &[0, 0, 2]],
        (&raw const options).cast(),
    );
    assert_eq!(code, 0, "{}", library.text("kvferry_last_error"));
    events.iter().for_each(|event| event.synchronize().unwrap());
    let transposed = [(0, 0), (16, 8), (8, 16), (24, 24)].map(|(src, dst)| Piece {
        src: BYTES + 96 + src,
        dst: 224 + dst,
        bytes: 8,
    });
    let whole = [(96, 192), (2 * BYTES + 96, 256)].map(|(src, dst)| Piece { src, dst, bytes: 32 });
    to.assert_received(&from, &[&transposed[..], &whole].concat(), "stored");

    let ids = [[0i64, 1], [1, 0]];
    let tables = device.info().map(|_| ids.each_ref().map(|ids| upload(device, ids)));
    let [src_ids, dst_ids] =
        tables.as_ref().map_or(ids.each_ref().map(|ids| ids.as_ptr()), |tables| {
            tables.each_ref().map(|table| table.memory().as_ptr().cast_const().cast())
        });
    options = Options {
        padding_id: null(),
        layer_event_count: 0,
        in_place: 1,
        ids_on_device: [tables.is_some().into(); 2],
        ..options
    };
    // SAFETY: the pool and the ids outlive the wait below.
    let code = unsafe {
        library.function::<Move>("kvferry_transfer")(
            third.1,
            third.1,
            src_ids,
            dst_ids,
            2,
            (&raw const options).cast(),
            null_mut(),
        )
    };
    assert_eq!(code, 0, "{}", library.text("kvferry_last_error"));
    device.legacy_stream().iter().for_each(|stream| stream.synchronize().unwrap());
    let swapped = [(0, 32), (32, 0)].map(|(src, dst)| Piece {
        src: 2 * BYTES + src,
        dst: 2 * BYTES + dst,
        bytes: 32,
    });
    from.assert_received(&from, &swapped, "in place");
}

pub fn writes(library: &Library, device: &Device) {
    #[repr(C)]
    struct NewTokens(*const u8, [isize; 3], f32, *const f32, usize);
    type Tokens<'a> = Option<&'a NewTokens>;
    type Write = unsafe extern "C" fn(
        Address,
        usize,
        Tokens,
        Tokens,
        *const u8,
        usize,
        i32,
        i32,
        RawStream,
    ) -> i32;

    let [from, to] = [(); 2].map(|()| Arena::new(device, Place::Device, BYTES));
    let ordinal = device.info().unwrap().ordinal as i32;
    let pool = Pool::new(library, ordinal, c"block token head dim", &[], to.memory()).unwrap();
    let (slots, keys) = (
        upload(device, &[5i64, -1, 0]),
        NewTokens(from.at(64, 0).as_ptr(), [-32, 8, 2], 0.0, null(), 0),
    );
    // SAFETY: the memory outlives the wait below.
    let write = |keys, from, to| unsafe {
        library.function::<Write>("kvferry_write")(
            pool.1,
            0,
            keys,
            None,
            slots.memory().as_ptr(),
            3,
            from,
            to,
            null_mut(),
        )
    };
    assert_eq!([write(None, 0, 0), write(Some(&keys), 1, 0), write(Some(&keys), 2, 4)], [1; 3]);
    assert!(library.text("kvferry_last_error").contains("a pool of e4m3"));
    assert_eq!(write(Some(&keys), 0, 0), 0, "{}", library.text("kvferry_last_error"));
    device.legacy_stream().unwrap().synchronize().unwrap();
    to.assert_received(
        &from,
        &[(64, 80), (0, 0)].map(|(src, dst)| Piece { src, dst, bytes: 16 }),
        "a write",
    );
}

pub fn bad_arguments(library: &Library) {
    let refused = |code, complaint: &str| {
        let message = library.text("kvferry_last_error");
        assert!(code == 1 && message.contains(complaint), "{code}, `{message}` for `{complaint}`");
    };
    let [from, to] = [(); 2].map(|()| Arena::new(&Device::cpu(), Place::Pageable, BYTES));
    let order = c"block token head dim";
    let failure = |device, order, strides, bytes| {
        Pool::new(library, device, order, strides, from.at(0, bytes)).err().unwrap_or(0)
    };
    refused(failure(-1, c"block tokens head dim", &[], BYTES), "`tokens`");
    refused(failure(-1, order, &[2], BYTES), "number of strides");
    refused(failure(-1, order, &[], BYTES - 1), "is 127");
    refused(failure(-2, order, &[], BYTES), "device is -2");

    let [src, dst] =
        [&from, &to].map(|arena| Pool::new(library, -1, order, &[], arena.memory()).unwrap());
    let send = |dst: &Pool, ids, options: &Options| src.send("kvferry_transfer", dst, ids, options);
    refused(send(&dst, [&[0, 4], &[0, 1]], &DEFAULTS), "is 4, but must be from 0 to 3");
    refused(send(&Pool(library, 0), [&[0], &[0]], &DEFAULTS), "destination pool is null");
    refused(send(&dst, [&[0], &[0]], &Options { size: 0, ..DEFAULTS }), "options.size is 0");
    refused(send(&dst, [&[0], &[0]], &Options { route: c"fast".as_ptr(), ..DEFAULTS }), "`fast`");
    to.assert_untouched();
}

pub fn types_and_work(library: &Library, device: &Device) {
    type Submit = unsafe extern "C" fn(
        Address,
        Address,
        *const i64,
        *const i64,
        usize,
        bool,
        *const Options,
        RawStream,
        &mut Address,
    ) -> i32;
    let ordinal = device.info().expect("a GPU").ordinal as i32;
    let [from, to] = [(); 2].map(|()| Arena::new(device, Place::Device, BYTES));
    let (ids, stream) = (upload(device, &[3i64, 9]), device.stream().unwrap());
    // SAFETY: the functions have these types, and the memory outlives the work, which is waited for.
    unsafe {
        let with_element = library
            .function::<unsafe extern "C" fn(Address, i32, &mut Address) -> i32>(
                "kvferry_pool_with_element",
            );
        let typed = |arena, element| {
            let untyped =
                Pool::new(library, ordinal, c"block token head dim", &[], Arena::memory(arena))
                    .unwrap();
            let mut pool = Pool(library, 0);
            assert_eq!(with_element(untyped.1, element, &mut pool.1), 0);
            pool
        };
        let [f16, bf16, integers] = [typed(&from, 1), typed(&to, 2), typed(&to, 6)];
        assert_ne!(f16.send("kvferry_transfer", &bf16, [&[0], &[0]], null()), 0);
        assert!(
            library.text("kvferry_last_error").contains("layer 0 of the destination holds bf16")
        );
        assert_eq!(
            library.function::<unsafe extern "C" fn(i32) -> i32>("kvferry_reserve_staging")(
                ordinal
            ),
            0
        );

        let (options, ids) =
            (Options { ids_on_device: [1, 0], ..DEFAULTS }, ids.memory().as_ptr().cast::<i64>());
        let submit = |index: usize, work: &mut Address| {
            library.function::<Submit>("kvferry_submit")(
                f16.1,
                integers.1,
                ids.wrapping_add(index),
                &1,
                1,
                false,
                &options,
                stream.as_raw(),
                work,
            )
        };
        let wait =
            library.function::<unsafe extern "C" fn(Address, &mut f64) -> i32>("kvferry_work_wait");
        let done = library
            .function::<unsafe extern "C" fn(Address, &mut bool) -> i32>("kvferry_work_done");
        let block = library.function::<unsafe extern "C" fn(Address, RawStream) -> i32>(
            "kvferry_work_block_stream",
        );
        let (mut good, mut bad, mut seconds, mut is_done) = (0, 0, 0.0, false);
        assert_eq!([submit(0, &mut good), submit(1, &mut bad), block(bad, null_mut())], [0; 3]);
        device.legacy_stream().unwrap().synchronize().unwrap();
        assert_eq!([wait(good, &mut seconds), done(good, &mut is_done)], [0; 2]);
        assert!(is_done && seconds > 0.0);
        assert_eq!([done(bad, &mut is_done), wait(bad, &mut seconds)], [1; 2]);
        assert!(library.text("kvferry_last_error").contains("position 0 is 9"));
        [good, bad, 0].into_iter().for_each(|work| {
            library.function::<unsafe extern "C" fn(Address)>("kvferry_work_destroy")(work)
        });
    }
    to.assert_received(&from, &[Piece { src: 96, dst: 32, bytes: 32 }], "the good work");
}

pub fn between_gpus(library: &Library, device: &Device) {
    type Between = unsafe extern "C" fn(
        Address,
        Address,
        *const i64,
        *const i64,
        usize,
        bool,
        *const Options,
        RawStream,
        RawStream,
        *mut Address,
    ) -> i32;
    let gpus = [Device::open(0).unwrap(), device.clone()];
    let [src, dst, early, late] =
        [0, 1, 0, 0].map(|at| Arena::new(&gpus[at], Place::Device, BYTES));
    let [from, to] = [(0, &src), (kvferry_tests::tested_gpu(), &dst)].map(|(gpu, arena)| {
        Pool::new(library, gpu as i32, c"block token head dim", &[], arena.memory()).unwrap()
    });
    let piece = [Piece { src: 96, dst: 32, bytes: 32 }];

    // 1. With one stream, the GPU of that stream does the work.
    for gpu in &gpus {
        let ordinal = gpu.info().unwrap().ordinal;
        let code =
            in_context_of(ordinal, || from.send("kvferry_transfer", &to, [&[3], &[1]], null()));
        assert_eq!(code, 0, "{}", library.text("kvferry_last_error"));
        gpu.legacy_stream().unwrap().synchronize().unwrap();
        dst.assert_received(&src, &piece, ordinal);
        let route = if has_peer_access() { "kernel" } else { "staged" };
        assert_eq!(library.text("kvferry_last_route"), route);
        dst.reset();
    }

    // 2. With two, it lies between the source's work before it and after it.
    let [theirs, ours] = gpus.each_ref().map(|gpu| gpu.stream().unwrap());
    let [fill, overwrite] = [&early, &late].map(|arena| {
        gpus[0].plan_copy([(arena.memory(), src.memory())], &kvferry::Options::new()).unwrap()
    });
    let code = theirs.scope(|scope| {
        scope.enqueue(&fill)?;
        // SAFETY: the pools and the streams are alive, and the scope's stream follows the work.
        let code = unsafe {
            let (streams, submit) =
                ([&theirs, &ours].map(|own| own.as_raw()), "kvferry_submit_between");
            let submit = library.function::<Between>(submit);
            submit(from.1, to.1, &3, &1, 1, false, null(), streams[0], streams[1], null_mut())
        };
        scope.enqueue(&overwrite).map(|_| code)
    });
    assert_eq!(code, Ok(0));
    dst.assert_received(&early, &piece, "two streams");
}
