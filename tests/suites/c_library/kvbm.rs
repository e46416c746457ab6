//! The six kvbm functions.

use std::ptr::null_mut;

use kvferry::validate::BlockFormat::{Hnd, Nhd, Universal};
use kvferry::validate::Permutation;
use kvferry::{Device, DeviceBuffer, Shape};
use kvferry_tests::support::raw::{
    ForeignGraph, current_context, fail_calls, has_peer_access, in_context_of,
};
use kvferry_tests::support::{Arena, Piece, Place, scattered, upload};

use crate::library::{Address, Library};

const INVALID_VALUE: i32 = 1;
const BATCH_ONLY: i32 = 2;
const DIRECTIONS: [[Place; 2]; 3] =
    [[Place::Device; 2], [Place::Pinned, Place::Device], [Place::Device, Place::Pinned]];

fn addresses(tables: &[DeviceBuffer; 2]) -> [Address; 2] {
    tables.each_ref().map(|table| table.memory().as_ptr() as Address)
}

/// A permute, with its tables on the device.
struct Blocks {
    permutation: Permutation,
    tables: [DeviceBuffer; 2],
}

impl Blocks {
    fn new(
        device: &Device,
        extents: [usize; 6],
        [dtype, layout]: [i32; 2],
        to_universal: bool,
    ) -> Self {
        let ([blocks, heads, layers, kv, tokens, dim], element_bytes) =
            (extents, [2, 2, 4, 8][dtype as usize]);
        let shape = Shape { blocks, layers, kv, tokens, heads, dim, element_bytes };
        let stack = if layout == 0 { Nhd } else { Hnd };
        let formats = if to_universal { [stack, Universal] } else { [Universal, stack] };
        let permutation = Permutation::new(device, shape, formats, [Place::Device; 2]).unwrap();
        let tables = permutation.sides().each_ref().map(|side| {
            let first = side.specimen().memory().as_ptr() as usize;
            upload(device, &Vec::from_iter(side.part_starts().iter().map(|start| first + start)))
        });
        Self { permutation, tables }
    }
}

/// Scattered pieces, with their tables on the host and on the device.
struct Pairs {
    sides: [Arena; 2],
    pieces: Vec<Piece>,
    on_host: [Vec<Address>; 2],
    on_device: [DeviceBuffer; 2],
}

impl Pairs {
    fn new(device: &Device, places: [Place; 2], count: usize, bytes: usize) -> Self {
        Self::on([device; 2], places, count, bytes)
    }

    /// The tables lie on the destination's device.
    fn on(devices: [&Device; 2], places: [Place; 2], count: usize, bytes: usize) -> Self {
        let (pieces, len) = scattered(count, bytes);
        let sides = [0, 1].map(|side| Arena::new(devices[side], places[side], len));
        let on_host = [0, 1].map(|side| {
            let first = sides[side].memory().as_ptr() as Address;
            Vec::from_iter(pieces.iter().map(|piece| first + [piece.src, piece.dst][side]))
        });
        let on_device = on_host.each_ref().map(|table| upload(devices[1], table));
        Self { sides, pieces, on_host, on_device }
    }

    fn host_tables(&self) -> [Address; 2] {
        self.on_host.each_ref().map(|table| table.as_ptr() as Address)
    }

    /// All has arrived after a success, and nothing after a failure.
    fn check(&self, code: i32) {
        let pieces = if code == 0 { &self.pieces[..] } else { &[] };
        self.sides[1].assert_received(&self.sides[0], pieces, code);
        self.sides[1].reset();
    }
}

pub fn permutes(library: &Library, device: &Device) -> Vec<i32> {
    let (stream, mut codes) = (device.stream().unwrap(), Vec::new());
    for extents in [[3, 4, 5, 2, 16, 64], [2, 3, 2, 1, 5, 7], [1; 6], [2, 1, 2, 3, 4, 33]] {
        for kinds in (0..4).flat_map(|dtype| [0, 1, 7].map(|layout| [dtype, layout])) {
            for to_universal in [true, false] {
                let Blocks { permutation, tables } =
                    Blocks::new(device, extents, kinds, to_universal);
                let run = || {
                    // SAFETY: the tables list parts of this shape, and this waits for the stream.
                    codes.push(unsafe {
                        library.permute(
                            to_universal,
                            addresses(&tables),
                            extents,
                            kinds,
                            stream.as_raw(),
                        )
                    });
                    stream.synchronize()
                };
                permutation.trial().verify(run).unwrap();
            }
        }
    }
    assert!(codes.iter().all(|&code| code == 0), "{codes:?}");
    codes
}

pub fn vectorized_copies(library: &Library, device: &Device) -> Vec<i32> {
    let mut codes = Vec::new();
    for stream in [device.stream().unwrap(), device.legacy_stream().unwrap()] {
        for places in DIRECTIONS {
            for (count, bytes) in [(3, 132), (5, 1), (70_000, 16), (4, 300_001)] {
                let pairs = Pairs::new(device, places, count, bytes);
                // SAFETY: the tables list the pieces, and this waits for the stream.
                let code = unsafe {
                    library.copy(addresses(&pairs.on_device), bytes, count as i32, stream.as_raw())
                };
                stream.synchronize().unwrap();
                pairs.check(0);
                codes.push(code);
            }
        }
    }
    assert!(codes.iter().all(|&code| code == 0), "{codes:?}");
    codes
}

pub fn batches(library: &Library, device: &Device) -> Vec<i32> {
    let mut codes = Vec::new();
    for (stream, is_legacy) in
        [(device.stream().unwrap(), false), (device.legacy_stream().unwrap(), true)]
    {
        for places in DIRECTIONS.into_iter().chain([[Place::Pageable, Place::Device]]) {
            let pairs = Pairs::new(device, places, 8, 1152);
            for mode in [0, 1, BATCH_ONLY, 9] {
                // SAFETY: the tables list the pieces, and this waits for the stream.
                let code =
                    unsafe { library.batch(pairs.host_tables(), [1152, 8], mode, stream.as_raw()) };
                stream.synchronize().unwrap();
                let expected = match (mode, Device::has_batch_copy(), is_legacy) {
                    (BATCH_ONLY, false, _) => 801,
                    (BATCH_ONLY, true, true) => INVALID_VALUE,
                    _ => 0,
                };
                assert_eq!(code, expected, "mode {mode}, {places:?}");
                pairs.check(code);
                codes.push(code);
            }
        }
    }
    codes
}

/// No table is followed, so this needs no GPU.
pub fn empty_and_null_input(library: &Library, _: &Device) -> Vec<i32> {
    let (mut codes, stream) = (Vec::new(), null_mut());
    let mut expect = |code, expected| {
        assert_eq!(code, expected, "call {}", codes.len());
        codes.push(code);
    };
    let table = [0usize; 1];
    let table = table.as_ptr() as Address;
    for tables in [[0, 0], [table, 0], [0, table]] {
        // SAFETY: each call has no work or a null table.
        unsafe {
            for to_universal in [true, false] {
                for empty_axis in 0..6 {
                    let extents = std::array::from_fn(|axis| usize::from(axis != empty_axis));
                    expect(library.permute(to_universal, tables, extents, [0, 0], stream), 0);
                    expect(
                        library.permute(to_universal, tables, extents, [4, 0], stream),
                        INVALID_VALUE,
                    );
                }
                expect(
                    library.permute(to_universal, tables, [1; 6], [1, 1], stream),
                    INVALID_VALUE,
                );
            }
            for ([bytes, pairs], expected) in [([0, 1], 0), ([1, 0], 0), ([1, 1], INVALID_VALUE)] {
                expect(library.copy(tables, bytes, pairs as i32, stream), expected);
                (0..3).for_each(|mode| {
                    expect(library.batch(tables, [bytes, pairs], mode, stream), expected)
                });
            }
        }
    }
    expect(library.flag("kvbm_kernels_is_stub_build").into(), 0);
    codes
}

/// Mode 0 is left out of the codes: the reference fails there, since it misses the capture error.
pub fn capture(library: &Library, device: &Device) -> Vec<i32> {
    let (stream, extents) = (device.stream().unwrap(), [2, 4, 3, 2, 16, 64]);
    let blocks = Blocks::new(device, extents, [1, 0], true);
    let [kernel, looped, either, refused] =
        [(); 4].map(|()| Pairs::new(device, DIRECTIONS[2], 2, 4096));
    let (mut codes, mut either_code, raw) = (Vec::new(), -1, stream.as_raw());
    // SAFETY: the tables list the pieces, and all outlive the graph.
    let graph = ForeignGraph::capture(&stream, || unsafe {
        codes.push(library.permute(true, addresses(&blocks.tables), extents, [1, 0], raw));
        codes.push(library.copy(addresses(&kernel.on_device), 4096, 2, raw));
        codes.push(library.batch(looped.host_tables(), [4096, 2], 1, raw));
        codes.push(library.batch(refused.host_tables(), [4096, 2], BATCH_ONLY, raw));
        either_code = library.batch(either.host_tables(), [4096, 2], 0, raw);
    });
    assert_eq!(codes, [0, 0, 0, if Device::has_batch_copy() { 900 } else { 801 }]);
    assert!(either_code == 0 || !library.is_kvferry());
    for _ in 0..2 {
        let replay = || {
            // SAFETY: all the memory is still alive.
            unsafe { graph.replay(&stream) };
            Ok(())
        };
        blocks.permutation.trial().verify(replay).unwrap();
        for (pairs, code) in
            [(&kernel, 0), (&looped, 0), (&either, either_code), (&refused, codes[3])]
        {
            pairs.check(code);
        }
    }
    codes
}

pub fn without_a_gpu(library: &Library) {
    empty_and_null_input(library, &Device::cpu());
    let table = [8usize];
    // SAFETY: with no GPU, no table is followed.
    let code = unsafe { library.copy([table.as_ptr() as Address; 2], 1, 1, null_mut()) };
    assert!([35, 100].contains(&code), "{code}");
    assert!(library.text("kvferry_last_error").starts_with("no GPU: "));
}

/// On the simulator, whose batch call can be made to answer as some drivers' does.
pub fn refused_batches(library: &Library, device: &Device) {
    let (stream, pairs) = (device.stream().unwrap(), Pairs::new(device, DIRECTIONS[1], 8, 1152));
    for refusal in [801, INVALID_VALUE] {
        for (mode, expected) in [(0, 0), (BATCH_ONLY, refusal)] {
            fail_calls(c"cuMemcpyBatchAsync", refusal, 1);
            // SAFETY: the tables list the pieces, and this waits for the stream.
            let code =
                unsafe { library.batch(pairs.host_tables(), [1152, 8], mode, stream.as_raw()) };
            stream.synchronize().unwrap();
            assert_eq!(code, expected, "mode {mode}");
            pairs.check(code);
        }
    }
}

/// As Dynamo calls them: from a thread that has no context, or has another GPU's.
pub fn the_stream_names_the_gpu(library: &Library, device: &Device) {
    let (stream, extents) = (device.stream().unwrap(), [2, 4, 3, 2, 16, 64]);
    let blocks = Blocks::new(device, extents, [1, 0], true);
    let pairs = Pairs::new(device, DIRECTIONS[2], 2, 4096);
    let check = || {
        let finish = |code| {
            assert_eq!(code, 0, "{}", library.text("kvferry_last_error"));
            stream.synchronize()
        };
        // SAFETY: the tables list the pieces, and each call is waited for.
        unsafe {
            let (tables, raw) = (addresses(&blocks.tables), stream.as_raw());
            let permute = || finish(library.permute(true, tables, extents, [1, 0], raw));
            blocks.permutation.trial().verify(permute).unwrap();
            finish(library.copy(addresses(&pairs.on_device), 4096, 2, raw)).unwrap();
            pairs.check(0);
            finish(library.batch(pairs.host_tables(), [4096, 2], 0, raw)).unwrap();
            pairs.check(0);
        }
    };
    assert_eq!(current_context(), 0);
    check();
    in_context_of(0, check);
}

/// The tables and the stream are the tested GPU's, and the source is on GPU 0.
pub fn from_another_gpu(library: &Library, device: &Device) {
    let (stream, other) = (device.stream().unwrap(), Device::open(0).unwrap());
    let pairs = Pairs::on([&other, device], [Place::Device; 2], 8, 1152);
    let finish = |code| {
        assert_eq!(code, 0, "{}", library.text("kvferry_last_error"));
        stream.synchronize().unwrap();
        pairs.check(0);
    };
    // SAFETY: the tables list the pieces, each call is waited for, and a kernel runs only with peer access.
    unsafe {
        if has_peer_access() {
            finish(library.copy(addresses(&pairs.on_device), 1152, 8, stream.as_raw()));
        }
        for mode in [0, 1] {
            finish(library.batch(pairs.host_tables(), [1152, 8], mode, stream.as_raw()));
        }
    }
}
